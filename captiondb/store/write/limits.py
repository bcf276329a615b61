"""When a writer ends one commit, shard or row group, and starts the next."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from captiondb.store.base import Value


@dataclass(frozen=True)
class WriteLimit:
    """A group holds at most so many bytes and records. A record that is larger is put alone."""

    max_size: float
    max_count: float = math.inf

    def allows(self, count: int, size: int, more: int) -> bool:
        """Whether a group of `count` records and `size` bytes takes a record of `more` bytes."""
        return not count or (count < self.max_count and size + more <= self.max_size)

    def groups(
        self, values: Iterable[Value], size_of: Callable[[Value], int]
    ) -> Iterator[Iterator[Value]]:
        """In order. Nothing is buffered, so read each group before asking for the next."""

        def numbered() -> Iterator[tuple[int, Value]]:
            number = count = size = 0
            for value in values:
                if not self.allows(count, size, more := size_of(value)):
                    number, count, size = number + 1, 0, 0
                count, size = count + 1, size + more
                yield number, value

        return (map(itemgetter(1), group) for _, group in groupby(numbered(), itemgetter(0)))
