"""Lists and objects inside a cell: written out as text, or reached by a dotted name."""

import ast
import re
import warnings
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import Any

from captiondb.sources.text import loads

_STRING = r"""(?:"[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*')"""
_START = re.compile(r"""\s*(?:array\()?[\[({]\s*(?:["'\[\]{]|np\.str_)""")
# A string or a closing bracket that the next value follows with no comma, or NumPy's own words.
_NUMPY = re.compile(
    rf"""({_STRING}|[\]}})])(\s+(?=["'\[{{]))?|(nan)|np\.str_|array|,\s*dtype=(?:{_STRING}|\w+)"""
)
_INDEX = re.compile(r"-?[0-9]{1,9}")


def unserialized(value: Any) -> Any:
    """The list or object that JSON, Python or NumPy wrote as this text. Else the value itself."""
    if not isinstance(value, str) or not _START.match(value):
        return value
    with suppress(ValueError, RecursionError):
        return loads(value)
    python = _NUMPY.sub(_as_python, value.strip())
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parsed = ast.literal_eval(python)
        if isinstance(parsed, list | tuple | dict):
            return parsed
    return value


def _as_python(part: re.Match[str]) -> str:
    return "None" if part[3] else (part[1] or "") + ("," if part[2] else "")


def entries_of(value: Any) -> list[Any]:
    """As a list. Hugging Face stores a list of objects as an object of lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping) and value:
        columns = [one.tolist() if hasattr(one, "tolist") else one for one in value.values()]
        if all(isinstance(one, list) and len(one) == len(columns[0]) for one in columns):
            return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [value]


def root_of(name: str, keys: Container[str]) -> str:
    """The longest key that a dotted name starts with. A key may have dots of its own."""
    while name not in keys and "." in name:
        name = name.rpartition(".")[0]
    return name


def reach(value: Any, name: str) -> Any:
    """What a name such as `regions.phrase` or `turns.1.text` leads to, or None.

    A step into a list is an index, or else is taken in each of its entries.
    """
    value = unserialized(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    step, _, rest = name.partition(".")
    if isinstance(value, Mapping):
        step = root_of(name, value)
        value, rest = value.get(step), name[len(step) + 1 :]
    elif not isinstance(value, list | tuple):
        return None
    elif _INDEX.fullmatch(step):
        value = value[int(step)] if -len(value) <= int(step) < len(value) else None
    else:
        found = (reach(entry, name) for entry in value if isinstance(entry, Mapping))
        lists = (one if isinstance(one, list) else [one] for one in found if one is not None)
        return [leaf for leaves in lists for leaf in leaves] or None
    return reach(value, rest) if rest else value


def dotted_names(name: str, value: Any, levels: int = 3) -> Iterator[str]:
    """The names that lead to the values in a cell, for a message."""
    first = next(iter(entries_of(unserialized(value))), None)
    if isinstance(first, Mapping) and levels:
        for key, inner in first.items():
            yield from dotted_names(f"{name}.{key}", inner, levels - 1)
    else:
        yield name


def shared_steps(image: str | None, caption: str | None) -> str:
    """`frames`, for `frames.file` and `frames.text`."""
    steps = []
    for ours, theirs in zip(*((name or "").split(".")[:-1] for name in (image, caption))):  # noqa: B905
        if ours != theirs or _INDEX.fullmatch(ours):
            break
        steps.append(ours)
    return ".".join(steps)


def unnested(cells: Mapping[str, Any], steps: str) -> list[Mapping[str, Any]]:
    """A row for each object that the steps lead to, with its fields under their dotted names."""
    entries = entries_of(unserialized(reach(cells, steps)))
    if not entries or not all(isinstance(entry, Mapping) for entry in entries):
        return [cells]
    others = {name: value for name, value in cells.items() if name != root_of(steps, cells)}
    return [others | {f"{steps}.{key}": cell for key, cell in entry.items()} for entry in entries]
