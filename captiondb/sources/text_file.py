"""An annotation file, gzipped or not and with any line ends, read within the limits on size."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import IO, Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, reading
from captiondb.runtime.messages import size_text
from captiondb.sources.base import SourceOptions
from captiondb.sources.decoding import UNDECODED, Decoder, completed

_HEAD = 1 << 16
_CHUNK = 1 << 20
_GZIP = b"\x1f\x8b"
_MOST_GZIP_EXPANDS = 1032
_JUDGED_LINES = 1000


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
            with self._decoding():
                yield unpacked

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise CaptionDBError(
                f"{self} cannot be decoded: {getattr(error, 'reason', None) or error}. Save it as "
                "UTF-8, or give `pack` or `edit` its --encoding, such as cp1250, cp1251 or gbk."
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

    def _escaped_lines(self, longest: int) -> Iterator[str]:
        encoding = self._decoder.encoding(self.first_bytes)
        with self._opened() as file, io.TextIOWrapper(file, encoding, "surrogateescape") as text:
            while line := text.readline(longest + 1):
                if len(line) > longest:
                    raise CaptionDBError(
                        f"{self} has a line of over {longest:,} characters. If that is right, "
                        "raise --max-caption-length: a line may be 100 times as long."
                    )
                yield line

    @cached_property
    def _guess(self) -> str:
        """From the first lines that are not UTF-8, which may come late in a long file."""
        lines = islice(filter(UNDECODED.search, self._escaped_lines(self._size)), _JUDGED_LINES)
        return self._decoder.guess("".join(lines), self)

    def _lines(self, longest: int) -> Iterator[str]:
        for line in self._escaped_lines(longest):
            if not line.isascii() and UNDECODED.search(line):
                with self._decoding():
                    line = completed(line, self._guess)
            # Joining files leaves a byte order mark at the start of a line.
            yield line.removeprefix("\ufeff").removesuffix("\n")

    def lines(self) -> Iterator[str]:
        """Each line, without its end."""
        return self._lines(min(self._size, max(1 << 24, 100 * self._options.max_caption_length)))

    def utf8(self) -> bytes:
        """The whole text."""
        if self._decoder.encoding(self.first_bytes) in ("utf-8", "utf-8-sig"):
            with self._opened() as file:
                if _is_utf8(data := file.read() if self._size else b""):
                    return data.removeprefix(codecs.BOM_UTF8)
        return "\n".join(self._lines(self._size)).encode()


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
