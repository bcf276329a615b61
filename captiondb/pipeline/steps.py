"""The steps of `augment=`. Each turns random numbers into instructions for the compiled program.

To add one, subclass `PixelStep` here, and name it in `captiondb/__init__.pyi` and docs/api.md.
"""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import UsageError
from captiondb.images.operations import program
from captiondb.images.operations.planes import LARGEST_FACTOR
from captiondb.images.operations.program import NOTHING, Program, instructions
from captiondb.pipeline.described import Described
from captiondb.runtime.arguments import (
    check_choice,
    check_int,
    check_interval,
    check_number,
    in_fixed_order,
)
from captiondb.runtime.messages import call_text
from captiondb.sampling import order
from captiondb.sampling.order import RandomKeys

RandomNumbers = NDArray[np.float64]
Spread = float | Sequence[float]

_LARGEST_SIGMA = 100
_STRONGEST = 30  # RandAugment's magnitude


class PixelStep(Described):
    """A random change to a cropped image, which depends only on the numbers that it is given.

    Keep settings in public attributes: a checkpoint resumes only if those are unchanged.
    """

    draws: int  # random numbers for each image

    @abstractmethod
    def program(self, numbers: RandomNumbers) -> Program:
        """The instructions for each row of numbers, which are uniform in [0, 1)."""

    def _as_call(self, name: str, settings: dict[str, Any]) -> str:
        return call_text(name, **settings)


def programs(steps: Sequence[PixelStep], keys: RandomKeys) -> list[Program]:
    """A step's numbers go by its name, so that adding one of another kind does not change them."""
    earlier: Counter[str] = Counter()
    made = []
    for step in steps:
        name = step.stable_name
        made.append(step.program(order.uniform(keys, f"{name} {earlier[name]}", step.draws)))
        earlier[name] += 1
    return made


class ColorJitter(PixelStep, known_as="ColorJitter"):
    """torchvision's four changes of colour, in a random order.

    Each is a pair `(least, most)`, or a number: the furthest from no change at all.

    Args:
        brightness: A factor, where 1 is no change.
        contrast: A factor, where 1 is no change.
        saturation: A factor, where 1 is no change.
        hue: A fraction of a turn, from -0.5 to 0.5.
        p: The chance that an image is changed.
    """

    draws = 9
    _CODES = np.array([program.BRIGHTNESS, program.CONTRAST, program.SATURATION, program.HUE])
    _NO_CHANGE = np.array([1, 1, 1, 0])

    def __init__(
        self,
        brightness: Spread = 0,
        contrast: Spread = 0,
        saturation: Spread = 0,
        hue: Spread = 0,
        p: float = 1,
    ) -> None:
        self.brightness = _around("brightness", brightness, 1, 0, LARGEST_FACTOR)
        self.contrast = _around("contrast", contrast, 1, 0, LARGEST_FACTOR)
        self.saturation = _around("saturation", saturation, 1, 0, LARGEST_FACTOR)
        self.hue = _around("hue", hue, 0, -0.5, 0.5)
        self.p = check_number("p", p, 0, 1)

    def program(self, numbers: RandomNumbers) -> Program:
        least, most = np.array([self.brightness, self.contrast, self.saturation, self.hue]).T
        turns = np.argsort(numbers[:, 1:5], axis=1, kind="stable")
        amounts = least[turns] + (most - least)[turns] * numbers[:, 5:]
        applied = (numbers[:, :1] < self.p) & (amounts != self._NO_CHANGE[turns])
        return instructions(np.where(applied, self._CODES[turns], NOTHING), amounts)


class RandomGrayscale(PixelStep, known_as="RandomGrayscale"):
    """The image's luma in all three channels.

    Args:
        p: The chance that an image is changed.
    """

    draws = 1

    def __init__(self, p: float = 0.1) -> None:
        self.p = check_number("p", p, 0, 1)

    def program(self, numbers: RandomNumbers) -> Program:
        return instructions(np.where(numbers < self.p, program.SATURATION, NOTHING), 0)


class RandomSolarize(PixelStep, known_as="RandomSolarize"):
    """Inverts the bright values.

    Args:
        threshold: The least value that is inverted, on the scale of 0 to 255.
        p: The chance that an image is changed.
    """

    draws = 1

    def __init__(self, threshold: float = 128, p: float = 0.5) -> None:
        self.threshold = check_number("threshold", threshold, 0, 256)
        if 0 < self.threshold < 1:
            raise UsageError(f"threshold is on a scale of 0 to 255: multiply {threshold} by 255")
        self.p = check_number("p", p, 0, 1)

    def program(self, numbers: RandomNumbers) -> Program:
        codes = np.where(numbers < self.p, program.SOLARIZE, NOTHING)
        return instructions(codes, math.ceil(self.threshold))


class GaussianBlur(PixelStep, known_as="GaussianBlur"):
    """A blur with reflected edges.

    Args:
        sigma: In pixels: a number, or `(least, most)`.
        p: The chance that an image is changed.
    """

    draws = 2

    def __init__(self, sigma: Spread = (0.1, 2.0), p: float = 1) -> None:
        pair = (sigma, sigma) if np.ndim(sigma) == 0 else sigma
        self.sigma = check_interval("sigma", pair, 0, _LARGEST_SIGMA)
        self.p = check_number("p", p, 0, 1)

    def program(self, numbers: RandomNumbers) -> Program:
        least, most = self.sigma
        codes = np.where(numbers[:, :1] < self.p, program.BLUR, NOTHING)
        return instructions(codes, least + (most - least) * numbers[:, 1:])


class RandAugment(PixelStep, known_as="RandAugment"):
    """Some of torchvision's operations, each drawn evenly. What a move uncovers is black.

    Args:
        num_ops: How many an image takes.
        magnitude: Their strength, from 0 to 30.
        ops: The names of those to draw from, such as "Rotate". By default, all fourteen.
    """

    def __init__(
        self, num_ops: int = 2, magnitude: int = 9, ops: Iterable[str] | None = None
    ) -> None:
        self.num_ops = check_int("num_ops", num_ops, 0, 100)
        self.magnitude = check_int("magnitude", magnitude, 0, _STRONGEST)
        if not isinstance(ops, Iterable | None):
            raise TypeError(f"ops must be a list of names, such as ['Rotate'], not {ops!r}")
        ops = [ops] if isinstance(ops, str) else ops
        self.ops = None if ops is None else tuple(in_fixed_order(ops))
        if self.ops == ():
            raise UsageError("ops must name at least one operation")
        for name in self.ops or ():
            check_choice("an operation in ops", name, _operations(0, 1))

    @property
    def draws(self) -> int:  # type: ignore[override]
        return self.num_ops

    def program(self, numbers: RandomNumbers) -> Program:
        choices = _choices(self.magnitude, self.ops)
        chosen: Program = choices[(numbers * len(choices)).astype(np.int64)]
        return chosen


@cache
def _choices(magnitude: int, names: tuple[str, ...] | None) -> RandomNumbers:
    """The instruction of each operation, in both its directions."""
    both = _operations(magnitude, 1), _operations(magnitude, -1)
    return np.array([instructions(*one[name]) for name in names or both[0] for one in both])


def _operations(magnitude: int, sign: int) -> dict[str, tuple[float, ...]]:
    strength = magnitude / _STRONGEST
    signed, angle = sign * strength, math.radians(sign * magnitude)
    return {
        "Identity": (NOTHING,),
        "ShearX": (program.SHEAR_X, 0.3 * signed),
        "ShearY": (program.SHEAR_Y, 0.3 * signed),
        "TranslateX": (program.TRANSLATE_X, 150 / 331 * signed),
        "TranslateY": (program.TRANSLATE_Y, 150 / 331 * signed),
        # Rounded, as the last digit depends on the maths library.
        "Rotate": (program.ROTATE, round(math.cos(angle), 12), round(math.sin(angle), 12)),
        "Brightness": (program.BRIGHTNESS, 1 + 0.9 * signed),
        "Color": (program.SATURATION, 1 + 0.9 * signed),
        "Contrast": (program.CONTRAST, 1 + 0.9 * signed),
        "Sharpness": (program.SHARPNESS, 1 + 0.9 * signed),
        "Posterize": (program.POSTERIZE, 8 - round(4 * strength)),
        "Solarize": (program.SOLARIZE, math.ceil(255 * (_STRONGEST - magnitude) / _STRONGEST)),
        "AutoContrast": (program.AUTOCONTRAST,),
        "Equalize": (program.EQUALIZE,),
    }


def _around(name: str, value: Any, centre: float, least: float, most: float) -> tuple[float, float]:
    if np.ndim(value) == 0:
        reach = check_number(name, value, 0, most - centre)
        value = max(centre - reach, least), centre + reach
    return check_interval(name, value, least, most)
