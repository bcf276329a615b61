"""What a picture looks like, in a few hundred bytes that survive resizing and recompression."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from xxhash import xxh3_64_intdigest

from captiondb.images.decode import decode_stored
from captiondb.images.encoded import Encoded, Pixels, upright

# Where each part of a sketch starts.
DETAIL = 0  # the mean difference of neighbouring cells, in quarters of a grey level
SIDE = 1  # that of a square with as many pixels, up to 255
BRIGHTNESS = 2  # 16 x 16 cells
COLOUR = BRIGHTNESS + 256  # Cb and Cr, in 8 x 8 cells each
POSITIVE = COLOUR + 128  # a bit for each of the DCT's 32 x 32 coefficients that clearly is
NEGATIVE = POSITIVE + 128
SKETCH_BYTES = NEGATIVE + 128

FEATURELESS = 0  # Every other hash has its top bit, which is that of the mean brightness.

_SQUARE = 32
_LEAST_DECODED = 2 * _SQUARE
_LEAST_DETAIL = 4
# Scaled so that a coefficient is the height of its wave, in grey levels.
_COSINES = (
    np.cos(np.outer(np.arange(_SQUARE), np.arange(_SQUARE) + 0.5) * np.pi / _SQUARE) * 2 / _SQUARE
)
# Compression moves a coefficient by less than the first, or the second over the picture's side.
_NOISE, _PIXEL_NOISE = 0.06, 25


class Appearance(NamedTuple):
    """What is compared to tell whether two pictures are copies, exact or near."""

    digest: int  # of the decoded pixels
    hash: int  # pHash, or FEATURELESS
    sketch: bytes


def look_of(image: Encoded) -> Appearance:
    """Of the upright picture, squashed to a square."""
    format = image.format
    shrinks = (by for by in (8, 4, 2) if min(format.height, format.width) >= by * _LEAST_DECODED)
    shrink = next(shrinks, 1) if format.codec == "jpeg" else 1
    pixels = decode_stored(image, shrink)
    small = upright(_squashed(pixels, format.stored_size), format.orientation)
    grey, blue, red = Image.fromarray(small).convert("YCbCr").split()
    cells = np.asarray(grey.reduce(2))
    detail = _detail(cells.astype(np.int16))
    waves = _COSINES @ np.asarray(grey) @ _COSINES.T
    side = math.isqrt(format.height * format.width)
    noise = max(_NOISE, _PIXEL_NOISE / side)
    parts = cells, blue.reduce(4), red.reduce(4), np.packbits([waves > noise, waves < -noise])
    sketch = b"".join([bytes([detail, min(side, 255)]), *(part.tobytes() for part in parts)])
    if detail >= _LEAST_DETAIL:
        return Appearance(_digest(pixels, format.orientation), _phash(waves[:8, :8]), sketch)
    # What tells such pictures apart, if anything does, is too fine for a reduced scale.
    whole = upright(decode_stored(image) if shrink > 1 else pixels, format.orientation)
    return Appearance(_digest(whole, 1), FEATURELESS, sketch)


def _squashed(pixels: Pixels, stored_size: tuple[int, int]) -> Pixels:
    # A shrunken image ends in a part pixel, which must not stretch the rest.
    (height, width), shrink = stored_size, round(stored_size[1] / pixels.shape[1])
    box = (0, 0, width / shrink, height / shrink)
    picture = Image.fromarray(pixels)
    return np.asarray(picture.resize((_SQUARE, _SQUARE), Image.Resampling.LANCZOS, box, 3))


def _detail(cells: NDArray[np.int16]) -> int:
    steps = np.abs(cells[1:] - cells[:-1]) + np.abs(cells[:, 1:] - cells[:, :-1]).T
    return min(255, 2 * int(steps.sum()) // steps.size)


def _digest(pixels: Pixels, orientation: int) -> int:
    data = np.ascontiguousarray(pixels).reshape(-1).data
    return xxh3_64_intdigest(data, seed=pixels.shape[1] << 4 | orientation)


def _phash(waves: NDArray[Any]) -> int:
    """Which of the 64 lowest frequencies are above their median.

    In a symmetric picture most are zero, like the median, and noise would choose their bits.
    """
    low, high = np.sort(waves, axis=None)[31:33]
    bits = np.packbits(waves > (low + high) / 2 + _NOISE)
    return 1 << 63 | int.from_bytes(bits.tobytes(), "big")
