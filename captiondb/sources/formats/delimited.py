"""CSV, TSV and their kin, with or without a header."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.runtime.messages import progress_bar
from captiondb.sources.base import NO_CAPTIONS, PREVIEWED, Skip, Source
from captiondb.sources.finding.names import mentions_picture
from captiondb.sources.inputs import InputFiles, InputFormat, json_has_captions
from captiondb.sources.tables.cells import names_picture
from captiondb.sources.tables.columns import Roles, choose_roles, urls_refusal
from captiondb.sources.tables.dialect import SPACE, find_dialect, split_rows, unquoted
from captiondb.sources.tables.fields import BadRow, is_url, is_whole_number
from captiondb.sources.tables.nested import root_of
from captiondb.sources.tables.records import InputTable, read_table
from captiondb.sources.tables.rows import InputRow

_SUFFIXES = (".csv", ".tsv", ".txt", ".token", ".tab", ".psv")
_CALLED_CAPTIONS = re.compile(r"(captions|descriptions)\.txt", re.IGNORECASE)
_BACKSLASHED = re.compile(r'(?:[^"\t]*,)?"[^"\t\\]*\\"[^",]')  # as Spark writes a quote in a cell
_ESCAPE = re.compile(r'\\(["\\])')
_SAMPLE_LINES = 300
_SAMPLE_CHARACTERS = 1 << 20
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_CAPTION_NUMBER = re.compile(r"#[a-z#]*\d+$")  # as in Flickr8k's `name.jpg#0`
_NUMBER_THEN_TEXT = re.compile(r"( *\d+)\s+(\S.*)", re.DOTALL)
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,15})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


class Delimited:
    """Building one reads only the first lines, and refuses a file that is no table of captions."""

    def __init__(self, inputs: InputFiles, lines: Callable[[], Iterable[str]]) -> None:
        self._inputs, self._lines = inputs, lines
        first = _first_lines(lines())
        if any(map(_BACKSLASHED.match, first)) and not any(
            '""' in _ESCAPE.sub("x", one) for one in first
        ):
            self._lines = lambda: map(_with_doubled_quotes, lines())
            first = _first_lines(self._lines())
        dialect = find_dialect(first, inputs.options)
        if dialect is None and any(map(is_url, first[:2])):
            raise urls_refusal(inputs.name)
        if dialect is None or not dialect.rows:
            problem = "is not a table of images and captions" if dialect is None else "has no rows"
            if inputs.options.caption_column == NO_CAPTIONS:
                raise CaptionDBError(
                    f"{inputs.name} has no fields to set. Give a table with a header, a column of "
                    "ids, and a column for each field."
                )
            raise CaptionDBError(
                f"{inputs.name}: nothing to pack, as it {problem}. Give a file with an image and a "
                "caption on each line, or the dataset's folder."
            )
        self._dialect, self._columns = dialect, dialect.columns
        width, rows = len(self._columns), dialect.rows
        # Some writers end every row with a separator.
        self._spare = all(len(cells) > width and not cells[-1].strip() for cells in rows)
        rows = [cells[:-1] for cells in rows] if self._spare else rows
        self._regular = [cells for cells in rows if len(cells) == width]
        sample = self._regular or [(cells + [""] * width)[:width] for cells in rows]
        named = [dict(zip(self._columns, map(_trimmed, cells), strict=True)) for cells in sample]
        self.roles = self._choose_roles(named)
        self._captions = [root_of(name, self._columns) for name in self.roles.captions]
        self._caption = self._columns.index((self._captions or self._columns)[-1])

        self._padded = _is_padded(sample, self._caption)
        earlier = [cell for cells in sample for cell in cells[:-1] if cell.strip()]
        self._padded_behind = _nearly_all(earlier, lambda cell: cell.endswith(" "))
        # A note, a total or a row of units must not decide a column's type.
        records = [row for row in named if names_picture(row.get(self.roles.image or ""))]
        self._by_suffix = 2 * len(records) > len(named)
        named = records if self._by_suffix else named
        others = set(self._columns) - {self.roles.image, *self._captions}
        self._numeric = {
            name for name in others if all(_DECIMAL.fullmatch(row[name] or "0") for row in named)
        }
        self._one_text_column = len(self.roles.captions) == 1 and not any(
            " " in _trimmed(cells[self._columns.index(name)])
            for name in others
            for cells in self._regular
        )

    def _choose_roles(self, named: list[dict[str, str]]) -> Roles:
        """A mixture may open with rows that have no image. Later ones then join the sample."""
        inputs, columns = self._inputs, self._columns
        choose = partial(
            choose_roles, inputs.name, options=inputs.options, with_images=inputs.with_images
        )
        roles = choose(named)
        blank = [i for i, name in enumerate(columns) if not any(row[name] for row in named)]
        if (
            inputs.with_images
            and blank
            and roles.image in (roles.image_id, *(columns[i] for i in blank))
        ):
            rows = (cells for _, cells in self._split())
            later = (
                list(map(_trimmed, cells)) for cells in islice(rows, self._dialect.first_line, None)
            )
            filled = (c for c in later if len(c) == len(columns) and any(c[i] for i in blank))
            return choose(
                [*named, *(dict(zip(columns, c, strict=True)) for c in islice(filled, 1))]
            )
        return roles

    def table(self, format: str | None = None) -> InputTable:
        format = format or ("tsv" if self._dialect.separator == "\t" else "csv")
        roles = replace(self.roles, spare_captions=())
        return InputTable.of(self._inputs, format, self._typed_rows(), roles=roles)

    def _number_columns(self) -> set[str]:
        """Those whose every cell is a number that would be written the same. `1.10` would not."""
        columns = {name: self._columns.index(name) for name in self._numeric}
        every = islice(self._split(), PREVIEWED if self._inputs.options.dry_run else None)
        doubtful = (
            (number, cells)
            for number, cells in (progress_bar("Checking numbers", None, every) if columns else ())
            if len(cells) != len(self._columns)
            or not all(self._is_number(name, cells[at]) for name, at in columns.items())
        )
        for row in self._rows(doubtful):
            if not isinstance(row, Skip) and self._names_picture(row[1]):
                columns = {n: at for n, at in columns.items() if self._is_number(n, row[1].get(n))}
                if not columns:
                    break
        return set(columns)

    def _split(self) -> Iterator[tuple[int, list[str]]]:
        return split_rows(self._lines(), self._dialect.separator)

    def _is_number(self, column: str, cell: str | None) -> bool:
        if cell is None or is_whole_number(cell):
            return True
        is_decimal = _DECIMAL.fullmatch(cell) and repr(float(cell)) == cell
        return bool(is_decimal) and (column != self.roles.image_id or cell.endswith(".0"))

    def _typed_rows(self) -> Iterator[InputRow | Skip]:
        columns = self._number_columns()
        for row in self._rows(self._split()):
            for name in () if isinstance(row, Skip) else columns & row[1].keys():
                cells: Any = row[1]
                if is_whole_number(cell := cells[name]):
                    cells[name] = int(cell)
                elif self._is_number(name, cell):
                    cells[name] = float(cell)
            yield row

    def _names_picture(self, row: dict[str, Any]) -> bool:
        return not self._by_suffix or names_picture(row.get(self.roles.image or ""))

    def _rows(
        self, lines: Iterable[tuple[int, list[str]]]
    ) -> Iterator[tuple[str, dict[str, Any]] | Skip]:
        dialect = self._dialect
        name, header, blank = self._inputs.name, dialect.header, f' \t"{dialect.separator}'
        for number, cells in lines:
            if number < dialect.first_line or not "".join(cells).strip(blank):
                continue
            if header and header[0] in cells[0] and list(map(_trimmed, cells)) == header:
                continue  # Joined files repeat it.
            where = f"{name}, line {number}"
            try:
                yield where, self._named(self._fitted(cells))
            except BadRow as error:
                yield Skip(None, where, str(error))

    def _fitted(self, cells: list[str]) -> list[str]:
        """As many cells as there are columns, where only one reading is possible."""
        width, at = len(self._columns), self._caption
        if self._spare and len(cells) > width and not cells[-1].strip():
            cells = cells[:-1]
        surplus = len(cells) - width
        if surplus == 0:
            return cells
        if surplus > 0:
            if not "".join(cells[width:]).strip() and (surplus > 1 or not self._is_bare(cells)):
                return cells[:width]
            if self._one_text_column:
                caption = self._dialect.separator.join(cells[at : at + surplus + 1])
                return [*cells[:at], caption, *cells[at + surplus + 1 :]]
        elif len(cells) > at or all(map(_is_name_or_number, cells)):
            return cells + [""] * -surplus
        elif (
            len(cells) == at
            and self._columns[at - 1] in self._numeric
            and (parts := _NUMBER_THEN_TEXT.fullmatch(cells[-1]))
        ):  # The separator after a number is missing.
            return self._fitted([*cells[:-1], parts[1], parts[2]])
        raise BadRow(f"it has {len(cells)} cells for {width} columns; check its quotes")

    def _is_bare(self, cells: list[str]) -> bool:
        """Whether a comma that ends the row can belong to its caption."""
        last = cells[len(self._columns) - 1]
        is_caption = self._caption == len(self._columns) - 1 and self._one_text_column
        return self._dialect.separator == "," and is_caption and last == unquoted(last) != ""

    def _named(self, cells: list[str]) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for name, cell in zip(self._columns, cells, strict=True):
            if name in self._captions:
                if caption := self._caption_in(cell):
                    row[name] = caption
            elif cell := _trimmed(cell):
                numbered = "#" in cell and name == self.roles.image and names_picture(cell)
                row[name] = _CAPTION_NUMBER.sub("", cell) if numbered else cell
        if row.keys().isdisjoint(self._captions) and not self._names_picture(row):
            raise BadRow("it has no picture's name and no caption")
        return row

    def _caption_in(self, cell: str) -> str:
        """Spaces are the caption's own, unless they pad every cell."""
        caption = unquoted(cell)
        if self._padded or self._dialect.separator == SPACE:
            caption = caption.lstrip(" ")
        caption = caption.rstrip(" ") if self._padded_behind else caption
        return caption if caption.strip() else ""


def _first_lines(every: Iterable[str]) -> list[str]:
    lines, size = [], 0
    for line in islice(every, 100 * _SAMPLE_LINES):
        lines.append(line)
        size += max(len(line), _SAMPLE_CHARACTERS // _SAMPLE_LINES) if line.strip() else 0
        if size > _SAMPLE_CHARACTERS:
            break
    return lines


def _with_doubled_quotes(line: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[1].replace('"', '""'), line)


def _trimmed(cell: str) -> str:
    return unquoted(cell).strip()


def _nearly_all(cells: list[str], test: Callable[[str], Any]) -> bool:
    return bool(cells) and 10 * sum(bool(test(cell)) for cell in cells) >= 9 * len(cells)


def _is_padded(rows: list[list[str]], caption: int) -> bool:
    """Whether a space follows each separator. Converting a file may move it inside the quotes."""
    bare = [cells[caption] for cells in rows if _trimmed(cells[caption]) == cells[caption].strip()]
    later = [unquoted(cell) for cells in rows for cell in cells[1:]]
    return any(
        _nearly_all([cell for cell in cells if cell.strip()], lambda cell: cell.startswith(" "))
        for cells in (bare, later)
    )


def _is_name_or_number(cell: str) -> bool:
    return names_picture(cell := _trimmed(cell)) or " " not in cell


def table(inputs: InputFiles) -> InputTable:
    return Delimited(inputs, inputs.text.lines).table()


def is_text(head: str) -> bool:
    """One byte in nine of other data is a control character."""
    return len(_CONTROL.findall(head[:1000])) <= max(3, len(head[:1000]) // 50)


def _claims(inputs: InputFiles) -> bool:
    """Any text may be a table."""
    return is_text(inputs.text.head)


def _has_captions(inputs: InputFiles) -> bool:
    if inputs.text.head.startswith(("{", "[")):
        return json_has_captions(inputs)
    is_likely = _CALLED_CAPTIONS.fullmatch(inputs.paths[0].name) or mentions_picture(
        inputs.text.head
    )
    if inputs.has_suffix(".txt") and not is_likely:
        return False  # a caption whose picture is missing, or notes
    table(inputs)
    return True


def _read(inputs: InputFiles) -> Source:
    return read_table(table(inputs))


FORMAT = InputFormat(("csv", "tsv"), _read, _SUFFIXES, _claims, has_captions=_has_captions)
