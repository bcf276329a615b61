"""Passes over the whole dataset, which run in the background, and their results as JSON."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from captiondb.audit.scanning import measure_all
from captiondb.audit.statistics import statistics
from captiondb.audit.verify import Damage
from captiondb.errors import CaptionDBError
from captiondb.store.base import Store
from captiondb.viewer.cards import Json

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
            raise CaptionDBError("The viewer has stopped, or its dataset has changed. Reload.")
        self.scanned += count


def find_statistics(store: Store, progress: Callable[[int], None]) -> Json:
    found = statistics(store, progress=progress)
    return found | {"damaged": damage_summary([Damage(**one) for one in found["damaged"]])}


def find_damage(store: Store, progress: Callable[[int], None]) -> Json:
    """By every checksum, those of images and extra fields too, which the statistics never read."""
    return damage_summary(measure_all(store, lambda valid: None, lambda image: None, progress))


def damage_summary(damaged: Sequence[Damage]) -> Json:
    return {"count": len(damaged), "positions": [one.position for one in damaged[:_LISTED_DAMAGE]]}
