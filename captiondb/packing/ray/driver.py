"""The driver of a pack on Ray. It hands out partitions, and joins the shards that come back."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import Generic, TypeVar

from captiondb.fs.local import is_readable
from captiondb.packing.checkpoint import job_of
from captiondb.packing.ray import task
from captiondb.packing.ray.partitions import Partition, PartitionedSource, not_shared
from captiondb.packing.ray.task import RayPack, TaskReport, TaskResult
from captiondb.packing.ray.workers import RayWorkers
from captiondb.packing.report import Tally
from captiondb.packing.review import Review
from captiondb.runtime.messages import count_text, logger, progress_bar
from captiondb.runtime.threads import Threads
from captiondb.sources.records import finish_stream
from captiondb.store.write.sharded import ShardSink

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
    partitioned: PartitionedSource, pack: RayPack, workers: RayWorkers, tally: Tally
) -> ShardSink:
    """Pack the partitions on the workers, and return the finished sink."""
    job = job_of(pack.settings, "ray", partitioned.spec.format, pack.plan.metadata)
    sink = ShardSink(
        pack.plan, replace=pack.settings.overwrite, job=job if pack.resumable else None
    )
    try:
        _Driver(partitioned, pack, workers, sink, tally).run()
    finally:
        sink.discard()
    return sink


class _Driver:
    """Keeps the cluster busy, and joins the parts in the source's order.

    A part has the number of its first partition, so a later run finds it whatever its own tasks.
    """

    def __init__(
        self,
        partitioned: PartitionedSource,
        pack: RayPack,
        workers: RayWorkers,
        sink: ShardSink,
        tally: Tally,
    ) -> None:
        self._partitioned, self._workers = partitioned, workers
        self._sink, self._tally = sink, tally
        self._shared = workers.share(pack)
        self._partitions = _Lookahead(iter(partitioned.partitions))
        self._sizer = _TaskSizer(pack.plan.capacity)
        self._found: Counter[str] = Counter()
        self._noted = deque(sorted(sink.log.numbers))
        self._warned, self._review = False, Review(partitioned.spec)

    def run(self) -> None:
        spec = self._partitioned.spec
        begun: deque[Future[TaskResult]] = deque()
        with (
            Threads(_MOST_WAITING) as threads,
            closing(self._workers),
            progress_bar("Packing", self._partitioned.count) as bar,
        ):
            while not self._partitions.is_empty():
                begun.append(threads.submit(self._begin()))
                while len(begun) >= min(self._workers.window + 1, _MOST_WAITING):
                    bar.update(self._join(begun.popleft().result()))
            while begun:
                bar.update(self._join(begun.popleft().result()))
        finish_stream(spec, self._found)
        if not len(self._sink):
            raise self._tally.nothing_to_pack(spec.name)
        if error := self._tally.too_many_skips(spec.name, len(self._sink)):
            raise error
        self._sink.finish()
        self._review.judge_counts(len(self._sink), self._tally.uncaptioned)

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
        note = self._sink.log.get(number)
        if note is None or (written := self._sink.shards_of(note)) is None:
            return None
        report = TaskReport.from_json(note.report)
        partitions = self._partitions.take(report.consumed)
        if task.stamp_of_all(partitions) != report.stamp:
            self._partitions.put_back(partitions)
            if not self._warned:
                self._warned = True
                logger.warning(
                    "{}: the source changed since its pack stopped. Packing those parts again.",
                    self._sink.name,
                )
            return None
        if not self._tally.resumed:
            parts = count_text(len(self._noted), "finished part")
            logger.info("Resuming {}, which has {}.", self._sink.name, parts)
        while self._noted and self._noted[0] < self._partitions.taken:
            self._noted.popleft()
        self._tally.resumed += sum(one.shard.count for one in written)
        return TaskResult(written, report, [])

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
        if not self._tally.resumed:
            self._review.judge(pairs)

    def _keep(self, number: int, result: TaskResult) -> TaskResult:
        """As soon as it ends, though an earlier part may take much longer."""
        if seen := next(filter(is_readable, result.unseen), None):
            raise not_shared(seen)
        if result.is_worth_keeping:
            self._sink.note(number, result.written, vars(result.report))
        return result

    def _join(self, result: TaskResult) -> int:
        """Returns how many of the source's items it stands for."""
        report = result.report
        self._sink.add(result.written)
        self._tally.add(report)
        assert result.is_whole
        self._found.update(report.found)
        self._sizer.learn(report.size, report.weight)
        return sum(one.shard.count for one in result.written) + len(report.skips) + report.dropped
