"""Writing a new file in a stage, and the sink that makes a dataset of one such file."""

import os
from contextlib import suppress
from typing import Any

import lmdb

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.path import PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.staging import Stage, staged, writing
from captiondb.fs.urls import local_path, shown
from captiondb.store import format as fmt
from captiondb.store.format import META, ROWS_PER_CHUNK
from captiondb.store.manifest import is_shard
from captiondb.store.read.opening import is_dataset
from captiondb.store.write.editor import Editor
from captiondb.store.write.entry import to_json
from captiondb.store.write.limits import WriteLimit
from captiondb.store.write.resume import Note, Progress, ResumeLog, say_kept

_COMMIT_BYTES = 16 << 20
COMMIT_RECORDS = 1024
_MAP_MARGIN = 128 << 20  # for a commit's own pages, and those that it copies


class Builder(Editor):
    """Writes a new file at a stage's `path`, in commits of bounded size. It closes the stage.

    Call `start` first. After `finish` the file is complete, and may be published.
    """

    def __init__(self, stage: Stage, settings: dict[str, Any], metadata: Any) -> None:
        super().__init__(stage.name, WriteLimit(_COMMIT_BYTES, COMMIT_RECORDS))
        self.stage, self._settings, self._metadata = stage, settings, metadata

    def start(self, *, sync: bool = False) -> None:
        """Begin an empty file. Without `sync`, it reaches the disk only as it is published."""
        self._close()
        with self._ending_on_failure():
            metadata = to_json("metadata", self._metadata)
            self.stage.path.write_bytes(b"")
            self._open(self.stage.path, sync=sync)
            self.header = fmt.FileHeader(fmt.version_for(self._settings), settings=self._settings)
            self._reserve(len(metadata))
            self._tables.put(META, fmt.METADATA_KEY, metadata)

    def _map_space(self, size: int) -> int:
        return _MAP_MARGIN + 2 * size

    def finish(self) -> None:
        with self._guard:
            self._reserve(0)
            self.header.complete = True
            self.commit()
            self._close()

    def discard(self) -> None:
        self._close()
        self.stage.close()


class FileSink(Builder):
    """A new dataset that is one file, on a disk or at a URL. `open_output` gives the arguments.

    With `progress`, each commit has a note in the resume log, and a build that stops is kept.
    """

    def __init__(
        self,
        output: PathLike,
        storage_options: StorageOptions,
        *,
        replace: bool,
        settings: dict[str, Any],
        metadata: Any = None,
        progress: Progress | None = None,
    ) -> None:
        name = shown(local_path(output))
        # A link to a bigger disk stays a link.
        self._target = as_path(output, storage_options).resolve()
        self._options, self._replace, self._progress = storage_options, replace, progress
        self._target.check_file_name("train.lmdb")
        if not name or name.endswith(os.sep):
            raise CaptionDBError(f"'{name}' is no file's name. Give one, such as train.lmdb.")
        to_json("metadata", metadata)  # A wrong argument must not cost a stopped pack its work.
        self._check_target(name)
        super().__init__(staged(self._target, name=name, resumable=True), settings, metadata)
        self._keeps_stage = self.stage.had_leftover  # until it is known to be of no use
        notes, job = LocalPath(self.stage.root / ".notes"), progress.job if progress else None
        try:
            self._log = ResumeLog(notes, name, job, self.stage.had_leftover)
            if not (progress and self._log.numbers and self._resume(progress)):
                self._keeps_stage = False
                self.start(sync=progress is not None)
        except BaseException:
            self.discard()
            raise

    def _check_target(self, name: str) -> None:
        target = self._target
        with writing(name):
            if not target.exists():
                return
            is_file = target.is_file()
        if not is_file and target.is_dir():
            raise CaptionDBError(
                f"{name} already exists and is a folder, which a file never replaces. Choose "
                "another name, or write shards there with --shard-size."
            )
        if not (is_file and is_dataset(target.full_name, self._options)):
            raise CaptionDBError(
                f"{name} already exists and is not a readable dataset, so it is never overwritten. "
                "Choose another name, or remove it yourself."
            )
        if is_shard(target):
            raise CaptionDBError(
                f"{name} is part of a sharded dataset, so it is never overwritten. Choose another "
                "name, or replace the whole folder with --shard-size."
            )
        if not self._replace:
            raise already_exists(name)

    def _resume(self, progress: Progress) -> bool:
        count = self._valid_count()
        # A note is written before its commit, so the last one may be of records that never came.
        notes = [note for note in self._log.leading() if note.written <= count]
        is_covered = bool(notes) and notes[-1].written == count
        return self._log.resume(progress, notes if is_covered else [], count)

    def _valid_count(self) -> int:
        """Open the stopped pack's file, and count its records. Return 0 if any is damaged."""
        with suppress(lmdb.Error, OSError, CaptionDBError, TypeError, ValueError):
            self._open(self.stage.path, sync=True)
            self._read_header()
            self.header.complete = False
            # It may have stopped between its last commit and the noting of that one's offsets.
            first = max(len(self) - COMMIT_RECORDS, 0)
            self._index.note_moved(range(first // ROWS_PER_CHUNK, len(self) // ROWS_PER_CHUNK + 1))
            if self._index.is_valid(len(self)):
                return len(self)
        return 0

    def commit(self) -> None:
        with self._guard:
            self.stage.check_open()
            if self._progress:
                self._log.add(len(self._log.numbers), Note(len(self), self._progress.end_part()))
            super().commit()
            self._keeps_stage = self._progress is not None

    def finish(self) -> None:
        super().finish()
        with self._ending_on_failure():
            try:
                self._check_target(self.name)  # Something may have appeared in the hours since.
                self.stage.publish()
            except CaptionDBError as error:
                if not self.stage.is_open:
                    raise
                self._keeps_stage = True
                raise CaptionDBError(f"{error} The finished file is {self.stage.path}.") from None
        self.stage.close()

    def discard(self) -> None:
        self._close()
        if self._keeps_stage and self._progress and self.stage.is_open:
            say_kept(self.stage.root)
        self.stage.close(keep=self._keeps_stage)


def already_exists(name: str) -> CaptionDBError:
    return CaptionDBError(
        f"{name} already exists. Choose another name, or replace it with --overwrite (for "
        "LmdbWriter, mode='w')."
    )
