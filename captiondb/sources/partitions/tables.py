"""A table that holds its images, in partitions.

A row's id can depend on all the rows before it, and neighbours can be one record. So the workers
first summarize each range of rows. Ranges that share a record are then joined into a partition,
which is told what came before it.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from captiondb.images.encoded import Encoded
from captiondb.sources.base import POSITION, Item, Skip, Source, SourceOptions
from captiondb.sources.partitions.base import (
    Partition,
    PartitionedSource,
    SplitCount,
    Workers,
    limited_items,
    mark,
)
from captiondb.sources.tables.columns import Roles
from captiondb.sources.tables.fields import BadRow
from captiondb.sources.tables.records import Earlier, InputTable, read_table
from captiondb.sources.tables.rows import InputRow, ParsedRow, parse_row
from captiondb.store.base import ImageId
from captiondb.store.ids import IdSet


class RowRange(ABC):
    """Some rows, which any worker can read."""

    @abstractmethod
    def rows(self) -> Iterator[InputRow]: ...

    def marks(self) -> Iterable[Item]:
        return ()


class _RangeSummary(NamedTuple):
    """What the driver has to know of a range of rows, to join it to its neighbours."""

    items: int
    starts_badly: bool  # A bad row is listed before the record that it interrupts.
    first: Any  # what tells its first image from others
    last: Any
    kind: type | None  # of its first id
    ids: list[ImageId]  # if any of them is an image's name, which may be another's too
    found: Counter[str]
    reads_files: bool  # whether any row only names its image


def divide_table(
    table: InputTable, row_ranges: Iterable[RowRange], workers: Workers
) -> PartitionedSource:
    """`table` has its roles, and no rows."""
    found: Counter[str] = Counter()
    source = Source(table.name, table.format, [], table.count, columns=str(table.roles))
    source.other_texts, source.other_pictures = (
        _roles(table).other_texts,
        _roles(table).other_pictures,
    )
    splits = SplitCount(table.name, table.options.split, found)
    return PartitionedSource(
        source, _partitions(table, iter(row_ranges), workers, found), lambda _: splits.judge()
    )


def _partitions(
    table: InputTable, row_ranges: Iterator[RowRange], workers: Workers, found: Counter[str]
) -> Iterator["_TablePartition"]:
    partition, last, names = _TablePartition(table), None, IdSet()
    ids: dict[ImageId, None] = {}

    def ended() -> _TablePartition:
        listed = list(ids)
        taken = tuple(listed[number] for number in names.add(listed)) if ids else ()
        partition.table = replace(
            partition.table, earlier=partition.table.earlier._replace(ids=taken)
        )
        ids.clear()
        return partition

    for row_range, summary, kind in _summaries(table, row_ranges, workers):
        found.update(summary.found)
        if not summary.items:
            continue
        continues = summary.first is not None and summary.first == last
        if partition.row_ranges and not (continues or summary.starts_badly):
            yield ended()
            earlier = Earlier(partition.table.earlier.items + partition.weight, kind)
            partition = _TablePartition(replace(table, earlier=earlier))
        partition.row_ranges.append(row_range)
        partition.weight += summary.items - continues
        partition.resumable &= not summary.reads_files
        ids.update(dict.fromkeys(summary.ids))
        last = last if summary.first is None else summary.last
    if partition.row_ranges:
        yield ended()


def _summaries(
    table: InputTable, row_ranges: Iterator[RowRange], workers: Workers
) -> Iterator[tuple[RowRange, _RangeSummary, type | None]]:
    """Each with the kind of id that the ranges before it have settled."""
    for row_range in row_ranges:
        summary = workers.call(_summarize, table, row_range)
        yield row_range, summary, None
        if summary.kind:
            settled = partial(_summarize, replace(table, earlier=Earlier(kind=summary.kind)))
            yield from ((*pair, summary.kind) for pair in workers.map(settled, row_ranges))


def _summarize(table: InputTable, row_range: RowRange) -> _RangeSummary:
    found: Counter[str] = Counter()
    ends: list[ParsedRow] = []
    starts_badly = named = reads_files = False

    def watched() -> Iterator[InputRow]:
        nonlocal starts_badly, named, reads_files
        for row, line in _kept(table, row_range.rows(), found):
            if line is None:
                starts_badly |= not ends
            else:
                ends[:] = ends[0] if ends else line, line
                named |= line.image_id is None and line.picture.name is not None
                reads_files |= line.picture.content is None and line.picture.name is not None
            yield row

    ids = [item.image_id if isinstance(item, Item) else None for item in _read(table, watched())]
    present = [image_id for image_id in ids if image_id is not None]
    first, last = map(_key, ends) if ends else (None, None)
    kind = type(present[0]) if present else None
    may_clash = named and kind is str and table.options.id_column != POSITION
    names = present if may_clash else []
    return _RangeSummary(len(ids), starts_badly, first, last, kind, names, found, reads_files)


def _kept(
    table: InputTable, rows: Iterable[InputRow], found: Counter[str]
) -> Iterator[tuple[InputRow, ParsedRow | None]]:
    """The rows of the wanted split, and the bad ones, which have no line."""
    roles, splits = _roles(table), SplitCount(table.name, table.options.split, found)
    for row in rows:
        try:
            line = parse_row(row[0], dict(row[1]), roles)
        except BadRow:
            yield row, None
        else:
            if not roles.split or splits.keeps(roles.split_of(line.fields, line.picture.name)):
                yield row, line


def _read(table: InputTable, kept: Iterable[InputRow]) -> Iterable[Item | Skip]:
    options: SourceOptions = replace(table.options, split=None)
    roles = replace(_roles(table), split=None)
    return read_table(replace(table, rows=kept, options=options, roles=roles, lazy=True)).items


def _roles(table: InputTable) -> Roles:
    assert table.roles
    return table.roles


def _key(line: ParsedRow) -> Any:
    """Equal for rows that are one record."""
    name, content = line.picture
    if content is None:
        return object() if name is None else (line.image_id, name)
    content = content.data if isinstance(content, Encoded) else content
    if isinstance(content, bytes | bytearray | memoryview):
        return line.image_id, name, xxh3_128_digest(content)
    pixels = np.asarray(content)
    return line.image_id, name, pixels.shape, xxh3_128_digest(pixels.tobytes())


@dataclass
class _TablePartition(Partition):
    """Neighbouring ranges of rows that share no record with any other."""

    table: InputTable
    row_ranges: list[RowRange] = field(default_factory=list)
    weight: int = 0
    resumable: bool = True

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        table, rows = self.table, (row for row_range in self.row_ranges for row in row_range.rows())
        items = _read(table, (row for row, _ in _kept(table, rows, Counter())))
        return limited_items(table.name, items, table.options)

    def marks(self) -> Iterable[Item | Skip]:
        items, kind, ids = self.table.earlier
        facts = mark(None, items, kind and kind.__name__, ids, self.table.roles)
        return [facts, *(one for row_range in self.row_ranges for one in row_range.marks())]
