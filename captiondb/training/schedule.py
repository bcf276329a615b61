"""Which records form each batch, and the checkpoint that resumes it. Both loaders run this."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch.distributed

from captiondb.augment.crops import AspectBuckets
from captiondb.augment.recipe import Recipe
from captiondb.errors import CaptionDBError, UsageError
from captiondb.runtime.arguments import check_int, check_seed
from captiondb.runtime.log import logger
from captiondb.sampling import order
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Population
from captiondb.training import stream
from captiondb.training.batching import Batching, Bucketed, Consecutive, Step, rank_steps

_STATE_VERSION = 1


class Progress:
    """How far training has come: an epoch, and the samples of it that all ranks have consumed.

    Every pass is a whole new epoch, unless a checkpoint was loaded just before it. The pass that
    handed out the latest batch sets the progress, so a look at another pass from inside the
    training loop does not move it. Passes from before a `move_to` no longer do.

    With `steps`, `epoch` counts passes and `consumed` their steps.
    """

    def __init__(self) -> None:
        self.epoch = self.consumed = 0
        self.begun = False  # A pass has taken this epoch, so the next one takes another.
        self._held = False  # `set_epoch` has asked for this very epoch.
        self._generation = 0  # counts the calls of `move_to`
        self._reported = -1  # the last generation whose pass went on in spite of `set_epoch`

    def move_to(self, epoch: int, consumed: int) -> None:
        self._start(epoch, consumed)
        self._generation += 1

    def _start(self, epoch: int, consumed: int = 0) -> None:
        self.epoch, self.consumed, self.begun, self._held = epoch, consumed, False, False

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.move_to(epoch, 0)
        elif self.begun:
            # The next pass starts this epoch again. The generation stays, as the pass under way
            # may be the one meant: Lightning starts a DataLoader's workers, then sets the epoch.
            self._start(epoch)
        self._held = True

    def begin(self, skip: bool) -> int:
        """Start a pass, and return its generation. `skip` passes over an epoch not asked for."""
        if self.begun or (skip and not self._held):
            self._start(self.epoch + 1)
        self.begun = True
        return self._generation

    def handed_out(self, generation: int, step: Step) -> None:
        if generation == self._generation:
            (self.epoch, self.consumed), self.begun = step.progress, True
        elif self._held and not self.begun and self._reported != generation:
            self._reported = generation
            logger.warning(
                "set_epoch({}) came after a pass had begun, which keeps epoch {}'s order and "
                "crops. Lightning does this when it resumes a DataLoader that has workers: give "
                "it a Loader instead.",
                *(self.epoch, step.epoch),
            )

    def ended(self, generation: int, epoch: int) -> None:
        if generation == self._generation:
            self._start(epoch + 1)


class StateMismatch(CaptionDBError, ValueError):
    """A checkpoint that does not fit: both a fault of the data and a wrong argument."""


class Schedulable(Protocol):
    """What a schedule needs of a dataset."""

    _recipe: Recipe

    def __len__(self) -> int: ...

    def _population(self) -> Population: ...


class Schedule:
    """One rank's steps, epoch after epoch, and how far they have come.

    All ranks take as many steps, of equal size. A checkpoint goes on exactly with any number of
    ranks (with buckets, of the same global batch size), and is refused for other data or settings.
    """

    _steps: int | None = None
    # With `steps`: a step's number over all passes, and its offset in the stream.
    _resumed_at = 0, 0
    _bucket_stream: tuple[Any, stream.BucketStream] | None = None
    _warned_of_no_batch = False

    def __init__(
        self,
        dataset: Schedulable,
        batch_size: int,
        rank: int | None,
        world_size: int | None,
        drop_last: bool,
        pad: bool = False,
        steps: int | None = None,
    ) -> None:
        if pad and drop_last:
            raise UsageError("pad fills the last batch and drop_last drops it: choose one")
        if steps is not None:
            self._steps = check_int("steps", steps, 1)
            if not len(dataset):
                raise UsageError(f"steps={steps} needs records to draw, and the dataset has none")
        self._pad = pad
        self._dataset, self._recipe, self._drop_last = dataset, dataset._recipe, bool(drop_last)
        self.batch_size = check_int("batch_size", batch_size, 1)
        self._rank = None if rank is None else check_int("rank", rank, 0)
        self._world_size = None if world_size is None else check_int("world_size", world_size, 1)
        if rank is not None and world_size is not None:
            self.ranks()
        self.progress = Progress()
        self._warned = False
        self._logged: tuple[int, int] | None = None
        self._bucketed: tuple[Any, Batching] | None = None
        self._buckets: dict[str, Indices] = {}

    def arguments(self) -> dict[str, Any]:
        """For a repr. Those left at their defaults are None."""
        return {
            "batch_size": self.batch_size,
            "rank": self._rank,
            "world_size": self._world_size,
            "drop_last": self._drop_last or None,
            "pad": self._pad or None,
            "steps": self._steps,
        }

    def ranks(self) -> tuple[int, int]:
        """Looked up on use: a trainer may start its process group after the loader is made."""
        rank, world_size = 0, 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        elif self._rank is None and (self._world_size or 1) > 1:
            raise UsageError("world_size needs a rank too, as torch.distributed is not running")
        world_size = self._world_size or world_size
        rank = self._rank if self._rank is not None else rank if world_size > 1 else 0
        if rank >= world_size:
            raise UsageError(f"rank must be below world_size ({world_size}), not {rank}")
        return rank, world_size

    def can_be_sharded(self) -> bool:
        """Whether these are all the batches, with none short but the last, as Accelerate needs."""
        return self.ranks()[1] == 1 and self._recipe.buckets is None

    def __len__(self) -> int:
        return self._steps or len(self._batching(self._dataset._population(), self.progress.epoch))

    def begin(self, *, skip_finished_epoch: bool) -> "Pass":
        """`skip_finished_epoch` goes on to the next epoch after a state saved at the last batch."""
        progress, population = self.progress, self._dataset._population()
        rank, world_size = self.ranks()
        left = not progress.consumed or self._has_steps_left(population)
        if world_size > 1 and progress.begun and left and not self._warned:
            self._warned = True
            logger.warning(
                "Rank {} left epoch {} unfinished and goes on to the next. Unless every rank does, "
                "they repeat and lose records: call set_epoch before each pass.",
                *(rank, progress.epoch),
            )
        generation = progress.begin(skip=skip_finished_epoch and not left)
        if world_size > 1 and self._logged != (rank, world_size):
            self._logged = rank, world_size
            logger.info(
                "Rank {} of {} takes {} of every {} records: {:,} steps for {:,} records.",
                *(rank, world_size, self.batch_size, self.batch_size * world_size),
                *(len(self), len(self._dataset)),
            )
        if self._steps is None:
            batching = self._batching(population, progress.epoch)
            size = self.batch_size if self._pad else None
            steps = rank_steps(batching, progress.epoch, progress.consumed, rank, world_size, size)
        else:
            steps = self._streamed_steps(population, self._steps)
        return Pass(population, steps, progress.epoch, generation)

    def _has_steps_left(self, population: Population) -> bool:
        if self._steps is not None:
            return self.progress.consumed < self._steps
        return any(self._batching(population, self.progress.epoch).batches(self.progress.consumed))

    def _streamed_steps(self, population: Population, steps: int) -> Iterator[Step]:
        (rank, world_size), buckets = self.ranks(), self._recipe.buckets
        number, done, count = self.progress.epoch, self.progress.consumed, len(self._dataset)
        size = self.batch_size * world_size
        if buckets is None:
            batches = stream.consecutive(self._offset(steps), count, size)
        else:
            identity = population.describe(), size
            if self._bucket_stream is None or self._bucket_stream[0] != identity:
                self._bucket_stream = identity, stream.BucketStream(size)
            buckets_in = partial(self._bucket_of_each, population, buckets=buckets)
            batches = self._bucket_stream[1].batches(number * steps + done, buckets_in)
        marked = world_size > 1 or self._pad
        return (
            stream.rank_step(batch, count, rank, world_size)._replace(
                valid=np.ones(self.batch_size, bool) if marked else None, progress=(number, step)
            )
            for step, batch in zip(range(done + 1, steps + 1), batches, strict=False)
        )

    def _offset(self, steps: int) -> int:
        """Where in the stream the next step starts. Before a resume, batches may have differed."""
        step = self.progress.epoch * steps + self.progress.consumed
        since, offset = self._resumed_at if step >= self._resumed_at[0] else (0, 0)
        return offset + (step - since) * self.batch_size * self.ranks()[1]

    def _batching(self, population: Population, epoch: int) -> Batching:
        batching = self._epoch_batching(population, epoch)
        if self._drop_last and not len(batching) and not self._warned_of_no_batch:
            self._warned_of_no_batch = True
            logger.warning(
                "{:,} records fill no batch of {:,}, so drop_last leaves nothing to train on. Use "
                "Loader(..., steps=N), whose batches are full and run on through the epochs.",
                *(len(self._dataset), self.batch_size * self.ranks()[1]),
            )
        return batching

    def _epoch_batching(self, population: Population, epoch: int) -> Batching:
        size, buckets = self.batch_size * self.ranks()[1], self._recipe.buckets
        if buckets is None:
            return Consecutive(len(self._dataset), size, self._drop_last)
        identity = (population.describe(), epoch, size)
        if self._bucketed is None or self._bucketed[0] != identity:
            key = order.key("buckets", population.seed, epoch) if population.shuffled else None
            members = self._bucket_of_each(population, epoch, buckets)
            self._bucketed = identity, Bucketed(members, size, self._drop_last, key)
        return self._bucketed[1]

    def _bucket_of_each(
        self, population: Population, epoch: int, buckets: AspectBuckets
    ) -> Indices:
        if len(self._dataset) != population.count:
            raise UsageError(
                "AspectBuckets cannot follow an overridden __len__: use a view instead"
            )
        draws = population.draw(np.arange(population.count), epoch)
        members = np.empty(population.count, np.int64)
        for source, store in enumerate(population.stores):
            if store.fingerprint not in self._buckets:
                self._buckets[store.fingerprint] = buckets.buckets(store.sizes()).astype(np.int32)
            chosen = draws.sources == source
            members[chosen] = self._buckets[store.fingerprint][draws.positions[chosen]]
        return members

    def _settings(self) -> dict[str, Any]:
        settings = self._dataset._population().describe() | self._recipe.describe()
        settings["drop_last"] = self._drop_last
        if self._steps is not None:
            settings["steps"] = self._steps
        if self._recipe.buckets:
            settings["batch_size * world_size"] = self.batch_size * self.ranks()[1]
        return settings

    def state_dict(self) -> dict[str, Any]:
        progress = {"epoch": self.progress.epoch, "consumed": self.progress.consumed}
        if self._steps is not None:
            progress["offset"] = self._offset(self._steps)
        return {"version": _STATE_VERSION, **progress, "settings": self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            if state["version"] > _STATE_VERSION:
                raise StateMismatch("This state comes from a newer captiondb. Upgrade captiondb.")
            epoch, consumed, saved = state["epoch"], state["consumed"], dict(state["settings"])
        except (KeyError, TypeError):
            raise StateMismatch(f"This is not a loader's state_dict(): {state!r:.200}") from None
        settings = self._settings()
        differences = [
            f"{name} was {saved.get(name)!r} and is {settings.get(name)!r}"
            for name in dict.fromkeys(chain(settings, saved))
            if saved.get(name) != settings.get(name)
        ]
        if differences:
            raise StateMismatch(
                f"This state is of other data or settings: {'; '.join(differences)}. Put those "
                "back, or start an epoch afresh with set_epoch."
            )
        epoch = check_seed("epoch", epoch)
        consumed = check_int("consumed", consumed, 0, self._steps or len(self._dataset))
        if self._steps is not None:
            offset = check_int("offset", state.get("offset"), 0)
            self._resumed_at = epoch * self._steps + consumed, offset
        self.progress.move_to(epoch, consumed)


class Pass(NamedTuple):
    """One loop over a loader. Its population is fixed as it begins."""

    population: Population
    steps: Iterator[Step]
    epoch: int
    generation: int  # see `Progress`
