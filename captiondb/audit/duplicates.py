"""`captiondb duplicates`: identical and near-identical pictures, in one dataset or across two.

It also writes the list of ids to drop, which `subset --exclude` reads.
"""

import json
import mmap
import os
import tempfile
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
from loguru import logger

from captiondb.audit.neighbours import NONE, Looks, matches, originals
from captiondb.audit.scanning import OnProgress, measure_all
from captiondb.audit.verify import Damage
from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, PathLike, reading
from captiondb.fs.resolve import as_path
from captiondb.images.perceptual import SKETCH_BYTES, Look, look_of
from captiondb.sampling.order import Indices
from captiondb.store.base import Head, ImageId, Store
from captiondb.store.write.staging import writing


class GroupMember(NamedTuple):
    """A record in a group of duplicates. Members sort by store, and then by position."""

    store: int  # 0, or 1 for the other
    position: int
    image_id: ImageId


@dataclass(frozen=True)
class Duplicates:
    """Members are in order of store and position, and groups in order of their first members."""

    groups: list[list[GroupMember]]
    damaged: list[list[Damage]]  # for each store, the records that could not be compared

    def ids_to_drop(self) -> list[ImageId]:
        """Of store 0, in its order: all but the first of each group, or all that the other has."""
        kept = 1 if len(self.damaged) == 1 else 0
        members = sorted(member for group in self.groups for member in group[kept:])
        return [member.image_id for member in members if member.store == 0]


def find_duplicates(
    store: Store, other: Store | None = None, *, progress: OnProgress | None = None
) -> Duplicates:
    """The groups within `store` or, given `other`, only those with members in both.

    `progress` is given the number of records just read, and then 0 now and again during the search.
    It may raise to stop the work.
    """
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
        looks, positions = collector.looks(), np.frombuffer(collector.positions, np.int64)
    known = 0 if other is None else other.count - len(damaged[1])
    if other is None:
        labels = originals(looks, pause)
        rows = np.flatnonzero(np.bincount(labels)[labels] > 1)
    else:
        own, found = originals(looks.part(0, known), pause), matches(looks, known, pause)
        leaked = np.flatnonzero(found != NONE)
        labels = np.concatenate([own, found])
        labels[known + leaked] = own[found[leaked]]
        rows = np.concatenate([known + leaked, np.flatnonzero(np.isin(own, labels[known:]))])
    ours = rows >= known
    members = _members(stores, [positions[rows[ours]], positions[rows[~ours]]])
    return Duplicates(_grouped(members, labels[rows]), damaged)


class _Collector:
    """Sketches go to a file, since few of them are ever looked at again."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.positions = file, array("q")
        self._digests, self._hashes = array("Q"), array("Q")

    def add(self, records: list[tuple[Head, Look]]) -> None:
        digests, hashes, sketches = zip(*(look for _, look in records), strict=True)
        self.positions.extend(head.position for head, _ in records)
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

    def looks(self) -> Looks:
        data = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if self._hashes else b""
        sketches = np.frombuffer(data, np.uint8).reshape(-1, SKETCH_BYTES)
        return Looks(
            np.frombuffer(self._digests, np.int64), np.frombuffer(self._hashes, np.int64), sketches
        )


def _members(stores: Sequence[Store], positions: Sequence[Indices]) -> list[GroupMember]:
    return [
        GroupMember(number, head.position, head.image_id)
        for number, store in enumerate(stores)
        for head in store.many_heads(positions[number])
    ]


def _grouped(members: list[GroupMember], labels: Indices) -> list[list[GroupMember]]:
    groups: dict[int, list[GroupMember]] = {}
    for member, label in zip(members, labels.tolist(), strict=True):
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


def write_list(name: PathLike, image_ids: list[ImageId]) -> None:
    """The list is whole or absent: a part of one would leave duplicates in."""
    check_replaceable(name)
    target = as_path(name)
    with writing(str(target)):
        # A link stays a link.
        target.resolve().write_bytes(json.dumps(image_ids, indent=0).encode() + b"\n")


def _is_list(path: AnyPath) -> bool:
    with suppress(ValueError, RecursionError), path.open("rb") as file:
        start = file.read(64)  # A dataset, or a file of annotations, is too large to read whole.
        if not start:  # as `mktemp` leaves it
            return True
        if b"".join(start.split())[:2] not in (b"[{", b"[[") and start.lstrip().startswith(b"["):
            return all(type(item) in (int, str) for item in json.loads(start + file.read()))
    return False
