"""Work that waits for a server, with more requests in flight than there are cores."""

from collections.abc import Callable, Generator, Iterable
from itertools import chain
from typing import TypeVar

from captiondb.fs.listed import IN_FLIGHT
from captiondb.runtime.threads import map_in_order

Task = TypeVar("Task")
Result = TypeVar("Result")


def map_ahead(
    function: Callable[[Task], Result], tasks: Iterable[Task], waits: Callable[[Task], bool]
) -> Generator[Result, None, None]:
    """Like `map`. It starts its threads at the first task that `waits`."""
    rest = iter(tasks)
    for task in rest:
        if waits(task):
            yield from map_in_order(function, chain([task], rest), IN_FLIGHT, 2 * IN_FLIGHT)
            return
        yield function(task)
