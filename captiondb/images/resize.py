"""Crop, antialiased resize, flip and the move to channels-first, in one kernel.

The filters are Pillow's. The width is always resized first. Pillow 13 starts with the height for
some sizes, and then rounds and clips at another point.

Vector instructions suit sums of whole lines, so each pass first turns 32 lines on their side. It
widens them as it does, to the form that a multiplication takes: a pair, which is two neighbouring
pixels of each line as shorts. Each pass keeps only its latest pairs, in a ring that stays in the
CPU's cache.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from captiondb.images.encoded import Pixels
from captiondb.images.operations.planes import copy
from captiondb.runtime import simd
from captiondb.runtime.native import INT, Ints, array, helper, kernel, leaf, signed
from captiondb.runtime.simd import HALF, VECTOR, Memory, Register

# The columns of a window, which has one row for y and one for x. Output pixel `i` covers
# `START + i * STEP` to `START + (i + 1) * STEP`; pixels outside `LOW` to `HIGH` are never read.
LOW, HIGH, START, STEP = range(4)
Window = NDArray[np.float64]

WEIGHT_BITS = 14
# A filter goes by its radius, in pixels.
_BILINEAR, _BICUBIC, _LANCZOS = 1, 2, 3
FILTERS = {"bilinear": _BILINEAR, "bicubic": _BICUBIC, "lanczos": _LANCZOS}

_CHANNEL = 4 * VECTOR  # the bytes of a pair in one channel
_PAIR = 3 * _CHANNEL
_BLOCK = VECTOR * VECTOR  # the bytes of 32 columns of one channel, between the passes


class _Taps(NamedTuple):
    """What each output pixel along one axis is made of."""

    firsts: Ints  # the number of its first pair
    counts: Ints  # of its pairs
    weights: NDArray[np.int16]
    most: int  # the weights lie this far apart
    mask: int  # one less than the pairs in a ring, which are a power of two


@simd.generated
def _blend(
    target: Memory,
    to: Register,
    gap: Register,
    ring: Memory,
    at: Register,
    mask: Register,
    first: Register,
    count: Register,
    weights: Memory,
    weights_at: Register,
) -> None:
    """Store the weighted sum of some pairs of the ring at `at`: three vectors, `gap` apart."""
    half = count.constant(1 << WEIGHT_BITS - 1, kind=simd.INTS)
    totals = [simd.Variable(half) for _ in range(_PAIR // VECTOR)]
    with simd.loop(count) as number:
        pair = at + (first + number & mask) * _PAIR
        both = weights.load(weights_at + number * 2, simd.I32).repeated(simd.INTS)
        for part, total in enumerate(totals):
            total.add(simd.dot_pairs(ring.load(pair + part * VECTOR, simd.SHORTS), both))
    for channel in range(3):
        a, b, c, d = (total.get() >> WEIGHT_BITS for total in totals[4 * channel :][:4])
        target.store(to + gap * channel, simd.narrow(simd.narrow(a, b), simd.narrow(c, d)))


def _turner(picks: Sequence[int], places: Sequence[int]) -> Callable[..., None]:
    """`picks` puts two pairs in every four bytes, by turns, and `places` says where each goes."""

    @simd.generated
    def turn(ring: Memory, to: Register, source: Memory, at: Register, stride: Register) -> None:
        """Make pairs of 16 bytes from each of 32 lines, which lie `stride` apart."""
        with simd.loop(to.constant(4)) as quarter:
            starts = [at + stride * (quarter * 4 + line) for line in range(4)]
            lines = [
                source.load(start, simd.HALF_BYTES)
                .joined(source.load(start + stride * HALF, simd.HALF_BYTES))
                .shuffle_halves(picks)
                .view(simd.INTS)
                for start in starts
            ]
            for _ in range(2):  # Each perfect shuffle moves one bit from line number to column.
                lines = [part for i in range(2) for part in simd.interleave(lines[i], lines[i + 2])]
            for number, place in enumerate(places):
                both = lines[number // 2].view(simd.SHORTS)
                pair = both.unsigned_shift(8) if number % 2 else both & 0xFF
                ring.store(to + quarter * VECTOR + place, pair)

    return turn


_turn_plane = _turner(  # eight pairs of one channel
    (0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15), range(0, 8 * _PAIR, _PAIR)
)
_turn_pixels = _turner(  # two pairs of all three
    (0, 1, 3, 4, 2, 6, 5, 9, 7, 8, 10, 11, 12, 13, 14, 15), range(0, 2 * _PAIR, _CHANNEL)
)


@leaf
def _sinc(x: float) -> float:
    """By the sine's series, as the maths library's last digit depends on the CPU."""
    turns = int(x + 0.5)
    angle, series = np.pi * (x - turns), 1.0
    for n in range(12, 0, -2):
        series = 1.0 - series * angle * angle * (1.0 / (n * (n + 1)))
    return series * (1 - 2 * (turns & 1)) * (x - turns) / x if turns else series


@leaf
def _filter(distance: float, radius: int) -> float:
    x = abs(distance)
    if radius == _BILINEAR:
        return max(0.0, 1.0 - x)
    if radius == _LANCZOS:
        return _sinc(x) * _sinc(x / 3.0) if x < 3.0 else 0.0
    if x < 1.0:
        return (1.5 * x - 2.5) * x * x + 1.0
    return -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0) if x < 2.0 else 0.0


@leaf
def _is_kept(axis: Window) -> bool:
    """Whether the pixels stay as they are along this axis, whatever the filter."""
    return bool(axis[STEP] == 1 and axis[START] == int(axis[START]))


@helper
def _taps(axis: Window, count: int, radius: int) -> _Taps:
    low, high = int(axis[LOW]), int(axis[HIGH])
    stretch = max(axis[STEP], 1.0)
    shrink = 1.0 / stretch
    reach = 0.5 if _is_kept(axis) else stretch * radius
    most = 2 * int(reach) + 4
    firsts, counts = np.empty(count, np.int64), np.empty(count, np.int64)
    weights, exact = np.zeros(count * most, np.int16), np.empty(most)
    for i in range(count):
        centre = axis[START] + (i + 0.5) * axis[STEP]
        first = min(max(int(centre - reach + 0.5), low), high - 1)
        taps = min(max(min(int(centre + reach + 0.5), high) - first, 1), most - 1)
        total = 0.0
        for tap in range(taps):
            total += _filter((first + tap + 0.5 - centre) * shrink, radius)
            exact[tap] = total
        # Rounding the running total keeps the sum exact, and so flat colours too.
        scale, given, odd = (1 << WEIGHT_BITS) / max(total, 1e-9), 0, first - low & 1
        for tap in range(taps):
            due = int(exact[tap] * scale + 32768.5) - 32768 if tap < taps - 1 else 1 << WEIGHT_BITS
            weights[i * most + odd + tap], given = due - given, due
        firsts[i], counts[i] = first - low >> 1, odd + taps + 1 >> 1
    size = HALF
    while size < min(most, high - low) // 2 + HALF:
        size *= 2
    return _Taps(firsts, counts, weights, most, size - 1)


@leaf
def _across(
    rings: Pixels,
    pitch: int,
    place: int,
    source: Pixels,
    at: int,
    stride: int,
    gap: int,
    taps: _Taps,
    flip: bool,
    work: Pixels,
) -> None:
    """Resize 32 rows, whose planes lie `gap` apart unless that is 0, and make 16 pairs of them.

    Each 32 columns of the result have a ring. Those lie `pitch` apart, and are filled at `place`.
    """
    width, turned, ring = len(taps.firsts), 0, work[3 * _BLOCK :]
    for number in range(width):
        first, count = taps.firsts[np.uint64(number)], taps.counts[np.uint64(number)]
        while turned < first + count:
            to = (turned & taps.mask) * _PAIR
            if gap:
                for channel in range(3):
                    start = at + channel * gap + 2 * turned
                    _turn_plane(ring, to + channel * _CHANNEL, source, start, stride)
            else:
                _turn_pixels(ring, to, source, at + 6 * turned, stride)
            turned += 8 if gap else 2
        x = width - 1 - number if flip else number
        to, by = x % VECTOR * VECTOR, number * taps.most
        _blend(work, to, _BLOCK, ring, 0, taps.mask, first, count, taps.weights, by)
        if number == width - 1 or x % VECTOR == (0 if flip else VECTOR - 1):
            for part in range(6):
                channel, half = divmod(part, 2)
                to = x // VECTOR * pitch + place + half * 8 * _PAIR + channel * _CHANNEL
                _turn_plane(rings, to, work, channel * _BLOCK + half * HALF, VECTOR)


@leaf
def _down(
    out: Pixels, width: int, y: int, rings: Pixels, pitch: int, taps: _Taps, work: Pixels
) -> None:
    """Make row `y` of the three planes in `out`, from rings that lie `pitch` apart."""
    first, count, by, area = taps.firsts[y], taps.counts[y], y * taps.most, len(out) // 3
    for x in range(0, width, VECTOR):
        to, at = y * width + x, x // VECTOR * pitch
        if to + VECTOR <= area:  # What overhangs the row is written over by the next.
            _blend(out, to, area, rings, at, taps.mask, first, count, taps.weights, by)
            continue
        _blend(work, 0, VECTOR, rings, at, taps.mask, first, count, taps.weights, by)
        for channel in range(3):
            copy(out, channel * area + to, work, channel * VECTOR, area - to)


@helper
def _last_rows(flat: Pixels, at: int, gap: int, layers: int, length: int) -> Pixels:
    """So many bytes from `at` in each layer, with zeros for those that are missing."""
    padded = np.zeros(layers * length + HALF, np.uint8)
    for layer in range(layers):
        copy(padded, layer * length, flat, at + layer * gap, min(length, gap - at))
    return padded


@helper
def resize(
    pixels: Pixels,
    planar: bool,
    top: int,
    left: int,
    window: Window,
    flip: bool,
    radius: int,
    out: Pixels,
) -> None:
    """Fill `out` (3 x height x width) with a window of an image.

    `pixels` is any part of the image that holds the window, and starts at `(top, left)`. The
    result is the same for every such part. Its channels come first if it is `planar`, else last.
    """
    y0, y1 = int(window[0, LOW]) - top, int(window[0, HIGH]) - top
    x0, x1 = int(window[1, LOW]) - left, int(window[1, HIGH]) - left
    all_rows, all_columns, channels = pixels.shape
    if planar:
        channels, all_rows, all_columns = pixels.shape
    if not (0 <= y0 < y1 <= all_rows and 0 <= x0 < x1 <= all_columns):
        raise ValueError("the window lies outside the pixels")
    if channels != 3 or out.shape[0] != 3:
        raise ValueError("resizing needs three channels")
    layers, depth = (3, 1) if planar else (1, 3)  # A layer has `depth` bytes of each pixel.
    stride, height, width = depth * all_columns, out.shape[1], out.shape[2]
    across, down = _taps(window[1], width, radius), _taps(window[0], height, radius)
    pitch = (down.mask + 1) * _PAIR
    rings = np.empty(-(-width // VECTOR) * pitch, np.uint8)
    work = np.empty(3 * _BLOCK + (across.mask + 1) * _PAIR, np.uint8)
    flat, target, y = pixels.reshape(pixels.size), out.reshape(out.size), 0
    for row in range(y0, y1, VECTOR):
        source, at, gap = flat, row * stride + depth * x0, all_rows * stride
        if at + (layers - 1) * gap + VECTOR * stride + HALF > len(flat):  # It would read too far.
            source, at, gap = _last_rows(flat, at, gap, layers, VECTOR * stride), 0, VECTOR * stride
        pair = (row - y0) // 2
        place = (pair & down.mask) * _PAIR
        _across(rings, pitch, place, source, at, stride, gap if planar else 0, across, flip, work)
        while y < height and down.firsts[y] + down.counts[y] <= pair + HALF:
            _down(target, width, y, rings, pitch, down, work)
            y += 1


@kernel(
    array("uint8", 3), types.boolean, array("float64", 2), INT, array("uint8", 3, writable=True)
)
def _resize(pixels: Pixels, planar: bool, window: Window, radius: int, out: Pixels) -> None:
    resize(pixels, planar, 0, 0, window, False, radius, out)


def whole_window(old: Sequence[int], new: Sequence[int]) -> Window:
    """All of an image, from one height and width to another."""
    return np.array([[0, a, 0, a / b] for a, b in zip(old, new, strict=True)])


def mirrored(window: Window, old_width: int, new_width: int) -> Window:
    """The window that, once flipped, shows what this one shows of the flipped image."""
    low, high, start, step = window[1].tolist()
    start = old_width - start - step * new_width
    return np.array([window[0], [old_width - high, old_width - low, start, step]])


def resized(pixels: Pixels, height: int, width: int) -> Pixels:
    """A whole image (height x width x 3) at another size, with the bicubic filter."""
    window = whole_window(pixels.shape[:2], (height, width))
    planes = np.empty((3, height, width), np.uint8)
    _resize(np.ascontiguousarray(pixels), False, window, _BICUBIC, planes)
    return np.stack(list(planes), axis=-1)


def resized_planes(
    planes: Pixels, window: Window, size: tuple[int, int], interpolation: str
) -> Pixels:
    """A window of an image, at this height and width. Both have their channels first."""
    if planes.shape[1:] == size and (window[:, STEP] == 1).all():
        return planes
    result = np.empty((3, *size), np.uint8)
    _resize(planes, True, window, FILTERS[interpolation], result)
    return result


@kernel(array("uint8", 3))
def roughness(planes: Pixels) -> float:
    """The root mean square of the gradient, in levels for each pixel."""
    flat, total = planes.reshape(planes.size), 0
    for gap in (1, planes.shape[2]):
        later = flat[gap:]
        for at in range(len(later)):
            step = np.int32(np.int32(later[at]) - np.int32(flat[at]))
            total += signed(np.int32(step * step))
    return float(np.sqrt(total / len(flat)))
