"""Noticing that an open file has been overwritten, as `cp new.lmdb train.lmdb` does.

No lock stops that, and the new file's values pass their checksums.
"""

import os
import time

from xxhash import xxh3_64_intdigest

from captiondb.store.base import read_failure
from captiondb.store.tree import LocalTree

_START = 1 << 17  # bytes: LMDB's commits, and the first values
_TICK = 50_000_000  # nanoseconds, within which two writes may leave the same time


class Watch:
    """Tells whether a file still has the content that it had. Any thread may ask.

    A file's times change before its bytes do, so asking after a read vouches for that read. They
    also change for `touch`, `chmod` or a rename, and then the content decides: its size, its
    fingerprint, and its start, which a copy writes first.
    """

    def __init__(self, name: str, descriptor: int, fingerprint: str | None = None) -> None:
        """`fingerprint` is None if the file has none, and may be set once it is known."""
        self._name, self.fingerprint = name, fingerprint
        status = os.fstat(descriptor)
        self._content, self._stamp = _content(descriptor, status), _settled(status)
        self._overwritten = False

    def is_unchanged(self, descriptor: int) -> bool:
        """Once it is False, it stays so."""
        try:
            status = os.fstat(descriptor)
            if self._stamp != (status.st_size, status.st_mtime_ns, status.st_ctime_ns):
                stamp = _settled(status)
                if _content(descriptor, status) != self._content or (
                    self.fingerprint is not None
                    and self.fingerprint != LocalTree(descriptor).fingerprint()
                ):
                    self._overwritten = True
                self._stamp = stamp
        except OSError as error:
            raise read_failure(self._name, error) from None
        return not self._overwritten


def _content(descriptor: int, status: os.stat_result) -> tuple[int, int]:
    return status.st_size, xxh3_64_intdigest(os.pread(descriptor, _START, 0))


def _settled(status: os.stat_result) -> tuple[int, int, int] | None:
    """None while another write might leave it as it is."""
    if abs(time.time_ns() - status.st_ctime_ns) < _TICK:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
