"""Crops choose a window from an image's size, before anything is decoded."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from captiondb import order
from captiondb.arguments import check_choice, check_int, check_number
from captiondb.images.resize import Window
from captiondb.order import Indices, Keys

Size = int | Sequence[int]

_ATTEMPTS = 10
_WIDEST_BUCKET = 4  # times its other side


class Crop(ABC):
    """Works on many images at once. Sizes are rows of `(height, width)`."""

    exact = False  # Evaluation crops never let the decoder shrink the image.

    def __init__(self, interpolation: str) -> None:
        check_choice("interpolation", interpolation, ("bilinear", "bicubic"))
        self.interpolation = interpolation

    @abstractmethod
    def targets(self, sizes: Indices) -> Indices:
        """The size of each result."""

    @abstractmethod
    def windows(self, sizes: Indices, keys: Keys) -> Window:
        """The part of each image to show, as `images.resize` takes it."""

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(sorted(settings))})"

    def _boxed(self, corners: Indices, extents: Indices, targets: Indices) -> Window:
        """Crop, then resize: the filter sees nothing outside the box."""
        return np.stack([corners, corners + extents, corners, extents / targets], axis=-1)

    def _scaled(
        self, sizes: Indices, scaled: Indices, corners: Indices, targets: Indices
    ) -> Window:
        """Resize the whole, then crop: the filter reaches past the box."""
        step = sizes / scaled
        reach = np.maximum(step, 1) * (2 if self.interpolation == "bicubic" else 1)
        low = np.floor((corners + 0.5) * step - reach).clip(0)
        high = np.minimum(np.ceil((corners + targets - 0.5) * step + reach), sizes)
        return np.stack([low, high, corners * step, step], axis=-1)


class Whole(Crop):
    """The image as it is, which `crop=None` stands for."""

    exact = True

    def __init__(self) -> None:
        super().__init__("bilinear")

    def targets(self, sizes: Indices) -> Indices:
        return sizes

    def windows(self, sizes: Indices, keys: Keys) -> Window:
        return self._boxed(np.zeros_like(sizes), sizes, self.targets(sizes))


class _Sized(Crop):
    def __init__(self, size: Size, interpolation: str) -> None:
        super().__init__(interpolation)
        sides = size if isinstance(size, Sequence) else (size, size)
        if len(sides) != 2:
            raise ValueError(f"size must be a number or (height, width), not {size!r}")
        self.size = check_int("size", sides[0], 1), check_int("size", sides[1], 1)

    def targets(self, sizes: Indices) -> Indices:
        return np.full_like(sizes, self.size)


class Resize(_Sized):
    """The whole image, squashed to `size`. A number means a square."""

    exact = True

    def __init__(self, size: Size, *, interpolation: str = "bilinear") -> None:
        super().__init__(size, interpolation)

    def windows(self, sizes: Indices, keys: Keys) -> Window:
        return self._boxed(np.zeros_like(sizes), sizes, self.targets(sizes))


class RandomResizedCrop(_Sized):
    """A box of random area (`scale`, of the image's) and shape (`ratio`, width to height).

    The boxes have the distribution of torchvision's class of this name.
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        *,
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__(size, interpolation)
        self.scale, self.ratio = _interval("scale", scale), _interval("ratio", ratio)
        if self.ratio[0] == 0:
            raise ValueError(f"ratio must be above 0, not {ratio!r}")

    def windows(self, sizes: Indices, keys: Keys) -> Window:
        numbers = order.uniform(keys, "crop", 2 + 2 * _ATTEMPTS)
        places, shares, shapes = numbers[:, :2], numbers[:, 2::2], numbers[:, 3::2]
        areas = sizes.prod(axis=1)[:, None] * _between(*self.scale, shares)
        ratios = np.exp(_between(math.log(self.ratio[0]), math.log(self.ratio[1]), shapes))
        tried = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=-1)))
        fits = ((tried > 0) & (tried <= sizes[:, None])).all(axis=-1)
        extents = tried[np.arange(len(sizes)), fits.argmax(axis=1)].astype(np.int64)
        corners = _placed(sizes - extents, places)
        for row in np.flatnonzero(~fits.any(axis=1)):
            extents[row] = self._largest_box(*sizes[row].tolist())
            corners[row] = (sizes[row] - extents[row]) // 2
        return self._boxed(corners, extents, self.targets(sizes))

    def _largest_box(self, height: int, width: int) -> tuple[int, int]:
        if width / height < self.ratio[0]:
            return max(round(width / self.ratio[0]), 1), width
        if width / height > self.ratio[1]:
            return height, max(round(height * self.ratio[1]), 1)
        return height, width


class _ResizeThenCrop(_Sized):
    def __init__(
        self, size: Size, resize: int | None = None, *, interpolation: str = "bilinear"
    ) -> None:
        super().__init__(size, interpolation)
        self.resize = None if resize is None else check_int("resize", resize, min(self.size))

    def _scaled_sizes(self, sizes: Indices) -> Indices:
        covering = _covering(sizes, self.targets(sizes))
        if self.resize is None:
            return covering
        asked = sizes * self.resize // sizes.min(axis=1, keepdims=True)
        return np.where((asked >= self.size).all(axis=1, keepdims=True), asked, covering)


class RandomCrop(_ResizeThenCrop):
    """Scale the short edge to `resize` (default: just enough to cover `size`); crop anywhere."""

    def windows(self, sizes: Indices, keys: Keys) -> Window:
        scaled, targets = self._scaled_sizes(sizes), self.targets(sizes)
        corners = _placed(scaled - targets, order.uniform(keys, "crop", 2))
        return self._scaled(sizes, scaled, corners, targets)


class CenterCrop(_ResizeThenCrop):
    """Scale the short edge to `resize` (default: just enough to cover `size`); crop the middle."""

    exact = True

    def windows(self, sizes: Indices, keys: Keys) -> Window:
        scaled, targets = self._scaled_sizes(sizes), self.targets(sizes)
        corners = np.rint((scaled - targets) / 2).astype(np.int64)
        return self._scaled(sizes, scaled, corners, targets)


class AspectBuckets(Crop):
    """Each image goes to the nearest of a set of shapes, and a batch holds one shape.

    The shapes have sides that are multiples of `step`, about `resolution` squared pixels and never
    more, and proportions up to 4:1. An image is scaled to cover its shape, and cropped at random.
    """

    def __init__(self, resolution: int, step: int = 64, *, interpolation: str = "bilinear") -> None:
        super().__init__(interpolation)
        self.step = check_int("step", step, 1)
        self.resolution = check_int("resolution", resolution, self.step)

    @cached_property
    def _shapes(self) -> Indices:
        """From the tallest to the widest."""
        shapes = set()
        for short in range(self.step, self.resolution + 1, self.step):
            long = self.resolution**2 // short // self.step * self.step
            if long <= _WIDEST_BUCKET * short:
                shapes |= {(short, long), (long, short)}
        side = self.resolution // self.step * self.step
        return np.array(sorted(shapes | {(side, side)}, key=lambda shape: shape[1] / shape[0]))

    def buckets(self, sizes: Any) -> Indices:
        """The number of each image's shape."""
        ratios = self._shapes[:, 1] / self._shapes[:, 0]
        return np.asarray(
            np.searchsorted(np.sqrt(ratios[1:] * ratios[:-1]), sizes[:, 1] / sizes[:, 0])
        )

    def targets(self, sizes: Indices) -> Indices:
        return self._shapes[self.buckets(sizes)]

    def windows(self, sizes: Indices, keys: Keys) -> Window:
        targets = self.targets(sizes)
        scaled = _covering(sizes, targets)
        corners = _placed(scaled - targets, order.uniform(keys, "crop", 2))
        return self._scaled(sizes, scaled, corners, targets)


def _interval(name: str, pair: Sequence[float]) -> tuple[float, float]:
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair (least, most), not {pair!r}")
    least, most = (check_number(name, value, 0, 1e6) for value in pair)
    if least > most or most == 0:
        raise ValueError(f"{name} must be (least, most), with most above 0, not {pair!r}")
    return least, most


def _between(least: float, most: float, numbers: Window) -> Window:
    return least + (most - least) * numbers


def _placed(room: Indices, numbers: Window) -> Indices:
    """Whole numbers from 0 to `room`, both included."""
    return ((room + 1) * numbers).astype(np.int64)


def _covering(sizes: Indices, targets: Indices) -> Indices:
    """The least sizes of the same shape that hold the targets, rounded as torchvision does."""
    return np.maximum(targets, sizes * targets[:, ::-1] // sizes[:, ::-1])
