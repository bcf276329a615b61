"""A sharded dataset written record by record, as `Builder` writes a file."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from captiondb.runtime.threads import Threads
from captiondb.store.write.cutting import Cutter, Plan, Written
from captiondb.store.write.draft import Draft, Part
from captiondb.store.write.entry import Entry


class Sharder:
    """With `progress`, each finished shard is kept with what that returns. See `Builder`."""

    def __init__(
        self, plan: Plan, *, replace: bool, progress: Callable[[], Any] | None = None
    ) -> None:
        self._draft, self._progress = Draft(plan, replace=replace), progress
        self.name, self.found_leftover = self._draft.name, self._draft.has_notes
        self.earlier: list[Any] = []
        self._cutter: Cutter | None = None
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
        if self._cutter is None:
            self._cutter = Cutter(self._draft.plan, self._count)
        if not self._cutter.fits(entry):
            self._cut(self._cutter, self._progress and self._progress())
        self._cutter.append(entry)
        self._count += 1

    def _cut(self, cutter: Cutter, note: Any) -> None:
        deliver = cutter.cut(f"{self._shards:05d}")
        self._wait()
        self._delivery = self._thread.submit(self._deliver, deliver, self._shards, note)
        self._shards += 1

    def _deliver(self, deliver: Callable[[], Written], number: int, note: Any) -> None:
        written = deliver()
        self._draft.add(written)
        if note is not None:
            self._draft.keep(number, Part([written], note))

    def _wait(self) -> None:
        if self._delivery:
            self._delivery.result()

    def finish(self) -> None:
        if self._cutter is not None:
            self._cut(self._cutter, None)
        self._wait()
        self._draft.publish()
        self.discard()

    def discard(self) -> None:
        cutter, self._cutter = self._cutter, None
        try:
            self._thread.stop(drop_waiting=False)
        finally:
            if cutter is not None:
                cutter.close()
            self._draft.close(keep=self._progress is not None)
