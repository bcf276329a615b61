"""Reading the files that VirTex writes, without running the code that their pickles name."""

import io
import pickle
import pickletools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128

from captiondb.errors import CaptionDBError
from captiondb.images.encoded import Pixels
from captiondb.store.base import DamagedRecord, ImageId, RecordHeader, Store, raw_header
from captiondb.store.read.handle import Handle
from captiondb.store.tree import MAIN

_SAMPLED = 8  # records that stand for the whole in the fingerprint


class VirtexStore(Store):
    """Keys `b"0"`, `b"1"`, ..., each a pickled `(image_id, RGB uint8 array, captions)`."""

    scan_size = 64  # Each holds its pixels.
    has_id_index = False

    def __init__(self, name: str, handle: Handle) -> None:
        self.name, self.path, self._handle = name, str(Path(name).resolve()), handle
        self.count = handle.tree.tables[MAIN].entries
        sampled = sorted({(self.count - 1) * i // (_SAMPLED - 1) for i in range(_SAMPLED)})
        self._recognise(sampled)
        digest = xxh3_128(f"{self.count} {handle.size}".encode())
        for position in sampled:
            digest.update(self._value(position))
        self.fingerprint = digest.hexdigest()

    def _recognise(self, positions: list[int]) -> None:
        """One valid record is enough: the others may be damaged."""
        reasons = []
        for position in positions:
            try:
                self.header(position)
                return
            except DamagedRecord as error:
                reasons.append(error.reason)
        raise CaptionDBError(
            f"{self.name} is an LMDB file with numbered keys, but not VirTex's or captiondb's. "
            f"In its first record, {reasons[0]}. Read it with its own tool and give the records "
            "to captiondb.pack."
        )

    def _value(self, position: int) -> bytes:
        tree = self._handle.tree
        found = tree.find(MAIN, b"%d" % position)
        value = tree.read(*found)
        self._handle.check()
        if len(value) < found[1]:
            raise self.damaged(position, "LMDB's tree does not lead to it")
        return value

    def headers(
        self, positions: Sequence[int], *, images: bool = True, extras: bool = False
    ) -> list[RecordHeader]:
        return [self._header(position) for position in positions]

    def _header(self, position: int) -> RecordHeader:
        value = self._value(position)
        if not value:
            raise self.damaged(position, "the value is missing")
        try:
            image_id, pixels, captions = _load(value)
        except Exception as error:  # A pickle can raise almost anything, MemoryError included.
            reason = "the value is not a pickle of (image_id, RGB uint8 array, captions)"
            raise self.damaged(position, f"{reason}: {error or type(error).__name__}") from None
        return raw_header(position, image_id, captions, pixels)

    def info(self) -> dict[str, Any]:
        return {
            "path": self.name,
            "format": "virtex",
            "count": self.count,
            "size": self._handle.size,
            "settings": {"codec": "raw"},
            "extra_fields": {},
            "fingerprint": self.fingerprint,
            "metadata": {},
        }


class _Inert:
    """Stands in for a NumPy object, and only remembers what it was to be made from.

    NumPy's own constructors crash the process on a crafted dtype.
    """

    state: Any = None

    def __init__(self, kind: str, *arguments: Any) -> None:
        self.kind, self.arguments = kind, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_NUMPY = {("numpy", "ndarray"), ("numpy", "dtype")} | {
    (f"numpy.{core}.{module}", name)
    for core in ("core", "_core")
    for module, name in (
        ("multiarray", "_reconstruct"),
        ("multiarray", "scalar"),
        ("numeric", "_frombuffer"),
    )
}


class _Unpickler(pickle.Unpickler):
    """Gives `_Inert` objects for NumPy's, and refuses every other class."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _NUMPY:
            return lambda *arguments: _Inert(name, *arguments)
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, encoding: str.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _load(value: bytes) -> tuple[ImageId, Pixels, list[str]]:
    # Unpickling allocates what a length or a memo number asks for, before it checks either.
    for opcode, number, _ in pickletools.genops(value):
        if isinstance(number, int) and number > len(value) and opcode.name.endswith("PUT"):
            raise ValueError("it is malformed")
    item = _Unpickler(io.BytesIO(value)).load()
    if not isinstance(item, tuple | list) or len(item) != 3:
        raise ValueError(f"it holds a {type(item).__name__}")
    image_id, image, captions = _plain(item[0]), item[1], item[2]
    if type(image_id) not in (int, str):
        raise ValueError(f"its id is a {type(image_id).__name__}")
    if not isinstance(captions, list | tuple):
        raise ValueError(f"its captions are a {type(captions).__name__}")
    captions = [_plain(caption) for caption in captions]
    if not all(isinstance(caption, str) for caption in captions):
        raise ValueError("its captions are not all text")
    return image_id, _pixels(image), captions


def _plain(value: Any) -> Any:
    """A NumPy integer or string as Python's."""
    if not (isinstance(value, _Inert) and value.kind == "scalar"):
        return value
    dtype, data = value.arguments
    code, big = dtype.arguments[0], dtype.state[1] == ">"
    if code[0] in "iu":
        return int.from_bytes(data, "big" if big else "little", signed=code[0] == "i")
    return data.decode("utf-32-be" if big else "utf-32-le") if code[0] == "U" else value


def _pixels(image: Any) -> Pixels:
    kind = image.kind if isinstance(image, _Inert) else type(image).__name__
    axes: list[Any] = []
    if kind == "_frombuffer":
        data, dtype, shape, order, *axes = image.arguments
    elif kind == "_reconstruct":
        _, shape, dtype, fortran, data = image.state
        order = "F" if fortran else "C"
    else:
        raise ValueError(f"its image is a {kind}")
    if dtype.arguments[0] != "u1":
        raise ValueError(f"its image has dtype {dtype.arguments[0]!r}")
    pixels = np.frombuffer(data, np.uint8).reshape(shape, order="F" if order == "F" else "C")
    if order == "K":
        pixels = pixels.transpose(axes[0])
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise ValueError(f"its image has shape {pixels.shape}")
    return np.ascontiguousarray(pixels)
