"""A JSON object with a value for each column, as pandas' `to_json()` and `to_dict` write it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.base import Source
from captiondb.sources.documents import children_of, parsing, start_of, value_of, values_of
from captiondb.sources.inputs import JSON_SUFFIXES, InputFiles, InputFormat, json_has_captions
from captiondb.sources.tables.cells import names_picture
from captiondb.sources.tables.columns import is_known
from captiondb.sources.tables.records import InputTable, read_table
from captiondb.sources.tables.rows import InputRow

_MOST_COLUMNS = 500


def _is_split_layout(document: Any) -> bool:
    """pandas' `orient="split"`: the names of the columns, and a list of cells for each row."""
    if not isinstance(document, dict) or document.keys() - {"index"} != {"columns", "data"}:
        return False
    return all(start_of(value).startswith("[") for value in document.values())


def _columns(inputs: InputFiles) -> dict[str, Any]:
    """Lists of cells, or objects from a row's label to its cell. Empty for any other layout."""
    document, options = inputs.document, inputs.options
    if not isinstance(document, dict) or len(document) > _MOST_COLUMNS:
        return {}
    starts = {name: start_of(value) for name, value in document.items()}
    if any(map(names_picture, document)) or any(s.startswith("[{") for s in starts.values()):
        return {}
    columns = {n: children_of(document[n]) for n, start in starts.items() if start[0] in "[{"}
    longest = max(columns.values(), key=len, default=None)
    columns = {name: cells for name, cells in columns.items() if _go_together(cells, longest)}
    if not longest or any(names_picture(value_of(document[n])) for n in document.keys() - columns):
        return {}
    labels = list(islice(longest, 20)) if isinstance(longest, dict) else []
    if any(map(names_picture, labels)):
        return columns
    if len(columns) < 2 or any(is_known(label, options) for label in labels):
        return {}
    firsts = (next(iter(c.values() if isinstance(c, dict) else c)) for c in columns.values())
    is_named = any(is_known(name, options) for name in columns)
    return columns if is_named or any(map(names_picture, map(value_of, firsts))) else {}


def _go_together(cells: Any, longest: Any) -> bool:
    if isinstance(cells, dict) and isinstance(longest, dict):
        return bool(cells) and cells.keys() <= longest.keys()
    return type(cells) is type(longest) and len(cells) == len(longest)


def _rows(inputs: InputFiles, columns: dict[str, Any]) -> Iterator[InputRow]:
    longest = max(columns.values(), key=len)
    with parsing(inputs.text):
        if isinstance(longest, dict):
            index = {} if all(map(str.isdecimal, longest)) else {"index": list(longest)}
            columns = index | {n: list(map(cells.get, longest)) for n, cells in columns.items()}
        for number, cells in enumerate(zip(*columns.values(), strict=True), 1):
            yield (
                f"{inputs.name}, row {number}",
                dict(zip(columns, map(value_of, cells), strict=True)),
            )


def _split_rows(inputs: InputFiles) -> Iterator[InputRow]:
    with parsing(inputs.text):
        names = list(map(str, value_of(inputs.document["columns"])))
        for number, cells in enumerate(values_of(children_of(inputs.document["data"])), 1):
            if not isinstance(cells, list) or len(cells) != len(names):
                raise ValueError(f"row {number} does not have a cell for each column")
            yield f"{inputs.name}, row {number}", dict(zip(names, cells, strict=True))


def _claims(inputs: InputFiles) -> bool:
    with parsing(inputs.text):
        return _is_split_layout(inputs.document) or bool(_columns(inputs))


def _read(inputs: InputFiles) -> Source:
    if _is_split_layout(inputs.document):
        return read_table(InputTable.of(inputs, "columns", _split_rows(inputs), has_schema=True))
    with parsing(inputs.text):
        if not (columns := _columns(inputs)):
            raise CaptionDBError(f"{inputs.name} is not a JSON object of columns. Check --format.")
        metadata = {n: value_of(value) for n, value in inputs.document.items() if n not in columns}
    rows = _rows(inputs, columns)
    return read_table(InputTable.of(inputs, "columns", rows, has_schema=True, metadata=metadata))


FORMAT = InputFormat(("columns",), _read, JSON_SUFFIXES, _claims, has_captions=json_has_captions)
