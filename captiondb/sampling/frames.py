"""Masks, weights and row numbers from pandas, which may have been sorted or filtered on the way."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import UsageError
from captiondb.sampling.keys import ID


def is_pandas(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas"


def in_row_order(given: Any, values: NDArray[Any], count: int, what: str) -> NDArray[Any]:
    """Put the `values` of a Series in the order of `to_dataframe()`, by its index."""
    if not (is_pandas(given) and hasattr(given, "index")):
        return values
    labels = np.asarray(given.index)
    are_rows = given.index.name != ID and labels.dtype.kind in "iu" and values.ndim == 1
    if not (are_rows and np.array_equal(np.sort(labels), np.arange(count))):
        raise UsageError(
            f"The index of this {what} is not that of the {count:,} rows of to_dataframe(), so it "
            "cannot be matched with the records. Take it from the whole frame, with its own index. "
            "To choose records from any frame, use reader.select_ids(df['image_id'])."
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
