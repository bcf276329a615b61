"""Crops choose a window from an image's size, before anything is decoded.

To add one, subclass `FixedSizeCrop` (or `Crop`) here, and name it in `captiondb/__init__.pyi` and
docs/api.md. Datasets, loaders, checkpoints and the viewer need nothing more.
"""

import inspect
import math
from abc import ABCMeta, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from captiondb.errors import UsageError
from captiondb.images.resize import FILTERS, HIGH, LOW, START, STEP, Window
from captiondb.pipeline.described import Described
from captiondb.runtime.arguments import check_choice, check_flag, check_int, check_interval
from captiondb.runtime.native import array, kernel, leaf
from captiondb.sampling import order
from captiondb.sampling.order import Indices, RandomKeys

CropSize = int | Sequence[int]

_ATTEMPTS = 10
_WIDEST_BUCKET = 4  # times its other side


class Crop(Described):
    """Works on many images at once. Sizes are rows of `(height, width)`.

    A window depends only on the image's size and its key: take random numbers from `order.uniform`.
    Keep settings in public attributes: a checkpoint resumes only if those are unchanged.
    """

    exact = False  # Evaluation crops never let the decoder shrink the image.
    one_size = True  # Every result has the same height and width.
    fill: tuple[int, ...] | None = None  # the colour of what a window shows beyond the image

    def __init__(self, interpolation: str) -> None:
        interpolation = getattr(interpolation, "value", interpolation)  # torchvision's enum
        check_choice("interpolation", interpolation, FILTERS)
        self.interpolation = interpolation

    @abstractmethod
    def targets(self, sizes: Indices) -> Indices:
        """The size of each result."""

    @abstractmethod
    def windows(self, sizes: Indices, keys: RandomKeys) -> Window:
        """The part of each image to show, as `images.resize` takes it."""

    def _as_call(self, name: str, settings: dict[str, Any]) -> str:
        arguments = sorted(f"{key}={value!r}" for key, value in settings.items())
        return f"{name}({', '.join(arguments)})"


class Whole(Crop, known_as="Whole"):
    """The image as it is, which `crop=None` stands for."""

    exact = True
    one_size = False

    def __init__(self) -> None:
        super().__init__("bilinear")

    def targets(self, sizes: Indices) -> Indices:
        return sizes

    def windows(self, sizes: Indices, keys: RandomKeys) -> Window:
        return _whole(sizes, self.targets(sizes))


class FixedSizeCrop(Crop):
    """A crop whose results all have `size`: a number for a square, or `(height, width)`."""

    def __init__(self, size: CropSize, *, interpolation: str = "bilinear") -> None:
        super().__init__(interpolation)
        sides = np.ravel(size).tolist()
        if len(sides) not in (1, 2):
            raise UsageError(f"size must be a number or (height, width), not {size!r}")
        self.size = check_int("size", sides[0], 1), check_int("size", sides[-1], 1)

    def targets(self, sizes: Indices) -> Indices:
        return np.array([self.size]).repeat(len(sizes), axis=0)


class Resize(FixedSizeCrop, known_as="Resize"):
    """The whole image, squashed to `size`.

    Args:
        size: The result's side, or its `(height, width)`.
        interpolation: "bilinear", "bicubic" or "lanczos", as in Pillow.
    """

    exact = True

    def windows(self, sizes: Indices, keys: RandomKeys) -> Window:
        return _whole(sizes, self.targets(sizes))


class ResizeAndPad(FixedSizeCrop, known_as="ResizeAndPad"):
    """The whole image in its own proportions, centred on a colour.

    As in LLaVA, the picture is what padding first and resizing afterwards would give.

    Args:
        size: The result's side, or its `(height, width)`.
        fill: The colour around it: a level from 0 to 255, or red, green and blue.
        interpolation: "bilinear", "bicubic" or "lanczos", as in Pillow.
    """

    exact = True

    def __init__(
        self, size: CropSize, fill: int | Sequence[int] = 0, *, interpolation: str = "bilinear"
    ) -> None:
        super().__init__(size, interpolation=interpolation)
        levels = np.ravel(fill).tolist()
        if len(levels) not in (1, 3):
            raise UsageError(f"fill must be a number or (red, green, blue), not {fill!r}")
        self.fill = tuple(check_int("fill", level, 0, 255) for level in (levels * 3)[:3])

    def windows(self, sizes: Indices, keys: RandomKeys) -> Window:
        targets = self.targets(sizes)
        padded = _covering(targets, sizes)
        return np.stack([0 * sizes, sizes, -((padded - sizes) // 2), padded / targets], axis=-1)


class RandomResizedCrop(FixedSizeCrop, known_as="RandomResizedCrop"):
    """A box of random area and shape, with the distribution of torchvision's class of this name.

    Args:
        size: The result's side, or its `(height, width)`.
        scale: The least and the most of the image's area that the box covers.
        ratio: The least and the most width of the box, over its height.
        interpolation: "bilinear", "bicubic" or "lanczos", as in Pillow.
    """

    def __init__(
        self,
        size: CropSize,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        *,
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__(size, interpolation=interpolation)
        self.scale = check_interval("scale", scale, 0, 1e6)
        self.ratio = check_interval("ratio", ratio, 0, 1e6)
        if self.scale[1] == 0:
            raise UsageError(f"scale must reach above 0, not {scale!r}")
        if self.ratio[0] == 0:
            raise UsageError(f"ratio must be above 0, not {ratio!r}")

    def windows(self, sizes: Indices, keys: RandomKeys) -> Window:
        numbers = order.uniform(keys, "crop", 2 + 2 * _ATTEMPTS)
        return _random_boxes(sizes, numbers, np.array([self.scale, self.ratio, self.size], float))


@leaf
def _random_extent(height: int, width: int, numbers: Window, limits: Window) -> tuple[int, int]:
    """Zeros if no attempt fits the image."""
    scale, ratio = limits[0], limits[1]
    for attempt in range(_ATTEMPTS):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * numbers[2 + 2 * attempt])
        shape = ratio[0] * (ratio[1] / ratio[0]) ** numbers[3 + 2 * attempt]
        rows, columns = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < rows <= height and 0 < columns <= width:
            return rows, columns
    return 0, 0


@kernel(array("int64", 2), array("float64", 2), array("float64", 2))
def _random_boxes(sizes: Indices, numbers: Window, limits: Window) -> Window:
    """`limits` has the rows scale, ratio and size."""
    windows = np.empty((len(sizes), 2, 4))
    for i in range(len(sizes)):
        height, width = sizes[i, 0], sizes[i, 1]
        extents = _random_extent(height, width, numbers[i], limits)
        centred = extents[0] == 0
        if centred:  # the largest box of an allowed shape
            rows, columns = round(width / limits[1, 0]), round(height * limits[1, 1])
            extents = max(min(rows, height), 1), max(min(columns, width), 1)
        for axis in range(2):
            slack, window = sizes[i, axis] - extents[axis], windows[i, axis]
            window[LOW] = window[START] = (
                slack // 2 if centred else int((slack + 1) * numbers[i, axis])
            )
            window[HIGH], window[STEP] = (
                window[LOW] + extents[axis],
                extents[axis] / limits[2, axis],
            )
    return windows


class _ResizeThenCrop(FixedSizeCrop):
    """Scales the whole image, as torchvision's `Resize` does, before a box of `size` is taken."""

    def __init__(
        self, size: CropSize, resize: int | None = None, *, interpolation: str = "bilinear"
    ) -> None:
        super().__init__(size, interpolation=interpolation)
        self.resize = None if resize is None else check_int("resize", resize, min(self.size))

    def _scaled_sizes(self, sizes: Indices) -> Indices:
        covering = _covering(sizes, self.targets(sizes))
        if self.resize is None:
            return covering
        asked = sizes * self.resize // sizes.min(axis=1, keepdims=True)
        return np.where((asked >= self.size).all(axis=1, keepdims=True), asked, covering)


class RandomCrop(_ResizeThenCrop, known_as="RandomCrop"):
    """Scale the whole image, and then take a box anywhere in it.

    Args:
        size: The result's side, or its `(height, width)`.
        resize: The length of the short edge before the crop. By default, just enough to cover
            `size`.
        interpolation: "bilinear", "bicubic" or "lanczos", as in Pillow.
    """

    def windows(self, sizes: Indices, keys: RandomKeys) -> Window:
        scaled, targets = self._scaled_sizes(sizes), self.targets(sizes)
        corners = _random_corners(scaled - targets, order.uniform(keys, "crop", 2))
        return scaled_windows(sizes, scaled, corners, targets, self.interpolation)


class CenterCrop(_ResizeThenCrop, known_as="CenterCrop"):
    """Scale the whole image, and then take the box in its middle.

    Args:
        size: The result's side, or its `(height, width)`.
        resize: The length of the short edge before the crop. By default, just enough to cover
            `size`.
        interpolation: "bilinear", "bicubic" or "lanczos", as in Pillow.
    """

    exact = True

    def windows(self, sizes: Indices, keys: RandomKeys) -> Window:
        scaled, targets = self._scaled_sizes(sizes), self.targets(sizes)
        corners = _centred_corners(scaled - targets)
        return scaled_windows(sizes, scaled, corners, targets, self.interpolation)


class AspectBuckets(Crop, known_as="AspectBuckets"):
    """Each image goes to the nearest of a set of shapes, and a batch holds one shape.

    The shapes have proportions up to 4:1. An image is scaled to cover its shape, and cropped.

    Args:
        resolution: A shape has about the square of this in pixels, and never more.
        step: Every side is a multiple of this.
        center: Crop in the middle, and not at random.
        upscale: If False, an image too small for its shape gets a smaller one, as far as `step`
            and `min_side` allow.
        min_side: The least side of a shape.
        max_side: The greatest side of a shape.
        interpolation: "bilinear", "bicubic" or "lanczos", as in Pillow.
    """

    one_size = False
    _defaults: ClassVar[Mapping[str, Any]] = {
        "center": False,
        "upscale": True,
        "min_side": None,
        "max_side": None,
    }

    def __init__(
        self,
        resolution: int,
        step: int = 64,
        *,
        center: bool = False,
        upscale: bool = True,
        min_side: int | None = None,
        max_side: int | None = None,
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__(interpolation)
        self.step = check_int("step", step, 1)
        self.resolution = check_int("resolution", resolution, self.step)
        check_flag("center", center)
        check_flag("upscale", upscale)
        self.center, self.upscale = bool(center), bool(upscale)
        self.max_side = None if max_side is None else check_int("max_side", max_side, self.step)
        self.min_side = (
            None if min_side is None else check_int("min_side", min_side, 1, self._square_side)
        )

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.center

    @property
    def layout(self) -> tuple[Any, ...]:
        """Crops that agree in this put every image in the same bucket."""
        return self.resolution, self.step, self.upscale, self.min_side, self.max_side

    def _stepped(self, side: int) -> int:
        return min(side, self.max_side or side) // self.step * self.step

    @property
    def _square_side(self) -> int:
        return self._stepped(self.resolution)

    @property
    def _least_side(self) -> int:
        return -(-(self.min_side or 1) // self.step) * self.step

    @cached_property
    def _shapes(self) -> Indices:
        """From the tallest to the widest."""
        shapes = {(self._square_side, self._square_side)}
        for short in range(self._least_side, self._square_side + 1, self.step):
            long = self._stepped(self.resolution**2 // short)
            if long <= _WIDEST_BUCKET * short:
                shapes |= {(short, long), (long, short)}
        return np.array(sorted(shapes, key=lambda shape: shape[1] / shape[0]))

    def _nearest(self, sizes: Any) -> Indices:
        ratios = self._shapes[:, 1] / self._shapes[:, 0]
        return np.asarray(
            np.searchsorted(np.sqrt(ratios[1:] * ratios[:-1]), sizes[:, 1] / sizes[:, 0])
        )

    def buckets(self, sizes: Any) -> Indices:
        """A number for each image, which is the same for those of one shape."""
        if self.upscale:
            return self._nearest(sizes)
        rows, columns = (self.targets(sizes) // self.step).T
        return np.asarray(rows * (self._shapes.max() // self.step + 1) + columns)

    def targets(self, sizes: Indices) -> Indices:
        shapes = self._shapes[self._nearest(sizes)]
        if self.upscale:
            return shapes
        return np.asarray(np.clip(sizes // self.step * self.step, self._least_side, shapes))

    def windows(self, sizes: Indices, keys: RandomKeys) -> Window:
        targets = self.targets(sizes)
        scaled = _covering(sizes, targets)
        if self.center:
            corners = _centred_corners(scaled - targets)
        else:
            corners = _random_corners(scaled - targets, order.uniform(keys, "crop", 2))
        return scaled_windows(sizes, scaled, corners, targets, self.interpolation)


def check_windows(crop: Crop, sizes: Indices, windows: Window) -> None:
    """A new crop's mistake would otherwise look like damage to the image."""
    if windows.shape == (*sizes.shape, 4):
        low, high = windows[..., LOW], windows[..., HIGH]
        if ((low >= 0) & (low < high) & (high <= sizes)).all():
            return
    raise ValueError(f"the windows of {crop!r} must be images x 2 x 4, and lie inside the images")


def public_crops() -> dict[str, type[Crop]]:
    """The crops that users can make, by name, in the order of this file."""
    return {
        name: kind
        for name, kind in globals().items()
        # In Python 3.10, a generic alias passes `isinstance(kind, type)` and breaks `issubclass`.
        if type(kind) is ABCMeta and issubclass(kind, Crop)
        if not (inspect.isabstract(kind) or kind is Whole)
    }


def scaled_windows(
    sizes: Indices, scaled: Indices, corners: Indices, targets: Indices, interpolation: str
) -> Window:
    """Resize the whole, then crop: the filter reaches past the box."""
    step = sizes / scaled
    reach = np.maximum(step, 1) * FILTERS[interpolation]
    low = np.floor((corners + 0.5) * step - reach).clip(0)
    high = np.minimum(np.ceil((corners + targets - 0.5) * step + reach), sizes)
    return np.stack([low, high, corners * step, step], axis=-1)


def _whole(sizes: Indices, targets: Indices) -> Window:
    return np.stack([0 * sizes, sizes, 0 * sizes, sizes / targets], axis=-1)


def _centred_corners(slack: Indices) -> Indices:
    return np.rint(slack / 2).astype(np.int64)


def _random_corners(slack: Indices, numbers: Window) -> Indices:
    """Whole numbers from 0 to `slack`, both included."""
    return ((slack + 1) * numbers).astype(np.int64)


def _covering(sizes: Indices, targets: Indices) -> Indices:
    """The least sizes of the same shape that hold the targets, rounded as torchvision does."""
    return np.maximum(targets, sizes * targets[:, ::-1] // sizes[:, ::-1])
