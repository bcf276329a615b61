"""The one GET, which brings a byte range or a whole file, into memory or to a sink.

A server may serve no ranges, send less than it was asked for, compress what it sends, or redirect.
Nothing is retried here: a request that fails leaves its error in its `Transfer`.
"""

import asyncio
import re
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, NamedTuple
from urllib.parse import urljoin

from captiondb.fs import urls
from captiondb.fs.clients import Address, Stalled, Status, finish, status_of, without_credentials
from captiondb.fs.retries import TIMEOUT, BadStatus, NoRanges, RequestRefused, asked_wait
from captiondb.runtime.environment import require

Sink = Callable[[int, bytes], None]  # takes an offset, which a retry sets back, and what is there

NO_END = 1 << 60  # bytes, more than any file has
_AT_ONCE = 64  # requests of one client
_SLOWEST = 1000  # bytes a second, below which a server counts as silent
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_MOST_REFUSED = 3  # addresses in a row, after which a file's are taken to serve one request each
_MOST_REMEMBERED = 100_000  # files
_CHUNK = 1 << 20
_MOST_INFLATED = 1 << 28  # bytes that a compressed answer may become in memory
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(?:(\d+)|\*)")
_COMPRESSED = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b", re.IGNORECASE)
_EITHER_HEADER = zlib.MAX_WBITS | 32  # gzip's or zlib's


def write_at(file: IO[bytes], offset: int, data: bytes) -> None:
    """Write as a `Sink` does: the file then ends with `data`."""
    file.seek(offset)
    file.write(data)
    file.truncate()


class Transfer:
    """The bytes of a file from `start` up to `stop`, which may come in several answers.

    With `is_whole` the file itself is asked for, and one that says that it is longer than `stop` is
    left unread. The bytes go to `sink`, or else to `data`.
    """

    def __init__(
        self,
        file: Address,
        start: int,
        stop: int,
        *,
        is_whole: bool = False,
        sink: Sink | None = None,
    ) -> None:
        self.file, self.start, self.stop, self.is_whole = file, start, stop, is_whole
        self._sink = sink
        self._chunks: list[tuple[int, bytes]] = []  # with their offsets, if there is no sink
        self.most_inflated = NO_END if sink else _MOST_INFLATED
        self.position = start  # up to where the answers so far have reached
        self.is_done, self.data = False, b""
        self.error: Exception | None = None  # of the last attempt
        self.status: Status | None = None
        self.serves_ranges = False
        self.url_path = ""  # after any redirects

    def begin(self, status: Status | None) -> None:
        """Start on an answer, which must be of the same version of the file as those before it."""
        if self.position > self.start and status != self.status:
            self.position = self.start
            raise OSError("it changed between two parts of one answer")
        self.status = status
        self.write(0, b"")

    def write(self, offset: int, data: bytes) -> None:
        """Keep what lies at `offset` in this answer."""
        offset += self.position - self.start
        if self._sink:
            self._sink(offset, data)
            return
        while self._chunks and self._chunks[-1][0] >= offset:  # of an answer that failed
            self._chunks.pop()
        self._chunks.append((offset, data))

    def advance(self, count: int) -> None:
        """End an answer of `count` bytes. If it was short, the next one continues it."""
        size = self.status and self.status.size
        due = max((self.stop if size is None else min(self.stop, size)) - self.position, 0)
        if count > due or count == 0 < due:
            raise OSError(f"{count:,} of {due:,} bytes came")
        self.position += count
        if count == due:
            self.end()

    def end(self) -> None:
        """Join the chunks at once, so that other transfers reuse their memory."""
        self.data = b"".join([chunk for _, chunk in self._chunks])
        self._chunks.clear()
        self.is_done = True


class Request(NamedTuple):
    """Where a file is first asked for. The headers go to that origin alone."""

    url: Any  # as `urls.to_send` gives it
    headers: Mapping[str, str]


@dataclass
class _Progress:
    """How far the transfers of one call have got."""

    begun: int = 0
    ended: int = 0
    received: int = 0  # bytes
    is_hopeless: bool = False

    def mark(self, least: float) -> object:
        """A value that changes with each transfer, and with each `least` bytes."""
        if self.begun == self.ended:  # The rest wait for those of other threads.
            return time.monotonic()
        return self.begun, self.ended, self.received // least

    async def counted(self, response: Any) -> AsyncIterator[bytes]:
        while chunk := await response.content.readany():
            self.received += len(chunk)
            yield chunk


@dataclass
class _Redirect:
    """Where a file was last found."""

    target: Any = None
    refused: int = 0  # targets, since one last served a range again
    finding: asyncio.Lock = field(default_factory=asyncio.Lock)


class WebClient:
    """Makes GETs through the session of fsspec's HTTP file system, and remembers redirects.

    A server that `signs_ranges` would redirect a range to an address that serves no other. It is
    asked for the address by a HEAD.
    """

    def __init__(self, system: Any, *, signs_ranges: bool = False) -> None:
        self._system, self._elsewhere = system, without_credentials(system)
        self._signs_ranges = self._has_redirected = signs_ranges
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._redirects: defaultdict[Address, _Redirect] = defaultdict(_Redirect)
        given = system.kwargs.get("timeout") or system.client_kwargs["timeout"]
        total = getattr(given, "total", given)  # A number is one too.
        self._seconds = getattr(given, "sock_read", None) or total or TIMEOUT
        # `get` notices silence itself. A timer for it would be set again for each chunk.
        self._timeout = require("aiohttp", "remote").ClientTimeout(total)

    def get(self, transfers: Sequence[Transfer], requests: Mapping[Address, Request]) -> None:
        """Try each transfer once, or until one fails in a way that the rest would share."""
        progress, seconds = _Progress(), self._seconds

        async def get_all() -> None:
            await asyncio.gather(
                *(self._get(one, requests[one.file], progress) for one in transfers)
            )

        try:
            finish(self._system, get_all(), seconds, partial(progress.mark, _SLOWEST * seconds))
        except Stalled:
            error = TimeoutError(f"the server sent next to nothing for {seconds:g} s")
            for transfer in transfers:
                if not (transfer.is_done or transfer.error):
                    transfer.error = error
                    self._forget(transfer.file)

    async def _get(self, transfer: Transfer, request: Request, progress: _Progress) -> None:
        async with self._slots:
            progress.begun += 1
            try:
                while not (transfer.is_done or progress.is_hopeless):
                    async with await self._answer(transfer, request) as response:
                        await _receive(transfer, response, progress.counted(response))
            except Exception as error:
                transfer.error = error
                self._forget(transfer.file)
                # Each of the rest would wait as long, or be told to.
                if isinstance(error, asyncio.TimeoutError) or asked_wait(error):
                    progress.is_hopeless = True
            progress.ended += 1

    def _forget(self, file: Address) -> None:
        if redirect := self._redirects.get(file):
            redirect.target = None

    async def _answer(self, transfer: Transfer, request: Request) -> Any:
        """Ask for the rest of a transfer where the file was last found, or else at its own URL."""
        if transfer.position == 0:  # Whoever opens a file reads its start, and wants it as it is.
            self._forget(transfer.file)
            return await self._follow(transfer, request)
        if len(self._redirects) > _MOST_REMEMBERED:
            self._redirects.clear()
        while self._has_redirected:
            redirect = self._redirects[transfer.file]
            async with redirect.finding:  # Ranges that come together share one redirect.
                if redirect.refused >= _MOST_REFUSED and not self._signs_ranges:
                    break
                target = redirect.target
                if target is None:
                    return await self._follow(transfer, request)
            response = await self._send("GET", target, request, _range_header(transfer))
            if _is_range(response) or response.status == 429 or response.status >= 500:
                redirect.refused = 0
                return response
            response.release()  # The address has expired.
            if redirect.target is target:
                redirect.target, redirect.refused = None, redirect.refused + 1
        return await self._follow(transfer, request)

    async def _follow(self, transfer: Transfer, request: Request) -> Any:
        """Ask at the file's own URL, and follow its redirects."""
        remember = transfer.position > 0  # A small file is read from its start, and only once.
        url, method = request.url, "HEAD" if remember and self._signs_ranges else "GET"
        for _ in range(_MOST_REDIRECTS):
            headers = _range_header(transfer) if method == "GET" else {}
            response = await self._send(method, url, request, headers)
            target = _redirect_of(response, url, request.url)
            if target is not None and self._system.kwargs.get("allow_redirects", True):
                url, self._has_redirected = target, True
                method = method if _is_same_origin(url, request.url) else "GET"
            elif method == "HEAD" and response.status == 200:
                method = "GET"
            else:
                if remember and self._has_redirected and _is_range(response):
                    self._redirects[transfer.file].target = url
                return response
            response.release()
        raise BadStatus(response)

    async def _send(self, method: str, url: Any, request: Request, headers: dict[str, str]) -> Any:
        system = self._elsewhere
        if url is request.url or _is_same_origin(url, request.url):
            system, headers = self._system, {**request.headers, **headers}
        headers = {**(system.kwargs.get("headers") or {}), **headers, "Accept-Encoding": "identity"}
        options = system.kwargs | {
            "headers": headers,
            "params": system.kwargs.get("params") if url is request.url else None,
            "timeout": self._timeout,
            "allow_redirects": False,
            "raise_for_status": False,
            "auto_decompress": False,
            "read_bufsize": _CHUNK,
        }
        session = await system.set_session()
        return await session.request(method, url, **options)


def _range_header(transfer: Transfer) -> dict[str, str]:
    if transfer.is_whole and transfer.position == 0:
        return {}
    return {"Range": f"bytes={transfer.position}-{transfer.stop - 1}"}


def _is_range(response: Any) -> bool:
    """Some servers answer a range with 200, so the header decides."""
    return response.status == 416 or (response.status < 300 and "Content-Range" in response.headers)


def _is_same_origin(one: Any, other: Any) -> bool:
    return (one.scheme, one.raw_host, one.port) == (other.scheme, other.raw_host, other.port)


def _redirect_of(response: Any, url: Any, first: Any) -> Any:
    """Where an answer from `url` sends us, or None. The first URL's login stays in its origin."""
    if response.status not in _REDIRECTS or "Location" not in response.headers:
        return None
    location = urljoin(str(url), response.headers["Location"])
    if not urls.is_web(location):
        return None
    target = urls.to_send(location)
    if first.user and _is_same_origin(target, first):
        return target.with_user(first.user).with_password(first.password)
    return target


async def _receive(transfer: Transfer, response: Any, chunks: AsyncIterator[bytes]) -> None:
    if response.status == 404:
        raise FileNotFoundError
    if response.status not in (200, 206, 416):  # S3 redirects without saying where.
        raise BadStatus(response)
    first, last, size = _content_range(response)
    transfer.url_path = response.url.raw_path
    transfer.serves_ranges = first is not None or response.status == 416

    if response.status == 416:
        _end_at_position(transfer, _status_of(min(size or 0, transfer.position), response))
    elif first is None or last is None:
        if transfer.start:
            raise NoRanges(
                f"{transfer.file} comes from a server that does not serve byte ranges. Download "
                "the dataset, or serve it with one that does, such as nginx."
            )
        if response.status == 206:
            raise OSError("the server answered 206, without the bytes asked for")
        await _receive_file(transfer, response, chunks, response.content_length)
    elif first != transfer.position:
        raise OSError(f"bytes from {transfer.position} were asked for, and others came")
    elif transfer.is_whole and (first, last + 1) == (0, size):
        await _receive_file(transfer, response, chunks, size)
    else:
        transfer.begin(_status_of(size, response))
        span = last + 1 - first
        if encoding := _encoding_of(response):
            chunks = _decoded_range(transfer.file, chunks, encoding, span)
        count = await _copy(chunks, transfer)
        if count > span:
            raise OSError(f"more than {span:,} bytes came")
        transfer.advance(min(count, transfer.stop - first))


def _content_range(response: Any) -> list[int | None]:
    """An answer's first and last byte, and its file's size, as far as it says."""
    given = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    return [int(text) if text else None for text in given.groups()] if given else [None] * 3


def _end_at_position(transfer: Transfer, status: Status) -> None:
    """The server has nothing more. One that never states a size ends a file in no other way."""
    is_unsized = transfer.status is not None and transfer.status.size is None
    if transfer.position == transfer.start or not is_unsized:
        transfer.begin(status)
    transfer.end()


async def _receive_file(
    transfer: Transfer, response: Any, chunks: AsyncIterator[bytes], size: int | None
) -> None:
    """Take what is wanted from an answer that holds the whole file."""
    encoding = _encoding_of(response)
    # Some servers say gzip of a `.gz` file, which they send as it is.
    is_own = "gzip" in encoding.lower() and transfer.file.name.lower().endswith((".gz", ".tgz"))
    if encoding and not is_own:
        size, chunks = None, _decoded_file(transfer, chunks, encoding)
    transfer.position = 0
    transfer.begin(_status_of(size, response))
    if not (transfer.is_whole and (size or 0) > transfer.stop):
        count, due = await _copy(chunks, transfer), min(size or 0, transfer.stop)
        if count < due:
            raise OSError(f"it ended after {count:,} of {due:,} bytes")
    transfer.end()


async def _copy(chunks: AsyncIterator[bytes], transfer: Transfer) -> int:
    """Keep the bytes that are wanted, and return how many came, which may be more."""
    count, wanted = 0, transfer.stop - transfer.position
    async for chunk in chunks:
        transfer.write(count, chunk[: wanted - count])
        count += len(chunk)
        if count > wanted:  # An answer that is read to its end leaves its connection usable.
            break
    return count


def _status_of(size: int | None, response: Any) -> Status:
    """An empty file has no version, as its ranges are refused without one."""
    return Status(0, "") if size == 0 else status_of(size, response.headers)


# Every request asks for no `Content-Encoding`. A proxy may compress what it sends all the same. An
# object store only repeats the file's own label, which may be wrong.


def _encoding_of(response: Any) -> str:
    """Empty unless it names a compression."""
    encoding: str = response.headers.get("Content-Encoding", "")
    return encoding if _COMPRESSED.search(encoding) else ""


async def _decoded_range(
    file: Address, chunks: AsyncIterator[bytes], encoding: str, due: int
) -> AsyncIterator[bytes]:
    """The length that is due tells a compressed range from a labelled one."""
    data = b"".join([chunk async for chunk in chunks])
    with suppress(zlib.error):
        inflater = zlib.decompressobj(_EITHER_HEADER)
        plain = inflater.decompress(data, min(due, _MOST_INFLATED) + 1)
        if inflater.eof and len(plain) == due:
            data = plain
    if len(data) != due:
        raise _cannot_decode(file, encoding)
    yield data


async def _decoded_file(
    transfer: Transfer, chunks: AsyncIterator[bytes], encoding: str
) -> AsyncIterator[bytes]:
    """The first byte tells gzip from a wrong label."""
    chunk = await anext(chunks, b"")
    if encoding.lower() == "gzip" and not chunk.startswith(b"\x1f"):
        yield chunk
        async for chunk in chunks:
            yield chunk
        return
    inflater, count = zlib.decompressobj(_EITHER_HEADER), 0
    try:
        while chunk:
            plain = inflater.decompress(chunk, _CHUNK)
            count += len(plain)
            if inflater.unused_data or count > transfer.most_inflated:
                raise _cannot_decode(transfer.file, encoding)
            yield plain
            chunk = inflater.unconsumed_tail or await anext(chunks, b"")
    except zlib.error:
        raise _cannot_decode(transfer.file, encoding) from None
    if not inflater.eof:
        raise OSError(f"it ended after {count:,} bytes")


def _cannot_decode(file: Address, encoding: str) -> RequestRefused:
    return RequestRefused(
        f"{file} comes with Content-Encoding: {encoding}, though it was asked for as it is. "
        "Download the files, or serve them without that."
    )
