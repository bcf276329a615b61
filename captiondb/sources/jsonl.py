"""JSON Lines: one object, or one list of cells, on each line."""

from collections.abc import Iterator
from typing import Any

from captiondb.sources.base import Skip, Source
from captiondb.sources.documents import loads
from captiondb.sources.given import Format, Given
from captiondb.sources.table import Row, Table, read_table


def as_row(where: str, value: Any) -> Row | Skip:
    if isinstance(value, list):
        return where, {str(number): cell for number, cell in enumerate(value, 1)}
    if isinstance(value, dict):
        return where, value
    return Skip(None, where, f"it is {value!r:.40}, not a JSON object")


def _rows(given: Given) -> Iterator[Row | Skip]:
    name = str(given.text)
    for number, line in enumerate(given.text.lines(), 1):
        if line := line.strip():
            where = f"{name}, line {number}"
            try:
                yield as_row(where, loads(line.removesuffix(",")))
            except RecursionError:
                yield Skip(None, where, "it is nested too deeply")
            except ValueError as error:
                yield Skip(None, where, f"it is not valid JSON: {getattr(error, 'msg', error)}")


def table(given: Given) -> Table:
    return Table.of(given, "jsonl", _rows(given))


def claims(given: Given) -> bool:
    head = given.text.head
    first, _, rest = head.replace("\r", "\n").partition("\n")
    by_name = given.has_suffix(".jsonl", ".ndjson")
    if not head.startswith(("{", "[")):
        return by_name
    if by_name and first.startswith('{"'):
        return True
    try:
        loads(first)
    except (ValueError, RecursionError):
        return False
    return bool(rest.strip())


def _read(given: Given) -> Source:
    return read_table(table(given))


FORMAT = Format(claims, _read)
