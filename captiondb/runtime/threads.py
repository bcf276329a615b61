"""Ordered work on threads, in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_NAME = "captiondb"
_own = threading.local()


class Stopped(BaseException):
    """Ends a task whose result nobody waits for any more."""


class Threads(ThreadPoolExecutor):
    """A pool whose `stop` also wakes the tasks that wait in `pause`, so that it ends promptly."""

    def __init__(self, count: int) -> None:
        self.stopping = threading.Event()
        super().__init__(count, _NAME, setattr, (_own, "stopping", self.stopping))

    def stop(self, *, drop_waiting: bool = True) -> None:
        """The garbage collector may end an abandoned iterator on a worker, which must not wait."""
        self.stopping.set()
        on_worker = threading.current_thread().name.startswith(_NAME)
        self.shutdown(wait=not on_worker, cancel_futures=drop_waiting)


def pause(seconds: float) -> None:
    """Sleep. On one of a pool's threads it raises `Stopped` as soon as that pool is stopped."""
    if (getattr(_own, "stopping", None) or threading.Event()).wait(seconds):
        raise Stopped


def is_done(future: Future[Any], within: float = 0.1) -> bool:
    """Waits a moment, so that a loop over it can also see to other things."""
    return bool(wait([future], within).done)


def map_in_order(
    function: Callable[[Task], Result], tasks: Iterable[Task], threads: int, ahead: int
) -> Generator[Result, None, None]:
    """Like `map`, with at most `ahead` tasks begun early. Closing it stops the threads."""
    if threads == 0:
        yield from map(function, tasks)
        return
    pool = Threads(threads)
    begun: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            begun.append(pool.submit(function, task))
            if len(begun) > ahead:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.stop()
