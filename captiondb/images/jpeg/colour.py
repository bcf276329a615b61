"""From planes of Y, Cb and Cr to RGB pixels, with the arithmetic of libjpeg's default methods.

Each function makes 32 pixels. The even and the odd ones are computed apart, as shorts, which is how
upsampling yields them. Red, green and blue go to planes that lie `gap` apart, or side by side if
that is 0.
"""

from collections.abc import Sequence

from captiondb.runtime import simd
from captiondb.runtime.simd import HALF, Memory, Register

STEP = simd.VECTOR  # pixels
_PLACES = [pixel % 2 * 8 + pixel // 2 for pixel in range(HALF)]  # once the odd follow the even

# JFIF's factors, in 32768ths. Red and blue add one more: 1.402 = 1 + 0.402, and 1.772 = 1 + 0.772.
_RED_FROM_CR, _BLUE_FROM_CB = 13173, 25297
_GREEN_FROM_CB, _GREEN_FROM_CR = -11277, -23401


def _even_and_odd(planes: Memory, at: Register) -> list[Register]:
    pairs = planes.load(at, simd.SHORTS)
    return [pairs & 0xFF, pairs.unsigned_shift(8)]


def _rgb(y: Register, cb: Register, cr: Register) -> list[Register]:
    cb, cr = cb - 128, cr - 128
    red = cr + simd.multiply_rounded(cr, _RED_FROM_CR)
    blue = cb + simd.multiply_rounded(cb, _BLUE_FROM_CB)
    weights = y.constant(_GREEN_FROM_CB, _GREEN_FROM_CR)
    doubled = [simd.dot_pairs(pairs, weights) >> 14 for pairs in simd.interleave(cb, cr)]
    return [y + red, y + simd.multiply_rounded(simd.narrow(*doubled), 1 << 14), y + blue]


def _store(out: Memory, at: Register, gap: Register, *components: Sequence[Register]) -> None:
    """Each of Y, Cb and Cr is given for the even pixels and for the odd."""
    even, odd = map(_rgb, *components)
    channels = list(map(simd.narrow, even, odd))
    with simd.either(gap.compare("==", 0)) as (side_by_side, apart):
        with side_by_side:
            _store_side_by_side(out, at, *channels)
        with apart:
            for number, channel in enumerate(channels):
                out.store(at + gap * number, channel.shuffle_halves(_PLACES))


def _store_side_by_side(
    out: Memory, at: Register, red: Register, green: Register, blue: Register
) -> None:
    for third in range(3):
        pixels, channels = zip(*(divmod(third * HALF + i, 3) for i in range(HALF)), strict=True)
        picks = [_PLACES[pixel] for pixel in pixels]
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
    out: Memory,
    at: Register,
    gap: Register,
    planes: Memory,
    y: Register,
    cb: Register,
    cr: Register,
) -> None:
    """For chroma at full size. `y`, `cb` and `cr` are where the samples start in `planes`."""
    _store(out, at, gap, *(_even_and_odd(planes, start) for start in (y, cb, cr)))


@simd.generated
def upsample_and_convert(
    out: Memory,
    at: Register,
    gap: Register,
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

    _store(out, at, gap, _even_and_odd(planes, y), upsampled(cb), upsampled(cr))
