"""Editing a file where it lies."""

import fcntl
import gc
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import lmdb

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.locks import is_at, lease_if_needed, try_lock, unlock
from captiondb.fs.path import PathLike
from captiondb.fs.urls import is_remote, local_path, shown
from captiondb.runtime.log import logger
from captiondb.store import format as fmt
from captiondb.store.manifest import MANIFEST, is_shard
from captiondb.store.read.file import FileStore
from captiondb.store.read.opening import open_any, open_store
from captiondb.store.write.editor import Editor
from captiondb.store.write.entry import to_json
from captiondb.store.write.staging import write_failure
from captiondb.store.write.tables import Tables

_LARGEST_EDIT = 1 << 40


class InPlace(Editor):
    """Holds the file's exclusive lock, so that it never changes under a reader."""

    _trusts_ids = False
    _edits_columns = False

    def __init__(self, path: PathLike, metadata: Any = None) -> None:
        """`metadata`, if given, replaces the file's."""
        super().__init__()
        text = None if metadata is None else to_json("metadata", metadata)
        self.name, self._path = shown(local_path(path)), Path(local_path(path)).resolve()
        self._check_editable()
        if not isinstance((open_any if self._edits_columns else open_store)(path), FileStore):
            raise CaptionDBError(
                f"{self.name} is one of VirTex's files, which cannot be edited. Pack it first: "
                f"captiondb pack {self.name} -o NEW."
            )
        self._descriptor = -1
        try:
            self._descriptor = os.open(self._path, os.O_RDWR)
            self._lock()
            self._start(Tables(str(self._path), self._descriptor, sync=True), fmt.Header())
            self._reserve(0)
            header = self._tables.get(fmt.META, fmt.HEADER_KEY)  # afresh, under the lock
            if header is None:
                raise self._damaged("its header")
            self.header = fmt.Header(**json.loads(bytes(header)))
            if text is not None:
                self._tables.put(fmt.META, fmt.METADATA_KEY, text)
        except BaseException as error:
            self.discard()
            if isinstance(error, OSError | lmdb.Error):
                raise write_failure(self.name, error) from None
            raise

    def _check_editable(self) -> None:
        kind = None
        if is_remote(self.name):
            kind = "at a URL"
        elif (self._path / MANIFEST).exists():
            kind = "sharded"
        elif is_shard(LocalPath(self._path)):
            kind = "part of a sharded dataset"
        if kind:
            raise CaptionDBError(
                f"{self.name} is {kind}, so it is never edited in place. Write a new dataset with "
                "`captiondb edit -o`."
            )

    def _lock(self) -> None:
        if not try_lock(self._descriptor, fcntl.LOCK_EX):
            gc.collect()  # A reader that nothing refers to may still hold the file.
            if not try_lock(self._descriptor, fcntl.LOCK_EX):
                raise CaptionDBError(
                    f"{self.name} is open in a reader or another writer, so it cannot be edited. "
                    "Close those, with their views and forked processes, or write a new file with "
                    "`captiondb edit -o`."
                )
        if lease_if_needed(self._descriptor, self._path, self.name):
            logger.warning(
                "{} is on a disk whose locks do not reach other machines. A reader there that has "
                "it open will fail. `captiondb edit -o` leaves readers alone.",
                self.name,
            )
        self._check_path()

    def _check_path(self) -> None:
        if not is_at(self._descriptor, self._path):
            raise CaptionDBError(
                f"{self.name} was replaced or removed while it was being edited. Edit it again."
            )

    def _reserve(self, size: int) -> None:
        if not self._tables.in_transaction:  # An edit may be as large as the disk has room for.
            self._tables.begin(min(shutil.disk_usage(self._path.parent).free, _LARGEST_EDIT))

    def commit(self) -> None:
        with self._guard:
            self._check_path()
            super().commit()

    def _note_offsets(self) -> None:
        with suppress(OSError, lmdb.Error):  # The edit is made. Without hints it is only slower.
            super()._note_offsets()

    def finish(self) -> None:
        self.commit()
        self.discard()

    def discard(self) -> None:
        if self.is_inherited:
            return
        self._close()
        if self._descriptor >= 0:
            descriptor, self._descriptor = self._descriptor, -1
            unlock(descriptor)
