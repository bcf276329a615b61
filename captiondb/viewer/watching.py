"""Noticing that a dataset, one of its shards or a file that is joined to it has been replaced."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from captiondb.columns.flags import JoinFlags
from captiondb.fs.retries import Unreachable
from captiondb.store.base import DamagedRecord, LostShard, Store
from captiondb.store.read.cache_quota import CacheSettings
from captiondb.viewer.remainder import Remainder, remainders_in

REMOTE_PAUSE = 5.0  # seconds between looks at a URL


class WatchedStore:
    """`store` is what `open_store` last gave, under `joins`. It stays while nothing changes."""

    def __init__(self, open_store: Callable[[], Store], joins: JoinFlags | None = None) -> None:
        self._open, self._joins = open_store, joins or JoinFlags()
        self._files = self._opened()
        self._stamp, self._looked = _stamp(self._files), time.monotonic()
        self.store = self._joined(self._files)

    def refresh(self) -> None:
        """Raises for as long as the files cannot be opened and joined."""
        stamp, is_remote = _stamp(self._files), any(file.is_remote for file in self._files)
        if stamp != self._stamp or (is_remote and time.monotonic() > self._looked + REMOTE_PAUSE):
            files = self._opened()
            if (
                stamp != self._stamp
                or [one.fingerprint for one in files] != [one.fingerprint for one in self._files]
                or any(one.has_grown() for one in remainders_in(self.store))
            ):
                self.store, self._files, self._stamp = self._joined(files), files, stamp
            self._looked = time.monotonic()

    def _opened(self) -> list[Store]:
        return [self._open(), *self._joins.open_files(CacheSettings())]

    def _joined(self, files: list[Store]) -> Store:
        """Records that would stop the join or the filter are left out."""
        with suppress(DamagedRecord, LostShard, Unreachable):
            return self._joins.applied(*files)
        dataset, *joined = map(Remainder.of, files)
        missing = self._joins.missing if joined == files[1:] else "drop"
        return replace(self._joins, missing=missing).applied(dataset, *joined)


def _stamp(files: list[Store]) -> set[tuple[int, int, int]]:
    """Of each local file, and of those in each folder of shards."""
    stamps = set()
    for path in (Path(one.name) for one in files if not one.is_remote):
        with suppress(OSError):
            for file in os.scandir(path) if path.is_dir() else [path]:
                with suppress(OSError):
                    status = file.stat()
                    stamps.add((status.st_ino, status.st_size, status.st_mtime_ns))
    return stamps
