"""Answers that come with a `Content-Encoding`, though every request asks for none.

A proxy compresses the bytes that it sends. An object store only repeats the file's own label, which
may be wrong. The length that was due tells the two apart.
"""

import re
import zlib
from collections.abc import Mapping
from contextlib import suppress

from captiondb.fs.clients import Address
from captiondb.fs.retries import RequestRefused

_COMPRESSED = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b", re.IGNORECASE)
_MOST_INFLATED = 1 << 28


def encoding_of(headers: Mapping[str, str]) -> str | None:
    """None unless it names a compression."""
    encoding = headers.get("Content-Encoding", "")
    return encoding if _COMPRESSED.search(encoding) else None


def is_own_encoding(file: Address, encoding: str) -> bool:
    """Some servers say gzip of a `.gz` file, which they send as it is."""
    return "gzip" in encoding.lower() and file.name.lower().endswith((".gz", ".tgz"))


def inflated(data: bytes, most: int) -> bytes | None:
    """None unless it is one whole gzip or zlib stream, of at most so many bytes."""
    with suppress(zlib.error):
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
        plain = inflater.decompress(data, min(most, _MOST_INFLATED) + 1)
        if inflater.eof and len(plain) <= most:
            return plain
    return None


def decoded_range(file: Address, data: bytes, encoding: str, due: int) -> bytes:
    """The `due` bytes of the file that `data` stands for."""
    for candidate in (inflated(data, due), data):
        if candidate is not None and len(candidate) == due:
            return candidate
    raise cannot_decode(file, encoding)


def cannot_decode(file: Address, encoding: str) -> RequestRefused:
    return RequestRefused(
        f"{file} comes with Content-Encoding: {encoding}, though it was asked for as it is. "
        "Download the files, or serve them without that."
    )
