"""JSON files with an object for each image or caption: BLIP's, LLaVA's and Karpathy's."""

from collections.abc import Iterator
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.base import Skip, Source
from captiondb.sources.documents import children_of, first_of, parsing, value_of, values_of
from captiondb.sources.formats.jsonl import as_row
from captiondb.sources.inputs import JSON_SUFFIXES, InputFiles, InputFormat, json_has_captions
from captiondb.sources.tables.records import InputRow, InputTable, read_table

_LISTS = ("images", "annotations", "data")
_MARKS = {"sentences": "karpathy", "conversations": "llava"}


def _list_name(document: dict[str, Any]) -> str | None:
    """The list of rows, in an object that wraps one."""
    names = [name for name in _LISTS if name in document] or list(document)[:20]
    lists = [name for name in names if first_of(document[name])]
    return lists[0] if len(lists) == 1 else None


def _rows(inputs: InputFiles, entries: list[Any]) -> Iterator[InputRow | Skip]:
    name = str(inputs.text)
    with parsing(inputs.text):
        for number, entry in enumerate(values_of(entries), 1):
            yield as_row(f"{name}, entry {number}", entry)


def _claims(inputs: InputFiles) -> bool:
    return isinstance(inputs.document, list | dict)


def _read(inputs: InputFiles) -> Source:
    entries, metadata = inputs.document, {}
    if not _claims(inputs):
        raise CaptionDBError(f"{inputs.name} is not a JSON list or object. Check --format.")
    with parsing(inputs.text):
        if isinstance(entries, dict):
            name = _list_name(entries)
            fields = {key: value_of(value) for key, value in entries.items() if key != name}
            entries, metadata = (children_of(entries[name]), fields) if name else ([fields], {})
        first = first_of(entries)
    format = next((format for mark, format in _MARKS.items() if mark in first), "json")
    return read_table(InputTable.of(inputs, format, _rows(inputs, entries), metadata=metadata))


FORMAT = InputFormat(
    ("json", "karpathy", "llava"), _read, JSON_SUFFIXES, _claims, has_captions=json_has_captions
)
