"""Working out a text table's separator, header and width from its first lines."""

import re
from collections import Counter
from dataclasses import dataclass

from captiondb.sources.base import SourceOptions
from captiondb.sources.cells import split_rows, unquoted
from captiondb.sources.columns import is_known, names_picture
from captiondb.sources.fields import is_url

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 50  # rows
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # as Excel reads it
_MANY_WORDS = re.compile(r"(\S+\s+){3}\S")


@dataclass(frozen=True)
class Layout:
    separator: str
    columns: list[str]  # A column without a name is called by its number from 1.
    header: list[str] | None
    first_line: int  # of the data
    rows: list[list[str]]  # the first rows of data, with their quotes and spaces


def find_layout(lines: list[str], options: SourceOptions) -> Layout | None:
    """None if the lines are no table."""
    declared = _DECLARED.fullmatch(lines[0]) if lines else None
    tries = [_Try(lines, s, options) for s in (declared[1] if declared else _SEPARATORS)]
    best = max(tries, key=lambda attempt: attempt.score)
    if not any(best.score[:3]):
        spaced = _Try(lines, " ", options)
        if any(len(cells) > 1 and names_picture(cells[0]) for cells in spaced.plain):
            return spaced.layout(width=2)
    return best.layout() if any(best.score) else None


class _Try:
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
        self.score = (known > 1, sum(images), known, max(widths.values(), default=0))

    def _is_image(self, cell: str) -> bool:
        """A cell cut by the wrong separator may still end as a picture's name does."""
        others = set(_SEPARATORS) - {self.separator, ","}
        whole = not others.intersection(cell) and (self.separator != ";" or "," not in cell[:-200])
        return (names_picture(cell) and whole) or (is_url(cell) and not re.search(r"\s", cell))

    def _header(self) -> int | None:
        if any(self.known):
            return max(range(len(self.known)), key=lambda i: (self.known[i], i))
        wide = [i for i in range(len(self.known)) if self.filled[i] > 1]
        if not wide:
            return None
        row = wide[0] if self.first_image is None else wide[-1]
        is_data = any(cell.isdecimal() or _MANY_WORDS.match(cell) for cell in self.plain[row])
        return None if is_data else row

    def layout(self, width: int | None = None) -> Layout:
        header = self._header()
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
        return Layout(self.separator, list(columns), cells, line, self.raw[first:])

    def _is_data(self, cells: list[str]) -> bool:
        """Rather than a title."""
        if self.separator == " ":
            return names_picture(cells[0])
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
