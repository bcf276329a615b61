"""The driver of a pack on Ray. It hands out pieces, and joins the shards that come back."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import Generic, TypeVar

from loguru import logger
from xxhash import xxh3_128_hexdigest

from captiondb.fs.local import is_readable
from captiondb.packing.progress import Counts
from captiondb.packing.ray import task
from captiondb.packing.ray.task import Account, Done, Job
from captiondb.packing.ray.workers import RayWorkers
from captiondb.packing.report import Packed, SkipList, check_not_empty, note_kept, refusal
from captiondb.runtime.text import count_text, progress_bar
from captiondb.runtime.threads import Threads
from captiondb.sources.base import Skip
from captiondb.sources.pieces import Division, Piece, not_shared
from captiondb.store.write.sharded import Draft, FinishedPart

Value = TypeVar("Value")

_AIM = 0.9  # of a shard. An estimate that is too low leaves a shard of a few records.
_FULL_ENOUGH = 0.75  # of the aim, on average
_MEMORY = 0.75  # how much the earlier tasks count, against the latest
_MOST_PIECES = 1 << 18


class Queue(Generic[Value]):
    """Values that can be looked at and put back. `taken` counts those that are gone."""

    def __init__(self, values: Iterator[Value]) -> None:
        self._values, self.taken = values, 0
        self._returned: list[Value] = []

    def take(self, count: int) -> list[Value]:
        """Fewer only at the end."""
        values: list[Value] = []
        while len(values) < count:
            value = self._returned.pop() if self._returned else next(self._values, None)
            if value is None:
                break
            values.append(value)
        self.taken += len(values)
        return values

    def put_back(self, values: list[Value]) -> None:
        self._returned += reversed(values)
        self.taken -= len(values)

    def is_empty(self) -> bool:
        self.put_back(values := self.take(1))
        return not values


class Batcher:
    """It learns from finished work how many bytes a piece's weight turns into."""

    def __init__(self, room: int) -> None:
        self._aim, self._size, self._weight = room * _AIM, 0.0, 0.0

    @property
    def is_informed(self) -> bool:
        return self._size > 0

    def learn(self, size: float, weight: float) -> None:
        self._size, self._weight = self._size * _MEMORY + size, self._weight * _MEMORY + weight

    def take(self, pieces: Queue[Piece], most: float) -> list[Piece]:
        """One shard's worth, or up to four where large pieces would leave one half empty."""
        batch: list[Piece] = []
        shards, rate = 0.0, self._size / max(self._weight, 1) / self._aim
        while len(batch) < min(most, _MOST_PIECES) and (following := pieces.take(1)):
            more, whole = shards + following[0].weight * rate, math.ceil(shards)
            if batch and more > whole and shards >= whole * _FULL_ENOUGH > 0:
                pieces.put_back(following)
                break
            batch += following
            shards = more
        return batch


_MOST_WAITING = 4096  # tasks, with a thread each


def spread(division: Division, job: Job, workers: RayWorkers, skips: SkipList) -> Packed:
    draft = Draft(job.plan, replace=job.settings.overwrite, writer="ray")
    try:
        return _Driver(division, job, workers, draft, skips).run()
    finally:
        draft.close(keep=job.resumable)
        if draft.has_notes and job.resumable:
            note_kept(draft.name)


class _Driver:
    """A part has the number of its first piece, so a later run finds it whatever its own tasks."""

    def __init__(
        self, division: Division, job: Job, workers: RayWorkers, draft: Draft, skips: SkipList
    ) -> None:
        self._division, self._job, self._workers = division, job, workers
        self._draft, self._skips = draft, skips
        self._shared = workers.share(job)
        self._pieces = Queue(iter(division.pieces))
        self._batcher = Batcher(job.plan.capacity)
        self._tally, self._resumed = Counts(), 0
        self._found: Counter[str] = Counter()
        options = job.settings.source.identity
        facts = job.plan.settings, options, division.source.format, job.plan.metadata
        self._settings = xxh3_128_hexdigest(ascii(facts).encode())
        self._noted = deque(self._finished())
        self._warned = False

    def _finished(self) -> list[int]:
        numbers = self._draft.finished()
        if self._job.resumable and any(map(self._recall, numbers)):
            return numbers
        if numbers:
            logger.warning(
                "{}: the settings changed since its pack stopped. Starting afresh.",
                self._draft.name,
            )
        self._draft.restart()
        return []

    def _recall(self, number: int) -> Done | None:
        part = self._draft.recall(number)
        if part is None or part.note["settings"] != self._settings:
            return None
        account = Account(**part.note["account"])
        account.skips = [Skip(*skip) for skip in account.skips]
        return Done(part.written, account, [])

    def run(self) -> Packed:
        source, manifest = self._division.source, self._draft.manifest
        begun: deque[Future[Done]] = deque()
        with (
            Threads(_MOST_WAITING) as threads,
            closing(self._workers),
            progress_bar("Packing", source.count) as bar,
        ):
            while not self._pieces.is_empty():
                begun.append(threads.submit(self._begin()))
                while len(begun) >= min(self._workers.window + 1, _MOST_WAITING):
                    bar.update(self._join(begun.popleft().result()))
            while begun:
                bar.update(self._join(begun.popleft().result()))
        self._division.finish(self._found)
        check_not_empty(source.name, manifest.count, self._tally.dropped, self._skips)
        self._draft.publish()
        facts, tally = (manifest.count, manifest.size, manifest.fingerprint), self._tally
        counts = self._resumed, tally.captions, tally.uncaptioned, tally.dropped
        return Packed(self._draft.name, *facts, *counts)

    def _begin(self) -> Callable[[], Done]:
        """Start on the next part. What is returned waits for it."""
        number = self._pieces.taken
        if self._noted and self._noted[0] == number and (done := self._reuse(number)):
            return lambda: done
        while self._noted and self._noted[0] <= number:
            self._noted.popleft()
        if not self._batcher.is_informed:
            self._gauge()
        pieces = self._batcher.take(
            self._pieces, self._noted[0] - number if self._noted else math.inf
        )
        result = self._workers.submit(task.write, self._shared, number, pieces)
        return lambda: self._keep(number, result())

    def _reuse(self, number: int) -> Done | None:
        if (done := self._recall(number)) is None:
            return None
        pieces = self._pieces.take(done.account.pieces)
        if task.stamp_of_all(pieces) != done.account.stamp:
            self._pieces.put_back(pieces)
            if not self._warned:
                self._warned = True
                logger.warning(
                    "{}: the source changed since its pack stopped. Packing those parts again.",
                    self._draft.name,
                )
            return None
        if not self._resumed:
            parts = count_text(len(self._noted), "finished part")
            logger.info("Resuming {}, which has {}.", self._draft.name, parts)
        while self._noted and self._noted[0] < self._pieces.taken:
            self._noted.popleft()
        self._resumed += sum(written.shard.count for written in done.written)
        return done

    def _gauge(self) -> None:
        sample: list[Piece] = []
        weight = 0
        while weight < task.SAMPLE and (following := self._pieces.take(1)):
            sample += following
            weight += max(following[0].weight, 1)
        self._pieces.put_back(sample)
        self._batcher.learn(self._workers.call(task.gauge, self._shared, sample), weight)

    def _keep(self, number: int, done: Done) -> Done:
        """As soon as it ends, though an earlier part may take much longer."""
        if seen := next(filter(is_readable, done.unseen), None):
            raise not_shared(seen)
        if done.is_worth_keeping:
            note = {"settings": self._settings, "account": vars(done.account)}
            self._draft.keep(number, FinishedPart(done.written, note))
        return done

    def _join(self, done: Done) -> int:
        """Returns how many of the source's items it stands for."""
        account, tally = done.account, self._tally
        for written in done.written:
            self._draft.add(written)
        for skip in account.skips:
            if self._job.settings.strict:
                raise refusal(skip)
            self._skips.add(skip)
        assert done.is_whole
        tally.captions += account.captions
        tally.uncaptioned += account.uncaptioned
        tally.dropped += account.dropped
        self._found.update(account.found)
        self._batcher.learn(account.size, account.weight)
        return sum(one.shard.count for one in done.written) + len(account.skips) + account.dropped
