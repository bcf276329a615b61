"""Editing a file where it lies."""

import gc
import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import lmdb

from captiondb.errors import CaptionDBError
from captiondb.fs.locks import Locked, WriteLock
from captiondb.fs.path import PathLike
from captiondb.fs.resolve import as_path
from captiondb.fs.staging import writing
from captiondb.fs.urls import local_path, shown
from captiondb.runtime.messages import logger
from captiondb.store import format as fmt
from captiondb.store.manifest import MANIFEST, is_shard
from captiondb.store.read.opening import open_any, open_store
from captiondb.store.write.editor import Editor
from captiondb.store.write.entry import to_json
from captiondb.store.write.limits import WriteLimit

_LARGEST_EDIT = 1 << 40
_COLUMNS_COMMIT = WriteLimit(32 << 20, 1 << 16)  # LMDB holds a commit's pages in memory.


class InPlace(Editor):
    """The sink for a file that exists. Its exclusive lock keeps it from changing under a reader.

    Args:
        path: A file on a disk.
        metadata: If given, it replaces the file's.
        columns: Whether a `ColumnWriter` adds to it. That has read all the ids, with their
            checksums, and lets it commit by itself whenever enough is waiting.
    """

    def __init__(self, path: PathLike, metadata: Any = None, *, columns: bool = False) -> None:
        super().__init__(
            shown(local_path(path)), _COLUMNS_COMMIT if columns else WriteLimit(math.inf)
        )
        self._trusts_ids = columns
        text = None if metadata is None else to_json("metadata", metadata)
        self._path = self._editable(path)
        if not (open_any if columns else open_store)(path).has_id_index:
            raise CaptionDBError(
                f"{self.name} is one of VirTex's files, which cannot be edited. Pack it first: "
                f"captiondb pack {self.name} -o NEW."
            )
        with writing(self.name):
            self._lock = self._take_lock()
        with self._ending_on_failure():
            self._check_held()
            self._open(self._path, sync=True)
            self._read_header()  # afresh, under the lock
            if text is not None:
                self._tables.put(fmt.META, fmt.METADATA_KEY, text)

    def _editable(self, path: PathLike) -> Path:
        file = as_path(path).resolve()
        if file.local is None:
            kind = "at a URL"
        elif (file / MANIFEST).exists():
            kind = "sharded"
        elif is_shard(file):
            kind = "part of a sharded dataset"
        else:
            return file.local
        raise CaptionDBError(
            f"{self.name} is {kind}, so it is never edited in place. Write a new dataset with "
            "`captiondb edit -o`."
        )

    def _take_lock(self) -> WriteLock:
        try:
            lock = WriteLock(self._path, self.name)
        except Locked:
            gc.collect()  # A reader that nothing refers to may still hold the file.
            try:
                lock = WriteLock(self._path, self.name)
            except Locked:
                raise CaptionDBError(
                    f"{self.name} is open in a reader or another writer, so it cannot be edited. "
                    "Close those, with their views and forked processes, or write a new file with "
                    "`captiondb edit -o`."
                ) from None
        if not lock.reaches_all:
            logger.warning(
                "{} is on a disk whose locks do not reach other machines. A reader there that has "
                "it open will fail. `captiondb edit -o` leaves readers alone.",
                self.name,
            )
        return lock

    def _check_held(self) -> None:
        if not self._lock.is_held:
            raise CaptionDBError(
                f"{self.name} was replaced or removed while it was being edited, or another "
                "writer took it over. Edit it again."
            )

    def _map_space(self, size: int) -> int:
        """An edit may be as large as the disk has room for."""
        return min(shutil.disk_usage(self._path.parent).free, _LARGEST_EDIT)

    def commit(self) -> None:
        with self._guard:
            self._check_held()
            super().commit()

    def _note_offsets(self) -> None:
        with suppress(OSError, lmdb.Error):  # The edit is made. Without hints it is only slower.
            super()._note_offsets()

    def finish(self) -> None:
        self.commit()
        self.discard()

    def discard(self) -> None:
        self._close()
        self._lock.release()
