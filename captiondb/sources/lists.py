"""JSON files with an object for each image or caption: BLIP's, LLaVA's and Karpathy's."""

from collections.abc import Iterator
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.base import Skip, Source
from captiondb.sources.documents import first_of, parsing, pieces_of, value_of, values_of
from captiondb.sources.given import Format, Given
from captiondb.sources.jsonl import as_row
from captiondb.sources.table import Row, Table, read_table

_LISTS = ("images", "annotations", "data")
_MARKS = {"sentences": "karpathy", "conversations": "llava"}


def _list_name(document: dict[str, Any]) -> str | None:
    """The list of rows, in an object that wraps one."""
    names = [name for name in _LISTS if name in document] or list(document)[:20]
    lists = [name for name in names if first_of(document[name])]
    return lists[0] if len(lists) == 1 else None


def _rows(given: Given, entries: list[Any]) -> Iterator[Row | Skip]:
    name = str(given.text)
    with parsing(given.text):
        for number, entry in enumerate(values_of(entries), 1):
            yield as_row(f"{name}, entry {number}", entry)


def _claims(given: Given) -> bool:
    return isinstance(given.document, list | dict)


def _read(given: Given) -> Source:
    entries, metadata = given.document, {}
    if not _claims(given):
        raise CaptionDBError(f"{given.name} is not a JSON list or object. Check --format.")
    with parsing(given.text):
        if isinstance(entries, dict):
            name = _list_name(entries)
            fields = {key: value_of(value) for key, value in entries.items() if key != name}
            entries, metadata = (pieces_of(entries[name]), fields) if name else ([fields], {})
        first = first_of(entries)
    format = next((format for mark, format in _MARKS.items() if mark in first), "json")
    return read_table(Table.of(given, format, _rows(given, entries), metadata=metadata))


FORMAT = Format(_claims, _read)
