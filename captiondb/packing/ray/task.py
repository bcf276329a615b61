"""What a Ray worker does: some partitions of a source, into shards."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from captiondb.fs.local import is_readable
from captiondb.packing.checkpoint import joined, stamps_of
from captiondb.packing.prepare import prepare_all
from captiondb.packing.ray.partitions import Partition, not_shared
from captiondb.packing.ray.workers import Broadcast
from captiondb.packing.report import PartReport, refusal
from captiondb.packing.review import Pair, pair_of
from captiondb.packing.settings import PackSettings
from captiondb.sources.base import Item, Skip
from captiondb.sources.formats.packed import DAMAGED
from captiondb.store.base import ImageId
from captiondb.store.write.entry import Entry
from captiondb.store.write.shard import ShardPlan, ShardWriter, WrittenShard, footprint

SAMPLE = 256  # records
_USUAL_SIZE = 100_000  # bytes of a record, if a sample holds none


class RayPack(NamedTuple):
    """What all the tasks of one pack share."""

    source: str
    settings: PackSettings
    plan: ShardPlan
    resumable: bool


@dataclass
class TaskReport(PartReport):
    """With what the driver needs to size later tasks, and to judge the whole source."""

    weight: int = 0
    size: int = 0
    found: Counter[str] = field(default_factory=Counter)

    def count(self, result: Entry | Skip | None) -> None:
        super().count(result)
        if isinstance(result, Entry):
            self.size += footprint(result)


class TaskResult(NamedTuple):
    """A task's shards and its report."""

    written: list[WrittenShard]
    report: TaskReport
    unseen: list[str]  # image files that this worker could not read
    is_whole: bool = True  # If not, the report or the shards hold a fault for the driver to raise.

    @property
    def is_worth_keeping(self) -> bool:
        """For a later run. A damaged dataset that is copied again has the same fingerprint."""
        damaged = any(skip.reason.startswith(DAMAGED) for skip in self.report.skips)
        return self.is_whole and self.report.stamp is not None and not damaged


def stamp_of_all(partitions: list[Partition]) -> str | None:
    """Changes if the records of the partitions may have. None if that cannot be told."""
    if not all(partition.resumable for partition in partitions):
        return None
    return joined(stamps_of(mark for partition in partitions for mark in partition.marks()))


def estimate_size(shared: Broadcast, partitions: list[Partition]) -> tuple[float, list[Pair]]:
    """The bytes that the partitions would pack into, going by their first records, and those."""
    pack: RayPack = shared.value
    items = (item for partition in partitions for item in partition.items(Counter()))
    pairs = []

    def first() -> Iterator[Item | Skip]:
        for item in islice(items, SAMPLE):
            if isinstance(item, Item):
                pairs.append(pair_of(item))
            yield item

    sample = prepare_all(pack.source, pack.settings, first(), stamped=False)
    sizes = [footprint(result) if isinstance(result, Entry) else 0 for _, result in sample]
    mean = sum(sizes) / len(sizes) if any(sizes) else _USUAL_SIZE
    return mean * max(len(sizes) + sum(1 for _ in items), 1), pairs


def write(shared: Broadcast, number: int, partitions: list[Partition]) -> TaskResult:
    """`number` is that of the first partition. Running it twice gives the same shards."""
    pack: RayPack = shared.value
    if (folder := pack.plan.folder).local and not folder.is_dir():
        raise not_shared(folder)
    stamp = stamp_of_all(partitions) if pack.resumable else None
    weight = sum(partition.weight for partition in partitions)
    outcome = TaskResult([], TaskReport(len(partitions), stamp, weight=weight), [])
    items = _items(partitions, outcome)
    results = prepare_all(pack.source, pack.settings, items, stamped=False)
    with closing(results), closing(ShardWriter(pack.plan)) as shard_writer:
        ids: set[ImageId] = set()

        def cut() -> None:
            if len(shard_writer):
                outcome.written.append(
                    shard_writer.end_shard(f"{number:010d}.{len(outcome.written):04d}")()
                )

        for _, result in results:
            outcome.report.count(result)
            if isinstance(result, Entry):
                # Only the driver can say which records of the dataset these are.
                repeated = result.image_id in ids
                if repeated or not shard_writer.fits(result):
                    cut()
                shard_writer.append(result)
                ids.add(result.image_id)
                if repeated:
                    cut()
                    return outcome._replace(is_whole=False)
            elif result is not None and refusal(result, pack.settings):
                return outcome._replace(is_whole=False)
        cut()
    return outcome


def _items(partitions: list[Partition], outcome: TaskResult) -> Iterator[Item | Skip]:
    for partition in partitions:
        for item in partition.items(outcome.report.found):
            if isinstance(item, Item) and not is_readable(item.image):
                outcome.unseen.append(os.fspath(item.image))
            yield item
