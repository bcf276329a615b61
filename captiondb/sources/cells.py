"""Cutting lines into cells.

Python's `csv` cannot serve here. A caption that opens a quote and never closes it makes that module
swallow the rows that follow, and one that only starts with a quoted word loses its quotes.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator

from captiondb.sources.columns import names_picture

_INSIDE = r'[^"]*(?:""[^"]*)*'
_QUOTED = re.compile(rf' *"({_INSIDE})" *')
_OPENED = re.compile(rf' *"{_INSIDE}')
_CONTINUED = re.compile(_INSIDE)
_LONGEST_QUOTE = 1 << 24  # characters read ahead in search of its end


def unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell) if '"' in cell else None
    return quoted[1].replace('""', '"') if quoted else cell


def split_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number, and its cells with their quotes still on."""
    return iter(_Splitter(lines, separator))


class _Splitter:
    def __init__(self, lines: Iterable[str], separator: str) -> None:
        self._lines, self._separator = enumerate(lines, 1), separator
        self._ahead: deque[tuple[int, str]] = deque()
        self._closing = re.compile(rf'" *?(?={re.escape(separator)}|\Z)')

    def _next(self) -> tuple[int, str] | None:
        return self._ahead.popleft() if self._ahead else next(self._lines, None)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        while numbered := self._next():
            number, line = numbered
            yield number, self._cells(line) if '"' in line else line.split(self._separator)

    def _cells(self, text: str) -> list[str]:
        cells, start = [], 0
        while start <= len(text):
            opened = _OPENED.match(text, start)
            if opened and opened.end() == len(text) and (rest := self._rest_of_quote()):
                text += rest
                opened = _OPENED.match(text, start)
            closed = opened and self._closing.match(text, opened.end())
            end = closed.end() if closed else text.find(self._separator, start)
            end = len(text) if end < 0 else end
            cells.append(text[start:end])
            start = end + 1
        return cells

    def _rest_of_quote(self) -> str:
        """The lines up to a proper closing quote. If there is none, the quote was only text."""
        taken, size = [], 0
        while size < _LONGEST_QUOTE and (numbered := self._next()):
            taken.append(numbered)
            line = numbered[1]
            size += len(line) + 64
            inside = _CONTINUED.match(line)
            end = inside.end() if inside else 0
            if self._separator in line[:end] and self._is_row(line):
                break
            if end < len(line):
                if self._closing.match(line, end):
                    return "".join(f"\n{text}" for _, text in taken)
                break
        self._ahead.extendleft(reversed(taken))
        return ""

    def _is_row(self, line: str) -> bool:
        return any(map(names_picture, line.partition('"')[0].split(self._separator)))
