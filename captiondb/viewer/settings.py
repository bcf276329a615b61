"""The model page's fields, read as the arguments that they stand for.

Nothing that was typed is run: a step's arguments may only be plain values.
"""

import ast
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from captiondb.errors import UsageError
from captiondb.images.resize import FILTERS
from captiondb.pipeline import crops
from captiondb.pipeline.steps import PixelStep
from captiondb.runtime.arguments import check_choice, check_int, parse_int, parse_number

Values = dict[str, Any]  # by the name of the field

_LARGEST_SIDE = 2048
_STEP_EXAMPLE = "such as ColorJitter(0.4, 0.4, p=0.8), RandomGrayscale()"


class BadSettings(UsageError):
    """`problems` says what is wrong, by the name of the field."""

    def __init__(self, problems: dict[str, str]) -> None:
        super().__init__(" ".join(problems.values()))
        self.problems = problems


class Settings:
    """Fields of text. Their faults are gathered, so that all can be shown at once."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts
        self._problems: dict[str, str] = {}

    def text(self, name: str) -> str:
        return self._texts.get(name, "").strip()

    def read(self, name: str, parse: Callable[[str, str], Any]) -> Any:
        """None for a field that is wrong, which `check` then raises."""
        with self.blaming(name):
            return parse(name, self.text(name))
        return None

    def given(self, parsers: Mapping[str, Callable[[str, str], Any]]) -> Values:
        """The values of those of these fields that are filled in rightly."""
        values = {name: self.read(name, parsers[name]) for name in parsers if self.text(name)}
        return {name: value for name, value in values.items() if value is not None}

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.blame(name, str(error))

    def blame(self, name: str, problem: str) -> None:
        self._problems.setdefault(name, problem)

    def accepted(self, make: Callable[..., Any], base: Values, values: Values) -> Values:
        """`base`, with those values that `make` takes. One at a time shows which are at fault."""
        with suppress(UsageError):
            make(**base | values)
            return base | values
        for name, value in values.items():
            with self.blaming(name):
                make(**base | {name: value})
                base = base | {name: value}
        return base

    def are_valid(self, *names: str) -> bool:
        """As far as is known."""
        return self._problems.keys().isdisjoint(names)

    def check(self) -> None:
        if self._problems:
            raise BadSettings(self._problems)


def offered() -> dict[str, Any]:
    """What the page lets the user choose from. A crop's arguments decide which fields show."""
    return {
        "crops": {name: _arguments(kind) for name, kind in crops.public_crops().items()},
        "interpolations": list(FILTERS),
        "steps": list(_steps()),
    }


def _arguments(kind: type) -> list[str]:
    return list(inspect.signature(kind).parameters)


def parse_flag(name: str, text: str) -> bool:
    check_choice(name, text, ("true", "false"))
    return text == "true"


def _parts(text: str, separators: str = ",") -> list[str]:
    """Python's brackets around them are welcome."""
    return [part.strip() for part in re.split(f"[{separators}]", text.strip("()[]"))]


def _side(name: str, text: str, most: int = _LARGEST_SIDE) -> int:
    return check_int(name, parse_int(name, text), 1, most)


def _resolution(name: str, text: str) -> int:
    if not text.isdecimal():
        raise UsageError(f"{name} must be one number for this crop, such as 512, not {text!r}")
    return _side(name, text)


def _size(name: str, text: str) -> int | tuple[int, ...]:
    parts = _parts(text, ",xX\u00d7")
    if len(parts) > 2 or not all(part.isdecimal() for part in parts):
        raise UsageError(
            f"{name} must be a whole number of pixels, such as 224, or a height and a width, such "
            f"as 224x320, not {text!r}"
        )
    sides = tuple(_side(name, part) for part in parts)
    return sides[0] if len(sides) == 1 else sides


def _interval(meaning: str, example: str, most: float, name: str, text: str) -> tuple[float, ...]:
    parts = _parts(text)
    if len(parts) != 2:
        raise UsageError(f"{name} must be two numbers, such as {example}, not {text!r}")
    low, high = (parse_number(f"each end of {name}", part) for part in parts)
    if not (0 <= low <= most and 0 < high <= most):
        raise UsageError(f"{name} is {meaning}, such as {example}, not {text!r}")
    if low > high:
        raise UsageError(f"{name} must have its smaller number first: {high},{low}")
    return low, high


def _fill(name: str, text: str) -> int | tuple[int, ...]:
    levels = tuple(parse_int(f"each level of {name}", part) for part in _parts(text))
    return levels[0] if len(levels) == 1 else levels


def _as_text(name: str, text: str) -> str:
    return text


# An argument's check may depend on those above it.
_CROP_OPTIONS: dict[str, Callable[[str, str], Any]] = {
    "step": _side,
    "scale": partial(_interval, "the least and most share of the area, from 0 to 1", "0.2,1", 1),
    "ratio": partial(_interval, "the least and most width over height", "0.75,1.33", 1e6),
    "resize": _side,
    "fill": _fill,
    "center": parse_flag,
    "upscale": parse_flag,
    "max_side": _side,
    "min_side": _side,
    "interpolation": _as_text,
}


def read_crop(settings: Settings) -> tuple[crops.Crop, str] | None:
    """The crop and the Python that makes it. They are of no use if a field is wrong."""
    kinds, name = crops.public_crops(), settings.text("crop")
    with settings.blaming("crop"):
        check_choice("crop", name, kinds)
    takes = _arguments(kinds[name]) if name in kinds else ["size", *_CROP_OPTIONS]
    size = settings.read("size", _size if "size" in takes else _resolution)
    given = settings.given({key: parse for key, parse in _CROP_OPTIONS.items() if key in takes})
    if name not in kinds:
        return None
    # A wrong value's stand-in is one that no other value can be at odds with.
    options: Values = {"size": 1 if "size" in takes else _LARGEST_SIDE}
    if "step" in takes and settings.text("step"):
        given.pop("step", None)
        options["step"] = settings.read("step", partial(_side, most=size or _LARGEST_SIDE)) or 1

    def make(size: Any, **keywords: Any) -> crops.Crop:
        return kinds[name](size, **keywords)

    options = settings.accepted(make, options, {"size": size or options["size"]} | given)
    keywords = "".join(f", {key}={value!r}" for key, value in options.items() if key != "size")
    return make(**options), f"{name}({size}{keywords})"


def _steps() -> dict[str, type[PixelStep]]:
    kinds = PixelStep.__subclasses__()
    return {kind.__name__: kind for kind in kinds if kind.__module__ == PixelStep.__module__}


def parse_steps(name: str, text: str) -> list[tuple[PixelStep, str]]:
    """Each step of a list that is written as in Python, and its code."""
    try:
        listed = ast.parse(f"({text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise UsageError(f"{name} must be steps with commas between, {_STEP_EXAMPLE}") from None
    calls = listed.elts if isinstance(listed, ast.List | ast.Tuple) else [listed]
    return [_step(call) for call in calls]


def _step(call: ast.expr) -> tuple[PixelStep, str]:
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise UsageError(f"each step needs its name and brackets, {_STEP_EXAMPLE}")
    check_choice("a step", name := call.func.id, _steps())
    try:
        arguments = [ast.literal_eval(value) for value in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (ValueError, TypeError):
        raise UsageError(f"{name} takes plain values here: numbers, pairs and text") from None
    if len(keywords) < len(call.keywords):
        raise UsageError(f"{name} is given one argument twice")
    try:
        return _steps()[name](*arguments, **keywords), ast.unparse(call)
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"{name}: {str(error).removeprefix(f'{name}.__init__() ')}") from None
