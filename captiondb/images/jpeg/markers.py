"""A JPEG's marker segments (T.81, annex B): its size and orientation, and how its scan is coded."""

import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import simplejpeg

from captiondb.errors import BadImage
from captiondb.images.encoded import Bytes

SOI, EOI = b"\xff\xd8", b"\xff\xd9"
BASELINE, EXTENDED, DHT, SOS, DQT, DRI = 0xC0, 0xC1, 0xC4, 0xDA, 0xDB, 0xDD
JFIF, EXIF, ADOBE = 0xE0, 0xE1, 0xEE
_LOSSLESS, _FIRST_ARITHMETIC, _ARITHMETIC_LOSSLESS = 0xC3, 0xC9, 0xCB
_HIERARCHICAL = {0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE}
_FRAMES = set(range(0xC0, 0xD0)) - {DHT, 0xC8, 0xCC}
# A marker that has a length. Searching for it passes over stray bytes, as decoders do.
_MARKER = re.compile(rb"\xff[\x02-\xcf\xda-\xfe]")
_MAX_SEGMENTS = 10_000
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_WHOLE_SPECTRUM = bytes([0, 63, 0])  # how the header of a sequential scan should end
_SOS_MARK = bytes([0xFF, SOS])
_SHORT_HEADER = 1024


class Segment(NamedTuple):
    """A marker and the bytes that its length covers."""

    marker: int
    body: bytes

    def __bytes__(self) -> bytes:
        return struct.pack(">BBH", 0xFF, self.marker, len(self.body) + 2) + self.body


@dataclass(frozen=True)
class JpegHeader:
    """Everything up to the first scan's data."""

    segments: list[Segment]  # The last one is the scan's own header.
    scan_start: int
    frame: Segment
    height: int
    width: int

    def bodies(self, marker: int) -> list[bytes]:
        return [segment.body for segment in self.segments if segment.marker == marker]

    @property
    def huffman_coded(self) -> bool:
        return self.frame.marker < _FIRST_ARITHMETIC

    @property
    def lossless(self) -> bool:
        """libjpeg cannot shrink such a picture: it would write all of it into the small buffer."""
        return self.frame.marker & 3 == _LOSSLESS & 3

    @property
    def components(self) -> int:
        return self.frame.body[5]

    @cached_property
    def scan(self) -> "Scan | None":
        return describe_scan(self)

    def __bytes__(self) -> bytes:
        return SOI + b"".join(map(bytes, self.segments))


def read_header(data: Bytes) -> JpegHeader:
    """Small pictures of one size often share a header, which is slower to read than they are."""
    start = bytes(data[:_SHORT_HEADER])
    if (scan := start.find(_SOS_MARK)) > 0:
        end = scan + 2 + int.from_bytes(start[scan + 2 : scan + 4], "big")
        with suppress(BadImage):  # Those two bytes were inside another segment.
            return _read_short_header(start[:end])
    return _read_header(data)


@lru_cache(maxsize=16)
def _read_short_header(data: bytes) -> JpegHeader:
    return _read_header(data)


def _read_header(data: Bytes) -> JpegHeader:
    segments: list[Segment] = []
    at = len(SOI)
    while not segments or segments[-1].marker != SOS:
        found = _MARKER.search(data, at)
        if found is None or len(segments) == _MAX_SEGMENTS:
            raise BadImage("truncated or damaged JPEG: it has no picture data")
        body = found.end() + 2
        at = found.end() + max(2, int.from_bytes(data[body - 2 : body], "big"))
        if at > len(data):
            raise BadImage("truncated JPEG: it ends inside its header")
        segments.append(Segment(data[body - 3], bytes(data[body:at])))
    frames = [segment for segment in segments if segment.marker in _FRAMES]
    if len(frames) != 1 or len(frames[0].body) < 6:
        raise BadImage("damaged JPEG: it has no usable frame header")
    height, width = struct.unpack_from(">HH", frames[0].body, 1)
    return JpegHeader(segments, at, frames[0], height, width)


def check_supported(header: JpegHeader) -> None:
    """Raises `BadImage` for a valid kind of JPEG that libjpeg does not turn into 8-bit pixels."""
    precision = header.frame.body[0]
    if any(segment.marker in _HIERARCHICAL for segment in header.segments):
        kind = "a hierarchical JPEG"
    elif header.frame.marker == _ARITHMETIC_LOSSLESS:
        kind = "a lossless JPEG with arithmetic coding"
    elif precision != 8:
        kind = f"a JPEG with {precision}-bit samples"
    else:
        return
    raise BadImage(f"{kind}, which is not read; convert it to PNG or to an ordinary 8-bit JPEG")


def bare_header(header: JpegHeader) -> bytes:
    """The header without metadata or anything else that libjpeg may warn of."""
    segments = [segment for segment in header.segments[:-1] if segment.marker < JFIF]
    return SOI + b"".join(map(bytes, [*segments, _scan_header(header)]))


def _scan_header(header: JpegHeader) -> Segment:
    """Some phones end it with zeros, which libjpeg ignores after a warning."""
    scan = header.segments[-1]
    sequential = header.frame.marker in (BASELINE, EXTENDED)
    return Segment(SOS, scan.body[:-3] + _WHOLE_SPECTRUM) if sequential else scan


def has_one_scan(data: bytes, header: JpegHeader) -> bool:
    """Whether the picture ends where its first scan does."""
    return data.startswith(EOI, end_of_scan(data, header.scan_start))


def end_of_scan(data: bytes, start: int) -> int:
    """Where the next marker is that is no restart, or else the end of the data."""
    found = _END_OF_SCAN.search(data, start)
    return found.start() if found else len(data)


@dataclass(frozen=True)
class Scan:
    """How a JPEG with one sequential scan is coded."""

    header: bytes  # the least that a decoder needs, without restarts, with complete DC tables
    size_at: int  # where `header` holds the height and width
    coding: list[tuple[int, int, int]]  # see `huffman.BLOCKS`
    mcu_height: int
    mcu_width: int
    restart_interval: int
    strict_header: bytes  # `header` with only the file's own DC codes: any other in it is damage


def describe_scan(header: JpegHeader) -> Scan | None:
    """None unless this is 8-bit grey or colour, sequential, Huffman-coded and in one scan."""
    frame, scan = header.frame.body, header.segments[-1].body
    count = header.components
    if (
        header.frame.marker not in (BASELINE, EXTENDED)
        or frame[0] != 8
        or count not in (1, 3)
        or (len(frame), len(scan)) != (6 + 3 * count, 4 + 2 * count)
        or scan[0] != count
        or scan[1:-3:2] != frame[6::3]
    ):
        return None
    # A lone component is coded block by block, whatever sampling it declares.
    sampling = [divmod(byte, 16) for byte in frame[7::3]] if count > 1 else [(1, 1)]
    if not all(1 <= factor <= 4 for factors in sampling for factor in factors):
        return None

    # JFIF and Adobe segments decide the colour space, by their first few bytes.
    kept = [
        Segment(marker, body[:14]) for marker in (JFIF, ADOBE) for body in header.bodies(marker)
    ]
    kept += [Segment(DQT, body) for body in header.bodies(DQT)]
    out = SOI + b"".join(map(bytes, kept))
    size_at = len(out) + 5
    out += bytes(header.frame)

    tables = _huffman_segments(tuple(header.bodies(DHT)), scan[2:-3:2], len(out))
    if tables is None:
        return None
    out, strict = out + tables[0], out + tables[1]
    coding = [(h * v, dc, ac) for (h, v), (dc, ac) in zip(sampling, tables[2], strict=True)]
    widest, tallest = map(max, zip(*sampling, strict=True))
    interval = int.from_bytes((header.bodies(DRI) or [b""])[-1][:2], "big")
    out += bytes(_scan_header(header))
    return Scan(out, size_at, coding, 8 * tallest, 8 * widest, interval, strict)


@lru_cache(maxsize=16)  # Most encoders write the same tables into every file.
def _huffman_segments(
    bodies: tuple[bytes, ...], selectors: bytes, start: int
) -> tuple[bytes, bytes, list[tuple[int, int]]] | None:
    """For `Scan.header` and for `strict_header`, and where each component's two tables then lie."""
    tables = _standard_tables() | huffman_tables(bodies)
    names = [(byte >> 4, 0x10 | byte & 15) for byte in selectors]
    places, out, strict = {}, b"", b""
    for name in sorted({name for pair in names for name in pair}):
        table = own = tables.get(name)
        if table is not None and name < 0x10:
            table = _with_every_dc_size(table)
        if own is None or table is None:
            return None
        places[name] = start + len(out) + 5
        out += bytes(Segment(DHT, bytes([name]) + table))
        strict += bytes(Segment(DHT, bytes([name]) + own[:16] + table[16:]))
    return out, strict, [(places[dc], places[ac]) for dc, ac in names]


def huffman_tables(bodies: Iterable[bytes]) -> dict[int, bytes]:
    """Huffman tables (sixteen counts, then the symbols) by their class and number."""
    tables = {}
    for body in bodies:
        while body:
            end = 17 + sum(body[1:17])
            if end > min(len(body), 17 + 256):
                raise BadImage("damaged JPEG: a Huffman table is malformed")
            tables[body[0]], body = body[1:end], body[end:]
    return tables


@cache
def _standard_tables() -> dict[int, bytes]:
    """The tables of annex K, which Motion JPEG frames leave out and libjpeg writes by default."""
    return huffman_tables(
        read_header(simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8))).bodies(DHT)
    )


def _with_every_dc_size(table: bytes) -> bytes | None:
    """Give codes to the sizes that an optimised table left out, since a join may need any.

    The code of all ones is always free. New codes are longer than the rest and start with it, so
    no existing code changes.
    """
    counts, symbols = bytearray(table[:16]), table[16:]
    missing = bytes(size for size in range(12) if size not in symbols)
    if missing:
        length = len(counts.rstrip(b"\0")) + len(missing).bit_length()
        if length > 16:
            return None
        counts[length - 1] = len(missing)
    return bytes(counts) + symbols + missing
