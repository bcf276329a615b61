"""The inverse DCT of two blocks at once, to 8 x 8 pixels or straight to a reduced size.

It gives the numbers of libjpeg's accurate integer method. That is a product with a matrix of
integers, rounded after the columns and after the rows, so the order of its sums does not matter.
Only overflow would, and a transform says when a block comes near it.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

from captiondb.runtime import simd
from captiondb.runtime.native import leaf
from captiondb.runtime.simd import Memory, Register

BLOCK = 64

# Frequencies are multiplied in pairs. The low ones come first, as many blocks have no others.
_ORDER = 0, 2, 1, 3, 6, 4, 5, 7
# For each size: the bits of fraction, and the weights of the frequencies from 0 to 7 for each pixel
# of the first half. Its mirror image in the second half takes the odd ones negated.
_WEIGHTS = {
    8: (
        13,
        [
            (8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260),
            (8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436),
            (8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633),
            (8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363),
        ],
    ),
    4: (
        14,
        [
            (16384, 20995, 15137, 7373, 0, -4926, -6270, -4176),
            (16384, 8697, -15137, -17799, 0, 11893, 6270, -1730),
        ],
    ),
    2: (15, [(32768, 29692, 0, -10426, 0, 6967, 0, -5906)]),
}
_EXTRA_BITS = 2  # of fraction, kept between the two passes
# Twice what any picture has between the passes. Far beyond it, each CPU's libjpeg has its own way.
_LIMIT = 1 << 13


def _places() -> np.ndarray:
    """Where in a block each coefficient of the zigzag goes: four columns of two rows at once."""
    cells = [(row, column) for row in range(8) for column in range(8)]
    cells.sort(key=lambda cell: (sum(cell), cell[sum(cell) % 2 == 0]))
    ranks = [(_ORDER.index(row), _ORDER.index(column)) for row, column in cells]
    return np.array([x // 4 * 32 + y // 2 * 8 + x % 4 * 2 + y % 2 for y, x in ranks], np.uint16)


PLACES = _places()


def _transform(pairs: Sequence[Register], size: int, shift: int, level: int) -> list[Register]:
    """One pass over four columns or rows of each block: a vector of ints for each pixel.

    There are four pairs, or the first two where the others are zero.
    """
    bits, rows = _WEIGHTS[size]
    shift += bits
    by_frequencies = {_ORDER[2 * i : 2 * i + 2]: pair for i, pair in enumerate(pairs)}
    if len(pairs) > 2:  # Paired so, they give each product for two pixels.
        low, high = by_frequencies.pop((0, 2)), by_frequencies.pop((6, 4))
        picks = [i + i % 2 * low.type.count for i in range(low.type.count)]
        by_frequencies = {
            (0, 4): low.shuffle(picks, high),
            (6, 2): high.shuffle(picks, low),
            **by_frequencies,
        }

    rounding = pairs[0].constant((2 * level + 1) << shift - 1, kind=simd.INTS)
    first, second = [], []
    for weights in rows:
        even, odd = rounding, rounding.constant(0)
        for (one, other), pair in by_frequencies.items():
            a, b = weights[one], weights[other]
            if one % 2:
                odd += simd.dot_pairs(pair, pair.constant(a, b))
            elif a > 0:  # Negated weights let 32768 fit a short, and mirrored rows share products.
                even -= simd.dot_pairs(pair, pair.constant(-a, -b))
            elif a < 0:
                even += simd.dot_pairs(pair, pair.constant(a, b))
        first.append((even + odd) >> shift)
        second.append((even - odd) >> shift)
    return first + second[::-1]


def _transposed(rows: Sequence[Register]) -> list[Register]:
    """From four rows, each of four ints, to two pairs of shorts, each of four rows."""
    upper, lower = (simd.narrow(*rows[y : y + 2]).view(simd.INTS) for y in (0, 2))
    return [upper.shuffle_halves(range(pair, 8, 2), lower).view(simd.SHORTS) for pair in (0, 1)]


def _inverse(
    size: int,
    planes: Memory,
    targets: Sequence[Register],
    stride: Register,
    halves: Sequence[Sequence[Register]],
) -> Register:
    """From the pairs of the low columns, and of the high ones if any. Returns their magnitudes."""
    quarters: list[list[Register]] = [[] for _ in range(0, size, 4)]  # the pairs of each four rows
    for half in halves:
        rows = _transform(half, size, -_EXTRA_BITS, 0)
        for number, pairs in enumerate(quarters):
            pairs += _transposed([rows[(4 * number + y) % size] for y in range(4)])
    magnitudes = reduce(or_, (abs(pair) for pairs in quarters for pair in pairs))

    for number, pairs in enumerate(quarters):
        columns = _transform(pairs, size, _EXTRA_BITS + 3, 128)
        squares = []  # of 4 x 4 pixels, row by row
        for start in range(0, size, 4):
            a, b, c, d = (columns[(start + x) % size] for x in range(4))
            square = simd.narrow(simd.narrow(a, b), simd.narrow(c, d))
            squares.append(square.shuffle_halves(4 * x + y for y in range(4) for x in range(4)))
        if size == 8:
            squares = simd.interleave(*(square.view(simd.INTS) for square in squares))
        pitch = max(size, 4)
        for y in range(min(size, 4)):
            vector, at = divmod(y * pitch, simd.HALF)
            for target, row in zip(targets, squares[vector].view(simd.BYTES).halves(), strict=True):
                planes.store(target + stride * (4 * number + y), row.shuffle(range(at, at + size)))
    return magnitudes


def _any(vector: Register) -> Register:
    """Not 0 if any bit is set."""
    return vector.view(simd.BYTES).matches(0) - 0xFFFFFFFF


def _of_size(size: int) -> Callable[..., int]:
    @simd.generated
    def transform(
        planes: Memory,
        target: Register,
        other_target: Register,
        stride: Register,
        coefficients: Memory,
        source: Register,
        other_source: Register,
        quantizers: Memory,
        table: Register,
    ) -> Register:
        """Dequantize and transform two blocks, which may be one. Not 0 near overflow."""

        def both(at: int) -> Register:
            a, b = (coefficients.load(own + at, simd.HALF_SHORTS) for own in (source, other_source))
            return a.joined(b)

        def inverse(*halves: Sequence[int]) -> None:
            pairs = [[both(at) * factors(at) for at in half] for half in halves]
            magnitudes.set(_inverse(size, planes, (target, other_target), stride, pairs))

        def factors(at: int) -> Register:
            half = quantizers.load(table + at, simd.HALF_SHORTS)
            return half.joined(half)

        starts = range(0, BLOCK, 8)
        magnitudes = simd.Variable(table.constant(0, kind=simd.SHORTS))
        has_detail = _any(reduce(or_, map(both, starts[2:]))).compare("!=", 0)
        with simd.either(has_detail) as (detailed, smooth):
            with detailed:
                inverse(starts[:4], starts[4:])
            with smooth:
                inverse(starts[:2])
        return _any(magnitudes.get() & -_LIMIT)

    return transform


to_8x8, to_4x4, to_2x2 = _of_size(8), _of_size(4), _of_size(2)


@leaf
def to_1x1(planes: NDArray[np.uint8], target: int, dc: int) -> int:
    """The mean of one block, from its dequantized DC value. Not 0 if that comes near overflow."""
    planes[np.uint64(target)] = min(max((dc + 4 >> 3) + 128, 0), 255)
    return int(abs(dc) << _EXTRA_BITS >= _LIMIT)
