"""A dataset with the values of column files, and the pictures of other datasets, beside its own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from captiondb.errors import CaptionDBError
from captiondb.runtime.shared_arrays import SharesArrays
from captiondb.runtime.text import count_text
from captiondb.sampling.overrides import OverriddenStore
from captiondb.sampling.wrapping import WrappingStore
from captiondb.store.base import Head, ImageId, Record, Store
from captiondb.store.columns import CAPTIONS, JSON
from captiondb.store.write.entry import with_notes


class Placement(SharesArrays):
    """Where the values of some columns lie: a row for each position of the dataset, or -1.

    Rows count through `parts`, one after another.
    """

    def __init__(self, parts: list[Store], rows: NDArray[np.signedinteger]) -> None:
        self.parts, self.rows = parts, rows
        self.starts = np.cumsum([0, *(part.count for part in parts[:-1])])

    def by_part(
        self, records: Sequence[Head | Record], positions: Sequence[int], name: str
    ) -> Iterator[tuple[Store, list[int], list[int]]]:
        """Each part that holds any of these: their numbers in the list, and their rows in it."""
        rows = self.rows[np.array(positions, np.int64)]
        if len(rows) and rows.min() < 0:
            image_id = records[int(rows.argmin())].image_id
            raise CaptionDBError(
                f"{self.parts[0].name} has no {name} for image_id {image_id!r}, which was not "
                "among the records that were joined. Choose the records first, and then join."
            )
        owners = self.starts.searchsorted(rows, "right") - 1
        for owner in set(owners.tolist()):
            numbers = np.flatnonzero(owners == owner)
            yield self.parts[owner], numbers.tolist(), (rows[numbers] - self.starts[owner]).tolist()


def check_same_ids(part: Store, found: Sequence[Head | Record], due: list[ImageId]) -> None:
    if [record.image_id for record in found] != due:
        raise CaptionDBError(
            f"{part.name} does not hold the ids that its index and the dataset's say. Run "
            "`captiondb verify` on both."
        )


@dataclass(frozen=True)
class Column:
    """`type` is as `info` shows it. The parts of a `per_caption` column have a row for each."""

    name: str
    kind: str
    type: str
    per_caption: bool
    placement: Placement

    def check_rows(self, position: int, record: Head | Record, count: int) -> None:
        """Of a `per_caption` column, which has `count` rows for that record of the join."""
        if count != len(record.captions):
            ((part, _, _),) = self.placement.by_part([record], [position], self.name)
            raise CaptionDBError(
                f"{part.name}: the per_caption column {self.name!r} has {count_text(count, 'row')} "
                f"for image_id {record.image_id!r}, which has "
                f"{count_text(len(record.captions), 'caption')}. Write it again from those."
            )


class JoinedStore(WrappingStore):
    """Keeps the dataset's positions. JSON values are among its records' extra fields.

    It always lies straight on the dataset, under any view of fewer captions.
    """

    def __init__(self, inner: Store, columns: dict[str, Column]) -> None:
        content = [
            (name, column.per_caption, [part.fingerprint for part in column.placement.parts])
            for name, column in sorted(columns.items())
        ]
        digest = xxh3_64_hexdigest(repr(content).encode())
        super().__init__(inner, f"with the columns {', '.join(sorted(columns))} ({digest})")
        self.columns = columns
        self._parts = list({part for one in columns.values() for part in one.placement.parts})
        self.is_remote = any(store.is_remote for store in (inner, *self._parts))
        self._fields = [name for name in columns if columns[name].kind == JSON and name != CAPTIONS]
        self._per_caption_fields = [name for name in self._fields if columns[name].per_caption]

    @property
    def per_caption_fields(self) -> list[str]:
        return self._per_caption_fields

    @property
    def read_whole(self) -> bool:
        return self.inner.read_whole

    @read_whole.setter
    def read_whole(self, whole: bool) -> None:
        for store in (self.inner, *self._parts):
            store.read_whole = whole

    def _values(
        self, names: Sequence[str], records: Sequence[Head | Record], positions: Sequence[int]
    ) -> list[dict[str, Any]]:
        """Of these JSON columns, for each record."""
        values: list[dict[str, Any]] = [{} for _ in records]
        alike = defaultdict(list)
        for name in names:
            alike[self.columns[name].placement].append(name)
        for placement, own in alike.items():
            for part, numbers, rows in placement.by_part(records, positions, own[0]):
                found = part.records(rows)
                check_same_ids(part, found, [records[number].image_id for number in numbers])
                for number, record in zip(numbers, found, strict=True):
                    values[number].update({name: record.extra[name] for name in own})
        return values

    def _wrapped(self, positions: Sequence[int], heads: list[Head]) -> list[Head]:
        if CAPTIONS in self.columns:
            texts = [own[CAPTIONS] for own in self._values([CAPTIONS], heads, positions)]
        else:
            texts = [head.captions for head in heads]
        return [
            Head(head.position, head.image_id, captions, head.form, head)
            for head, captions in zip(heads, texts, strict=True)
        ]

    def captions(self, positions: Sequence[int]) -> list[tuple[ImageId, list[str]]]:
        if CAPTIONS in self.columns:
            return super().captions(positions)
        return self.inner.captions(positions)

    def _with_values(
        self, position: int, record: Head | Record, extra: dict[str, Any], values: dict[str, Any]
    ) -> dict[str, Any]:
        for name in self._per_caption_fields:
            self.columns[name].check_rows(position, record, len(values[name]))
        # The fields of each old caption say nothing of the new ones.
        if CAPTIONS in self.columns and (without := with_notes(extra, [])) is not None:
            extra = without
        return extra | values

    def extras(self, heads: Sequence[Head]) -> list[dict[str, Any]]:
        positions = [head.position for head in heads]
        values = self._values(self._fields, heads, positions)
        return list(map(self._with_values, positions, heads, super().extras(heads), values))

    def json_values(self, names: Sequence[str], heads: Sequence[Head]) -> list[dict[str, Any]]:
        """Without reading the dataset's own extra fields, or any other file's."""
        return self._values(names, heads, [head.position for head in heads])

    def records(self, positions: Sequence[int]) -> list[Record]:
        records = self.inner.records(positions)
        names = self._fields + [CAPTIONS] * (CAPTIONS in self.columns)
        found = self._values(names, records, positions)
        for position, record, values in zip(positions, records, found, strict=True):
            record.captions = values.pop(CAPTIONS, record.captions)
            record.extra = self._with_values(position, record, record.extra, values)
        return records

    def info(self) -> dict[str, Any]:
        facts = self.inner.info()
        fields = {name: self.columns[name].type for name in self._fields}
        return facts | {
            "extra_fields": facts["extra_fields"] | fields,
            "columns": {name: column.type for name, column in self.columns.items()},
        }


def joined_store(store: Store) -> JoinedStore | None:
    """The join that lies under a view's store, if there is one."""
    while not isinstance(store, JoinedStore):
        if not isinstance(store, WrappingStore | OverriddenStore):
            return None
        store = store.inner
    return store


def columns_of(store: Store) -> dict[str, Column]:
    joined = joined_store(store)
    return {} if joined is None else joined.columns


class Origins(NamedTuple):
    """Some records of a view, as they are in the dataset or the join under it."""

    store: Store
    heads: list[Head]
    caption_numbers: list[Sequence[int]]  # what the view's captions are there


def origins(store: Store, heads: Sequence[Head]) -> Origins:
    numbers: list[Sequence[int]] = [range(len(head.captions)) for head in heads]
    while not isinstance(store, JoinedStore):
        if isinstance(store, OverriddenStore):
            heads = store.inner_heads(heads)
        elif isinstance(store, WrappingStore):
            kept = zip(store.caption_numbers(heads), numbers, strict=True)
            # A reader's subclass may have added captions, which have no number below.
            numbers = [
                [below[n] if 0 <= n < len(below) else -1 for n in own] for below, own in kept
            ]
            heads = [head.locator for head in heads]
        else:
            break
        store = store.inner
    return Origins(store, list(heads), numbers)
