"""JSON files with an object for each image or caption: BLIP's, LLaVA's and Karpathy's."""

from collections.abc import Iterator
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.base import Skip, Source
from captiondb.sources.documents import children_of, first_of, parsing, value_of, values_of
from captiondb.sources.formats.jsonl import as_row
from captiondb.sources.inputs import JSON_SUFFIXES, InputFiles, InputFormat, json_has_captions
from captiondb.sources.tables.cells import names_picture
from captiondb.sources.tables.columns import is_known
from captiondb.sources.tables.nested import root_of, shared_steps
from captiondb.sources.tables.records import InputTable, read_table
from captiondb.sources.tables.rows import InputRow

_LISTS = ("images", "annotations", "data")
_MARKS = {"sentences": "karpathy", "conversations": "llava"}


def _list_name(inputs: InputFiles, document: dict[str, Any]) -> str | None:
    """The list of rows, in an object that wraps one."""
    options = inputs.options
    lists = {name: first for name in list(document)[:50] if (first := first_of(document[name]))}
    if any(names_picture(value_of(document[n])) for n in list(document)[:50] if n not in lists):
        return None  # The object is itself a row.
    told = [name for name in (options.image_column, options.caption_column) if name]
    fitting = [
        name for name, first in lists.items() if all(root_of(t, first) in first for t in told)
    ]
    names = [name for name in fitting if name in _LISTS] or fitting or list(lists)
    if len(names) > 1:
        names = [name for name in names if any(is_known(key, options) for key in lists[name])]
    if len(names) > 1:
        raise CaptionDBError(
            f"{inputs.name} has several lists that may be the dataset (found: {', '.join(names)}). "
            f"Name the columns of one, as in --image-column {names[0]}.image --caption-column "
            f"{names[0]}.caption."
        )
    return names[0] if names else None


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
            options = inputs.options
            steps = shared_steps(options.image_column, options.caption_column)
            is_told = bool(steps) and (name := root_of(steps, entries)) in entries
            chosen = name if is_told else _list_name(inputs, entries)
            metadata = {key: value_of(value) for key, value in entries.items() if key != chosen}
            if chosen is None:
                entries, metadata = [metadata], {}
            elif is_told:
                entries = [{chosen: value_of(entries[chosen])}]
            else:
                entries = children_of(entries[chosen])
        first = first_of(entries)
    format = next((format for mark, format in _MARKS.items() if mark in first), "json")
    rows = _rows(inputs, entries)
    return read_table(InputTable.of(inputs, format, rows, count=len(entries), metadata=metadata))


FORMAT = InputFormat(
    ("json", "karpathy", "llava"), _read, JSON_SUFFIXES, _claims, has_captions=json_has_captions
)
