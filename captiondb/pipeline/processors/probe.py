"""A few pictures on which our result is compared with a processor's own."""

from functools import cache
from typing import Any

import numpy as np

from captiondb.columns.format import Array
from captiondb.images.encoded import Blobs, ImageFormat, Pixels
from captiondb.images.region import Formats
from captiondb.pipeline.processors.canvas import ProcessorCanvas
from captiondb.pipeline.processors.layout import PIXELS, Family, Outputs

SIZES = (75, 301), (487, 110), (641, 1733)
_LEAST_DECIBELS = 45


@cache
def pictures() -> list[Pixels]:
    """Noise, in which another filter or a shift shows more than in any photograph.

    It is too faint to be clipped, which would show the order of a resize's two passes.
    """
    generator = np.random.default_rng(0)
    return [generator.integers(48, 208, (*size, 3), np.uint8) for size in SIZES]


def agrees(family: Family, expected: Outputs) -> bool:
    """Whether the family makes these outputs of the pictures."""
    formats = Formats.of([ImageFormat("raw", *size, size) for size in SIZES])
    layouts, flipped = list(map(family.layout, SIZES)), np.zeros(len(SIZES), bool)
    canvas = ProcessorCanvas(
        family, layouts, formats, flipped, None, None, lambda _, size: np.empty(size, np.uint8)
    )
    canvas.draw(0, Blobs.of([picture.reshape(-1).data for picture in pictures()]))
    ours = {
        name: value.bits if isinstance(value, Array) else value
        for name, value in canvas.outputs().items()
    }
    return are_alike(ours, expected, np.ptp(family.levels, axis=1).min())


def are_alike(ours: Outputs, theirs: Outputs, peak: float = 0) -> bool:
    """Whether all is equal, but for the noise that pixels with a range of `peak` may have."""
    most = peak**2 / 10 ** (_LEAST_DECIBELS / 10)
    return ours.keys() == theirs.keys() and all(
        _is_alike(ours[name], theirs[name], most if name == PIXELS else 0) for name in ours
    )


def _is_alike(ours: Any, theirs: Any, most: float) -> bool:
    if isinstance(ours, list) or isinstance(theirs, list):
        return type(ours) is type(theirs) and repr(ours) == repr(theirs)
    import torch

    ours = torch.as_tensor(ours)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not most:
        return torch.equal(ours, theirs)
    # In short runs, so that one wrong tile does not drown among the right ones.
    runs = zip(*(np.array_split(one.numpy().ravel(), 64) for one in (ours, theirs)), strict=True)
    return all(np.square(a - b).mean() <= most for a, b in runs)
