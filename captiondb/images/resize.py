"""Crop, antialiased resize, flip and the move to channels-first, in one kernel.

The filters, and the order of the two passes, are Pillow's. Only a vertical pass suits vector
instructions, so the horizontal one runs on strips of 32 rows that are turned on their side.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from captiondb.images.encoded import Pixels
from captiondb.images.operations.planes import copy
from captiondb.runtime import simd
from captiondb.runtime.native import INT, array, helper, kernel, leaf, signed
from captiondb.runtime.simd import HALF, VECTOR, Memory, Register

# The columns of a window, which has one row for y and one for x. Output pixel `i` covers
# `START + i * STEP` to `START + (i + 1) * STEP`; pixels outside `LOW` to `HIGH` are never read.
LOW, HIGH, START, STEP = range(4)
Window = NDArray[np.float64]

WEIGHT_BITS = 14
# A filter goes by its radius, in pixels.
_BILINEAR, _BICUBIC, _LANCZOS = 1, 2, 3
FILTERS = {"bilinear": _BILINEAR, "bicubic": _BICUBIC, "lanczos": _LANCZOS}


@simd.generated
def blend(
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
        widened = [part for half in mixed for part in simd.interleave(half, half.constant(0))]
        for total, part in zip(totals, widened, strict=True):
            total.add(simd.dot_pairs(part, both))
    a, b, c, d = (total.get() >> WEIGHT_BITS for total in totals)
    target.store(target_at, simd.narrow(simd.narrow(a, b), simd.narrow(c, d)))


@simd.generated
def transpose(
    target: Memory,
    target_at: Register,
    target_stride: Register,
    target_gap: Register,
    source: Memory,
    source_at: Register,
    source_stride: Register,
    source_gap: Register,
) -> None:
    """Transpose two blocks of 16 x 16 bytes. Rows lie `stride` apart, and the blocks `gap`."""
    starts = [source_at + source_stride * row for row in range(HALF)]
    rows = [
        source.load(at, simd.HALF_BYTES).joined(source.load(at + source_gap, simd.HALF_BYTES))
        for at in starts
    ]
    for _ in range(4):  # Each perfect shuffle moves one bit from row number to column number.
        rows = [part for i in range(8) for part in simd.interleave(rows[i], rows[i + 8])]
    for number, row in enumerate(rows):
        for block, half in enumerate(row.halves()):
            target.store(target_at + target_stride * number + target_gap * block, half)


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
def _taps(axis: Window, count: int, radius: int) -> tuple[Any, Any, Any, int]:
    """For each output pixel: its first source pixel, its pairs of taps, and their weights."""
    low, high = int(axis[LOW]), int(axis[HIGH])
    stretch = max(axis[STEP], 1.0)
    shrink = 1.0 / stretch
    reach = 0.5 if _is_kept(axis) else stretch * radius
    most = 2 * int(reach) + 4
    firsts, pairs = np.empty(count, np.int64), np.empty(count, np.int64)
    weights, exact = np.zeros(count * most, np.int16), np.empty(most)
    for i in range(count):
        centre = axis[START] + (i + 0.5) * axis[STEP]
        first = min(max(int(centre - reach + 0.5), low), high - 1)
        taps = min(max(min(int(centre + reach + 0.5), high) - first, 1), most)
        total = 0.0
        for tap in range(taps):
            total += _filter((first + tap + 0.5 - centre) * shrink, radius)
            exact[tap] = total
        # Rounding the running total keeps the sum exact, and so flat colours too.
        scale, given = (1 << WEIGHT_BITS) / max(total, 1e-9), 0
        for tap in range(taps):
            due = int(exact[tap] * scale + 32768.5) - 32768 if tap < taps - 1 else 1 << WEIGHT_BITS
            weights[i * most + tap], given = due - given, due
        firsts[i], pairs[i] = first - low, (taps + 1) // 2
    return firsts, pairs, weights, most


@helper
def _roomy(pixels: Pixels, height: int, stride: int) -> tuple[Any, int]:
    """The pixels, flat, in rows that are long and many enough for one strip; and the stride."""
    flat = pixels.reshape(pixels.size)
    if height >= VECTOR and stride >= HALF:
        return flat, stride
    wider, rows = max(stride, HALF), pixels.size // stride
    padded = np.zeros((rows + VECTOR) * wider, np.uint8)
    for y in range(rows):
        for x in range(stride):
            padded[y * wider + x] = flat[y * stride + x]
    return padded, wider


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
    source, stride = _roomy(pixels, all_rows, depth * all_columns)
    height, width = out.shape[1], out.shape[2]

    # Strips and blocks that would overhang are moved back to overlap their neighbours.
    row0, byte0 = min(y0, max(y1 - VECTOR, 0)), min(depth * x0, max(depth * x1 - HALF, 0))
    rows, length = max(y1 - row0, VECTOR), max(depth * x1 - byte0, HALF)
    pitch = -(-width // VECTOR) * VECTOR
    plane = (rows + 1) * pitch  # An odd number of taps reads one more row or pixel, weighted 0.
    strip = np.empty((layers * length + 3) * VECTOR, np.uint8)
    block = np.empty(3 * HALF * VECTOR, np.uint8)
    middle = np.empty(3 * plane, np.uint8)

    keeps_rows = planar and not flip and width == all_columns and _is_kept(window[1])
    for line in range(3 * rows if keeps_rows else 0):
        layer, row = divmod(line, rows)
        copy(
            middle,
            layer * plane + row * pitch,
            source,
            (layer * all_rows + row0 + row) * stride,
            width,
        )

    firsts, pairs, weights, most = _taps(window[1], width, radius)
    for next_row in range(0, 0 if keeps_rows else rows, VECTOR):
        row = min(next_row, rows - VECTOR)
        for layer in range(layers):
            for next_byte in range(0, length, HALF):
                byte = min(next_byte, length - HALF)
                at = (layer * all_rows + row0 + row) * stride + byte0 + byte
                to = (layers * byte + layer) * VECTOR
                transpose(strip, to, layers * VECTOR, HALF, source, at, stride, HALF * stride)
        for x in range(0, width, HALF):
            for i in range(min(HALF, width - x)):
                j = np.uint64(width - 1 - x - i if flip else x + i)
                at = (3 * (x0 + firsts[j]) - layers * byte0) * VECTOR
                by, count = np.int64(j) * most, pairs[j]
                for channel in range(3):
                    to = (channel * HALF + i) * VECTOR
                    blend(block, to, strip, at + channel * VECTOR, 3 * VECTOR, weights, by, count)
            for channel in range(3):
                at = channel * plane + row * pitch + x
                transpose(
                    middle, at, pitch, HALF * pitch, block, channel * HALF * VECTOR, VECTOR, HALF
                )

    firsts, pairs, weights, most = _taps(window[0], height, radius)
    target = out.reshape(3 * height * width)
    whole = width - width % VECTOR
    for channel in range(3):
        for y in range(height):
            at = channel * plane + (y0 - row0 + firsts[y]) * pitch
            to, count = (channel * height + y) * width, pairs[y]
            for x in range(0, whole, VECTOR):
                blend(target, to + x, middle, at + x, pitch, weights, y * most, count)
            if whole < width:
                blend(block, 0, middle, at + whole, pitch, weights, y * most, count)
                for x in range(width - whole):
                    target[to + whole + x] = block[x]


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
