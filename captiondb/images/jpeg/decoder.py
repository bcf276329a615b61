"""A decoder of any box of a tiled JPEG, at full size or at 1/2, 1/4 or 1/8 of it.

The pixels are libjpeg-turbo's, bit for bit. It takes grey and YCbCr at 4:4:4, 4:2:2 and 4:2:0, and
declines the rest, which the caller gives to libjpeg-turbo whole. Any bytes may be given: what does
not fit raises `ValueError`, and nothing is read or written out of bounds.

The box's rows of tiles go through Huffman decoding in lanes, and each full chunk through the
inverse DCT into a plane for each component. The planes are then converted to RGB.
"""

from typing import Any, NamedTuple

import numpy as np

from captiondb.images.encoded import Pixels
from captiondb.images.jpeg import colour, idct, lanes, tiles
from captiondb.images.jpeg.bits import SLACK, Buffer, unstuff
from captiondb.images.jpeg.huffman import BLOCKS, Coding
from captiondb.images.jpeg.idct import BLOCK, PLACES
from captiondb.images.jpeg.lanes import CHUNK_BLOCKS, END, LANES, POSITION, START, K
from captiondb.images.jpeg.markers import ADOBE, DQT
from captiondb.runtime.native import Ints, helper, leaf, signed

# The rest of a lane's state: the bit where its data ends; its run's row, and the columns of MCUs
# where the run starts and ends; the column of its chunk's first MCU; and each component's DC value.
_STOP, _ROW, _FIRST, _LAST, _COLUMN, _DC = range(6)
_STATE = _DC + 3
# What is noted of each component: the pixels on a block's side; the start and stride of its plane;
# the bytes there from one MCU to the next, across and down; and its first block in a chunk's list.
_SIDE, _PLANE, _STRIDE, _ACROSS, _DOWN, _LISTED = range(6)
_MARGIN = 2 * colour.STEP  # bytes beside each row of a plane


class _Grid(NamedTuple):
    """The MCUs that a box needs."""

    top: int
    bottom: int
    left: int
    right: int


@leaf
def _read_header(header: Buffer, size_at: int, components: int, quantizers: Any) -> int:
    """Put each component's quantization table in place, and return the first one's sampling.

    That is 0 for an image that is not grey or YCbCr with chroma in one block for each MCU.
    """
    specs = size_at + 5  # three bytes for each component: its name, sampling and table
    tiles.require(specs + 3 * components <= len(header))
    at, found, is_ycc = 2, 0, header[specs] != ord("R")
    while at + 4 < size_at - 5:
        marker, body = header[at + 1], at + 4
        at = min(at + 2 + 256 * header[at + 2] + header[at + 3], size_at)
        if marker == ADOBE and body + 12 <= at:
            is_ycc &= header[body + 11] != 0
        while marker == DQT and body < at:
            wide, number = signed(header[body] > 15), header[body] & 15
            body += 1 + (BLOCK << wide)
            tiles.require(body <= at)
            for component in range(components):
                if header[specs + 3 * component + 2] == number:
                    found |= 1 << component
                    for i in range(BLOCK):
                        last = body - 1 - (BLOCK - 1 - i << wide)
                        value = header[last] + wide * 256 * header[last - 1]
                        quantizers[component * BLOCK + PLACES[i]] = value
    tiles.require(found == (1 << components) - 1)
    if components == 1:
        return 0x11
    is_common = components == 3 and is_ycc and header[specs + 4] == header[specs + 7] == 0x11
    return signed(header[specs + 1]) if is_common else 0


@leaf
def _lay_out(
    grid: _Grid, down: int, across: int, side: int, chroma_side: int, layout: Ints, blocks: Ints
) -> int:
    """Fill in the planes' `layout`, and return their bytes.

    `blocks` lists those of a chunk, by component and then by MCU: where each is in the chunk, and
    where it goes in its plane.
    """
    per_mcu = down * across + len(layout) - 1
    end, listed, first = _MARGIN, 0, 0
    for component in range(len(layout)):
        own = layout[component]
        own[_SIDE], own[_PLANE], own[_LISTED] = side, end, listed
        own[_ACROSS] = across * side
        own[_STRIDE] = (grid.right - grid.left) * own[_ACROSS] + _MARGIN
        own[_DOWN] = down * side * own[_STRIDE]
        for mcu in range(CHUNK_BLOCKS // per_mcu):
            for y in range(down):
                for x in range(across):
                    blocks[listed, 0] = START + (mcu * per_mcu + first + y * across + x) * BLOCK
                    blocks[listed, 1] = (y * own[_STRIDE] + mcu * across + x) * side
                    listed += 1
        end, first = end + (grid.bottom - grid.top) * own[_DOWN], first + down * across
        down, across, side = 1, 1, chroma_side
    return end + _MARGIN


@leaf
def _transform_chunk(
    state: Ints,
    chunk: lanes.Coefficients,
    grid: _Grid,
    coding: Coding,
    mcus: int,
    layout: Ints,
    blocks: Ints,
    quantizers: Any,
    planes: Pixels,
) -> int:
    """Sum a full chunk's DC differences, and put its pixels in the planes. Not 0 near overflow."""
    first = max(state[_FIRST] - state[_COLUMN], 0)
    for component in range(len(coding)):
        listed, each = layout[component, _LISTED], coding[component, BLOCKS]
        dc = state[_DC + component]
        for number in range(listed + first * each, listed + mcus * each):
            at = np.uint64(blocks[np.uint64(number), 0])
            dc += chunk[at]
            chunk[at] = dc
        state[_DC + component] = dc

    first, overflow = max(first, grid.left - state[_COLUMN]), 0
    for component in range(len(coding)):
        own, each, table = layout[component], coding[component, BLOCKS], component * BLOCK
        side, stride, end = own[_SIDE], own[_STRIDE], own[_LISTED] + mcus * each
        corner = own[_PLANE] + (state[_ROW] - grid.top) * own[_DOWN]
        corner += (state[_COLUMN] - grid.left) * own[_ACROSS]
        for number in range(own[_LISTED] + first * each, end, 2):
            i, j = np.uint64(number), np.uint64(min(number + 1, end - 1))
            a, b = blocks[i, 0], blocks[j, 0]
            a_to, b_to = corner + blocks[i, 1], corner + blocks[j, 1]
            if side == 8:
                overflow |= idct.to_8x8(planes, a_to, b_to, stride, chunk, a, b, quantizers, table)
            elif side == 4:
                overflow |= idct.to_4x4(planes, a_to, b_to, stride, chunk, a, b, quantizers, table)
            elif side == 2:
                overflow |= idct.to_2x2(planes, a_to, b_to, stride, chunk, a, b, quantizers, table)
            else:
                overflow |= idct.to_1x1(planes, a_to, chunk[a] * quantizers[table])
                overflow |= idct.to_1x1(planes, b_to, chunk[b] * quantizers[table])
    return overflow


@leaf
def _convert(
    planes: Pixels,
    layout: Ints,
    grid: _Grid,
    size: Any,
    box: Any,
    halved: Any,
    smooth: int,
    out: Pixels,
    pitch: int,
    gap: int,
) -> None:
    """`halved` says whether chroma has half the rows, and half the columns.

    In `out`, rows lie `pitch` apart, and planes `gap`. That is 0 for pixels of three bytes.
    """
    top, bottom, left, right = box
    luma, chroma = layout[0], layout[len(layout) - 1]
    y0, x0 = grid.top * luma[_DOWN] // luma[_STRIDE], grid.left * luma[_ACROSS]
    stride, to_cr = chroma[_STRIDE], chroma[_PLANE] - layout[len(layout) // 2, _PLANE]
    cb_plane = chroma[_PLANE] - to_cr
    if len(layout) == 1:  # Grey has neutral chroma, which the margin before the plane holds.
        for at in range(_MARGIN):
            planes[at] = 128
    if halved[1]:  # At the image's edges, the next sample is the nearest one again.
        last = min((size[1] - 1 - x0) >> 1, stride - _MARGIN)
        for at in range(cb_plane, chroma[_PLANE] + to_cr, stride):
            planes[at - 1], planes[at + last + 1] = planes[at], planes[at + last]

    depth = 1 if gap else 3
    for y in range(top, bottom):
        at = luma[_PLANE] + (y - y0) * luma[_STRIDE] + left - x0
        cb = cb_plane + (y - y0 >> halved[0]) * stride + (left - x0 >> halved[1])
        if halved[1]:
            inside = halved[0] and 0 < y < (size[0] - 1) | 1
            down = (stride if y & 1 else -stride) * smooth if inside else 0
            even, odd = (8, 7) if halved[0] else (4, 8)
            for x in range(0, right - left, colour.STEP):
                near, to = cb + (x >> 1), (y - top) * pitch + depth * x
                colour.upsample_and_convert(
                    out, to, gap, planes, at + x, near, near + to_cr, down, smooth, even, odd
                )
        else:
            for x in range(0, right - left, colour.STEP):
                near, to = cb + x if len(layout) > 1 else 0, (y - top) * pitch + depth * x
                colour.convert(out, to, gap, planes, at + x, near, near + to_cr)


@leaf
def _load_run(bits: Buffer, to: int, stream: Buffer, start: int, end: int) -> tuple[int, int]:
    """Copy a run's bits without their stuffing. Returns the bits where they now start and end."""
    stop = unstuff(bits, to, stream, start >> 3, min((end >> 3) + 2, len(stream)))[0]
    for at in range(16):
        bits[np.uint64(stop + at)] = 0
    return 8 * to + (start & 7), 8 * stop


@leaf
def _keep_busy(states: Ints, cursors: Ints) -> bool:
    """Have each lane that has nothing left to do follow another. False if all have finished."""
    busy = -1
    for lane in range(LANES):
        if states[lane, _COLUMN] < states[lane, _LAST]:
            busy = lane
    for lane in range(LANES if busy >= 0 else 0):
        if states[lane, _COLUMN] == states[lane, _LAST]:
            cursors[POSITION, lane], cursors[K, lane] = cursors[POSITION, busy], cursors[K, busy]
    return busy >= 0


@leaf
def _tiles_across(fields: Ints, grid: _Grid) -> tuple[int, int, int]:
    """How many a row has, the grid's first one, and the one after its last."""
    step = fields[tiles.STEP]
    per_row = -(-fields[tiles.WIDTH] // (fields[tiles.MCU_WIDTH] * step))
    return per_row, grid.left // step, -(-grid.right // step)


@leaf
def _run_lanes(
    index: tiles.TileIndex,
    grid: _Grid,
    layout: Ints,
    blocks: Ints,
    quantizers: Any,
    planes: Pixels,
    bits: Buffer,
    workspace: Any,
    states: Ints,
) -> int:
    """Hand the grid's tiles to the lanes, a run at a time. Not 0 if a block comes near overflow."""
    (work, cursors, chunks), coding, starts = workspace, index.coding, index.starts
    step, per_mcu = index.fields[tiles.STEP], coding[0, BLOCKS] + len(coding) - 1
    mcus, pitch = CHUNK_BLOCKS // per_mcu, (len(bits) - lanes.REACH) // LANES
    per_row, first_tile, end_tile = _tiles_across(index.fields, grid)
    row, tile, overflow = grid.top, first_tile, 0
    remaining = (grid.bottom - grid.top) * (end_tile - first_tile)
    while True:
        for lane in range(LANES):
            state, chunk = states[lane], chunks[lane]
            if cursors[K, lane] >= END and state[_COLUMN] < state[_LAST]:
                if cursors[POSITION, lane] > state[_STOP] + lanes.OVERSHOOT:
                    raise ValueError("its picture data ends too soon")
                overflow |= _transform_chunk(
                    state, chunk, grid, coding, mcus, layout, blocks, quantizers, planes
                )
                state[_COLUMN] += mcus
                cursors[K, lane] -= END - START
                lanes.clear(chunk, state[_COLUMN] < state[_LAST])
            if state[_COLUMN] == state[_LAST] and remaining:
                # The last runs are shorter, so that the lanes finish together.
                count = min(end_tile - tile, max(remaining // LANES, -(-mcus // step)))
                number = row * per_row + tile
                cursors[POSITION, lane], state[_STOP] = _load_run(
                    bits, lane * pitch, index.stream, starts[number], starts[number + count]
                )
                state[_ROW], state[_FIRST] = row, tile * step
                state[_LAST] = min((tile + count) * step, grid.right)
                # The first chunk is the one that is not full, so that all end at the same `k`.
                skipped = (state[_FIRST] - state[_LAST]) % mcus
                state[_COLUMN] = state[_FIRST] - skipped
                cursors[K, lane] = START + skipped * per_mcu * BLOCK - 1
                for component in range(len(coding)):
                    state[_DC + component] = tiles.dc_before(index.entries, number, component)
                tile, remaining = tile + count, remaining - count
                if tile == end_tile:
                    row, tile = row + 1, first_tile
        if not _keep_busy(states, cursors):
            return overflow
        if lanes.advance(work, bits):
            raise ValueError("its picture data is corrupt")


@helper
def _fill_planes(
    index: tiles.TileIndex, grid: _Grid, layout: Ints, blocks: Ints, quantizers: Any, planes: Pixels
) -> int:
    """Allocates for `_run_lanes`, whose loop would spend a twentieth on counting references."""
    per_row, first_tile, end_tile = _tiles_across(index.fields, grid)
    longest = 0
    for at in range(grid.top * per_row, grid.bottom * per_row, per_row):
        longest = max(longest, index.starts[at + end_tile] - index.starts[at + first_tile])
    bits = np.empty(LANES * (longest // 8 + SLACK) + lanes.REACH, np.uint8)
    work, states = lanes.prepare(index.header, index.coding), np.zeros((LANES, _STATE), np.int64)
    return _run_lanes(index, grid, layout, blocks, quantizers, planes, bits, work, states)


@helper
def decode_box(
    data: Buffer, index_length: int, stored_size: Any, box: Any, shrink: int, planar: bool
) -> tuple[Pixels, int]:
    """The pixels of a box, and the column where they start: the box's own, or the one before.

    `box` is top, bottom, left and right, in the image as it is shrunk. There are no pixels if the
    image is declined. Their channels come last, or if they are `planar` first, with padded rows.
    """
    index = tiles.read_index(data, index_length)
    fields, coding = index.fields, index.coding
    tiles.require(fields[tiles.HEIGHT] == stored_size[0] and fields[tiles.WIDTH] == stored_size[1])
    size = height, width = -(-stored_size[0] // shrink), -(-stored_size[1] // shrink)
    top, bottom, left, right = box[0], box[1], box[2] & -2, box[3]
    tiles.require(0 <= top < bottom <= height and 0 <= left < right <= width)

    quantizers = np.empty(3 * BLOCK, np.int16)
    sampling = _read_header(index.header, fields[tiles.SIZE_AT], len(coding), quantizers)
    declined = np.empty((0, 0, 3), np.uint8), 0
    if sampling not in (0x11, 0x21, 0x22):
        return declined
    across, down = sampling >> 4, sampling & 15
    tiles.require(fields[tiles.MCU_HEIGHT] == 8 * down and fields[tiles.MCU_WIDTH] == 8 * across)
    for component in range(len(coding)):
        tiles.require(coding[component, BLOCKS] == (1 if component else across * down))

    # libjpeg shrinks 4:2:0 chroma less, rather than enlarge it again. It smooths what it does
    # enlarge, but not in the smallest blocks and images.
    side = chroma_side = 8 // shrink
    halved = down - 1, across - 1
    if down == 2 and shrink > 1:
        chroma_side, halved = 2 * side, (0, 0)
    smooth = signed(side > 1 and width > 4)
    # Smoothing reads one pixel past the box.
    grid = _Grid(
        max(top - halved[0], 0) // (down * side),
        -(-min(bottom + halved[0], height) // (down * side)),
        max(left - halved[1], 0) // (across * side),
        -(-min(right + halved[1], width) // (across * side)),
    )
    layout, blocks = np.empty((len(coding), 6), np.int64), np.empty((CHUNK_BLOCKS, 2), np.int64)
    planes = np.empty(_lay_out(grid, down, across, side, chroma_side, layout, blocks), np.uint8)
    if _fill_planes(index, grid, layout, blocks, quantizers, planes):
        return declined

    rows, columns = bottom - top, right - left
    pitch = -(-columns // colour.STEP) * colour.STEP if planar else 3 * columns
    shape, gap = ((3, rows, pitch), rows * pitch) if planar else ((rows, columns, 3), 0)
    count = rows * pitch + 2 * gap
    out = np.empty(count + 3 * colour.STEP, np.uint8)
    _convert(
        planes, layout, grid, size, (top, bottom, left, right), halved, smooth, out, pitch, gap
    )
    return out[:count].reshape(shape), left
