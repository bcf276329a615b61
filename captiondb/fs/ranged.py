"""A file that is made of ranged reads, and that asks for few of them."""

import io
from collections import deque
from collections.abc import Callable
from typing import IO, cast

Fetch = Callable[[int, int], bytes]  # from a start up to an end

SMALLEST_BLOCK, LARGEST_BLOCK = 1 << 16, 1 << 23
_KEPT = 8  # blocks: a Parquet reader follows several columns at once


def open_ranged(fetch: Fetch, size: int, first_block: int = SMALLEST_BLOCK) -> IO[bytes]:
    return cast("IO[bytes]", _Ranged(fetch, size, first_block))


class _Ranged(io.BufferedIOBase):
    """Blocks grow for as long as reading goes forwards."""

    def __init__(self, fetch: Fetch, size: int, first_block: int) -> None:
        self._fetch, self._size, self._first_block, self._at = fetch, size, first_block, 0
        self._blocks: deque[tuple[int, bytes]] = deque(maxlen=_KEPT)

    def close(self) -> None:
        """Lets go of what it reads from, which may be a download."""
        self._blocks.clear()
        vars(self).pop("_fetch", None)
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        if at < 0:
            raise OSError("an offset lies before the start of the file")
        self._at = at
        return at

    def read(self, size: int | None = -1) -> bytes:
        left = self._size if size is None or size < 0 else size
        whole = io.BytesIO()
        while left and (chunk := self.read1(left)):
            left -= whole.write(chunk)
        return whole.getvalue()

    def read1(self, size: int = -1) -> bytes:
        if self._at >= self._size or size == 0:
            return b""
        start, data = self._block(size)
        offset = self._at - start
        chunk = data[offset : None if size < 0 else offset + size]
        self._at += len(chunk)
        return chunk

    def _block(self, wanted: int) -> tuple[int, bytes]:
        at, length, end = self._at, max(wanted, self._first_block), self._size
        for start, data in reversed(self._blocks):
            if at < start:
                end = min(end, start)
            elif at < start + len(data):
                return start, data
            elif at < start + len(data) + LARGEST_BLOCK:
                length = max(length, 4 * len(data))
        self._blocks.append((at, self._fetch(at, min(at + min(length, LARGEST_BLOCK), end))))
        return self._blocks[-1]
