"""What a family of processors makes of an image: resized pictures, which are cut into cells."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from captiondb.images.operations.cells import Cell, table_of
from captiondb.images.resize import Window, whole_window
from captiondb.pipeline.crops import scaled_windows

Size = tuple[int, int]  # height and width
Outputs = dict[str, Any]  # as a processor returns them for a batch: arrays, and some lists
PIXELS = "pixel_values"

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


class Picture(NamedTuple):
    """One resize of an image. If its cells cover more than it does, it is centred on black."""

    window: Window
    size: Size
    grid: Size  # the rows and columns of cells that it gives, which may be none
    follows: bool  # It is made from the picture before it, and not from the image.


class Layout(NamedTuple):
    """All that follows from an image's size."""

    pictures: Sequence[Picture]  # Their cells, and then zeros, fill `PIXELS`.
    outputs: Outputs  # for a batch of this image alone. `PIXELS` has only its shape.
    shortcut: Sequence[Picture] = ()  # less work for the same cells, unless the image is very rough


class Unsupported(Exception):
    """A setting that a family does not describe. The message is its name."""


class Family(ABC):
    """Reads a processor's settings, and lays out an image of any size as the processor would.

    Sizes come from the functions of the processor's own module where it has them, and so follow
    its release. Any error in `__init__` means that the processor is called itself.
    """

    cell: Cell

    def __init__(self, settings: Any) -> None:
        self._module = type(settings).__module__
        self.interpolation = _FILTERS[settings.resample]
        if not settings.do_resize:
            raise Unsupported("do_resize")
        scale = settings.rescale_factor if settings.do_rescale else 1
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
        self.lines = np.empty((3, 2), np.float32)
        self.lines[:, 0], self.lines[:, 1] = np.divide(mean, scale), np.divide(scale, std)
        self.levels = table_of(self.lines)  # what each level of each channel becomes

    @abstractmethod
    def layout(self, size: Size) -> Layout: ...

    @property
    def rules(self) -> Any:
        return sys.modules[self._module]

    def resized(self, old: Size, new: Size, grid: Size, *, follows: bool = False) -> Picture:
        return Picture(whole_window(old, new), new, grid, follows)

    def cropped(self, old: Size, new: Size) -> Picture:
        """The one cell in the middle of the resized image."""
        sizes, scaled, cell = np.array([old, new, self.cell.size])
        window = scaled_windows(sizes, scaled, (scaled - cell) // 2, cell, self.interpolation)
        return Picture(window, self.cell.size, (1, 1), False)

    def covering(self, grid: Size) -> Size:
        """The pixels of so many cells."""
        return grid[0] * self.cell.height, grid[1] * self.cell.width

    def grid_of(self, size: Size) -> Size:
        return size[0] // self.cell.height, size[1] // self.cell.width


def constant(value: Any, *shape: int) -> Any:
    """An array of one value, which takes no memory."""
    return np.broadcast_to(value, shape)


def pixels(*shape: int) -> Outputs:
    return {PIXELS: constant(np.float32(0), *shape)}


def sides(size: Any) -> Size:
    """Of a setting such as `crop_size`."""
    return size["height"], size["width"]


def batch_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Images' arrays are joined along their first axis, and padded to the longest on the others."""
    first, *others = zip(*shapes, strict=True)
    return sum(first), *map(max, others)


def concatenated(
    tensors: Sequence[Any], fill: int = 0, *, left: bool = False, rejoin: Any = None
) -> Any:
    """In one of `batch_shape`. The padding is `fill`, and with `left` comes before the values.

    `rejoin` gives tensors that already lie end to end as one of that shape, and otherwise None.
    """
    from torch.utils.data import default_collate

    shape = batch_shape([tensor.shape for tensor in tensors])
    if rejoin and (whole := rejoin(tensors, shape)) is not None:
        return whole
    # In a worker, the default collate gives shared memory, which saves a copy on the way out.
    if len({tensor.shape for tensor in tensors}) == 1:
        return default_collate(list(tensors)).flatten(0, 1)
    batch = default_collate([tensors[0].new_full((), fill).expand(shape)])[0]
    for rows, tensor in zip(batch.split(list(map(len, tensors))), tensors, strict=True):
        used = (slice(-size, None) if left else slice(size) for size in tensor.shape)
        rows[tuple(used)] = tensor
    return batch
