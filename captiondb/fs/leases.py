"""Keeping out writers on other machines, where a network disk's locks do not reach them.

A writer makes a small file, which only one can do, and rewrites it every few seconds. A file that
stops changing is a dead writer's. No two clocks are compared.
"""

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path

_RENEWED_EVERY, _WATCHED_FOR = 2.0, 20.0  # seconds


class Leased(Exception):
    """A living writer on the machine of this name has the lease."""


class Lease:
    """Held from its making until `release`, or until the process dies."""

    def __init__(self, file: Path, *, alone_here: bool) -> None:
        """`alone_here` says that a lock proves this to be the machine's only writer."""
        self._file, host = file, socket.gethostname()
        self._owner = f"{host} {uuid.uuid4().hex} "
        while not self._create():
            seen = self._read()
            holder = seen.partition(" ")[0]
            if not (alone_here and holder == host) and self._changes_from(seen):
                if self._read():
                    raise Leased(holder or "another machine")
            else:
                file.unlink(missing_ok=True)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="lease", daemon=True)
        self._renewer.start()

    def _create(self) -> bool:
        try:
            with self._file.open("x") as file:
                file.write(self._owner)
        except FileExistsError:
            return False
        return True

    def _read(self) -> str:
        """NFS shows another machine's writes only to whoever opens the file anew."""
        with suppress(FileNotFoundError):
            return self._file.read_text(errors="replace")
        return ""

    def _changes_from(self, seen: str) -> bool:
        # Of several that watch a dead writer's lease, one ends first, and the others see its own.
        end = time.monotonic() + _WATCHED_FOR * (1 + os.urandom(1)[0] / 512)
        while self._read() == seen:
            if time.monotonic() > end:
                return False
            time.sleep(_RENEWED_EVERY / 20)
        return True

    def _renew(self) -> None:
        for number in count():
            if self._released.wait(_RENEWED_EVERY):
                return
            with suppress(OSError), self._file.open("r+") as file:
                if file.read(len(self._owner)) == self._owner:
                    file.seek(len(self._owner))
                    file.write(str(number))

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(OSError):
            if self._read().startswith(self._owner):
                self._file.unlink()
