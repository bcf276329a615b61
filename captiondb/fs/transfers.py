"""The bytes of a file at a URL. A failure is `Unreachable`, so that none passes for damage."""

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager

from captiondb.fs import http
from captiondb.fs.ranged import LARGEST_BLOCK
from captiondb.fs.ranges import Range, fetch
from captiondb.fs.remote import Remote, Status
from captiondb.fs.retries import Unreachable
from captiondb.fs.urls import is_web
from captiondb.runtime.threads import map_in_order

_STREAMS = 4  # of one download
_LONGEST_PEEK = 1 << 20


@contextmanager
def known_to_exist(remote: Remote) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise changed(remote) from None


def changed(remote: Remote) -> Unreachable:
    return Unreachable(
        f"{remote} changed or went away while it was being read. Run it again, once nothing "
        "writes there."
    )


def read_whole(remote: Remote, size: int) -> bytes:
    """A file that was listed with this size."""
    with known_to_exist(remote):  # One byte more shows a file that has grown.
        data = fetch([Range(remote, 0, size + 1)], with_status=False)[0].data if size else b""
    if len(data) != size:
        raise changed(remote)
    return data


class Copy:
    """A download. Its file has no name, and goes with the last reference to it."""

    def __init__(self, remote: Remote, stop: threading.Event | None) -> None:
        self._remote, self._stop = remote, stop
        with self._on_disk():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self._file.close)

    def write(self, offset: int, data: bytes) -> None:
        if self._stop and self._stop.is_set():
            raise Unreachable(f"{self._remote} is no longer wanted.")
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
                f"{self._remote} cannot be kept in {tempfile.gettempdir()}: {error.strerror}. Make "
                "room there, or set TMPDIR to another folder."
            ) from None


class Version:
    """A file as it was when first asked for. What is read of it never mixes with a later one."""

    def __init__(self, remote: Remote) -> None:
        """Raises `FileNotFoundError`."""
        self.remote = remote
        self.status, ranged = self._ask()
        self.ranged = ranged and self.status.size is not None

    def _ask(self) -> tuple[Status, bool]:
        if is_web(self.remote.url):
            answer = http.read(self.remote, 1, 0)[1]
            if answer.path.endswith("/"):  # Servers redirect a folder's name so.
                raise FileNotFoundError(2, "missing file")
            return answer.status, answer.ranged
        if (status := self.remote.status()) is None:
            raise FileNotFoundError(2, "missing file")
        return status, True

    def serves(self, start: int, end: int) -> bool:
        """Any server gives the first bytes of a file."""
        return self.ranged or (start == 0 and end <= _LONGEST_PEEK)

    def read(self, start: int, end: int) -> bytes:
        with known_to_exist(self.remote):
            if self.ranged:
                (piece,) = fetch([Range(self.remote, start, end)], with_status=True)
                data, status = piece
            else:
                data, (status, _, _) = http.read(self.remote, end - start, start)
        self._check(status)
        return data

    def _check(self, status: Status | None) -> None:
        if status != self.status:
            raise changed(self.remote)

    def download(self, stop: threading.Event | None = None) -> Copy:
        copy, size = Copy(self.remote, stop), self.status.size or 0
        if self.ranged:
            starts = range(0, size, LARGEST_BLOCK)
            blocks = map_in_order(
                lambda at: self.read(at, min(at + LARGEST_BLOCK, size)), starts, _STREAMS, _STREAMS
            )
            with closing(blocks):
                for block in blocks:
                    copy.write(copy.size, block)
        else:
            with known_to_exist(self.remote):
                self._check(http.get(self.remote, copy.write, sys.maxsize).status)
        return copy
