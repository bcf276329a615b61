"""Records as a pandas DataFrame, and masks, weights and rows from one, which may be reordered."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import UsageError
from captiondb.runtime.environment import require, without_collections
from captiondb.sampling.keys import ID
from captiondb.sampling.selection import Selection, array_hash
from captiondb.store.base import Record

_ROWS = "captiondb.rows"

# With their types, where pandas need not find those out.
_COLUMNS = {
    "image_id": None,
    "captions": object,
    "width": int,
    "height": int,
    "original_size": object,
}


def to_dataframe(runs: Iterable[list[Record]]) -> Any:
    """An extra field that has the name of a record's own gets `extra.` before it."""
    pandas = require("pandas", "pandas")
    columns: dict[str, Any] = {name: [] for name in _COLUMNS}
    extras = []
    with without_collections():
        for records in runs:
            for name, values in columns.items():
                values += map(attrgetter(name), records)
            extras += [record.extra for record in records]
        for name, kind in _COLUMNS.items():
            columns[name] = np.fromiter(columns[name], kind) if kind else columns[name]
        for name in dict.fromkeys(chain.from_iterable(extras)):
            values = [extra.get(name, np.nan) for extra in extras]
            columns[f"extra.{name}" if name in _COLUMNS else name] = values
        return pandas.DataFrame(columns)


def is_pandas(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas"


def marked(frame: Any, selection: Selection) -> Any:
    """Note whose rows these are. pandas passes that on to the frame's columns and masks."""
    frame.attrs[_ROWS] = array_hash(selection.positions())
    return frame


def in_row_order(given: Any, values: NDArray[Any], selection: Selection, what: str) -> NDArray[Any]:
    """Put the `values` of a Series in the order of `to_dataframe()`, by its index."""
    if not (is_pandas(given) and hasattr(given, "index")):
        return values
    labels, count = np.asarray(given.index), selection.count
    is_own = given.attrs.get(_ROWS) in (None, array_hash(selection.positions()))
    are_rows = given.index.name != ID and labels.dtype.kind in "iu" and values.ndim == 1
    if not (is_own and are_rows and np.array_equal(np.sort(labels), np.arange(count))):
        raise UsageError(
            f"The index of this {what} is not that of the {count:,} rows of this reader's "
            "to_dataframe(), so it cannot be matched with the records. Take it from that whole "
            "frame. To choose records from any frame, use reader.select_ids(df['image_id'])."
        )
    return values[np.argsort(labels)]


def check_row_numbers(given: Any, *, counts_rows: bool) -> None:
    """Refuse what `select` would take for the wrong records."""
    if not is_pandas(given):
        return
    if getattr(given, "name", None) == ID:
        raise UsageError("select takes row numbers, and these are ids. Use reader.select_ids.")
    if not counts_rows:
        raise UsageError(
            "With shuffle=True, or in a weighted view, select counts in the epoch's order and not "
            "in the rows of to_dataframe(). Use reader.select_ids(df['image_id']) or a mask."
        )
