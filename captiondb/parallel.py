"""Ordered work on threads, in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_NAME = "captiondb"


def start_threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix=_NAME)


def stop_threads(pool: ThreadPoolExecutor) -> None:
    """The garbage collector may end an abandoned iterator on a worker, which must not wait."""
    pool.shutdown(wait=not threading.current_thread().name.startswith(_NAME), cancel_futures=True)


def map_in_order(
    function: Callable[[Task], Result], tasks: Iterable[Task], threads: int, ahead: int
) -> Generator[Result, None, None]:
    """Like `map`, with at most `ahead` tasks begun early. Closing it stops the threads."""
    if threads == 0:
        yield from map(function, tasks)
        return
    pool = start_threads(threads)
    begun: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            begun.append(pool.submit(function, task))
            if len(begun) > ahead:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        stop_threads(pool)
