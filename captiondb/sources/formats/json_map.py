"""A JSON object from each image's name to its captions."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.base import Source
from captiondb.sources.documents import first_of, parsing
from captiondb.sources.inputs import JSON_SUFFIXES, InputFiles, InputFormat, json_has_captions
from captiondb.sources.tables.cells import names_picture
from captiondb.sources.tables.chat import read_chat
from captiondb.sources.tables.columns import is_known
from captiondb.sources.tables.records import InputTable, read_table
from captiondb.sources.tables.rows import InputRow


def _rows(inputs: InputFiles) -> Iterator[InputRow]:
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


def _claims(inputs: InputFiles) -> bool:
    document = inputs.document
    if not isinstance(document, dict):
        return False
    names = list(islice(document, 20))
    if any(map(names_picture, names)):
        return True
    with parsing(inputs.text):  # Names may lack their suffix.
        firsts = [first_of(document[name]) for name in names]
    wraps_a_list = any(len(first) > 1 and not read_chat(first) for first in firsts)
    return not wraps_a_list and not any(is_known(name, inputs.options) for name in names)


def _read(inputs: InputFiles) -> Source:
    if not isinstance(inputs.document, dict):
        raise CaptionDBError(f"{inputs.name} is not a JSON object. Check --format.")
    return read_table(InputTable.of(inputs, "map", _rows(inputs)))


FORMAT = InputFormat(("map",), _read, JSON_SUFFIXES, _claims, has_captions=json_has_captions)
