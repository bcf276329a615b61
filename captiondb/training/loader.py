"""`Loader`: the same batches as a DataLoader, faster, resumable and split across ranks."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from captiondb.runtime.arguments import check_int
from captiondb.training.dataset import CaptionDataset
from captiondb.training.delivery import Channels, Delivery
from captiondb.training.sampler import Scheduled
from captiondb.training.schedule import Pass, Schedule
from captiondb.training.workers import Batches, Collate, default_workers, in_processes, on_threads


class Loader(Scheduled):
    """Batches of a `CaptionDataset`. Every pass is a whole new epoch, starting from 0.

    The batches are the same for any `num_workers`. `rank` and `world_size` default to
    torch.distributed's; every rank takes the same steps with batches of the same size, and with
    several ranks `batch["valid"]` is false for padding. `mean`, `std` and `dtype` turn images into
    `(image / 255 - mean) / std` on `device`.
    `pad` fills a short batch too, and `output="numpy"` gives arrays in place of tensors.
    With `steps`, a pass is that many full batches, which run on through the epochs' edges, and the
    next pass goes on from there. `set_epoch` then chooses a pass.
    """

    batch_sampler = None  # Lightning reads it from any validation loader that has a `sampler`.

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

    def __iter__(self) -> Iterator[Any]:
        current = self._schedule.begin(skip_finished_epoch=True)
        with closing(self._batches(current)) as batches:
            for step, batch in self._delivery.deliver(batches):
                self._schedule.progress.handed_out(current.generation, step)
                yield batch
        self._schedule.progress.ended(current.generation, current.epoch)

    def _batches(self, current: Pass) -> Batches:
        workers = default_workers() if self._workers is None else self._workers
        if self.dataset._runs_user_code:
            return in_processes(
                self.dataset, current, self._collate_fn, workers, self._delivery.pinned_for()
            )
        allocator = self._delivery.allocator()
        return on_threads(
            self.dataset, current, self._collate_fn, workers, self.batch_size, allocator
        )
