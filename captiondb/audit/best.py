"""Which of several copies of a picture to keep.

Neither pixels nor bytes tell the original: an enlargement has more of both, and so has a PNG that
was made from a poor JPEG. So copies are compared, two at a time, by the detail that they hold.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from captiondb.images.decode import decode_stored
from captiondb.images.encoded import Encoded
from captiondb.store.base import Store

# From the weightiest to the slightest.
REASONS = _UNDAMAGED, _CAPTIONED, _DETAIL, _CAPTIONS, _SMALLER, _LARGER, _FIRST = (
    "is undamaged",
    "has a caption",
    "has the most detail",
    "has the most captions",
    "has as much detail in fewer pixels",
    "has the most pixels",
    "comes first",
)

_BLOCK = 8  # pixels: JPEG's own
_MOST_BLOCKS = 128  # along each axis. In a larger picture they are spread out.
# Without the level wave, which would count the straight edges of a poor JPEG's blocks as detail.
_WAVES = np.cos(np.outer(np.arange(1, _BLOCK), np.arange(_BLOCK) + 0.5) * np.pi / _BLOCK) / 2
_VISIBLE = 5  # A weaker coefficient may be the noise of saving the picture again.
_SMOOTH = 0.0005  # With a smaller share of visible ones, a doubled picture cannot be told.
_SAME_SIZE = 1.02
# How many times as much detail is a clear lead: on JPEG's grid, off it, and if all else is equal.
_ON_GRID, _OFF_GRID, _SLIGHTLY = 1.5, 1.15, 1.1


class Copy(NamedTuple):
    """What is known of a record without another look at its picture."""

    position: int
    is_undamaged: bool
    captions: int  # that are not blank
    pixels: int
    digest: int  # of the decoded pixels


def best_of(store: Store, copies: Sequence[Copy]) -> tuple[Copy, str]:
    """The copy to keep, and the slightest of the reasons by which it beat others."""
    best, *others = sorted(copies, key=lambda copy: (copy.pixels, copy.position))
    reasons: list[str] = []
    for other in others:
        for reason, own, theirs, lead in _comparisons(store, best, other):
            if own > lead * theirs:
                reasons.append(reason)
                break
            if theirs > lead * own:
                best, reasons = other, [reason]
                break
    return best, max(reasons, key=REASONS.index)


def _comparisons(
    store: Store, small: Copy, large: Copy
) -> Iterator[tuple[str, float, float, float]]:
    """In order: a reason, each copy's figure for it, and the ratio of those that decides."""
    yield _UNDAMAGED, small.is_undamaged, large.is_undamaged, 1
    yield _CAPTIONED, small.captions > 0, large.captions > 0, 1
    if small.digest == large.digest:
        yield _CAPTIONS, small.captions, large.captions, 1
    else:
        images = [image for _, image in store.with_images([small.position, large.position])]
        scale = math.sqrt(large.pixels / small.pixels)
        own, theirs = _detail(images[0], scale), _detail(images[1], 1)
        is_resized = scale > _SAME_SIZE
        # A reduced copy of a flat drawing has only its flaws to show, and those are no detail.
        is_smooth = is_resized and theirs.off_grid * max(scale / 2, 1) ** 3 < _SMOOTH
        if not is_smooth:
            yield _DETAIL, own.on_grid, theirs.on_grid, _ON_GRID
        if is_resized and not is_smooth:
            yield _DETAIL, own.off_grid, theirs.off_grid, _OFF_GRID
        yield _CAPTIONS, small.captions, large.captions, 1
        if is_smooth:
            yield _LARGER, small.pixels, large.pixels, 1
        yield _SMALLER, large.pixels, small.pixels, 1
        yield _DETAIL, own.on_grid, theirs.on_grid, _SLIGHTLY
    yield _FIRST, large.position, small.position, 1


class _Detail(NamedTuple):
    """The share of the DCT's coefficients that are visible, in blocks of the brightness."""

    on_grid: float  # Compression has set these to zero, whatever format the picture has now.
    off_grid: float  # half a block further, which is fair to a JPEG beside a resized copy


def _detail(image: Encoded, scale: float) -> _Detail:
    """Once it is enlarged by `scale`, which adds none."""
    grey = Image.fromarray(decode_stored(image)).convert("L")
    if scale > _SAME_SIZE:
        size = round(grey.width * scale), round(grey.height * scale)
        grey = grey.resize(size, Image.Resampling.LANCZOS)
    pixels, shares = np.asarray(grey), []
    for start in 0, _BLOCK // 2:
        rows, columns = (max(side - start, 0) // _BLOCK for side in pixels.shape)
        blocks = pixels[start:, start:][: rows * _BLOCK, : columns * _BLOCK]
        blocks = blocks.reshape(rows, _BLOCK, columns, _BLOCK).swapaxes(1, 2)
        blocks = blocks[:: rows // _MOST_BLOCKS + 1, :: columns // _MOST_BLOCKS + 1]
        visible = np.abs(_WAVES @ blocks @ _WAVES.T) > _VISIBLE
        shares.append(np.count_nonzero(visible) / max(visible.size, 1))
    return _Detail(*shares)
