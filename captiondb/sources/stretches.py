"""A table that holds its images, in pieces.

A row's id can depend on all the rows before it, and neighbours can be one record. So the workers
first survey each span of rows. Spans that share a record are then joined, and each stretch is told
what came before it.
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
from captiondb.sources.columns import Roles
from captiondb.sources.fields import BadRow
from captiondb.sources.pieces import Division, Piece, SplitCount, Workers, limited_from
from captiondb.sources.table import Earlier, Line, Row, Table, line_of, read_table
from captiondb.store.base import ImageId
from captiondb.store.ids import IdSet


class Span(ABC):
    """Some rows, which any worker can read."""

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def marks(self) -> Iterable[Item]:
        return ()


class _Survey(NamedTuple):
    items: int
    starts_badly: bool  # A bad row is listed before the record that it interrupts.
    first: Any  # what tells its first image from others
    last: Any
    kind: type | None  # of its first id
    ids: list[ImageId]  # if any of them is an image's name, which may be another's too
    found: Counter[str]
    reads_files: bool  # whether any row only names its image


def divide_table(table: Table, spans: Iterable[Span], workers: Workers) -> Division:
    """`table` has its roles, and no rows."""
    found: Counter[str] = Counter()
    source = Source(table.name, table.format, [], table.count, columns=str(table.roles))
    splits = SplitCount(table.name, table.options.split, found)
    return Division(
        source, _stretches(table, iter(spans), workers, found), lambda _: splits.judge()
    )


def _stretches(
    table: Table, spans: Iterator[Span], workers: Workers, found: Counter[str]
) -> Iterator["_Stretch"]:
    stretch, last, names = _Stretch(table), None, IdSet()
    ids: dict[ImageId, None] = {}

    def ended() -> _Stretch:
        listed = list(ids)
        taken = tuple(listed[number] for number in names.add(listed)) if ids else ()
        stretch.table = replace(stretch.table, earlier=stretch.table.earlier._replace(ids=taken))
        ids.clear()
        return stretch

    for span, survey, kind in _surveys(table, spans, workers):
        found.update(survey.found)
        if not survey.items:
            continue
        continues = survey.first is not None and survey.first == last
        if stretch.spans and not (continues or survey.starts_badly):
            yield ended()
            earlier = Earlier(stretch.table.earlier.items + stretch.weight, kind)
            stretch = _Stretch(replace(table, earlier=earlier))
        stretch.spans.append(span)
        stretch.weight += survey.items - continues
        stretch.resumable &= not survey.reads_files
        ids.update(dict.fromkeys(survey.ids))
        last = last if survey.first is None else survey.last
    if stretch.spans:
        yield ended()


def _surveys(
    table: Table, spans: Iterator[Span], workers: Workers
) -> Iterator[tuple[Span, _Survey, type | None]]:
    """Each with the kind of id that the spans before it have settled."""
    for span in spans:
        survey = workers.call(_survey, table, span)
        yield span, survey, None
        if survey.kind:
            settled = partial(_survey, replace(table, earlier=Earlier(kind=survey.kind)))
            yield from ((*pair, survey.kind) for pair in workers.map(settled, spans))


def _survey(table: Table, span: Span) -> _Survey:
    found: Counter[str] = Counter()
    ends: list[Line] = []
    starts_badly = named = reads_files = False

    def watched() -> Iterator[Row]:
        nonlocal starts_badly, named, reads_files
        for row, line in _kept(table, span.rows(), found):
            if line is None:
                starts_badly |= not ends
            else:
                ends[:] = ends[0] if ends else line, line
                named |= line.image_id is None and line.picture.name is not None
                reads_files |= line.picture.content is None and line.picture.name is not None
            yield row

    ids = [item.image_id if isinstance(item, Item) else None for item in _read(table, watched())]
    given = [image_id for image_id in ids if image_id is not None]
    first, last = map(_key, ends) if ends else (None, None)
    kind = type(given[0]) if given else None
    may_clash = named and kind is str and table.options.id_column != POSITION
    names = given if may_clash else []
    return _Survey(len(ids), starts_badly, first, last, kind, names, found, reads_files)


def _kept(
    table: Table, rows: Iterable[Row], found: Counter[str]
) -> Iterator[tuple[Row, Line | None]]:
    """The rows of the wanted split, and the bad ones, which have no line."""
    roles, splits = _roles(table), SplitCount(table.name, table.options.split, found)
    for row in rows:
        try:
            line = line_of(row[0], dict(row[1]), roles)
        except BadRow:
            yield row, None
        else:
            if not roles.split or splits.keeps(line.fields.get(roles.split)):
                yield row, line


def _read(table: Table, kept: Iterable[Row]) -> Iterable[Item | Skip]:
    options: SourceOptions = replace(table.options, split=None)
    roles = replace(_roles(table), split=None)
    return read_table(replace(table, rows=kept, options=options, roles=roles, lazy=True)).items


def _roles(table: Table) -> Roles:
    assert table.roles
    return table.roles


def _key(line: Line) -> Any:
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
class _Stretch(Piece):
    table: Table
    spans: list[Span] = field(default_factory=list)
    weight: int = 0
    resumable: bool = True

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        table, rows = self.table, (row for span in self.spans for row in span.rows())
        items = _read(table, (row for row, _ in _kept(table, rows, Counter())))
        return limited_from(table.earlier.items, table.name, items, table.options)

    def marks(self) -> Iterable[Item | Skip]:
        facts = Skip(None, "", ascii((self.table.earlier, self.table.roles)))
        return [facts, *(mark for span in self.spans for mark in span.marks())]
