"""`captiondb duplicates`: identical and near-identical pictures, in one dataset or across two.

It also writes the list of ids to drop, which `subset --exclude` reads.
"""

import json
import mmap
import os
import tempfile
from array import array
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import IO, NamedTuple, TypeVar

import numpy as np

from captiondb.audit.best import Copy, best_of
from captiondb.audit.neighbours import NONE, Appearances, matches, originals
from captiondb.audit.scanning import OnProgress, measure_all
from captiondb.audit.verify import Damage
from captiondb.errors import BadImage, CaptionDBError
from captiondb.fs.path import AnyPath, PathLike, reading
from captiondb.fs.resolve import as_path
from captiondb.fs.staging import writing
from captiondb.images.perceptual import SKETCH_BYTES, Appearance, look_of
from captiondb.runtime.arguments import check_choice
from captiondb.runtime.environment import THREAD_BYTES, fitting, usable_cores
from captiondb.runtime.messages import logger
from captiondb.runtime.threads import map_in_order
from captiondb.sampling.order import Indices
from captiondb.store.base import DamagedRecord, ImageId, RecordHeader, Store

Member = TypeVar("Member")

KEEP_RULES = "best", "first"

_ROUNDS = 4  # of grouping. Nearly always, the second changes nothing.


class GroupMember(NamedTuple):
    """A record in a group of duplicates. Members sort by store, and then by position."""

    store: int  # 0, or 1 for the other
    position: int
    image_id: ImageId


class KeptCopy(NamedTuple):
    """The member of a group that stays. Every other member matches it directly."""

    member: GroupMember
    reason: str  # such as "has the most detail"


@dataclass(frozen=True)
class Duplicates:
    """Members are in order of store and position, and groups in order of their first members."""

    groups: list[list[GroupMember]]
    damaged: list[list[Damage]]  # for each store, the records that cannot be read whole
    kept: list[KeptCopy]  # for each group; none between two stores

    def ids_to_drop(
        self,
    ) -> list[ImageId]:
        """The members in store 0, in its order, but for the kept copies."""
        spared = {copy.member.position for copy in self.kept}
        members = sorted(member for group in self.groups for member in group if member.store == 0)
        return [member.image_id for member in members if member.position not in spared]


def find_duplicates(
    store: Store,
    other: Store | None = None,
    *,
    keep: str = "best",
    progress: OnProgress | None = None,
) -> Duplicates:
    """Find the groups of records that show the same picture.

    Args:
        store: The dataset.
        other: A second dataset. Only groups with members in both are then returned.
        keep: Which copy of a group stays. The "best" is undamaged, then captioned, then of the
            most detail, and then of the most captions.
        progress: Is given the number of records just read, and then 0 now and again during the
            search. It may raise to stop the work.
    """
    check_choice("--keep", keep, KEEP_RULES)
    survey = Survey(store, other, progress, with_damaged=other is None and keep == "best")
    return survey.duplicates(keep) if other is None else survey.leaks()


class Survey:
    """The looks of every picture of a dataset, and perhaps of another, from one pass over each.

    Its rows are the other's valid records, the dataset's, and then with `with_damaged` those
    whose pictures can still be read, so that a whole copy replaces them.
    """

    def __init__(
        self, store: Store, other: Store | None, progress: OnProgress | None, *, with_damaged: bool
    ) -> None:
        self._stores, self._progress = [store] if other is None else [store, other], progress
        if other is not None and store.count and other.fingerprint == store.fingerprint:
            logger.warning(
                "{} and {} are the same dataset, so every picture is in both. Give one alone to "
                "look within it.",
                store.name,
                other.name,
            )
        with tempfile.TemporaryFile(buffering=0) as file:
            self._found = found = _Collector(file)
            damaged = [measure_all(one, found.add, look_of, progress) for one in self._stores[::-1]]
            self.damaged, self._valid = damaged[::-1], len(found.positions)
            for damage in self.damaged[0] if with_damaged else ():
                with suppress(DamagedRecord, BadImage):
                    [(header, image)] = store.with_images([damage.position])
                    found.add([(header, look_of(image))])
            self._looks = found.looks()
        self._positions = np.frombuffer(found.positions, np.int64)
        self._known = 0 if other is None else other.count - len(self.damaged[1])

    def leaks(self) -> Duplicates:
        """The groups that have members in both datasets."""
        looks, known = self._looks.part(0, self._valid), self._known
        own = originals(looks.part(0, known), self._pause)
        found = matches(looks, known, self._pause)
        leaked = np.flatnonzero(found != NONE)
        labels = own[found[leaked]]
        theirs = np.flatnonzero(np.isin(own, labels))
        members = _members(self._stores, [self._positions[known + leaked], self._positions[theirs]])
        groups = _grouped(members, np.concatenate([labels, own[theirs]]))
        return Duplicates(list(groups.values()), self.damaged, [])

    def duplicates(self, keep: str = "best") -> Duplicates:
        """The groups within the first dataset.

        A group forms around its earliest row. If another is better, the two change places and the
        groups are formed again, so that every member matches the kept one directly.
        """
        looks = self._looks.part(self._known, len(self._positions))
        ranks, positions = np.arange(len(looks.digests)), self._positions[self._known :]
        verdicts: dict[tuple[int, ...], tuple[int, str]] = {}
        for _ in range(_ROUNDS):
            labels = originals(looks, self._pause, np.argsort(ranks))
            rows = np.flatnonzero(np.bincount(labels)[labels] > 1)
            groups = {lead: (*own,) for lead, own in _grouped(rows.tolist(), labels[rows]).items()}
            if keep == "first":
                verdicts = {group: (lead, "comes first") for lead, group in groups.items()}
            new = [group for group in groups.values() if group not in verdicts]
            threads = fitting(usable_cores(), THREAD_BYTES)
            with closing(map_in_order(self._best, new, threads, 2 * threads)) as judged:
                verdicts.update(zip(new, judged, strict=True))
            best = [verdicts[group][0] for group in groups.values()]
            if best == [*groups]:
                break
            ranks[[*groups, *best]] = ranks[[*best, *groups]]
        members = _members(self._stores[:1], [positions[rows]])
        member_at = dict(zip(rows.tolist(), members, strict=True))
        found = []
        for lead, group in groups.items():
            row, reason = verdicts[group]
            kept = KeptCopy(member_at[lead], reason if row == lead else "matches all the others")
            found.append((sorted(member_at[row] for row in group), kept))
        found.sort()
        return Duplicates([group for group, _ in found], self.damaged, [one for _, one in found])

    def _best(self, group: tuple[int, ...]) -> tuple[int, str]:
        """Of some of the first dataset's rows, counted from its first."""
        self._pause()
        rows, found = {}, self._found
        for row in group:
            at = self._known + row
            facts = found.captions[at], found.pixels[at], int(self._looks.digests[at])
            rows[Copy(found.positions[at], at < self._valid, *facts)] = row
        best, reason = best_of(self._stores[0], list(rows))
        return rows[best], reason

    def _pause(self) -> None:
        if self._progress:
            self._progress(0)


class _Collector:
    """Sketches go to a file, since few of them are ever looked at again."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.positions = file, array("q")
        self.captions, self.pixels = array("I"), array("q")
        self._digests, self._hashes = array("Q"), array("Q")

    def add(self, records: list[tuple[RecordHeader, Appearance]]) -> None:
        digests, hashes, sketches = zip(*(look for _, look in records), strict=True)
        for header, _ in records:
            self.positions.append(header.position)
            self.captions.append(sum(1 for caption in header.captions if caption.strip()))
            self.pixels.append(header.format.height * header.format.width)
        self._digests.extend(digests)
        self._hashes.extend(hashes)
        data = b"".join(sketches)
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise CaptionDBError(
                f"{tempfile.gettempdir()} cannot hold {SKETCH_BYTES} bytes for each picture: "
                f"{error.strerror}. Set TMPDIR to a folder with room."
            ) from None

    def looks(self) -> Appearances:
        data = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if self._hashes else b""
        sketches = np.frombuffer(data, np.uint8).reshape(-1, SKETCH_BYTES)
        return Appearances(
            np.frombuffer(self._digests, np.int64), np.frombuffer(self._hashes, np.int64), sketches
        )


def _members(stores: Sequence[Store], positions: Sequence[Indices]) -> list[GroupMember]:
    return [
        GroupMember(number, header.position, header.image_id)
        for number, store in enumerate(stores)
        for header in store.many_headers(positions[number])
    ]


def _grouped(members: list[Member], labels: Indices) -> dict[int, list[Member]]:
    """By label. They are in order within each group, and so are the groups' first members."""
    groups: dict[int, list[Member]] = {}
    for member, label in sorted(zip(members, labels.tolist(), strict=True)):
        groups.setdefault(label, []).append(member)
    return groups


def check_replaceable(name: PathLike) -> None:
    """Only an earlier list is ever written over."""
    target = as_path(name)
    if path := target.resolve().local:
        folder = next((parent for parent in path.parents if parent.exists()), path)
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise CaptionDBError(f"{target} cannot be written in {folder}. Choose another folder.")
    else:
        target.check_file_name("leaked.json")
    if target.exists():
        file = target.cached()
        with reading(file):
            if not (file.is_file() and _is_list(file)):
                raise CaptionDBError(
                    f"{target} already exists and is not a JSON list of ids, so it is never "
                    "overwritten. Choose another name, or remove it yourself."
                )


def list_bytes(image_ids: list[ImageId]) -> bytes:
    return json.dumps(image_ids, indent=0).encode() + b"\n"


def write_list(name: PathLike, image_ids: list[ImageId]) -> None:
    """The list is whole or absent: a part of one would leave duplicates in."""
    check_replaceable(name)
    target = as_path(name)
    with writing(str(target)):
        # A link stays a link.
        target.resolve().write_bytes(list_bytes(image_ids))


def _is_list(path: AnyPath) -> bool:
    with suppress(ValueError, RecursionError), path.open("rb") as file:
        start = file.read(64)  # A dataset, or a file of annotations, is too large to read whole.
        if not start:  # as `mktemp` leaves it
            return True
        if b"".join(start.split())[:2] not in (b"[{", b"[[") and start.lstrip().startswith(b"["):
            return all(type(item) in (int, str) for item in json.loads(start + file.read()))
    return False
