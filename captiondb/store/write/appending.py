"""Adding records to a dataset over several runs, each of which may be killed."""

from collections.abc import Mapping
from typing import Any

import msgspec

from captiondb.fs.path import PathLike
from captiondb.store.manifest import read_manifest
from captiondb.store.write.entry import Entry
from captiondb.store.write.inplace import InPlace
from captiondb.store.write.limits import WriteLimit
from captiondb.store.write.shard import ShardPlan, ShardWriter
from captiondb.store.write.sharded import Draft

_COMMIT = WriteLimit(32 << 20, 1 << 16)  # LMDB holds a commit's pages in memory.


class FileAppender(InPlace):
    """A column file edited in place, which also commits by itself whenever enough is waiting."""

    _edits_columns = True
    _trusts_ids = True  # A `ColumnWriter` has read them all, with their checksums.

    def __init__(self, path: PathLike, metadata: Mapping[str, Any] | None) -> None:
        self._waiting = 0
        super().__init__(path, metadata)

    def append(self, entry: Entry) -> None:
        if not _COMMIT.allows(self._waiting, self._tables.written, len(entry.image.data)):
            self.commit()
        super().append(entry)
        self._waiting += 1

    def commit(self) -> None:
        super().commit()
        self._waiting = 0


class ShardAppender:
    """Shards never change, so each commit adds one and publishes the manifest again.

    The caller sees to it that ids are new. With `plan.metadata` None, the dataset's own stays.
    """

    def __init__(self, plan: ShardPlan) -> None:
        self._draft, self.name = Draft(plan, replace=True), str(plan.folder)
        self._shard_writer: ShardWriter | None = None
        try:
            old = read_manifest(plan.folder)  # afresh, under the lock
            metadata = old.metadata if plan.metadata is None else self._draft.manifest.metadata
            self._draft.manifest = msgspec.structs.replace(old, metadata=metadata)
        except BaseException:
            self.discard()
            raise

    def __len__(self) -> int:
        return self._draft.manifest.count + len(self._shard_writer or ())

    def append(self, entry: Entry) -> None:
        if self._shard_writer is None:
            self._shard_writer = ShardWriter(self._draft.plan, len(self))
        if not self._shard_writer.fits(entry):
            self.commit()
        self._shard_writer.append(entry)

    def commit(self) -> None:
        if self._shard_writer:
            label = f"{len(self._draft.manifest.shards):05d}"
            self._draft.add(self._shard_writer.end_shard(label)())
        self._draft.publish()

    def finish(self) -> None:
        self.commit()
        self.discard()

    def discard(self) -> None:
        shard_writer, self._shard_writer = self._shard_writer, None
        try:
            if shard_writer is not None:
                shard_writer.close()
        finally:
            self._draft.close(keep=False)
