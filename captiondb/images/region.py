"""From stored images to resized windows of them, decoding no more than each window needs.

Several images go through each stage together, so that Python runs as little as it can.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numba import types
from numpy.typing import NDArray

from captiondb.errors import BadImage
from captiondb.images.decode import decode_stored
from captiondb.images.encoded import ORIENTATIONS, Blobs, Encoded, Form, Pixels
from captiondb.images.jpeg import tiles
from captiondb.images.resize import HIGH, LOW, START, STEP, Window, resize
from captiondb.runtime.native import array, helper, kernel, leaf

Table = NDArray[np.int64]

# The decoder shrinks by averaging blocks, which blurs more than the filter would. It is used only
# as far as leaves the filter this much to do. At 1, the worst crops fall from 45 dB to 36.
_LEAST_STEP = 1.5
_LEAST_SIDE = 64  # Below it, the decoder's scale cannot be asked for by size.
_RAW, _JPEG, _OTHER = range(3)
_KINDS = {"raw": _RAW, "jpeg": _JPEG}
_TURNS = np.array([ORIENTATIONS[1], *ORIENTATIONS.values()])

# The columns of the table, which has a row for each image. Pairs are y then x, as stored.
_KIND, _TILES, _ORIENTATION, _SHRINK = range(4)
_SIZE, _LOW, _HIGH = 4, 6, 8  # the image and the box to decode, before shrinking
_CORNER, _EXTENT = 10, 12  # the pixels that are decoded, after shrinking
_AT, _COLUMNS = 14, 15  # where those lie in their buffer


class Facts(NamedTuple):
    """Several images' forms, also as arrays."""

    forms: Sequence[Form]
    sizes: Table  # rows of (height, width)
    columns: Table  # the rows kind, index length, orientation, height and width

    @staticmethod
    def of(forms: Sequence[Form]) -> "Facts":
        codecs, heights, widths, _, orientations, index_lengths = zip(*forms, strict=True)
        kinds = [_KINDS.get(codec, _OTHER) for codec in codecs]
        columns = np.array([kinds, index_lengths, orientations, heights, widths], np.int64)
        return Facts(forms, columns[3:].T.copy(), columns)


class Regions:
    """One window in each of several images."""

    def __init__(
        self,
        facts: Facts,
        windows: Window,
        targets: Table,
        flips: NDArray[np.bool_],
        *,
        bicubic: bool,
        exact: bool,
    ) -> None:
        """`windows` are in upright pixels. With `exact`, the decoder never shrinks an image."""
        self._forms, self._targets, self._flips, self._bicubic = (
            facts.forms,
            targets,
            flips,
            bicubic,
        )
        # `ends` are those of the results, and `memory` is about what all take to decode, in bytes.
        self._table, self._windows, self.ends, self.memory = _plan(
            facts.columns, windows, targets, exact
        )

    def render(self, start: int, images: Blobs, out: Pixels) -> None:
        """Put the results for `images`, from number `start` on, in their places in flat `out`.

        Each is 3 x height x width, and the same with tiles and without.
        """
        own = slice(start, start + len(images.bounds) - 1)
        table = self._table[own]
        try:
            parts, places, pixels = _cut_all(images.data, images.bounds, table)
            self._decode(start, images, parts, places, pixels)
            _resize_all(
                images.data, pixels, table, self._windows[own], self._targets[own],
                self._flips[own], self._bicubic, out, self.ends[own],
            )  # fmt: skip
        except ValueError as error:
            raise BadImage(f"its image does not fit its description: {error}") from None

    def _decode(
        self, start: int, images: Blobs, parts: Pixels, places: Table, pixels: Pixels
    ) -> None:
        decode, source, target = simplejpeg.decode_jpeg, parts.data, pixels.data
        for number, (first, last, at, end, height, width) in enumerate(places.tolist()):
            if first < last:
                # Keywords would cost a microsecond each. These turn off the fast, rough methods,
                # and strictness: packing checked it, and only harmless warnings are left.
                done = decode(
                    source[first:last], "RGB", False, False, height, width, 1, target[at:end], False
                )
                if done.size != end - at:
                    raise ValueError("it has another number of pixels")
            elif at < end:
                image = Encoded(self._forms[start + number], images[number])
                shrink = int(self._table[start + number, _SHRINK])
                pixels[at:end] = decode_stored(image, shrink).reshape(-1)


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
    facts: Table, windows: Window, targets: Table, exact: bool
) -> tuple[Table, Window, Table, int]:
    """The table, and the windows in the pixels of each image as shrunken and turned upright."""
    table, shrunken = np.zeros((len(windows), _COLUMNS), np.int64), np.empty_like(windows)
    ends, end, memory = np.empty(len(windows), np.int64), 0, 0
    for i in range(len(windows)):
        row = table[i]
        row[_KIND], row[_TILES], row[_ORIENTATION] = facts[0, i], facts[1, i], facts[2, i]
        shrink = row[_SHRINK] = 1 if exact or row[_KIND] != _JPEG else _shrink(windows[i])
        for axis in range(2):
            stored = axis ^ int(_TURNS[row[_ORIENTATION], 2])
            mirrored, size = _TURNS[row[_ORIENTATION], stored], facts[3 + axis, i]
            low, high = int(windows[i, axis, LOW]), int(windows[i, axis, HIGH])
            row[_SIZE + stored] = size
            row[_LOW + stored] = size - high if mirrored else low
            row[_HIGH + stored] = size - low if mirrored else high
            row[_EXTENT + stored] = -(-(high - low if row[_TILES] else size) // shrink)
            # A shrunken image ends in a part pixel, which a mirror puts first.
            overhang = -size % shrink if mirrored else 0
            shrunken[i, axis, LOW] = (low + overhang) // shrink
            shrunken[i, axis, HIGH] = -(-(high + overhang) // shrink)
            shrunken[i, axis, START] = (windows[i, axis, START] + overhang) / shrink
            shrunken[i, axis, STEP] = windows[i, axis, STEP] / shrink
        end = ends[i] = end + 3 * targets[i, 0] * targets[i, 1]
        memory += 3 * row[_EXTENT] * row[_EXTENT + 1]
    return table, shrunken, ends, memory


@kernel(array("uint8"), array("int64"), array("int64", 2, writable=True))
def _cut_all(data: Pixels, bounds: Table, table: Table) -> tuple[Pixels, Table, Pixels]:
    """A small JPEG for each tiled image, their places, and a buffer for all decoded pixels.

    A place is the JPEG's start and end, those of its pixels, and the size to ask the decoder for.
    """
    parts, places, end = [], np.zeros((len(table), 6), np.int64), 0
    last = 0
    for i in range(len(table)):
        row, part, shrink = table[i], np.empty(0, np.uint8), table[i, _SHRINK]
        if row[_KIND] == _RAW:
            if bounds[i + 1] - bounds[i] != 3 * row[_SIZE] * row[_SIZE + 1]:
                raise ValueError("it has another number of pixels")
            row[_AT] = bounds[i]
        else:
            if row[_TILES]:
                part, top, left, height, width = tiles.cut_box(
                    data[bounds[i] : bounds[i + 1]], row[_TILES],
                    row[_LOW], row[_HIGH], row[_LOW + 1], row[_HIGH + 1], shrink,
                )  # fmt: skip
                row[_CORNER], row[_CORNER + 1] = top // shrink, left // shrink
                row[_EXTENT], row[_EXTENT + 1] = -(-height // shrink), -(-width // shrink)
            row[_AT], end = end, end + 3 * row[_EXTENT] * row[_EXTENT + 1]
            places[i, 2], places[i, 3] = row[_AT], end
            if shrink > 1:
                places[i, 4], places[i, 5] = row[_EXTENT], row[_EXTENT + 1]
        parts.append(part)
        places[i, 0], places[i, 1], last = last, last + len(part), last + len(part)
    joined = np.empty(last, np.uint8)
    for i, part in enumerate(parts):
        room = joined[places[i, 0] :]
        for at in range(len(part)):
            room[at] = part[at]
    return joined, places, np.empty(end, np.uint8)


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


@leaf
def _upright_corner(row: Table, axis: int) -> int:
    stored = axis ^ int(_TURNS[row[_ORIENTATION], 2])
    if not _TURNS[row[_ORIENTATION], stored]:
        return int(row[_CORNER + stored])
    return int(
        -(-row[_SIZE + stored] // row[_SHRINK]) - row[_CORNER + stored] - row[_EXTENT + stored]
    )


@kernel(
    array("uint8"),
    array("uint8"),
    array("int64", 2),
    array("float64", 3),
    array("int64", 2),
    array("boolean"),
    types.boolean,
    array("uint8", writable=True),
    array("int64"),
)
def _resize_all(
    stored: Pixels,
    decoded: Pixels,
    table: Table,
    windows: Window,
    targets: Table,
    flips: NDArray[np.bool_],
    bicubic: bool,
    out: Pixels,
    ends: Table,
) -> None:
    for i in range(len(table)):
        row, height, width = table[i], targets[i, 0], targets[i, 1]
        source = (stored if row[_KIND] == _RAW else decoded)[row[_AT] :]
        pixels = source[: 3 * row[_EXTENT] * row[_EXTENT + 1]].reshape(
            row[_EXTENT], row[_EXTENT + 1], 3
        )
        if row[_ORIENTATION] != 1:
            pixels = _turned(pixels, _TURNS[row[_ORIENTATION]])
        top, left = _upright_corner(row, 0), _upright_corner(row, 1)
        result = out[ends[i] - 3 * height * width : ends[i]].reshape(3, height, width)
        resize(pixels, top, left, windows[i], flips[i], bicubic, result)
