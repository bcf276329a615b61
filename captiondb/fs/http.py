"""What a web server says of a file or a folder. It may serve no ranges, and list nothing."""

import re
from collections.abc import Callable
from contextlib import suppress
from html import unescape
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from captiondb.fs.clients import Address, Status, status_of
from captiondb.fs.encodings import cannot_decode, decoded_range, encoding_of, is_own_encoding
from captiondb.fs.ranges import content_range
from captiondb.runtime.extras import require

Sink = Callable[[int, bytes], None]  # takes an offset, which a retry sets back, and what is there

_LONGEST_INDEX = 1 << 30
# Any other page may link to only some of the files, and the rest would pass for missing.
_INDEX = re.compile(rb"<title>\s*(index of|directory listing (for|of)) ", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^>]*?href=(?:"([^"]*)"|'([^']*)')""", re.IGNORECASE)


class WebResponse(NamedTuple):
    """What one GET showed of a file, apart from its bytes."""

    status: Status
    serves_ranges: bool  # whether the server gave the range that was asked for
    path: str  # after any redirection


def get(address: Address, sink: Sink, most: int, start: int | None = None) -> WebResponse:
    """A range of `most` bytes, or without `start` the whole file, unless it is known to be longer.

    A server without ranges can only start at 0.
    """
    sync = require("fsspec.asyn", "remote").sync
    result: WebResponse = address.call(
        lambda system, url: sync(system.loop, _get, system, address, url, sink, most, start)
    )
    return result


def read(address: Address, most: int, start: int | None = None) -> tuple[bytes, WebResponse]:
    data = bytearray()

    def keep(offset: int, chunk: bytes) -> None:
        data[offset:] = chunk

    result = get(address, keep, most, start)
    return bytes(data), result


async def _get(
    system: Any, file: Address, url: str, sink: Sink, most: int, start: int | None
) -> WebResponse:
    headers = dict(system.kwargs.get("headers") or {}) | {"Accept-Encoding": "identity"}
    if start is not None:
        headers["Range"] = f"bytes={start}-{start + most - 1}"
    options = system.kwargs | {"headers": headers, "auto_decompress": False}
    session = await system.set_session()
    async with session.get(system.encode_url(url), **options) as response:
        if response.status == 404:
            raise FileNotFoundError(url)
        sink(0, b"")
        if response.status == 416 and start == 0:  # An empty file has no first byte.
            return WebResponse(Status(0, ""), True, response.url.raw_path)
        response.raise_for_status()
        size = due = response.content_length
        # Some servers answer a range with 200, so the header decides.
        first, whole = content_range(response.headers)
        if first is not None and whole is not None:
            if first != (start or 0):
                raise OSError("the server sent another range than was asked for")
            size, due = whole, whole - first
        elif response.status != 200 or start:
            raise OSError(f"the server answered {response.status}, without the bytes asked for")
        count, encoding = 0, encoding_of(response.headers)
        if encoding and not is_own_encoding(file, encoding):
            if due is None or None in (start, first, whole):  # It may be of any length.
                raise cannot_decode(file, encoding)
            count = min(due, most)
            sink(0, decoded_range(file, await response.read(), encoding, count))
        if start is None and (size or 0) > most:
            most = 0
        while count < most and (chunk := await response.content.read(min(most - count, 1 << 20))):
            sink(count, chunk)
            count += len(chunk)
        if due is not None and count < min(due, most):
            raise OSError(f"it ended after {count:,} of {min(due, most):,} bytes")
        status = Status(0, "") if size == 0 else status_of(size, response.headers)
        return WebResponse(status, None not in (first, whole), response.url.raw_path)


def index(folder: Address) -> dict[str, bool] | None:
    """Whether each entry is a folder, by name, if the server makes an index of its folders."""
    with suppress(FileNotFoundError):
        page, result = read(folder / "", _LONGEST_INDEX)
        if _INDEX.search(page[:4096]) and len(page) < _LONGEST_INDEX:
            return _entries(page.decode(errors="replace"), result.path.rstrip("/") + "/")
    return None


def _entries(page: str, path: str) -> dict[str, bool]:
    entries = {}
    for quoted in _LINK.findall(page):
        link = urlsplit(urljoin(path, unescape("".join(quoted))))
        folder, _, name = link.path.rstrip("/").rpartition("/")
        if name and not link.netloc and unquote(folder) + "/" == unquote(path):
            entries[unquote(name)] = link.path.endswith("/")
    return entries
