"""The driver of a pack on Ray. It hands out partitions, and joins the shards that come back."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import Generic, TypeVar

from xxhash import xxh3_128_hexdigest

from captiondb.fs.local import is_readable
from captiondb.packing.checkpoint import PackCounts
from captiondb.packing.ray import task
from captiondb.packing.ray.task import PackJob, TaskReport, TaskResult
from captiondb.packing.ray.workers import RayWorkers
from captiondb.packing.report import PackResult, SkipList, check_not_empty, note_kept, refusal
from captiondb.packing.review import Review
from captiondb.runtime.log import logger
from captiondb.runtime.text import count_text, progress_bar
from captiondb.runtime.threads import Threads
from captiondb.sources.base import Skip
from captiondb.sources.partitions.base import Partition, PartitionedSource, not_shared
from captiondb.store.write.sharded import Draft, FinishedPart

Queued = TypeVar("Queued")

_AIM = 0.9  # of a shard. An estimate that is too low leaves a shard of a few records.
_FULL_ENOUGH = 0.75  # of the aim, on average
_MEMORY = 0.75  # how much the earlier tasks count, against the latest
_MOST_PARTITIONS = 1 << 18


class _Lookahead(Generic[Queued]):
    """Values that can be looked at and put back. `taken` counts those that are gone."""

    def __init__(self, values: Iterator[Queued]) -> None:
        self._values, self.taken = values, 0
        self._returned: list[Queued] = []

    def take(self, count: int) -> list[Queued]:
        """Fewer only at the end."""
        values: list[Queued] = []
        while len(values) < count:
            value = self._returned.pop() if self._returned else next(self._values, None)
            if value is None:
                break
            values.append(value)
        self.taken += len(values)
        return values

    def put_back(self, values: list[Queued]) -> None:
        self._returned += reversed(values)
        self.taken -= len(values)

    def is_empty(self) -> bool:
        self.put_back(values := self.take(1))
        return not values


class _TaskSizer:
    """It learns from finished work how many bytes a partition's weight turns into."""

    def __init__(self, capacity: int) -> None:
        self._aim, self._size, self._weight = capacity * _AIM, 0.0, 0.0

    @property
    def is_informed(self) -> bool:
        return self._size > 0

    def learn(self, size: float, weight: float) -> None:
        self._size, self._weight = self._size * _MEMORY + size, self._weight * _MEMORY + weight

    def take(self, partitions: _Lookahead[Partition], most: float) -> list[Partition]:
        """One shard's worth, or up to four where large partitions would leave one half empty."""
        batch: list[Partition] = []
        shards, rate = 0.0, self._size / max(self._weight, 1) / self._aim
        while len(batch) < min(most, _MOST_PARTITIONS) and (following := partitions.take(1)):
            more, whole = shards + following[0].weight * rate, math.ceil(shards)
            if batch and more > whole and shards >= whole * _FULL_ENOUGH > 0:
                partitions.put_back(following)
                break
            batch += following
            shards = more
        return batch


_MOST_WAITING = 4096  # tasks, with a thread each


def spread(
    partitioned: PartitionedSource, job: PackJob, workers: RayWorkers, skips: SkipList
) -> PackResult:
    draft = Draft(job.plan, replace=job.settings.overwrite, writer="ray")
    try:
        return _Driver(partitioned, job, workers, draft, skips).run()
    finally:
        draft.close(keep=job.resumable)
        if draft.has_notes and job.resumable:
            note_kept(draft.name)


class _Driver:
    """Keeps the cluster busy, and joins the parts in the source's order.

    A part has the number of its first partition, so a later run finds it whatever its own tasks.
    """

    def __init__(
        self,
        partitioned: PartitionedSource,
        job: PackJob,
        workers: RayWorkers,
        draft: Draft,
        skips: SkipList,
    ) -> None:
        self._partitioned, self._job, self._workers = partitioned, job, workers
        self._draft, self._skips = draft, skips
        self._shared = workers.share(job)
        self._partitions = _Lookahead(iter(partitioned.partitions))
        self._sizer = _TaskSizer(job.plan.capacity)
        self._tally, self._resumed = PackCounts(), 0
        self._found: Counter[str] = Counter()
        options = job.settings.source.identity
        facts = job.plan.settings, options, partitioned.source.format, job.plan.metadata
        self._settings = xxh3_128_hexdigest(ascii(facts).encode())
        self._noted = deque(self._finished())
        self._warned, self._review = False, Review(partitioned.source)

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

    def _recall(self, number: int) -> TaskResult | None:
        part = self._draft.recall(number)
        if part is None or part.note["settings"] != self._settings:
            return None
        saved = dict(part.note["account"])
        saved.setdefault("partitions", saved.pop("pieces", None))  # the first release's word
        report = TaskReport(**saved)
        report.skips = [Skip(*skip) for skip in report.skips]
        return TaskResult(part.written, report, [])

    def run(self) -> PackResult:
        source, manifest = self._partitioned.source, self._draft.manifest
        begun: deque[Future[TaskResult]] = deque()
        with (
            Threads(_MOST_WAITING) as threads,
            closing(self._workers),
            progress_bar("Packing", source.count) as bar,
        ):
            while not self._partitions.is_empty():
                begun.append(threads.submit(self._begin()))
                while len(begun) >= min(self._workers.window + 1, _MOST_WAITING):
                    bar.update(self._join(begun.popleft().result()))
            while begun:
                bar.update(self._join(begun.popleft().result()))
        self._partitioned.finish(self._found)
        check_not_empty(source.name, manifest.count, self._tally.dropped, self._skips)
        self._draft.publish()
        self._review.judge_counts(manifest.count, self._tally.uncaptioned)
        facts, tally = (manifest.count, manifest.size, manifest.fingerprint), self._tally
        counts = self._resumed, tally.captions, tally.uncaptioned, tally.dropped
        return PackResult(self._draft.name, *facts, *counts)

    def _begin(self) -> Callable[[], TaskResult]:
        """Start on the next part. What is returned waits for it."""
        number = self._partitions.taken
        if self._noted and self._noted[0] == number and (result := self._reuse(number)):
            return lambda: result
        while self._noted and self._noted[0] <= number:
            self._noted.popleft()
        if not self._sizer.is_informed:
            self._estimate()
        partitions = self._sizer.take(
            self._partitions, self._noted[0] - number if self._noted else math.inf
        )
        wait = self._workers.submit(task.write, self._shared, number, partitions)
        return lambda: self._keep(number, wait())

    def _reuse(self, number: int) -> TaskResult | None:
        if (result := self._recall(number)) is None:
            return None
        partitions = self._partitions.take(result.report.partitions)
        if task.stamp_of_all(partitions) != result.report.stamp:
            self._partitions.put_back(partitions)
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
        while self._noted and self._noted[0] < self._partitions.taken:
            self._noted.popleft()
        self._resumed += sum(written.shard.count for written in result.written)
        return result

    def _estimate(self) -> None:
        sample: list[Partition] = []
        weight = 0
        while weight < task.SAMPLE and (following := self._partitions.take(1)):
            sample += following
            weight += max(following[0].weight, 1)
        self._partitions.put_back(sample)
        size, pairs = self._workers.call(task.estimate_size, self._shared, sample)
        self._sizer.learn(size, weight)
        self._review.show(pairs)
        self._review.judge(pairs)

    def _keep(self, number: int, result: TaskResult) -> TaskResult:
        """As soon as it ends, though an earlier part may take much longer."""
        if seen := next(filter(is_readable, result.unseen), None):
            raise not_shared(seen)
        if result.is_worth_keeping:
            note = {"settings": self._settings, "account": vars(result.report)}
            self._draft.keep(number, FinishedPart(result.written, note))
        return result

    def _join(self, result: TaskResult) -> int:
        """Returns how many of the source's items it stands for."""
        report, tally = result.report, self._tally
        for written in result.written:
            self._draft.add(written)
        for skip in report.skips:
            if self._job.settings.strict:
                raise refusal(skip)
            self._skips.add(skip)
        assert result.is_whole
        tally.captions += report.captions
        tally.uncaptioned += report.uncaptioned
        tally.dropped += report.dropped
        self._found.update(report.found)
        self._sizer.learn(report.size, report.weight)
        return sum(one.shard.count for one in result.written) + len(report.skips) + report.dropped
