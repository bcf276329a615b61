"""JSON, decoded a piece at a time, which takes a fraction of the memory."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from captiondb.errors import CaptionDBError
from captiondb.sources.decoding import TextFile

_whole = msgspec.json.Decoder().decode
_outer = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode


def loads(text: bytes | str | msgspec.Raw) -> Any:
    """Also what only Python's own parser takes: NaN, half a surrogate pair, a tab in a string."""
    try:
        return _whole(text)
    except ValueError:
        return json.loads(bytes(text) if isinstance(text, msgspec.Raw) else text, strict=False)


def value_of(piece: Any) -> Any:
    return loads(piece) if isinstance(piece, msgspec.Raw) else piece


def pieces_of(piece: Any) -> Any:
    """A list or an object whose values may be undecoded, or any other value."""
    if isinstance(piece, msgspec.Raw):
        try:
            return _outer(piece)
        except ValueError:
            return loads(piece)
    return piece


def first_of(piece: Any) -> dict[str, Any]:
    """The first entry of a list of objects. Anything else gives an empty one."""
    entries = pieces_of(piece)
    first = value_of(entries[0]) if isinstance(entries, list) and entries else None
    return first if isinstance(first, dict) else {}


def read_document(file: TextFile) -> Any:
    with parsing(file):
        return pieces_of(msgspec.Raw(file.utf8()))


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
            f"{file} is not valid JSON: {error}. Mend it, or download it again."
        ) from None
