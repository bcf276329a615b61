"""Byte ranges: fetching many at once from one server, and reading a file that is made of them.

S3's client library spends several times longer on a request than a plain HTTP client does. So each
file's URL is signed once, and its ranges are fetched as a web server's are. Wherever that does not
work, the file system itself is asked. The Hugging Face Hub's files are fetched in the same way.
"""

import asyncio
import io
import os
import re
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple, cast

from captiondb.fs import urls
from captiondb.fs.clients import S3, Address, Status, connect, status_of
from captiondb.fs.encodings import (
    cannot_decode,
    decoded_range,
    encoding_of,
    inflated,
    is_own_encoding,
)
from captiondb.fs.hub import HubFiles, WebRequest
from captiondb.fs.retries import (
    Attempts,
    BadStatus,
    Unreachable,
    asked_wait,
    http_status,
)
from captiondb.runtime.extras import require
from captiondb.runtime.threads import is_done, pause

ReadRange = Callable[[int, int], bytes]  # from a start up to an end

SMALLEST_BLOCK, LARGEST_BLOCK = 1 << 16, 1 << 23
_KEPT = 8  # blocks: a Parquet reader follows several columns at once
_AT_ONCE = 64  # requests of one process
_SIGNED_FOR, _SIGNED_AGAIN = 900, 300  # seconds
_FIRST_REST, _LONGEST_REST = 1.0, 600.0  # seconds
_NO_END = 1 << 40  # bytes, more than any file that is read into memory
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


def comes_over_http(url: str) -> bool:
    """Whether its ranges are fetched here, and not by its file system."""
    return urls.is_web(url) or urls.is_hub(url) or _can_sign(url)


def _can_sign(url: str) -> bool:
    return urls.protocol_of(url) in S3 and "::" not in url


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
        pairs = zip(wanted, results, strict=True)
        if failed := [(one.file, error) for one, error in pairs if isinstance(error, Exception)]:
            file, failure = max(failed, key=lambda pair: asked_wait(pair[1]))
            attempts.setdefault(file, Attempts(file.url, "read", file.options)).failed(failure)
    return [parts[number] for number in range(len(ranges))]


def fetch_whole(file: Address) -> bytes:
    """In one request, whatever its size."""
    return fetch([ByteRange(file, 0, _NO_END)], with_status=False)[0].data


_Outcomes = Sequence[RangeData | Exception | None]  # None for one that was not tried


class _RangeClient:
    """Fetches ranges by the quickest way that one file system has been found to allow."""

    def __init__(self, file: Address, system: Any) -> None:
        self._system = system
        self._signs = _can_sign(file.url)
        self._signing_works = False
        self._rest, self._rests_until = _FIRST_REST, 0.0  # from signing, after it has failed
        self._signed: dict[str, Any] = {}
        self._signed_at = 0.0
        self._hub = HubFiles(system) if urls.is_hub(file.url) else None
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def get(self, ranges: list[ByteRange], with_status: bool) -> _Outcomes:
        requests: list[WebRequest]
        if urls.is_web(ranges[0].file.url):
            requests = [(self._system.encode_url(file.url), {}) for file, _, _ in ranges]
            return self._over_http(self._system, requests, ranges)
        if self._hub:
            return self._from_hub(self._hub, ranges)
        if not self._signs or time.monotonic() < self._rests_until:
            return self._through_system(ranges, with_status)
        requests = [(self._sign(file), {}) for file, _, _ in ranges]
        results = self._over_http(connect(str(requests[0][0]), {})[0], requests, ranges)
        statuses = [http_status(result) for result in results if isinstance(result, Exception)]
        self._signing_works |= any(isinstance(result, RangeData) for result in results)
        is_busy = any(status == 429 or status >= 500 for status in statuses)
        if (self._signing_works or is_busy) and not any(300 <= one <= 403 for one in statuses):
            return results
        # The credentials may have run out, or the bucket may need what only its library knows.
        self._signed.clear()
        results = self._through_system(ranges, with_status)
        if not self._signing_works and any(isinstance(one, RangeData) for one in results):
            self._rests_until = time.monotonic() + self._rest
            self._rest = min(4 * self._rest, _LONGEST_REST)
        return results

    def _from_hub(self, hub: HubFiles, ranges: list[ByteRange]) -> _Outcomes:
        files = {file: hub.request_for(file) for file in {file for file, _, _ in ranges}}
        requests = [files[file] for file, _, _ in ranges]
        web, results = connect(str(requests[0][0]), {})[0], []
        for _ in range(2):  # A refusal may mean only that the CDN's address has run out.
            results = list(self._over_http(web, requests, ranges))
            errors = {n: one for n, one in enumerate(results) if isinstance(one, Exception)}
            for number in errors:
                hub.forget(requests[number])
            if not any(http_status(error) in (400, 401, 403, 410) for error in errors.values()):
                break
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

    def _over_http(
        self, web: Any, requests: list[WebRequest], ranges: list[ByteRange]
    ) -> _Outcomes:
        future = asyncio.run_coroutine_threadsafe(self._gather(web, requests, ranges), web.loop)
        try:
            while not is_done(future):
                pause(0)
            return future.result()
        finally:
            future.cancel()

    async def _gather(
        self, web: Any, requests: list[WebRequest], ranges: list[ByteRange]
    ) -> _Outcomes:
        session, hopeless = await web.set_session(), False

        async def one(request: WebRequest, wanted: ByteRange) -> RangeData | Exception | None:
            nonlocal hopeless
            async with self._slots:
                if hopeless:
                    return None
                try:
                    if self._hub and wanted.start:
                        request = await self._hub.redirected(session, request)
                    elif self._hub:  # Whoever opens a file reads its start, and wants it as it is.
                        self._hub.forget(request)
                    return await _get(session, web.kwargs, request, wanted)
                except Exception as error:
                    # Each of the rest would wait as long, or be told to.
                    hopeless |= isinstance(error, asyncio.TimeoutError) or asked_wait(error) > 0
                    return error

        return await asyncio.gather(*map(one, requests, ranges))


def content_range(headers: Mapping[str, str]) -> tuple[int | None, int | None]:
    """Where an answer starts in its file, and the file's size, as far as it says."""
    given = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    first, size = given.groups() if given else (None, None)
    return int(first) if first else None, int(size) if size else None


async def _get(
    session: Any, options: dict[str, Any], request: WebRequest, wanted: ByteRange
) -> RangeData | Exception:
    file, start, stop = wanted
    headers = request[1] | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    headers = dict(options.get("headers") or {}) | headers
    options = options | {"headers": headers, "auto_decompress": False, "read_bufsize": 1 << 20}
    async with session.get(request[0], **options) as response:
        # Some servers answer a range with 200, so the header decides.
        first, size = content_range(response.headers)
        if response.status == 404:
            raise FileNotFoundError
        if response.status == 416:
            return RangeData(b"", status_of(min(size or 0, start), response.headers))
        if response.status not in (200, 206):  # S3 redirects without saying where.
            raise BadStatus(response)
        if first is None:
            size = response.content_length
            if start or size is None or size > stop:
                raise NoRanges(
                    f"{file} comes from a server that does not serve byte ranges. Download the "
                    "dataset, or serve it with one that does, such as nginx."
                )
        elif first != start:
            raise OSError(f"bytes from {start} were asked for, and others came")
        data = await response.read()
        if encoding := encoding_of(response.headers):
            is_whole = (first is None or stop == _NO_END) and not is_own_encoding(file, encoding)
            if is_whole and (plain := inflated(data, stop)) is not None:
                data, size = plain, len(plain)
            elif is_whole and first is None:
                raise cannot_decode(file, encoding)
            else:
                data = decoded_range(file, data, encoding, min(stop, size or stop) - start)
        return _checked(RangeData(data, status_of(size, response.headers)), start, stop)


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
