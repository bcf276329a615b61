"""JSON Lines: one object, or one list of cells, on each line."""

from collections.abc import Iterator
from typing import Any

from captiondb.sources.base import Skip, Source
from captiondb.sources.documents import loads
from captiondb.sources.inputs import (
    JSON_SUFFIXES,
    LINES_SUFFIXES,
    InputFiles,
    InputFormat,
    json_has_captions,
)
from captiondb.sources.tables.records import InputTable, read_table
from captiondb.sources.tables.rows import InputRow


def as_row(where: str, value: Any) -> InputRow | Skip:
    if isinstance(value, list):
        return where, {str(number): cell for number, cell in enumerate(value, 1)}
    if isinstance(value, dict):
        return where, value
    return Skip(None, where, f"it is {value!r:.40}, not a JSON object")


def _rows(inputs: InputFiles) -> Iterator[InputRow | Skip]:
    name = str(inputs.text)
    for number, line in enumerate(inputs.text.lines(), 1):
        if line := line.strip():
            where = f"{name}, line {number}"
            try:
                yield as_row(where, loads(line.removesuffix(",")))
            except RecursionError:
                yield Skip(None, where, "it is nested too deeply")
            except ValueError as error:
                yield Skip(None, where, f"it is not valid JSON: {getattr(error, 'msg', error)}")


def table(inputs: InputFiles) -> InputTable:
    return InputTable.of(inputs, "jsonl", _rows(inputs))


def _claims(inputs: InputFiles) -> bool:
    head = inputs.text.head
    first, _, rest = head.replace("\r", "\n").partition("\n")
    by_name = inputs.has_suffix(*LINES_SUFFIXES)
    if not head.startswith(("{", "[")):
        return by_name
    if by_name and first.startswith('{"'):
        return True
    try:
        loads(first)
    except (ValueError, RecursionError):
        return False
    return bool(rest.strip())


def _read(inputs: InputFiles) -> Source:
    return read_table(table(inputs))


FORMAT = InputFormat(("jsonl",), _read, JSON_SUFFIXES, _claims, has_captions=json_has_captions)
