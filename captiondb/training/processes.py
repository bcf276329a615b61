"""Worker processes, for datasets that run users' code.

PyTorch's workers already handle shared memory, errors and signals, so these are a DataLoader's.
"""

import multiprocessing
import os
import pickle
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import tee
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_choice, check_flag
from captiondb.store.read.handle import on_close
from captiondb.training.batching import Step
from captiondb.training.collate import Collate
from captiondb.training.samples import Feed
from captiondb.training.schedule import Pass
from captiondb.training.workers import Batches, check_not_forked, seeded


class Served(Protocol):
    """What worker processes need of a dataset."""

    reader: Any

    def __getitems__(self, indices: Sequence[int]) -> list[Any]: ...

    def __captiondb_feed__(self) -> Feed: ...


class WorkerProcesses:
    """Starts workers for each pass, or if they are `persistent` gives it those of the one before.

    Passes that overlap have workers of their own. A copy of this object starts with none.
    """

    def __init__(self, context: str | BaseContext | None, persistent: bool) -> None:
        check_flag("persistent_workers", persistent)
        if not isinstance(context, BaseContext | None):
            methods = multiprocessing.get_all_start_methods()
            check_choice("multiprocessing_context", context, methods)
        self.context, self.persistent = context, persistent
        self._idle: _ProcessPool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerProcesses, (self.context, self.persistent)

    def batches(
        self,
        dataset: Served,
        current: Pass,
        collate_fn: Collate,
        count: int,
        pin_for: torch.device | None,
    ) -> Batches:
        """With a `count` of 0, the caller makes them."""
        source = _StepDataset(dataset, collate_fn, current.feed.population.seed)
        if count == 0:
            yield from ((step, source[step]) for step in current.steps)
            return
        pool, self._idle = self._idle, None
        if pool is None or not pool.fits(count, pin_for):
            if pool is not None:
                pool.stop()
            pool = _ProcessPool(source, count, self.context, pin_for)
        try:
            yield from pool.batches(current.steps)
        except GeneratorExit:
            raise  # The loop was left with `break`.
        except BaseException:
            pool.stale = True
            raise
        finally:
            if pool.stale or self._idle is not None or not self.persistent:
                pool.stop()  # A traceback may keep it, and so its workers, alive.
            else:
                self._idle = pool


class _ProcessPool:
    """One set of processes, which start with the first pass and end with this object."""

    def __init__(
        self,
        source: "_StepDataset",
        count: int,
        context: str | BaseContext | None,
        pin_for: torch.device | None,
    ) -> None:
        self.stale = self.busy = False
        self._source, self._pin_for, self._owner = source, pin_for, os.getpid()
        self._sampler = _StepSampler()
        self._running: Any = None
        self._loader: DataLoader[Any] = DataLoader(
            source,
            batch_size=None,
            sampler=self._sampler,
            num_workers=count,
            collate_fn=_Pickled,
            pin_memory=pin_for is not None,
            multiprocessing_context=context,
            persistent_workers=True,
            generator=torch.Generator(),  # It would otherwise draw from the user's.
        )
        _pools.add(self)

    def fits(self, count: int, pin_for: torch.device | None) -> bool:
        """Whether it can serve another pass. Ctrl-C in a notebook ends idle workers too."""
        own = self._owner, self._loader.num_workers, self._pin_for
        return (
            not self.stale
            and own == (os.getpid(), count, pin_for)
            and all(worker.is_alive() for worker in self._running._workers)
        )

    def batches(self, steps: Iterator[Step]) -> Batches:
        self.busy = True
        ahead, steps = tee(steps)
        self._sampler.steps[:] = [ahead]
        try:
            self._start_pass()
            for step in steps:
                yield step, next(self._running)
                check_not_forked(self._owner)
        finally:
            self.busy = False
            self._sampler.steps.clear()

    def _start_pass(self) -> None:
        try:
            # Its pinning thread takes the device that is current now.
            with nullcontext() if self._pin_for is None else torch.cuda.device(self._pin_for):
                self._running = iter(self._loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if culprit := self._source.unpicklable():
                raise UsageError(
                    f"{culprit} cannot be pickled ({error}), and workers that start by spawn or "
                    "forkserver need that. Define it at the top level of a module, or give the "
                    "Loader multiprocessing_context='fork' or num_workers=0."
                ) from error
            raise

    def stop(self) -> None:
        self.stale = True
        if self._running is not None and self._owner == os.getpid():
            self._running._shutdown_workers()


class _StepSampler(Iterable[Step]):
    """The steps of the pass under way. Between passes it keeps none, as they hold the file."""

    def __init__(self) -> None:
        self.steps: list[Iterator[Step]] = []

    def __iter__(self) -> Iterator[Step]:
        with suppress(StopIteration):
            while self.steps:
                yield next(self.steps[0])


class _StepDataset(Dataset[Any]):
    """Maps a step to its finished batch, so that a DataLoader sends each worker whole batches."""

    serves_a_loader = True  # If a hook indexes a reader, `callers` takes that for the user's own.

    def __init__(self, dataset: Served, collate_fn: Collate, seed: int) -> None:
        self._dataset, self._collate, self._seed = dataset, collate_fn, seed

    def __getitem__(self, step: Any) -> Any:
        with seeded(self._seed, step):
            return self._collate(self._dataset.__getitems__(step.sample_indices()))

    def unpicklable(self) -> str | None:
        """The name of the first of the user's objects that pickle refuses."""
        dataset = self._dataset
        whole = {"collate_fn": self._collate, "the reader": dataset.reader, "the dataset": dataset}
        for name, value in (dataset.__captiondb_feed__().maker.functions() | whole).items():
            try:
                pickle.dumps(value)
            except Exception:
                return name
        return None


class _Pickled:
    """A batch that its worker has pickled, and that unpickles as the batch itself.

    The queue would pickle it on a thread that drops errors, and the loop would wait for ever.
    """

    def __init__(self, batch: Any) -> None:
        try:
            self._data = bytes(ForkingPickler.dumps(batch))
        except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
            raise UsageError(
                f"A batch cannot be pickled ({error}), so it cannot leave its worker process. Have "
                "process, transform and collate_fn return tensors, plain values or objects of "
                "top-level classes, or give the Loader num_workers=0."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


_pools: "weakref.WeakSet[_ProcessPool]" = weakref.WeakSet()
_inherited: list[_ProcessPool] = []


def _retire_pools() -> None:
    """Workers hold each file that was open as they started, which would keep an editor out."""
    for pool in list(_pools):
        pool.stale = True
        if not pool.busy:
            pool.stop()


on_close(_retire_pools)
# A child that dropped its copy of a pool would tell the parent's workers to end.
os.register_at_fork(after_in_child=lambda: _inherited.extend(_pools))
