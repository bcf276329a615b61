"""Byte ranges: fetching many at once from one server, and reading a file that is made of them.

The files of web servers, of S3 and of the Hugging Face Hub come by the GET of `http`. Those of
other stores come through their fsspec file system.
"""

import io
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple, cast
from urllib.parse import quote

from captiondb.fs import urls
from captiondb.fs.clients import S3, Address, Status, ask, connect, download_seconds
from captiondb.fs.http import NO_END, Request, Sink, Transfer, WebClient
from captiondb.fs.retries import Attempts, asked_wait, http_status
from captiondb.runtime.environment import require
from captiondb.runtime.threads import pause

ReadRange = Callable[[int, int], bytes]  # from a start up to an end

SMALLEST_BLOCK, LARGEST_BLOCK = 1 << 16, 1 << 23
_KEPT = 8  # blocks: a Parquet reader follows several columns at once
_SIGNED_FOR, _SIGNED_AGAIN = 900, 300  # seconds
_FIRST_REST, _LONGEST_REST = 1.0, 600.0  # seconds


class ByteRange(NamedTuple):
    """The bytes of a file from `start` up to `stop`."""

    file: Address
    start: int
    stop: int


class RangeData(NamedTuple):
    """What came for a `ByteRange`. Its length has been checked."""

    data: bytes  # short only where the file ends
    status: Status | None  # of the file, no earlier than when the data was read


def fetch(ranges: Sequence[ByteRange], *, with_status: bool) -> list[RangeData]:
    """Fetch ranges of files on one server, many at a time.

    It raises as `Address` does. Any server gives the start of a file, and some raise `NoRanges` for
    the rest. Without `with_status`, a status comes only where it is free.
    """
    transfers = [Transfer(*one) for one in ranges]
    if transfers:
        _complete(transfers, with_status)
    return [RangeData(one.data, one.status) for one in transfers]


def fetch_whole(file: Address, most: int = NO_END, sink: Sink | None = None) -> Transfer:
    """Fetch a file in one request. Of one with over `most` bytes, at most that many come."""
    transfer = Transfer(file, 0, most, is_whole=True, sink=sink)
    _complete([transfer], with_status=False)
    return transfer


def probe(file: Address) -> Transfer:
    """Fetch a file's first byte, for what the answer shows of the file and of its server."""
    transfer = Transfer(file, 0, 1)
    _complete([transfer], with_status=True)
    return transfer


def _complete(transfers: list[Transfer], with_status: bool) -> None:
    file = transfers[0].file
    attempts = Attempts(file.url, "read", file.options)

    def attempt() -> None:
        pause(0)
        left = _unfinished(transfers)
        _try_once(file, left, with_status)
        if any(one.is_done for one in left):
            attempts.start_again()
        failures = [(one.error, one.file) for one in left if one.error and not one.is_done]
        if failures:
            error, failed = max(failures, key=lambda failure: asked_wait(failure[0]))
            attempts.url = failed.url
            raise error

    attempts.run(attempt)


def _unfinished(transfers: list[Transfer]) -> list[Transfer]:
    """Those that need another attempt, made ready for it."""
    left = [one for one in transfers if not one.is_done]
    for transfer in left:
        transfer.error = None
    return left


def _through_system(system: Any, transfers: list[Transfer], with_status: bool) -> None:
    """Try each transfer once, through its fsspec file system."""
    paths = {file: connect(file.url, file.options)[1] for file in {one.file for one in transfers}}
    while left := [one for one in transfers if not (one.is_done or one.error)]:
        names = [paths[one.file] for one in left]
        starts, stops = [one.position for one in left], [one.stop for one in left]
        seconds = download_seconds(sum(stops) - sum(starts))
        if left[0].is_whole:
            found = [ask(system, "cat_file", seconds, names[0])]
        else:
            found = ask(system, "cat_ranges", seconds, names, starts, stops, on_error="return")
        statuses: dict[Address, Status | None] = {}
        for transfer, data in zip(left, found, strict=True):
            if isinstance(data, Exception):
                transfer.error = data
                continue
            file, is_part = transfer.file, len(data) != transfer.stop - transfer.start
            if transfer.is_whole:
                transfer.position, statuses[file] = 0, Status(len(data), "")
                data = data[: transfer.stop]
            elif file not in statuses and (with_status or is_part):
                statuses[file] = file.status()
            try:
                transfer.begin(statuses.get(file))
                transfer.write(0, data)
                transfer.advance(len(data))
            except OSError as error:
                transfer.error = error


class _Client:
    """Tries the transfers of one file system once, by a GET of each file's web address."""

    def __init__(self, system: Any) -> None:
        self._system = system
        self._web: WebClient | None = None

    def get(self, transfers: list[Transfer], with_status: bool) -> None:
        requests = {file: self._request(file) for file in {one.file for one in transfers}}
        self._web = self._web or self._connect(str(requests[transfers[0].file].url))
        self._web.get(transfers, requests)

    def _request(self, file: Address) -> Request:
        return Request(urls.to_send(file.url), {})

    def _connect(self, url: str) -> WebClient:
        return WebClient(self._system)


class _HubClient(_Client):
    """The Hub's file system reads 5 MiB at a time, and each read counts against a rate limit.

    The Hub redirects a large file to a CDN that has no such limit, so it is asked once for each.
    """

    def _request(self, file: Address) -> Request:
        """In the URL's revision. It raises if the repository cannot be seen."""
        hub, system = require("huggingface_hub", "hub"), self._system
        path = system.resolve_path(file.url)
        if file.url.startswith("hf://buckets/"):
            url = f"{system.endpoint}/buckets/{path.bucket_id}/resolve/{quote(path.path)}"
        else:
            place = {"repo_type": path.repo_type, "revision": path.revision}
            url = hub.hf_hub_url(path.repo_id, path.path_in_repo, endpoint=system.endpoint, **place)
        headers = require("huggingface_hub.utils", "hub").build_hf_headers(token=system.token)
        return Request(urls.to_send(url), headers)

    def _connect(self, url: str) -> WebClient:
        return WebClient(connect(url, {})[0], signs_ranges=True)


class _S3Client(_Client):
    """Signs each file's URL once: a GET of that takes a fifth of the CPU of one through s3fs.

    Wherever a signed URL does not work, s3fs is asked.
    """

    def __init__(self, system: Any) -> None:
        super().__init__(system)
        self._signed: dict[Address, Request] = {}
        self._signed_at = 0.0
        self._signing_works = False
        self._rest, self._rests_until = _FIRST_REST, 0.0  # from signing, after it has failed

    def get(self, transfers: list[Transfer], with_status: bool) -> None:
        if time.monotonic() < self._rests_until:
            _through_system(self._system, transfers, with_status)
            return
        super().get(transfers, with_status)
        statuses = [http_status(one.error) for one in transfers if one.error]
        self._signing_works |= any(one.url_path for one in transfers)
        is_busy = any(status == 429 or status >= 500 for status in statuses)
        if (self._signing_works or is_busy) and not any(300 <= one <= 403 for one in statuses):
            return
        # The credentials may have run out, or the bucket may need what only its library knows.
        self._signed.clear()
        _through_system(self._system, _unfinished(transfers), with_status)
        if not self._signing_works and any(one.is_done for one in transfers):
            self._rests_until = time.monotonic() + self._rest
            self._rest = min(4 * self._rest, _LONGEST_REST)

    def _request(self, file: Address) -> Request:
        if time.monotonic() - self._signed_at > _SIGNED_AGAIN:
            self._signed, self._signed_at = {}, time.monotonic()
        request = self._signed.get(file)
        if request is None:
            text = self._system.sign(connect(file.url, file.options)[1], _SIGNED_FOR)
            request = Request(require("yarl", "remote").URL(text, encoded=True), {})
            self._signed[file] = request
        return request

    def _connect(self, url: str) -> WebClient:
        return WebClient(connect(url, {})[0])


_CLIENTS = {"http": _Client, "https": _Client, "hf": _HubClient} | dict.fromkeys(S3, _S3Client)
_clients: dict[tuple[int, int], _Client] = {}


def _try_once(file: Address, transfers: list[Transfer], with_status: bool) -> None:
    """Try transfers by the quickest way that the store of `file` allows."""
    system = connect(file.url, file.options)[0]
    kind = _CLIENTS.get(urls.protocol_of(file.url) or "")
    if kind is None or urls.is_chain(file.url):
        _through_system(system, transfers, with_status)
        return
    key = os.getpid(), id(system)
    if key not in _clients:
        _clients.setdefault(key, kind(system))
    _clients[key].get(transfers, with_status)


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
