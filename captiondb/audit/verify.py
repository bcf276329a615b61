"""`verify`: checking every record of a dataset, and every file that holds it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from lmdb.verify import VerifyError
from lmdb.verify import verify as verify_pages

from captiondb.audit.local_copies import copies, manifest_at, on_disk, shards_in
from captiondb.audit.salvage import CheckedFile, Salvage
from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.locks import is_being_written
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import shown
from captiondb.runtime.messages import logger, progress_bar
from captiondb.store import format as fmt
from captiondb.store import pickles
from captiondb.store.base import DamagedRecord, ImageId, UnreadableDataset
from captiondb.store.format import (
    EXTRAS,
    IDS,
    IMAGES,
    META,
    RECORDS,
    ROW,
    ROWS_PER_CHUNK,
    FileHeader,
    IndexRow,
    changed,
)
from captiondb.store.ids import id_key
from captiondb.store.manifest import Manifest
from captiondb.store.read.handle import Handle, does_not_exist
from captiondb.store.read.opening import open_any

_RUN = 1024  # records that are added to the fingerprint together
_NOT_IN_TREE, _BAD_ROW = "LMDB's tree does not lead to it", "its line in the index is damaged"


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
    """Read all of a dataset, and return a list of its damaged records and other problems.

    A dataset that does not even open raises `CaptionDBError`, unless it is being salvaged.

    Args:
        path: A file or a folder of shards, on a disk or at a URL.
        salvage: Where to write a new dataset with every valid record. It must not exist yet.
        storage_options: For fsspec, to open a URL.
    """
    location, result = as_path(path, storage_options), Verification(shown(path))
    rescue = None if salvage is None else Salvage(result.path, salvage, storage_options)
    with progress_bar("Verifying") as progress:
        check = _DatasetCheck(result, progress, (path, storage_options))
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
        progress: Any,
        given: tuple[PathLike, StorageOptions],
    ) -> None:
        self._result, self._progress, self._given = result, progress, given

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

    def _file(self, copy: Path, part: CheckedFile) -> CaptionDBError | None:
        """What it finds takes the place of what an earlier copy showed."""
        result = self._result
        result.damaged, self._progress.n = [], 0
        try:
            check = _FileCheck(copy)
            self._progress.total = result.count = check.store.count
            result.checksums = check.has_checksums
            result.problems = self._records(check, 0, part)
        except CaptionDBError as error:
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
        if changed(FileHeader.fingerprint, digests) != manifest.fingerprint:
            self._result.problems.append("its shards do not add up to its fingerprint")
        return [part for _, part in sorted(shards.parts.items())]

    def _shard(self, shards: "_ListedShards", number: int, copy: Path) -> list[str]:
        listed, size = shards.listed[number], copy.stat().st_size
        part = CheckedFile(shards.folder / listed.name, listed.fingerprint)
        problems = [] if size == listed.size else [f"has {size:,} bytes, not {listed.size:,}"]
        try:
            check = _FileCheck(copy)
            store, layout = check.store, (check.tree.layout.page_size, check.tree.roots())
            owner = shards.owner(store.fingerprint, store.count)
            if owner is None:
                return [f"is not this dataset's: it holds {store.count:,} other records"]
            if owner != number:
                problems = [f"holds the records of {shards.label(owner)}"]
            elif not problems and layout != (listed.page_size, list(listed.roots)):
                problems = ["its tables are not where the manifest says"]
            if owner == number or not (owner in shards.parts and shards.parts[owner].opens):
                problems += self._records(check, shards.starts[owner], part)
                shards.parts[owner] = part
        except CaptionDBError as error:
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
                    check = _FileCheck(copy)
                    first, result.count = result.count, result.count + check.store.count
                    problems = self._records(check, first, part)
                except CaptionDBError as error:
                    problems = [_cause(error, str(copy))]
            result.problems += [f"{name}: {one}" for one in problems]
        result.salvaged = rescue.from_shards(parts, None)

    def _records(self, check: "_FileCheck", first: int, part: CheckedFile) -> list[str]:
        """Notes the damaged ones, from the dataset's position `first`. Returns other problems."""
        problems, found, is_valid = check.problems(), FileHeader.fingerprint, True
        for start in range(0, check.store.count, _RUN):
            digests = {}
            for position in range(start, min(start + _RUN, check.store.count)):
                checked = check.record(position)
                if isinstance(checked, Damage):
                    self._result.damaged.append(checked._replace(position=first + position))
                    is_valid = False
                else:
                    digests[position] = checked
                self._progress.update()
            found = changed(found, digests)
        part.opens = True
        if is_valid and not problems and check.has_checksums and found != check.store.fingerprint:
            problems.append("its records do not add up to its fingerprint")
        return problems


class _FileCheck:
    """Checks one local file. A record passes only if the index, the tree and its id lead to it.

    Reads go by the index's hints, but edits, and copies with stale hints, go through the tree.
    """

    def __init__(self, path: Path) -> None:
        self.store, self._handle = open_any(path), Handle(str(path))
        self.tree = tree = self._handle.tree
        self.has_checksums = tree.roots() is not None
        self._chunk = lru_cache(1)(lambda number: tree.payload(META, fmt.chunk_key(number)))

    def problems(self) -> list[str]:
        """Those of the file as a whole."""
        problems = []
        try:
            self.store.info()
        except CaptionDBError:
            problems.append("its metadata fails its checksum")
        with suppress(VerifyError, MemoryError):  # It knows only this machine's kind of file.
            problems += [
                f"LMDB's own pages: {found}" for found in verify_pages(self.store.path)[:1]
            ]
        return problems

    def record(self, position: int) -> int | Damage:
        """Its digest for the fingerprint, or what is wrong with it."""
        found = self._through_tree(position) if self.has_checksums else 0
        if self.has_checksums and isinstance(found, int):
            return found
        header = None
        try:  # If a reader fails too, its reason is the one to give.
            header = self.store.header(position)
            self.store.image(header)
            self.store.extra(header)
        except DamagedRecord as error:
            return Damage(
                position, header.image_id if header else self._ids.get(position), error.reason
            )
        return Damage(position, header.image_id, found) if isinstance(found, str) else found

    def _through_tree(self, position: int) -> int | str:
        tree, key = self.tree, fmt.position_key(position)
        record = tree.payload(RECORDS, key) or b""
        try:
            image_id, _, format, image_digest, extra_digest = pickles.load(record)
        except pickles.InvalidRecord:
            return _NOT_IN_TREE
        if tree.payload(IMAGES, key, image_digest) is None:
            return _NOT_IN_TREE
        if extra_digest and tree.payload(EXTRAS, key, extra_digest) is None:
            return _NOT_IN_TREE
        row = self._row(position)
        if row is None or (row.height, row.width) != (format.height, format.width):
            return _BAD_ROW
        hinted = fmt.checked_payload(RECORDS, key, tree.read(row.record_offset, row.record_length))
        if hinted is not None and bytes(hinted) != bytes(record):  # an older version
            return _BAD_ROW
        if tree.payload(IDS, id_key(image_id)) != key:
            return "its entry in the id index is damaged"
        return fmt.record_digest(record)

    def _row(self, position: int) -> IndexRow | None:
        number, line = divmod(position, ROWS_PER_CHUNK)
        chunk = self._chunk(number)
        if chunk is None or len(chunk) < (line + 1) * ROW.size:
            return None
        return IndexRow._make(ROW.unpack_from(chunk, line * ROW.size))

    @cached_property
    def _ids(self) -> dict[int, int]:
        """Integer ids by position, from the id index alone."""
        ids = {}
        for leaf in self.tree.leaves(IDS):
            for key, offset, length in leaf.recovered():
                position = fmt.checked_payload(IDS, key, leaf.bytes_at(offset, length))
                if position is not None and len(key) == 8:
                    ids[int.from_bytes(position, "big")] = int.from_bytes(key, "big", signed=True)
        return ids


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
