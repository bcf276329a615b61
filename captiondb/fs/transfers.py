"""Whole files to and from a server, and many requests at once.

A failure is `Unreachable`, and so is a file that changes while it is read: none passes for damage.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from captiondb.fs import clients
from captiondb.fs.clients import GCS, PART_BYTES, PARTS_AT_ONCE, S3, Address, Status, finish
from captiondb.fs.http import Sink, write_at
from captiondb.fs.path import IN_FLIGHT, AnyPath
from captiondb.fs.ranges import LARGEST_BLOCK, ByteRange, fetch, fetch_whole, probe
from captiondb.fs.retries import Unreachable
from captiondb.fs.urls import is_hub, is_web, protocol_of
from captiondb.runtime.environment import fitting, require
from captiondb.runtime.threads import map_in_order

Task = TypeVar("Task")
Result = TypeVar("Result")

_REMOVALS = 16  # at once
_STREAMS = 4  # of one download
_LONGEST_PEEK = 1 << 20
_MOST_PARTS = 10_000  # of an upload to S3
_GRACE = 3.0  # seconds to finish once its pool is stopped, so that a quick upload is not wasted


def prefetch(
    function: Callable[[Task], Result], tasks: Iterable[Task], waits: Callable[[Task], bool]
) -> Generator[Result, None, None]:
    """Like `map`, with many requests in flight from the first task that `waits` for a server."""
    rest = iter(tasks)
    for task in rest:
        if waits(task):
            yield from map_in_order(function, chain([task], rest), IN_FLIGHT, 2 * IN_FLIGHT)
            return
        yield function(task)


def unlink_all(files: Iterable[AnyPath]) -> None:
    for _ in map_in_order(lambda file: file.unlink(), files, _REMOVALS, _REMOVALS):
        pass


@contextmanager
def known_to_exist(file: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise changed(file) from None


def changed(file: object) -> Unreachable:
    return Unreachable(
        f"{file} changed or went away while it was being read. Run it again, once nothing "
        "writes there."
    )


class Download:
    """A download. Its file has no name, and goes with the last reference to it."""

    def __init__(self, address: Address, stop: threading.Event | None) -> None:
        self._address, self._stop = address, stop
        with self._on_disk():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self._file.close)

    def write(self, offset: int, data: bytes) -> None:
        if self._stop and self._stop.is_set():
            raise Unreachable(f"{self._address} is no longer wanted.")
        with self._on_disk():
            write_at(self._file, offset, data)
            self._file.flush()
        self.size = offset + len(data)

    def read(self, start: int, end: int) -> bytes:
        with self._on_disk():
            return os.pread(self._file.fileno(), end - start, start)

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unreachable(
                f"{self._address} cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            ) from None


class PinnedFile:
    """A file as it was when first asked for. What is read of it never mixes with a later one."""

    def __init__(self, address: Address) -> None:
        """Raises `FileNotFoundError`."""
        self.address = address
        self.status, serves_ranges = self._ask()
        self.serves_ranges = serves_ranges and self.status.size is not None

    def _ask(self) -> tuple[Status, bool]:
        url = self.address.url
        if is_web(url) or is_hub(url):  # The Hub's listings have no versions, and its ranges do.
            first = probe(self.address)
            is_folder = first.url_path.endswith("/")  # Servers redirect a folder's name so.
            status, serves_ranges = None if is_folder else first.status, first.serves_ranges
        else:
            status, serves_ranges = self.address.status(), True
        if status is None:
            raise FileNotFoundError(2, "missing file")
        return status, serves_ranges

    def serves(self, start: int, end: int) -> bool:
        """Any server gives the first bytes of a file."""
        return self.serves_ranges or (start == 0 and end <= _LONGEST_PEEK)

    def read(self, start: int, end: int) -> bytes:
        with known_to_exist(self.address):
            (part,) = fetch([ByteRange(self.address, start, end)], with_status=True)
        self._check(part.status)
        return part.data

    def _check(self, status: Status | None) -> None:
        if status and self.status.size is None:  # A server may state it only for a whole file.
            status = status._replace(size=None)
        if status != self.status:
            raise changed(self.address)

    def download(self, stop: threading.Event | None = None) -> Download:
        copy = Download(self.address, stop)
        self.copy_to(copy.write)
        return copy

    def copy_to(self, sink: Sink) -> None:
        """Give all of it to `sink`, in order. Several blocks are on their way at once."""
        if not self.serves_ranges:
            with known_to_exist(self.address):
                self._check(fetch_whole(self.address, sink=sink).status)
            return
        size = self.status.size or 0
        starts = range(0, size, LARGEST_BLOCK)
        blocks = map_in_order(
            lambda at: self.read(at, min(at + LARGEST_BLOCK, size)), starts, _STREAMS, _STREAMS
        )
        with closing(blocks):
            for start, block in zip(starts, blocks, strict=True):
                sink(start, block)


def upload(system: Any, url: str, path: str, source: Path | bytes) -> None:
    """Send a file for as long as the link needs. It is cancelled if it stalls or is interrupted."""
    if not system.async_impl:
        if isinstance(source, bytes):
            system.pipe_file(path, source)
        else:
            system.put_file(os.fspath(source), path)
        return
    progress, protocol = require("fsspec.callbacks", "remote").Callback(), protocol_of(url)
    if isinstance(source, bytes):
        in_flight, sending = len(source), system._pipe_file(path, source)
    else:
        in_flight, options = source.stat().st_size, {}
        if protocol in (*S3, *GCS):  # They tell of each part that arrives.
            part = PART_BYTES * (1 + in_flight // (PART_BYTES * _MOST_PARTS))
            at_once = fitting(PARTS_AT_ONCE, 2 * part)
            options = {"chunksize": part} | ({"max_concurrency": at_once} if protocol in S3 else {})
            in_flight = min(in_flight, part * max(at_once, 2))
        sending = system._put_file(os.fspath(source), path, callback=progress, **options)
    finish(system, sending, clients.upload_seconds(in_flight), lambda: progress.value, _GRACE)
