"""XXH3 for kernels, and for many short values at once."""

import ctypes
import inspect
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from captiondb.runtime import simd
from captiondb.runtime.native import INT, WORD, Ints, array, kernel, leaf
from captiondb.runtime.simd import Memory, Register

Words = NDArray[np.uint64]

_LIBRARY = ctypes.CDLL(inspect.getfile(inspect.getmodule(xxh3_64_intdigest)))  # type: ignore[arg-type]
_LONGEST_NUMBER = 20  # characters


def _python_xxh3(address: int, length: int, seed: int) -> int:
    return xxh3_64_intdigest(ctypes.string_at(address, length), seed)


def _find_xxh3() -> Any:
    """The C function in xxhash's extension module, in the form that suits this CPU if it has one.

    The package does not promise to export it. Without it, hashing takes the GIL and is slower.
    """
    for name in ("XXH3_64bits_withSeed_dispatch", "XXH3_64bits_withSeed"):
        if hasattr(_LIBRARY, name):
            return getattr(_LIBRARY, name)
    signature = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint64)
    return signature(_python_xxh3)


# Cached kernels link to these names as they load, which is never before this module is imported.
_XXH3, _XXH3_128 = _find_xxh3(), getattr(_LIBRARY, "XXH3_128bits", None)
binding.add_symbol("captiondb_xxh3", ctypes.cast(_XXH3, ctypes.c_void_p).value)
binding.add_symbol("captiondb_xxh3_128", ctypes.cast(_XXH3_128 or _XXH3, ctypes.c_void_p).value)
xxh3 = types.ExternalFunction("captiondb_xxh3", WORD(types.intp, INT, WORD))


@simd.generated
def _store_xxh3_128(out: Memory, at: Register, start: Register, length: Register) -> None:
    """Its high word and then its low one. Numba cannot call a function that returns a struct."""
    signature = ir.FunctionType(ir.LiteralStructType([simd.I64] * 2), [simd.I64] * 2)
    function = cgutils.get_or_insert_function(at.builder.module, signature, "captiondb_xxh3_128")
    words = at.apply("call", function, [start.ir, length.ir])
    for place, word in enumerate((1, 0)):
        out.store(at + place, words.apply("extract_value", words.ir, word))


@leaf
def address(values: Any) -> Any:
    return np.intp(values.ctypes.data)


def row_hashes(rows: NDArray[Any], seeds: Words | None = None) -> Words:
    """The XXH3-64 of the bytes of each of an array's elements."""
    table = np.ascontiguousarray(rows).view(np.uint8).reshape(len(rows), rows.itemsize)
    return _row_hashes(table, np.zeros(len(rows), np.uint64) if seeds is None else seeds)


@kernel(array("uint8", 2), array("uint64"))
def _row_hashes(table: NDArray[np.uint8], seeds: Words) -> Words:
    hashes, width = np.empty(min(len(table), len(seeds)), np.uint64), table.shape[1]
    for row in range(len(hashes)):
        hashes[row] = xxh3(address(table) + row * width, width, seeds[row])
    return hashes


def number_digests(numbers: Ints) -> NDArray[np.bytes_]:
    """The XXH3-128 of each number's decimal text."""
    if _XXH3_128 and len(numbers):
        digests = _number_digests(numbers).astype(">u8").view("S16")
        # It returns a struct, and on an unusual CPU that may not come in two registers.
        if digests[:1].tobytes() == xxh3_128_digest(b"%d" % numbers[0]):
            return digests
    texts = (b"%d " * len(numbers) % tuple(numbers.tolist())).split()
    return np.frombuffer(b"".join(map(xxh3_128_digest, texts)), "S16")


@kernel(array("int64"))
def _number_digests(numbers: Ints) -> Words:
    digests, text = np.empty(2 * len(numbers), np.uint64), np.empty(_LONGEST_NUMBER, np.uint8)
    for row in range(len(numbers)):
        rest, at = np.uint64(abs(numbers[row])), _LONGEST_NUMBER
        while rest or at == _LONGEST_NUMBER:
            at -= 1
            text[at], rest = np.uint64(ord("0")) + rest % np.uint64(10), rest // np.uint64(10)
        if numbers[row] < 0:
            at -= 1
            text[at] = ord("-")
        _store_xxh3_128(digests, 2 * row, address(text) + at, _LONGEST_NUMBER - at)
    return digests
