"""Writing entries into shards of bounded size. A pack does this, and so does each task on Ray."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_128

from captiondb.fs.path import PARTIAL, AnyPath
from captiondb.fs.staging import staged, writing
from captiondb.store import tree
from captiondb.store.base import ImageId
from captiondb.store.manifest import Shard, id_bound
from captiondb.store.write.builder import Builder
from captiondb.store.write.entry import Entry
from captiondb.store.write.limits import WriteLimit

_PAGE = tree.NEW_PAGE_SIZE
_PER_RECORD = 160  # bytes of index and ids
_PER_FILE = 24 * _PAGE  # of roots, and pages that commits free


@dataclass(frozen=True)
class ShardPlan:
    """What all the shards of a dataset share. It pickles."""

    folder: AnyPath
    shard_size: int
    settings: dict[str, Any]
    metadata: Any

    @property
    def work_folder(self) -> AnyPath:
        """It holds the resume log, and on a disk the shards under way."""
        return self.folder / PARTIAL

    @property
    def capacity(self) -> int:
        """For the `footprint`s of one shard's entries."""
        return self.shard_size - min(_PER_FILE, self.shard_size // 2)


class WrittenShard(msgspec.Struct):
    """A shard that lies in its dataset's folder."""

    shard: Shard
    extra_fields: dict[str, dict[str, int]]
    ids: list[ImageId]
    version: int


class ShardWriter:
    """Builds one shard at a time, each in its own stage. Close it, to remove what is unfinished."""

    def __init__(self, plan: ShardPlan, first_position: int = 0) -> None:
        self._plan, self._name = plan, str(plan.folder)
        self._limit = WriteLimit(plan.capacity)
        self._builders: list[Builder] = []  # those not yet delivered, and last the one under way
        self._ids: list[ImageId] = []
        self._size, self._position = 0, first_position

    def __len__(self) -> int:
        """The records in the shard under way."""
        return len(self._ids)

    def fits(self, entry: Entry) -> bool:
        """An empty shard takes any entry."""
        return self._limit.allows(len(self), self._size, footprint(entry))

    def append(self, entry: Entry) -> None:
        if not self._ids:
            self._start_shard()
        self._builders[-1].append(entry)
        self._ids.append(entry.image_id)
        self._size += footprint(entry)

    def _start_shard(self) -> None:
        # Its name is known only at its end. A task may also run twice at once.
        stage = staged(self._plan.work_folder / uuid.uuid4().hex, name=self._name)
        builder = Builder(stage, self._plan.settings, self._plan.metadata)
        builder.first_position = self._position
        self._builders.append(builder)
        builder.start()

    def end_shard(self, label: str) -> Callable[[], WrittenShard]:
        """End the shard. What is returned moves it to the folder, and may run on another thread.

        `label` is for people: digits and dots that sort as the shards do.
        """
        self._builders[-1].finish()
        deliver = partial(self._deliver, self._builders[-1], label, self._ids)
        self._position += len(self._ids)
        self._ids, self._size = [], 0
        return deliver

    def _deliver(self, builder: Builder, label: str, ids: list[ImageId]) -> WrittenShard:
        file, header = builder.stage.path, builder.header
        with writing(self._name):
            found = tree.roots_of(file)
            assert found
            name, bounds = f"shard-{label}-{digest_of(file)}.lmdb", (min(ids), max(ids))
            facts = (header.count, file.stat().st_size, header.fingerprint, found[0])
            shard = Shard(name, *facts, tuple(found[1]), tuple(map(id_bound, bounds)))  # type: ignore[arg-type]
            builder.stage.publish(self._plan.folder / name)
        builder.discard()
        self._builders.remove(builder)
        return WrittenShard(shard, header.extra_fields, ids, header.version)

    def close(self) -> None:
        for builder in self._builders:
            builder.discard()


def digest_of(file: Path) -> str:
    """As it ends a shard's name."""
    digest = xxh3_128()
    with file.open("rb") as source:
        while block := source.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def footprint(entry: Entry) -> int:
    """LMDB gives a value of over half a page whole pages, and leaves others' pages partly empty."""
    sizes = (len(part) + 24 for part in (entry.record, entry.image.data, entry.extra) if part)
    return _PER_RECORD + sum(
        -(-size // _PAGE) * _PAGE
        if size > _PAGE // 2 - 64
        else _PAGE // max((_PAGE - 16) // (size + 2), 1)
        for size in sizes
    )
