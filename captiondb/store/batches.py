"""Reading a batch of records by their byte ranges, with little Python for each.

Nothing read here is trusted until its checksum holds. Whatever fails is read again the slow way,
through LMDB, which finds the value or names the damage.
"""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import lmdb
import numpy as np

from captiondb.images.encoded import Blobs, Form
from captiondb.store import format as fmt
from captiondb.store import pickles, ranges
from captiondb.store.base import Head, Record
from captiondb.store.format import EXTRAS, IMAGES, META, RECORDS, ROWS_PER_CHUNK
from captiondb.store.handle import Handle, offset_of

_RECORD, _IMAGE, _EXTRA = range(3)
# A named tuple's own constructor is Python code.
_new_head, _new_form = partial(tuple.__new__, Head), partial(tuple.__new__, Form)


class BatchReader:
    def __init__(self, handle: Handle, count: int) -> None:
        self._handle = handle
        self._file = handle.descriptor, handle.size
        self._chunk_offsets = np.zeros(-(-count // ROWS_PER_CHUNK), np.int64)  # found on first use

    def heads(self, positions: Sequence[int], slowly: Callable[[int], Head]) -> list[Head]:
        spans = self._locate(positions, _IMAGE)
        values, failed = self._read(RECORDS, positions, spans[_RECORD])
        locators = spans[_IMAGE].tolist()
        sound = positions
        if failed:
            numbers = sorted(set(range(len(positions))) - set(failed))
            values = Blobs.of([values[number] for number in numbers])
            sound, locators = [positions[i] for i in numbers], [locators[i] for i in numbers]
        try:
            loaded = pickles.load_all(values.data.data, len(sound))
        except ValueError:
            return [slowly(position) for position in positions]
        heads: list[Head] = [
            _new_head((position, image_id, captions, _new_form(form), (at, length, image, extra)))
            for position, (image_id, (form, image, extra, _), captions), (at, length) in zip(
                sound, loaded, locators, strict=True
            )
        ]
        for number in failed:
            heads.insert(number, slowly(positions[number]))
        return heads

    def images(self, heads: Sequence[Head]) -> Blobs | None:
        """None unless all are sound."""
        positions, _, _, _, locators = zip(*heads, strict=True)
        offsets, lengths, digests, _ = zip(*locators, strict=True)
        spans = np.array((offsets, lengths), np.uint64).view(np.int64).T.copy()
        values, failed = self._read(IMAGES, positions, spans, list(digests))
        return None if failed else values

    def records(self, positions: Sequence[int]) -> list[Record] | None:
        """None unless all are sound."""
        spans = self._locate(positions, _EXTRA)
        values, failed = self._read(RECORDS, positions, spans[_RECORD])
        try:
            loaded = [] if failed else pickles.load_all(values.data.data, len(positions))
        except ValueError:
            return None
        having = [number for number, (_, image, _) in enumerate(loaded) if image[2]]
        digests = [loaded[number][1][2] for number in having]
        values, failed = self._read(
            EXTRAS, [positions[i] for i in having], spans[_EXTRA, having], digests
        )
        if failed or not loaded:
            return None
        extras = dict(zip(having, map(fmt.load_extra, values.views()), strict=True))
        return [
            Record(image_id, captions, form[2], form[1], form[3], extras.get(number) or {})
            for number, (image_id, (form, _, _, _), captions) in enumerate(loaded)
        ]

    def _locate(self, positions: Sequence[int], wanted: int) -> ranges.Numbers:
        array = np.array(positions, np.int64)
        while not len(spans := ranges.locate(*self._file, array, self._chunk_offsets, wanted)):
            self._find_chunks(array // ROWS_PER_CHUNK)
        return spans

    def _read(
        self,
        table: bytes,
        positions: Sequence[int],
        spans: ranges.Numbers,
        digests: list[int] | None = None,
    ) -> tuple[Blobs, list[int]]:
        data, bounds, checksums = ranges.read_values(*self._file, spans)
        values = Blobs(data, bounds)
        return values, fmt.unsound(table, positions, values, checksums.tobytes(), digests)

    def _find_chunks(self, numbers: ranges.Numbers) -> None:
        """Note where these parts of the index lie: at the file's end, if LMDB cannot say."""
        meta, page, end = self._handle.table(META), self._handle.page, self._handle.size
        for number in set(numbers[self._chunk_offsets[numbers] == 0].tolist()):
            offset = end
            with suppress(lmdb.Error), self._handle.begin(buffers=True) as transaction:
                value = transaction.get(fmt.chunk_key(number), db=meta)
                # The map starts on a page of this machine's, and the file's may be larger.
                if value and page <= mmap.PAGESIZE:
                    offset = offset_of(memoryview(value), page)
            self._chunk_offsets[number] = min(offset, end) or end
