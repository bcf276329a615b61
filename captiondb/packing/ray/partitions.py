"""A source in partitions, which other machines read by themselves. No image is read here.

The partitions' items, end to end, are those of the whole source, with the same ids.
"""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, islice
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath, is_readable
from captiondb.fs.path import AnyPath, reading
from captiondb.fs.urls import is_remote, protocol_of
from captiondb.packing.ray.workers import Broadcast, RayWorkers
from captiondb.runtime.messages import logger
from captiondb.sampling.selection import Sliced
from captiondb.sources import detect, records
from captiondb.sources.base import POSITION, Item, Skip, SourceOptions
from captiondb.sources.formats import arrow, objects, packed, ray_dataset, webdataset
from captiondb.sources.index import Held, RowIndex, Scan, scan, with_held_images
from captiondb.sources.limits import limited, numbered
from captiondb.sources.spec import InputFiles, Source, SourceSpec, Table

_PARTITIONS_PER_SHARD = 32
_TAR = 100_000_000  # bytes, where its server does not say
_LOOKED_AT = 1000  # items, for one that has an image


class Partition(ABC):
    """Its items are those that the whole source has at its place, with the same ids."""

    __slots__ = ()
    weight: int  # in any unit that its source's partitions share: records, or bytes
    resumable = True  # whether its `marks` stand for all that its items depend on

    @abstractmethod
    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        """It counts in `found` what can be judged only of the whole source."""

    @abstractmethod
    def marks(self) -> Iterable[Item | Skip]:
        """Stand-ins for its items, which change if those do, and cost no reading."""


@dataclass
class PartitionedSource:
    """A source's partitions, in order."""

    spec: SourceSpec
    partitions: Iterable[Partition]
    count: int | None = None  # of items
    unlisted: list[str] = field(default_factory=list)


class _NamedItem(Partition):
    """An item that only names its image."""

    __slots__ = ("_item",)
    weight = 1

    def __init__(self, item: Item | Skip) -> None:
        self._item = item

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        yield self._item

    def marks(self) -> Iterable[Item | Skip]:
        return [self._item]


def _mark(path: AnyPath | None, *facts: Any) -> Item:
    """A stand-in that changes with the file, and with these plain values."""
    return Item(0, path, [str(path)], {"facts": facts})


def not_shared(path: object) -> CaptionDBError:
    return CaptionDBError(
        f"{path} is there for the pack, but not for one of Ray's workers. Use a path that every "
        "node shares, or a URL."
    )


def divide(
    source: Any, options: SourceOptions, workers: RayWorkers, shard_size: int
) -> PartitionedSource | Source:
    """A source that makes its images in this process cannot be divided, and is only opened."""
    size = shard_size // _PARTITIONS_PER_SHARD
    if isinstance(source, str) and protocol_of(source) == "memory":
        return detect.open_source(source, options)
    if ray_dataset.is_dataset(source):
        return _blocks(source, options, workers)
    spec = detect.find_tables(source, options)
    holds_images = spec.format in ("webdataset", "parquet")
    detect.settle_roles(spec, partial(workers.call, detect.roles_of) if holds_images else None)
    if spec.format == "webdataset":
        return _streams(spec, _tars(spec), workers)
    if spec.format == "parquet" and spec.roles.embedded:
        files = [
            replace(table, rows=tuple, files=[path])
            for table in spec.tables
            for path in table.files
        ]
        parts = workers.map(partial(_row_groups, options, size), files)
        return _indexed(spec, [table for _, tables in parts for table in tables], workers)
    if spec.tables[0].origin is not None:
        return _streams(spec, _record_ranges(spec, workers, size), workers)
    return _names(records.read(spec))


def _names(source: Source) -> PartitionedSource | Source:
    items, first, image = iter(source.items), [], None
    for item in islice(items, _LOOKED_AT):
        first.append(item)
        if isinstance(item, Item) and (image := item.image) is not None:
            break
    source.items = chain(first, items)
    if isinstance(image, str | os.PathLike | AnyPath | None):
        return PartitionedSource(
            source.spec, map(_NamedItem, source.items), source.count, source.unlisted
        )
    logger.info("The images of {} are in this process, so they are packed here.", source.name)
    return source


def _part_of(spec: SourceSpec, table: Table) -> SourceSpec:
    """What a worker needs to read one table, and no more."""
    return SourceSpec(spec.name, spec.options, tables=[table])


@dataclass(frozen=True)
class _Stream(Partition):
    """A tar, a block of whole records, or a range of a packed dataset."""

    spec: SourceSpec
    weight: int
    stand_ins: list[Item]
    resumable: bool = True
    shared_file: AnyPath | None = None  # that the driver can read

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        spec, table = self.spec, self.spec.tables[0]
        if not is_readable(self.shared_file):  # It would pass for a damaged one.
            raise not_shared(self.shared_file)
        if table.read:
            source = table.read(spec, spec.split_filter(found))
        else:
            source = Source(spec, records.stream(spec, found))
        return iter(limited(source).items)

    def marks(self) -> Iterable[Item]:
        return self.stand_ins


def _streams(
    spec: SourceSpec, streams: Iterable[_Stream], workers: RayWorkers
) -> PartitionedSource:
    """Numbered ids cost a pass that counts each partition's records."""

    def with_positions() -> Iterator[Partition]:
        first = 0
        for partition, count in workers.map(_count, streams):
            yield _Numbered(partition, first)
            first += count

    if spec.files:
        spec.announce()
    partitions = with_positions() if spec.options.id_column == POSITION else streams
    return PartitionedSource(spec, partitions, spec.tables[0].count)


def _count(partition: Partition) -> int:
    return sum(isinstance(item, Item) for item in partition.items(Counter()))


class _Numbered(Partition):
    """A partition whose ids are positions, with `first` records before it."""

    def __init__(self, partition: Partition, first: int) -> None:
        self._partition, self._first = partition, first
        self.weight, self.resumable = partition.weight, partition.resumable

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        return numbered(self._partition.items(found), self._first)

    def marks(self) -> Iterable[Item | Skip]:
        return [*self._partition.marks(), _mark(None, self._first)]


def _tars(spec: SourceSpec) -> Iterator[_Stream]:
    for table in spec.tables:
        for path in table.files:
            with reading(path):
                size = path.stated_size() if (readable := is_readable(path)) else 0
            (own,) = webdataset.FORMAT.open(InputFiles(spec, [path], table.split))
            part = _part_of(spec, replace(own, roles=spec.roles, cells=table.cells))
            marks = [_mark(path, spec.roles.columns, spec.roles.text_ids)]
            yield _Stream(part, size or _TAR, marks, shared_file=path if readable else None)


def _record_ranges(spec: SourceSpec, workers: RayWorkers, size: int) -> Iterator[_Stream]:
    """Of a selection, or of a reader whose subclass changes the items."""
    whole = spec.tables[0]
    selection = packed.received(sent := packed.to_send(whole.origin))
    store, count, shared = selection.store, selection.count, workers.share(sent)
    file = next(iter(whole.files), None if is_remote(store.path) else LocalPath(store.path))
    # A reader's code cannot be compared, and a VirTex file's fingerprint is of a few records.
    resumable = sent is selection and (file is not None or spec.format != "virtex")
    step = store.records_in(size)
    for start in range(0, count, step):
        stop = min(start + step, count)
        read = partial(_read_range, shared, store.name, slice(start, stop))
        part = _part_of(spec, Table(whole.format, read=read, filtered=whole.filtered))
        marks = [_mark(file, store.fingerprint, selection.description, start, stop)]
        yield _Stream(part, stop - start, marks, resumable)


def _read_range(shared: Broadcast, name: str, rows: slice, *arguments: Any) -> Source:
    whole = packed.received(shared.value)
    whole.store.name = name
    return packed.read(Sliced(whole, rows), *arguments)


def _row_groups(options: SourceOptions, size: int, table: Table) -> list[Table]:
    """A Parquet file's. Small row groups go together."""
    with arrow.parquet_file(path := table.files[0]) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    tables, start, first, rows, filled = [], 0, 0, 0, 0
    for end, group in enumerate(groups, 1):
        rows, filled = rows + group.num_rows, filled + group.total_byte_size
        if filled >= size or end == len(groups):
            own = partial(arrow.parquet_rows, path, options, range(start, end), first)
            tables.append(replace(table, rows=own, count=rows - first))
            start, first, filled = end, rows, 0
    return tables


def _blocks(dataset: Any, options: SourceOptions, workers: RayWorkers) -> PartitionedSource:
    """A Ray Dataset's blocks stay in the cluster."""

    def each() -> Iterator[Table]:
        first, like = 0, None
        for reference, count in ray_dataset.references(dataset):
            values = partial(ray_dataset.rows_of, reference, options)
            like = like or workers.call(_block_table, values, options)
            yield replace(like, rows=partial(objects.dict_rows, name, values, first), count=count)
            first += count

    name, rest = ray_dataset.NAME, each()
    first = list(islice(rest, 1))
    spec = SourceSpec(
        name, options, tables=[replace(first[0], count=None) if first else Table("python")]
    )
    if spec.roles.columns:
        return _indexed(spec, [*first, *rest], workers)
    streams = (_Stream(_part_of(spec, one), one.count or 0, []) for one in chain(first, rest))
    return _streams(spec, streams, workers)


def _block_table(values: objects.Values, options: SourceOptions) -> Table:
    table = objects.table_of(ray_dataset.NAME, values, next(iter(values())), options)
    detect.settle_roles(SourceSpec(ray_dataset.NAME, options, tables=[table]))
    return replace(table, rows=tuple, begun=None)


@dataclass(frozen=True)
class _HeldImages(Partition):
    """Records whose images lie in the rows of one table."""

    number: int
    table: Table
    records: list[Item]
    weight: int

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        return with_held_images(self.records, {self.number: self.table})

    def marks(self) -> Iterable[Item]:
        return [item._replace(image=b"%d" % item.image.digest) for item in self.records]


def _indexed(spec: SourceSpec, tables: list[Table], workers: RayWorkers) -> PartitionedSource:
    """The workers scan the rows, and later fetch the images that those hold."""
    spec.announce()
    spec.tables = tables or [Table(spec.format)]
    scans = workers.map(_scanned, (_part_of(spec, table) for table in spec.tables))
    source = limited(RowIndex(spec, (found for _, found in scans)).source(spec.split_filter()))

    def table_of(item: Item | Skip) -> int | None:
        return item.image.table if isinstance(item, Item) and isinstance(item.image, Held) else None

    def partitions() -> Iterator[Partition]:
        for number, items in groupby(source.items, table_of):
            if number is None:
                yield from map(_NamedItem, items)
            else:
                held: list[Any] = list(items)
                yield _HeldImages(number, tables[number], held, len(held))

    return PartitionedSource(spec, partitions(), source.count, source.unlisted)


def _scanned(spec: SourceSpec) -> list[Scan]:
    return list(scan(spec, spec.tables[0]))
