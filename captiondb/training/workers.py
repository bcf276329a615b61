"""Steps to batches: in the caller, on threads or in processes, in order and with equal results."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from itertools import islice, tee
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from captiondb.augment.samples import PART_IMAGES, Allocator, Samples
from captiondb.runtime.threads import Threads, usable_cores
from captiondb.sampling import order
from captiondb.training.batching import Step
from captiondb.training.collate import as_batch, collate, rows
from captiondb.training.dataset import CaptionDataset, globals_restored
from captiondb.training.schedule import Pass

Collate = Callable[[Sequence[Any]], Any]
Batches = Generator[tuple[Step, Any], None, None]

_MOST_DEFAULT_WORKERS = 16
_SPARE_BATCHES = 2  # begun ahead, beyond those that give every thread a part
_FETCHED_AT_ONCE = 3  # batches from a URL, each on a thread that mostly waits


def default_workers() -> int:
    """This rank's share of the cores."""
    return max(1, min(usable_cores() // _ranks_here(), _MOST_DEFAULT_WORKERS))


def _ranks_here() -> int:
    """torchrun says how many ranks share this machine. Lightning's own launcher does not."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        world_size = torch.distributed.get_world_size()
        return min(world_size, torch.cuda.device_count() or world_size)
    return 1


def on_threads(
    dataset: CaptionDataset,
    current: Pass,
    collate_fn: Collate | None,
    threads: int,
    batch_size: int,
    allocator: Allocator,
) -> Batches:
    """Threads write straight into the batch. With none, the caller's own thread does."""

    def finished(step: Step, samples: Samples) -> tuple[Step, Any]:
        if collate_fn is None:
            return step, as_batch(samples)
        with _seeded(current.population.seed, step):
            return step, collate_fn(rows(samples))

    if threads == 0:
        for step in current.steps:
            samples = dataset._plan(current.population, step, allocator)
            samples.render_all()
            yield finished(step, samples)
        return

    def start(step: Step) -> tuple[Samples, list[Future[None]]]:
        samples = dataset._plan(current.population, step, allocator)
        return samples, [pool.submit(samples.render, *part) for part in samples.parts()]

    prefetch = -(-threads * PART_IMAGES // max(batch_size, PART_IMAGES)) + _SPARE_BATCHES
    remote = any(store.is_remote for store in current.population.stores)
    pool = Threads(threads)
    planners = Threads(_FETCHED_AT_ONCE) if remote else pool
    try:
        started = ((step, planners.submit(start, step)) for step in current.steps)
        # The first batch has the network to itself, and finds parts of the index for the others.
        waiting = deque(islice(started, 1 if remote else prefetch))
        while waiting:
            step, plan = waiting.popleft()
            samples, parts = plan.result()
            waiting.extend(islice(started, prefetch - 1 - len(waiting)))
            parts[-1].exception()  # Waiting for the last first saves waking for each.
            for part in parts:
                part.result()
            waiting.extend(islice(started, 1))
            yield finished(step, samples)
    finally:
        pool.stopping.set()  # Its threads may be fetching too.
        planners.stop()
        pool.stop()


def in_processes(
    dataset: CaptionDataset,
    current: Pass,
    collate_fn: Collate | None,
    processes: int,
    pin_for: torch.device | None,
) -> Batches:
    """For users' own code. PyTorch's workers already handle shared memory, errors and signals."""
    sampler, steps = tee(current.steps)
    loader: DataLoader[Any] = DataLoader(
        _StepDataset(dataset, collate_fn or collate, current.population.seed),
        batch_size=None,
        sampler=sampler,
        num_workers=processes,
        collate_fn=_unchanged,
        pin_memory=pin_for is not None,
        generator=torch.Generator(),  # It would otherwise draw from the user's.
    )
    # Its pinning thread takes the device that is current now.
    with nullcontext() if pin_for is None else torch.cuda.device(pin_for):
        batches = iter(loader)
    try:
        for step in steps:
            yield step, next(batches)
    finally:
        if processes:  # A traceback may keep the iterator, and so its workers, alive.
            batches._shutdown_workers()  # type: ignore[attr-defined]


class _StepDataset(Dataset[Any]):
    """Maps a step to its finished batch, so that a DataLoader sends each worker whole batches."""

    def __init__(self, dataset: CaptionDataset, collate_fn: Collate, seed: int) -> None:
        self._dataset, self._collate, self._seed = dataset, collate_fn, seed

    def __getitem__(self, step: Any) -> Any:
        with _seeded(self._seed, step):
            return self._collate(self._dataset.__getitems__(step.sample_indices()))


def _seeded(seed: int, step: Step) -> AbstractContextManager[None]:
    return globals_restored(order.key("step", seed, step.shuffle_seed, int(step.indices[0])))


def _unchanged(batch: Any) -> Any:
    return batch
