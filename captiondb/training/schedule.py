"""Which records form each batch, and the state that resumes it. Both loaders run this."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch.distributed
from loguru import logger

from captiondb.augment.crops import AspectBuckets
from captiondb.errors import CaptionDBError, UsageError
from captiondb.runtime.arguments import check_int, check_seed
from captiondb.sampling import order
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Population
from captiondb.training.layout import Bucketed, Consecutive, Layout, rank_share
from captiondb.training.place import Place
from captiondb.training.steps import Step

if TYPE_CHECKING:
    from captiondb.training.dataset import CaptionDataset

_STATE_VERSION = 1


class StateMismatch(CaptionDBError, ValueError):
    """Both a fault of the data and a wrong argument."""


class Schedule:
    def __init__(
        self,
        dataset: "CaptionDataset",
        batch_size: int,
        rank: int | None,
        world_size: int | None,
        drop_last: bool,
        pad: bool = False,
    ) -> None:
        if pad and drop_last:
            raise UsageError("pad fills the last batch and drop_last drops it: choose one")
        self._pad = pad
        self._dataset, self._recipe, self._drop_last = dataset, dataset._recipe, bool(drop_last)
        self.batch_size = check_int("batch_size", batch_size, 1)
        self._rank = None if rank is None else check_int("rank", rank, 0)
        self._world_size = None if world_size is None else check_int("world_size", world_size, 1)
        if rank is not None and world_size is not None:
            self.ranks()
        self.place = Place()
        self._warned = False
        self._logged: tuple[int, int] | None = None
        self._bucketed: tuple[Any, Layout] | None = None
        self._buckets: dict[str, Indices] = {}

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

    def can_be_dealt_out(self) -> bool:
        """Whether these are all the batches, with none short but the last, as Accelerate needs."""
        return self.ranks()[1] == 1 and self._recipe.buckets is None

    def __len__(self) -> int:
        return len(self._layout(self._dataset.reader._population(), self.place.epoch))

    def begin(self, *, skip_spent_epoch: bool) -> "Pass":
        """`skip_spent_epoch` goes on to the next epoch after a state saved at the last batch."""
        place, population = self.place, self._dataset.reader._population()
        rank, world_size = self.ranks()
        left = not place.consumed or any(
            self._layout(population, place.epoch).batches(place.consumed)
        )
        if world_size > 1 and place.begun and left and not self._warned:
            self._warned = True
            logger.warning(
                "Rank {} left epoch {} unfinished and goes on to the next. Unless every rank does, "
                "they repeat and lose records: call set_epoch before each pass.",
                *(rank, place.epoch),
            )
        era = place.begin(skip=skip_spent_epoch and not left)
        layout = self._layout(population, place.epoch)
        if world_size > 1 and self._logged != (rank, world_size):
            self._logged = rank, world_size
            logger.info(
                "Rank {} of {} takes {} of every {} records: {:,} steps for {:,} records.",
                *(rank, world_size, self.batch_size, self.batch_size * world_size),
                *(len(layout), len(self._dataset)),
            )
        size = self.batch_size if self._pad else None
        steps = _steps(layout, place.epoch, place.consumed, rank, world_size, size)
        return Pass(population, steps, place.epoch, era)

    def _layout(self, population: Population, epoch: int) -> Layout:
        size, buckets = self.batch_size * self.ranks()[1], self._recipe.buckets
        if buckets is None:
            return Consecutive(len(self._dataset), size, self._drop_last)
        if len(self._dataset) != population.count:
            raise UsageError(
                "AspectBuckets cannot follow an overridden __len__: use a view instead"
            )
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
        settings = self._dataset.reader._population().describe() | self._recipe.describe()
        settings["drop_last"] = self._drop_last
        if self._recipe.buckets:
            settings["batch_size * world_size"] = self.batch_size * self.ranks()[1]
        return settings

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.place.epoch, "consumed": self.place.consumed}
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
        self.place.move_to(
            check_seed("epoch", epoch), check_int("consumed", consumed, 0, len(self._dataset))
        )


class Pass(NamedTuple):
    population: Population
    steps: Iterator[Step]
    epoch: int
    era: int  # see `Place`


def _steps(
    layout: Layout, epoch: int, consumed: int, rank: int, world_size: int, size: int | None
) -> Iterator[Step]:
    for batch in layout.batches(consumed):
        consumed += len(batch.indices)
        indices, valid = rank_share(batch, rank, world_size, size)
        yield Step(indices, epoch, epoch, valid if world_size > 1 or size else None, consumed)
