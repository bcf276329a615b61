"""Text files and the JSON in them: gzipped or not, with any line ends, and within the limits.

Text is in the encoding that its byte order mark or --encoding names, and otherwise in UTF-8. JSON
is decoded a value at a time, which takes a fraction of the memory.
"""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import IO, Any

import msgspec

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, reading
from captiondb.runtime.messages import size_text
from captiondb.sources.base import SourceOptions

ENCODING_CURE = "name the encoding, such as --encoding cp1252 for Excel in the West"

_HEAD = 1 << 16
_CHUNK = 1 << 18
_GZIP = b"\x1f\x8b"
_MOST_GZIP_EXPANDS = 1032
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_BATCH = 64
_whole = msgspec.json.Decoder().decode
_outer = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode


def _encoding(head: bytes, told: str | None) -> str:
    marked = json.detect_encoding(head[:4])
    return marked if marked in ("utf-8-sig", "utf-16", "utf-32") else told or "utf-8"


def _decoded(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """With `\\n` for every line end. Raises a `UnicodeError` that shows the line."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    name, line = encoding.removesuffix("-sig").upper(), 1
    for chunk in chain(chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            before, after = (
                re.split(r"\r\n?|\n", part.decode(encoding, "replace"))
                for part in (error.object[: error.start], error.object[error.start :][:80])
            )
            shown = before[-1][-80:] + after[0]
            raise UnicodeError(f"line {line + len(before) - 1} is not {name}: {shown!r}") from None
        if line == 1 and "\0" in text[:2]:  # UTF-16 with no mark is often valid UTF-8 too.
            raise UnicodeError(f"line 1 is not {name}, and may be utf-16-le: {text[:20]!r}")
        line += text.count("\n")
        yield text


def decode(data: bytes, told: str | None = None) -> str:
    """Return the text of a small file. Raises a `UnicodeError` that shows the line."""
    return "".join(_decoded([data], _encoding(data, told)))


def is_text(head: str) -> bool:
    """One byte in nine of other data is a control character."""
    return len(_CONTROL.findall(head[:1000])) <= max(3, len(head[:1000]) // 50)


class Undecodable(CaptionDBError):
    """A file is not in the encoding that it was read with."""


class TextFile:
    """An annotation file. Every way to read it keeps to the limits."""

    def __init__(self, path: AnyPath, options: SourceOptions) -> None:
        self.path, self._options, self._gzipped = path, options, False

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
                raise Undecodable(
                    f"{self} cannot be decoded, as {error}. Save it as UTF-8, or {ENCODING_CURE}."
                ) from None

    @cached_property
    def first_bytes(self) -> bytes:
        with self._opened() as file:
            return file.read(_HEAD)

    @cached_property
    def _encoding(self) -> str:
        return _encoding(self.first_bytes, self._options.encoding)

    @cached_property
    def head(self) -> str:
        """Enough of the start to tell its format by."""
        return self.first_bytes.decode(self._encoding, "replace").lstrip("\ufeff \t\r\n")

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
        return chain.from_iterable(self._blocks())

    def _blocks(self) -> Iterator[list[str]]:
        longest = min(self._size, max(1 << 24, 100 * self._options.max_caption_length))
        rest = ""
        with self._opened() as file:
            for text in _decoded(iter(partial(file.read, _CHUNK), b""), self._encoding):
                # Joining files leaves a byte order mark at the start of a line.
                *lines, rest = (rest + text).replace("\n\ufeff", "\n").split("\n")
                if len(rest) > longest:
                    raise CaptionDBError(
                        f"{self} has a line of over {longest:,} characters. If that is right, "
                        "raise --max-caption-length: a line may be 100 times as long."
                    )
                rest = rest.removeprefix("\ufeff")
                yield lines
        yield [rest] if rest else []

    def utf8(self) -> bytes:
        """The whole text."""
        with self._opened() as file:
            data = file.read() if self._size else b""
            texts = _decoded(iter(partial(io.BytesIO(data).read, _CHUNK), b""), self._encoding)
            if not self._encoding.startswith("utf-8"):
                return "".join(texts).encode()
            for _ in texts:  # It is only checked, since a copy would double the memory.
                pass
            return data.removeprefix(codecs.BOM_UTF8)


def loads(text: bytes | str | msgspec.Raw) -> Any:
    """Also what only Python's own parser takes: NaN, half a surrogate pair, a tab in a string."""
    try:
        return _whole(text)
    except ValueError:
        return json.loads(bytes(text) if isinstance(text, msgspec.Raw) else text, strict=False)


def value_of(raw: Any) -> Any:
    return loads(raw) if type(raw) is msgspec.Raw else raw


def values_of(raws: list[Any]) -> Iterator[Any]:
    """Decodes a few at a time, which is quicker than one by one."""
    for start in range(0, len(raws), _BATCH):
        batch = raws[start : start + _BATCH]
        yield from loads(msgspec.json.encode(batch)) if type(batch[0]) is msgspec.Raw else batch


def children_of(raw: Any) -> Any:
    """A list or an object whose values may be undecoded, or any other value."""
    if isinstance(raw, msgspec.Raw):
        try:
            return _outer(raw)
        except ValueError:
            return loads(raw)
    return raw


def first_of(raw: Any) -> dict[str, Any]:
    """The first entry of a list of objects. Anything else gives an empty one."""
    entries = children_of(raw)
    first = value_of(entries[0]) if isinstance(entries, list) and entries else None
    return first if isinstance(first, dict) else {}


def start_of(raw: Any) -> str:
    """The first characters of a value's JSON that are not white space. It decodes nothing."""
    text = raw if isinstance(raw, msgspec.Raw) else json_of(raw)
    return "".join(bytes(memoryview(text)[:4096]).decode(errors="replace").split())


def json_of(raw: Any) -> bytes:
    return bytes(raw) if isinstance(raw, msgspec.Raw) else json.dumps(raw).encode()


@contextmanager
def parsing(file: TextFile) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise CaptionDBError(
            f"{file} is nested too deeply, beyond what --max-nesting can allow. Flatten it."
        ) from None
    except ValueError as error:
        raise CaptionDBError(
            f"{file} is not valid JSON: {error}. Fix it, or download it again."
        ) from None
