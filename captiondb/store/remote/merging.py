"""Which byte ranges of a file to fetch together. A pure function."""

from collections.abc import Sequence
from itertools import pairwise

_NODE = 32  # bytes between neighbours in a page: LMDB's own, and the key
_WASTE = 0.08  # of what is wanted
_LONGEST = 8 << 20  # Several requests at once are quicker than one.


def merged(spans: Sequence[tuple[int, int]], page: int) -> list[tuple[int, int]]:
    """Fewer `(start, stop)` that cover these sorted ones, and little else.

    The padding between neighbours is nobody else's, so fetching it cannot make an epoch longer than
    the file. Other gaps are closed, smallest first, while they add up to a small share.
    """
    budget = _WASTE * sum(stop - start for start, stop in spans)
    gaps = []
    for (start, stop), (next_start, next_stop) in pairwise(spans):
        own_pages = min(stop - start, next_stop - next_start) > page // 2
        gaps.append(0 if next_start - stop < (page if own_pages else _NODE) else next_start - stop)
    closed = set()
    for number in sorted(range(len(gaps)), key=gaps.__getitem__):
        if (budget := budget - gaps[number]) < 0:
            break
        closed.add(number)
    runs: list[tuple[int, int]] = []
    for number, (start, stop) in enumerate(spans):
        if number - 1 in closed and stop - runs[-1][0] <= _LONGEST:
            runs[-1] = runs[-1][0], max(stop, runs[-1][1])
        else:
            runs.append((start, stop))
    return runs
