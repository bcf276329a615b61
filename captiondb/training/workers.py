"""Steps to batches, in the caller or on threads, and how many workers a loader has by default."""

import os
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

import torch

from captiondb.pipeline.render import PART_IMAGES, Batch, Renderer
from captiondb.runtime.environment import allowed_cores, cpu_quota
from captiondb.runtime.threads import Threads
from captiondb.sampling import order
from captiondb.training.batching import Step
from captiondb.training.collate import Collate
from captiondb.training.hooks import globals_restored
from captiondb.training.ranks import is_distributed
from captiondb.training.schedule import Pass

Batches = Generator[tuple[Step, Any], None, None]

_SPARE_BATCHES = 2  # begun ahead, beyond those that give every thread a part
_FETCHED_AT_ONCE = 3  # batches from a URL, each on a thread that mostly waits


def on_threads(
    current: Pass, collate_fn: Collate | None, threads: int, batch_size: int, renderer: Renderer
) -> Batches:
    """Threads write straight into the batch. With none, the caller's own thread does."""
    maker, population = current.feed.maker, current.feed.population
    # A tokenizer that cannot run beside the user's loop runs in it.
    early = maker.texts_for_threads() if threads else None

    def begun(step: Step) -> Batch:
        return Batch(maker.plan(population, step.rows, step.share.turns), renderer)

    def finished(step: Step, batch: Batch, texts: Any) -> tuple[Step, Any]:
        texts = maker.texts(batch.plan) if early is None else texts
        if collate_fn is None:
            return step, maker.batch(batch, texts)
        with seeded(population.seed, step):
            return step, collate_fn(maker.rows(batch, texts))

    if threads == 0:
        for step in current.steps:
            yield finished(step, begun(step).render_all(), None)
        return

    def start(step: Step) -> tuple[Batch, Any, list[Future[None]]]:
        batch = begun(step)
        parts = [pool.submit(batch.render, part) for part in batch.parts()]
        return batch, early and early(batch.plan), parts

    prefetch = -(-threads * PART_IMAGES // max(batch_size, PART_IMAGES)) + _SPARE_BATCHES
    is_processed = maker.recipe.image_processor is not None
    remote = any(store.is_remote for store in population.stores)
    pool, owner = Threads(threads), os.getpid()
    planners = Threads(_FETCHED_AT_ONCE) if remote else pool
    try:
        started = ((step, planners.submit(start, step)) for step in current.steps)
        # The first batch has the network to itself, and finds parts of the index for the others.
        waiting = deque(islice(started, 1 if remote or is_processed else prefetch))
        while waiting:
            step, planned = waiting.popleft()
            batch, texts, parts = planned.result()
            if (
                is_processed
            ):  # Such a batch may take a gigabyte, and then has a part for each image.
                prefetch = -(-threads // len(parts)) + 1
            waiting.extend(islice(started, max(prefetch - 1 - len(waiting), 0)))
            parts[-1].exception()  # Waiting for the last first saves waking for each.
            for part in parts:
                part.result()
            waiting.extend(islice(started, int(len(waiting) < prefetch)))
            yield finished(step, batch, texts)
            check_not_forked(owner)
    finally:
        if os.getpid() == owner:  # In a child, threads that are gone may hold the pools' locks.
            pool.stopping.set()  # Its threads may be fetching too.
            planners.stop()
            pool.stop()


def seeded(seed: int, step: Step) -> AbstractContextManager[None]:
    """The global generators, as a `collate_fn` finds them in this step."""
    indices, turns, _ = step.share
    return globals_restored(order.key("step", seed, turns[0].shuffle_seed, int(indices[0])))


def check_not_forked(owner: int) -> None:
    """A forked child has none of its parent's workers, and would wait for them for ever."""
    if os.getpid() != owner:
        raise RuntimeError(
            "This loop over a Loader began before the process was forked, and its workers belong "
            "to the parent. Start a new loop over the loader in this process."
        )


_MOST = 16


def default_workers() -> tuple[int, str]:
    """The number, and the reason for it in words."""
    ranks, cores = _ranks_here(), allowed_cores()
    shared = f", shared by {ranks} ranks" if ranks > 1 else ""
    if _is_slurm_task():
        # SLURM usually binds each task to its own cores, but can be told not to.
        on_node = _number("SLURM_CPUS_ON_NODE") // ranks
        share = min(cores, _number("SLURM_CPUS_PER_TASK") or on_node or cores)
        choices = [(share, f"SLURM gives this task {share} cores")]
    else:
        choices = [(cores // ranks, f"there are {cores} cores{shared}")]
    if quota := cpu_quota():
        choices.append((quota // ranks, f"the container has a quota of {quota} cores{shared}"))
    choices.append((_MOST, f"the default is at most {_MOST}"))
    count, reason = min(choices, key=lambda choice: choice[0])
    return max(count, 1), reason


def _number(variable: str) -> int:
    """0 if it is not set to one."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _world_size() -> int:
    return torch.distributed.get_world_size() if is_distributed() else 1


def _is_slurm_task() -> bool:
    """Whether each rank is a task of its own. Under `srun torchrun`, a task holds several."""
    ranks = max(_world_size(), _number("WORLD_SIZE"), _number("LOCAL_WORLD_SIZE"))
    return "SLURM_PROCID" in os.environ and max(_number("SLURM_NTASKS"), 1) >= ranks


def _ranks_here() -> int:
    """torchrun and SLURM say how many ranks share this machine. Lightning's launcher does not."""
    if ranks := _number("LOCAL_WORLD_SIZE"):
        return ranks
    if (world_size := _world_size()) == 1:
        return 1
    if _is_slurm_task() and (nodes := _number("SLURM_NNODES")):
        return -(-world_size // nodes)
    return min(world_size, torch.cuda.device_count() or world_size)
