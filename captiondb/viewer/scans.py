"""Statistics and duplicates: passes over the whole dataset, in the background, as the page's JSON.

Their modules are imported on use: they may have kernels to compile, and the first page needs none.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from captiondb.errors import CaptionDBError
from captiondb.store.base import Store
from captiondb.viewer.cards import Json, cards

Result = TypeVar("Result")

_MOMENT = 0.25  # seconds

_LISTED_DAMAGE = 20


class BackgroundScan(Generic[Result]):
    """Runs `work` once, on a thread of its own, when a page first asks for the result.

    `work` is given a function to call with the number of records that it has just done.
    """

    def __init__(self, work: Callable[[Callable[[int], None]], Result]) -> None:
        self.scanned = 0
        self._work, self._stopped = work, False
        self._future: Future[Result] | None = None
        self._lock = threading.Lock()

    def result(self) -> Result | None:
        """None if it is not there after a moment. After a failure, the next call starts again."""
        with self._lock:
            if self._future is None:
                self.scanned, self._future = 0, Future()
                threading.Thread(target=self._run, args=[self._future], daemon=False).start()
            future = self._future
        if not wait([future], _MOMENT).done:
            return None
        with self._lock:
            if future.exception() and future is self._future:
                self._future = None
        return future.result()

    def stop(self) -> None:
        self._stopped = True

    def _run(self, future: Future[Result]) -> None:
        try:
            future.set_result(self._work(self._progress))
        except Exception as error:
            future.set_exception(error)

    def _progress(self, count: int) -> None:
        if self._stopped:
            raise CaptionDBError("The viewer has stopped.")
        self.scanned += count


class DuplicateGroups(NamedTuple):
    """The positions in each group of duplicates, kept so that the page can be turned."""

    positions: list[list[int]]
    surplus: int  # all but the first of each group
    damaged: Json


def find_statistics(store: Store, progress: Callable[[int], None]) -> Json:
    from captiondb.audit.statistics import statistics

    found = statistics(store, progress=progress)
    return found | {"damaged": _damage([damage["position"] for damage in found["damaged"]])}


def find_groups(store: Store, progress: Callable[[int], None]) -> DuplicateGroups:
    from captiondb.audit.duplicates import find_duplicates

    found = find_duplicates(store, progress=progress)
    positions = [[member.position for member in group] for group in found.groups]
    damaged = _damage([damage.position for damage in found.damaged[0]])
    return DuplicateGroups(positions, sum(map(len, positions)) - len(positions), damaged)


def shown_groups(store: Store, groups: DuplicateGroups, numbers: range, members: range) -> Json:
    """Some members of some groups, from one batch of reads."""
    chosen = groups.positions[numbers.start : numbers.stop]
    parts = [group[members.start : members.stop] for group in chosen]
    read = iter(cards(store, [position for part in parts for position in part]))
    return {
        "count": len(groups.positions),
        "surplus": groups.surplus,
        "damaged": groups.damaged,
        "groups": [
            {"size": len(group), "cards": list(islice(read, len(part)))}
            for group, part in zip(chosen, parts, strict=True)
        ],
    }


def _damage(positions: Sequence[int]) -> Json:
    return {"count": len(positions), "positions": positions[:_LISTED_DAMAGE]}
