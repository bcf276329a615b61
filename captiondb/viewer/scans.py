"""Passes over the whole dataset, which run in the background, and their results as JSON."""

import re
import shlex
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import PurePosixPath
from typing import Generic, TypeVar

from captiondb.audit.duplicates import GroupMember, find_duplicates, list_bytes
from captiondb.audit.scanning import measure_all
from captiondb.audit.statistics import statistics
from captiondb.audit.verify import Damage
from captiondb.columns.flags import flags_of
from captiondb.errors import CaptionDBError, UsageError
from captiondb.store.base import Store
from captiondb.viewer.cards import Json, cards

Result = TypeVar("Result")

_MOMENT = 0.25  # seconds

_LISTED_DAMAGE = 20

_CHOICE = re.compile(r"([1-9][0-9]{0,18})-([0-9]{1,19}|all)")

# By the number of a group, from 0: the positions in the first store that stay.
Choices = dict[int, set[int]]


class BackgroundScan(Generic[Result]):
    """Runs `work` once, on a thread of its own, when a page first asks for the result.

    `work` is given a function to call with the number of records that it has just done.
    """

    def __init__(self, work: Callable[[Callable[[int], None]], Result]) -> None:
        self.scanned = 0
        self._work, self._stopped = work, False
        self._future: Future[Result] | None = None
        self._lock = threading.Lock()

    def result(self) -> Result | None:
        """None if it is not there after a moment. After a failure, the next call starts again."""
        with self._lock:
            if self._future is None:
                self.scanned, self._future = 0, Future()
                threading.Thread(target=self._run, args=[self._future], daemon=False).start()
            future = self._future
        if not wait([future], _MOMENT).done:
            return None
        with self._lock:
            if future.exception() and future is self._future:
                self._future = None
        return future.result()

    def stop(self) -> None:
        self._stopped = True

    def _run(self, future: Future[Result]) -> None:
        try:
            future.set_result(self._work(self._progress))
        except Exception as error:
            future.set_exception(error)

    def _progress(self, count: int) -> None:
        if self._stopped:
            raise CaptionDBError("The viewer has stopped, or its dataset has changed. Reload.")
        self.scanned += count


def find_statistics(store: Store, progress: Callable[[int], None]) -> Json:
    found = statistics(store, progress=progress)
    return found | {"damaged": damage_summary([Damage(**one) for one in found["damaged"]])}


def find_damage(store: Store, progress: Callable[[int], None]) -> Json:
    """By every checksum, those of images and extra fields too, which the statistics never read."""
    return damage_summary(measure_all(store, lambda valid: None, lambda image: None, progress))


def damage_summary(damaged: Sequence[Damage]) -> Json:
    return {"count": len(damaged), "positions": [one.position for one in damaged[:_LISTED_DAMAGE]]}


class Cleaning:
    """What `captiondb duplicates` finds in one store or two. Only the first loses records.

    Without any choice, the list to drop is the command's own.
    """

    def __init__(self, stores: Sequence[Store], progress: Callable[[int], None]) -> None:
        self._stores, self._found = stores, find_duplicates(*stores, progress=progress)
        self._surplus = len(self._found.ids_to_drop())
        self.list_name = "duplicates.json" if len(stores) == 1 else "leaked.json"

    def choices(self, text: str) -> Choices:
        """`3-17,5-all` keeps position 17 of the third group, and the whole of the fifth."""
        choices = {}
        for choice in filter(None, text.split(",")):
            if (match := _CHOICE.fullmatch(choice)) and int(match[1]) <= len(self._found.groups):
                number = int(match[1]) - 1
                own = {member.position for member in self._found.groups[number] if not member.store}
                if staying := own if match[2] == "all" else own & {int(match[2])}:
                    choices[number] = staying
                    continue
            raise UsageError(f"keep={choice} names no copy in these groups. Choose again.")
        return choices

    def shown(self, numbers: range, members: range, choices: Choices) -> Json:
        """Some members of some groups, each store's from one batch of reads."""
        groups, damaged = self._found.groups, self._found.damaged
        parts = {
            number: self._ordered(number)[members.start : members.stop]
            for number in range(len(groups))[numbers.start : numbers.stop]
        }
        read: dict[GroupMember, Json] = {}
        for which, store in enumerate(self._stores):
            own = [member for part in parts.values() for member in part if member.store == which]
            read |= dict(zip(own, cards(store, [member.position for member in own]), strict=True))
        spared = sum(len(own) - len(self._staying(number, {})) for number, own in choices.items())
        return {
            "count": len(groups),
            "surplus": self._surplus - spared,
            "damaged": [damage_summary(own) for own in damaged],
            "list": self.list_name,
            "command": self._command(),
            "groups": [
                {
                    "size": len(groups[number]),
                    "cards": [read[one] | self._fate(number, one, choices) for one in part],
                }
                for number, part in parts.items()
            ],
        }

    def dropped(self, choices: Choices) -> bytes:
        """The list that `subset --exclude` reads."""
        staying = (self._staying(number, choices) for number in range(len(self._found.groups)))
        return list_bytes(self._found.ids_to_drop(set().union(*staying)))

    def _staying(self, number: int, choices: Choices) -> set[int]:
        kept = self._found.kept[number : number + 1]
        return choices.get(number) or {copy.member.position for copy in kept}

    def _ordered(self, number: int) -> list[GroupMember]:
        """The one that the others are copies of comes first, so that it is always in sight."""
        group, kept = self._found.groups[number], self._found.kept
        lead = kept[number].member if kept else next(member for member in group if member.store)
        return [lead, *(member for member in group if member != lead)]

    def _fate(self, number: int, member: GroupMember, choices: Choices) -> Json:
        kept = self._found.kept
        reason = kept[number].reason if kept and kept[number].member == member else None
        stays = member.position in self._staying(number, choices)
        return {"other": True} if member.store else {"stays": stays, "reason": reason}

    def _command(self) -> str:
        name = self._stores[0].name
        path = PurePosixPath(name.partition("?")[0])
        output = f"{path.stem.lstrip('-')}-clean.lmdb"
        flags = [*flags_of(self._stores[0]), "--exclude", self.list_name, "-o", output]
        return shlex.join(["captiondb", "subset", name, *flags])
