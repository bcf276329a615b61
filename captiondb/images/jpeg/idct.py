"""The inverse DCT of two blocks at once, to 8 x 8 pixels or straight to a reduced size.

It gives the numbers of libjpeg's accurate integer method. That is a product with a matrix of
integers, rounded after the columns and after the rows, so the order of its sums does not matter.
Only overflow would, and a transform says when a block comes near it.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from captiondb.runtime import simd
from captiondb.runtime.native import leaf
from captiondb.runtime.simd import Memory, Register

BLOCK = 64

# Frequencies are multiplied in pairs, the even ones first.
_ORDER = 0, 4, 2, 6, 1, 3, 5, 7
_PAIRS = range(4)
# For each size: the bits of fraction, and the weights of the frequencies, in that order, for each
# pixel of the first half. Its mirror image in the second half takes the odd ones negated.
_WEIGHTS = {
    8: (
        13,
        [
            (8192, 8192, 10703, 4433, 11363, 9633, 6437, 2260),
            (8192, -8192, 4433, -10704, 9633, -2259, -11362, -6436),
            (8192, -8192, -4433, 10704, 6437, -11362, 2261, 9633),
            (8192, 8192, -10703, -4433, 2260, -6436, 9633, -11363),
        ],
    ),
    4: (
        14,
        [
            (16384, 0, 15137, -6270, 20995, 7373, -4926, -4176),
            (16384, 0, -15137, 6270, 8697, -17799, 11893, -1730),
        ],
    ),
    2: (15, [(32768, 0, 0, 0, 29692, -10426, 6967, -5906)]),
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
    """One pass over four columns or rows of each block: a vector of ints for each pixel."""
    bits, rows = _WEIGHTS[size]
    shift += bits

    def plus(total: Register, pair: int, weights: Sequence[int]) -> Register:
        """Negated weights let 32768 fit a short, and mirrored rows share products."""
        a, b = weights[2 * pair : 2 * pair + 2]
        if a == 0:
            return total
        product = simd.dot_pairs(
            pairs[pair], pairs[pair].constant(*((-a, -b) if a > 0 else (a, b)))
        )
        return total - product if a > 0 else total + product

    rounding = pairs[0].constant((2 * level + 1) << shift - 1, kind=simd.INTS)
    evens = [plus(plus(rounding, 0, weights), 1, weights) for weights in rows]
    odds = [
        simd.dot_pairs(pairs[2], pairs[2].constant(*weights[4:6]))
        + simd.dot_pairs(pairs[3], pairs[3].constant(*weights[6:]))
        for weights in rows
    ]
    first = [(even + odd) >> shift for even, odd in zip(evens, odds, strict=True)]
    second = [(even - odd) >> shift for even, odd in zip(evens, odds, strict=True)]
    return first + second[::-1]


def _transposed(rows: Sequence[Register]) -> list[Register]:
    """From four rows, each of the four pairs, to the four pairs, each of four rows."""
    ints = [row.view(simd.INTS) for row in rows]
    for _ in range(2):
        ints = [part for i in range(2) for part in simd.interleave(ints[i], ints[i + 2])]
    return [pair.view(simd.SHORTS) for pair in ints]


def _inverse(
    size: int,
    planes: Memory,
    targets: Sequence[Register],
    stride: Register,
    coefficients: Memory,
    sources: Sequence[Register],
    quantizers: Memory,
    table: Register,
) -> Register:
    def dequantized(at: int) -> Register:
        a, b = (coefficients.load(source + at, simd.HALF_SHORTS) for source in sources)
        factors = quantizers.load(table + at, simd.HALF_SHORTS)
        return a.joined(b) * factors.joined(factors)

    left, right = (
        _transform([dequantized(half + 8 * pair) for pair in _PAIRS], size, -_EXTRA_BITS, 0)
        for half in (0, BLOCK // 2)
    )
    rows = [simd.narrow(a, b) for a, b in zip(left, right, strict=True)]
    magnitudes = abs(rows[0])
    for row in rows[1:]:
        magnitudes |= abs(row)

    for top in range(0, size, 4):
        pairs = _transposed([rows[(top + y) % size] for y in range(4)])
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
            for target, half in zip(
                targets, squares[vector].view(simd.BYTES).halves(), strict=True
            ):
                planes.store(target + stride * (top + y), half.shuffle(range(at, at + size)))
    return (magnitudes & -_LIMIT).view(simd.BYTES).matches(0) - 0xFFFFFFFF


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
        targets, sources = (target, other_target), (source, other_source)
        return _inverse(size, planes, targets, stride, coefficients, sources, quantizers, table)

    return transform


to_8x8, to_4x4, to_2x2 = _of_size(8), _of_size(4), _of_size(2)


@leaf
def to_1x1(planes: NDArray[np.uint8], target: int, dc: int) -> int:
    """The mean of one block, from its dequantized DC value. Not 0 if that comes near overflow."""
    planes[np.uint64(target)] = min(max((dc + 4 >> 3) + 128, 0), 255)
    return int(abs(dc) << _EXTRA_BITS >= _LIMIT)
