"""Writing a sharded dataset.

Until its manifest is published, the folder's earlier dataset stays whole, since new shards have new
names.
"""

import json
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from captiondb.errors import CaptionDBError
from captiondb.fs.atomic import PARTIAL
from captiondb.fs.locks import lock_folder, unlock
from captiondb.fs.path import AnyPath
from captiondb.fs.transfers import unlink_all
from captiondb.runtime.log import logger
from captiondb.runtime.threads import Stopped, Threads
from captiondb.store.format import version_for
from captiondb.store.ids import IdSet
from captiondb.store.manifest import MANIFEST, SHARD_NAME, Manifest, is_manifest, read_manifest
from captiondb.store.write.editor import check_id_type
from captiondb.store.write.entry import Entry, to_json
from captiondb.store.write.shard import ShardPlan, ShardWriter, WrittenShard
from captiondb.store.write.staging import already_exists, writing

_NOTE_NAME = re.compile(r"(\d+)\.json")
_BEGUN = "begun"  # shows that shards without a manifest are a stopped pack's
_HARMLESS = re.compile(r"\..*|lost\+found|(skipped|unlisted)\.jsonl|.*\.captiondb-partial")


class FinishedPart(NamedTuple):
    """Some finished shards, and whatever their writer wants to be told when it goes on."""

    written: list[WrittenShard]
    note: Any


class Draft:
    """Shards are `add`ed in order, and then it is published. Always `close` it.

    It recalls only the parts that the same kind of `writer` kept.
    """

    def __init__(self, plan: ShardPlan, *, replace: bool, writer: str = "local") -> None:
        self._kind = [writer, plan.shard_size]
        self.plan, self.name, self._replace = plan, str(plan.folder), replace
        self._metadata = json.loads(to_json("metadata", plan.metadata))
        self._work, self._descriptor = plan.folder / PARTIAL, -1
        self._notes: set[int] = set()
        self._offered = self._published = self._closed = False
        self._present: dict[str, int | None] = {}
        self._start()
        with writing(self.name):
            self._before = set(self._check_target())
            self._made_folder = bool(plan.folder.local) and not plan.folder.exists()
            self._lock()
            try:
                self._take_over()
            except BaseException:
                self._unlock()
                raise

    def _take_over(self) -> None:
        left = self._work.file_sizes()
        for name, size in left.items():
            if note := _NOTE_NAME.fullmatch(name):
                self._notes.add(int(note[1]))
            elif size is None and self._work.local:  # a killed writer's scratch
                shutil.rmtree(self._work.local / name, ignore_errors=True)
        self._was_begun = _BEGUN in left
        # They may be all that is left of a dataset, which `merge` can put together again.
        self._spares_strays = not (self._replace or self._was_begun) and any(
            map(SHARD_NAME.fullmatch, self._before)
        )
        if self._spares_strays:
            logger.warning("{} holds shards that no manifest lists. They stay.", self.name)
        elif not self._was_begun:
            (self._work / _BEGUN).write_bytes(b"")

    def _start(self) -> None:
        self._ids = IdSet()
        self.manifest = Manifest(
            version=version_for(self.plan.settings),
            shard_size=self.plan.shard_size,
            settings=self.plan.settings,
            metadata=self._metadata,
        )

    def _check_target(self) -> dict[str, int | None]:
        """The folder's listing, if it may be written to."""
        folder = self.plan.folder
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

    def _lock(self) -> None:
        """Object stores have no locks. There, `publish` notices if another pack interfered."""
        if self.plan.folder.local:
            self._descriptor = lock_folder(self.plan.folder.local, self.name, "pack")

    @property
    def has_notes(self) -> bool:
        """Of work that is not published."""
        return bool(self._notes) and not self._published

    def _note(self, number: int) -> AnyPath:
        return self._work / f"{number:06d}.json"

    def keep(self, number: int, part: FinishedPart) -> None:
        """Note that part `number` is finished, for a later run. Any thread may call it."""
        fields = [self._kind, msgspec.to_builtins(part.written), part.note]
        with writing(self.name):
            self._note(number).write_bytes(json.dumps(fields).encode())
        self._notes.add(number)

    def finished(self) -> list[int]:
        """The numbers of the parts that a stopped run noted."""
        self._present = self.plan.folder.file_sizes() if self._notes else {}
        return sorted(self._notes)

    def recall(self, number: int) -> FinishedPart | None:
        """One of the `finished` parts. None if it is of another shard size, or no longer whole."""
        with suppress(OSError, ValueError, TypeError, msgspec.MsgspecError):
            kind, fields, note = json.loads(self._note(number).read_bytes())
            written = msgspec.convert(fields, list[WrittenShard])
            if kind == self._kind and all(
                self._present.get(one.shard.name) == one.shard.size for one in written
            ):
                return FinishedPart(written, note)
        return None

    def forget_from(self, first: int) -> None:
        """Drop the notes of this part and the later ones."""
        stale = {number for number in self._notes if number >= first}
        self._remove([self._note(number) for number in stale])
        self._notes -= stale

    def restart(self) -> None:
        """Drop the notes, and all that was added."""
        self.forget_from(0)
        self._start()

    def add(self, written: WrittenShard) -> None:
        manifest, first = self.manifest, written.ids[0]
        check_id_type(self.name, first, manifest.id_type)
        if repeated := self._ids.add(written.ids):
            raise CaptionDBError(
                f"{self.name}: duplicate image_id {written.ids[repeated[0]]!r}, in record "
                f"{manifest.count + repeated[0]} and an earlier one. Give each image an id of its "
                "own."
            )
        manifest.id_type = type(first).__name__
        manifest.add(written.shard, written.extra_fields)

    def publish(self) -> None:
        with writing(self.name):
            found = self._check_target()  # Something may have appeared there in the hours since.
            for shard in self.manifest.shards:
                if found.get(shard.name) != shard.size:
                    raise CaptionDBError(
                        f"{self.plan.folder / shard.name} was written and is not there. See that "
                        "nothing else writes to the folder, and that every worker shares it; then "
                        "run it again."
                    )
            self._offered = True  # A write that fails may have happened all the same.
            (self.plan.folder / MANIFEST).write_bytes(self.manifest.to_json())
        self._published = True

    def abandon(self) -> None:
        """As `close`, without a request to storage that has stalled. The next pack tidies up."""
        self._closed = True
        self._unlock()

    def close(self, *, keep: bool) -> None:
        """Remove the shards that the manifest does not list, unless work is left to `keep`."""
        closed, self._closed = self._closed, True
        try:
            if not closed and (self._published or not (keep and self._notes)):
                with suppress(OSError, CaptionDBError):  # The next pack removes what is left.
                    self._tidy()
        finally:
            self._unlock()

    def _unlock(self) -> None:
        if self._descriptor >= 0:
            descriptor, self._descriptor = self._descriptor, -1
            unlock(descriptor)

    def _tidy(self) -> None:
        folder, current = self.plan.folder, []
        with suppress(FileNotFoundError):
            current = read_manifest(folder).shards
        if self._offered and current != self.manifest.shards:
            return  # What the folder holds is in doubt, or its storage is slow to show it.
        needed = {shard.name for shard in current}
        if self._spares_strays or not self._published:
            needed |= self._before
        self.forget_from(0)
        shards = filter(SHARD_NAME.fullmatch, folder.file_sizes())
        self._remove([folder / name for name in shards if name not in needed])
        if self._published or not self._was_begun:
            (self._work / _BEGUN).unlink()
            if folder.local:
                shutil.rmtree(folder.local / PARTIAL, ignore_errors=True)
                if self._made_folder and not needed:
                    folder.local.rmdir()

    def _remove(self, files: list[AnyPath]) -> None:
        with writing(self.name):
            unlink_all(files)


class ShardedBuilder:
    """With `progress`, each finished shard is kept with what that returns. See `Builder`."""

    def __init__(
        self, plan: ShardPlan, *, replace: bool, progress: Callable[[], Any] | None = None
    ) -> None:
        self._draft, self._progress = Draft(plan, replace=replace), progress
        self.name, self.found_leftover = self._draft.name, self._draft.has_notes
        self.earlier: list[Any] = []
        self._shard_writer: ShardWriter | None = None
        # One shard is uploaded while the next is built.
        self._thread = Threads(1)
        self._delivery: Future[None] | None = None
        self._count = self._shards = 0
        try:
            if progress:
                self._resume()
            if not self.earlier:
                self.restart()
        except BaseException:
            self.discard()
            raise

    def _resume(self) -> None:
        for expected, number in enumerate(self._draft.finished()):
            if number != expected or not (part := self._draft.recall(number)):
                break
            for written in part.written:
                self._draft.add(written)
            self.earlier.append(part.note)
        self._count, self._shards = self._draft.manifest.count, len(self.earlier)
        self._draft.forget_from(self._shards)

    def restart(self) -> None:
        self._draft.restart()
        self.earlier, self._count, self._shards = [], 0, 0

    def __len__(self) -> int:
        return self._count

    @property
    def fingerprint(self) -> str:
        return self._draft.manifest.fingerprint

    @property
    def size(self) -> int:
        return self._draft.manifest.size

    @property
    def kept(self) -> str | None:
        return self.name if self._draft.has_notes and self._progress else None

    def append(self, entry: Entry) -> None:
        if self._shard_writer is None:
            self._shard_writer = ShardWriter(self._draft.plan, self._count)
        if not self._shard_writer.fits(entry):
            self._end_shard(self._shard_writer, self._progress and self._progress())
        self._shard_writer.append(entry)
        self._count += 1

    def _end_shard(self, shard_writer: ShardWriter, note: Any) -> None:
        deliver = shard_writer.end_shard(f"{self._shards:05d}")
        self._wait()
        self._delivery = self._thread.submit(self._deliver, deliver, self._shards, note)
        self._shards += 1

    def _deliver(self, deliver: Callable[[], WrittenShard], number: int, note: Any) -> None:
        written = deliver()
        self._draft.add(written)
        if note is not None:
            self._draft.keep(number, FinishedPart([written], note))

    def _wait(self) -> None:
        if self._delivery:
            self._delivery.result()

    def finish(self) -> None:
        if self._shard_writer is not None:
            self._end_shard(self._shard_writer, None)
        self._wait()
        self._draft.publish()
        self.discard()

    def discard(self) -> None:
        shard_writer, self._shard_writer = self._shard_writer, None
        try:
            self._thread.stop(drop_waiting=False)
        finally:
            if shard_writer is not None:
                shard_writer.close()
            last = self._delivery
            if last and last.done() and isinstance(last.exception(), Stopped):
                self._draft.abandon()
            self._draft.close(keep=self._progress is not None)
