"""From counts of whole numbers to a summary and a histogram."""

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import accumulate, count, pairwise
from typing import Any

_MOST_BINS = 12
_TAIL = 200  # One value in so many, at either end, may share a wider bin.


def distribution(counts: Counter[int], per_unit: int = 1) -> dict[str, Any] | None:
    """`min`, `median`, `mean`, `max` and `histogram`, or None if nothing was counted.

    A bin is `{"low", "high", "count"}`, and includes both ends. The bins leave no gap. Values are
    divided by `per_unit`.
    """
    if not counts:
        return None
    values = sorted(counts)
    below = [0, *accumulate(counts[value] for value in values)]
    total = below[-1]

    def ranked(rank: int) -> int:
        return values[bisect_right(below, rank) - 1]

    def scaled(value: float) -> float:
        return value if per_unit == 1 else value / per_unit

    inner = _edges(ranked(total // _TAIL), ranked(total - 1 - total // _TAIL))
    return {
        "min": scaled(values[0]),
        "median": scaled((ranked((total - 1) // 2) + ranked(total // 2)) / 2),
        "mean": scaled(sum(value * number for value, number in counts.items()) / total),
        "max": scaled(values[-1]),
        "histogram": [
            {
                "low": scaled(low),
                "high": scaled(end - 1),
                "count": below[bisect_left(values, end)] - below[bisect_left(values, low)],
            }
            for low, end in pairwise([values[0], *inner, values[-1] + 1])
        ],
    }


def _edges(low: int, high: int) -> range:
    """Round numbers above `low` and up to `high`, at which bins start."""
    steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    step = next(step for step in steps if high // step - low // step < _MOST_BINS)
    return range((low // step + 1) * step, high + 1, step)
