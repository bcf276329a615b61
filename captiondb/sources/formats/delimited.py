"""CSV, TSV and their kin: the separator and the header from the first lines, and then the rows.

Python's `csv` cannot serve here. A caption that opens a quote and never closes it makes that module
swallow the rows that follow, and one that only starts with a quoted word loses its quotes.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.base import BadRow, Row, Skip, SourceOptions
from captiondb.sources.cells import is_base64, is_url, names_picture, number_of
from captiondb.sources.formats import json_tables
from captiondb.sources.names import PICTURE_SUFFIX, mentions_picture
from captiondb.sources.nested import root_of
from captiondb.sources.roles import Roles, choose_roles, is_known, urls_refusal
from captiondb.sources.spec import Block, InputFiles, InputFormat, Table
from captiondb.sources.spool import batched
from captiondb.sources.text import is_text

_SUFFIXES = (".csv", ".tsv", ".txt", ".token", ".tab", ".psv")
_CALLED_CAPTIONS = re.compile(r".*(caption|description).*", re.IGNORECASE)
_BACKSLASHED = re.compile(r'(?:[^"\t]*,)?"[^"\t\\]*\\"[^",]')  # as Spark writes a quote in a cell
_ESCAPE = re.compile(r'\\(["\\])')
_SAMPLE_LINES = 300
_SAMPLE_CHARACTERS = 1 << 20
_CAPTION_NUMBER = re.compile(r"#[a-z#]*\d+$")  # as in Flickr8k's `name.jpg#0`
_NUMBER_THEN_TEXT = re.compile(r"( *\d+)\s+(\S.*)", re.DOTALL)
# Lines of numbers that are surely written as Python would write them.
_WHOLE = "0|-?[1-9][0-9]{0,17}"
_SHORT = rf"(?:-?(?:0(?!\.0000)|[1-9][0-9]{{0,6}})\.(?:0|[0-9]{{0,7}}[1-9])|{_WHOLE})"
_SHORT_WHOLES, _SHORT_NUMBERS = (
    re.compile(rf"(?:{number})?(?:\n(?:{number})?)*") for number in (_WHOLE, _SHORT)
)
_BLOCK = 256  # lines
_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 50  # rows
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # as Excel reads it
_MANY_WORDS = re.compile(r"(\S+\s+){3}\S")
_NO_HEADING = re.compile(rf"\d+$|\S+#\d+$|{_MANY_WORDS.pattern}")
_INSIDE = r'[^"]*(?:""[^"]*)*'
_QUOTED = re.compile(rf' *"({_INSIDE})" *')
_OPENED = re.compile(rf' *"{_INSIDE}')
_CONTINUED = re.compile(_INSIDE)
_LONGEST_QUOTE = 1 << 24  # characters read ahead in search of its end
# With no separator of its own: `my dog.jpg : A dog`, or `1000268201_693b A child`.
_MARK = r"(?:\s*(:+|=>?|-+>?|[\u2013\u2014\uff1a])\s*|\s+)"
_PICTURE_FIRST = re.compile(rf"\s*(.+?{PICTURE_SUFFIX}(?:\.\d+)?(?:#[\w#]+)?\"?){_MARK}(.*)", re.I)
_ID_FIRST = re.compile(rf"\s*((?=[^\s:]*\d)[\w./-]*\w(?:#[\w#]+)?)(?![\w.-]){_MARK}(.*)")
_SPACE = " "  # stands for whatever follows a name in such lines


def _unquoted(cell: str) -> str:
    if '"' not in cell:
        return cell
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _split_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number, and its cells with their quotes still on."""
    return _cut_after_names(lines) if separator == _SPACE else iter(_Splitter(lines, separator))


def _cut_after_names(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """A mark that the first line lacks is part of a caption."""
    marks: list[str | None] = []
    for number, line in enumerate(lines, 1):
        if match := _PICTURE_FIRST.match(line) or _ID_FIRST.match(line):
            marks = marks or [match[2]]
            start = match.start(2) if match[2] not in (None, *marks) else match.start(3)
            yield number, [match[1], line[start:]]
        else:
            yield number, [line]


class _Splitter:
    """Cuts lines into cells. A quote that is never closed is text, and swallows no row."""

    def __init__(self, lines: Iterable[str], separator: str) -> None:
        self._lines, self._separator, self._number = iter(lines), separator, 0
        self._ahead: deque[str] = deque()  # lines that were read and put back
        self._closing = re.compile(rf'" *?(?={re.escape(separator)}|\Z)')
        self._is_quoted = False  # whether some cell has shown that the writer quotes properly

    def _next(self) -> str | None:
        self._number += 1
        return self._ahead.popleft() if self._ahead else next(self._lines, None)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while (line := self._next()) is not None:
            yield self._number, self._cells(line) if '"' in line else line.split(self._separator)

    def blocks(self, width: int) -> Iterator[tuple[Sequence[int], Sequence[Sequence[str]]]]:
        """Line numbers, and their rows. One search cuts a regular block, whose numbers are a range.

        Each of its lines is a whole row, and each cell is either quoted or has no quote.
        """
        separator = re.escape(self._separator)
        cell = rf'("{_INSIDE}"|[^"\n{separator}]*)'
        regular = re.compile(f"^{separator.join([cell] * width)}$", re.MULTILINE)
        while lines := list(islice(self._lines, _BLOCK)):
            text = "\n".join(lines)
            rows = regular.findall(text) if 1 < width < 100 else []
            if len(rows) == len(lines):
                self._is_quoted |= text.count(self._separator) > len(lines) * (width - 1)
                self._number += len(lines)
                yield range(self._number - len(lines) + 1, self._number + 1), rows
                continue
            self._ahead.extend(lines)
            each = iter(self)
            while self._ahead:
                yield _transposed(list(islice(each, len(self._ahead))))

    def _cells(self, text: str) -> list[str]:
        cells: list[str] = []
        start = 0
        while start <= len(text):
            if text.find('"', start) < 0:
                return cells + text[start:].split(self._separator)
            opened = _OPENED.match(text, start)
            if opened and opened.end() == len(text) and (rest := self._rest_of_quote()):
                text += rest
                opened = _OPENED.match(text, start)
            closed = opened and self._closing.match(text, opened.end())
            end = closed.end() if closed else text.find(self._separator, start)
            end = len(text) if end < 0 else end
            cells.append(cell := text[start:end])
            if closed and not self._is_quoted:
                self._is_quoted = self._separator in cell or "\n" in cell or '""' in cell[1:-1]
            start = end + 1
        return cells

    def _rest_of_quote(self) -> str:
        """The lines up to a proper closing quote. If there is none, the quote was only text.

        So it was if those lines are all rows, in a file that quotes nothing else, and they are
        several or end in an inch mark.
        """
        taken, size = [], 0
        first = self._number
        while size < _LONGEST_QUOTE and (line := self._next()) is not None:
            taken.append(line)
            size += len(line) + 64
            inside = _CONTINUED.match(line)
            if (end := inside.end() if inside else 0) < len(line):
                rows = [self._is_row(text) for text in taken if text.strip()]
                is_stray = all(rows) and (len(rows) > 1 or line[end - 1 : end].isdigit())
                if self._closing.match(line, end) and (self._is_quoted or not is_stray):
                    return "".join(f"\n{text}" for text in taken)
                break
        self._ahead.extendleft(reversed(taken))
        self._number = first
        return ""

    def _is_row(self, line: str) -> bool:
        cells = line.partition('"')[0].split(self._separator)
        return len(cells) > 1 and any(names_picture(c) and " " not in c.strip() for c in cells)


@dataclass(frozen=True)
class _Dialect:
    """How a text table is written."""

    separator: str
    columns: list[str]  # A column without a name is called by its number from 1.
    header: list[str] | None
    first_line: int  # of the data
    rows: list[list[str]]  # the first rows of data, with their quotes and spaces


def _find_dialect(lines: list[str], options: SourceOptions) -> _Dialect | None:
    """None if the lines are no table."""
    declared = _DECLARED.fullmatch(lines[0]) if lines else None
    tries = [_Candidate(lines, s, options) for s in (declared[1] if declared else _SEPARATORS)]
    best = max(tries, key=lambda attempt: attempt.score)
    filled = [line for line in lines if line.strip()]
    matches = filter(None, (_PICTURE_FIRST.match(line) or _ID_FIRST.match(line) for line in filled))
    names = [match[1] for match in matches if " " in match[3] or not names_picture(match[3])]
    named = sum(set(name).isdisjoint(_SEPARATORS) for name in names)
    has_header, images, known, _ = best.score
    if named > images and not (has_header or (images and best.is_regular)):
        spaced = _Candidate(lines, _SPACE, options)
        is_every_line = 10 * named >= 9 * len(filled) and not best.is_regular
        if is_every_line or (spaced.first_image is not None and not images and not known):
            return replace(spaced.dialect(width=2), columns=["image", "caption"])
    return best.dialect() if any(best.score) else None


class _Candidate:
    """The first lines as one separator cuts them. The highest `score` is the likeliest."""

    def __init__(self, lines: list[str], separator: str, options: SourceOptions) -> None:
        self.separator = separator
        rows = [
            (number, cells, plain)
            for number, cells in _split_rows(lines, separator)
            if any(plain := [_unquoted(cell).strip() for cell in cells])
        ]
        self.numbers = [row[0] for row in rows]
        self.raw, self.plain = [row[1] for row in rows], [row[2] for row in rows]
        self.filled = [sum(map(bool, cells)) for cells in self.plain]
        images = [len(cells) > 1 and any(map(self._is_image, cells)) for cells in self.plain]
        self.first_image = images.index(True) if any(images) else None
        self.known = [
            sum(is_known(cell, options) for cell in cells[:1000]) if filled > 1 else 0
            for cells, filled in zip(
                self.plain[:_HEADER_WITHIN][: self.first_image], self.filled, strict=False
            )
        ]
        known = max(self.known, default=0)
        widths = Counter(len(cells) for cells in self.plain if len(cells) > 1)
        # A quote that closes on a later line shows the separator, whatever those lines hold.
        spans = any(images) and any("\n" in cell for cells in self.raw for cell in cells)
        self.score = (
            known > 1,
            sum(images) + spans * len(lines),
            known,
            max(widths.values(), default=0),
        )
        # whether every row starts with a cell that has no sentence in it
        self.is_regular = all(len(cells) > 1 and " " not in cells[0] for cells in self.plain)

    def _is_image(self, cell: str) -> bool:
        """A cell cut by the wrong separator may still end as a picture's name does."""
        others = set(_SEPARATORS) - {self.separator, ","}
        whole = not others.intersection(cell) and (self.separator != ";" or "," not in cell[:-200])
        if is_url(cell) or is_base64(cell):
            return not re.search(r"[^\S\n]", cell)
        return names_picture(cell) and whole

    def _header(self) -> int | None:
        if any(self.known):
            return max(range(len(self.known)), key=lambda i: (self.known[i], i))
        wide = [i for i in range(len(self.known)) if self.filled[i] > 1]
        if not wide:
            return None
        row = wide[0] if self.first_image is None else wide[-1]
        is_data = any(map(_NO_HEADING.match, self.plain[row]))
        return None if is_data else row

    def dialect(self, width: int | None = None) -> _Dialect:
        header = None if self.separator == _SPACE else self._header()
        if header is None:
            first = next((i for i, cells in enumerate(self.plain) if self._is_data(cells)), 0)
            names = [""] * (width or self._width(self.plain[first:]))
            line = self.numbers[first]
        else:
            first, names = header + 1, self.plain[header][:width]
            line = self.numbers[header] + 1
        columns: dict[str, None] = {}
        for number, name in enumerate(names, 1):
            name = name or str(number)
            while name in columns:
                name += f"_{number}"
            columns[name] = None
        cells = None if header is None else self.plain[header]
        return _Dialect(self.separator, list(columns), cells, line, self.raw[first:])

    def _is_data(self, cells: list[str]) -> bool:
        """Rather than a title."""
        if self.separator == _SPACE:
            return len(cells) > 1 and (self.first_image is None or names_picture(cells[0]))
        if self.first_image is not None and _MANY_WORDS.match(cells[0]):
            return any(map(self._is_image, cells))
        return sum(map(bool, cells)) > 1 or any(map(names_picture, cells))

    def _width(self, rows: list[list[str]]) -> int:
        """Unquoted separators widen rows, so this is the least usual width that reaches text."""
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        usual = min((w for w, n in widths.items() if 10 * n >= widths.total()), default=2)
        reaches = Counter(
            next((i for i, c in enumerate(cells) if not (c.isdecimal() or names_picture(c))), 0) + 1
            for cells in rows
        )
        return max(usual, reaches.most_common(1)[0][0])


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
        dialect = _find_dialect(first, inputs.options)
        if dialect is None and any(map(is_url, first[:2])):
            raise urls_refusal(inputs.name)
        if dialect is None or not dialect.rows:
            problem = "is not a table of images and captions" if dialect is None else "has no rows"
            if inputs.options.no_captions and not inputs.spec.with_images:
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
        regular = [cells for cells in rows if len(cells) == width]
        sample = regular or [(cells + [""] * width)[:width] for cells in rows]
        named = [dict(zip(self._columns, map(_trimmed, cells), strict=True)) for cells in sample]
        self._roles = self._choose_roles(named)
        self._captions = [root_of(name, self._columns) for name in self._roles.captions]
        self._caption = self._columns.index((self._captions or self._columns)[-1])

        self._padded = _is_padded(sample, self._caption) or dialect.separator == _SPACE
        earlier = [cell for cells in sample for cell in cells[:-1] if cell.strip()]
        self._padded_behind = _nearly_all(earlier, lambda cell: cell.endswith(" "))
        self._image = self._roles.image or self._roles.image_id or ""
        names = [row.get(self._image, "") for row in named]
        self._by_suffix = 2 * sum(map(names_picture, names)) > len(names)
        self._are_numbered = not dialect.header and _nearly_all(names, _CAPTION_NUMBER.search)
        others = set(self._columns) - {self._roles.image, *self._captions}
        self._numbers = set(others)
        self._check_numbers({name: [row[name] for row in named] for name in self._columns})
        self._one_text_column = len(self._captions) == 1 and not any(
            " " in _trimmed(cells[self._columns.index(name)])
            for name in others
            for cells in regular
        )

    def _choose_roles(self, named: list[dict[str, str]]) -> Roles:
        inputs, columns = self._inputs, self._columns
        later = (
            dict(zip(columns, map(_trimmed, cells), strict=True))
            for number, cells in _split_rows(self._lines(), self._dialect.separator)
            if number >= self._dialect.first_line and len(cells) == len(columns)
        )
        rows = zip(repeat(""), chain(named, islice(later, len(named), None)))
        facts = inputs.name, rows, inputs.options
        roles = choose_roles(*facts, with_images=inputs.spec.with_images, has_schema=True)
        return replace(roles or Roles(), spare_captions=())  # An empty cell is not an absent one.

    def table(self, format: str | None = None) -> Table:
        format = format or ("tsv" if self._dialect.separator == "\t" else "csv")
        facts = {"blocks": self._blocks, "roles": self._roles, "numbers": self._numbers}
        return self._inputs.table(format, lambda: chain.from_iterable(self._blocks()), **facts)

    def _blocks(self) -> Iterator[Sequence[Row | Skip]]:
        dialect, width, name = self._dialect, len(self._columns), self._inputs.name
        if dialect.separator == _SPACE:
            blocks: Any = map(_transposed, batched(_cut_after_names(self._lines()), _BLOCK))
        else:
            blocks = _Splitter(self._lines(), dialect.separator).blocks(width)
        for numbers, rows in blocks:
            if numbers[0] < dialect.first_line or set(map(len, rows)) != {width}:
                fitted = []
                for number, cells in zip(numbers, rows, strict=True):
                    try:
                        if number >= dialect.first_line:
                            fitted.append((number, self._fitted(list(cells))))
                    except BadRow as error:
                        yield [error.skip(f"{name}, line {number}")]
                numbers, rows = _transposed(fitted)
            if rows:
                pairs = zip(self._columns, zip(*rows, strict=True), strict=True)
                is_regular = isinstance(numbers, range)
                columns = {own: self._cleaned(own, cells, is_regular) for own, cells in pairs}
                yield self._checked(Block(name, numbers, columns))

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
            and self._columns[at - 1] in self._numbers
            and (parts := _NUMBER_THEN_TEXT.fullmatch(cells[-1]))
        ):  # The separator after a number is missing.
            return self._fitted([*cells[:-1], parts[1], parts[2]])
        raise BadRow(f"it has {len(cells)} cells for {width} columns; check its quotes")

    def _is_bare(self, cells: list[str]) -> bool:
        """Whether a comma that ends the row can belong to its caption."""
        last = cells[len(self._columns) - 1]
        is_caption = self._caption == len(self._columns) - 1 and self._one_text_column
        return self._dialect.separator == "," and is_caption and last == _unquoted(last) != ""

    def _checked(self, block: Block) -> Sequence[Row | Skip]:
        """Without empty rows and the headers of joined files. A note or a total is a `Skip`."""
        columns, header = block.columns, self._dialect.header or []
        needed = [columns[name] for name in (self._image, *self._captions) if name in columns]
        if all(map(all, needed)) and not any(map(list.__contains__, columns.values(), header)):
            self._check_numbers(columns)
            return block
        found: list[Row | Skip] = []
        kept = []
        for (where, row), cells in zip(block, zip(*columns.values(), strict=True), strict=True):
            if not row or list(map(str.strip, cells)) == header:
                continue
            if row.keys().isdisjoint(self._captions) and not self._is_name(row.get(self._image)):
                found.append(Skip(None, where, "it has no picture's name and no caption"))
            else:
                found.append((where, row))
                kept.append(row)
        self._check_numbers({name: [row.get(name, "") for row in kept] for name in columns})
        return found

    def _cleaned(self, name: str, cells: Sequence[str], is_regular: bool) -> list[str]:
        """Without their quotes. Spaces are a caption's own, unless they pad every cell."""
        text = "\n".join(cells)
        if is_regular and '"' in text and '""' not in text:
            cells = text.replace('"', "").split("\n")
        elif '"' in text:
            cells = list(map(_unquoted, cells))
        if name in self._captions:
            cells = [cell.lstrip(" ") for cell in cells] if self._padded else cells
            cells = [cell.rstrip(" ") for cell in cells] if self._padded_behind else cells
            return ["" if cell.isspace() else cell for cell in cells]
        trimmed = list(map(str.strip, cells))
        if name == self._image and "#" in text:
            return [
                _CAPTION_NUMBER.sub("", cell) if self._are_numbered or names_picture(cell) else cell
                for cell in trimmed
            ]
        return trimmed

    def _is_name(self, cell: str | None) -> bool:
        return not self._by_suffix or names_picture(cell)

    def _check_numbers(self, columns: dict[str, list[str]]) -> None:
        """A column stays one of numbers while each would be written the same way again.

        A note, a total or a row of units must not decide that.
        """
        for name in list(self._numbers):
            is_id = name == self._roles.image_id
            if (_SHORT_WHOLES if is_id else _SHORT_NUMBERS).fullmatch("\n".join(columns[name])):
                continue
            texts = {cell for cell in set(columns[name]) if not self._is_number(name, cell)}
            rows = zip(columns[name], columns.get(self._image, repeat("")), strict=False)
            if texts and any(cell in texts and self._is_name(image) for cell, image in rows):
                self._numbers.discard(name)

    def _is_number(self, column: str, cell: str) -> bool:
        number = number_of(cell or "0")
        if isinstance(number, float):
            return column != self._roles.image_id or cell.endswith(".0")
        return isinstance(number, int)


def _transposed(pairs: list[tuple[int, list[str]]]) -> tuple[list[int], list[list[str]]]:
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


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
    return _unquoted(cell).strip()


def _nearly_all(cells: list[str], test: Callable[[str], Any]) -> bool:
    return bool(cells) and 10 * sum(bool(test(cell)) for cell in cells) >= 9 * len(cells)


def _is_padded(rows: list[list[str]], caption: int) -> bool:
    """Whether a space follows each separator. Converting a file may move it inside the quotes."""
    bare = [cells[caption] for cells in rows if _trimmed(cells[caption]) == cells[caption].strip()]
    later = [_unquoted(cell) for cells in rows for cell in cells[1:]]
    return any(
        _nearly_all([cell for cell in cells if cell.strip()], lambda cell: cell.startswith(" "))
        for cells in (bare, later)
    )


def _is_name_or_number(cell: str) -> bool:
    return names_picture(cell := _trimmed(cell)) or " " not in cell


def _has_captions(inputs: InputFiles) -> bool:
    head = inputs.text.head
    if head.startswith(("{", "[")):
        return json_tables.has_captions(inputs)
    is_likely = _CALLED_CAPTIONS.fullmatch(inputs.paths[0].name) or mentions_picture(head)
    if inputs.has_suffix(".txt") and not is_likely:
        return False  # a caption whose picture is missing, or notes
    return bool(_open(inputs))


def _open(inputs: InputFiles) -> list[Table]:
    return [Delimited(inputs, inputs.text.lines).table()]


FORMAT = InputFormat(
    ("csv", "tsv"),
    _open,
    _SUFFIXES,
    lambda inputs: is_text(inputs.text.head),  # Any text may be a table.
    has_captions=_has_captions,
)
