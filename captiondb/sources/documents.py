"""JSON, decoded a value at a time, which takes a fraction of the memory."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.sources.text_file import TextFile

_BATCH = 64
_CHUNK = 1 << 18
_whole = msgspec.json.Decoder().decode
_outer = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode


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


def decoded_as(raw: Any, kind: Any) -> Any:
    """The value as that type, at the decoder's full speed, or None if it does not fit."""
    if isinstance(raw, msgspec.Raw):
        with suppress(ValueError):
            return msgspec.json.decode(raw, type=kind)
    return None


def is_flat(raw: Any, count: int) -> bool:
    """True only if a list of `count` objects has no further list or object in it."""
    if not isinstance(raw, msgspec.Raw):
        return False
    text = np.frombuffer(memoryview(raw), np.uint8)
    chunks = (text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK))
    # "[" and "{" differ in one bit.
    return bool(sum(np.count_nonzero(chunk | 0x20 == ord("{")) for chunk in chunks) == count + 1)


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
