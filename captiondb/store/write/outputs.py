"""Where records go: the `Sink` protocol, the choice of one, and the life of a public writer."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from captiondb.fs.path import PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.runtime.messages import logger
from captiondb.store.write.builder import FileSink
from captiondb.store.write.entry import Entry
from captiondb.store.write.resume import Progress
from captiondb.store.write.shard import ShardPlan
from captiondb.store.write.sharded import ShardSink

OwnWriter = TypeVar("OwnWriter", bound="Writer")


class Sink(Protocol):
    """A dataset that is being written: a new file, a file in place, or a folder of shards."""

    name: str  # for messages

    def __len__(self) -> int:
        """Count its records, with those that it had before."""

    @property
    def size(self) -> int:
        """In bytes, once it is finished."""

    @property
    def fingerprint(self) -> str:
        """Once it is finished."""

    def append(self, entry: Entry) -> None:
        """Add a record. A full commit or shard is ended first."""

    def extend(self, entries: Sequence[Entry]) -> None:
        """Add records whose ids are known to be new, and of the right type."""

    def commit(self) -> None:
        """End the commit or shard under way. An existing dataset then has its records for good."""

    def finish(self) -> None:
        """Make all the records appear, and release the output."""

    def discard(self) -> None:
        """Release the output, and drop what has not appeared, unless a pack can resume from it.

        Call it in any case. After `finish`, it does nothing.
        """


def open_output(
    output: PathLike,
    *,
    replace: bool,
    settings: dict[str, Any],
    metadata: Any = None,
    progress: Progress | None = None,
    shard_size: int | None = None,
    storage_options: StorageOptions = None,
) -> Sink:
    """Start a new dataset. Nothing changes at `output` until the sink's `finish`.

    Args:
        output: A path or a URL.
        replace: Whether a dataset that is there may be replaced. Nothing else ever is.
        settings: How its images are stored, for the header.
        metadata: The user's JSON.
        progress: Makes it resumable. The sink may then begin with a stopped run's records.
        shard_size: The most bytes of a shard, or None for a single file.
        storage_options: For fsspec.
    """
    if shard_size is None:
        return FileSink(
            output,
            storage_options,
            replace=replace,
            settings=settings,
            metadata=metadata,
            progress=progress,
        )
    plan = ShardPlan(as_path(output, storage_options), shard_size, settings, metadata)
    job = progress.job if progress else None
    return ShardSink(plan, replace=replace, job=job, progress=progress)


class Writer:
    """Finishes its sink when it is closed, and discards it if a block raises or it is forgotten."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._owner, self._lock = sink, os.getpid(), threading.Lock()
        self._abandon = weakref.finalize(self, _abandon, sink, self._owner, type(self).__name__)

    def close(self) -> None:
        """Make all changes take effect, and release the output. A second call does nothing."""
        with self._lock:
            self._end(finish=True)

    def _end(self, *, finish: bool) -> None:
        if self._owner == os.getpid() and self._abandon.detach():
            try:
                if finish:
                    self._sink.finish()
            finally:
                self._sink.discard()

    def __enter__(self: OwnWriter) -> OwnWriter:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._end(finish=False)


def _abandon(sink: Sink, owner: int, writer: str) -> None:
    if owner == os.getpid():
        sink.discard()
        logger.warning("{}: changes are dropped, as its {} was never closed.", sink.name, writer)
