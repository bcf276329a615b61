"""`captiondb duplicates`: identical and near-identical pictures, in one dataset or across two.

It also writes the list of ids to drop, which `subset --exclude` reads.
"""

import json
import math
import mmap
import os
import tempfile
from array import array
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np

from captiondb.audit.neighbours import NONE, Appearances, matches, originals
from captiondb.audit.scanning import OnProgress, measure_all
from captiondb.audit.verify import Damage
from captiondb.errors import BadImage, CaptionDBError
from captiondb.fs.path import AnyPath, PathLike, reading
from captiondb.fs.resolve import as_path
from captiondb.fs.staging import writing
from captiondb.images.perceptual import SKETCH_BYTES, Appearance, look_of
from captiondb.runtime.arguments import check_choice
from captiondb.runtime.messages import logger
from captiondb.sampling.order import Indices
from captiondb.store.base import DamagedRecord, ImageId, RecordHeader, Store

KEEP_RULES = "best", "first"

# A copy's merit is one number: these two flags, and below them its count of pixels.
_UNDAMAGED, _CAPTIONED = 1 << 62, 1 << 61


class GroupMember(NamedTuple):
    """A record in a group of duplicates. Members sort by store, and then by position."""

    store: int  # 0, or 1 for the other
    position: int
    image_id: ImageId


class KeptCopy(NamedTuple):
    """The member of a group that stays. Every other member matches it directly."""

    member: GroupMember
    reason: str  # such as "has the most pixels"


@dataclass(frozen=True)
class Duplicates:
    """Members are in order of store and position, and groups in order of their first members."""

    groups: list[list[GroupMember]]
    damaged: list[list[Damage]]  # for each store, the records that cannot be read whole
    kept: list[KeptCopy]  # for each group; none between two stores

    def ids_to_drop(self, spared: Collection[int] | None = None) -> list[ImageId]:
        """The members in store 0, in its order, but for the kept copies or the positions given."""
        if spared is None:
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
            most pixels, and then the first.
        progress: Is given the number of records just read, and then 0 now and again during the
            search. It may raise to stop the work.
    """
    check_choice("--keep", keep, KEEP_RULES)
    stores = [store] if other is None else [store, other]
    if other is not None and store.count and other.fingerprint == store.fingerprint:
        logger.warning(
            "{} and {} are the same dataset, so every picture is in both. Give one alone to look "
            "within it.",
            store.name,
            other.name,
        )

    def pause() -> None:
        if progress:
            progress(0)

    with tempfile.TemporaryFile(buffering=0) as file:
        collector = _Collector(file)
        damaged = [measure_all(each, collector.add, look_of, progress) for each in stores[::-1]]
        damaged.reverse()
        if other is None and keep == "best":
            _add_damaged(collector, store, damaged[0])
        looks, positions = collector.looks(), np.frombuffer(collector.positions, np.int64)
    if other is None:
        merits = np.frombuffer(collector.merits, np.int64) * (keep == "best")
        labels = originals(looks, pause, np.argsort(-merits, kind="stable"))
        rows = np.flatnonzero(np.bincount(labels)[labels] > 1)
        members = _members(stores, [positions[rows]])
        merit_of = dict(zip(members, merits[rows].tolist(), strict=True))
        groups = _grouped(members, labels[rows])
        return Duplicates(groups, damaged, [_kept(group, merit_of) for group in groups])
    known = other.count - len(damaged[1])
    own, found = originals(looks.part(0, known), pause), matches(looks, known, pause)
    leaked = np.flatnonzero(found != NONE)
    labels = own[found[leaked]]
    theirs = np.flatnonzero(np.isin(own, labels))
    members = _members(stores, [positions[known + leaked], positions[theirs]])
    return Duplicates(_grouped(members, np.concatenate([labels, own[theirs]])), damaged, [])


def _add_damaged(collector: "_Collector", store: Store, damaged: list[Damage]) -> None:
    """A record whose picture can still be read is compared, so that a whole copy replaces it."""
    for damage in damaged:
        with suppress(DamagedRecord, BadImage):
            [(header, image)] = store.with_images([damage.position])
            collector.add([(header, look_of(image))], undamaged=False)


def _merit(header: RecordHeader, undamaged: bool) -> int:
    # Enlarging a picture adds nothing to it.
    pixels = min(header.format.height * header.format.width, math.prod(header.format.original_size))
    return _UNDAMAGED * undamaged + _CAPTIONED * any(map(str.strip, header.captions)) + pixels


def _kept(group: list[GroupMember], merits: dict[GroupMember, int]) -> KeptCopy:
    """The reason is what sets it above the next best."""
    best, second, *_ = sorted(group, key=merits.__getitem__, reverse=True)
    lead = merits[best] ^ merits[second]
    reasons = {_UNDAMAGED: "is undamaged", _CAPTIONED: "has a caption", 1: "has the most pixels"}
    tie = "comes first" if best == group[0] else "is the first of the best"
    return KeptCopy(best, next((reasons[bit] for bit in reasons if lead >= bit), tie))


class _Collector:
    """Sketches go to a file, since few of them are ever looked at again."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.positions, self.merits = file, array("q"), array("q")
        self._digests, self._hashes = array("Q"), array("Q")

    def add(self, records: list[tuple[RecordHeader, Appearance]], undamaged: bool = True) -> None:
        digests, hashes, sketches = zip(*(look for _, look in records), strict=True)
        self.positions.extend(header.position for header, _ in records)
        self.merits.extend(_merit(header, undamaged) for header, _ in records)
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


def _grouped(members: list[GroupMember], labels: Indices) -> list[list[GroupMember]]:
    groups: dict[int, list[GroupMember]] = {}
    for member, label in sorted(zip(members, labels.tolist(), strict=True)):
        groups.setdefault(label, []).append(member)
    return list(groups.values())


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
