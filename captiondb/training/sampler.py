"""What users and trainers see of a schedule, and the batch sampler."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_seed
from captiondb.training.schedule import Schedule


class Scheduled:
    """The methods that a loader and a batch sampler share."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __len__(self) -> int:
        """The steps in a whole epoch, on each rank."""
        return len(self._schedule)

    @property
    def batch_size(self) -> int:
        return self._schedule.batch_size

    @property
    def sampler(self) -> "Scheduled":
        """Itself: this is where trainers look for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. The epoch of a state just loaded keeps its place."""
        self._schedule.place.set_epoch(check_seed("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as small JSON, the same on all ranks."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from that place, with any number of ranks and workers."""
        self._schedule.load_state_dict(state)


class BatchSampler(Scheduled):
    """A DataLoader's workers take batches ahead of training, and this one's state counts those.

    To resume, save the state of a `StatefulDataLoader` around it, or use a `Loader`.
    """

    def __iter__(self) -> Iterator[list[int]]:
        if not self._schedule.can_be_dealt_out() and _accelerate_deals_out():
            raise UsageError(
                "accelerator.prepare splits this batch_sampler's batches across ranks again, which "
                "loses records. Leave the DataLoader out of prepare, or use a Loader."
            )
        # StatefulDataLoader starts a pass of its own after a spent one, so that must stay empty.
        current = self._schedule.begin(skip_spent_epoch=False)
        for step in current.steps:
            self._schedule.place.handed_out(current.era, step)
            yield step.tickets()
        self._schedule.place.ended(current.era, current.epoch)


def _accelerate_deals_out() -> bool:
    """Whether a caller is one of Accelerate's wrappers that share batches among processes.

    They tell a sampler nothing and cannot be turned off, so the stack is the only evidence.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            wrapper = frame.f_locals.get("self")
            # A BatchSamplerShard has the count itself, and a DataLoaderDispatcher in its state.
            if getattr(getattr(wrapper, "state", wrapper), "num_processes", 1) > 1:
                return True
    return False
