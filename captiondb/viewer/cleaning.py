"""Groups of duplicates or leaks, which of their copies stay, and how to drop the others."""

import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from captiondb.audit.duplicates import GroupMember, find_duplicates, list_bytes
from captiondb.errors import UsageError
from captiondb.store.base import Store
from captiondb.viewer.cards import Json, cards
from captiondb.viewer.scans import damage_summary

_CHOICE = re.compile(r"([1-9][0-9]{0,18})-([0-9]{1,19}|all)")

# By the number of a group, from 0: the positions in the first store that stay.
Choices = dict[int, set[int]]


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
        return shlex.join(["captiondb", "subset", name, "--exclude", self.list_name, "-o", output])
