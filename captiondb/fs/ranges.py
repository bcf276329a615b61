"""Many byte ranges at once, from files of one place.

S3's client library spends several times longer on a request than a plain HTTP client does. So each
file's URL is signed once, and its ranges are fetched as a web server's are. Wherever that does not
work, the file system itself is asked.
"""

import asyncio
import os
import re
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple

from captiondb.fs import urls
from captiondb.fs.clients import S3, connect
from captiondb.fs.remote import Remote, Status, status_of
from captiondb.fs.retries import Attempts, Unreachable, http_status
from captiondb.runtime.extras import require
from captiondb.runtime.threads import pause

_AT_ONCE = 64  # requests of one process
_SIGNED_FOR, _SIGNED_AGAIN, _CHECKED_EVERY = 900, 300, 0.1  # seconds
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)")


class Range(NamedTuple):
    file: Remote
    start: int
    stop: int


class Piece(NamedTuple):
    data: bytes  # short only where the file ends
    status: Status | None  # of the file, no earlier than when the data was read


class NoRanges(Unreachable):
    """The server sends whole files only."""


class _Answer(Exception):
    def __init__(self, status: int, reason: str | None) -> None:
        super().__init__(f"the server answered {status} {reason or ''}")
        self.status = status


def fetch(ranges: Sequence[Range], *, with_status: bool) -> list[Piece]:
    """Raises as `Remote` does. Without `with_status`, a status comes only where it is free."""
    pieces: dict[int, Piece] = {}
    attempts: dict[Remote, Attempts] = {}  # since anything last came
    while left := [number for number in range(len(ranges)) if number not in pieces]:
        wanted = [ranges[number] for number in left]
        pause(0)
        try:
            results = _client(wanted[0].file).get(wanted, with_status)
        except Exception as error:
            results = [error] * len(wanted)
        done = {n: one for n, one in zip(left, results, strict=True) if isinstance(one, Piece)}
        pieces |= done
        if done:
            attempts.clear()
        for (file, _, _), result in zip(wanted, results, strict=True):
            if isinstance(result, Exception):
                attempts.setdefault(file, Attempts(file.url, "read", file.options)).failed(result)
                break
    return [pieces[number] for number in range(len(ranges))]


Results = Sequence[Piece | Exception | None]  # None for one that was not tried


class _Client:
    def __init__(self, file: Remote, system: Any) -> None:
        self._system = system
        self._signs = urls.protocol_of(file.url) in S3 and "::" not in file.url
        self._signing_works = False
        self._signed: dict[str, Any] = {}
        self._signed_at = 0.0
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def get(self, ranges: list[Range], with_status: bool) -> Results:
        if urls.is_web(ranges[0].file.url):
            addresses = [self._system.encode_url(file.url) for file, _, _ in ranges]
            return self._over_http(self._system, addresses, ranges)
        if not self._signs:
            return self._through_system(ranges, with_status)
        addresses = [self._sign(file) for file, _, _ in ranges]
        results = self._over_http(connect(str(addresses[0]), {})[0], addresses, ranges)
        errors = [result for result in results if isinstance(result, Exception)]
        self._signing_works |= any(isinstance(result, Piece) for result in results)
        if self._signing_works and not any(300 <= http_status(error) <= 403 for error in errors):
            return results
        # The credentials may have run out, or the bucket may need what only its library knows.
        self._signed.clear()
        results = self._through_system(ranges, with_status)
        self._signs = self._signing_works or not any(isinstance(one, Piece) for one in results)
        return results

    def _sign(self, file: Remote) -> Any:
        if time.monotonic() - self._signed_at > _SIGNED_AGAIN:
            self._signed, self._signed_at = {}, time.monotonic()
        if (address := self._signed.get(file.url)) is None:
            text = self._system.sign(self._system._strip_protocol(file.url), _SIGNED_FOR)
            address = self._signed[file.url] = require("yarl", "remote").URL(text, encoded=True)
        return address

    def _through_system(self, ranges: list[Range], with_status: bool) -> Results:
        files = {file: connect(file.url, file.options)[1] for file, _, _ in ranges}
        paths, starts, stops = zip(*((files[file], a, b) for file, a, b in ranges), strict=True)
        found = self._system.cat_ranges(list(paths), list(starts), list(stops), on_error="return")
        statuses: dict[Remote, Status | None] = {}
        results: list[Piece | Exception] = []
        for (file, start, stop), data in zip(ranges, found, strict=True):
            if isinstance(data, Exception):
                results.append(data)
                continue
            if file not in statuses and (with_status or len(data) != stop - start):
                statuses[file] = file.status()
            results.append(_checked(Piece(data, statuses.get(file)), start, stop))
        return results

    def _over_http(self, web: Any, addresses: list[Any], ranges: list[Range]) -> Results:
        future = asyncio.run_coroutine_threadsafe(self._gather(web, addresses, ranges), web.loop)
        try:
            while not wait([future], _CHECKED_EVERY).done:
                pause(0)
            return future.result()
        finally:
            future.cancel()

    async def _gather(self, web: Any, addresses: list[Any], ranges: list[Range]) -> Results:
        session, silent = await web.set_session(), False

        async def one(address: Any, wanted: Range) -> Piece | Exception | None:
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


async def _get(session: Any, options: dict[str, Any], address: Any, wanted: Range) -> Any:
    file, start, stop = wanted
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    options = options | {"headers": dict(options.get("headers") or {}) | headers}
    async with session.get(address, read_bufsize=1 << 20, **options) as response:
        # Some servers answer a range with 200, so the header decides.
        first, size = content_range(response.headers)
        if response.status == 404:
            raise FileNotFoundError
        if response.status == 416:
            return Piece(b"", status_of(min(size or 0, start), response.headers))
        if response.status not in (200, 206):  # S3 redirects without saying where.
            raise _Answer(response.status, response.reason)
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
            Piece(await response.read(), status_of(size, response.headers)), start, stop
        )


def _checked(piece: Piece, start: int, stop: int) -> Piece | Exception:
    size = piece.status and piece.status.size
    due = max((stop if size is None else min(stop, size)) - start, 0)
    if len(piece.data) != due:
        return OSError(f"{len(piece.data):,} of {due:,} bytes came")
    return piece


_clients: dict[tuple[int, int], _Client] = {}


def _client(file: Remote) -> _Client:
    system = connect(file.url, file.options)[0]
    if (key := (os.getpid(), id(system))) not in _clients:
        _clients.setdefault(key, _Client(file, system))
    return _clients[key]
