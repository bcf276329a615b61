"""Byte ranges: fetching many at once from one server, and reading a file that is made of them.

S3's client library spends several times longer on a request than a plain HTTP client does. So each
file's URL is signed once, and its ranges are fetched as a web server's are. Wherever that does not
work, the file system itself is asked.
"""

import asyncio
import io
import os
import re
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from typing import IO, Any, NamedTuple, cast

from captiondb.fs import urls
from captiondb.fs.clients import S3, Address, Status, connect, status_of
from captiondb.fs.retries import Attempts, Unreachable, http_status
from captiondb.runtime.extras import require
from captiondb.runtime.threads import pause

ReadRange = Callable[[int, int], bytes]  # from a start up to an end

SMALLEST_BLOCK, LARGEST_BLOCK = 1 << 16, 1 << 23
_KEPT = 8  # blocks: a Parquet reader follows several columns at once
_AT_ONCE = 64  # requests of one process
_SIGNED_FOR, _SIGNED_AGAIN, _CHECKED_EVERY = 900, 300, 0.1  # seconds
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)")


class ByteRange(NamedTuple):
    """The bytes of a file from `start` up to `stop`."""

    file: Address
    start: int
    stop: int


class RangeData(NamedTuple):
    """What came for a `ByteRange`. Its length has been checked."""

    data: bytes  # short only where the file ends
    status: Status | None  # of the file, no earlier than when the data was read


class NoRanges(Unreachable):
    """The server sends whole files only."""


class _BadStatus(Exception):
    """An HTTP status that brings no bytes, in a form that the retries can judge."""

    def __init__(self, status: int, reason: str | None) -> None:
        super().__init__(f"the server answered {status} {reason or ''}")
        self.status = status


def fetch(ranges: Sequence[ByteRange], *, with_status: bool) -> list[RangeData]:
    """Raises as `Address` does. Without `with_status`, a status comes only where it is free."""
    parts: dict[int, RangeData] = {}
    attempts: dict[Address, Attempts] = {}  # since anything last came
    while left := [number for number in range(len(ranges)) if number not in parts]:
        wanted = [ranges[number] for number in left]
        pause(0)
        try:
            results = _client(wanted[0].file).get(wanted, with_status)
        except Exception as error:
            results = [error] * len(wanted)
        done = {n: one for n, one in zip(left, results, strict=True) if isinstance(one, RangeData)}
        parts |= done
        if done:
            attempts.clear()
        for (file, _, _), result in zip(wanted, results, strict=True):
            if isinstance(result, Exception):
                attempts.setdefault(file, Attempts(file.url, "read", file.options)).failed(result)
                break
    return [parts[number] for number in range(len(ranges))]


_Outcomes = Sequence[RangeData | Exception | None]  # None for one that was not tried


class _RangeClient:
    """Fetches ranges by the quickest way that one file system has been found to allow."""

    def __init__(self, file: Address, system: Any) -> None:
        self._system = system
        self._signs = urls.protocol_of(file.url) in S3 and "::" not in file.url
        self._signing_works = False
        self._signed: dict[str, Any] = {}
        self._signed_at = 0.0
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def get(self, ranges: list[ByteRange], with_status: bool) -> _Outcomes:
        if urls.is_web(ranges[0].file.url):
            addresses = [self._system.encode_url(file.url) for file, _, _ in ranges]
            return self._over_http(self._system, addresses, ranges)
        if not self._signs:
            return self._through_system(ranges, with_status)
        addresses = [self._sign(file) for file, _, _ in ranges]
        results = self._over_http(connect(str(addresses[0]), {})[0], addresses, ranges)
        errors = [result for result in results if isinstance(result, Exception)]
        self._signing_works |= any(isinstance(result, RangeData) for result in results)
        if self._signing_works and not any(300 <= http_status(error) <= 403 for error in errors):
            return results
        # The credentials may have run out, or the bucket may need what only its library knows.
        self._signed.clear()
        results = self._through_system(ranges, with_status)
        self._signs = self._signing_works or not any(isinstance(one, RangeData) for one in results)
        return results

    def _sign(self, file: Address) -> Any:
        if time.monotonic() - self._signed_at > _SIGNED_AGAIN:
            self._signed, self._signed_at = {}, time.monotonic()
        if (address := self._signed.get(file.url)) is None:
            text = self._system.sign(self._system._strip_protocol(file.url), _SIGNED_FOR)
            address = self._signed[file.url] = require("yarl", "remote").URL(text, encoded=True)
        return address

    def _through_system(self, ranges: list[ByteRange], with_status: bool) -> _Outcomes:
        files = {file: connect(file.url, file.options)[1] for file, _, _ in ranges}
        paths, starts, stops = zip(*((files[file], a, b) for file, a, b in ranges), strict=True)
        found = self._system.cat_ranges(list(paths), list(starts), list(stops), on_error="return")
        statuses: dict[Address, Status | None] = {}
        results: list[RangeData | Exception] = []
        for (file, start, stop), data in zip(ranges, found, strict=True):
            if isinstance(data, Exception):
                results.append(data)
                continue
            if file not in statuses and (with_status or len(data) != stop - start):
                statuses[file] = file.status()
            results.append(_checked(RangeData(data, statuses.get(file)), start, stop))
        return results

    def _over_http(self, web: Any, addresses: list[Any], ranges: list[ByteRange]) -> _Outcomes:
        future = asyncio.run_coroutine_threadsafe(self._gather(web, addresses, ranges), web.loop)
        try:
            while not wait([future], _CHECKED_EVERY).done:
                pause(0)
            return future.result()
        finally:
            future.cancel()

    async def _gather(self, web: Any, addresses: list[Any], ranges: list[ByteRange]) -> _Outcomes:
        session, silent = await web.set_session(), False

        async def one(address: Any, wanted: ByteRange) -> RangeData | Exception | None:
            nonlocal silent
            async with self._slots:
                try:
                    return None if silent else await _get(session, web.kwargs, address, wanted)
                except Exception as error:
                    # Each of the rest would wait as long.
                    silent |= isinstance(error, asyncio.TimeoutError)
                    return error

        return await asyncio.gather(*map(one, addresses, ranges))


def content_range(headers: Mapping[str, str]) -> tuple[int | None, int | None]:
    """Where an answer starts in its file, and the file's size, as far as it says."""
    given = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    first, size = given.groups() if given else (None, None)
    return int(first) if first else None, int(size) if size else None


async def _get(session: Any, options: dict[str, Any], address: Any, wanted: ByteRange) -> Any:
    file, start, stop = wanted
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    options = options | {"headers": dict(options.get("headers") or {}) | headers}
    async with session.get(address, read_bufsize=1 << 20, **options) as response:
        # Some servers answer a range with 200, so the header decides.
        first, size = content_range(response.headers)
        if response.status == 404:
            raise FileNotFoundError
        if response.status == 416:
            return RangeData(b"", status_of(min(size or 0, start), response.headers))
        if response.status not in (200, 206):  # S3 redirects without saying where.
            raise _BadStatus(response.status, response.reason)
        if first is None:
            size = response.content_length
            if start or size is None or size > stop:
                raise NoRanges(
                    f"{file} comes from a server that does not serve byte ranges. Download the "
                    "dataset, or serve it with one that does, such as nginx."
                )
        elif first != start:
            raise OSError(f"bytes from {start} were asked for, and others came")
        return _checked(
            RangeData(await response.read(), status_of(size, response.headers)), start, stop
        )


def _checked(part: RangeData, start: int, stop: int) -> RangeData | Exception:
    size = part.status and part.status.size
    due = max((stop if size is None else min(stop, size)) - start, 0)
    if len(part.data) != due:
        return OSError(f"{len(part.data):,} of {due:,} bytes came")
    return part


_clients: dict[tuple[int, int], _RangeClient] = {}


def _client(file: Address) -> _RangeClient:
    system = connect(file.url, file.options)[0]
    if (key := (os.getpid(), id(system))) not in _clients:
        _clients.setdefault(key, _RangeClient(file, system))
    return _clients[key]


def open_ranges(read_range: ReadRange, size: int, first_block: int = SMALLEST_BLOCK) -> IO[bytes]:
    """A file that can seek, and that asks for few ranges."""
    return cast("IO[bytes]", _RangeFile(read_range, size, first_block))


class _RangeFile(io.BufferedIOBase):
    """Blocks grow for as long as reading goes forwards."""

    def __init__(self, read_range: ReadRange, size: int, first_block: int) -> None:
        self._read_range, self._size, self._first_block, self._at = read_range, size, first_block, 0
        self._blocks: deque[tuple[int, bytes]] = deque(maxlen=_KEPT)

    def close(self) -> None:
        """Lets go of what it reads from, which may be a download."""
        self._blocks.clear()
        vars(self).pop("_read_range", None)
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
        self._blocks.append((at, self._read_range(at, min(at + min(length, LARGEST_BLOCK), end))))
        return self._blocks[-1]
