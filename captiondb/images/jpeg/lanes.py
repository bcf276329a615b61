"""Huffman decoding of several runs of MCUs at once, as the lanes of one loop.

A symbol's length says where the next one starts, so one stream keeps a CPU waiting. The tile index
gives streams that do not depend on each other, and the CPU overlaps them.

Each lane fills a chunk of blocks. Its state is a position in bits, and `k`: the last coefficient
that it wrote, counted in zigzag order through the chunk. A symbol moves `k` on by 1 to 63 and the
position by at most 31, whatever the bits and tables are, which bounds every access.
"""

from functools import reduce
from operator import and_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.images.jpeg import huffman
from captiondb.images.jpeg.bits import Buffer, window_at
from captiondb.images.jpeg.huffman import BLOCKS, Coding
from captiondb.images.jpeg.idct import BLOCK, PLACES
from captiondb.runtime import simd
from captiondb.runtime.native import helper, leaf
from captiondb.runtime.simd import I8, I16, I32, I64, Memory, Register, Variable

Coefficients = NDArray[np.int16]

LANES = 4
POSITION, K = range(2)  # the rows of the lanes' state
CHUNK_BLOCKS = 24  # whole MCUs of every common sampling, and few enough for the first-level cache
# A chunk has an unused block before it, and two after it for the symbols that overshoot.
START, END = BLOCK, (CHUNK_BLOCKS + 1) * BLOCK
_SPARE = 2 * BLOCK
_LANE = END + _SPARE  # coefficients

_ROUND = 4  # symbols to a read
_SHORT, _LONGEST = 56 // _ROUND, 31  # bits of a symbol. One that is not short is read apart.
OVERSHOOT = _ROUND * _LONGEST  # bits past the end of its chunk
REACH = _LANE * _LONGEST // 8 + 16  # bytes that a lane can read while it fills one chunk

# All that the loop touches is in one workspace, as x86 has too few registers for several. Its
# parts start at these bytes. The route gives, for each `k`, the place of that coefficient in its
# chunk and the table of the symbol that follows it.
_INVALID, _STATE, _ROUTE = 0, 8, 192
_CHUNKS = _ROUTE + 4 * _LANE
_ENTRIES = _CHUNKS + 2 * LANES * _LANE
_PLACE, _TABLE = range(2)


@helper
def prepare(header: Buffer, coding: Coding) -> tuple[Any, Any, Any]:
    """The workspace, and the lanes' state and their chunks in it."""
    spare = np.empty(_ENTRIES + 4 * huffman.ENTRIES + 64, np.uint8)
    work = spare[-np.intp(spare.ctypes.data) & 63 :][: _ENTRIES + 4 * huffman.ENTRIES]
    for at in range(_ENTRIES):
        work[at] = 0
    tables = huffman.load_tables(header, coding, work[_ENTRIES:].view(np.int32))
    route, block = work[_ROUTE:_CHUNKS].view(np.uint16), 1
    while block * BLOCK < _LANE:
        for component in range(len(coding)):
            for _ in range(min(coding[component, BLOCKS], _LANE // BLOCK - block)):
                own, table = route[2 * BLOCK * block :], tables[component, 1]
                for i in range(BLOCK):
                    own[2 * i + _PLACE], own[2 * i + _TABLE] = block * BLOCK + PLACES[i], table
                route[2 * (BLOCK * block - 1) + _TABLE] = tables[component, 0]
                block += 1
    state = work[_STATE : _STATE + 16 * LANES].view(np.int64).reshape(2, LANES)
    return work, state, work[_CHUNKS:_ENTRIES].view(np.int16).reshape(LANES, _LANE)


class _Lane:
    """Writes one lane's share of the loop.

    Its window holds the next bits, and below them a 1 that has moved up by as many as were used.
    """

    def __init__(self, work: Memory, data: Memory, number: int) -> None:
        self._work, self._data, self._number = work, data, number
        self._positions, self._ks = (
            work.part(_STATE + 8 * LANES * row, 8) for row in (POSITION, K)
        )
        self.k = Variable(self._ks.load(number, I64))
        self._window = Variable(self.k.get().constant(1))
        self._value = Variable(self.k.get().truncated(I16))

    def refill(self) -> None:
        position = self._moved_on()
        self._window.set(window_at(self._data, position) | 1)

    def finish(self) -> None:
        self._moved_on()
        self._ks.store(self._number, self.k.get())

    def _moved_on(self) -> Register:
        position = self._positions.load(self._number, I64) + self._window.get().trailing_zeros()
        self._positions.store(self._number, position)
        return position

    def decode_symbol(self) -> None:
        lengths = self._work.part(_ENTRIES, 4)
        table = self._work.part(_ROUTE + 2 * _TABLE, 4).number(self.k.get(), I16)
        entry = table + self._window.get().unsigned_shift(64 - huffman.INDEX_BITS)
        length = lengths.number(entry, I8)
        with simd.rarely_else(length.compare(">", _SHORT)) as (long, short):
            with short:
                self._take(entry, length)
            with long:
                self.refill()
                key = self._window.get().unsigned_shift(64 - huffman.KEY_BITS)
                second = lengths.number(entry, I32).unsigned_shift(8) + (key & huffman.SECOND - 1)
                entry = length.compare("==", huffman.LONG_CODE).choose(second, entry)
                length = lengths.number(entry, I8)
                with simd.rarely(length.compare("==", 0) & self.k.get().compare("<", END - 1)):
                    self._work.store(_INVALID, self.k.get())
                self._take(entry, length)
                self.refill()

    def _take(self, entry: Register, length: Register) -> None:
        work, window = self._work, self._window.get()
        # The end of a block is a run of -1, whose high bits take `k` to its last coefficient.
        run = work.part(_ENTRIES + 1, 4).number(entry, I8, signed=True)
        self.k.set(k := (self.k.get() + run + 1) | run.unsigned_shift(58))
        self._window.set(window << length)
        bits = window.unsigned_shift((k.constant(0) - length) & 63).truncated(I16)
        self._value.set(bits + work.part(_ENTRIES + 2, 4).load(entry, I16))

    def store_value(self) -> None:
        place = self._work.part(_ROUTE + 2 * _PLACE, 4).number(self.k.get(), I16)
        self._work.part(_CHUNKS + 2 * self._number * _LANE, 2).store(place, self._value.get())


@simd.generated
def advance(work: Memory, data: Memory) -> Register:
    """Run all lanes until one has filled its chunk. Not 0 if one met bits that are no code."""
    lanes = [_Lane(work, data, number) for number in range(LANES)]
    with simd.loop_while(lambda: reduce(and_, (lane.k.get().compare("<", END) for lane in lanes))):
        for lane in lanes:
            lane.refill()
        for _ in range(_ROUND):
            for lane in lanes:
                lane.decode_symbol()
            # Last, since a store whose address is not yet known holds up the other lanes' loads.
            for lane in lanes:
                lane.store_value()
    for lane in lanes:
        lane.finish()
    return work.load(_INVALID, I64)


@leaf
def clear(chunk: Coefficients, goes_on: bool) -> None:
    """Empty a lane's chunk. If its run goes on, the blocks that overshot come first."""
    for at in range(_SPARE):
        chunk[START + at] = chunk[END + at] * goes_on
    for at in range(START + _SPARE, _LANE):
        chunk[at] = 0
