"""Records as a pandas DataFrame."""

from collections.abc import Iterable
from typing import Any

from captiondb.runtime.extras import require
from captiondb.store.base import Record

_COLUMNS = ["image_id", "captions", "width", "height", "original_size"]


def to_dataframe(records: Iterable[Record]) -> Any:
    """An extra field that has the name of a record's own gets `extra.` before it."""
    pandas = require("pandas", "pandas")
    rows = [
        {name: getattr(record, name) for name in _COLUMNS}
        | {
            f"extra.{name}" if name in _COLUMNS else name: value
            for name, value in record.extra.items()
        }
        for record in records
    ]
    return pandas.DataFrame(rows, columns=None if rows else _COLUMNS)
