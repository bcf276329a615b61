"""From stored images to resized windows of them, decoding no more than each window needs.

One kernel takes several images from their bytes into the batch, so that Python runs as little as it
can, and each image is resized while its pixels are still in the CPU's cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from captiondb.errors import BadImage
from captiondb.images import lossless
from captiondb.images.decode import decode_stored
from captiondb.images.encoded import ORIENTATIONS, TILED_PNG, Blobs, Encoded, ImageFormat, Pixels
from captiondb.images.jpeg.decoder import decode_box
from captiondb.images.resize import FILTERS, HIGH, LOW, START, STEP, Window, resize
from captiondb.runtime.native import INT, Ints, array, helper, kernel, leaf

# The decoder shrinks by averaging blocks, which blurs more than the filter would. It is used only
# as far as leaves the filter this much to do. At 1, the worst crops lose about 9 dB.
_LEAST_STEP = 1.5
_LEAST_SIDE = 64  # Below it, the decoder's scale cannot be asked for by size.
_RAW, _JPEG, _PLANES, _OTHER = range(4)
_KINDS = {"raw": _RAW, "jpeg": _JPEG, TILED_PNG: _PLANES}
_TURNS = np.array([ORIENTATIONS[1], *ORIENTATIONS.values()])

# The columns of the table, which has a row for each image. Pairs are y then x, as stored.
_KIND, _TILES, _ORIENTATION, _SHRINK = range(4)
_SIZE, _LOW, _HIGH = 4, 6, 8  # the image before shrinking, and the box to decode after it
_COLUMNS = 10


Statuses = list[BadImage | None]  # for each image, what is wrong with it


class Formats(NamedTuple):
    """Several images' formats, also as arrays."""

    each: Sequence[ImageFormat]
    sizes: Ints  # rows of (height, width)
    columns: Ints  # the rows kind, index length, orientation, height and width

    @staticmethod
    def of(formats: Sequence[ImageFormat]) -> "Formats":
        codecs, heights, widths, _, orientations, index_lengths = zip(*formats, strict=True)
        kinds = [_KINDS.get(codec, _OTHER) for codec in codecs]
        columns = np.array([kinds, index_lengths, orientations, heights, widths], np.int64)
        return Formats(formats, columns[3:].T.copy(), columns)


class Regions:
    """One window in each of several images."""

    def __init__(
        self,
        formats: Formats,
        windows: Window,
        targets: Ints,
        flips: NDArray[np.bool_],
        *,
        interpolation: str,
        exact: bool,
    ) -> None:
        """`windows` are in upright pixels. With `exact`, the decoder never shrinks an image."""
        self._formats, self._targets = formats.each, targets
        self._flips, self._radius = flips, FILTERS[interpolation]
        # `ends` are those of the results, and `memory` is about what all take to decode, in bytes.
        self._table, self._windows, self.ends, self.memory = _plan(
            formats.columns, windows, targets, exact
        )

    def render(self, start: int, images: Blobs, out: Pixels) -> Statuses:
        """Put the results for `images`, from number `start` on, in their places in flat `out`.

        Each is 3 x height x width, and the same with tiles and without. A bad image costs only
        its own result.
        """
        count = len(images.bounds) - 1
        try:
            self._render_together(start, images, out)
        except BadImage as fault:
            if count == 1:
                return [fault]
            alone = [Blobs.of([data]) for data in images.views()]
            return [self.render(start + n, image, out)[0] for n, image in enumerate(alone)]
        return [None] * count

    def _render_together(self, start: int, images: Blobs, out: Pixels) -> None:
        try:
            left_over = self._render(start, images, False, out)
            for number in left_over.tolist():
                image = Encoded(self._formats[start + number], images[number])
                pixels = decode_stored(image, int(self._table[start + number, _SHRINK]))
                whole = Blobs(pixels.reshape(-1), np.array([0, pixels.size]))
                self._render(start + number, whole, True, out)
        except ValueError as error:
            raise BadImage(f"its image does not fit its description: {error}") from None

    def _render(self, start: int, images: Blobs, decoded: bool, out: Pixels) -> Ints:
        own = slice(start, start + len(images.bounds) - 1)
        return _render(
            images.data, images.bounds, decoded, self._table[own], self._windows[own],
            self._targets[own], self._flips[own], self._radius, out, self.ends[own],
        )  # fmt: skip


@leaf
def _shrink(window: Window) -> int:
    shrink = 8
    for axis in range(2):
        if window[axis, HIGH] - window[axis, LOW] < _LEAST_SIDE:
            return 1
        while shrink > 1 and window[axis, STEP] < shrink * _LEAST_STEP:
            shrink //= 2
    return shrink


@kernel(array("int64", 2), array("float64", 3), array("int64", 2), types.boolean)
def _plan(
    formats: Ints, windows: Window, targets: Ints, exact: bool
) -> tuple[Ints, Window, Ints, int]:
    """The table, and the windows in the pixels of each image as shrunken and turned upright."""
    table, shrunken = np.zeros((len(windows), _COLUMNS), np.int64), np.empty_like(windows)
    ends, end, memory = np.empty(len(windows), np.int64), 0, 0
    for i in range(len(windows)):
        row = table[i]
        row[_KIND], row[_TILES], row[_ORIENTATION] = formats[0, i], formats[1, i], formats[2, i]
        shrink = row[_SHRINK] = 1 if exact or row[_KIND] != _JPEG else _shrink(windows[i])
        area = 1
        for axis in range(2):
            stored = axis ^ int(_TURNS[row[_ORIENTATION], 2])
            mirrored, size = _TURNS[row[_ORIENTATION], stored], formats[3 + axis, i]
            low, high = int(windows[i, axis, LOW]), int(windows[i, axis, HIGH])
            row[_SIZE + stored] = size
            row[_LOW + stored] = (size - high if mirrored else low) // shrink
            row[_HIGH + stored] = -(-(size - low if mirrored else high) // shrink)
            area *= -(-(high - low if row[_TILES] or row[_KIND] == _PLANES else size) // shrink)
            # A shrunken image ends in a part pixel, which a mirror puts first.
            overhang = -size % shrink if mirrored else 0
            shrunken[i, axis, LOW] = (low + overhang) // shrink
            shrunken[i, axis, HIGH] = -(-(high + overhang) // shrink)
            shrunken[i, axis, START] = (windows[i, axis, START] + overhang) / shrink
            shrunken[i, axis, STEP] = windows[i, axis, STEP] / shrink
        end = ends[i] = end + 3 * targets[i, 0] * targets[i, 1]
        memory += 3 * area
    return table, shrunken, ends, memory


@helper
def _turned(pixels: Pixels, turn: Any) -> Pixels:
    height, width = pixels.shape[0], pixels.shape[1]
    out = np.empty((width, height, 3) if turn[2] else (height, width, 3), np.uint8)
    source, target = pixels.reshape(-1), out.reshape(-1)
    down, across = (3, 3 * height) if turn[2] else (3 * width, 3)
    for y in range(height):
        to = (height - 1 - y if turn[0] else y) * down + ((width - 1) * across if turn[1] else 0)
        for at in range(3 * y * width, 3 * (y + 1) * width, 3):
            for channel in range(3):
                target[np.uint64(to + channel)] = source[np.uint64(at + channel)]
            to += -across if turn[1] else across
    return out


@kernel(
    array("uint8"),
    array("int64"),
    types.boolean,
    array("int64", 2),
    array("float64", 3),
    array("int64", 2),
    array("boolean"),
    INT,
    array("uint8", writable=True),
    array("int64"),
)
def _render(
    data: Pixels,
    bounds: Ints,
    decoded: bool,
    table: Ints,
    windows: Window,
    targets: Ints,
    flips: NDArray[np.bool_],
    radius: int,
    out: Pixels,
    ends: Ints,
) -> Ints:
    """Returns the numbers of the images that another decoder must read first."""
    left_over, count = np.empty(len(table), np.int64), 0
    for i in range(len(table)):
        row, image, shrink = table[i], data[bounds[i] : bounds[i + 1]], table[i, _SHRINK]
        height, width = -(-row[_SIZE] // shrink), -(-row[_SIZE + 1] // shrink)
        size = row[_SIZE], row[_SIZE + 1]
        box = row[_LOW], row[_HIGH], row[_LOW + 1], row[_HIGH + 1]
        top = left = 0
        is_planar = not (decoded or row[_KIND] == _RAW) and row[_ORIENTATION] == 1
        if decoded or row[_KIND] == _RAW:
            if len(image) != 3 * height * width:
                raise ValueError("it has another number of pixels")
            pixels = image.reshape(height, width, 3)
        elif row[_KIND] == _PLANES and is_planar:
            pixels, top, left = lossless.decode_planes(image, size, box)
        elif row[_TILES]:
            pixels, left = decode_box(image, row[_TILES], size, box, shrink, is_planar)
            top = row[_LOW]
        else:
            pixels = image[:0].reshape(0, 0, 3)
        if len(pixels) == 0:
            left_over[count], count = i, count + 1
            continue
        if row[_ORIENTATION] != 1:
            turn = _TURNS[row[_ORIENTATION]]
            top = height - top - pixels.shape[0] if turn[0] else top
            left = width - left - pixels.shape[1] if turn[1] else left
            top, left = (left, top) if turn[2] else (top, left)
            pixels = _turned(pixels, turn)
        rows, columns = targets[i, 0], targets[i, 1]
        result = out[ends[i] - 3 * rows * columns : ends[i]].reshape(3, rows, columns)
        resize(pixels, is_planar, top, left, windows[i], flips[i], radius, result)
    return left_over[:count]
