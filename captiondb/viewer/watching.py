"""Noticing that a dataset has been replaced, or that one of its shards has."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from captiondb.store.base import Store

REMOTE_PAUSE = 5.0  # seconds between looks at a URL


class WatchedStore:
    """`store` is what `open_store` last gave. It stays the same object while nothing changes."""

    def __init__(self, open_store: Callable[[], Store]) -> None:
        self._open, self.store = open_store, open_store()
        self._stamp, self._looked = _stamp(self.store.name), time.monotonic()

    def refresh(self) -> None:
        """Raises for as long as the dataset cannot be opened."""
        if not self.store.is_remote:
            if (stamp := _stamp(self.store.name)) != self._stamp:
                self.store, self._stamp = self._open(), stamp
        elif time.monotonic() > self._looked + REMOTE_PAUSE:
            if (store := self._open()).fingerprint != self.store.fingerprint:
                self.store = store
            self._looked = time.monotonic()


def _stamp(name: str) -> set[tuple[int, int, int]]:
    """Of a file, or of those in a folder of shards."""
    stamps, path = set(), Path(name)
    with suppress(OSError):
        for file in os.scandir(path) if path.is_dir() else [path]:
            with suppress(OSError):
                status = file.stat()
                stamps.add((status.st_ino, status.st_size, status.st_mtime_ns))
    return stamps
