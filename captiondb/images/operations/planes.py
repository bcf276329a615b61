"""The form in which the operations take an image."""

from typing import NamedTuple

import numpy as np

from captiondb.images.encoded import Pixels
from captiondb.runtime import simd
from captiondb.runtime.native import leaf
from captiondb.runtime.simd import VECTOR, Memory, Register


class Planes(NamedTuple):
    """Three channels, one after another. Rows lie `pitch` apart, a whole number of vectors.

    What lies between the width and the pitch means nothing, and any operation may change it.
    """

    data: Pixels
    height: int
    width: int
    pitch: int


@simd.generated
def _copy_vector(target: Memory, target_at: Register, source: Memory, source_at: Register) -> None:
    target.store(target_at, source.load(source_at, simd.BYTES))


@leaf
def copy(target: Pixels, target_at: int, source: Pixels, source_at: int, count: int) -> None:
    """Between two different arrays. Numba's own slice assignment is slow, and slow to compile."""
    if count < VECTOR:
        while count > 0:
            count -= 1
            target[np.uint64(target_at + count)] = source[np.uint64(source_at + count)]
        return
    for start in range(0, count, VECTOR):
        at = min(start, count - VECTOR)
        _copy_vector(target, target_at + at, source, source_at + at)


def widened(pixels: Register) -> list[Register]:
    """A vector of bytes as two of shorts, which `simd.narrow` puts together again."""
    return [half.view(simd.SHORTS) for half in simd.interleave(pixels, pixels.constant(0))]


FACTOR_ONE, LARGEST_FACTOR = 512, 60  # `away_from` takes factors in fixed point, as shorts.


def away_from(base: Register, value: Register, factor: Register) -> Register:
    """`base + factor * (value - base)`, rounded down as Pillow's and torchvision's blends are."""
    return base + simd.multiply_high((value - base) << 7, factor)
