"""From a table's rows to its records: the rows of one image become one."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.sources.base import POSITION, Item, Skip, Source, SourceOptions
from captiondb.sources.finding.finder import ImageFinder, NameOnly
from captiondb.sources.finding.folders import FoundImage
from captiondb.sources.inputs import InputFiles
from captiondb.sources.splits import SplitFilter, names_split, refuse
from captiondb.sources.tables import fields
from captiondb.sources.tables.columns import Roles, choose_roles
from captiondb.sources.tables.fields import BadRow, ImageCell
from captiondb.store.base import ImageId

_SAMPLE_ROWS = 200
_SAMPLE_ROWS_WITH_IMAGES = 8

InputRow = tuple[str, Mapping[str, Any]]  # where it is, and its cells


class Earlier(NamedTuple):
    """What ids depend on, where the rows are only some of a table that holds its images.

    A stopped pack on Ray holds a hash of its `repr`, so the names stay.
    """

    items: int = 0
    kind: type | None = None
    ids: tuple[ImageId, ...] = ()  # those that matter to these rows


@dataclass
class InputTable:
    """What a format hands to `read_table`: its rows, and what it knows about them."""

    name: str
    format: str
    rows: Iterable[InputRow | Skip]
    options: SourceOptions
    with_images: bool = True
    file: AnyPath | None = None  # that image names are relative to
    count: int | None = None  # of rows
    roles: Roles | None = None  # if the format has worked them out
    lazy: bool = False  # whether rows must not be read ahead of their turn
    metadata: dict[str, Any] = field(default_factory=dict)
    earlier: Earlier = field(default_factory=Earlier)

    @classmethod
    def of(
        cls, inputs: InputFiles, format: str, rows: Iterable[InputRow | Skip], **more: Any
    ) -> "InputTable":
        file = inputs.paths[0]
        return cls(inputs.name, format, rows, inputs.options, inputs.with_images, file, **more)


class ParsedRow(NamedTuple):
    """A row, by what its cells mean."""

    where: str
    image_id: ImageId | None
    picture: ImageCell
    captions: list[str]
    notes: list[dict[str, Any]]  # each caption's fields
    fields: dict[str, Any]


def read_table(table: InputTable) -> Source:
    """Rows for one image become one record, in the order of their first rows."""
    rows = iter(table.rows)
    first, roles = sampled(table, rows)
    if roles is None:
        return Source(table.name, table.format, [], 0)
    source = Source(table.name, table.format, [], metadata=table.metadata, columns=str(roles))
    lines = _lines(chain(first, rows), roles)
    if not roles.captions:
        source.items = _fields_by_record(lines)
    elif roles.embedded or table.lazy:
        source.items, source.count = _streamed(table, roles, lines), table.count
    else:
        _Groups(table, roles, lines).fill(source)
    return source


def sampled(
    table: InputTable, rows: Iterator[InputRow | Skip]
) -> tuple[list[InputRow | Skip], Roles | None]:
    """The first rows, and the roles that they show. An empty table has none."""
    first = []
    sample: list[Mapping[str, Any]] = []
    for row in islice(rows, 1 if table.lazy else _SAMPLE_ROWS):
        first.append(row)
        if not isinstance(row, Skip):
            sample.append(row[1])
            if len(sample) >= _SAMPLE_ROWS_WITH_IMAGES and _is_heavy(row[1]):
                break
    if not sample:
        if first and isinstance(skip := first[0], Skip):
            raise CaptionDBError(f"{skip.where}: {skip.reason}. Fix the file, or see --format.")
        return first, None
    roles = table.roles or choose_roles(
        table.name, sample, table.options, with_images=table.with_images
    )
    split = table.options.split
    if split and roles.split is None and not names_split(table.name, split):
        refuse(table.name, split, ())
    return first, roles


def _is_heavy(cells: Mapping[str, Any]) -> bool:
    values = (value[0] if isinstance(value, list) and value else value for value in cells.values())
    return any(not isinstance(value, str | int | float | list | None) for value in values)


def _lines(rows: Iterable[InputRow | Skip], roles: Roles) -> Iterator[ParsedRow | Skip]:
    for row in rows:
        try:
            yield row if isinstance(row, Skip) else parse_row(row[0], dict(row[1]), roles)
        except BadRow as error:
            yield Skip(None, row[0] if not isinstance(row, Skip) else "", str(error))


def parse_row(where: str, cells: dict[str, Any], roles: Roles) -> ParsedRow:
    image_id = fields.id_of(cells.get(roles.image_id)) if roles.image_id else None
    picture = fields.picture_of(cells.pop(roles.image, None)) if roles.image else ImageCell()
    if roles.image_id and not roles.id_may_be_per_row:
        cells.pop(roles.image_id, None)
    if roles.name and not picture.name:
        picture = picture._replace(name=fields.picture_of(cells.get(roles.name)).name)
    if roles.folder and picture.name and (folder := cells.get(roles.folder)):
        picture = picture._replace(name=f"{folder}/{picture.name}")
    if picture.content is None and fields.is_url(picture.name):
        raise BadRow(f"{picture.name} is a URL; download it first, as img2dataset does")

    columns = [name for name in roles.captions if cells.get(name) is not None]
    columns = columns or [n for n in roles.spare_captions if cells.get(n) is not None][:1]
    captions, notes = [], []
    for name in columns:
        more, their_notes = fields.captions_of(cells[name])
        captions += more
        notes += their_notes
    for name in (*columns, *roles.captions):
        cells.pop(name, None)
    if "captions" in columns and (cells.get("text") or "") == "".join(captions[:1]):
        cells.pop("text", None)  # It repeats the first caption, for tools that take only one.
    return ParsedRow(where, image_id, picture, captions, notes, cells)


def _extra(lines: list[ParsedRow], per_caption: set[str]) -> dict[str, Any]:
    extra: dict[str, Any] = {}
    notes = []
    for line in lines:
        own = {name: value for name, value in line.fields.items() if name in per_caption}
        notes += [own | note for note in line.notes]
        for name, value in line.fields.items():
            if name not in own or not line.captions:
                extra.setdefault(name, value)
    if any(notes):
        extra["captions"] = notes
    return fields.merge_extra(extra)


def _differing(lines: list[ParsedRow]) -> set[str]:
    """The fields that describe a caption rather than the image."""
    first: dict[str, Any] = {}
    return {
        name
        for line in (lines if len(lines) > 1 else ())
        for name, value in line.fields.items()
        if first.setdefault(name, repr(value)) != repr(value)
    }


def _captions(lines: list[ParsedRow]) -> list[str]:
    return [caption for line in lines for caption in line.captions]


def _finder(table: InputTable, names: list[str]) -> ImageFinder | NameOnly:
    return ImageFinder(table.file, table.options, names) if table.with_images else NameOnly()


class _Groups:
    """Rows that name their images, in any order. They wait on disk; only names stay in memory."""

    def __init__(self, table: InputTable, roles: Roles, lines: Iterable[ParsedRow | Skip]) -> None:
        self._table, self._roles = table, roles
        self._spool = tempfile.SpooledTemporaryFile(max_size=1 << 22)  # noqa: SIM115
        self._skips: list[int] = []
        # Offsets in the spool, by image name and id. Other splits' images get an empty list.
        self._rows: dict[tuple[str | None, ImageId | None], list[int]] = {}
        try:
            self._take(lines)
        except BaseException:
            self._spool.close()
            raise

    def _take(self, lines: Iterable[ParsedRow | Skip]) -> None:
        roles, splits = self._roles, SplitFilter(self._table.name, self._table.options.split)
        for line in lines:
            offsets = self._skips
            if isinstance(line, ParsedRow):
                if line.picture.name is None and (self._table.with_images or line.image_id is None):
                    line = Skip(line.image_id, line.where, "it names no image file")
                else:
                    offsets = self._rows.setdefault((line.picture.name, line.image_id), [])
                    if roles.split and not splits.keeps(line.fields.get(roles.split)):
                        continue
            try:
                # Plain tuples pickle several times faster than named ones.
                values = line if isinstance(line, Skip) else (*line[:2], None, *line[3:])
                data = pickle.dumps((isinstance(line, Skip), *values))
            except RecursionError:
                data = pickle.dumps((True, None, line.where, "its fields are nested too deeply"))
                offsets = self._skips
            offsets.append(self._spool.tell())
            self._spool.write(data)
        splits.finish()

    def _load(self, offset: int) -> Any:
        self._spool.seek(offset)
        skipped, *values = pickle.load(self._spool)
        return Skip(*values) if skipped else ParsedRow(*values)

    def fill(self, source: Source) -> None:
        try:
            finder = _finder(self._table, list(dict.fromkeys(n for n, _ in self._rows if n)))
            records = self._records(finder)
        except BaseException:
            self._spool.close()
            raise
        source.unlisted, source.count = finder.unlisted(), len(records) + len(self._skips)
        source.items = self._items(records)

    def _records(
        self, finder: ImageFinder | NameOnly
    ) -> list[tuple[ImageId, FoundImage, list[int]]]:
        images: dict[Any, dict[ImageId | None, tuple[FoundImage, list[int]]]] = {}
        for (name, image_id), offsets in self._rows.items():
            found = FoundImage(str(image_id), None, "") if name is None else finder.find(name)
            if offsets:
                # Two spellings of one file are one image.
                ids = images.setdefault(found[1:] if found.folder else found.name, {})
                if (twin := fields.respelled(image_id)) in ids:
                    image_id = twin
                ids.setdefault(image_id, (found, []))[1].extend(offsets)
        self._rows.clear()
        by_id = self._roles.image_id is not None and not (
            self._roles.id_may_be_per_row and any(len(ids) > 1 for ids in images.values())
        )
        self._own_id = self._roles.image_id if by_id else None

        records: list[tuple[ImageId, FoundImage, list[int]]] = []
        for ids in images.values():
            if None in ids or not by_id:  # Rows without an id join the image's first that has one.
                known = next((key for key in ids if key is not None and by_id), None)
                joining = [ids.pop(key) for key in list(ids) if not by_id or key in (None, known)]
                ids[known] = joining[0][0], [offset for _, some in joining for offset in some]
            for image_id, (found, offsets) in ids.items():
                records.append((found.name if image_id is None else image_id, found, offsets))
        chosen = fields.of_one_type(self._table.name, (record[0] for record in records))
        records = [
            (i, found, sorted(at)) for i, (_, found, at) in zip(chosen, records, strict=True)
        ]
        if self._table.options.id_column != POSITION:
            named = ((image_id, found.name) for image_id, found, _ in records)
            fields.require_unique(self._table.name, named)
        return records

    def _items(self, records: list[tuple[ImageId, FoundImage, list[int]]]) -> Iterator[Item | Skip]:
        with closing(self._spool):
            per_caption: set[str] = set()
            for _, _, offsets in records:
                if len(offsets) > 1:
                    per_caption |= _differing([self._load(offset) for offset in offsets])
            yield from map(self._load, self._skips)
            for image_id, found, offsets in records:
                lines = [self._load(offset) for offset in offsets]
                for line in lines:
                    line.fields.pop(self._own_id, None)
                image = found.image() or None
                where = str(image or lines[0].where)
                yield Item(image_id, image, _captions(lines), _extra(lines, per_caption), where)


def _fields_by_record(lines: Iterable[ParsedRow | Skip]) -> Iterator[Item | Skip]:
    """Rows without captions. Those of one record may not disagree, and empty cells are left out."""
    items: dict[str, Item] = {}
    found: dict[str, dict[str, Any]] = {}
    for line in lines:
        if isinstance(line, Skip):
            yield line
            continue
        name = line.picture.name and NameOnly().find(line.picture.name).name
        if (image_id := name if line.image_id is None else line.image_id) is None:
            yield Skip(None, line.where, "it has no id")
            continue
        known = found.setdefault(str(image_id), {})
        first = items.setdefault(
            str(image_id), Item(image_id, name or str(image_id), [], known, line.where)
        )
        for field_name, value in fields.merge_extra(line.fields).items():
            if not fields.is_absent(value) and known.setdefault(field_name, value) != value:
                raise CaptionDBError(
                    f"{first.where} and {line.where} give {image_id!r} different values of "
                    f"{field_name!r}. Keep one row for each image."
                )
    yield from items.values()


def _streamed(
    table: InputTable, roles: Roles, lines: Iterable[ParsedRow | Skip]
) -> Iterator[Item | Skip]:
    """Rows that hold their images. Only neighbours can be one record."""
    seen, kind = dict.fromkeys(table.earlier.ids, "an earlier row"), table.earlier.kind
    finder: ImageFinder | NameOnly | None = None
    for number, run in enumerate(_runs(table, roles, lines), table.earlier.items):
        if isinstance(run, Skip):
            yield run
            continue
        where, image_id, (name, image), *_ = run[0]
        if roles.id_may_be_per_row and roles.image_id:
            run[0].fields.pop(roles.image_id, None)
        if image is None and name is not None:
            finder = finder or _finder(table, [name])
            image = finder.find(name).image()
        if image_id is None and name is not None and kind is not int:
            image_id = NameOnly().find(name).name
            image_id = image_id.rpartition("/")[2] if name.startswith("/") else image_id
            # Hugging Face keeps a file's name without its folder.
            image_id = f"{image_id}#{number}" if image_id in seen else image_id
        if image_id is None and roles.image_id:
            yield Skip(None, where, "it has no id")
            continue
        image_id = number if image_id is None else image_id
        kind = kind or type(image_id)
        image_id = str(image_id) if kind is str else image_id
        where = f"{where} ({name})" if name else where
        if table.options.id_column != POSITION:
            fields.claim_id(table.name, seen, image_id, where)
        image = image if table.with_images else name
        yield Item(image_id, image, _captions(run), _extra(run, _differing(run)), where)


def _runs(
    table: InputTable, roles: Roles, lines: Iterable[ParsedRow | Skip]
) -> Iterator[list[ParsedRow] | Skip]:
    splits = SplitFilter(table.name, table.options.split)
    run: list[ParsedRow] = []
    for line in lines:
        if isinstance(line, Skip):
            yield line
        elif not roles.split or splits.keeps(line.fields.get(roles.split)):
            if run and not _same_image(run[0], line):
                yield run
                run = []
            run.append(line if not run else line._replace(picture=ImageCell()))
    if run:
        yield run
    splits.finish()


def _same_image(first: ParsedRow, line: ParsedRow) -> bool:
    if first.image_id != line.image_id or first.picture.name != line.picture.name:
        return False
    ours, theirs = first.picture.content, line.picture.content
    if ours is None or theirs is None:
        return ours is theirs and first.picture.name is not None
    if hasattr(ours, "shape"):
        return ours.shape == getattr(theirs, "shape", None) and bool((ours == theirs).all())
    return bool(ours == theirs)
