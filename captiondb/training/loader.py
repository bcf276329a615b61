"""`Loader`: the same batches as a DataLoader, faster, resumable and split across ranks."""

from collections.abc import Iterator
from contextlib import closing
from multiprocessing.context import BaseContext
from typing import Any

import torch

from captiondb.pipeline.render import Renderer
from captiondb.runtime.arguments import check_int
from captiondb.runtime.messages import call_text, logger
from captiondb.training.collate import Collate
from captiondb.training.dataset import CaptionDataset
from captiondb.training.delivery import Channels, Delivery
from captiondb.training.hooks import expect_new_pipelines
from captiondb.training.mix import wrong_kind
from captiondb.training.processes import WorkerProcesses
from captiondb.training.ranks import Ranks
from captiondb.training.sampler import Scheduled
from captiondb.training.schedule import Pass, Schedule
from captiondb.training.workers import Batches, default_workers, on_threads


class Loader(Scheduled):
    """Batches of a `CaptionDataset` or a `ChatDataset`. Every loop is a whole new epoch.

    The first is the dataset's epoch, or 0. Every rank takes the same steps, with batches of
    `batch_size` or `max_tokens`. With several ranks, `batch["valid"]` is false for padding.

    Args:
        dataset: Its `set_epoch` chooses the next loop, as the loader's does.
        batch_size: The samples in a batch, on each rank.
        max_tokens: For a `ChatDataset`, in place of `batch_size`. Samples of like length share a
            batch, which has at most this many tokens with its padding.
        num_workers: Threads, or processes if the dataset has a `transform` or a `process`. The
            batches are the same for any number. By default, this rank's share of the cores.
        rank: Which share of the data to give. By default, that of `group`.
        world_size: The number of shares. Give 1 for a loop that only this rank runs.
        group: The data-parallel process group or device mesh. By default Accelerate's, or else all
            ranks. Its ranks are checked to have the same data, seed and epoch.
        drop_last: Drop a short last batch.
        pad: Fill a short last batch instead.
        steps: Make each loop this many full batches, which run on through the epochs' edges. The
            next loop goes on from there, and `set_epoch` chooses a loop.
        collate_fn: Makes a batch from a list of samples.
        device: Where the batch's tensors go.
        mean: With this, `std` or `dtype`, images become `(image / 255 - mean) / std`.
        std: One number or three, as `mean` is.
        dtype: A floating-point type, by default float32. With an image processor, that of its
            pixels, and `mean` and `std` are refused.
        output: "numpy" gives arrays in place of tensors.
        multiprocessing_context: How worker processes start.
        persistent_workers: Keep those from one loop to the next, as a DataLoader does. They then
            do not see what you change in your functions or their objects.
    """

    _logged_workers: tuple[int, str] | None = None

    def __init__(
        self,
        dataset: CaptionDataset,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        num_workers: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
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
        persistent_workers: bool = False,
    ) -> None:
        if not isinstance(dataset, CaptionDataset):
            cure = " Wrap a reader as CaptionDataset(reader, crop=...)."
            raise wrong_kind("dataset must be a CaptionDataset", dataset, cure)
        ranks = Ranks(rank, world_size, group)
        if (batch_size is None) == (max_tokens is None):
            raise TypeError("Loader takes either batch_size or, for a ChatDataset, max_tokens")
        size = 1 if batch_size is None else batch_size
        super().__init__(Schedule(dataset, size, ranks, drop_last, pad, steps, max_tokens))
        self.dataset = dataset
        self._workers = None if num_workers is None else check_int("num_workers", num_workers, 0)
        self._collate_fn = collate_fn
        if collate_fn is not None:
            expect_new_pipelines()
        recipe = dataset.__captiondb_feed__().maker.recipe
        self._delivery = Delivery(recipe, device, mean, std, dtype, output)
        self._processes = WorkerProcesses(multiprocessing_context, persistent_workers)

    @property
    def batch_sampler(self) -> "Loader":
        """Itself: Lightning looks here for `sampler`, and with DeepSpeed for `batch_size`."""
        return self

    def __repr__(self) -> str:
        own = {
            "num_workers": self._workers,
            "collate_fn": self._collate_fn,
            "multiprocessing_context": self._processes.context,
            "persistent_workers": self._processes.persistent or None,
        }
        settings = self._schedule.arguments() | own | self._delivery.arguments()
        return call_text(type(self).__name__, self.dataset, **settings)

    def __iter__(self) -> Iterator[Any]:
        current = self._schedule.begin(skip_finished_epoch=True)
        # A hook or a `collate_fn` is given bytes, so the threads can normalise only without them.
        is_plain = self._collate_fn is None and not current.feed.runs_user_code
        renderer = self._delivery.renderer(may_normalise=is_plain)
        with closing(current), closing(self._batches(current, renderer)) as batches:
            for step, batch in self._delivery.deliver(batches, renderer):
                current.compare_ranks(is_last=step.is_last)
                current.handed_out(step)
                yield batch
            current.await_ranks()
        current.ended()

    def _batches(self, current: Pass, renderer: Renderer) -> Batches:
        dataset, delivery = self.dataset, self._delivery
        if current.feed.runs_user_code:
            collate_fn, count = self._collate_fn or dataset.collate, self._count("processes")
            return self._processes.batches(
                dataset, current, collate_fn, count, delivery.pinned_for()
            )
        count = self._count("threads")
        return on_threads(current, self._collate_fn, count, self._schedule.batch_size, renderer)

    def _count(self, kind: str) -> int:
        """The default is found on use: a trainer may start its ranks after the loader is made."""
        if self._workers is not None:
            return self._workers
        count, reason = choice = default_workers()
        if choice != self._logged_workers:
            self._logged_workers = choice
            logger.info("The Loader uses num_workers={} ({}), as {}.", count, kind, reason)
        return count
