"""What a Ray worker does: some partitions of a source, into shards."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from xxhash import xxh3_128

from captiondb.fs.local import is_readable
from captiondb.fs.transfers import prefetch
from captiondb.packing.checkpoint import PackCounts, has_remote_image, stamp_of
from captiondb.packing.prepare import prepare_all
from captiondb.packing.review import Pair, pair_of
from captiondb.packing.settings import PackSettings
from captiondb.sources.base import Item, Skip
from captiondb.sources.formats.packed import DAMAGED
from captiondb.sources.partitions.base import Broadcast, Partition, not_shared
from captiondb.store.base import ImageId
from captiondb.store.write.entry import Entry
from captiondb.store.write.shard import ShardPlan, ShardWriter, WrittenShard, footprint

SAMPLE = 256  # records
_USUAL_SIZE = 100_000  # bytes of a record, if a sample holds none


class PackJob(NamedTuple):
    """What all the tasks of one pack share."""

    source: str
    settings: PackSettings
    plan: ShardPlan
    resumable: bool


@dataclass
class TaskReport(PackCounts):
    """What became of a task's partitions. It is kept with their shards, as JSON."""

    partitions: int
    weight: int
    stamp: str | None  # None if nothing would show that they have changed
    size: int = 0
    skips: list[Skip] = field(default_factory=list)
    found: Counter[str] = field(default_factory=Counter)

    def count(self, result: Entry | Skip | None) -> None:
        super().count(result)
        if isinstance(result, Entry):
            self.size += footprint(result)
        elif result is not None:
            self.skips.append(result)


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
    digest = xxh3_128()
    for stamp in prefetch(stamp_of, (m for p in partitions for m in p.marks()), has_remote_image):
        digest.update(stamp.encode())
    return digest.hexdigest()


def estimate_size(shared: Broadcast, partitions: list[Partition]) -> tuple[float, list[Pair]]:
    """The bytes that the partitions would pack into, going by their first records, and those."""
    job: PackJob = shared.value
    items = (item for partition in partitions for item in partition.items(Counter()))
    pairs = []

    def first() -> Iterator[Item | Skip]:
        for item in islice(items, SAMPLE):
            if isinstance(item, Item):
                pairs.append(pair_of(item))
            yield item

    sample = prepare_all(job.source, job.settings, first(), stamped=False)
    sizes = [footprint(result) if isinstance(result, Entry) else 0 for _, result in sample]
    mean = sum(sizes) / len(sizes) if any(sizes) else _USUAL_SIZE
    return mean * max(len(sizes) + sum(1 for _ in items), 1), pairs


def write(shared: Broadcast, number: int, partitions: list[Partition]) -> TaskResult:
    """`number` is that of the first partition. Running it twice gives the same shards."""
    job: PackJob = shared.value
    if (folder := job.plan.folder).local and not folder.is_dir():
        raise not_shared(folder)
    stamp = stamp_of_all(partitions) if job.resumable else None
    outcome = TaskResult(
        [],
        TaskReport(len(partitions), sum(partition.weight for partition in partitions), stamp),
        [],
    )
    items = _items(partitions, outcome)
    results = prepare_all(job.source, job.settings, items, stamped=False)
    with closing(results), closing(ShardWriter(job.plan)) as shard_writer:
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
            elif result is not None and job.settings.strict:
                return outcome._replace(is_whole=False)
        cut()
    return outcome


def _items(partitions: list[Partition], outcome: TaskResult) -> Iterator[Item | Skip]:
    for partition in partitions:
        for item in partition.items(outcome.report.found):
            if isinstance(item, Item) and not is_readable(item.image):
                outcome.unseen.append(os.fspath(item.image))
            yield item
