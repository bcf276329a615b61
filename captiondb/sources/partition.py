"""Dividing each kind of source into pieces, without reading an image here."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from loguru import logger

from captiondb.fs.local import LocalPath, is_readable
from captiondb.fs.path import AnyPath, reading
from captiondb.fs.urls import is_remote, protocol_of
from captiondb.sampling.protocols import HasSelection
from captiondb.sampling.selection import Sliced
from captiondb.sources import blocks, detect, objects, packed, parquet, webdataset
from captiondb.sources.base import POSITION, Item, Skip, Source, SourceOptions
from captiondb.sources.columns import Roles
from captiondb.sources.fields import is_table
from captiondb.sources.given import Given
from captiondb.sources.pieces import (
    Division,
    Named,
    Piece,
    Shared,
    SplitCount,
    Workers,
    limited_from,
    mark,
    not_shared,
)
from captiondb.sources.stretches import Span, divide_table
from captiondb.sources.table import Row, Table, sampled

_PIECES_PER_SHARD = 32
_TAR = 100_000_000  # bytes, where its server does not say
_LOOKED_AT = 1000  # items, for one that has an image


def divide(
    source: Any, options: SourceOptions, workers: Workers, shard_size: int
) -> Division | Source:
    """A source that makes its images in this process cannot be divided, and is only opened."""
    size = shard_size // _PIECES_PER_SHARD
    if isinstance(source, str) and protocol_of(source) == "memory":
        return detect.open_source(source, options)
    if isinstance(source, str | os.PathLike):
        given, format = detect.identify(os.fspath(source), options, with_images=True)
        division = None
        if format is webdataset.FORMAT:
            division = _tars(given, workers)
        elif format is parquet.FORMAT:
            division = _parquet(given, workers, size)
        elif format is packed.FORMAT:
            division = _packed(
                packed.everything(given), given.files[0], given.options, workers, size
            )
        if division is None:
            return _names(detect.read_as(given, format))
        detect.announce(division.source, options)
        return division
    if blocks.is_dataset(source):
        return _blocks(source, options, workers)
    if isinstance(source, HasSelection):
        path = source.__captiondb_selection__().store.path
        file = None if is_remote(path) else LocalPath(path)
        return _packed(packed.to_send(source), file, options, workers, size)
    return _names(detect.open_source(source, options))


def _names(source: Source) -> Division | Source:
    items, first, image = iter(source.items), [], None
    for item in islice(items, _LOOKED_AT):
        first.append(item)
        if isinstance(item, Item) and (image := item.image) is not None:
            break
    source.items = chain(first, items)
    if isinstance(image, str | os.PathLike | AnyPath | None):
        return Division(replace(source, items=[]), map(Named, source.items))
    logger.info("The images of {} are in this process, so they are packed here.", source.name)
    return source


@dataclass(frozen=True)
class _Tar(Piece):
    given: Given
    id_type: type | None
    is_readable: bool  # by the driver
    weight: int
    first: int = 0

    def read(self, found: Counter[str]) -> Iterator[Item | Skip]:
        path = self.given.files[0]
        if self.is_readable and not is_readable(path):  # It would pass for a damaged one.
            raise not_shared(path)
        return webdataset.Shards(self.given, found, self.id_type).read()

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        return limited_from(self.first, self.given.name, self.read(found), self.given.options)

    def marks(self) -> Iterable[Item]:
        return [mark(self.given.files[0], self.id_type, self.first)]


def _tars(given: Given, workers: Workers) -> Division:
    source = replace(webdataset.FORMAT.read(given), items=[])

    def tar(path: AnyPath, id_type: type | None) -> _Tar:
        with reading(path):
            size = path.stated_size() if (readable := is_readable(path)) else 0
        return _Tar(Given(given.name, [path], given.options), id_type, readable, size or _TAR)

    def tars() -> Iterator[_Tar]:
        id_type = None
        for path in given.files:
            yield (piece := tar(path, id_type))
            id_type = id_type or workers.call(_first_id_type, piece)

    def finish(found: Counter[str]) -> None:
        webdataset.Shards(given, found).finish()

    return Division(source, _numbered(tars(), given.options, workers), finish)


def _first_id_type(tar: _Tar) -> type | None:
    return next((type(one.image_id) for one in tar.read(Counter()) if isinstance(one, Item)), None)


@dataclass(frozen=True)
class _Slots(Piece):
    """Of a selection, or of a reader whose subclass changes the items."""

    shared: Shared
    name: str
    description: str
    file: AnyPath | None
    options: SourceOptions
    by_split: bool
    start: int
    weight: int
    first: int
    resumable: bool = True

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        whole = packed.received(self.shared.value)
        whole.store.name = self.name
        splits = SplitCount(self.name, self.options.split, found) if self.by_split else None
        part = Sliced(whole, slice(self.start, self.start + self.weight))
        return limited_from(
            self.first, self.name, packed.items_of(part, splits, True), self.options
        )

    def marks(self) -> Iterable[Item]:
        return [mark(self.file, self.description, self.start, self.weight, self.first)]


def _packed(
    sent: Any, file: AnyPath | None, options: SourceOptions, workers: Workers, size: int
) -> Division:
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
    pieces = (_Slots(*facts, at, min(step, count - at), at, resumable) for at in starts)
    return Division(
        source,
        _numbered(pieces, options, workers) if by_split else pieces,
        lambda found: SplitCount(store.name, options.split, found).judge(),
    )


Countable = TypeVar("Countable", _Tar, _Slots)


def _numbered(
    pieces: Iterator[Countable], options: SourceOptions, workers: Workers
) -> Iterator[Countable]:
    """Numbered ids cost a pass that counts each piece's items."""
    if options.id_column != POSITION:
        yield from pieces
        return
    first = 0
    for piece, count in workers.map(_count, pieces):
        yield replace(piece, first=first)
        first += count


def _count(piece: Piece) -> int:
    return sum(1 for _ in piece.items(Counter()))


@dataclass(frozen=True)
class _RowGroups(Span):
    path: AnyPath
    groups: range
    first: int

    def rows(self) -> Iterator[Row]:
        return parquet.rows_of(self.path, self.groups, self.first)

    def marks(self) -> Iterable[Item]:
        return [mark(self.path, self.groups)]


def _parquet(given: Given, workers: Workers, size: int) -> Division | None:
    """None if its rows only name their images."""
    table = Table.of(given, "parquet", [])
    table.roles = workers.call(_parquet_roles, table, given.files)
    if table.roles is None or not table.roles.embedded:
        return None
    files = workers.map(partial(_row_groups, size), given.files)
    return divide_table(table, (span for _, spans in files for span in spans), workers)


def _parquet_roles(table: Table, files: list[AnyPath]) -> Roles | None:
    return sampled(table, (row for path in files for row in parquet.rows_of(path)))[1]


def _row_groups(size: int, path: AnyPath) -> list[_RowGroups]:
    """Small row groups go together."""
    with parquet.opened(path) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    spans, start, first, rows, filled = [], 0, 0, 0, 0
    for end, group in enumerate(groups, 1):
        rows, filled = rows + group.num_rows, filled + group.total_byte_size
        if filled >= size or end == len(groups):
            spans.append(_RowGroups(path, range(start, end), first))
            start, first, filled = end, rows, 0
    return spans


@dataclass(frozen=True)
class _Block(Piece, Span):
    reference: Any
    options: SourceOptions
    first: int
    weight: int

    def rows(self) -> Iterator[Row]:
        rows = blocks.rows_of(self.reference, self.options)
        return ((f"item {number}", row) for number, row in enumerate(rows, self.first))

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        rows = blocks.rows_of(self.reference, self.options)
        items = objects.items_of(blocks.NAME, rows, self.options, self.first)
        return limited_from(self.first, blocks.NAME, items, self.options)

    def marks(self) -> Iterable[Item]:
        return ()  # A Ray Dataset is never resumed.


def _blocks(dataset: Any, options: SourceOptions, workers: Workers) -> Division:
    def each() -> Iterator[_Block]:
        first = 0
        for reference, count in blocks.references(dataset):
            yield _Block(reference, options, first, count)
            first += count

    rest, table = each(), Table(blocks.NAME, "python", [], options, lazy=True)
    first = list(islice(rest, 1))
    table.roles = workers.call(_block_roles, table, first[0]) if first else None
    if table.roles:
        return divide_table(table, chain(first, rest), workers)
    return Division(Source(table.name, table.format, []), chain(first, rest))


def _block_roles(table: Table, block: _Block) -> Roles | None:
    """None if its rows are records as they stand."""
    first = next(block.rows())
    return sampled(table, iter([first]))[1] if is_table(first[1], table.options) else None
