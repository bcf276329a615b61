"""Where the bytes of shards come from: a local file, a local folder, or a URL behind the cache."""

import os
import resource
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from captiondb.errors import CaptionDBError
from captiondb.fs.clients import Status
from captiondb.fs.local import LocalPath
from captiondb.fs.ranges import ByteRange, fetch
from captiondb.fs.remote import RemotePath
from captiondb.images.encoded import Bytes
from captiondb.runtime.environment import fitting
from captiondb.store.base import LostShard, read_failure
from captiondb.store.manifest import Manifest
from captiondb.store.read.cache import Cache, chunk_offsets
from captiondb.store.read.handle import Handle, Watch, cut_short

_MOST = 640  # More would give other files descriptors above 1,023, which `select` refuses.
_all_held: set[int] = set()


class OpenFiles:
    """The first files to be asked for stay open for as long as this lives."""

    def __init__(self, folder: int) -> None:
        self._folder = folder
        self._held: dict[str, int] = {}
        weakref.finalize(self, _release, self._held).atexit = False

    def descriptor(self, name: str) -> int:
        """-1 if too many are open, or it cannot be opened."""
        if name not in self._held and len(_all_held) < _most():
            try:
                file = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=self._folder)
            except OSError:
                return -1
            if self._held.setdefault(name, file) == file:
                _all_held.add(file)
            else:  # Another thread was first.
                os.close(file)
        return self._held.get(name, -1)


def _most() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST if limit == resource.RLIM_INFINITY else min(limit // 8, _MOST)


def _release(held: dict[str, int]) -> None:
    _all_held.difference_update(held.values())
    for descriptor in held.values():
        os.close(descriptor)


_NODE = 32  # bytes between neighbours in a page: LMDB's own, and the key
_WASTE = 0.08  # of what is wanted
_LONGEST = 8 << 20  # Several requests at once are quicker than one.


def merged(spans: Sequence[tuple[int, int]], page: int) -> list[tuple[int, int]]:
    """Fewer `(start, stop)` that cover these sorted ones, and little else.

    The padding between neighbours is nobody else's, so fetching it cannot make an epoch longer than
    the file. Other gaps are closed, smallest first, while they add up to a small share.
    """
    budget = _WASTE * sum(stop - start for start, stop in spans)
    gaps = []
    for (start, stop), (next_start, next_stop) in pairwise(spans):
        own_pages = min(stop - start, next_stop - next_start) > page // 2
        gaps.append(0 if next_start - stop < (page if own_pages else _NODE) else next_start - stop)
    closed = set()
    for number in sorted(range(len(gaps)), key=gaps.__getitem__):
        if (budget := budget - gaps[number]) < 0:
            break
        closed.add(number)
    runs: list[tuple[int, int]] = []
    for number, (start, stop) in enumerate(spans):
        if number - 1 in closed and stop - runs[-1][0] <= _LONGEST:
            runs[-1] = runs[-1][0], max(stop, runs[-1][1])
        else:
            runs.append((start, stop))
    return runs


_MOST_REMEMBERED = 16_384  # about 100 MB
_PAGE_AND_CHUNK = 28_000  # bytes, in each of a few worker processes
_CURE = "If the dataset was replaced, open it anew; or else copy it again."


class ShardRange(NamedTuple):
    """Bytes of one shard's file."""

    shard: int
    offset: int
    length: int


class LocalFiles(NamedTuple):
    """The files that kernels read, one for each shard: the shards, or their copies in the cache."""

    folder: int  # a descriptor
    names: list[str]
    sizes: list[int]
    held: Callable[[int], int]  # a descriptor of that shard's file which stays open, or -1
    # The offset of each `(shard, number of a chunk of the index)`. None if the tree says.
    chunk_offsets: Callable[[Sequence[tuple[int, int]]], list[int]] | None = None


class Backend(ABC):
    """Reads byte ranges of shards, on any thread. It checks files' sizes, and no checksums."""

    is_remote = False
    tries = 1  # of a value that fails its checksum
    remembered = 512  # pages, and as many chunks of the index, that are worth keeping in memory
    wait = 0  # records that a scan reads in the time that one read waits

    def __init__(self, manifest: Manifest, cache: Cache | None = None) -> None:
        self.shards = manifest.shards
        self.cache = cache or Cache(None, manifest)

    @abstractmethod
    def name_of(self, shard: int) -> str: ...

    @abstractmethod
    def read(self, spans: Sequence[ShardRange]) -> list[Bytes]:
        """Each lies within its shard. Raises if a shard is missing, or not of its listed size."""

    @abstractmethod
    def local_files(self) -> LocalFiles: ...

    def check(self, shards: Iterable[int]) -> None:  # noqa: B027
        """After a kernel has read records from these: raises if one has been overwritten."""

    def _check_size(self, shard: int, size: int | None) -> None:
        if size is not None and size < self.shards[shard].size:
            error = cut_short(self.name_of(shard), size, self.shards[shard].size)
            raise self._lost(shard, str(error), "cut short")
        if size not in (None, self.shards[shard].size):
            raise self.foreign(shard)

    def foreign(self, shard: int) -> CaptionDBError:
        message = f"{self.name_of(shard)} is damaged, or is not the file that was listed. {_CURE}"
        return self._lost(shard, message, "damaged, or was replaced")

    def _missing(self, shard: int) -> CaptionDBError:
        message = f"{self.name_of(shard)} is missing. {_CURE}"
        return self._lost(shard, message, "missing, or was replaced")

    def _lost(self, shard: int, message: str, state: str) -> LostShard:
        error, start = LostShard(message), sum(one.count for one in self.shards[:shard])
        error.reason = f"its file is {state}"
        error.positions = range(start, start + self.shards[shard].count)
        return error


class FileBackend(Backend):
    """A single local file, which is the only shard."""

    def __init__(self, manifest: Manifest, handle: Handle) -> None:
        super().__init__(manifest)
        self._handle = handle

    def name_of(self, shard: int) -> str:
        return self._handle.name

    def read(self, spans: Sequence[ShardRange]) -> list[Bytes]:
        handle = self._handle
        try:
            values: list[Bytes] = [
                os.pread(handle.descriptor, length, at) for _, at, length in spans
            ]
        except OSError as error:
            raise read_failure(handle.name, error) from None
        handle.check()
        return values

    def local_files(self) -> LocalFiles:
        return LocalFiles(-1, [""], [self._handle.size], lambda shard: self._handle.descriptor)

    def check(self, shards: Iterable[int]) -> None:
        self._handle.check()


class FolderBackend(Backend):
    """Local shards. The first to be read stay open, and the others only while they are read."""

    def __init__(self, manifest: Manifest, folder: LocalPath) -> None:
        super().__init__(manifest)
        self._folder = folder
        try:
            self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise CaptionDBError(
                f"{folder} cannot be opened: {error.strerror}. Check its permissions."
            ) from None
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._open_files = OpenFiles(self._descriptor)
        self._watches: dict[int, Watch] = {}

    def _held(self, shard: int) -> int:
        return self._open_files.descriptor(self.shards[shard].name)

    def local_files(self) -> LocalFiles:
        names, sizes = [one.name for one in self.shards], [one.size for one in self.shards]
        return LocalFiles(self._descriptor, names, sizes, self._held)

    def name_of(self, shard: int) -> str:
        return str(self._folder / self.shards[shard].name)

    def read(self, spans: Sequence[ShardRange]) -> list[Bytes]:
        return [self._read(*span) for span in spans]

    def check(self, shards: Iterable[int]) -> None:
        for shard in set(shards):
            self._read(shard, 0, 0)

    def _read(self, shard: int, offset: int, length: int) -> bytes:
        """Afterwards, the file is seen to be as it was when it was first read."""
        file = held = self._held(shard)
        try:
            if held < 0:
                flags = os.O_RDONLY | os.O_NONBLOCK
                file = os.open(self.shards[shard].name, flags, dir_fd=self._descriptor)
            if shard not in self._watches:
                watch = Watch(file, self.shards[shard].fingerprint)
                self._check_size(shard, watch.size)
                self._watches.setdefault(shard, watch)
            data = os.pread(file, length, offset) if length else b""
            if not self._watches[shard].is_unchanged(file):
                self._check_size(shard, os.fstat(file).st_size)
                raise self.foreign(shard)
            return data
        except FileNotFoundError:
            raise self._missing(shard) from None
        except OSError as error:
            raise read_failure(self.name_of(shard), error) from None
        finally:
            if file != held:
                os.close(file)


class RemoteBackend(Backend):
    """`path` is the shards' folder, or with `check` a single file.

    A single file keeps its name when it is replaced, so `check` sees the status of each read.
    """

    is_remote = True
    tries = 4  # Bytes may be corrupted on their way.
    wait = 1000

    def __init__(
        self,
        manifest: Manifest,
        cache: Cache,
        path: RemotePath,
        check: Callable[[Status | None], None] | None = None,
    ) -> None:
        super().__init__(manifest, cache)
        self._path, self._check = path, check
        self.remembered = fitting(_MOST_REMEMBERED, _PAGE_AND_CHUNK)

    def local_files(self) -> LocalFiles:
        folder, names = self.cache.descriptor, list(map(str, range(len(self.shards))))
        files = OpenFiles(folder)
        # Racing readers may each add a value, and so outgrow a shard.
        sizes = [1 << 60] * len(names)
        return LocalFiles(
            folder, names, sizes, lambda shard: files.descriptor(names[shard]), chunk_offsets
        )

    def _file(self, shard: int) -> RemotePath:
        return self._path if self._check else self._path / self.shards[shard].name

    def name_of(self, shard: int) -> str:
        return str(self._file(shard))

    def read(self, spans: Sequence[ShardRange]) -> list[Bytes]:
        by_shard = defaultdict(set)
        for shard, offset, length in spans:
            by_shard[shard].add((offset, offset + length))
        runs = [
            (shard, start, stop)
            for shard, own in sorted(by_shard.items())
            for start, stop in merged(sorted(own), self.shards[shard].page_size)
        ]
        files = {shard: self._file(shard) for shard in by_shard}
        try:
            ranges = [ByteRange(files[shard].address, start, stop) for shard, start, stop in runs]
            pieces = fetch(ranges, with_status=self._check is not None)
        except FileNotFoundError as error:
            shard = next(shard for shard, file in files.items() if str(file) == error.filename)
            raise self._missing(shard) from None
        for shard, status in {
            (run[0], piece.status) for run, piece in zip(runs, pieces, strict=True)
        }:
            if self._check:
                self._check(status)
            self._check_size(shard, status and status.size)
        values: list[Bytes] = []
        for shard, offset, length in spans:
            number = bisect_right(runs, (shard, offset, offset + (1 << 62))) - 1
            start = offset - runs[number][1]
            values.append(memoryview(pieces[number].data)[start : start + length])
        return values
