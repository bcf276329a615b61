"""From a table's rows to its records: the rows of one image become one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.runtime.messages import progress_bar
from captiondb.sources.base import POSITION, PREVIEWED, Item, Skip, Source, SourceOptions
from captiondb.sources.finding.finder import ImageFinder, NameOnly
from captiondb.sources.image_splits import SplitClues
from captiondb.sources.inputs import InputFiles
from captiondb.sources.splits import SplitFilter, require_named
from captiondb.sources.spool import ClaimedIds, Spool
from captiondb.sources.tables import fields, nested
from captiondb.sources.tables.cells import has_image_inside, is_blank, is_embedded
from captiondb.sources.tables.columns import MissingColumn, Roles, choose_roles
from captiondb.sources.tables.fields import ImageCell
from captiondb.sources.tables.groups import RowsByImage
from captiondb.sources.tables.rows import InputRow, ParsedRow, differing, joined, parse_rows
from captiondb.store.base import ImageId

_SAMPLE_ROWS = 200
_SAMPLE_ROWS_WITH_IMAGES = 8
_MOST_COLUMNS = 500


class Earlier(NamedTuple):
    """What ids depend on, where the rows are only some of a table that holds its images."""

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
    has_schema: bool = False  # whether every row has the same columns
    clues: SplitClues = field(default_factory=SplitClues)

    @classmethod
    def of(
        cls, inputs: InputFiles, format: str, rows: Iterable[InputRow | Skip], **more: Any
    ) -> "InputTable":
        facts = inputs.options, inputs.with_images, inputs.paths[0]
        return cls(inputs.name, format, rows, *facts, clues=inputs.clues, **more)

    def finder(self, names: Sequence[str]) -> ImageFinder | NameOnly:
        return ImageFinder(self.file, self.options, names) if self.with_images else NameOnly()


def read_table(table: InputTable) -> Source:
    """Rows for one image become one record, in the order of their first rows."""
    options = table.options
    rows, roles = sampled(table, iter(table.rows))
    if roles is None:
        return Source(table.name, table.format, [], 0)
    source = Source(table.name, table.format, [], metadata=table.metadata, columns=str(roles))
    source.other_texts, source.other_pictures = roles.other_texts, roles.other_pictures
    lines = parse_rows(rows, roles)
    if not roles.captions:
        source.items = _fields_by_record(lines)
    elif roles.embedded or table.lazy:
        source.items, source.count = _streamed(table, roles, lines), table.count
    else:
        lines = islice(lines, PREVIEWED if options.dry_run and not options.split else None)
        groups = RowsByImage(table.name, roles, options, table.with_images)
        source.index = partial(groups.fill, source, lines, table.count, table.finder, table.clues)
    return source


def sampled(
    table: InputTable, rows: Iterator[InputRow | Skip]
) -> tuple[Iterator[InputRow | Skip], Roles | None]:
    """All the rows again, and the roles that they show. An empty table has none."""
    options, roles = table.options, table.roles
    if steps := nested.shared_steps(options.image_column, options.caption_column):
        rows = _unnested(rows, steps)
    if roles is None:
        sample = _Sample(table, rows)
        roles = sample.roles()
        rows = sample.rows()
    if roles and roles.split and roles.split == roles.image and table.clues.named:
        roles = replace(roles, split=None)  # Karpathy's training split has images in `val2014`.
    if roles and roles.split is None and (roles.embedded or table.lazy):
        require_named(table.name, options.split)
    return rows, roles


def _unnested(rows: Iterable[InputRow | Skip], steps: str) -> Iterator[InputRow | Skip]:
    for row in rows:
        if isinstance(row, Skip):
            yield row
        else:
            yield from ((row[0], cells) for cells in nested.unnested(row[1], steps))


class _Sample:
    """The first rows, and as many later ones as it takes to find a column that those lack."""

    def __init__(self, table: InputTable, rows: Iterator[InputRow | Skip]) -> None:
        self._table, self._rest = table, rows
        self._first: list[InputRow | Skip] = []
        self._later: Spool | list[InputRow | Skip] = [] if table.lazy else Spool()
        self._cells: list[Mapping[str, Any]] = []
        self._filled: set[str] = set()
        for row in islice(rows, 1 if table.lazy else _SAMPLE_ROWS):
            self._first.append(row)
            if not isinstance(row, Skip):
                self._add(row[1])
                enough = len(self._cells) >= _SAMPLE_ROWS_WITH_IMAGES
                if enough and any(map(is_embedded, row[1].values())):
                    break

    def rows(self) -> Iterator[InputRow | Skip]:
        return chain(self._first, self._later, self._rest)

    def roles(self) -> Roles | None:
        table = self._table
        if not self._cells:
            if self._first and isinstance(skip := self._first[0], Skip):
                raise CaptionDBError(f"{skip.where}: {skip.reason}. Fix the file, or see --format.")
            return None
        while True:
            try:
                roles = choose_roles(
                    table.name, self._cells, table.options, with_images=table.with_images
                )
            except MissingColumn:
                if table.has_schema or not self._read_on():
                    raise
            else:
                if not (self._is_doubtful(roles) and self._read_on()):
                    return roles

    def _is_doubtful(self, roles: Roles) -> bool:
        """A mixture may open with rows that have no image, whose ids would be taken for names."""
        table = self._table
        if table.lazy or not table.with_images or roles.image in roles.dotted:
            return False
        if table.options.split and not (roles.split or table.has_schema or table.clues.named):
            return True
        by_id = roles.image == roles.image_id and not table.options.image_column
        return roles.image not in self._filled or (by_id and not table.has_schema)

    def _add(self, cells: Mapping[str, Any]) -> None:
        self._cells.append(cells)
        self._filled.update(self._filled_in(cells))

    def _filled_in(self, cells: Mapping[str, Any]) -> Iterator[str]:
        """Its columns, the dotted names that lead somewhere, and a mark for a turn's image."""
        options = self._table.options
        yield from (name for name, value in cells.items() if not is_blank(value))
        for told in (options.image_column, options.caption_column, options.id_column):
            names = told.split(",") if told and "." in told else ()
            yield from (f".{name}" for name in names if not is_blank(nested.reach(cells, name)))
        if any(map(has_image_inside, cells.values())):
            yield "."

    def _read_on(self) -> bool:
        """Up to a row that fills a new column. A stream may never end, so it is given up on."""
        if len(self._filled) > _MOST_COLUMNS:
            return False
        most = max(PREVIEWED - len(self._later), 0) if self._table.lazy else None
        with progress_bar("Looking for columns") as bar:
            for row in islice(self._rest, most):
                bar.update()
                try:
                    self._later.append(row)
                except RecursionError:
                    self._later.append(Skip(None, str(row[0]), "its fields are nested too deeply"))
                    continue
                if not isinstance(row, Skip) and not self._filled >= {*self._filled_in(row[1])}:
                    self._add(row[1])
                    return True
        return False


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
    seen, kind = ClaimedIds(table.name), table.earlier.kind
    for earlier in dict.fromkeys(table.earlier.ids):
        seen.claim(earlier, "an earlier row")
    finder: ImageFinder | NameOnly | None = None
    for number, run in enumerate(_runs(table, roles, lines), table.earlier.items):
        if isinstance(run, Skip):
            yield run
            continue
        where, image_id, (name, image), *_ = run[0]
        if roles.id_may_be_per_row and roles.image_id:
            run[0].fields.pop(roles.image_id, None)
        if image is None and name is not None:
            finder = finder or table.finder([name])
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
            seen.claim(image_id, where)
        image = image if table.with_images else name
        yield Item(image_id, image, *joined(run, differing(run)), where)


def _runs(
    table: InputTable, roles: Roles, lines: Iterable[ParsedRow | Skip]
) -> Iterator[list[ParsedRow] | Skip]:
    splits = SplitFilter(table.name, table.options.split)
    run: list[ParsedRow] = []
    for line in lines:
        if isinstance(line, Skip):
            yield line
        elif not roles.split or splits.keeps(roles.split_of(line.fields, line.picture.name)):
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
