"""The duplicates and leaks of a dataset, the reader's choices, and one list that drops both."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath

from xxhash import xxh3_64_hexdigest

from captiondb.audit.duplicates import Duplicates, GroupMember, Survey, list_bytes
from captiondb.columns.flags import flags_of
from captiondb.errors import CaptionDBError
from captiondb.runtime.arguments import parse_int
from captiondb.runtime.messages import size_text
from captiondb.store.base import DamagedRecord, LostShard, Store
from captiondb.viewer.cards import Json, cards
from captiondb.viewer.records import files_of, read_each
from captiondb.viewer.remainder import damaged_files
from captiondb.viewer.scans import damage_summary

# By a kind of group: `3-17,5-all` keeps position 17 in the group whose first record is at
# position 3, and the whole of the group whose first is at 5.
Choices = Mapping[str, str]


class Cleaning:
    """What `captiondb duplicates` finds in the first store, and between it and a second.

    Only the first loses records. Without any choice, they are those of the command's own lists.
    """

    def __init__(self, stores: Sequence[Store], progress: Callable[[int], None]) -> None:
        self._stores, (store, *others) = stores, stores
        try:
            survey = Survey(store, next(iter(others), None), progress, with_damaged=True)
        except LostShard as error:
            files = [file.name for one in stores for file in files_of(one)]
            name = next((name for name in files if str(error).startswith(name)), store.name)
            cure = f"If it is lost for good, salvage the others first: {_salvage(name)['command']}"
            raise CaptionDBError(f"{error} {cure}") from None
        self._kinds = {"duplicates": _Groups(survey.duplicates())}
        if others:
            self._kinds["leaks"] = _Groups(survey.leaks())
        self._damaged = [damage_summary(own) for own in survey.damaged]
        self._salvages = list(map(_salvage, damaged_files(store, self._damaged[0]["positions"])))

    def shown(self, kind: str, numbers: range, members: range, choices: Choices) -> Json:
        """Some members of some groups of one kind, and what becomes of the whole dataset."""
        own, dropped = self._kinds[kind], self._dropped(choices)
        parts = {}
        for number in range(len(own.groups))[numbers.start : numbers.stop]:
            group = own.groups[number]
            parts[number] = group[members.start : members.stop]
            staying = [one for one in group if not (one.store or one in dropped[kind])]
            if not members.start and not {*staying} & {*parts[number]}:
                parts[number] += staying[:1]
        read = self._cards([member for part in parts.values() for member in part])
        for member, card in read.items():
            card["dropped"] = [name for name in dropped if member in dropped[name]]
        groups = [
            {
                "key": own.keys[number],
                "size": len(own.groups[number]),
                "cards": [read[one] | {"reason": own.reasons.get(one)} for one in part],
            }
            for number, part in parts.items()
        ]
        return {
            "count": len(own.groups),
            "groups": groups,
            "damaged": self._damaged,
            "salvages": self._salvages,
            "has_groups": any(one.groups for one in self._kinds.values()),
            "surplus": len(set().union(*dropped.values())),
            "leaked": len(dropped.get("leaks", ())),
            **self._command(choices),
        }

    def listed(self, choices: Choices) -> bytes:
        """The list that `subset --exclude` reads."""
        members = sorted(set().union(*self._dropped(choices).values()))
        return list_bytes([member.image_id for member in members])

    def _dropped(self, choices: Choices) -> dict[str, set[GroupMember]]:
        return {kind: own.dropped(choices.get(kind, "")) for kind, own in self._kinds.items()}

    def _cards(self, members: list[GroupMember]) -> dict[GroupMember, Json]:
        """Each store's from one batch of reads."""
        found = {}
        for which, store in enumerate(self._stores):
            own = [member for member in members if member.store == which]
            positions = [member.position for member in own]
            stored = read_each(store, store.with_images, positions)
            for member, card, one in zip(own, cards(store, positions), stored, strict=True):
                found[member] = card | ({"other": True} if which else {})
                if not isinstance(one, DamagedRecord):
                    header, image = one
                    found[member]["captions"] = len(header.captions)
                    found[member]["stored"] = f"{size_text(len(image.data))} {header.format.codec}"
        return found

    def _command(self, choices: Choices) -> Json:
        """A browser saves a second file of one name as another, so each list has its own name."""
        store = self._stores[0]
        content = [one.fingerprint for one in self._stores], [*map(choices.get, self._kinds)]
        name = f"drop-{xxh3_64_hexdigest(ascii(content).encode())[:6]}.json"
        flags = [*flags_of(store), "--exclude", name, "-o", f"{_stem(store.name)}-clean.lmdb"]
        return {"list": name, "command": shlex.join(["captiondb", "subset", store.name, *flags])}


class _Groups:
    """Those of one kind. In each, the member that the others are copies of comes first."""

    def __init__(self, found: Duplicates) -> None:
        self.reasons = dict(found.kept)
        self.keys = [group[0].position for group in found.groups]
        self.groups = []
        for group in found.groups:
            lead = next(member for member in group if member.store or member in self.reasons)
            self.groups.append([lead, *(member for member in group if member != lead)])
        self._by_key = dict(zip(self.keys, self.groups, strict=True))
        own = {member for group in self.groups for member in group if not member.store}
        self._surplus = own - self.reasons.keys()

    def dropped(self, choices: str) -> set[GroupMember]:
        """A choice that names no copy is passed over: a browser may have it from an old release."""
        dropped = self._surplus.copy()
        for choice in filter(None, choices.split(",")):
            key, _, kept = choice.partition("-")
            own = {one for one in self._by_key.get(parse_int("a group", key), ()) if not one.store}
            if staying := {one for one in own if kept in ("all", str(one.position))}:
                dropped |= own
                dropped -= staying
        return dropped


def _stem(name: str) -> str:
    return PurePosixPath(name.partition("?")[0]).stem.lstrip("-")


def _salvage(name: str) -> Json:
    """A name without a suffix keeps shards as shards."""
    output = f"{_stem(name)}-salvaged" + ".lmdb" * name.partition("?")[0].endswith(".lmdb")
    command = shlex.join(["captiondb", "verify", name, "--salvage", output])
    return {"name": name, "output": output, "command": command}
