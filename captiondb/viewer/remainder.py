"""What can still be read of damaged files, so that the viewer can join and filter it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from captiondb.fs.retries import Unreachable
from captiondb.images.encoded import Blobs
from captiondb.runtime.messages import count_text
from captiondb.sampling.selection import array_hash
from captiondb.store.base import DamagedRecord, RecordHeader, Store
from captiondb.viewer.records import files_of, read_each


class Remainder(Store):
    """A file without the records at the positions of `unread`.

    It is no `WrappingStore`, since a join would look under that.
    """

    def __init__(self, whole: Store, unread: list[int], first: DamagedRecord) -> None:
        self._whole, self._positions = whole, np.delete(np.arange(whole.count), unread)
        self._probes = sorted({unread[0], unread[-1]})
        self.name, self.path, self.count = whole.name, whole.path, len(self._positions)
        self.is_remote, self.holds_columns = whole.is_remote, whole.holds_columns
        self.fingerprint = f"{whole.fingerprint}, at {array_hash(self._positions)}"
        # How many records have each field is no longer known, so a join must look.
        self.field_counts = {name: dict.fromkeys(of, 0) for name, of in whole.field_counts.items()}
        self.failure = first.__cause__ if isinstance(first.__cause__, Unreachable) else None
        records = count_text(len(unread), "record")
        self.note = (
            f"The viewer leaves out {records} of {whole.name} that it cannot read. The first is "
            f"at position {unread[0]}: {first.reason}. {self.failure or ''}"
        )

    @staticmethod
    def of(store: Store) -> Store:
        """The store itself, if all its records can be read."""
        unread, first, position = [], None, 0
        for run in store.scan(partial(read_each, store, store.records)):
            for at, record in enumerate(run, position):
                if isinstance(record, DamagedRecord):
                    unread.append(at)
                    first = first or record
            position += len(run)
        return Remainder(store, unread, first) if first else store

    def has_grown(self) -> bool:
        """A shard that could not be read may have returned."""
        records = read_each(self._whole, self._whole.records, self._probes)
        return not all(isinstance(record, DamagedRecord) for record in records)

    def headers(
        self, positions: Sequence[int], *, images: bool = True, extras: bool = False
    ) -> list[RecordHeader]:
        below = self._positions[list(positions)].tolist()
        headers = self._whole.headers(below, images=images, extras=extras)
        return [replace(one, position=at) for one, at in zip(headers, positions, strict=True)]

    def images(
        self, headers: Sequence[RecordHeader], into: NDArray[np.uint8] | None = None
    ) -> Blobs:
        return self._whole.images(headers, into)

    def extras(self, headers: Sequence[RecordHeader]) -> list[dict[str, Any]]:
        return self._whole.extras(headers)

    def info(self) -> dict[str, Any]:
        return self._whole.info()


def remainders_in(store: Store) -> list[Remainder]:
    return [file for file in files_of(store) if isinstance(file, Remainder)]


def damaged_files(store: Store, damaged: Sequence[int]) -> list[str]:
    """The names of those that have lost records, or that spoil the records at these positions."""
    names = []
    for remainder in remainders_in(store):
        if remainder.failure:  # Its server may be back soon, so it is not to be salvaged.
            raise remainder.failure
        names.append(remainder.name)
    files = [file.name for file in files_of(store)]
    for found in read_each(store, store.records, damaged):
        message = str(found) if isinstance(found, DamagedRecord) else ""
        names.append(next((name for name in files if message.startswith(f"{name}: ")), store.name))
    return list(dict.fromkeys(names))
