"""Joined pictures in colours that the eye can tell apart, whatever their channels and depth."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_SIDE = 640
_FEW, _MANY = 64, 1024  # values: any picture with so few is a mask, and none in RGB has more
_UNLIKE = 32  # levels between two colours
# What each byte of a label adds to red, green and blue. The first three bytes' have an odd
# determinant, so every label of up to 24 bits has a colour of its own, the same in each record.
_STEPS = np.array(
    [
        [97, 151, 80, 114, 47, 136, 6, 161],
        [181, 66, 161, 34, 67, 46, 208, 232],
        [53, 220, 182, 90, 81, 170, 21, 174],
    ]
).T


def visible(values: NDArray[Any], is_mask: bool) -> NDArray[np.uint8]:
    """A small picture. Labels get colours, and other values that are not RGB a range of greys."""
    values = np.atleast_3d(values)
    sample = _shrunk(np.nan_to_num(values, posinf=0, neginf=0))
    if not (sample == sample.round()).all():
        return _stretched(sample[..., 0])
    channels = sample.shape[2]
    labels = sample.astype(np.int64) @ (256**sample.itemsize) ** np.arange(channels)
    _, firsts = np.unique(labels, return_index=True)
    is_rgb = channels >= 3 and values.dtype == np.uint8
    if len(firsts) <= _FEW or (is_mask and (len(firsts) <= _MANY or not is_rgb)):
        if is_rgb and _are_unlike(sample.reshape(-1, channels)[firsts, :3]):
            return sample[..., :3]
        coloured: NDArray[np.uint8] = (labels[..., None].view(np.uint8) @ _STEPS).astype(np.uint8)
        return coloured
    if not is_rgb:
        return _stretched(sample[..., 0])
    picture = Image.fromarray(values[..., :3])
    picture.thumbnail((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    return np.asarray(picture)


def _shrunk(values: NDArray[Any]) -> NDArray[Any]:
    """By leaving pixels out, as a blend of two labels would be a third."""
    scale = max(max(values.shape[:2]) / _SIDE, 1)
    rows, columns = (
        (np.arange(round(n / scale) or 1) * scale).astype(int) for n in values.shape[:2]
    )
    return values.take(rows, axis=0).take(columns, axis=1)


def _are_unlike(colours: NDArray[np.uint8]) -> bool:
    distances = np.abs(colours[:, None].astype(np.int16) - colours).max(axis=2)
    return bool(np.count_nonzero(distances < _UNLIKE) == len(colours))


def _stretched(values: NDArray[Any]) -> NDArray[np.uint8]:
    """From black, for zero or the lowest value, to white for the highest."""
    above = values.astype(np.float64) - min(values.min(), 0)
    greys: NDArray[np.uint8] = (above * 255 / (above.max() or 1)).round().astype(np.uint8)
    return greys
