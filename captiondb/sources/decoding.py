"""Text as people save it: gzipped or not, in UTF-8, UTF-16 or Windows-1252, with any line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO, Any

from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, reading
from captiondb.runtime.text import size_text
from captiondb.sources.base import SourceOptions

_HEAD = 1 << 16
_CHUNK = 1 << 20
_GZIP = b"\x1f\x8b"
_MOST_GZIP_EXPANDS = 1032
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# With `surrogateescape`, a byte that is not UTF-8 becomes one of these code points.
_STRAY = re.compile("[\udc80-\udcff]")
_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)
}
# Western text has an accent here and there. Cyrillic, Greek and Asian encodings have runs.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}")


class Decoder:
    """Decodes the text files of one source, and says so once if it has to guess."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding, self._warned = encoding, False

    def encoding(self, head: bytes) -> str:
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        if self._encoding:
            return self._encoding
        even, odd = head[0:400:2].count(0), head[1:400:2].count(0)
        if max(even, odd) > max(len(head[:400]) // 10, 4 * min(even, odd)):
            return "utf-16-le" if odd > even else "utf-16-be"
        return "utf-8"

    def decode(self, data: bytes, name: object) -> str:
        """Raises `UnicodeError` for text that is damaged or in an encoding that cannot be told."""
        return self.repair(data.decode(self.encoding(data), "surrogateescape"), name)

    def repair(self, text: str, name: object) -> str:
        """Reads as Windows-1252 the bytes that were not UTF-8."""
        if text.isascii() or not _STRAY.search(text):
            return text
        if self._encoding:
            raise UnicodeError(f"it is not {self._encoding} text")
        for run in _OTHER_SCRIPT.finditer(text.encode("utf-8", "surrogateescape")):
            if _STRAY.search(run.string[run.start() :][:8].decode("utf-8", "surrogateescape")[:2]):
                raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252 text")
        if not self._warned:
            once = logger.bind(kind="encoding")  # Of Ray's workers, only the first is heard.
            once.warning("{} is not UTF-8: read as Windows-1252. See --encoding.", name)
            self._warned = True
        return text.translate(_WINDOWS_1252)


class TextFile:
    """An annotation file. Every way to read it keeps to the limits."""

    def __init__(self, path: AnyPath, options: SourceOptions) -> None:
        self.path, self._options = path, options
        self._decoder, self._gzipped = Decoder(options.encoding), False

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with reading(self.path), self.path.open("rb") as file:
            self._gzipped = file.read(2) == _GZIP
            file.seek(0)
            unpacked: Any = gzip.GzipFile(fileobj=file) if self._gzipped else file
            try:
                yield unpacked
            except UnicodeError as error:
                cause = getattr(error, "reason", None) or error
                raise CaptionDBError(
                    f"{self} cannot be decoded: {cause}. Save it as UTF-8, or give `pack` or "
                    "`edit` its --encoding, such as cp1251 or gbk."
                ) from None

    @cached_property
    def first_bytes(self) -> bytes:
        with self._opened() as file:
            return file.read(_HEAD)

    @cached_property
    def head(self) -> str:
        """Enough of the start to tell its format by."""
        text = self.first_bytes.decode(self._decoder.encoding(self.first_bytes), "replace")
        return text.lstrip("\ufeff \t\r\n")

    @cached_property
    def _size(self) -> int:
        """At least the unpacked size, and within the limit. Finding it keeps nothing in memory."""
        limit = self._options.max_annotation_size
        with self._opened() as file:
            size = self.path.size() * (_MOST_GZIP_EXPANDS if self._gzipped else 1)
            if self._gzipped and size > limit:
                size = 0
                while size <= limit and (chunk := file.read(_CHUNK)):
                    size += len(chunk)
        if size > limit:
            raise CaptionDBError(
                f"{self} holds more than {size_text(limit)}. Raise --max-annotation-size."
            )
        return size

    def lines(self) -> Iterator[str]:
        """Each line, without its end."""
        longest = min(self._size, max(1 << 24, 100 * self._options.max_caption_length))
        encoding, repair = self._decoder.encoding(self.first_bytes), self._decoder.repair
        with self._opened() as file, io.TextIOWrapper(file, encoding, "surrogateescape") as text:
            while line := text.readline(longest + 1):
                if len(line) > longest:
                    raise CaptionDBError(
                        f"{self} has a line of over {longest:,} characters. If that is right, "
                        "raise --max-caption-length: a line may be 100 times as long."
                    )
                # Joining files leaves a byte order mark at the start of a line.
                yield repair(line, self).removeprefix("\ufeff").removesuffix("\n")

    def utf8(self) -> bytes:
        """The whole text."""
        encoding = self._decoder.encoding(self.first_bytes)
        with self._opened() as file:
            data = file.read() if self._size else b""
            if encoding.startswith("utf-8") and _is_utf8(data):
                return data.removeprefix(codecs.BOM_UTF8)
            return self._decoder.decode(data, self).encode()


def _is_utf8(data: bytes) -> bool:
    if data.isascii():
        return True
    decode = codecs.getincrementaldecoder("utf-8")().decode
    try:
        for start in range(0, len(data), _CHUNK):
            decode(data[start : start + _CHUNK], start + _CHUNK >= len(data))
    except UnicodeError:
        return False
    return True
