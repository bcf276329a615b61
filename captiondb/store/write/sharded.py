"""Writing a sharded dataset.

Until its manifest is published, the folder's earlier dataset stays whole, since new shards have new
names.
"""

import json
import re
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from captiondb.errors import CaptionDBError
from captiondb.fs.path import PARTIAL
from captiondb.fs.staging import staged, writing
from captiondb.fs.transfers import unlink_all
from captiondb.runtime.messages import logger
from captiondb.runtime.threads import Stopped, Threads
from captiondb.store.format import version_for
from captiondb.store.ids import IdSet
from captiondb.store.manifest import (
    MANIFEST,
    SHARD_NAME,
    Manifest,
    Shard,
    is_manifest,
    read_manifest,
)
from captiondb.store.write.builder import already_exists
from captiondb.store.write.editor import check_id_type
from captiondb.store.write.entry import Entry, to_json
from captiondb.store.write.resume import Job, Note, Progress, ResumeLog, say_kept
from captiondb.store.write.shard import ShardPlan, ShardWriter, WrittenShard, digest_of

_BEGUN = "begun"  # shows that shards without a manifest are a stopped pack's
_HARMLESS = re.compile(r"\..*|lost\+found|(skipped|unlisted)\.jsonl|.*\.captiondb-partial")


class ShardSink:
    """The sink for a folder of shards. Records are appended, or whole shards are `add`ed.

    Args:
        plan: The folder, and what its shards share.
        replace: Whether a sharded dataset that is there may be replaced.
        job: What the notes in its `log` are valid for. With one, a run that stops is kept.
        progress: With it, the sink notes each shard itself, and goes on from a stopped run's.
        extend: Whether it adds to the folder's dataset, and publishes each shard at once. The
            caller sees to it that ids are new. With `plan.metadata` None, the dataset's own stays.
    """

    def __init__(
        self,
        plan: ShardPlan,
        *,
        replace: bool,
        job: Job | None = None,
        progress: Progress | None = None,
        extend: bool = False,
    ) -> None:
        self.name, self._plan, self._replace = str(plan.folder), plan, replace
        self._progress, self._extends = progress, extend
        self._offered = self._published = False
        self._ids = IdSet()
        self._manifest = Manifest(
            version=version_for(plan.settings),
            shard_size=plan.shard_size,
            settings=plan.settings,
            metadata=json.loads(to_json("metadata", plan.metadata)),
        )
        with writing(self.name):
            self._before = self._check_target()
            self._made_folder = bool(plan.folder.local) and not plan.folder.exists()
            # The manifest is what makes the dataset appear, so its lock is that of the folder.
            # Object stores have no locks. There, `_publish` notices if another pack interfered.
            self._stage = staged(plan.folder / MANIFEST, name=self.name)
        try:
            with writing(self.name):
                if extend:
                    self._extend()
                self._take_over(job)
            if progress and self.log.numbers:
                self._resume(progress)
        except BaseException:
            self._stage.close()
            raise
        self._count = self._manifest.count
        self._next_number = len(self._manifest.shards)
        self._shard_writer = ShardWriter(plan, self._count)
        # One shard is uploaded while the next is built.
        self._thread = Threads(1)
        self._delivery: Future[None] | None = None

    def _check_target(self) -> dict[str, int | None]:
        """Return the folder's listing, if it may be written to."""
        folder = self._plan.folder
        folder.check_writable()
        if folder.is_visible_file():
            raise CaptionDBError(
                f"{self.name} is a file, and shards need a folder. Choose another name, or "
                "remove it yourself."
            )
        found = folder.file_sizes()
        if MANIFEST in found and is_manifest((folder / MANIFEST).read_bytes()):
            if not self._replace:
                raise already_exists(self.name)
        elif other := [n for n in found if not (SHARD_NAME.fullmatch(n) or _HARMLESS.fullmatch(n))]:
            raise CaptionDBError(
                f"{self.name} holds other files, such as {min(other)}, and no sharded dataset. "
                "Give a new or empty folder."
            )
        return found

    def _take_over(self, job: Job | None) -> None:
        """Sort out what a stopped run left."""
        work = self._plan.work_folder
        left = work.file_sizes()
        for name, size in left.items():
            if size is None and work.local and name.endswith(PARTIAL):  # a killed writer's stage
                shutil.rmtree(work.local / name, ignore_errors=True)
        self._was_begun = _BEGUN in left
        # They may be all that is left of a dataset, which `merge` can put together again.
        unlisted = self._before.keys() - {shard.name for shard in self._manifest.shards}
        may_go = self._was_begun or (self._replace and not self._extends)
        self._spares_strays = not may_go and any(map(SHARD_NAME.fullmatch, unlisted))
        if self._spares_strays:
            logger.warning("{} holds shards that no manifest lists. They stay.", self.name)
        elif not self._was_begun:
            (work / _BEGUN).write_bytes(b"")
        self.log = ResumeLog(work, self.name, job, had_leftover=bool(left))

    def _extend(self) -> None:
        earlier = read_manifest(self._plan.folder)  # afresh, under the lock
        if self._plan.metadata is not None:
            earlier.metadata = self._manifest.metadata
        self._manifest = earlier

    def _resume(self, progress: Progress) -> None:
        notes, shards = [], []
        for note in self.log.leading():
            if not (written := self.shards_of(note)):
                break
            notes.append(note)
            shards += written
        if self.log.resume(progress, notes, sum(one.shard.count for one in shards)):
            self.add(shards)

    # Whole shards

    def note(self, number: int, shards: list[WrittenShard], report: Any) -> None:
        """Note in the log that these shards are part `number`. Any thread may call it."""
        self.log.add(number, Note(msgspec.to_builtins(shards), report))

    def shards_of(self, note: Note) -> list[WrittenShard] | None:
        """Return the shards of a stopped run's note, or None if they are no longer all intact."""
        with suppress(msgspec.MsgspecError):
            shards = msgspec.convert(note.written, list[WrittenShard])
            if all(self._is_intact(one.shard) for one in shards):
                return shards
        return None

    def _is_intact(self, shard: Shard) -> bool:
        """At a URL only the size is compared, as a digest would take the whole download."""
        file = (self._plan.folder / shard.name).local
        has_size = self._before.get(shard.name) == shard.size
        with writing(self.name):
            return has_size and (file is None or digest_of(file) in shard.name)

    def add(self, shards: list[WrittenShard]) -> None:
        """Add shards that lie in the folder, after those that it has."""
        for written in shards:
            self._list(written)
            self._count = self._manifest.count

    def _list(self, written: WrittenShard) -> None:
        manifest, first = self._manifest, written.ids[0]
        check_id_type(self.name, first, manifest.id_type)
        if repeated := self._ids.add(written.ids):
            raise CaptionDBError(
                f"{self.name}: duplicate image_id {written.ids[repeated[0]]!r}, in record "
                f"{manifest.count + repeated[0]} and an earlier one. Give each image an id of its "
                "own."
            )
        manifest.id_type = type(first).__name__
        manifest.version = max(manifest.version, written.version)
        manifest.add(written.shard, written.extra_fields)

    # The sink

    def __len__(self) -> int:
        return self._count

    @property
    def size(self) -> int:
        return self._manifest.size

    @property
    def fingerprint(self) -> str:
        return self._manifest.fingerprint

    def append(self, entry: Entry) -> None:
        if not self._shard_writer.fits(entry):
            self.commit()
        self._shard_writer.append(entry)
        self._count += 1

    def extend(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.append(entry)

    def commit(self) -> None:
        self._end_shard(noted=self._progress is not None)
        if self._extends:
            self._publish()

    def finish(self) -> None:
        self._end_shard(noted=False)
        self._publish()
        self.discard()

    def _end_shard(self, *, noted: bool) -> None:
        if len(self._shard_writer):
            number, self._next_number = self._next_number, self._next_number + 1
            report = self._progress.end_part() if self._progress and noted else None
            deliver = self._shard_writer.end_shard(f"{number:05d}")
            self._wait()
            self._delivery = self._thread.submit(self._deliver, deliver, number, report)

    def _deliver(self, deliver: Callable[[], WrittenShard], number: int, report: Any) -> None:
        written = deliver()
        self._list(written)
        if report is not None:
            self.note(number, [written], report)

    def _wait(self) -> None:
        if self._delivery:
            self._delivery.result()

    def _publish(self) -> None:
        self._wait()
        with writing(self.name):
            found = self._check_target()  # Something may have appeared there in the hours since.
            for shard in self._manifest.shards:
                if found.get(shard.name) != shard.size:
                    raise CaptionDBError(
                        f"{self._plan.folder / shard.name} was written and is not there. See that "
                        "nothing else writes to the folder, and that every worker shares it; then "
                        "run it again."
                    )
            self._stage.path.write_bytes(self._manifest.to_json())
            self._offered = True  # A write that fails may have happened all the same.
            self._stage.publish()
        self._published = True

    def discard(self) -> None:
        with ExitStack() as ending:  # in reverse order, and each although another is interrupted
            ending.callback(self._remove_empty_folder)
            ending.callback(self._stage.close)
            ending.callback(self._settle)
            ending.callback(self._shard_writer.close)
            self._thread.stop(drop_waiting=False)

    def _settle(self) -> None:
        """Keep the work for a later run, or else remove what the manifest does not list."""
        if not self._stage.is_open:
            return
        last = self._delivery
        has_stalled = last and last.done() and isinstance(last.exception(), Stopped)
        if self.log.numbers and not self._published:
            say_kept(self.name)
        elif not has_stalled:  # If so, the storage is asked nothing more.
            with suppress(OSError, CaptionDBError):  # The next pack removes what is left.
                self._tidy()

    def _tidy(self) -> None:
        folder, work, current = self._plan.folder, self._plan.work_folder, []
        with suppress(FileNotFoundError):
            current = read_manifest(folder).shards
        if self._offered and current != self._manifest.shards:
            return  # What the folder holds is in doubt, or its storage is slow to show it.
        needed = {shard.name for shard in current}
        if self._spares_strays or not self._published:
            needed |= self._before.keys()
        self.log.forget_from(0)
        shards = filter(SHARD_NAME.fullmatch, folder.file_sizes())
        unlink_all(folder / name for name in shards if name not in needed)
        if self._published or not self._was_begun:
            (work / _BEGUN).unlink()
            if work.local:
                shutil.rmtree(work.local, ignore_errors=True)

    def _remove_empty_folder(self) -> None:
        if self._made_folder and self._plan.folder.local:
            with suppress(OSError):  # It holds the dataset, or work that is kept.
                self._plan.folder.local.rmdir()
