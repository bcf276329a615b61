"""From planes of Y, Cb and Cr to RGB pixels, with the arithmetic of libjpeg's default methods.

Each function makes 32 pixels. The even and the odd ones are computed apart, as shorts, which is how
upsampling yields them.
"""

from collections.abc import Sequence

from captiondb.runtime import simd
from captiondb.runtime.simd import HALF, Memory, Register

STEP = simd.VECTOR  # pixels

# The fractions of JFIF's factors, in 65536ths: 1.402 = 1 + 0.402, and so on.
_RED_FROM_CR, _BLUE_FROM_CB = 26345, -14942
_GREEN_FROM_CB, _GREEN_FROM_CR = -22554, 18734


def _even_and_odd(planes: Memory, at: Register) -> list[Register]:
    pairs = planes.load(at, simd.SHORTS)
    return [pairs & 0xFF, pairs.unsigned_shift(8)]


def _rgb(y: Register, cb: Register, cr: Register) -> list[Register]:
    cb, cr = cb - 128, cr - 128
    red = cr + ((simd.multiply_high(cr + cr, _RED_FROM_CR) + 1) >> 1)
    blue = cb + cb + ((simd.multiply_high(cb + cb, _BLUE_FROM_CB) + 1) >> 1)
    weights = y.constant(_GREEN_FROM_CB, _GREEN_FROM_CR)
    sums = [(simd.dot_pairs(pairs, weights) + 32768) >> 16 for pairs in simd.interleave(cb, cr)]
    return [y + red, y + simd.narrow(*sums) - cr, y + blue]


def _store(out: Memory, at: Register, *components: Sequence[Register]) -> None:
    """Each of Y, Cb and Cr is given for the even pixels and for the odd."""
    even, odd = map(_rgb, *components)
    red, green, blue = map(simd.narrow, even, odd)
    for third in range(3):
        pixels, channels = zip(*(divmod(third * HALF + i, 3) for i in range(HALF)), strict=True)
        picks = [pixel % 2 * 8 + pixel // 2 for pixel in pixels]
        two = red.shuffle_halves(
            (p + HALF * (c == 1) for p, c in zip(picks, channels, strict=True)), green
        )
        three = two.shuffle_halves(
            (HALF + picks[i] if channels[i] == 2 else i for i in range(HALF)), blue
        )
        for number, half in enumerate(three.halves()):
            out.store(at + (3 * number + third) * HALF, half)


@simd.generated
def convert(
    out: Memory, at: Register, planes: Memory, y: Register, cb: Register, cr: Register
) -> None:
    """For chroma at full size. `y`, `cb` and `cr` are where the samples start in `planes`."""
    _store(out, at, *(_even_and_odd(planes, start) for start in (y, cb, cr)))


@simd.generated
def upsample_and_convert(
    out: Memory,
    at: Register,
    planes: Memory,
    y: Register,
    cb: Register,
    cr: Register,
    down: Register,
    across: Register,
    even_bias: Register,
    odd_bias: Register,
) -> None:
    """For chroma at half width: 3/4 of the nearest sample and 1/4 of the next, in each direction.

    The next row lies `down` from the nearest, and the next columns `across` to either side. Either
    may be 0. The biases are added before the division by 16.
    """

    def column_sums(start: Register) -> Register:
        near, far = (planes.load(row, simd.HALF_BYTES) for row in (start, start + down))
        return near.widened(simd.I16, signed=False) * 3 + far.widened(simd.I16, signed=False)

    def upsampled(start: Register) -> list[Register]:
        near = column_sums(start) * 3
        sides = (start - across, even_bias), (start + across, odd_bias)
        return [
            (near + column_sums(side) + bias.repeated(simd.SHORTS)) >> 4 for side, bias in sides
        ]

    _store(out, at, _even_and_odd(planes, y), upsampled(cb), upsampled(cr))
