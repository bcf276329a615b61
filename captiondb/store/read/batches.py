"""Reading a batch of records by their byte ranges, with little Python for each.

Nothing read here is trusted until its checksum holds. Whatever fails is left to the store, which
reads it again the slow way, and finds the value or names the damage.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from captiondb.images.encoded import Blobs, Bytes, Form
from captiondb.store import format as fmt
from captiondb.store import pickles
from captiondb.store.base import Head, Record
from captiondb.store.format import EXTRAS, IMAGES, RECORDS, ROWS_PER_CHUNK
from captiondb.store.read import ranges

_RECORD, _IMAGE, _EXTRA = range(3)
_COLUMNS = {RECORDS: _RECORD, IMAGES: _IMAGE, EXTRAS: _EXTRA}
# A named tuple's own constructor is Python code.
_new_head, _new_form = partial(tuple.__new__, Head), partial(tuple.__new__, Form)


class BatchReader:
    """`descriptor` is a file's, or with `names` that of the folder which holds those files.

    `find_chunks` is given pairs of a file's number and a chunk's, and returns the chunks' offsets.
    `held` gives a descriptor of a file that stays open, or -1.
    """

    def __init__(
        self,
        descriptor: int,
        names: list[str],
        counts: Sequence[int] | ranges.Numbers,
        sizes: Sequence[int],
        find_chunks: Callable[[Sequence[tuple[int, int]]], list[int]],
        held: Callable[[int], int] = lambda file: -1,
    ) -> None:
        records = np.array(counts, np.int64)
        chunks = -(-records // ROWS_PER_CHUNK)
        firsts = records.cumsum() - records, chunks.cumsum() - chunks
        descriptors = np.full(len(records), -1 if names else descriptor)
        self._layout = np.array([*firsts, sizes, descriptors], np.int64)
        width = max(map(len, names), default=0) + 1  # C ends each with a zero.
        table = np.array(names, f"S{width}").view(np.uint8).reshape(-1, width)
        self._files, self._find_chunks = (descriptor, table, self._layout), find_chunks
        self._count, self._held = int(records.sum()), held
        self._chunk_offsets = np.zeros(chunks.sum(), np.int64)  # found on first use

    def heads(
        self, positions: Sequence[int], slowly: Callable[[Sequence[int]], list[Head]], images: bool
    ) -> list[Head]:
        spans = self._locate(positions, _IMAGE if images else _RECORD)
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
            return slowly(positions)
        heads: list[Head] = [
            _new_head((position, image_id, captions, _new_form(form), (at, length, image, extra)))
            for position, (image_id, (form, image, extra, _), captions), (at, length) in zip(
                sound, loaded, locators, strict=True
            )
        ]
        if failed:
            for number, head in zip(failed, slowly([positions[i] for i in failed]), strict=True):
                heads.insert(number, head)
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

    def payloads(
        self, positions: Sequence[int], tables: Sequence[bytes]
    ) -> list[dict[bytes, Bytes | None]]:
        """Each record's, by table. None for one that is not sound, or not there."""
        spans = self._locate(positions, _RECORD)
        found: list[dict[bytes, Bytes | None]] = [{} for _ in positions]
        for table in tables:
            values, failed = self._read(table, positions, spans[_COLUMNS[table]])
            for own, value in zip(found, values.views(), strict=True):
                own[table] = value
            for number in failed:
                found[number][table] = None
        return found

    def _locate(self, positions: Sequence[int], wanted: int) -> ranges.Numbers:
        array = np.array(positions, np.int64)
        while not len(spans := ranges.locate(*self._files, array, self._chunk_offsets, wanted)):
            self._note_chunks(array)
        return spans

    def _read(
        self,
        table: bytes,
        positions: Sequence[int],
        spans: ranges.Numbers,
        digests: list[int] | None = None,
    ) -> tuple[Blobs, list[int]]:
        array = np.array(positions, np.int64)
        data, bounds, checksums, keys = ranges.read_values(*self._files, array, spans)
        values = Blobs(data, bounds)
        failed = fmt.failed_checksums(
            table, keys.tolist(), values.views(), checksums.tobytes(), digests
        )
        return values, failed

    def _note_chunks(self, positions: ranges.Numbers) -> None:
        """One that cannot be found is put at its file's end, where reading gives nothing."""
        if not 0 <= positions.min() <= positions.max() < self._count:
            raise IndexError(f"a position is out of range for {self._count} records")
        starts, first_chunks, sizes, descriptors = self._layout
        files = np.searchsorted(starts, positions, "right") - 1
        numbers = (positions - starts[files]) // ROWS_PER_CHUNK
        unknown = self._chunk_offsets[first_chunks[files] + numbers] == 0
        places = list(set(zip(files[unknown].tolist(), numbers[unknown].tolist(), strict=True)))
        for (file, number), offset in zip(places, self._find_chunks(places), strict=True):
            if descriptors[file] < 0:
                descriptors[file] = self._held(file)
            self._chunk_offsets[first_chunks[file] + number] = (
                min(offset, sizes[file]) or sizes[file]
            )
