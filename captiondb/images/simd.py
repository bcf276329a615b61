"""The two vector operations that resizing is made of, as portable LLVM code.

LLVM turns them into AVX2, SSE or NEON. They use integers only, so every CPU gives the same pixels.
Shuffles stay inside each 16-byte half of a vector, where x86 has one instruction for them.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from captiondb.runtime.native import I8, I16, I32, I64, INT, Memory

VECTOR = 32  # bytes
HALF = 16
WEIGHT_BITS = 14


def _shuffle(builder: Any, a: Any, b: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(picks)), picks))


def _interleave(builder: Any, a: Any, b: Any) -> list[Any]:
    """Alternate the bytes of `a` and `b`: the low eight of each half, then the high eight."""
    return [
        _shuffle(
            builder,
            a,
            b,
            [
                half + part + i + side
                for half in (0, HALF)
                for i in range(8)
                for side in (0, VECTOR)
            ],
        )
        for part in (0, 8)
    ]


def _narrow(builder: Any, a: Any, b: Any, kind: Any, low: int, high: int) -> Any:
    """Saturate two vectors into one of narrower numbers, in the order that undoes `_interleave`."""
    count = a.type.count
    halves = (0, count, count // 2, count + count // 2)
    both = _shuffle(builder, a, b, [start + i for start in halves for i in range(count // 2)])
    for comparison, limit in ((">", high), ("<", low)):
        bound = ir.Constant(both.type, [limit] * 2 * count)
        both = builder.select(builder.icmp_signed(comparison, both, bound), bound, both)
    return builder.trunc(both, ir.VectorType(kind, 2 * count))


def _dot_pairs(builder: Any, pixels: Any, weights: Any) -> Any:
    """Multiply sixteen 16-bit numbers by their weights, and add neighbours."""
    wide = ir.VectorType(I32, 16)
    pixels = builder.bitcast(pixels, weights.type)
    products = builder.mul(builder.sext(pixels, wide), builder.sext(weights, wide))
    even, odd = (_shuffle(builder, products, products, list(range(i, 16, 2))) for i in (0, 1))
    return builder.add(even, odd)


@intrinsic
def blend(
    typing_context: Any,
    target: Any,
    target_at: Any,
    source: Any,
    source_at: Any,
    stride: Any,
    weights: Any,
    weights_at: Any,
    pairs: Any,
) -> Any:
    """Store the weighted sum of `2 * pairs` vectors that lie `stride` apart in `source`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to, of, by = (Memory(context, builder, signature.args[i], values[i]) for i in (0, 2, 5))
        to_at, of_at, step, by_at, count = (values[i] for i in (1, 3, 4, 6, 7))
        pixels, sums = ir.VectorType(I8, VECTOR), ir.VectorType(I32, 8)
        zero = ir.Constant(pixels, None)
        one_half = ir.Constant(sums, [1 << WEIGHT_BITS - 1] * 8)
        totals = [cgutils.alloca_once_value(builder, one_half) for _ in range(4)]

        with cgutils.for_range(builder, count) as loop:
            tap = builder.mul(loop.index, I64(2))
            at = builder.add(of_at, builder.mul(tap, step))
            pair = by.load(builder.add(by_at, tap), ir.VectorType(I32, 1))
            pair = builder.bitcast(_shuffle(builder, pair, pair, [0] * 8), ir.VectorType(I16, 16))
            mixed = _interleave(
                builder, of.load(at, pixels), of.load(builder.add(at, step), pixels)
            )
            widened = [part for both in mixed for part in _interleave(builder, both, zero)]
            for total, part in zip(totals, widened, strict=True):
                builder.store(
                    builder.add(builder.load(total), _dot_pairs(builder, part, pair)), total
                )

        shift = ir.Constant(sums, [WEIGHT_BITS] * 8)
        results = [builder.ashr(builder.load(total), shift) for total in totals]
        low, high = (
            _narrow(builder, results[i], results[i + 1], I16, -32768, 32767) for i in (0, 2)
        )
        to.store(to_at, _narrow(builder, low, high, I8, 0, 255))

    return types.void(target, INT, source, INT, INT, weights, INT, INT), generate


@intrinsic
def transpose(
    typing_context: Any,
    target: Any,
    target_at: Any,
    target_stride: Any,
    target_gap: Any,
    source: Any,
    source_at: Any,
    source_stride: Any,
    source_gap: Any,
) -> Any:
    """Transpose two blocks of 16 x 16 bytes. Rows lie `stride` apart, and the blocks `gap`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to, of = (Memory(context, builder, signature.args[i], values[i]) for i in (0, 4))

        def places(row: int, at: Any, stride: Any, gap: Any) -> tuple[Any, Any]:
            first = builder.add(at, builder.mul(I64(row), stride))
            return first, builder.add(first, gap)

        rows = []
        for row in range(HALF):
            a, b = (of.load(at, ir.VectorType(I8, HALF)) for at in places(row, *values[5:]))
            rows.append(_shuffle(builder, a, b, list(range(VECTOR))))
        for _ in range(4):  # Each perfect shuffle moves one bit from row number to column number.
            rows = [part for i in range(8) for part in _interleave(builder, rows[i], rows[i + 8])]
        for row, vector in enumerate(rows):
            for at, start in zip(places(row, *values[1:4]), (0, HALF), strict=True):
                to.store(at, _shuffle(builder, vector, vector, list(range(start, start + HALF))))

    return types.void(target, INT, INT, INT, source, INT, INT, INT), generate
