"""A JSON object from each image's name to its captions."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.base import Source
from captiondb.sources.columns import is_known, names_picture
from captiondb.sources.documents import first_of, parsing
from captiondb.sources.given import Format, Given
from captiondb.sources.table import Row, Table, read_table


def _rows(given: Given) -> Iterator[Row]:
    """A name that comes twice keeps both values. A plain parser would keep only the last."""
    outermost: list[tuple[str, Any]] = []

    def remember(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal outermost
        outermost = pairs
        return dict(pairs)

    with parsing(given.text):
        json.loads(given.text.utf8(), object_pairs_hook=remember, strict=False)
    for name, value in outermost:
        cells = value if isinstance(value, dict) else {"caption": value}
        yield f"{given.name}, {name}", {"image": name} | cells


def _claims(given: Given) -> bool:
    document = given.document
    if not isinstance(document, dict):
        return False
    names = list(islice(document, 20))
    if any(map(names_picture, names)):
        return True
    with parsing(given.text):  # Names may lack their suffix.
        wraps_a_list = any(len(first_of(document[name])) > 1 for name in names)
    return not wraps_a_list and not any(is_known(name, given.options) for name in names)


def _read(given: Given) -> Source:
    if not isinstance(given.document, dict):
        raise CaptionDBError(f"{given.name} is not a JSON object. Check --format.")
    return read_table(Table.of(given, "map", _rows(given)))


FORMAT = Format(_claims, _read)
