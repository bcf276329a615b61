"""What a Ray worker does: some pieces of a source, into shards."""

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
from captiondb.packing.prepare import prepare_all
from captiondb.packing.progress import Counts, has_remote_image, stamp_of
from captiondb.packing.settings import Settings
from captiondb.sources.base import Item, Skip
from captiondb.sources.packed import DAMAGED
from captiondb.sources.pieces import Piece, Shared, not_shared
from captiondb.store.base import ImageId
from captiondb.store.write.entry import Entry
from captiondb.store.write.shard import ShardPlan, ShardWriter, WrittenShard, footprint

SAMPLE = 256  # records
_USUAL_SIZE = 100_000  # bytes of a record, if a sample holds none


class Job(NamedTuple):
    source: str
    settings: Settings
    plan: ShardPlan
    resumable: bool


@dataclass
class Account(Counts):
    """What became of a task's pieces. It is kept with their shards, as JSON."""

    pieces: int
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


class Done(NamedTuple):
    written: list[WrittenShard]
    account: Account
    unseen: list[str]  # image files that this worker could not read
    is_whole: bool = True  # If not, the account or the shards hold a fault for the driver to raise.

    @property
    def is_worth_keeping(self) -> bool:
        """For a later run. A damaged dataset that is copied again has the same fingerprint."""
        damaged = any(skip.reason.startswith(DAMAGED) for skip in self.account.skips)
        return self.is_whole and self.account.stamp is not None and not damaged


def stamp_of_all(pieces: list[Piece]) -> str | None:
    """Changes if the records of the pieces may have. None if that cannot be told."""
    if not all(piece.resumable for piece in pieces):
        return None
    digest = xxh3_128()
    for stamp in prefetch(stamp_of, (m for p in pieces for m in p.marks()), has_remote_image):
        digest.update(stamp.encode())
    return digest.hexdigest()


def gauge(shared: Shared, pieces: list[Piece]) -> float:
    """The bytes that the pieces would pack into, going by their first records."""
    job: Job = shared.value
    items = (item for piece in pieces for item in piece.items(Counter()))
    sample = prepare_all(job.source, job.settings, islice(items, SAMPLE), stamped=False)
    sizes = [footprint(result) if isinstance(result, Entry) else 0 for _, result in sample]
    mean = sum(sizes) / len(sizes) if any(sizes) else _USUAL_SIZE
    return mean * max(len(sizes) + sum(1 for _ in items), 1)


def write(shared: Shared, number: int, pieces: list[Piece]) -> Done:
    """`number` is that of the first piece. Running it twice gives the same shards."""
    job: Job = shared.value
    if (folder := job.plan.folder).local and not folder.is_dir():
        raise not_shared(folder)
    stamp = stamp_of_all(pieces) if job.resumable else None
    done = Done([], Account(len(pieces), sum(piece.weight for piece in pieces), stamp), [])
    items = _items(pieces, done)
    results = prepare_all(job.source, job.settings, items, stamped=False)
    with closing(results), closing(ShardWriter(job.plan)) as shard_writer:
        ids: set[ImageId] = set()

        def cut() -> None:
            if len(shard_writer):
                done.written.append(
                    shard_writer.end_shard(f"{number:010d}.{len(done.written):04d}")()
                )

        for _, result in results:
            done.account.count(result)
            if isinstance(result, Entry):
                # Only the driver can say which records of the dataset these are.
                repeated = result.image_id in ids
                if repeated or not shard_writer.fits(result):
                    cut()
                shard_writer.append(result)
                ids.add(result.image_id)
                if repeated:
                    cut()
                    return done._replace(is_whole=False)
            elif result is not None and job.settings.strict:
                return done._replace(is_whole=False)
        cut()
    return done


def _items(pieces: list[Piece], done: Done) -> Iterator[Item | Skip]:
    for piece in pieces:
        for item in piece.items(done.account.found):
            if isinstance(item, Item) and not is_readable(item.image):
                done.unseen.append(os.fspath(item.image))
            yield item
