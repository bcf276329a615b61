"""`verify`: every record of a dataset, checked in a process that damage is free to crash."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from captiondb.audit.checker import CRASH, CheckerProcess, UnreadableFile
from captiondb.audit.local_copies import copies, manifest_at, on_disk, shards_in
from captiondb.audit.salvage import CheckedFile, Salvage
from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.locks import is_being_written
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import shown
from captiondb.runtime.log import logger
from captiondb.runtime.text import progress_bar
from captiondb.store.base import ImageId, UnreadableDataset
from captiondb.store.format import Header, changed
from captiondb.store.manifest import Manifest
from captiondb.store.read.handle import does_not_exist
from captiondb.store.read.opening import open_any


class Damage(NamedTuple):
    """A record that cannot be read, and why."""

    position: int
    image_id: ImageId | None  # None if the damage took the id too
    reason: str


@dataclass
class Verification:
    """What `verify` found. It is true if the dataset is valid."""

    path: str
    count: int = 0
    checksums: bool = True  # VirTex's files have none, so only their structure is checked.
    damaged: list[Damage] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # of a file, beyond any one record
    salvaged: int | None = None  # the number of records copied out

    @property
    def ok(self) -> bool:
        return not self.damaged and not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    path: PathLike, *, salvage: PathLike | None = None, storage_options: StorageOptions = None
) -> Verification:
    """Read everything in a file or in shards, on disk or at a URL.

    A dataset that does not even open raises `CaptionDBError`. With `salvage`, every valid record is
    copied into that new dataset, even from one that does not open.
    """
    location, result = as_path(path, storage_options), Verification(shown(path))
    rescue = None if salvage is None else Salvage(result.path, salvage, storage_options)
    with closing(CheckerProcess(result.path)) as checker, progress_bar("Verifying") as progress:
        check = _DatasetCheck(result, checker, progress, (path, storage_options))
        try:
            manifest = manifest_at(location)
        except UnreadableDataset as error:
            if rescue is None or not (names := shards_in(location)):
                raise
            check.unlisted(location, names, _cause(error, f"{location}/"), rescue)
            return result
        if manifest is None:
            check.single(location, rescue)
        else:
            parts = check.shards(location, manifest)
            result.salvaged = rescue.from_shards(parts, manifest) if rescue else None
    return result


def _cause(error: CaptionDBError, name: str) -> str:
    return str(error).removeprefix(name).strip().split(". ")[0]


class _DatasetCheck:
    """Checks a dataset file by file, and notes all that it finds in `result`."""

    def __init__(
        self,
        result: Verification,
        checker: CheckerProcess,
        progress: Any,
        given: tuple[PathLike, StorageOptions],
    ) -> None:
        self._given = given
        self._result, self._checker, self._progress = result, checker, progress

    def single(self, file: AnyPath, rescue: Salvage | None) -> None:
        result = self._result
        with on_disk(file) as copy:
            if copy is None or copy.is_dir():
                if rescue and (names := shards_in(file)):
                    return self.unlisted(file, names, "it has no manifest", rescue)
                # Opening it says best what is there instead.
                open_any(*self._given)
                raise does_not_exist(result.path)
            for latest in copies(file, copy):
                part = CheckedFile(LocalPath(latest))
                if (error := self._file(latest, part)) is None and result.ok:
                    break
            if error and (rescue is None or not latest.is_file() or is_being_written(latest)):
                raise CaptionDBError(str(error).replace(str(latest), result.path))
            if rescue:
                result.salvaged, result.count = rescue.from_file(part)
        return None

    def _file(self, copy: Path, part: CheckedFile) -> UnreadableFile | None:
        """What it finds takes the place of what an earlier copy showed."""
        result = self._result
        result.damaged, self._progress.n = [], 0
        try:
            facts = self._checker.describe(str(copy))
            self._progress.total = result.count = facts["count"]
            result.checksums = facts["checksums"]
            result.problems = self._records(copy, facts, 0, part)
        except UnreadableFile as error:
            result.problems = [_cause(error, str(copy))]
            return error
        return None

    def shards(self, folder: AnyPath, manifest: Manifest) -> list[CheckedFile]:
        """Returns the file that holds each shard, of those that remain, in order."""
        self._progress.total = self._result.count = manifest.count
        shards = _ListedShards(folder, manifest)
        for number, shard in enumerate(manifest.shards):
            with on_disk(folder / shard.name) as copy:
                problems = ["is missing"] if copy is None else self._shard(shards, number, copy)
            self._result.problems += [f"{shards.label(number)}: {one}" for one in problems]
        fingerprints = (int(shard.fingerprint, 16) for shard in manifest.shards)
        digests = dict(zip(shards.starts, fingerprints, strict=False))
        self._result.damaged = sorted(dict.fromkeys(self._result.damaged), key=itemgetter(0))
        if changed(Header.fingerprint, digests) != manifest.fingerprint:
            self._result.problems.append("its shards do not add up to its fingerprint")
        return [part for _, part in sorted(shards.parts.items())]

    def _shard(self, shards: "_ListedShards", number: int, copy: Path) -> list[str]:
        listed, size = shards.listed[number], copy.stat().st_size
        part = CheckedFile(shards.folder / listed.name, listed.fingerprint)
        problems = [] if size == listed.size else [f"has {size:,} bytes, not {listed.size:,}"]
        try:
            facts = self._checker.describe(str(copy))
            owner = shards.owner(facts["fingerprint"], facts["count"])
            if owner is None:
                return [f"is not this dataset's: it holds {facts['count']:,} other records"]
            if owner != number:
                problems = [f"holds the records of {shards.label(owner)}"]
            elif not problems and facts["layout"] != [listed.page_size, list(listed.roots)]:
                problems = ["its tables are not where the manifest says"]
            if owner == number or not (owner in shards.parts and shards.parts[owner].opens):
                problems += self._records(copy, facts, shards.starts[owner], part)
                shards.parts[owner] = part
        except UnreadableFile as error:
            problems = [_cause(error, str(copy))]
            shards.parts.setdefault(number, part)
        return problems

    def unlisted(self, folder: AnyPath, names: list[str], problem: str, rescue: Salvage) -> None:
        """Shards whose manifest is lost."""
        result, parts = self._result, []
        result.problems.append(problem)
        logger.warning("Salvaging every shard in {}, even any that an older pack left.", folder)
        for name in names:
            parts.append(part := CheckedFile(folder / name))
            with on_disk(part.file) as copy:
                if copy is None:
                    continue
                try:
                    facts = self._checker.describe(str(copy))
                    first, result.count = result.count, result.count + facts["count"]
                    problems = self._records(copy, facts, first, part)
                except UnreadableFile as error:
                    problems = [_cause(error, str(copy))]
            result.problems += [f"{name}: {one}" for one in problems]
        result.salvaged = rescue.from_shards(parts, None)

    def _records(
        self, copy: Path, facts: dict[str, Any], first: int, part: CheckedFile
    ) -> list[str]:
        """Notes the damaged ones, from the dataset's position `first`. Returns other problems."""
        found, valid = Header.fingerprint, True
        for position, answer in enumerate(self._checker.records(str(copy), facts["count"])):
            if "reason" in answer:
                damage = Damage(first + position, answer["image_id"], answer["reason"])
                self._result.damaged.append(damage)
                valid = False
                if CRASH in damage.reason:
                    part.crashing.add(position)
            else:
                found = changed(found, {position: answer["digest"]})
            self._progress.update()
        part.opens, problems = True, list(facts["problems"])
        if valid and not problems and facts["checksums"] and found != facts["fingerprint"]:
            problems.append("its records do not add up to its fingerprint")
        return problems


class _ListedShards:
    """What a manifest lists, and the files that have been found to hold it."""

    def __init__(self, folder: AnyPath, manifest: Manifest) -> None:
        self.folder, self.listed = folder, manifest.shards
        self.starts = [0, *accumulate(shard.count for shard in self.listed)]
        self.parts: dict[int, CheckedFile] = {}
        self._by_content = {(one.fingerprint, one.count): n for n, one in enumerate(self.listed)}

    def owner(self, fingerprint: str, count: int) -> int | None:
        return self._by_content.get((fingerprint, count))

    def label(self, number: int) -> str:
        first, last = self.starts[number], self.starts[number + 1] - 1
        return f"{self.listed[number].name} (records {first} to {last})"
