"""JSON in all its layouts: a row on each line, a list of rows, an object of columns, an object from
names to captions, COCO's, and any of those under a key for each split."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.runtime.messages import logger
from captiondb.sources import splits
from captiondb.sources.base import Row, Skip
from captiondb.sources.cells import names_picture
from captiondb.sources.chat import read_chat
from captiondb.sources.formats import coco
from captiondb.sources.names import mentions_picture
from captiondb.sources.nested import root_of, shared_steps
from captiondb.sources.roles import is_known
from captiondb.sources.spec import InputFiles, InputFormat, Table
from captiondb.sources.text import (
    children_of,
    first_of,
    json_of,
    loads,
    parsing,
    start_of,
    value_of,
    values_of,
)

_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".jl")
_JSON_MARKS = re.compile(r'"(image_id|captions?|file_name|conversations|messages)"|/9j/|iVBORw0K')
_ROW_MARKS = re.compile(r'"(images?|img|text|txt|prompt|response)"\s*:')  # Settings have them too.
_LISTS = ("images", "annotations", "data")
_MARKS = {"sentences": "karpathy", "conversations": "llava"}
_MOST_COLUMNS = 500
_MOST_KEYS = 50
# A list of rows or an object, but not the captions of an image called `train_1`.
_TABLE = re.compile(r'\[[\[{]|\{"(?!(?:caption|text)":")')


def _open(inputs: InputFiles) -> list[Table]:
    told = inputs.options.format if inputs.options.format in FORMAT.names else None
    if told == "jsonl" or (told is None and _is_lines(inputs)):
        return [inputs.table("jsonl", partial(_line_rows, inputs))]
    if not isinstance(inputs.document, list | dict):
        raise CaptionDBError(f"{inputs.name} is not a JSON list or object. Check --format.")
    with parsing(inputs.text):
        if told in (None, "splits") and (keys := _split_keys(inputs)):
            return _split_tables(inputs, keys)
        if told == "splits":
            raise CaptionDBError(f"{inputs.name} has no key such as 'train'. Check --format.")
        return [_table(inputs, told)]


def _table(inputs: InputFiles, told: str | None) -> Table:
    if told in (None, "columns") and (table := _column_table(inputs)):
        return table
    if told == "coco" or (told is None and coco.is_coco(inputs)):
        return coco.table_of(inputs)
    if isinstance(inputs.document, dict) and (told == "map" or (told is None and _is_map(inputs))):
        return inputs.table("map", partial(_map_rows, inputs))
    if told in ("columns", "map"):
        raise CaptionDBError(f"{inputs.name} is not in the format {told}. Check --format.")
    return _list_table(inputs)


def _is_lines(inputs: InputFiles) -> bool:
    head = inputs.text.head
    first, _, rest = head.replace("\r", "\n").partition("\n")
    by_name = inputs.has_suffix(*_LINES_SUFFIXES)
    if not head.startswith(("{", "[")):
        return by_name
    if by_name and first.startswith('{"'):
        return True
    try:
        loads(first)
    except (ValueError, RecursionError):
        return False
    return bool(rest.strip())


def _as_row(where: str, value: Any) -> Row | Skip:
    if isinstance(value, list):
        return where, {str(number): cell for number, cell in enumerate(value, 1)}
    if isinstance(value, dict):
        return where, value
    return Skip(None, where, f"it is {value!r:.40}, not a JSON object")


def _line_rows(inputs: InputFiles) -> Iterator[Row | Skip]:
    name = str(inputs.text)
    for number, line in enumerate(inputs.text.lines(), 1):
        if line := line.strip():
            where = f"{name}, line {number}"
            try:
                yield _as_row(where, loads(line.removesuffix(",")))
            except RecursionError:
                yield Skip(None, where, "it is nested too deeply")
            except ValueError as error:
                yield Skip(None, where, f"it is not valid JSON: {getattr(error, 'msg', error)}")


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


def _list_rows(inputs: InputFiles, entries: list[Any]) -> Iterator[Row | Skip]:
    name = str(inputs.text)
    with parsing(inputs.text):
        for number, entry in enumerate(values_of(entries), 1):
            yield _as_row(f"{name}, entry {number}", entry)


def _list_table(inputs: InputFiles) -> Table:
    entries, metadata, options = inputs.document, {}, inputs.options
    if isinstance(entries, dict):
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
    rows = partial(_list_rows, inputs, entries)
    return inputs.table(format, rows, count=len(entries), metadata=metadata)


def _is_map(inputs: InputFiles) -> bool:
    names = list(islice(inputs.document, 20))
    if any(map(names_picture, names)):
        return True
    firsts = [first_of(inputs.document[name]) for name in names]  # Names may lack their suffix.
    wraps_a_list = any(len(first) > 1 and not read_chat(first) for first in firsts)
    return not wraps_a_list and not any(is_known(name, inputs.options) for name in names)


def _map_rows(inputs: InputFiles) -> Iterator[Row]:
    """A name that comes twice keeps both values. A plain parser would keep only the last."""
    outermost: list[tuple[str, Any]] = []

    def remember(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal outermost
        outermost = pairs
        return dict(pairs)

    with parsing(inputs.text):
        json.loads(inputs.json(), object_pairs_hook=remember, strict=False)
    for name, value in outermost:
        cells = value if isinstance(value, dict) else {"caption": value}
        # pandas numbers the rows of `to_json(orient="index")`.
        is_number = name.isdecimal() and any(map(names_picture, cells.values())) and cells is value
        yield f"{inputs.name}, {name}", cells if is_number else {"image": name} | cells


def _column_table(inputs: InputFiles) -> Table | None:
    """As pandas' `to_json()` and `to_dict` write it."""
    document = inputs.document
    if not isinstance(document, dict) or len(document) > _MOST_COLUMNS:
        return None
    # With `orient="split"`, it has the names of the columns, and a list of cells for each row.
    is_listed = document.keys() - {"index"} == {"columns", "data"}
    if is_listed and all(start_of(value).startswith("[") for value in document.values()):
        return inputs.table("columns", partial(_listed_rows, inputs), has_schema=True)
    if not (columns := _columns(inputs)):
        return None
    metadata = {name: value_of(value) for name, value in document.items() if name not in columns}
    rows = partial(_column_rows, inputs, columns)
    return inputs.table("columns", rows, has_schema=True, metadata=metadata)


def _columns(inputs: InputFiles) -> dict[str, Any]:
    """Lists of cells, or objects from a row's label to its cell. Empty for any other layout."""
    document, options = inputs.document, inputs.options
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


def _column_rows(inputs: InputFiles, columns: dict[str, Any]) -> Iterator[Row]:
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


def _listed_rows(inputs: InputFiles) -> Iterator[Row]:
    with parsing(inputs.text):
        names = list(map(str, value_of(inputs.document["columns"])))
        for number, cells in enumerate(values_of(children_of(inputs.document["data"])), 1):
            if not isinstance(cells, list) or len(cells) != len(names):
                raise ValueError(f"row {number} does not have a cell for each column")
            yield f"{inputs.name}, row {number}", dict(zip(names, cells, strict=True))


def _split_keys(inputs: InputFiles) -> list[str]:
    document, options = inputs.document, inputs.options
    # COCO's layout may list the ids of each split beside its `images`.
    if not isinstance(document, dict) or len(document) > _MOST_KEYS or "images" in document:
        return []
    if any(map(names_picture, document)) or shared_steps(
        options.image_column, options.caption_column
    ):
        return []
    return [
        key
        for key, value in document.items()
        if splits.split_in(key, options.split) and _TABLE.match(start_of(value))
    ]


def _split_tables(inputs: InputFiles, keys: list[str]) -> list[Table]:
    document, split = inputs.document, inputs.options.split
    chosen = splits.choose_files(inputs.name, splits.splits_of(keys, split), split)
    others = (key for key, value in document.items() if _TABLE.match(start_of(value)))
    if unread := [key for key in others if key not in chosen]:
        logger.info("Keys of {} not read: {}.", inputs.name, ", ".join(unread))
    parts = (replace(inputs, split=own, part=json_of(document[key])) for key, own in chosen.items())
    return [replace(_table(part, None), format="splits") for part in parts]


def _claims(inputs: InputFiles) -> bool:
    return _is_lines(inputs) or isinstance(inputs.document, list | dict)


def has_captions(inputs: InputFiles) -> bool:
    head, options = inputs.text.head, inputs.options
    is_row = inputs.has_suffix(*_LINES_SUFFIXES) and _ROW_MARKS.search(head)
    told = ",".join(filter(None, (options.image_column, options.caption_column, options.id_column)))
    is_told = told and any(f'"{step}"'.lower() in head.lower() for step in re.split("[.,]", told))
    return bool(is_row or is_told or mentions_picture(head) or _JSON_MARKS.search(head))


FORMAT = InputFormat(
    ("json", "jsonl", "karpathy", "llava", "map", "columns", "splits", "coco"),
    _open,
    (".json", *_LINES_SUFFIXES),
    _claims,
    has_captions=has_captions,
)
