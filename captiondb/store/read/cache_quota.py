"""The space in a cache folder, which all the processes of a machine share.

A file takes its space by growing, under the lock, and is filled afterwards. So the sizes of the
files are always the truth, and the count kept in the lock file can be made again from them. Where
locks do not reach the other machines that share the folder, that is done every half minute.
"""

import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from captiondb.errors import UsageError
from captiondb.fs.locks import is_lock_refused, locks_reach_all, try_lock, unlock
from captiondb.fs.urls import is_remote, local_path, shown
from captiondb.runtime.arguments import check_bytes

_DEFAULT_LIMIT = "100GB"
_DATASET = re.compile(r"[0-9a-f]{32}\.cache")  # Nothing else in the folder is counted or removed.
_BLOCK = 4096
_SPARE_SHARE, _MOST_SPARE = 20, 4 << 30  # what stays free on the disk
_LOCK_WAIT, RECOUNT_AFTER = 10, 30  # seconds


def _local(folder: Any) -> str:
    if is_remote(folder):
        raise UsageError(f"The cache must be a folder on this machine, not {shown(folder)}")
    return local_path(folder)


@dataclass(frozen=True)
class CacheSettings:
    """None stands for the default of whichever machine opens the cache."""

    folder: str | None = None
    limit: int | None = None

    @staticmethod
    def of(cache_dir: Any = None, cache_limit: Any = None) -> "CacheSettings":
        return CacheSettings(
            None if cache_dir is None else str(Path(_local(cache_dir)).expanduser().absolute()),
            None if cache_limit is None else check_bytes("cache_limit", cache_limit, 0),
        )

    def chosen_folder(self) -> str | None:
        return self.folder or _local(os.environ.get("CAPTIONDB_CACHE_DIR", "")) or None

    def path(self) -> Path:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        return Path(os.path.expanduser(self.chosen_folder() or f"{caches}/captiondb")).absolute()  # noqa: PTH111

    def bytes(self) -> int:
        text = os.environ.get("CAPTIONDB_CACHE_LIMIT") or _DEFAULT_LIMIT
        return check_bytes("CAPTIONDB_CACHE_LIMIT", text, 0) if self.limit is None else self.limit


class CacheQuota:
    """Datasets that nobody has open make way, the least recently opened first.

    One that is open keeps what it has. Under a shuffle every record is as likely to come next, so
    nothing would be gained by swapping them.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self._counted_at, self._found_none = 0.0, False
        self._locks_hold, self._recounted_at = True, time.monotonic()

    def enter(self, key: str) -> int:
        """A descriptor of a dataset's own folder, which is safe from removal while it is open."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with self._locked() as lock:
            self._locks_hold = locks_reach_all(lock) and not is_lock_refused(lock)
            if not self._locks_hold:
                self._count(lock)
            if self._used(lock) > self.limit:  # It was filled under a higher limit.
                _note(lock, self._make_way(self.limit))
            own = self.folder / f"{key}.cache"
            own.mkdir(exist_ok=True)
            with suppress(PermissionError):
                os.utime(own)
            descriptor = os.open(own, os.O_RDONLY | os.O_DIRECTORY)
            try_lock(descriptor, fcntl.LOCK_SH)
            return descriptor

    def grow(self, file: int, least: int, more: int) -> int | None:
        """Make a file `least` long, and then `more` longer. Returns where that part starts."""
        with self._locked() as lock:
            size = os.fstat(file).st_size
            start = max(size, least)
            needed, used = _blocks(start + more) - _blocks(size), self._used(lock)
            if needed and used + needed > self._most(used):
                if time.monotonic() - self._counted_at < RECOUNT_AFTER and self._found_none:
                    return None
                _note(lock, used := self._make_way(self._most(used) - needed))
                self._counted_at, self._found_none = (
                    time.monotonic(),
                    used + needed > self._most(used),
                )
                if self._found_none:
                    return None
            _note(lock, used + needed)
            os.ftruncate(file, start + more)
            return start

    def _most(self, used: int) -> int:
        total, _, free = shutil.disk_usage(self.folder)
        return min(self.limit, used + free - min(total // _SPARE_SHARE, _MOST_SPARE))

    def _used(self, lock: int) -> int:
        due = not self._locks_hold and time.monotonic() - self._recounted_at > RECOUNT_AFTER
        if not due and len(noted := os.pread(lock, 8, 0)) == 8:
            return int.from_bytes(noted, "little")
        return self._count(lock)

    def _count(self, lock: int) -> int:
        _note(lock, used := _BLOCK + sum(self._sizes().values()))
        self._recounted_at = time.monotonic()
        return used

    def _sizes(self) -> dict[Path, int]:
        """Oldest first."""
        found = []
        for folder in self.folder.iterdir():
            if _DATASET.fullmatch(folder.name):
                with suppress(FileNotFoundError):  # Another machine is removing it.
                    size = sum(_blocks(file.stat().st_size) for file in folder.iterdir())
                    found.append((folder.stat().st_mtime, folder, size))
        return {folder: size for _, folder, size in sorted(found)}

    def _make_way(self, most: int) -> int:
        """Returns what is used afterwards."""
        sizes = self._sizes()
        used = _BLOCK + sum(sizes.values())
        for folder, size in sizes.items():
            if used <= most:
                break
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                if try_lock(descriptor, fcntl.LOCK_EX):
                    shutil.rmtree(folder)
                    used -= size
            finally:
                unlock(descriptor)
        return used

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """It does not wait for ever: the holder may have been stopped."""
        lock = os.open(
            self.folder / "captiondb.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666
        )
        try:
            deadline = time.monotonic() + _LOCK_WAIT
            while not try_lock(lock, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise OSError(errno.EAGAIN, "another process keeps it locked")
                time.sleep(0.0005)
            yield lock
        finally:
            unlock(lock)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _note(lock: int, used: int) -> None:
    os.pwrite(lock, used.to_bytes(8, "little"), 0)
