"""Checking that all ranks run the same loop, since each works out its own share unaided.

Ranks post their loops in torch.distributed's store, and read each other's. That is no collective,
so a rank that is slow, or peeks at a batch, blocks nobody. The first rank compares itself with all
the others, and they with it.

A loop is posted before its third batch, so that a peek never is. From the fourth on, it is checked
until the others are known to have begun it: in step, all have posted by then, and all fail at once.
A rank that has not begun it may only be slow. It disagrees if it is in a loop which this rank has
not run. At a loop's last batch, a rank waits for those that have not begun it. The first rank may
be the one that serves the store, so it also waits until the others have seen its post.
"""

import json
import os
import sys
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from xxhash import xxh3_64_hexdigest

from captiondb.errors import Mismatch, differences
from captiondb.runtime.messages import logger
from captiondb.training.ranks import Group, is_distributed

_POSTED_AT = 3  # batches
# In place of the batches that a loop has reached: it is under way, and has seen the others' too.
_UNDER_WAY, _CONFIRMED = 2**62, 2**62 + 1
_QUIET_SECONDS = 15
_POLL_SECONDS = 0.002, 0.5  # at first, and at most
_ALONE = "For a loop that not every rank runs, give its loader world_size=1."


@dataclass
class _History:
    """This rank's loops of one description."""

    finished: int = 0
    under_way: int = 0
    is_confirmed: bool = False
    longest_left: int = 0  # the batches of the longest that was left early, since the last finish

    def reach(self) -> list[int]:
        """How far they have come. Ranks compare these as lists."""
        if not self.under_way:
            return [self.finished, self.longest_left]
        return [self.finished, _CONFIRMED if self.is_confirmed else _UNDER_WAY]


@dataclass
class _Board:
    """What this rank has posted for one group. It holds no store, which would outlive its group."""

    prefix: str
    histories: defaultdict[str, _History] = field(default_factory=lambda: defaultdict(_History))
    latest: str = ""  # the token of the loop that is posted as this rank's present one
    reported: set[str] = field(default_factory=set)  # the tokens of others' loops that disagreed

    def post(self, name: str, value: Any) -> None:
        with suppress(RuntimeError):  # The rank that served the store may have ended.
            _store().set(f"{self.prefix}/{dist.get_rank()}/{name}", json.dumps(value))

    def read(self, rank: int, name: str) -> Any:
        key = f"{self.prefix}/{rank}/{name}"
        return json.loads(_store().get(key)) if _store().check([key]) else None


_boards: WeakKeyDictionary[Any, dict[str, _Board]] = WeakKeyDictionary()  # by the whole job's group


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _board_of(group: Group) -> _Board:
    prefix = f"captiondb/{xxh3_64_hexdigest(repr(group.members).encode())}"
    boards = _boards.setdefault(dist.group.WORLD, {})
    if prefix not in boards:
        boards[prefix] = _Board(prefix)
        boards[prefix].post("latest", None)  # A launcher's store outlasts a restart.
    return boards[prefix]


def can_compare(group: Group | None) -> bool:
    """These two backends have no store."""
    return (
        group is not None and len(group.members) > 1 and dist.get_backend() not in ("fake", "mpi")
    )


class Agreement:
    """One loop on this rank. `settings` is all that decides which records each rank takes."""

    def __init__(self, group: Group, settings: dict[str, Any]) -> None:
        text = json.dumps(settings, sort_keys=True)
        self._settings, self._key = json.loads(text), xxh3_64_hexdigest(text.encode())
        self._board, self._token = _board_of(group), uuid.uuid4().hex
        self._history = self._board.histories[self._key]
        self._unconfirmed = group.members[1:] if group.rank == 0 else group.members[:1]
        self._enough = _CONFIRMED if group.rank == 0 else _UNDER_WAY
        self._timeout = _timeout_of(group.process_group)
        self._batches, self._owner = 0, os.getpid()
        self._is_posted = self._has_lost_store = False

    def next_batch(self, *, is_last: bool) -> None:
        """Call this before each one is handed out. It waits only at the last of several.

        A trainer that knows the length never asks for more. A first batch may be a peek.
        """
        self._batches += 1
        if is_last and self._batches > 1:
            self.finish()
        elif self._batches >= _POSTED_AT and self._is_connected:
            if not self._is_posted:
                self._post()
            elif not self._has_lost_store:
                self._compare()

    def finish(self) -> None:
        """Wait until the other ranks have begun this loop too."""
        if not self._batches or not self._is_connected:
            return
        if self._unconfirmed:
            self._post()
        started, pause, has_said = time.monotonic(), _POLL_SECONDS[0], False
        while (rank := self._compare(at_the_end=True)) is not None:
            waited = time.monotonic() - started
            if waited > self._timeout:
                raise self._alone(f"rank {rank} has not run it in {self._timeout:.0f} s")
            if waited > min(_QUIET_SECONDS, self._timeout / 3) and not has_said:
                has_said = True
                logger.warning(
                    "Rank {} is at the end of its share of a loop, and waits for rank {} to "
                    "run it. {}",
                    *(dist.get_rank(), rank, _ALONE),
                )
            time.sleep(pause)
            pause = min(2 * pause, _POLL_SECONDS[1])
        self._history.finished += 1
        self._history.longest_left = self._batches = 0
        self.close()

    def close(self) -> None:
        """The loop is over, at its end or before."""
        if not self._is_posted:
            return
        self._is_posted = False
        self._history.under_way -= 1
        self._history.is_confirmed = False
        self._history.longest_left = max(self._history.longest_left, self._batches)
        if self._is_connected:
            self._board.post(self._key, self._history.reach())
            if self._board.latest == self._token:
                self._board.post("latest", None)

    @property
    def _is_connected(self) -> bool:
        """A forked child must not talk over its parent's connection."""
        return not sys.is_finalizing() and self._owner == os.getpid() and is_distributed()

    def _post(self) -> None:
        self._history.under_way += not self._is_posted
        self._is_posted, self._board.latest = True, self._token
        self._board.post(self._key, self._history.reach())
        self._post_as_latest(None)

    def _post_as_latest(self, against: str | None) -> None:
        own = {"token": self._token, "key": self._key, "finished": self._history.finished}
        self._board.post("latest", own | {"settings": self._settings, "against": against})

    def _compare(self, *, at_the_end: bool = False) -> int | None:
        """Raise if a rank disagrees. Return one that is not yet known to agree, if there is any."""
        finished = self._history.finished
        while self._unconfirmed:
            rank = self._unconfirmed[0]
            try:
                theirs = self._board.read(rank, "latest")  # first, as it is posted last
                reach = self._board.read(rank, self._key) or [0, 0]
            except RuntimeError as error:
                if at_the_end:
                    raise self._alone("the job's first rank has ended without it") from error
                self._has_lost_store = True
                return rank
            if reach < [finished, self._batches]:
                self._check_loop_of(rank, theirs)
                return rank
            # A rank that left the loop early agrees as far as it came.
            has_come_as_far = at_the_end and reach != [finished, _UNDER_WAY]
            if reach < [finished, self._enough] and not has_come_as_far:
                return rank
            del self._unconfirmed[0]
            if not self._unconfirmed:
                self._history.is_confirmed = True
                self._board.post(self._key, self._history.reach())
        return None

    def _check_loop_of(self, rank: int, theirs: dict[str, Any] | None) -> None:
        board = self._board
        if theirs is None or theirs["token"] in board.reported:
            return
        is_known = board.histories[theirs["key"]].reach() >= [theirs["finished"], 1]
        if is_known and theirs["against"] != self._token:
            return
        board.reported.add(theirs["token"])
        self._post_as_latest(against=theirs["token"])
        board.latest = ""  # That post stays, so that the other rank fails too.
        found = differences(
            self._settings, theirs["settings"], f"{{}} is {{!r}} here and {{!r}} on rank {rank}"
        )
        raise Mismatch(
            f"Ranks {dist.get_rank()} and {rank} are in different loops, so they would repeat some "
            f"records and lose others: {found or 'one has run this loop more often'}. Give every "
            "rank the same data and seed, and call set_epoch on all of them before each loop. "
            + _ALONE
        )

    def _alone(self, reason: str) -> Mismatch:
        return Mismatch(
            f"Rank {dist.get_rank()} has read only its share of this loop, and {reason}. {_ALONE}"
        )


def _timeout_of(process_group: Any) -> float:
    """PyTorch has no public way to ask a group, and gives its store the same by default."""
    try:
        timeout = process_group._get_backend(process_group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        timeout = _store().timeout
    return float(timeout.total_seconds())
