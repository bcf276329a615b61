"""Operations in which a pixel's new colour depends on its old one, and on no neighbour's."""

from collections.abc import Callable, Sequence

import numpy as np

from captiondb.images.operations.planes import Planes, away_from, widened
from captiondb.runtime import simd
from captiondb.runtime.native import helper
from captiondb.runtime.simd import VECTOR, Memory, Register

_LUMA = 0.299, 0.587, 0.114
_SUMMED_AT_ONCE = 1 << 20  # bytes, whose sum fits 32 bits
TURN = 6 * 512  # of the colour wheel, in the fixed point of `turn_hue`


def _each_pixel(data: Memory, plane: Register, function: Callable[..., Sequence[Register]]) -> None:
    """Generate a loop that replaces red, green and blue, as shorts, by what `function` gives."""
    with simd.loop(plane.unsigned_shift(5)) as number:
        places = [number * VECTOR + plane * channel for channel in range(3)]
        channels = [widened(data.load(at, simd.BYTES)) for at in places]
        first, second = (function(*half) for half in zip(*channels, strict=True))
        for at, a, b in zip(places, first, second, strict=True):
            data.store(at, simd.narrow(a, b))


def _grey(*colour: Register) -> Register:
    # Green's weight is over a half, which no signed short holds, so each is taken about green.
    red, green, blue = (channel << 7 for channel in colour)
    from_red = simd.multiply_high(red - green, round(_LUMA[0] * 2**16))
    from_blue = simd.multiply_high(blue - green, round(_LUMA[2] * 2**16))
    return (green + from_red + from_blue + 65) >> 7


@simd.generated
def scale_about(data: Memory, plane: Register, level: Register, factor: Register) -> None:
    """Brightness, about the level 0; and contrast, about the image's mean."""
    base, by = level.repeated(simd.SHORTS), factor.repeated(simd.SHORTS)
    _each_pixel(data, plane, lambda *colour: [away_from(base, value, by) for value in colour])


@simd.generated
def saturate(data: Memory, plane: Register, factor: Register) -> None:
    by = factor.repeated(simd.SHORTS)

    def saturated(*colour: Register) -> list[Register]:
        grey = _grey(*colour)
        return [away_from(grey, value, by) for value in colour]

    _each_pixel(data, plane, saturated)


@simd.generated
def turn_hue(data: Memory, plane: Register, angle: Register) -> None:
    """Turn by `angle`, from 0 to `TURN`, on the HSV wheel.

    That keeps a pixel's least and greatest channel. The hue is measured in units of their
    difference, the chroma, six of which make a turn. So nothing has to be divided.
    """
    by = (angle * 2).repeated(simd.SHORTS)

    def turned(red: Register, green: Register, blue: Register) -> list[Register]:
        least, most = red.minimum(green).minimum(blue), red.maximum(green).maximum(blue)
        one = most - least
        two, three, four = one * 2, one * 3, one * 4
        hue = most.compare("==", red).choose(
            green - blue, most.compare("==", green).choose(blue - red + two, red - green + four)
        )
        hue = hue + ((simd.multiply_high(one << 7, by) + 1) >> 1)
        hue = hue - hue.compare(">", four + one).choose(three * 2, hue.constant(0))
        # From -1 to 5 now. Red is full about 0, green about 2, and blue about 4, which is also -2.
        heights = (
            abs(hue - three) - one,
            two - abs(hue - two),
            (two - abs(hue - four)).maximum(hue.constant(0) - hue),
        )
        return [least + height.maximum(0).minimum(one) for height in heights]

    _each_pixel(data, plane, turned)


@simd.generated
def solarize(data: Memory, plane: Register, threshold: Register) -> None:
    limit = threshold.repeated(simd.SHORTS)

    def solarized(*colour: Register) -> list[Register]:
        return [one.compare("<", limit).choose(one, one.constant(255) - one) for one in colour]

    _each_pixel(data, plane, solarized)


@simd.generated
def posterize(data: Memory, plane: Register, bits: Register) -> None:
    mask = (bits.constant(-256) >> bits).repeated(simd.SHORTS)
    _each_pixel(data, plane, lambda *colour: [value & mask for value in colour])


@simd.generated
def _sum(data: Memory, start: Register, count: Register) -> Register:
    totals = simd.Variable(count.constant(0, kind=simd.INTS))
    with simd.loop(count.unsigned_shift(5)) as number:
        first, second = widened(data.load(start + number * VECTOR, simd.BYTES))
        totals.add(simd.dot_pairs(first + second, first.constant(1)))
    total = totals.get()
    while total.type.count > 1:
        low, high = total.halves()
        total = low + high
    return total.view(simd.I32).widened(simd.I64, signed=False)


@helper
def mean_grey(image: Planes) -> int:
    data, height, width, pitch = image
    for row in range(3 * height if width < pitch else 0):
        for x in range(width, pitch):
            data[row * pitch + x] = 0
    plane, total = height * pitch, 0.0
    for channel in range(3):
        for start in range(0, plane, _SUMMED_AT_ONCE):
            count = min(plane - start, _SUMMED_AT_ONCE)
            total += _LUMA[channel] * _sum(data, channel * plane + start, count)
    return int(total / (height * width) + 0.5)


@helper
def spread_levels(image: Planes, equalize: bool) -> None:
    """Stretch each channel to the whole range: evenly (autocontrast), or to a flat histogram."""
    data, height, width, pitch = image
    counts, levels = np.empty(512, np.int64), np.empty(256, np.uint8)
    for channel in range(3):
        first, last = channel * height * pitch, (channel + 1) * height * pitch
        for level in range(512):
            counts[level] = 0
        for row in range(first, last, pitch):
            for x in range(width):  # In two halves: neighbours would wait for the same counter.
                counts[np.uint64(data[np.uint64(row + x)] + (x & 1) * 256)] += 1
        low, high = 255, 0
        for level in range(256):
            counts[level] += counts[level + 256]
            if counts[level]:
                low, high = min(low, level), level
        step = (height * width - counts[high]) // 255
        if low == high or (equalize and step == 0):
            continue
        scale, below = 255.0 / (high - low), step // 2
        for level in range(low, high + 1):
            spread = below // step if equalize else int(level * scale - low * scale)
            levels[level], below = min(spread, 255), below + counts[level]
        for at in range(first, last):
            data[np.uint64(at)] = levels[data[np.uint64(at)]]
