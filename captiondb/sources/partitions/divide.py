"""Dividing each kind of source into partitions, without reading an image here."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from captiondb.fs.local import LocalPath, is_readable
from captiondb.fs.path import AnyPath, reading
from captiondb.fs.urls import is_remote, protocol_of
from captiondb.runtime.messages import logger
from captiondb.sampling.selection import HasSelection, Sliced
from captiondb.sources import detect
from captiondb.sources.announce import announce
from captiondb.sources.base import POSITION, Item, Skip, Source, SourceOptions
from captiondb.sources.formats import objects, packed, parquet, ray_dataset, webdataset
from captiondb.sources.image_splits import SplitClues
from captiondb.sources.inputs import InputFiles
from captiondb.sources.limits import numbered
from captiondb.sources.partitions.base import (
    Broadcast,
    NamedItem,
    Partition,
    PartitionedSource,
    SplitCount,
    Workers,
    limited_items,
    mark,
    not_shared,
)
from captiondb.sources.partitions.tables import RowRange, divide_table
from captiondb.sources.tables.columns import Roles
from captiondb.sources.tables.fields import is_table
from captiondb.sources.tables.records import InputTable, sampled
from captiondb.sources.tables.rows import InputRow

_PARTITIONS_PER_SHARD = 32
_TAR = 100_000_000  # bytes, where its server does not say
_LOOKED_AT = 1000  # items, for one that has an image


def divide(
    source: Any, options: SourceOptions, workers: Workers, shard_size: int
) -> PartitionedSource | Source:
    """A source that makes its images in this process cannot be divided, and is only opened."""
    size = shard_size // _PARTITIONS_PER_SHARD
    if isinstance(source, str) and protocol_of(source) == "memory":
        return detect.open_source(source, options)
    if isinstance(source, str | os.PathLike):
        inputs, format = detect.identify(os.fspath(source), options, with_images=True)
        partitioned = None
        if format is webdataset.FORMAT:
            partitioned = _tars(inputs, workers)
        elif format is parquet.FORMAT:
            partitioned = _parquet(inputs, workers, size)
        elif format is packed.FORMAT:
            partitioned = _packed(
                packed.everything(inputs), inputs.paths[0], inputs.options, workers, size
            )
        if partitioned is None:
            return _names(detect.read_as(inputs, format))
        announce(partitioned.source, inputs)
        return _numbered(partitioned, options, workers)
    if ray_dataset.is_dataset(source):
        return _numbered(_blocks(source, options, workers), options, workers)
    if isinstance(source, HasSelection):
        path = source.__captiondb_selection__().store.path
        file = None if is_remote(path) else LocalPath(path)
        partitioned = _packed(packed.to_send(source), file, options, workers, size)
        return _numbered(partitioned, options, workers)
    return _names(detect.open_source(source, options))


def _names(source: Source) -> PartitionedSource | Source:
    items, first, image = iter(source.items), [], None
    for item in islice(items, _LOOKED_AT):
        first.append(item)
        if isinstance(item, Item) and (image := item.image) is not None:
            break
    source.items = chain(first, items)
    if isinstance(image, str | os.PathLike | AnyPath | None):
        return PartitionedSource(replace(source, items=[]), map(NamedItem, source.items))
    logger.info("The images of {} are in this process, so they are packed here.", source.name)
    return source


@dataclass(frozen=True)
class _TarPartition(Partition):
    """One tar of a WebDataset."""

    inputs: InputFiles
    id_type: type | None
    is_readable: bool  # by the driver
    weight: int

    def read(self, found: Counter[str]) -> Iterator[Item | Skip]:
        path = self.inputs.paths[0]
        if self.is_readable and not is_readable(path):  # It would pass for a damaged one.
            raise not_shared(path)
        return webdataset.TarShards(self.inputs, found, self.id_type).read()

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        return limited_items(self.inputs.name, self.read(found), self.inputs.options)

    def marks(self) -> Iterable[Item]:
        return [mark(self.inputs.paths[0], self.id_type and self.id_type.__name__)]


def _tars(inputs: InputFiles, workers: Workers) -> PartitionedSource:
    source = replace(webdataset.FORMAT.read(inputs), items=[])

    def tar(path: AnyPath, id_type: type | None) -> _TarPartition:
        with reading(path):
            size = path.stated_size() if (readable := is_readable(path)) else 0
        return _TarPartition(
            InputFiles(inputs.name, [path], inputs.options, clues=SplitClues(inputs.clues.named)),
            id_type,
            readable,
            size or _TAR,
        )

    def tars() -> Iterator[_TarPartition]:
        id_type = None
        for path in inputs.paths:
            yield (partition := tar(path, id_type))
            id_type = id_type or workers.call(_first_id_type, partition)

    def finish(found: Counter[str]) -> None:
        webdataset.TarShards(inputs, found).finish()

    return PartitionedSource(source, tars(), finish)


def _first_id_type(tar: _TarPartition) -> type | None:
    return next((type(one.image_id) for one in tar.read(Counter()) if isinstance(one, Item)), None)


@dataclass(frozen=True)
class _RecordRange(Partition):
    """Of a selection, or of a reader whose subclass changes the items."""

    shared: Broadcast
    name: str
    description: str
    file: AnyPath | None
    options: SourceOptions
    by_split: bool
    start: int
    weight: int
    resumable: bool = True

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        whole = packed.received(self.shared.value)
        whole.store.name = self.name
        splits = SplitCount(self.name, self.options.split, found) if self.by_split else None
        part = Sliced(whole, slice(self.start, self.start + self.weight))
        return limited_items(self.name, packed.items_of(part, splits, True), self.options)

    def marks(self) -> Iterable[Item]:
        return [mark(self.file, self.description, self.start, self.weight)]


def _packed(
    sent: Any, file: AnyPath | None, options: SourceOptions, workers: Workers, size: int
) -> PartitionedSource:
    """`sent` is as from `packed.to_send`. `file` holds the dataset, if it is known."""
    selection = packed.received(sent)
    store, count = selection.store, selection.count
    source = replace(packed.read_selection(selection, options), items=[])
    step = max(size * store.count // max(store.info()["size"], 1), 1)
    # A reader's code cannot be compared, and a VirTex file's fingerprint is of a few records.
    resumable = sent is selection and (file is not None or source.format != "virtex")
    description, by_split = f"{store.fingerprint}, {selection.description}", source.count is None
    facts = workers.share(sent), store.name, description, file, options, by_split
    starts = range(0, count, step)
    partitions = (_RecordRange(*facts, at, min(step, count - at), resumable) for at in starts)
    return PartitionedSource(
        source,
        partitions,
        lambda found: SplitCount(store.name, options.split, found).judge(),
    )


class _Numbered(Partition):
    """A partition whose ids are positions, with `first` records before it."""

    def __init__(self, partition: Partition, first: int) -> None:
        self._partition, self._first = partition, first
        self.weight, self.resumable = partition.weight, partition.resumable

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        return numbered(self._partition.items(found), self._first)

    def marks(self) -> Iterable[Item | Skip]:
        return [*self._partition.marks(), mark(None, self._first)]


def _numbered(
    source: PartitionedSource, options: SourceOptions, workers: Workers
) -> PartitionedSource:
    """Numbered ids cost a pass that counts each partition's records."""

    def partitions() -> Iterator[Partition]:
        first = 0
        for partition, count in workers.map(_count, source.partitions):
            yield _Numbered(partition, first)
            first += count

    return replace(source, partitions=partitions()) if options.id_column == POSITION else source


def _count(partition: Partition) -> int:
    return sum(isinstance(item, Item) for item in partition.items(Counter()))


@dataclass(frozen=True)
class _ParquetRange(RowRange):
    """Some neighbouring row groups of one Parquet file."""

    path: AnyPath
    groups: range
    first: int

    def rows(self) -> Iterator[InputRow]:
        return parquet.rows_of(self.path, self.groups, self.first)

    def marks(self) -> Iterable[Item]:
        return [mark(self.path, self.groups)]


def _parquet(inputs: InputFiles, workers: Workers, size: int) -> PartitionedSource | None:
    """None if its rows only name their images."""
    table = InputTable.of(inputs, "parquet", [])
    table.roles = workers.call(_parquet_roles, table, inputs.paths)
    if table.roles is None or not table.roles.embedded:
        return None
    files = workers.map(partial(_row_groups, size), inputs.paths)
    return divide_table(
        table, (row_range for _, row_ranges in files for row_range in row_ranges), workers
    )


def _parquet_roles(table: InputTable, files: list[AnyPath]) -> Roles | None:
    return sampled(table, (row for path in files for row in parquet.rows_of(path)))[1]


def _row_groups(size: int, path: AnyPath) -> list[_ParquetRange]:
    """Small row groups go together."""
    with parquet.opened(path) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    row_ranges, start, first, rows, filled = [], 0, 0, 0, 0
    for end, group in enumerate(groups, 1):
        rows, filled = rows + group.num_rows, filled + group.total_byte_size
        if filled >= size or end == len(groups):
            row_ranges.append(_ParquetRange(path, range(start, end), first))
            start, first, filled = end, rows, 0
    return row_ranges


@dataclass(frozen=True)
class _RayBlock(Partition, RowRange):
    """One block of a Ray Dataset, which stays in the cluster."""

    reference: Any
    options: SourceOptions
    first: int
    weight: int

    def rows(self) -> Iterator[InputRow]:
        rows = ray_dataset.rows_of(self.reference, self.options)
        return ((f"item {number}", row) for number, row in enumerate(rows, self.first))

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        rows = ray_dataset.rows_of(self.reference, self.options)
        items = objects.items_of(ray_dataset.NAME, rows, self.options, self.first)
        return limited_items(ray_dataset.NAME, items, self.options)

    def marks(self) -> Iterable[Item]:
        return ()  # A Ray Dataset is never resumed.


def _blocks(dataset: Any, options: SourceOptions, workers: Workers) -> PartitionedSource:
    def each() -> Iterator[_RayBlock]:
        first = 0
        for reference, count in ray_dataset.references(dataset):
            yield _RayBlock(reference, options, first, count)
            first += count

    rest, table = each(), InputTable(ray_dataset.NAME, "python", [], options, lazy=True)
    first = list(islice(rest, 1))
    table.roles = workers.call(_block_roles, table, first[0]) if first else None
    if table.roles:
        return divide_table(table, chain(first, rest), workers)
    return PartitionedSource(Source(table.name, table.format, []), chain(first, rest))


def _block_roles(table: InputTable, block: _RayBlock) -> Roles | None:
    """None if its rows are records as they stand."""
    first = next(block.rows())
    return sampled(table, iter([first]))[1] if is_table(first[1], table.options) else None
