"""The coefficients of an arithmetic-coded scan (T.81, annexes D, F.2.4 and G.2)."""

import numpy as np
from numpy.typing import NDArray

from captiondb.images.jpeg.bits import SLACK, Buffer, is_restart, take, unstuff
from captiondb.runtime.native import INT, Ints, array, kernel, leaf, signed

Coefficients = NDArray[np.int16]

# Table D.3. For each state: the share of the rarer bit, and the state that follows either bit. The
# last state is that of an even chance, and never changes.
# fmt: off
_SHARES = np.array([
    23069, 9606, 4372, 2059, 984, 474, 229, 111, 54, 26, 13, 6, 3, 1, 23167, 16165, 11506, 8316,
    6073, 4482, 3311, 2465, 1839, 1372, 1030, 771, 576, 433, 324, 245, 183, 138, 104, 78, 59, 44,
    23265, 18508, 14861, 12017, 9759, 7987, 6568, 5400, 4471, 3700, 3067, 2552, 2145, 1798, 1485,
    1246, 1039, 867, 724, 604, 504, 420, 352, 293, 246, 203, 171, 143, 23314, 19716, 16684, 14296,
    12264, 10556, 9081, 7903, 6825, 5966, 5156, 4508, 3947, 3409, 2998, 2624, 22578, 19740, 17294,
    15325, 13550, 11950, 10650, 9494, 21872, 19625, 17625, 15906, 14372, 12980, 11799, 22184, 20294,
    18405, 16847, 15421, 14174, 21041, 19471, 17977, 16734, 22055, 20711, 19333, 21911, 20559,
    23056, 21794, 23019, 23069,
])
_AFTER_RARE = np.array([
    1, 14, 16, 18, 20, 23, 25, 28, 30, 33, 35, 9, 10, 12, 15, 36, 38, 39, 40, 42, 43, 45, 46, 48,
    49, 51, 52, 54, 56, 57, 59, 60, 62, 63, 32, 33, 37, 64, 65, 67, 68, 69, 70, 72, 73, 74, 75, 77,
    78, 79, 48, 50, 50, 51, 52, 53, 54, 55, 56, 57, 58, 59, 61, 61, 65, 80, 81, 82, 83, 84, 86, 87,
    87, 72, 72, 74, 74, 75, 77, 77, 80, 88, 89, 90, 91, 92, 93, 86, 88, 95, 96, 97, 99, 99, 93, 95,
    101, 102, 103, 104, 99, 105, 106, 107, 103, 105, 108, 109, 110, 111, 110, 112, 112, 113,
])
_AFTER_LIKELY = np.array([
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 13, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26,
    27, 28, 29, 30, 31, 32, 33, 34, 35, 9, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50,
    51, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 32, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74,
    75, 76, 77, 78, 79, 48, 81, 82, 83, 84, 85, 86, 87, 71, 89, 90, 91, 92, 93, 94, 86, 96, 97, 98,
    99, 100, 93, 102, 103, 104, 99, 106, 107, 103, 109, 107, 111, 109, 111, 113,
])
# fmt: on
# Whether the rarer bit then becomes the likelier.
_SWAPS = np.isin(range(len(_SHARES)), [0, 14, 36, 64, 80, 88, 95, 105, 110, 112]).astype(np.int64)
_EVEN_CHANCE = len(_SHARES) - 1

# The decoder's registers, followed by its bins. Each bin holds `state << 1 | the likelier bit`.
_RANGE, _CODE, _POSITION, _END, _FIXED, _BINS = range(6)
_TABLE = 256  # bins of each of the eight tables: four for DC, and four for AC
_DC_SIZES, _LOW_AC_SIZES, _HIGH_AC_SIZES, _TO_BITS = 20, 189, 217, 14  # where in a table
_LARGEST = 1 << 10  # No picture has a larger coefficient, and Huffman coding has none for AC.
_BAD = 1 << 20


@leaf
def _shift(state: Ints, data: Buffer) -> None:
    """Zeros follow the data."""
    position = state[_POSITION]
    bit = take(data, position, 1) if position < state[_END] else 0
    state[_CODE], state[_POSITION] = state[_CODE] << 1 | bit, position + 1


@leaf
def _bit(state: Ints, data: Buffer, bin: int) -> int:
    number, likelier = state[bin] >> 1, signed(state[bin] & 1)
    share = _SHARES[number]
    rest = state[_RANGE] - share
    if state[_CODE] >= rest:
        state[_CODE], state[_RANGE], is_rare = state[_CODE] - rest, share, rest >= share
    else:
        state[_RANGE], is_rare = rest, rest < share
        if rest >= 0x8000:
            return likelier
    if is_rare:
        state[bin] = _AFTER_RARE[number] << 1 | likelier ^ _SWAPS[number]
    else:
        state[bin] = _AFTER_LIKELY[number] << 1 | likelier
    while state[_RANGE] < 0x8000:
        state[_RANGE] <<= 1
        _shift(state, data)
    return likelier ^ signed(is_rare)


@leaf
def _magnitude(state: Ints, data: Buffer, bin: int, top: int) -> int:
    """One whose highest bit, once 1 is taken off, is `top` or above. `bin` asks if it is above."""
    while _bit(state, data, bin):
        top, bin = top << 1, bin + 1
        if top > _LARGEST:
            return _BAD
    value = top
    while top > 1:
        top >>= 1
        value |= top * _bit(state, data, bin + _TO_BITS)
    return value + 1


@leaf
def _dc_difference(
    state: Ints, data: Buffer, table: int, bounds: int, context: int
) -> tuple[int, int]:
    """Returns the next one's context too. `bounds` says which differences are small and large."""
    if not _bit(state, data, table + context):
        return 0, 0
    sign, value = _bit(state, data, table + context + 1), 1
    if _bit(state, data, table + context + 2 + sign):
        value = _magnitude(state, data, table + _DC_SIZES, 1)
    context = 12 + 4 * sign if value > 1 << (bounds >> 4) else 4 + 4 * sign
    return -value if sign else value, context if 2 * value > 1 << (bounds & 15) else 0


@leaf
def _read_ac(
    state: Ints, data: Buffer, table: int, last_low: int, band: Ints, block: Coefficients
) -> bool:
    k, last, high, low = max(band[0], 1), band[1], band[2], band[3]
    known = last if high else 0  # the last value that earlier scans have brought
    while known and not block[known]:
        known -= 1
    may_end = True
    while k <= last:
        bins = table + 3 * (k - 1)
        if may_end and k > known and _bit(state, data, bins):
            return True
        value, may_end = signed(block[k]), True
        if value:
            value += (1 if value > 0 else -1) * _bit(state, data, bins + 2) << low
        elif _bit(state, data, bins + 1):
            sign, value = _bit(state, data, _FIXED), 1
            if not high and _bit(state, data, bins + 2):
                sizes = table + (_LOW_AC_SIZES if k <= last_low else _HIGH_AC_SIZES)
                value = _magnitude(state, data, sizes, 2) if _bit(state, data, bins + 2) else 2
            value = (-value if sign else value) << low
        else:
            may_end = False
        if abs(value) >= _LARGEST:
            return False
        block[k], k = value, k + 1
    return may_end


@kernel(
    array("uint8"), array("int64", 2), array("int64"), array("int64", 2), array("int64"), INT,
    array("int16", writable=True), array("int64", writable=True),
    on_demand=True,
)  # fmt: skip
def read_scan(
    stream: Buffer,
    blocks: Ints,
    components: Ints,
    coding: Ints,
    band: Ints,
    interval: int,
    coefficients: Coefficients,
    nonzero: Ints,
) -> bool:
    """Whether the stream holds exactly these blocks, of which each MCU has a row.

    `components` says whose each column is. A component's row of `coding` has the numbers of its DC
    and its AC table, and then their conditioning. `band` is the end of the scan's header.
    """
    data, state = np.zeros(len(stream) + SLACK, np.uint8), np.zeros(_BINS + 8 * _TABLE, np.int64)
    dc, contexts, at = np.zeros(len(coding), np.int64), np.zeros(len(coding), np.int64), 0
    interval = interval or len(blocks)
    for mcu in range(len(blocks)):
        if mcu % interval == 0:
            is_read = state[_POSITION] >= state[_END]
            if mcu and not (is_read and is_restart(stream, at, mcu // interval)):
                return False
            count, at = unstuff(data, 0, stream, at + 2 if mcu else 0, len(stream))
            state[:] = dc[:] = contexts[:] = 0
            state[_RANGE], state[_END], state[_FIXED] = 0x10000, 8 * count, _EVEN_CHANCE << 1
            for _ in range(16):
                _shift(state, data)
        for column, c in enumerate(components):
            b = blocks[mcu, column]
            block = coefficients[64 * b : 64 * b + 64]
            dc_table, ac_table = _BINS + coding[c, 0] * _TABLE, _BINS + (4 + coding[c, 1]) * _TABLE
            if band[0] == 0 and band[2]:
                block[0] |= _bit(state, data, _FIXED) << band[3]
            elif band[0] == 0:
                step, contexts[c] = _dc_difference(state, data, dc_table, coding[c, 2], contexts[c])
                dc[c] += step
                if abs(dc[c] << band[3]) > _LARGEST:
                    return False
                block[0] = dc[c] << band[3]
            if not _read_ac(state, data, ac_table, coding[c, 3], band, block):
                return False
            for k in range(max(band[0], 1), band[1] + 1):
                nonzero[b] |= signed(block[k] != 0) << k
    return bool(state[_POSITION] >= state[_END] and at == len(stream))
