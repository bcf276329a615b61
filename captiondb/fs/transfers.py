"""Whole files from a server, and many requests at once.

A failure is `Unreachable`, and so is a file that changes while it is read: none passes for damage.
"""

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from typing import TypeVar

from captiondb.fs import http
from captiondb.fs.clients import Address, Status
from captiondb.fs.path import AnyPath
from captiondb.fs.ranges import LARGEST_BLOCK, ByteRange, fetch
from captiondb.fs.retries import Unreachable
from captiondb.fs.urls import is_hub, is_web
from captiondb.runtime.threads import map_in_order

Task = TypeVar("Task")
Result = TypeVar("Result")

IN_FLIGHT = 32  # requests for small files
_REMOVALS = 16  # at once
_STREAMS = 4  # of one download
_LONGEST_PEEK = 1 << 20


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


def read_whole(address: Address, size: int) -> bytes:
    """A file that was listed with this size."""
    with known_to_exist(address):  # One byte more shows a file that has grown.
        data = fetch([ByteRange(address, 0, size + 1)], with_status=False)[0].data if size else b""
    if len(data) != size:
        raise changed(address)
    return data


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
            self._file.seek(offset)
            self._file.write(data)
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
        if is_web(self.address.url):
            response = http.read(self.address, 1, 0)[1]
            if response.path.endswith("/"):  # Servers redirect a folder's name so.
                raise FileNotFoundError(2, "missing file")
            return response.status, response.serves_ranges
        if is_hub(self.address.url):  # Its listings have no versions, and its ranges do.
            status = fetch([ByteRange(self.address, 0, 1)], with_status=True)[0].status
        else:
            status = self.address.status()
        if status is None:
            raise FileNotFoundError(2, "missing file")
        return status, True

    def serves(self, start: int, end: int) -> bool:
        """Any server gives the first bytes of a file."""
        return self.serves_ranges or (start == 0 and end <= _LONGEST_PEEK)

    def read(self, start: int, end: int) -> bytes:
        with known_to_exist(self.address):
            if self.serves_ranges:
                (part,) = fetch([ByteRange(self.address, start, end)], with_status=True)
                data, status = part
            else:
                data, (status, _, _) = http.read(self.address, end - start, start)
        self._check(status)
        return data

    def _check(self, status: Status | None) -> None:
        if status != self.status:
            raise changed(self.address)

    def download(self, stop: threading.Event | None = None) -> Download:
        copy, size = Download(self.address, stop), self.status.size or 0
        if self.serves_ranges:
            starts = range(0, size, LARGEST_BLOCK)
            blocks = map_in_order(
                lambda at: self.read(at, min(at + LARGEST_BLOCK, size)), starts, _STREAMS, _STREAMS
            )
            with closing(blocks):
                for block in blocks:
                    copy.write(copy.size, block)
        else:
            with known_to_exist(self.address):
                self._check(http.get(self.address, copy.write, sys.maxsize).status)
        return copy
