"""From a `SourceSpec` to its records, as it says."""

from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.runtime.messages import logger, progress_bar
from captiondb.sources import cells
from captiondb.sources.base import POSITION, REMARK, BadRow, Item, Row, Skip
from captiondb.sources.finder import Folders, ImageFinder, as_written
from captiondb.sources.index import RowIndex, scan, with_held_images, with_numbers
from captiondb.sources.limits import limited
from captiondb.sources.roles import SAMPLE, Roles
from captiondb.sources.rows import ParsedRow, joined, parse_row
from captiondb.sources.spec import Source, SourceSpec, Table
from captiondb.sources.splits import SplitFilter
from captiondb.sources.spool import ClaimedIds, Spool, batched
from captiondb.store.base import ImageId

_REMARKED = "remark "  # starts a key of a stream's counter
_SPOOLED_TOGETHER = 1024


def read(spec: SourceSpec, change: Callable[[Source], None] = lambda source: None) -> Source:
    """Open the source. Its items come in an order that depends on its content alone.

    `change` may replace them while their fields are still as the source gave them.
    """
    if spec.files or spec.roles.columns:
        spec.announce()
    change(source := as_they_are(spec))
    return limited(source)


def as_they_are(spec: SourceSpec) -> Source:
    """The records, before they are held to the limits."""
    first, split_filter = spec.tables[0], spec.split_filter()
    if spec.options.no_captions and not spec.with_images:
        return Source(spec, _fields_by_record(first))
    if first.read:
        source = first.read(spec, split_filter)
        source.items = _followed_by(source.items, split_filter.finish)
        return source
    if _is_streamed(spec):
        counter: Counter[str] = Counter()
        items = _followed_by(stream(spec, counter), partial(finish_stream, spec, counter))
        return Source(spec, items, first.count, [f"{spec.folder}/{one}" for one in first.left_out])
    if first.once:
        _keep_rows(first)
    source = RowIndex(spec, (scan(spec, table) for table in spec.tables)).source(split_filter)
    source.items = with_held_images(source.items, dict(enumerate(spec.tables)))
    return source


def _followed_by(items: Iterable[Item | Skip], end: Callable[[], None]) -> Iterator[Item | Skip]:
    yield from items
    end()


def _is_streamed(spec: SourceSpec) -> bool:
    """Whether rows are packed as they come. They then have ids, and only neighbours are joined."""
    roles, table = spec.roles, spec.tables[0]
    has_ids = (roles.image_id and not roles.id_may_be_per_row) or spec.options.id_column == POSITION
    return roles.image == SAMPLE or bool(table.once and roles.embedded and has_ids)


def _keep_rows(table: Table) -> None:
    """A stream waits on disk, since a picture may come again with more captions."""
    spool, rows = Spool(), table.each_row()

    def kept() -> Iterator[Row | Skip]:
        for row in rows:
            spool.add([row])
            yield row

    table.begun, table.rows = kept(), spool.__iter__


def stream(spec: SourceSpec, counter: Counter[str]) -> Iterator[Item | Skip]:
    """`counter` gathers what `finish_stream` goes by, so that a source can be read in parts."""
    roles, claimed = spec.roles, ClaimedIds(spec.name)
    split_filter, folders = spec.split_filter(counter), Folders()
    rows = (
        row for table in spec.tables for row in _wanted_rows(spec, table, split_filter, counter)
    )
    for _, run in groupby(rows, lambda row: object() if roles.image == SAMPLE else _picture(row)):
        first, *others = run
        if isinstance(first, Skip):
            yield first
            continue
        where, image_id, (name, image), *_ = first
        if image_id is None:
            image_id = name if name is not None else cells.digest_of(image)
        image_id = str(image_id) if roles.text_ids else image_id
        if roles.image != SAMPLE and name:
            where = f"{where} ({name})"
            if image is None:
                image = ImageFinder(None, spec.options, [name], folders).file_of(name)
        if spec.options.id_column != POSITION:
            claimed.claim(image_id, where)
        first.fields.pop(str(roles.image_id), None)
        yield Item(image_id, image, *joined([first, *others], roles), where)


def _picture(row: ParsedRow | Skip) -> Any:
    """Equal for neighbours that are one record."""
    if isinstance(row, Skip) or row.picture.name is row.picture.content is None:
        return object()
    return row.image_id, row.picture.name, cells.digest_of(row.picture.content)


def _wanted_rows(
    spec: SourceSpec, table: Table, split_filter: SplitFilter, counter: Counter[str]
) -> Iterator[Any]:
    roles, told = spec.roles, spec.options.id_column
    for row in table.each_row():
        if isinstance(row, Skip):
            if row.kind == REMARK:
                counter[_REMARKED + row.reason] += 1
            else:
                yield row
        elif table.filtered or split_filter.keeps(roles.splits.label(row[1]) or table.split):
            try:
                parsed = parse_row(row, roles)
                if parsed.image_id is None and told and roles.image_id:
                    raise BadRow(f"it has no {told!r}; check --id-column")
                yield parsed
            except BadRow as error:
                yield error.skip(row[0], row[1][SAMPLE].name if SAMPLE in row[1] else None)


def finish_stream(spec: SourceSpec, counter: Counter[str]) -> None:
    spec.split_filter(counter).finish()
    remarks = [key for key in counter if key.startswith(_REMARKED)]
    for key in sorted(remarks, key=lambda key: (-counter[key], key))[:10]:
        logger.warning("{}", key.removeprefix(_REMARKED).replace("{}", f"{counter[key]:,}", 1))


def _fields_by_record(table: Table) -> Iterator[Item | Skip]:
    """Rows without captions. They wait on disk, and only those that share a record are held."""
    if table.numbers:
        # Only the last row settles which columns hold numbers.
        deque((table.blocks or table.rows)(), 0)
    rows, hashes = Spool(), array("q")
    for batch in batched(progress_bar("Reading", table.count, table.each_row()), _SPOOLED_TOGETHER):
        read = [row if isinstance(row, Skip) else _fields_of(row, table) for row in batch]
        yield from (row for row in read if isinstance(row, Skip))
        rows.add(page := [row for row in read if not isinstance(row, Skip)])
        hashes.extend(hash(str(row[0])) for row in page)
    distinct, counts = np.unique(hashes, return_counts=True)
    repeated, shared = set(distinct[counts > 1].tolist()), dict[str, Item]()
    for key, (image_id, name, fields, where) in zip(hashes, rows, strict=True):
        item = Item(image_id, name or str(image_id), [], fields, where)
        if key in repeated:
            _add_fields(shared.setdefault(str(image_id), item), item)
        else:
            yield item
    yield from shared.values()


def _fields_of(row: Row, table: Table) -> tuple[ImageId, str | None, dict[str, Any], str] | Skip:
    try:
        line = parse_row((row[0], with_numbers(row[1], table)), table.roles or Roles())
        name = line.picture.name and as_written(line.picture.name)
        if (image_id := name if line.image_id is None else line.image_id) is None:
            raise BadRow("it has no id")
    except BadRow as error:
        return error.skip(row[0])
    fields = cells.merge_extra(line.fields).items()
    return (
        image_id,
        name,
        {column: one for column, one in fields if not cells.is_absent(one)},
        line.where,
    )


def _add_fields(first: Item, later: Item) -> None:
    known: Any = first.extra
    for column, value in (later.extra or {}).items():
        if known.setdefault(column, value) != value:
            raise CaptionDBError(
                f"{first.where} and {later.where} give {later.image_id!r} different values of "
                f"{column!r}. Keep one row for each image."
            )
