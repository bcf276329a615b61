"""What `stats --join` says of each column. It reads no array."""

import math
from array import array
from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from captiondb.sampling.joined import columns_of
from captiondb.store.base import DamagedRecord, Store, each_or_damage
from captiondb.store.columns import CAPTIONS, JSON

_BINS, _COMMONEST = 10, 10
_MOST_COUNTED = 100_000  # distinct texts of one column


def column_statistics(store: Store) -> dict[str, dict[str, Any]]:
    """By name: `type`, the spread of its `numbers`, and its `commonest` texts and truth values."""
    columns = columns_of(store)
    names = [name for name, one in columns.items() if one.kind == JSON and name != CAPTIONS]
    numbers = {name: array("d") for name in columns}
    texts: dict[str, Counter[str | bool]] = {name: Counter() for name in columns}
    for run in store.scan(partial(each_or_damage, store.records)) if names else ():
        for record in run:
            for name in () if isinstance(record, DamagedRecord) else names:
                _count(record.extra[name], numbers[name], texts[name])  # type: ignore[union-attr]
    return {
        name: {
            "type": column.type,
            "per_caption": column.per_caption,
            "numbers": _spread(np.array(numbers[name])),
            "commonest": [
                {"value": value, "count": count}
                for value, count in texts[name].most_common(_COMMONEST)
            ],
        }
        for name, column in columns.items()
    }


def _count(value: Any, numbers: "array[float]", texts: Counter[str | bool]) -> None:
    for one in value if isinstance(value, list) else [value]:
        if isinstance(one, str | bool):
            if one in texts or len(texts) < _MOST_COUNTED:
                texts[one] += 1
        elif isinstance(one, int | float) and abs(one) < 1e300 and not math.isnan(one):
            numbers.append(one)


def _spread(values: np.ndarray) -> dict[str, Any] | None:
    """In the form of `statistics.distribution`, but a bin ends before its `high`."""
    if not len(values):
        return None
    low, high = float(values.min()), float(values.max())
    edges = np.unique(np.linspace(low, high, _BINS + 1)) if low < high else np.array([low, high])
    bins = zip(edges.tolist(), edges[1:].tolist(), np.histogram(values, edges)[0], strict=False)
    return {
        "min": low,
        "median": float(np.median(values)),
        "mean": float(values.mean()),
        "max": high,
        "histogram": [{"low": a, "high": b, "count": int(count)} for a, b, count in bins],
    }
