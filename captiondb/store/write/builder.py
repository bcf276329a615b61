"""Writing a new file, in commits of bounded size."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import lmdb

from captiondb.fs.path import PathLike
from captiondb.store import format as fmt
from captiondb.store.format import META, ROWS_PER_CHUNK
from captiondb.store.write.editor import Editor
from captiondb.store.write.entry import to_json
from captiondb.store.write.limits import WriteLimit
from captiondb.store.write.staging import Staging, write_failure
from captiondb.store.write.tables import Tables

_COMMIT_BYTES = 16 << 20
_COMMIT_RECORDS = 1024
_MAP_MARGIN = 128 << 20  # for a commit's own pages, and those that it copies


class Builder(Editor):
    """Nothing is at `path` until `finish`.

    With `progress`, each commit also stores what that returns, and a build that stops is kept. The
    next builder that has `progress` starts from its last commit, with those notes in `earlier`.
    Messages call it `name`, if that is given.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        replace: bool,
        settings: dict[str, Any],
        metadata: Any = None,
        progress: Callable[[], Any] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self._metadata, self._settings = to_json("metadata", metadata), settings
        self._progress, self._limit = progress, WriteLimit(_COMMIT_BYTES, _COMMIT_RECORDS)
        self._version = fmt.version_for(settings)
        self.earlier: list[Any] = []
        self._notes = self._committed = self.size = 0
        self._staging = Staging(path, replace=replace, name=name)
        self.name, self.found_leftover = self._staging.name, not self._staging.is_empty()
        if not (progress and self.found_leftover and self._resume()):
            self.restart()

    def _open(self, header: fmt.Header) -> None:
        # A build that cannot be resumed is worth nothing until its end, and is synced only then.
        sync = self._progress is not None
        self._start(Tables(str(self._staging.partial), self._staging.descriptor, sync=sync), header)

    def _resume(self) -> bool:
        with suppress(lmdb.Error, OSError, TypeError, ValueError):
            self._open(fmt.Header())
            self._tables.begin(_MAP_MARGIN)
            self.header = fmt.Header(
                **json.loads(bytes(self._tables.get(META, fmt.HEADER_KEY) or b""))
            )
            for number in count():
                if self._tables.stored(META, key := fmt.progress_key(number)) is None:
                    break
                self.earlier.append(json.loads(bytes(self._tables.get(META, key) or b"")))
            self._notes, self._committed = len(self.earlier), len(self)
            # It may have stopped between its last commit and the noting of that one's offsets.
            first = max(len(self) - _COMMIT_RECORDS, 0)
            self._index.note_moved(range(first // ROWS_PER_CHUNK, len(self) // ROWS_PER_CHUNK + 1))
            resumable = bool(self.earlier) and self.header.version == self._version
            return resumable and self._index.is_valid(len(self))
        return False

    def restart(self) -> None:
        """Drop all that is written."""
        self._close()
        self.earlier, self._notes, self._committed = [], 0, 0
        try:
            self._staging.empty()
            self._open(fmt.Header(self._version, settings=self._settings))
        except (OSError, lmdb.Error) as error:
            self.discard()
            raise write_failure(self.name, error) from None
        with self._guard:
            self._reserve(len(self._metadata))
            self._tables.put(META, fmt.METADATA_KEY, self._metadata)

    def _reserve(self, size: int) -> None:
        count, written = len(self) - self._committed, self._tables.written
        if self._tables.in_transaction and not self._limit.allows(count, written, size):
            self.commit()
        if not self._tables.in_transaction:
            self._tables.begin(_MAP_MARGIN + 2 * size)

    def commit(self) -> None:
        with self._guard:
            if self._progress and self._tables.in_transaction and not self.header.complete:
                note = json.dumps(self._progress()).encode()
                self._tables.put(META, fmt.progress_key(self._notes), note)
                super().commit()
                self._notes += 1
            else:
                super().commit()
            self._committed = len(self)

    def finish(self) -> None:
        with self._guard:
            self._staging.check_target()  # while the work can still be kept
            self._reserve(0)
            for number in range(self._notes):
                self._tables.delete(META, fmt.progress_key(number))
            self.header.complete = True
            self.commit()
            self._notes, self.size = 0, self._tables.size
            self._close()
            self._staging.publish()

    def discard(self) -> None:
        if not self.is_inherited:
            self._close()
            self._staging.discard(keep=self._notes > 0)

    @property
    def fingerprint(self) -> str:
        return self.header.fingerprint

    @property
    def kept(self) -> Path | None:
        """Where a stopped build is left."""
        return self._staging.partial if self._notes else None
