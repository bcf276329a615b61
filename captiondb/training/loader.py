"""`Loader`: the same batches as a DataLoader, faster, resumable and split across ranks."""

from collections.abc import Iterator
from contextlib import closing
from multiprocessing.context import BaseContext
from typing import Any

import torch

from captiondb.augment.samples import Levels
from captiondb.runtime.arguments import check_int
from captiondb.runtime.log import logger
from captiondb.runtime.text import call_text
from captiondb.training.dataset import CaptionDataset
from captiondb.training.delivery import Channels, Delivery
from captiondb.training.processes import WorkerProcesses
from captiondb.training.sampler import Scheduled
from captiondb.training.schedule import Pass, Schedule
from captiondb.training.worker_count import default_workers
from captiondb.training.workers import Batches, Collate, on_threads


class Loader(Scheduled):
    """Batches of a `CaptionDataset`. Every pass is a whole new epoch, starting from 0.

    The batches are the same for any `num_workers`. `rank` and `world_size` default to
    torch.distributed's; every rank takes the same steps with batches of the same size, and with
    several ranks `batch["valid"]` is false for padding. `mean`, `std` and `dtype` turn images into
    `(image / 255 - mean) / std` on `device`.
    `pad` fills a short batch too, and `output="numpy"` gives arrays in place of tensors.
    With `steps`, a pass is that many full batches, which run on through the epochs' edges, and the
    next pass goes on from there. `set_epoch` then chooses a pass.

    Workers are threads, or processes if the dataset has a `transform` or a `process`. Those start
    by `multiprocessing_context`, as a DataLoader's do, and last from one pass to the next.
    """

    batch_sampler = None  # Lightning reads it from any validation loader that has a `sampler`.
    _logged_workers: tuple[int, str] | None = None

    def __init__(
        self,
        dataset: CaptionDataset,
        batch_size: int,
        *,
        num_workers: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        pad: bool = False,
        steps: int | None = None,
        collate_fn: Collate | None = None,
        device: torch.device | str | int | None = None,
        mean: Channels | None = None,
        std: Channels | None = None,
        dtype: Any = None,
        output: str = "torch",
        multiprocessing_context: str | BaseContext | None = None,
    ) -> None:
        if not isinstance(dataset, CaptionDataset):
            raise TypeError(
                f"dataset must be a CaptionDataset, not a {type(dataset).__name__}. Wrap a reader "
                "as CaptionDataset(reader, crop=...)."
            )
        super().__init__(Schedule(dataset, batch_size, rank, world_size, drop_last, pad, steps))
        self.dataset = dataset
        self._workers = None if num_workers is None else check_int("num_workers", num_workers, 0)
        self._collate_fn = collate_fn
        self._delivery = Delivery(dataset._recipe.views, device, mean, std, dtype, output)
        self._processes = WorkerProcesses(multiprocessing_context)

    def __repr__(self) -> str:
        own = {
            "num_workers": self._workers,
            "collate_fn": self._collate_fn,
            "multiprocessing_context": self._processes.context,
        }
        settings = self._schedule.arguments() | own | self._delivery.arguments()
        return call_text(type(self).__name__, self.dataset, **settings)

    def __iter__(self) -> Iterator[Any]:
        current = self._schedule.begin(skip_finished_epoch=True)
        # A hook or a `collate_fn` is given bytes, so the threads can normalise only without them.
        plain = self._collate_fn is None and not self.dataset._runs_user_code
        levels = self._delivery.levels() if plain else None
        with closing(self._batches(current, levels)) as batches:
            for step, batch in self._delivery.deliver(batches, looked_up=levels is not None):
                self._schedule.progress.handed_out(current.generation, step)
                yield batch
        self._schedule.progress.ended(current.generation, current.epoch)

    def _batches(self, current: Pass, levels: Levels | None) -> Batches:
        dataset, delivery = self.dataset, self._delivery
        if dataset._runs_user_code:
            collate_fn, count = self._collate_fn or dataset.collate, self._count("processes")
            return self._processes.batches(
                dataset, current, collate_fn, count, delivery.pinned_for()
            )
        count, allocator = self._count("threads"), delivery.allocator()
        return on_threads(
            dataset, current, self._collate_fn, count, self.batch_size, allocator, levels
        )

    def _count(self, kind: str) -> int:
        """The default is found on use: a trainer may start its ranks after the loader is made."""
        if self._workers is not None:
            return self._workers
        count, reason = choice = default_workers()
        if choice != self._logged_workers:
            self._logged_workers = choice
            logger.info("The Loader uses num_workers={} ({}), as {}.", count, kind, reason)
        return count
