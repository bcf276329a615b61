"""A dataset with the values of column files, and the pictures of other datasets, beside its own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from captiondb.columns.format import CAPTIONS, captions_digest, origin_of
from captiondb.columns.origins import (
    ONCE_LOSSY,
    foreign,
    has_other_bytes,
    is_same_record,
    origin_from,
)
from captiondb.errors import CaptionDBError
from captiondb.images.encode import TURNED
from captiondb.images.settings import is_lossy
from captiondb.runtime.messages import count_text
from captiondb.runtime.shared_memory import SharesArrays
from captiondb.sampling.order import Indices
from captiondb.sampling.overrides import OverriddenStore
from captiondb.sampling.wrapping import WrappingStore
from captiondb.store import caption_fields
from captiondb.store.base import RecordHeader, Store
from captiondb.store.format import JSON

NO_ROW: Any = object()  # stands for the row of a caption that has none


def spread(positions: Indices, count: int, run: int = 100) -> Indices:
    """About `count` of these, from all over them, in runs of neighbours that are quick to read."""
    if len(positions) <= count:
        return positions
    starts = np.linspace(0, len(positions) - run, max(count // run, 1), dtype=np.int64)
    return positions.take((starts[:, None] + np.arange(run)).ravel())


class Placement(SharesArrays):
    """Where the values of some columns lie: a row for each position of the dataset, or -1.

    Rows count through `parts`, one after another.
    """

    def __init__(self, dataset: str, parts: list[Store], rows: NDArray[np.signedinteger]) -> None:
        self.dataset, self.parts, self.rows = dataset, parts, rows
        self.starts = np.cumsum([0, *(part.count for part in parts[:-1])])
        # Those whose images have mostly kept their bytes, so that other bytes are another picture.
        self.of_same_bytes: set[Store] = set()

    @cached_property
    def once_lossy(self) -> set[Store]:
        """The datasets that hold without loss what an earlier one had compressed or resized."""
        # At any depth, as a merge nests its datasets' metadata.
        return {part for part in self.parts if ONCE_LOSSY in str(part.info()["metadata"])}

    @cached_property
    def encoded_again(self) -> set[Store]:
        """The datasets whose JPEGs may be of our own making. A merge of unlike ones cannot say."""
        settings = {part: part.info()["settings"] for part in self.parts}
        return {part for part, own in settings.items() if is_lossy(own) or not own}

    def records(
        self, headers: Sequence[RecordHeader], name: str, *, extras: bool = True
    ) -> Iterator[tuple[Store, list[int], list[RecordHeader]]]:
        """Each part that holds any of these: their numbers in the list, and its own headers."""
        rows = self.rows[np.array([header.position for header in headers], np.int64)]
        if len(rows) and rows.min() < 0:
            image_id = headers[int(rows.argmin())].image_id
            raise CaptionDBError(
                f"{self.parts[0].name} has no {name} for image_id {image_id!r}, which was not "
                "among the records that were joined. Choose the records first, and then join."
            )
        owners = self.starts.searchsorted(rows, "right") - 1
        for owner in set(owners.tolist()):
            part, numbers = self.parts[owner], np.flatnonzero(owners == owner).tolist()
            positions = (rows[numbers] - self.starts[owner]).tolist()
            found = part.headers(positions, images=not part.holds_columns, extras=extras)
            if [header.image_id for header in found] != [headers[n].image_id for n in numbers]:
                raise CaptionDBError(
                    f"{part.name} does not hold the ids that its index and the dataset's say. Run "
                    "`captiondb verify` on both."
                )
            for number, own in zip(numbers, found, strict=True):
                made, digest = origin_of(part, own), headers[number].location.image_digest
                if made and not made.image_digest == digest != 0:  # Most have the very same image.
                    now = origin_from(headers[number])
                    is_replaced = part in self.of_same_bytes and has_other_bytes(made, now)
                    if is_replaced or not is_same_record(made, now):
                        raise foreign(part.name, self.dataset, own.image_id)
            yield part, numbers, found


@dataclass(frozen=True, eq=False)
class Column:
    """`type` is as `info` shows it. The parts of a `per_caption` column have a row for each."""

    name: str
    kind: str
    type: str
    per_caption: bool
    placement: Placement
    sample: Indices = field(default_factory=lambda: np.empty(0, np.int64))  # joined positions
    orientation: str | None = None  # how the user says that its pictures lie

    def by_caption(
        self, header: RecordHeader, part: Store, own: RecordHeader, rows: list[Any]
    ) -> list[Any]:
        """A row or `NO_ROW` for each caption of a record of the join, from those that `own` has."""
        origin, count = origin_of(part, own), len(header.captions)
        made = origin.rows.get(self.name) if origin else None
        if made is None and len(rows) != count:
            raise CaptionDBError(
                f"{part.name}: the per_caption column {self.name!r} has "
                f"{count_text(len(rows), 'row')} for image_id {header.image_id!r}, which has "
                f"{count_text(count, 'caption')}. Write it again from those."
            )
        if made is not None and made.digest != captions_digest(header.captions):
            raise CaptionDBError(
                f"{part.name}: the per_caption column {self.name!r} was made from other captions "
                f"than image_id {header.image_id!r} has now, or from another order of them. Write "
                "it again from these. If it is of a captions column, join both in one call."
            )
        if made is None or len(rows) == count:
            return rows
        held = dict(zip(made.numbers, rows, strict=True))
        return [held.get(number, NO_ROW) for number in range(count)]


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
        self.mask_likeness: dict[str, str | None] = {}  # of the pictures that have been probed
        self._parts = list({part for one in columns.values() for part in one.placement.parts})
        self.is_remote = any(store.is_remote for store in (inner, *self._parts))
        self._fields = [name for name in columns if columns[name].kind == JSON and name != CAPTIONS]
        self._per_caption_fields = [name for name in self._fields if columns[name].per_caption]

    @cached_property
    def has_turned_images(self) -> bool:
        return TURNED in self.inner.info()["extra_fields"]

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

    def sample(self, name: str, count: int, run: int = 100) -> list[RecordHeader]:
        """Up to `count` of the records that a column was joined to, from all over them."""
        positions = self.columns[name].sample
        if CAPTIONS in self.columns:  # A later join may have left some out.
            positions = positions[self.columns[CAPTIONS].placement.rows[positions] >= 0]
        return self.headers(spread(positions, count, run).tolist(), images=False)

    def json_values(
        self, names: Sequence[str], headers: Sequence[RecordHeader]
    ) -> list[dict[str, Any]]:
        """Of these JSON columns, for each record. The dataset's own extra fields are not read."""
        values: list[dict[str, Any]] = [{} for _ in headers]
        alike = defaultdict(list)
        for name in names:
            alike[self.columns[name].placement].append(name)
        for placement, own in alike.items():
            for part, numbers, found in placement.records(headers, own[0]):
                extras = part.extras(found)
                for name in own:
                    cells = [fields[name] for fields in extras]
                    if (column := self.columns[name]).per_caption:
                        wholes = [headers[number] for number in numbers]
                        cells = list(map(column.by_caption, wholes, repeat(part), found, cells))
                    for number, cell in zip(numbers, cells, strict=True):
                        values[number][name] = cell
        return values

    def _wrapped(self, positions: Sequence[int], inner: list[RecordHeader]) -> list[RecordHeader]:
        headers = super()._wrapped(positions, inner)
        if CAPTIONS not in self.columns:
            return headers
        pairs = zip(headers, self.json_values([CAPTIONS], headers), strict=True)
        return [replace(header, captions=values[CAPTIONS]) for header, values in pairs]

    def record_payloads(self, positions: Sequence[int]) -> list[bytes] | None:
        return None if CAPTIONS in self.columns else self.inner.record_payloads(positions)

    def extras(self, headers: Sequence[RecordHeader]) -> list[dict[str, Any]]:
        values = self.json_values(self._fields, headers)
        return list(map(self._with_values, super().extras(headers), values))

    def _with_values(self, extra: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
        for name in self._per_caption_fields:
            values[name] = [None if row is NO_ROW else row for row in values[name]]
        # The fields of each old caption say nothing of the new ones.
        if CAPTIONS in self.columns:
            extra = caption_fields.without(extra)
        return extra | values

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


class JoinedRecords(NamedTuple):
    """Some records of a view, as they are in the dataset or the join under it."""

    store: Store
    headers: list[RecordHeader]
    caption_numbers: list[Sequence[int]]  # what the view's captions are there


def joined_records(store: Store, headers: Sequence[RecordHeader]) -> JoinedRecords:
    numbers: list[Sequence[int]] = [range(len(header.captions)) for header in headers]
    while not isinstance(store, JoinedStore):
        if not isinstance(store, WrappingStore | OverriddenStore):
            break
        if isinstance(store, WrappingStore):
            numbers = list(map(_numbers_below, headers, numbers))
        headers, store = store.inner_headers(headers), store.inner
    return JoinedRecords(store, list(headers), numbers)


def _numbers_below(header: RecordHeader, numbers: Sequence[int]) -> list[int]:
    """A reader's subclass may have added captions, which have no number below."""
    below = (
        range(len(header.captions)) if header.caption_numbers is None else header.caption_numbers
    )
    return [below[number] if 0 <= number < len(below) else -1 for number in numbers]
