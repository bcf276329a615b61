"""What users and trainers see of a schedule, and the batch sampler."""

from collections.abc import Iterator, Mapping
from typing import Any

from captiondb.errors import UsageError
from captiondb.runtime import callers
from captiondb.runtime.arguments import check_seed
from captiondb.runtime.messages import call_text
from captiondb.training.schedule import Pass, Schedule


class Scheduled:
    """The methods that a loader and a batch sampler share: length, epoch and checkpoints."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __len__(self) -> int:
        """The steps in a whole pass, on each rank."""
        return len(self._schedule)

    @property
    def batch_size(self) -> int | None:
        return None if self._schedule.max_tokens else self._schedule.batch_size

    @property
    def sampler(self) -> "Scheduled":
        """Itself: this is where trainers look for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch.

        Args:
            epoch: Its number. That of a state which has just been loaded keeps its progress.
        """
        self._schedule.progress.set_epoch(check_seed("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the progress after the last batch, as small JSON that all ranks agree on."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from that state, with any number of ranks and workers.

        Args:
            state: What `state_dict` gave, for the same data and settings. Any other is an error.
        """
        self._schedule.load_state_dict(state)


class BatchSampler(Scheduled):
    """`Loader`'s schedule as lists of indices, for a DataLoader's `batch_sampler`.

    A DataLoader's workers take batches ahead of training, and this one's state counts those. To
    resume, save the state of a `StatefulDataLoader` around it, or use a `Loader`.
    """

    def __repr__(self) -> str:
        return call_text(type(self).__name__, **self._schedule.arguments())

    def __iter__(self) -> Iterator[list[int]]:
        return _Batches(self._schedule)


class _Batches(Iterator[list[int]]):
    """One pass, which begins with its first batch.

    A DataLoader with workers asks for several batches ahead, and then for one more as it hands out
    each, even when there are none left. Only those later calls show how far the user has come.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._pass: Pass | None = None
        self._given = self._asked = 0
        self._has_given_all = self._is_exhausted = False

    def __next__(self) -> list[int]:
        current = self._pass = self._pass or self._begin()
        step = next(current.steps, None)
        if step is not None:
            self._given, self._has_given_all = self._given + 1, step.is_last
        if not callers.is_prefetching():
            self._asked += 1
            if self._asked <= self._given:
                self._check_epoch(current)
                current.compare_ranks(is_last=self._has_given_all and self._asked == self._given)
        if step is not None:
            current.handed_out(step)
            return step.sample_indices()
        if not self._is_exhausted:
            self._is_exhausted = True
            current.ended()
        if self._asked > self._given:
            current.await_ranks()
        raise StopIteration

    def __del__(self) -> None:
        if self._pass is not None:
            self._pass.close()

    def _begin(self) -> Pass:
        if not self._schedule.can_be_sharded() and callers.is_sharded_by_accelerate():
            raise UsageError(
                "accelerator.prepare splits this batch_sampler's batches across ranks again, which "
                "loses records. Leave the DataLoader out of prepare, or use a Loader."
            )
        # StatefulDataLoader starts a pass of its own after a finished one, so that must stay empty.
        return self._schedule.begin(skip_finished_epoch=False)

    def _check_epoch(self, current: Pass) -> None:
        if self._asked == 1 and (epoch := current.overruled_by) is not None:
            raise UsageError(
                f"set_epoch({epoch}) came after this DataLoader's workers had begun epoch "
                f"{current.epoch}, which they would repeat. Lightning does this when it resumes. "
                "Use a Loader or a StatefulDataLoader, or set the epoch before the loop."
            )
