"""The epoch of a reader, a mix or a dataset, and which record an index names in it.

A *row* is an index into `records()`, and names the same record in every epoch. Any other index is a
place in an epoch's order. Where epochs are drawn anew, as in a mix, a row is the number of a draw.
"""

import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import groupby
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from captiondb.errors import UsageError
from captiondb.runtime import callers
from captiondb.runtime.arguments import check_index, check_seed
from captiondb.runtime.shared_memory import shared_integers
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Population, SampledRecords


class EpochState(NamedTuple):
    """What has been set. The seeds and the epoch are None until they are."""

    shuffle_seed: int | None = None  # by the user or by a trainer
    own_seed: int | None = None  # the last shuffle seed that the user set
    epoch: int | None = None
    own_epoch: int = 0  # the last one that the user set
    own_calls: int = 0  # how often the user has set one
    generation: int = 0  # counts the changes that workers cannot see, so that they notice them


_FIELDS = len(EpochState._fields)


class SharedEpoch:
    """An `EpochState` that its owner's worker processes see too. Other copies are their own.

    A process that changes it, or starts workers, first becomes the owner of a copy. Ranks that
    were started with one reader therefore cannot change each other's order.

    What is set on the `leader` is set here too, as a dataset follows its reader.
    """

    def __init__(
        self, state: EpochState | None = None, leader: "SharedEpoch | None" = None
    ) -> None:
        self._own(state or EpochState())
        self._at_start: EpochState | None = None  # as it was when this worker was started
        self._register(leader)

    def _register(self, leader: "SharedEpoch | None") -> None:
        self._leader = leader
        self._followers: WeakSet[SharedEpoch] = WeakSet()
        if leader is not None:
            leader._followers.add(self)
        _living.add(self)

    def _own(self, state: EpochState) -> None:
        self._integers, self._owner = shared_integers(2 * _FIELDS), os.getpid()
        self._write(state)

    def _adopt(self) -> None:
        if self._owner != os.getpid():
            self._own(self.state)

    def _write(self, state: EpochState) -> None:
        given = [value is not None for value in state]
        self._integers.values[:] = array("q", [value or 0 for value in state] + given)

    @property
    def state(self) -> EpochState:
        numbers = self._integers.values.tolist()
        pairs = zip(numbers[:_FIELDS], numbers[_FIELDS:], strict=True)
        return EpochState._make([value if is_given else None for value, is_given in pairs])

    def _update(self, **fields: int) -> None:
        self._adopt()
        self._at_start = None
        self._write(self.state._replace(**fields))

    def set_shuffle_seed(self, seed: int) -> None:
        for one in (self, *self._followers):
            one._update(shuffle_seed=seed, own_seed=seed)

    def set_epoch(self, epoch: int) -> None:
        if callers.is_a_trainer():
            self._update(shuffle_seed=epoch, epoch=epoch)
            return
        self.set_shuffle_seed(epoch)
        for one in (self, *self._followers):
            one._update(epoch=epoch, own_epoch=epoch, own_calls=one.state.own_calls + 1)

    @property
    def generation(self) -> int:
        """Quicker than `state`, as a reader asks several times for each item."""
        return self._integers.values[_FIELDS - 1]

    def next_generation(self) -> int:
        self._update(generation=self.generation + 1)
        return self.generation

    def as_of_pass(self, indexer: callers.Indexer) -> EpochState:
        """The state as a DataLoader's pass began. A change of order within it would lose records.

        Lightning starts the workers of its first epoch before the hook in which users set one.
        """
        if indexer.kept is None:
            return self.state
        if self not in indexer.kept:
            indexer.kept[self] = (indexer.is_first_of_worker and self._at_start) or self.state
        kept: EpochState = indexer.kept[self]
        return kept

    def copy(self) -> "SharedEpoch":
        return SharedEpoch(self.state, self._leader)

    def follower(self) -> "SharedEpoch":
        return SharedEpoch(self.state, self)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return SharedEpoch, (self.state, self._leader)
        self._adopt()
        own = self._integers, self._owner, self._leader, self.state
        return _attach, (*own, callers.SpawningLoader())


def _attach(
    integers: Any, owner: int, leader: SharedEpoch | None, state: EpochState, _: None
) -> SharedEpoch:
    shared = SharedEpoch.__new__(SharedEpoch)
    shared._integers, shared._owner, shared._at_start = integers, owner, state
    shared._register(leader)
    return shared


_living: WeakSet[SharedEpoch] = WeakSet()


def _before_fork() -> None:
    for shared in list(_living):
        shared._adopt()
        shared._at_start = shared.state


os.register_at_fork(before=_before_fork)


class HasEpoch:
    """What a reader, a mix and a dataset have in common. A copy has an epoch of its own."""

    _shared: SharedEpoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order and augmentation. Running DataLoader workers see it.

        The order applies to your own indexing and to a DataLoader that reads in sequence. Indices
        from a sampler or a torch `Subset` keep their records. A `Loader` starts its next loop at
        this epoch. A reader passes the call on to its datasets, and a dataset to nobody.

        Args:
            epoch: Its number, usually counted from 0.
        """
        self._shared.set_epoch(check_seed("epoch", epoch))

    def __captiondb_epoch__(self) -> SharedEpoch:
        """For training. A dunder, as it is no part of the public interface."""
        return self._shared

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _shared=self._shared.copy())
        return twin


class Shuffles(HasEpoch):
    """A reader or a mix."""

    def set_shuffle_seed(self, seed: int) -> None:
        """Change the order only, as `set_epoch` does. Running DataLoader workers see it.

        Args:
            seed: Takes the epoch's place in the shuffle.
        """
        self._shared.set_shuffle_seed(check_seed("shuffle_seed", seed))


class Turn(NamedTuple):
    """All that a sample depends on, besides its row."""

    shuffle_seed: int  # matters only where epochs are drawn anew
    epoch: int | None  # None draws the augmentation from torch's generator.
    valid: bool | None = None  # False for padding, and None in a batch without that field
    beside_padding: bool = False  # Some sample of this loop is padding, on some rank.
    in_stored_order: bool = False  # A DataLoader is reading that nobody shuffles.


class SampleIndex(int):
    """A row that carries its turn from a schedule to the worker that fetches it."""

    turn: Turn

    @staticmethod
    def of(row: int, turn: Turn) -> "SampleIndex":
        index = SampleIndex(row)
        index.turn = turn
        return index


# The turn that a subclass's `__getitem__` is serving. It may pass on any row, to any reader.
_served: ContextVar[Turn | None] = ContextVar("served", default=None)


def is_serving() -> bool:
    return _served.get() is not None


@contextmanager
def serving(turn: Turn) -> Iterator[None]:
    token = _served.set(turn)
    try:
        yield
    finally:
        _served.reset(token)


def by_seed(values: Indices, turns: Sequence[Turn]) -> Iterator[tuple[Indices, int]]:
    """Runs of values with their shuffle seed. A batch across an epoch's edge has several."""
    if turns[0].shuffle_seed == turns[-1].shuffle_seed:
        yield values, turns[0].shuffle_seed
        return
    start = 0
    for seed, run in groupby([turn.shuffle_seed for turn in turns]):
        stop = start + len(list(run))
        yield values[start:stop], seed
        start = stop


def draws_of(population: Population, rows: Indices, turns: Sequence[Turn]) -> SampledRecords:
    parts = [population.draw(*run) for run in by_seed(rows, turns)]
    return (
        parts[0]
        if len(parts) == 1
        else SampledRecords(*map(np.concatenate, zip(*parts, strict=True)))
    )


def locate(population: Population, shared: SharedEpoch, indices: Sequence[Any]) -> SampledRecords:
    """The records that the caller means by these indices."""
    return draws_of(population, *rows_and_turns(population, shared, indices, population.count))


def rows_and_turns(
    population: Population, shared: SharedEpoch, indices: Sequence[Any], length: int
) -> tuple[Indices, list[Turn]]:
    """Find the row and the turn that each index stands for, given who is asking.

    Args:
        population: What the indexed object holds.
        shared: Its epoch.
        indices: As the caller gave them.
        length: How many indices it takes.
    """
    numbers = np.array([check_index(index, length) for index in indices], np.int64)
    if all(isinstance(index, SampleIndex) for index in indices):
        return numbers, [index.turn for index in indices]
    if (turn := _served.get()) is None:
        indexer = callers.indexer(length)
        state = shared.as_of_pass(indexer)
        latest = state if indexer.kept is None else shared.state
        seed = _order_seed(population, state, indexer)
        turn = Turn(
            _draw_seed(state, indexer),
            _epoch(latest, indexer),
            in_stored_order=indexer.in_stored_order and seed is None,
        )
        if seed is not None:
            numbers = population.rows(numbers, seed, length)
    return numbers, [turn] * len(numbers)


def _epoch(state: EpochState, indexer: callers.Indexer) -> int | None:
    """Accelerate sets none on several ranks or as it resumes, and its evaluation sets another."""
    if indexer.trainer_epoch is None:
        return state.epoch
    is_users = state.own_calls and state.epoch == state.own_epoch
    return max(state.own_epoch, indexer.trainer_epoch) if is_users else indexer.trainer_epoch


def _draw_seed(state: EpochState, indexer: callers.Indexer) -> int:
    seed = _epoch(state, indexer) if state.shuffle_seed == state.epoch else state.shuffle_seed
    return indexer.seed if seed is None else seed


def _order_seed(population: Population, state: EpochState, indexer: callers.Indexer) -> int | None:
    """The shuffle seed of the order that the indices are places in, or None if they are rows."""
    if population.varies:
        if indexer.kind == "holder":
            raise UsageError(
                f"A {indexer.name} keeps indices, but an index of a Mix or a weighted view names "
                "another record in each epoch. Use reader.split or reader.select first, and then "
                "mix or weight the result. For a shorter epoch, give epoch_size."
            )
        return None
    if population.shuffle is None:
        return state.own_seed if indexer.kind == "sequence" else None
    if not population.shuffle:
        return None
    if indexer.kind == "sequence":
        return state.shuffle_seed or 0
    if indexer.kind == "whole":  # A trainer does not set the epoch that it resumes.
        return state.own_seed or 0
    raise UsageError(
        f"{population.stores[0].name}: with shuffle=True, an index names another record in each "
        f"epoch, so a {indexer.name} would not keep its records. Leave shuffle=True out, or use "
        "reader.split or reader.select."
    )
