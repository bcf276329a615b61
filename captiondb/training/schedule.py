"""Which records form each batch, and how far training has come. Both loaders run this."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
from loguru import logger
from numpy.typing import NDArray

from captiondb import order
from captiondb.arguments import check_int, check_seed
from captiondb.augment.crops import AspectBuckets
from captiondb.augment.recipe import Recipe
from captiondb.errors import CaptionDBError
from captiondb.order import Indices
from captiondb.population import Population
from captiondb.reader import LmdbReader
from captiondb.training.layout import Bucketed, Consecutive, Layout, rank_share
from captiondb.training.mix import Mix

_STATE_VERSION = 1


class Ticket(int):
    """An index that carries its epoch to whichever process fetches it."""

    epoch: int | None
    valid: bool | None


class Step(NamedTuple):
    """One rank's batch."""

    indices: Indices
    shuffle_seed: int
    epoch: int | None  # None draws on torch's generator. In a schedule, it is the shuffle seed.
    valid: NDArray[np.bool_] | None = None
    consumed: int = 0  # of the epoch's samples, by all ranks, after this step

    def tickets(self) -> list[int]:
        tickets = [Ticket(index) for index in self.indices.tolist()]
        for place, ticket in enumerate(tickets):
            ticket.epoch = self.epoch
            ticket.valid = None if self.valid is None else bool(self.valid[place])
        return list(tickets)

    @staticmethod
    def of(indices: Indices, tickets: Sequence[Any]) -> "Step":
        valid = None if tickets[0].valid is None else np.array([t.valid for t in tickets])
        return Step(indices, tickets[0].epoch, tickets[0].epoch, valid)


class StateMismatch(CaptionDBError, ValueError):
    """Both a fault of the data and a wrong argument."""


class Schedule:
    """Every pass is a whole new epoch, unless a state was loaded just before it."""

    def __init__(
        self,
        reader: LmdbReader | Mix,
        recipe: Recipe,
        batch_size: int,
        rank: int | None,
        world_size: int | None,
        drop_last: bool,
        pad: bool = False,
    ) -> None:
        if pad and drop_last:
            raise ValueError("pad fills the last batch and drop_last drops it: choose one")
        self._pad = pad
        self._reader, self._recipe, self._drop_last = reader, recipe, bool(drop_last)
        self.batch_size = check_int("batch_size", batch_size, 1)
        self._rank = None if rank is None else check_int("rank", rank, 0)
        self._world_size = None if world_size is None else check_int("world_size", world_size, 1)
        if rank is not None and world_size is not None:
            self.ranks()
        self._epoch = self._consumed = 0
        self._begun = False  # A pass has taken this epoch, so the next one takes another.
        self._held = False  # `set_epoch` has asked for this very epoch.
        self._turn = 0  # Only the latest pass moves the place.
        self._overtaken = 0  # the last turn that was reported for ignoring `set_epoch`
        self._logged: tuple[int, int] | None = None
        self._bucketed: tuple[Any, Layout] | None = None
        self._buckets: dict[str, Indices] = {}

    def ranks(self) -> tuple[int, int]:
        """Looked up on use: a trainer may start its process group after the loader is made."""
        rank, world_size = 0, 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        elif self._rank is None and (self._world_size or 1) > 1:
            raise ValueError("world_size needs a rank too, as torch.distributed is not running")
        world_size = self._world_size or world_size
        rank = self._rank if self._rank is not None else rank if world_size > 1 else 0
        if rank >= world_size:
            raise ValueError(f"rank must be below world_size ({world_size}), not {rank}")
        return rank, world_size

    def can_be_dealt_out(self) -> bool:
        """Whether these are all the batches, with none short but the last, as Accelerate needs."""
        return self.ranks()[1] == 1 and self._recipe.buckets is None

    def __len__(self) -> int:
        return len(self._layout(self._reader._population(), self._epoch))

    def set_epoch(self, epoch: int) -> None:
        epoch = check_seed("epoch", epoch)
        if epoch != self._epoch:
            self._move(epoch, 0)
        elif self._begun:
            # The next pass starts this epoch again. The turn stays, as the pass under way may be
            # the one meant: Lightning starts a DataLoader's workers first, and sets the epoch next.
            self._consumed, self._begun = 0, False
        self._held = True

    def _move(self, epoch: int, consumed: int) -> None:
        self._epoch, self._consumed, self._begun, self._held = epoch, consumed, False, False
        self._turn += 1

    def begin(self, *, skip_spent_epoch: bool) -> "Pass":
        """`skip_spent_epoch` goes on to the next epoch after a state saved at the last batch."""
        population = self._reader._population()
        spent = self._consumed and not any(
            self._layout(population, self._epoch).batches(self._consumed)
        )
        if self._begun or (spent and skip_spent_epoch and not self._held):
            self._move(self._epoch + 1, 0)
        self._begun = True
        self._turn += 1
        rank, world_size = self.ranks()
        layout = self._layout(population, self._epoch)
        if world_size > 1 and self._logged != (rank, world_size):
            self._logged = rank, world_size
            logger.info(
                "Rank {} of {} takes {} of every {} records: {:,} steps for {:,} records.",
                *(rank, world_size, self.batch_size, self.batch_size * world_size),
                *(len(layout), population.count),
            )
        steps = _steps(
            layout,
            self._epoch,
            self._consumed,
            rank,
            world_size,
            self.batch_size if self._pad else None,
        )
        return Pass(population, steps, self._turn)

    def handed_out(self, current: "Pass", step: Step) -> None:
        if current.turn == self._turn:
            self._consumed, self._begun = step.consumed, True
        elif self._held and not self._begun and self._overtaken != current.turn:
            self._overtaken = current.turn
            logger.warning(
                "set_epoch({}) came after a pass had begun, which keeps epoch {}'s order and "
                "crops. Lightning does this when it resumes a DataLoader that has workers: give "
                "it a Loader instead.",
                *(self._epoch, step.epoch),
            )

    def ended(self, current: "Pass") -> None:
        if current.turn == self._turn:
            self._move(self._epoch + 1, 0)

    def _layout(self, population: Population, epoch: int) -> Layout:
        size, buckets = self.batch_size * self.ranks()[1], self._recipe.buckets
        if buckets is None:
            return Consecutive(population.count, size, self._drop_last)
        identity = (population.describe(), epoch, size)
        if self._bucketed is None or self._bucketed[0] != identity:
            key = order.key("buckets", population.seed, epoch) if population.shuffled else None
            members = self._bucket_of_each(population, epoch, buckets)
            self._bucketed = identity, Bucketed(members, size, self._drop_last, key)
        return self._bucketed[1]

    def _bucket_of_each(
        self, population: Population, epoch: int, buckets: AspectBuckets
    ) -> Indices:
        draws = population.draw(np.arange(population.count), epoch)
        members = np.empty(population.count, np.int64)
        for source, store in enumerate(population.stores):
            if store.fingerprint not in self._buckets:
                self._buckets[store.fingerprint] = buckets.buckets(store.sizes()).astype(np.int32)
            chosen = draws.sources == source
            members[chosen] = self._buckets[store.fingerprint][draws.positions[chosen]]
        return members

    def _settings(self) -> dict[str, Any]:
        settings = self._reader._population().describe() | self._recipe.describe()
        settings["drop_last"] = self._drop_last
        if self._recipe.buckets:
            settings["batch_size * world_size"] = self.batch_size * self.ranks()[1]
        return settings

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self._epoch, "consumed": self._consumed}
        return {"version": _STATE_VERSION, **place, "settings": self._settings()}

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
        self._move(
            check_seed("epoch", epoch), check_int("consumed", consumed, 0, len(self._reader))
        )


class Pass(NamedTuple):
    population: Population
    steps: Iterator[Step]
    turn: int


def _steps(
    layout: Layout, epoch: int, consumed: int, rank: int, world_size: int, size: int | None
) -> Iterator[Step]:
    for batch in layout.batches(consumed):
        consumed += len(batch.indices)
        indices, valid = rank_share(batch, rank, world_size, size)
        yield Step(indices, epoch, epoch, valid if world_size > 1 or size else None, consumed)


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
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as small JSON, the same on all ranks."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from that place, with any number of ranks and workers."""
        self._schedule.load_state_dict(state)


class BatchSampler(Scheduled):
    def __iter__(self) -> Iterator[list[int]]:
        if not self._schedule.can_be_dealt_out() and _accelerate_deals_out():
            raise ValueError(
                "accelerator.prepare splits this batch_sampler's batches across ranks again, which "
                "loses records. Leave the DataLoader out of prepare, or use a Loader."
            )
        # StatefulDataLoader starts a pass of its own after a spent one, so that must stay empty.
        current = self._schedule.begin(skip_spent_epoch=False)
        for step in current.steps:
            self._schedule.handed_out(current, step)
            yield step.tickets()
        self._schedule.ended(current)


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
