"""Which records form each batch, and the checkpoint that resumes it. Both loaders run this."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np

from captiondb.errors import Mismatch, UsageError, differences
from captiondb.pipeline.chat import ChatRecipe
from captiondb.pipeline.crops import AspectBuckets
from captiondb.runtime.arguments import check_int, check_seed
from captiondb.runtime.messages import logger
from captiondb.sampling import order
from captiondb.sampling.epochs import SharedEpoch
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Population
from captiondb.training.agreement import Agreement, can_compare
from captiondb.training.batching import (
    Batching,
    Bucketed,
    BucketStream,
    Consecutive,
    Share,
    Step,
    consecutive_stream,
    rank_shares,
    stream_share,
)
from captiondb.training.budget import TokenBudget
from captiondb.training.ranks import Ranks
from captiondb.training.samples import Feed

_STATE_VERSION = 1
_MOST_UNSEEN = 0.01  # of the records, that `drop_last` may keep out of every batch
_OLDER_VIEWS = (
    ' If captiondb 0.1 saved it, add by="@position" to percentage= and to split, and shuffle=True '
    "to a reader that is sliced or selected from."
)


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
        self.generation = 0  # counts the calls of `move_to`

    def move_to(self, epoch: int, consumed: int) -> None:
        self._start(epoch, consumed)
        self.generation += 1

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

    def begin(self, skip: bool) -> None:
        """Start a pass. `skip` passes over an epoch that was not asked for."""
        if self.begun or (skip and not self._held):
            self._start(self.epoch + 1)
        self.begun = True

    def handed_out(self, generation: int, step: Step) -> None:
        if generation == self.generation:
            (self.epoch, self.consumed), self.begun = step.share.progress, True

    def ended(self, generation: int, epoch: int) -> None:
        if generation == self.generation:
            self._start(epoch + 1)


class Schedulable(Protocol):
    """What a schedule needs of a dataset."""

    def __len__(self) -> int: ...

    def __captiondb_feed__(self) -> Feed: ...

    def __captiondb_epoch__(self) -> SharedEpoch: ...


class Schedule:
    """One rank's steps, epoch after epoch, and how far they have come.

    All ranks take as many steps, of equal size. A checkpoint goes on exactly with any number of
    ranks (with buckets, of the same global batch size), and is refused for other data or settings.

    With `max_tokens`, a whole batch of the budget's stands for a sample, and `batch_size` is 1.
    """

    def __init__(
        self,
        dataset: Schedulable,
        batch_size: int,
        ranks: Ranks,
        drop_last: bool,
        pad: bool = False,
        steps: int | None = None,
        max_tokens: int | None = None,
    ) -> None:
        if pad and drop_last:
            raise UsageError("pad fills the last batch and drop_last drops it: choose one")
        self._steps = None if steps is None else check_int("steps", steps, 1)
        if steps is not None and not len(dataset):
            raise UsageError(f"steps={steps} needs records to draw, and the dataset has none")
        self._dataset, self._ranks = dataset, ranks
        self._recipe = dataset.__captiondb_feed__().maker.recipe
        self._drop_last, self._pad = bool(drop_last), pad
        self.batch_size = check_int("batch_size", batch_size, 1)
        self._progress = Progress()
        self._followed_calls = 0  # of the dataset's `set_epoch`
        # With `steps`: a step's number over all passes, and its offset in the stream.
        self._resumed_at = 0, 0
        self._warned = False
        self._logged: tuple[int, int] | None = None
        self._checked_size: int | None = None  # the global batch that `drop_last` is known to suit
        self._bucketed: tuple[Any, Batching] | None = None
        self._bucket_stream: tuple[Any, BucketStream] | None = None
        self._buckets: dict[str, Indices] = {}
        self.max_tokens = None if max_tokens is None else check_int("max_tokens", max_tokens, 1)
        self._budgeted: tuple[Any, TokenBudget] | None = None
        self._budget(self._population())  # A sample that cannot fit is an error now.

    def arguments(self) -> dict[str, Any]:
        """For a repr. Those left at their defaults are None."""
        return {
            "batch_size": None if self.max_tokens else self.batch_size,
            "max_tokens": self.max_tokens,
            **self._ranks.arguments(),
            "drop_last": self._drop_last or None,
            "pad": self._pad or None,
            "steps": self._steps,
        }

    @property
    def progress(self) -> Progress:
        """With any new call of the dataset's `set_epoch` taken as a call of the loader's."""
        state = self._dataset.__captiondb_epoch__().state
        if state.own_calls != self._followed_calls:
            self._followed_calls = state.own_calls
            self._progress.set_epoch(state.own_epoch)
        return self._progress

    @property
    def global_size(self) -> int:
        """The samples that all ranks take in one step."""
        return self.batch_size * self._ranks.share()[1]

    def can_be_sharded(self) -> bool:
        """Whether these are all the batches, with none short but the last, as Accelerate needs."""
        return self._ranks.share()[1] == 1 and self._recipe.buckets is None

    def __len__(self) -> int:
        return self._steps or len(self._batching(self._population(), self.progress.epoch))

    def _population(self) -> Population:
        return self._dataset.__captiondb_feed__().population

    def _budget(self, population: Population) -> TokenBudget | None:
        if self.max_tokens is None:
            return None
        if not isinstance(self._recipe, ChatRecipe):
            raise UsageError("max_tokens needs a ChatDataset: give other datasets a batch_size")
        if len(self._dataset) != population.count:
            raise UsageError("max_tokens cannot follow an overridden __len__: use a view instead")
        if population.varies and self._steps is None:
            raise UsageError(
                "The epochs of a Mix or a weighted view differ in their number of batches under "
                "max_tokens. Give the Loader steps=N, the number of batches in each loop."
            )
        if self._budgeted is None or self._budgeted[0] != population.describe():
            budget = TokenBudget(population, self._recipe, self.max_tokens)
            self._budgeted = population.describe(), budget
        return self._budgeted[1]

    def _budget_settings(self, population: Population) -> dict[str, Any]:
        budget = self._budget(population)
        return (
            {"max_tokens": self.max_tokens, "the samples' lengths": budget.digest} if budget else {}
        )

    def begin(self, *, skip_finished_epoch: bool) -> "Pass":
        """`skip_finished_epoch` goes on to the next epoch after a state saved at the last batch."""
        self._ranks.check_started()
        progress, feed = self.progress, self._dataset.__captiondb_feed__()
        population = feed.population
        (rank, world_size), group = self._ranks.share(), self._ranks.group()
        left = not progress.consumed or self._has_steps_left(population)
        is_unchecked = world_size > 1 and not can_compare(group)
        if is_unchecked and progress.begun and left and not self._warned:
            self._warned = True
            logger.warning(
                "Rank {} left epoch {} unfinished and goes on to the next. Ranks that are given by "
                "number cannot be compared, so call set_epoch before each pass.",
                *(rank, progress.epoch),
            )
        progress.begin(skip=skip_finished_epoch and not left)
        if world_size > 1 and self._logged != (rank, world_size):
            self._logged = rank, world_size
            logger.info(
                "Rank {} of {} takes {} of every {} {}: {:,} steps for {:,} records.",
                *(rank, world_size, self.batch_size, self.global_size),
                "batches" if self.max_tokens else "records",
                *(len(self), len(self._dataset)),
            )
        if self._steps is None:
            batching = self._batching(population, progress.epoch)
            size = self.batch_size if self._pad else None
            shares = rank_shares(
                batching, progress.epoch, progress.consumed, rank, world_size, size
            )
            if budget := self._budget(population):
                shares = map(budget.filled, shares)
        else:
            shares = self._streamed_shares(population, self._steps)
        steps = Step.each(shares, population, feed.index_count)
        agreement = None
        if group is not None and can_compare(group):
            agreement = Agreement(group, self._shared_settings(population))
        return Pass(self, feed, steps, agreement)

    def _shared_settings(self, population: Population) -> dict[str, Any]:
        """What ranks must agree on, if each record is to come once."""
        settings = population.describe() | {
            "len(dataset)": len(self._dataset),
            "batch_size": self.batch_size,
            "drop_last": self._drop_last,
            "pad": bool(self._pad),
            "steps": self._steps,
            "AspectBuckets": self._recipe.buckets and self._recipe.buckets.layout,
            "epoch": self.progress.epoch,
            "consumed": self.progress.consumed,
        }
        settings |= self._budget_settings(population)
        if self._steps is not None:
            settings["offset"] = self._offset(self._steps)
        elif not (population.shuffled or population.varies):
            del settings["seed"], settings["epoch"]
        return settings

    def _has_steps_left(self, population: Population) -> bool:
        if self._steps is not None:
            return self.progress.consumed < self._steps
        return any(self._batching(population, self.progress.epoch).batches(self.progress.consumed))

    def _streamed_shares(self, population: Population, steps: int) -> Iterator[Share]:
        (rank, world_size), buckets = self._ranks.share(), self._recipe.buckets
        number, done, count = self.progress.epoch, self.progress.consumed, len(self._dataset)
        size, valid = self.global_size, True if world_size > 1 or self._pad else None
        progress = ((number, step) for step in range(done + 1, steps + 1))
        if budget := self._budget(population):
            offsets = itertools.count(self._offset(steps) + rank, world_size)
            return map(partial(budget.streamed, valid), progress, offsets)
        if buckets is None:
            batches = consecutive_stream(self._offset(steps), count, size)
        else:
            identity = population.describe(), size
            if self._bucket_stream is None or self._bucket_stream[0] != identity:
                self._bucket_stream = identity, BucketStream(size)
            buckets_in = partial(self._bucket_of_each, population, buckets=buckets)
            batches = self._bucket_stream[1].batches(number * steps + done, buckets_in)
        return (
            Share(*stream_share(batch, count, rank, world_size, valid), after)
            for after, batch in zip(progress, batches, strict=False)
        )

    def _offset(self, steps: int) -> int:
        """Where in the stream the next step starts. Before a resume, batches may have differed."""
        step = self.progress.epoch * steps + self.progress.consumed
        since, offset = self._resumed_at if step >= self._resumed_at[0] else (0, 0)
        return offset + (step - since) * self.global_size

    def _batching(self, population: Population, epoch: int) -> Batching:
        size, buckets, count = self.global_size, self._recipe.buckets, len(self._dataset)
        if budget := self._budget(population):
            batches = len(budget.batches(epoch))
            self._check_unseen(count if batches < size else 0, "make too few batches for a step")
            return Consecutive(batches, size, self._drop_last)
        if buckets is None:
            self._check_unseen(count if count < size else 0, "fill no batch")
            return Consecutive(count, size, self._drop_last)
        identity = (population.describe(), epoch, size)
        if self._bucketed is None or self._bucketed[0] != identity:
            key = order.key("buckets", population.seed, epoch) if population.shuffled else None
            members = self._bucket_of_each(population, epoch, buckets)
            sizes = np.bincount(members)
            # Under a shuffle, what a bucket has left over is other records in each epoch.
            unseen = sizes[sizes < size] if population.shuffled else sizes % size
            self._check_unseen(int(unseen.sum()), "never fill their bucket's batch")
            self._bucketed = identity, Bucketed(members, size, self._drop_last, key)
        return self._bucketed[1]

    def _check_unseen(self, unseen: int, reason: str) -> None:
        """Only once: the buckets of a mix differ a little, and a later epoch must not fail."""
        size, count = self.global_size, len(self._dataset)
        if not self._drop_last or size == self._checked_size:
            return
        found = (
            f"{unseen:,} of the {count:,} records {reason} of {size:,}, so drop_last leaves them "
            "out of every epoch."
        )
        if unseen > _MOST_UNSEEN * count:
            raise UsageError(
                f"{found} Use Loader(..., steps=N), whose batches are full and run on through the "
                "epochs, or leave out drop_last."
            )
        if unseen:
            logger.info("{}", found)
        self._checked_size = size

    def _bucket_of_each(
        self, population: Population, epoch: int, buckets: AspectBuckets
    ) -> Indices:
        if len(self._dataset) != population.count:
            raise UsageError(
                "AspectBuckets cannot follow an overridden __len__: use a view instead"
            )
        draws = population.draw_in_order(np.arange(population.count), epoch)
        members = np.empty(population.count, np.int64)
        for source, store in enumerate(population.stores):
            if store.fingerprint not in self._buckets:
                self._buckets[store.fingerprint] = buckets.buckets(store.sizes()).astype(np.int32)
            chosen = draws.sources == source
            members[chosen] = self._buckets[store.fingerprint][draws.positions[chosen]]
        return members

    def _settings(self) -> dict[str, Any]:
        settings = self._population().describe() | self._recipe.describe()
        settings["drop_last"] = self._drop_last
        if self._steps is not None:
            settings["steps"] = self._steps
        if self._recipe.buckets:
            settings["batch_size * world_size"] = self.global_size
        return settings | self._budget_settings(self._population())

    def state_dict(self) -> dict[str, Any]:
        progress = {"epoch": self.progress.epoch, "consumed": self.progress.consumed}
        if self._steps is not None:
            progress["offset"] = self._offset(self._steps)
        return {"version": _STATE_VERSION, **progress, "settings": self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            if state["version"] > _STATE_VERSION:
                raise Mismatch("This state comes from a newer captiondb. Upgrade captiondb.")
            epoch, consumed, saved = state["epoch"], state["consumed"], dict(state["settings"])
        except (KeyError, TypeError):
            raise Mismatch(f"This is not a loader's state_dict(): {state!r:.200}") from None
        settings = self._settings()
        if found := differences(saved, settings, "{} was {!r} and is {!r}"):
            views = [name for name in settings if name.startswith(("selection", "readers"))]
            is_of_other_view = any(saved.get(name) != settings[name] for name in views)
            raise Mismatch(
                f"This state is of other data or settings: {found}. Put those back, or start an "
                f"epoch afresh with set_epoch.{_OLDER_VIEWS if is_of_other_view else ''}"
            )
        epoch = check_seed("epoch", epoch)
        consumed = check_int("consumed", consumed, 0, self._steps or len(self._dataset))
        if self._steps is not None:
            offset = check_int("offset", state.get("offset"), 0)
            self._resumed_at = epoch * self._steps + consumed, offset
        self.progress.move_to(epoch, consumed)


class Pass:
    """One loop over a loader. Its feed is fixed as it begins."""

    def __init__(
        self,
        schedule: Schedule,
        feed: Feed,
        steps: Iterator[Step],
        agreement: Agreement | None,
    ) -> None:
        self.feed, self.steps = feed, steps
        self._schedule, self._agreement = schedule, agreement
        self.epoch, self._generation = schedule.progress.epoch, schedule.progress.generation

    def compare_ranks(self, *, is_last: bool) -> None:
        """Call this as each batch is about to reach the user."""
        if self._agreement is not None:
            self._agreement.next_batch(is_last=is_last)

    def await_ranks(self) -> None:
        """Call this when the user asks for more than there are."""
        if self._agreement is not None:
            self._agreement.finish()

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()

    def handed_out(self, step: Step) -> None:
        self._schedule.progress.handed_out(self._generation, step)

    def ended(self) -> None:
        self._schedule.progress.ended(self._generation, self.epoch)

    @property
    def overruled_by(self) -> int | None:
        """The other epoch that has been set since this began, if no pass has taken that up."""
        progress = self._schedule.progress
        is_overruled = progress.generation != self._generation and not progress.begun
        return progress.epoch if is_overruled and progress.epoch != self.epoch else None
