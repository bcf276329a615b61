"""What users and trainers see of a schedule, and the batch sampler."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_seed
from captiondb.runtime.text import call_text
from captiondb.training.schedule import Schedule


class Scheduled:
    """The methods that a loader and a batch sampler share: length, epoch and checkpoints."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __len__(self) -> int:
        """The steps in a whole pass, on each rank."""
        return len(self._schedule)

    @property
    def batch_size(self) -> int:
        return self._schedule.batch_size

    @property
    def sampler(self) -> "Scheduled":
        """Itself: this is where trainers look for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. The epoch of a state just loaded keeps its progress."""
        self._schedule.progress.set_epoch(check_seed("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """The progress after the last batch handed out, as small JSON, the same on all ranks."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from that state, with any number of ranks and workers."""
        self._schedule.load_state_dict(state)


class BatchSampler(Scheduled):
    """`Loader`'s schedule as lists of indices, for a DataLoader's `batch_sampler`.

    A DataLoader's workers take batches ahead of training, and this one's state counts those. To
    resume, save the state of a `StatefulDataLoader` around it, or use a `Loader`.
    """

    def __repr__(self) -> str:
        return call_text(type(self).__name__, **self._schedule.arguments())

    def __iter__(self) -> Iterator[list[int]]:
        if not self._schedule.can_be_sharded() and _sharded_by_accelerate():
            raise UsageError(
                "accelerator.prepare splits this batch_sampler's batches across ranks again, which "
                "loses records. Leave the DataLoader out of prepare, or use a Loader."
            )
        # StatefulDataLoader starts a pass of its own after a finished one, so that must stay empty.
        current = self._schedule.begin(skip_finished_epoch=False)
        for step in current.steps:
            self._schedule.progress.handed_out(current.generation, step)
            yield step.sample_indices()
        self._schedule.progress.ended(current.generation, current.epoch)


def _sharded_by_accelerate() -> bool:
    """Whether a caller is one of Accelerate's wrappers that share batches among processes.

    The stack is the only evidence. `prepare` wraps the batch sampler of every DataLoader, whatever
    its type, and has no switch for one that is split already. The wrapper reads only what Lightning
    reads too (`batch_size`, `drop_last`, `sampler`), and then iterates. Nor does Accelerate's
    global state tell: it is the same when the DataLoader is rightly left out of `prepare`. Without
    this check, each of two ranks would drop half of its records in silence.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            wrapper = frame.f_locals.get("self")
            # A BatchSamplerShard has the count itself, and a DataLoaderDispatcher in its state.
            if getattr(getattr(wrapper, "state", wrapper), "num_processes", 1) > 1:
                return True
    return False
