"""A pass over the whole dataset, which runs in the background once a page asks for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from captiondb.errors import CaptionDBError

Result = TypeVar("Result")

_MOMENT = 0.25  # seconds


class Job(Generic[Result]):
    """`work` is given a function to call with the number of records that it has just done."""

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
