"""A text table's separator, header and width, from its first lines, and its lines cut into cells.

Python's `csv` cannot serve here. A caption that opens a quote and never closes it makes that module
swallow the rows that follow, and one that only starts with a quoted word loses its quotes.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from captiondb.sources.base import SourceOptions
from captiondb.sources.finding.names import PICTURES
from captiondb.sources.tables.cells import names_picture
from captiondb.sources.tables.columns import is_known
from captiondb.sources.tables.fields import is_base64, is_url

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 50  # rows
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # as Excel reads it
_MANY_WORDS = re.compile(r"(\S+\s+){3}\S")
_INSIDE = r'[^"]*(?:""[^"]*)*'
_QUOTED = re.compile(rf' *"({_INSIDE})" *')
_OPENED = re.compile(rf' *"{_INSIDE}')
_CONTINUED = re.compile(_INSIDE)
_LONGEST_QUOTE = 1 << 24  # characters read ahead in search of its end
# With no separator of its own: `my dog.jpg : A dog`, or `1000268201_693b A child`.
_MARK = r"(?:\s*(:+|=>?|-+>?|[\u2013\u2014\uff1a])\s*|\s+)"
_PICTURE_FIRST = re.compile(
    rf"\s*(.+?(?:{'|'.join(map(re.escape, PICTURES))})(?:\.\d+)?(?:#[\w#]+)?\"?){_MARK}(.*)", re.I
)
_ID_FIRST = re.compile(rf"\s*((?=[^\s:]*\d)[\w./-]*\w)(?![\w.-]){_MARK}(.*)")
SPACE = " "  # stands for whatever follows a name in such lines


def unquoted(cell: str) -> str:
    if '"' not in cell:
        return cell
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def split_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number, and its cells with their quotes still on."""
    return _cut_after_names(lines) if separator == SPACE else iter(_Splitter(lines, separator))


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
        self._lines, self._separator = enumerate(lines, 1), separator
        self._ahead: deque[tuple[int, str]] = deque()
        self._closing = re.compile(rf'" *?(?={re.escape(separator)}|\Z)')
        self._is_quoted = False  # whether some cell has shown that the writer quotes properly

    def _next(self) -> tuple[int, str] | None:
        return self._ahead.popleft() if self._ahead else next(self._lines, None)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while numbered := self._next():
            number, line = numbered
            yield number, self._cells(line) if '"' in line else line.split(self._separator)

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
        while size < _LONGEST_QUOTE and (numbered := self._next()):
            taken.append(numbered)
            line = numbered[1]
            size += len(line) + 64
            inside = _CONTINUED.match(line)
            if (end := inside.end() if inside else 0) < len(line):
                rows = [self._is_row(text) for _, text in taken if text.strip()]
                is_stray = all(rows) and (len(rows) > 1 or line[end - 1 : end].isdigit())
                if self._closing.match(line, end) and (self._is_quoted or not is_stray):
                    return "".join(f"\n{text}" for _, text in taken)
                break
        self._ahead.extendleft(reversed(taken))
        return ""

    def _is_row(self, line: str) -> bool:
        cells = line.partition('"')[0].split(self._separator)
        return len(cells) > 1 and any(names_picture(c) and " " not in c.strip() for c in cells)


@dataclass(frozen=True)
class Dialect:
    """How a text table is written."""

    separator: str
    columns: list[str]  # A column without a name is called by its number from 1.
    header: list[str] | None
    first_line: int  # of the data
    rows: list[list[str]]  # the first rows of data, with their quotes and spaces


def find_dialect(lines: list[str], options: SourceOptions) -> Dialect | None:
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
        spaced = _Candidate(lines, SPACE, options)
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
            for number, cells in split_rows(lines, separator)
            if any(plain := [unquoted(cell).strip() for cell in cells])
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
        is_data = any(cell.isdecimal() or _MANY_WORDS.match(cell) for cell in self.plain[row])
        return None if is_data else row

    def dialect(self, width: int | None = None) -> Dialect:
        header = None if self.separator == SPACE else self._header()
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
        return Dialect(self.separator, list(columns), cells, line, self.raw[first:])

    def _is_data(self, cells: list[str]) -> bool:
        """Rather than a title."""
        if self.separator == SPACE:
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
