"""Operations that take a pixel's neighbours or its place into account."""

import math

import numpy as np

from captiondb.images.encoded import Pixels
from captiondb.images.operations.planes import Planes, away_from, copy, widened
from captiondb.images.resize import WEIGHT_BITS
from captiondb.runtime import simd
from captiondb.runtime.native import helper, leaf, signed
from captiondb.runtime.simd import VECTOR, Memory, Register

_BLUR_REACH = 3  # in sigmas


@simd.generated
def _blend(
    target: Memory,
    target_at: Register,
    source: Memory,
    source_at: Register,
    stride: Register,
    weights: Memory,
    weights_at: Register,
    pairs: Register,
) -> None:
    """Store the weighted sum of `2 * pairs` vectors that lie `stride` apart in `source`."""
    totals = [simd.Variable(pairs.constant(1 << WEIGHT_BITS - 1, kind=simd.INTS)) for _ in range(4)]
    with simd.loop(pairs) as pair:
        at = source_at + pair * 2 * stride
        both = weights.load(weights_at + pair * 2, simd.I32).repeated(simd.INTS)
        mixed = simd.interleave(source.load(at, simd.BYTES), source.load(at + stride, simd.BYTES))
        for total, part in zip(totals, widened(mixed[0]) + widened(mixed[1]), strict=True):
            total.add(simd.dot_pairs(part, both))
    a, b, c, d = (total.get() >> WEIGHT_BITS for total in totals)
    target.store(target_at, simd.narrow(simd.narrow(a, b), simd.narrow(c, d)))


@leaf
def _reflected(index: int, count: int) -> int:
    """The edge itself is not repeated."""
    period = max(2 * count - 2, 1)
    index %= period
    return min(index, period - index)


@helper
def _framed(image: Planes, channel: int, reach: int) -> tuple[Pixels, int]:
    """A copy of one channel in a frame of its reflections, and the stride of that."""
    data, height, width, pitch = image
    stride = pitch + 2 * reach + 1  # An odd number of taps reads one more, weighted 0.
    framed = np.empty((height + 2 * reach) * stride, np.uint8)
    for y in range(height + 2 * reach):
        row = (channel * height + _reflected(y - reach, height)) * pitch
        copy(framed, y * stride + reach, data, row, width)
    for side in range(2 * reach):
        x = side if side < reach else side + width
        twin = _reflected(x - reach, width) + reach
        for row in range(0, len(framed), stride):
            framed[np.uint64(row + x)] = framed[np.uint64(row + twin)]
    return framed, stride


@leaf
def _gaussian(distance: float, sigma: float) -> float:
    """`exp(-x)` as `(1 - x / n) ** n`: the maths library's last digit depends on the CPU."""
    value = max(1.0 - (distance / sigma) * (distance / sigma) / 2.0**25, 0.0)
    for _ in range(24):
        value *= value
    return value


@helper
def blur(image: Planes, sigma: float) -> None:
    data, height, _, pitch = image
    reach = math.ceil(_BLUR_REACH * sigma)
    weights, total = np.empty(2 * reach + 2, np.int16), 1.0
    for distance in range(1, reach + 1):
        total += 2 * _gaussian(distance, sigma)
    # From the outside in, rounding the running total keeps the sum exact, and so flat colours too.
    running, given = 0.0, 0
    for tap in range(reach):
        running += _gaussian(reach - tap, sigma) / total
        due = int(running * (1 << WEIGHT_BITS) + 0.5)
        weights[tap] = weights[2 * reach - tap] = due - given
        given = due
    weights[reach], weights[2 * reach + 1] = (1 << WEIGHT_BITS) - 2 * given, 0

    middle = np.empty((height + 2 * reach + 1) * pitch, np.uint8)
    for channel in range(3):
        framed, stride = _framed(image, channel, reach)
        for y in range(height + 2 * reach):
            for x in range(0, pitch, VECTOR):
                _blend(middle, y * pitch + x, framed, y * stride + x, 1, weights, 0, reach + 1)
        for at in range(0, height * pitch, VECTOR):
            _blend(data, channel * height * pitch + at, middle, at, pitch, weights, 0, reach + 1)


@simd.generated
def _sharpen_vector(
    target: Memory, to: Register, framed: Memory, at: Register, stride: Register, factor: Register
) -> None:
    """Away from Pillow's SMOOTH: the mean of 3 x 3 pixels, in which the middle one counts as 5."""
    around = [framed.load(at + stride * y + x, simd.BYTES) for y in range(3) for x in range(3)]
    halves = []
    for pixels in zip(*map(widened, around), strict=True):
        smooth = simd.multiply_high(sum(pixels, pixels[4] * 4 + 6), math.ceil(2**16 / 13))
        halves.append(away_from(smooth, pixels[4], factor.repeated(simd.SHORTS)))
    target.store(to, simd.narrow(*halves))


@helper
def sharpen(image: Planes, factor: int) -> None:
    """The outermost pixels stay as they are."""
    data, height, width, pitch = image
    for channel in range(3):
        framed, stride = _framed(image, channel, signed(1))
        for y in range(1, height - 1):
            row = (channel * height + y) * pitch
            left, right = data[row], data[row + width - 1]
            for x in range(0, pitch, VECTOR):
                _sharpen_vector(data, row + x, framed, y * stride + x, stride, factor)
            data[row], data[row + width - 1] = left, right


@leaf
def _fixed(value: float) -> int:
    return math.floor(value * 65536.0 + 0.5)


@helper
def warp(image: Planes, matrix: tuple[float, float, float, float, float, float]) -> None:
    """Pillow's affine transform, to the nearest pixel and on black.

    With the matrix `a` to `f`, the pixel at `(x, y)` comes from `(ax + by + c, dx + ey + f)`.
    """
    data, height, width, pitch = image
    a, b, c, d, e, f = matrix
    plane, across, down = height * pitch, _fixed(a), _fixed(d)
    # Each channel is followed by one black pixel, which stands for all that lies outside.
    source = np.empty(3 * (plane + 1), np.uint8)
    for channel in range(3):
        copy(source, channel * (plane + 1), data, channel * plane, plane)
        source[channel * (plane + 1) + plane] = 0
    for y in range(height):
        from_x = _fixed(c + a * 0.5 + b * 0.5) + y * _fixed(b)
        from_y = _fixed(f + d * 0.5 + e * 0.5) + y * _fixed(e)
        for to in range(y * pitch, y * pitch + width):
            column, row = from_x >> 16, from_y >> 16
            inside = (np.uint64(column) < np.uint64(width)) & (np.uint64(row) < np.uint64(height))
            at = row * pitch + column if inside else plane
            for channel in range(3):
                data[np.uint64(to + channel * plane)] = source[
                    np.uint64(at + channel * (plane + 1))
                ]
            from_x, from_y = from_x + across, from_y + down


@helper
def fill_margins(image: Planes, of_rows: bool, start: float, stop: float, colour: int) -> None:
    """Paint what lies outside these rows or columns. One that an edge crosses is mixed."""
    data, height, width, pitch = image
    lines, apart, length, step = (height, pitch, width, 1) if of_rows else (width, 1, height, pitch)
    for line in range(lines):
        kept = int(256 * max(min(line + 1.0, stop) - max(line + 0.0, start), 0.0) + 0.5)
        for channel in range(3 if kept < 256 else 0):
            painted = (colour >> 8 * channel & 255) * (256 - kept) + 128
            at = channel * height * pitch + line * apart
            for _ in range(length):
                data[np.uint64(at)] = (data[np.uint64(at)] * kept + painted) >> 8
                at += step
