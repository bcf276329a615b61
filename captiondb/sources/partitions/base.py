"""A source in partitions, which other machines read by themselves."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.sources.base import Item, Skip, Source, SourceOptions
from captiondb.sources.limits import limited
from captiondb.sources.splits import SplitFilter

Returned = TypeVar("Returned")


class Broadcast(ABC):
    """A value that is sent to the cluster once, for any task to use."""

    @property
    @abstractmethod
    def value(self) -> Any: ...


class Workers(ABC):
    """Whatever reads images for the sake of dividing a source runs on these."""

    @abstractmethod
    def share(self, value: Any) -> Broadcast: ...

    @abstractmethod
    def call(self, function: Callable[..., Returned], *arguments: Any) -> Returned: ...

    @abstractmethod
    def map(
        self, function: Callable[[Any], Returned], values: Iterable[Any]
    ) -> Iterator[tuple[Any, Returned]]:
        """Each value with its result, in order, with few begun early."""


class Partition(ABC):
    """Its items are those that the whole source has at its place, with the same ids."""

    __slots__ = ()
    weight: int  # in any unit that its source's partitions share: records, or bytes
    resumable = True  # whether its `marks` stand for all that its items depend on

    @abstractmethod
    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        """It counts in `found` what can be judged only of the whole source."""

    @abstractmethod
    def marks(self) -> Iterable[Item | Skip]:
        """Stand-ins for its items, which change if those do, and cost no reading."""


@dataclass
class PartitionedSource:
    """A source's partitions, in order. `finish` judges what they have counted together."""

    source: Source  # without its items
    partitions: Iterable[Partition]
    finish: Callable[[Counter[str]], None] = lambda found: None


class NamedItem(Partition):
    """An item that only names its image."""

    __slots__ = ("_item",)
    weight = 1

    def __init__(self, item: Item | Skip) -> None:
        self._item = item

    def items(self, found: Counter[str]) -> Iterator[Item | Skip]:
        yield self._item

    def marks(self) -> Iterable[Item | Skip]:
        return [self._item]


def mark(path: AnyPath | None, *facts: Any) -> Item:
    """A stand-in that changes with the file, and with these plain values."""
    return Item(0, path, [str(path)], {"facts": facts})


def limited_items(
    name: str, items: Iterable[Item | Skip], options: SourceOptions
) -> Iterator[Item | Skip]:
    return iter(limited(Source(name, "", items), options, with_images=True).items)


class SplitCount(SplitFilter):
    """One partition may well lack a split that the source has."""

    def finish(self) -> None:
        """It waits for `judge`."""

    def judge(self) -> None:
        super().finish()


def not_shared(path: object) -> CaptionDBError:
    return CaptionDBError(
        f"{path} is there for the pack, but not for one of Ray's workers. Use a path that every "
        "node shares, or a URL."
    )
