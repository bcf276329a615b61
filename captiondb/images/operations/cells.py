"""One kernel, which cuts a picture into a model's patches or tiles, and normalises them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.images.encoded import Pixels
from captiondb.runtime.native import INT, array, kernel, leaf

Lines = NDArray[np.float32]  # 3 x 2: what is taken from a channel's level, and then its factor


class Levels(NamedTuple):
    """Normalisation as a table, by which images are given in a wider type than bytes."""

    table: NDArray[Any]  # 3 x 256 integers, which hold the bits of what each level becomes
    type: str  # of those bits, as a key of `DTYPES`


class Cell(NamedTuple):
    """A patch or a tile, whose values are channels x repeats x height x width.

    Cells come row by row, in squares of `group` x `group`, which themselves come row by row.
    """

    height: int
    width: int
    group: int = 1
    repeats: int = 1
    channels_last: bool = False  # Its values are height x width x channels instead.

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def values(self) -> int:
        return 3 * self.repeats * self.height * self.width


def table_of(lines: Lines) -> NDArray[np.float32]:
    return (np.arange(256, dtype=np.float32) - lines[:, :1]) * lines[:, 1:]


def cut(planes: Pixels, cell: Cell, levels: Levels, lines: Lines, result: NDArray[Any]) -> int:
    """Put the cells of a picture (3 x height x width) at the start of flat `result`.

    `levels` must be `table_of(lines)` in the result's type. Returns the number of values put.
    """
    table = levels.table.astype(np.int32, copy=False)
    _cut(planes, np.array(cell, np.int64), table, lines, result.itemsize, result.view(np.uint8))
    return planes.size * cell.repeats


def compile_cut() -> None:
    """Make the kernel ready, so that workers do not each have to."""
    levels = Levels(np.zeros((3, 256), np.int32), "float32")
    cut(
        np.zeros((3, 1, 1), np.uint8),
        Cell(1, 1),
        levels,
        np.zeros((3, 2), np.float32),
        np.empty(3, np.int32),
    )


@leaf
def _write_cell(
    result: Any, to: int, levels: Any, planes: Pixels, top: int, left: int, cell: Any
) -> None:
    height, width, repeats = cell[0], cell[1], cell[3]
    if cell[4]:
        for y in range(top, top + height):
            for x in range(left, left + width):
                for channel in range(3):
                    level = planes[channel, np.uint64(y), np.uint64(x)]
                    result[np.uint64(to + channel)] = levels[channel, level]
                to += 3
        return
    for channel in range(3):
        for y in range(top, top + height):
            for x in range(width):
                level = planes[channel, np.uint64(y), np.uint64(left + x)]
                result[np.uint64(to + x)] = levels[channel, level]
            to += width
        for at in range(to, to + (repeats - 1) * height * width):
            result[np.uint64(at)] = result[np.uint64(at - height * width)]
        to += (repeats - 1) * height * width


@leaf
def _write_tiles(result: Any, levels: Any, lines: Lines, planes: Pixels, cell: Any) -> None:
    """Large cells are quickest in the picture's order, and float32 by arithmetic on vectors."""
    height, width, across = cell[0], cell[1], planes.shape[2] // cell[1]
    for channel in range(3):
        table, offset, factor = levels[channel], lines[channel, 0], lines[channel, 1]
        for y in range(planes.shape[1]):
            for column in range(across):
                tile = y // height * across + column
                row = planes[channel, y, column * width : (column + 1) * width]
                target = result[((3 * tile + channel) * height + y % height) * width :]
                if result.itemsize == 4:
                    for x in range(len(row)):
                        target[x] = np.float32((np.float32(row[x]) - offset) * factor).view(
                            np.int32
                        )
                else:
                    for x in range(len(row)):
                        target[x] = table[row[x]]


@leaf
def _write_cells(result: Any, levels: Any, lines: Lines, planes: Pixels, cell: Any) -> None:
    height, width, group, to = cell[0], cell[1], cell[2], 0
    if group == cell[3] == 1 and not cell[4]:
        _write_tiles(result, levels, lines, planes, cell)
        return
    for top in range(0, planes.shape[1], group * height):
        for left in range(0, planes.shape[2], group * width):
            for member in range(group * group):
                y, x = top + member // group * height, left + member % group * width
                _write_cell(result, to, levels, planes, y, x, cell)
                to += 3 * cell[3] * height * width


@kernel(
    array("uint8", 3),
    array("int64"),
    array("int32", 2),
    array("float32", 2),
    INT,
    array("uint8", writable=True),
    on_demand=True,
)
def _cut(
    planes: Pixels,
    cell: NDArray[np.int64],
    levels: NDArray[np.int32],
    lines: Lines,
    size: int,
    result: Pixels,
) -> None:
    if levels.shape != (3, 256) or lines.shape != (3, 2):
        raise ValueError("the levels are not those of three channels")
    if len(cell) != 5 or cell[:4].min() < 1 or len(planes) != 3:
        raise ValueError("the cell does not fit the picture")
    if planes.shape[1] % (cell[0] * cell[2]) or planes.shape[2] % (cell[1] * cell[2]):
        raise ValueError("the picture is no whole number of cells")
    if len(result) < size * planes.size * cell[3]:
        raise ValueError("the cells do not fit the result")
    if size == 2:
        _write_cells(result.view(np.int16), levels, lines, planes, cell)
    elif size == 4:
        _write_cells(result.view(np.int32), levels, lines, planes, cell)
