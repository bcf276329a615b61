"""Numba plumbing: how kernels are compiled, and the few memory operations that it lacks.

Numba checks no bounds, so each kernel checks what it is given. With `NUMBA_BOUNDSCHECK=1` the
operations here check as indexing does, which is how the fuzz tests see a stray access.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from xxhash import xxh32_hexdigest

Function = TypeVar("Function", bound=Callable[..., Any])

INT, WORD = types.int64, types.uint64
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def array(dtype: str, dimensions: int = 1, *, writable: bool = False) -> Any:
    """The Numba type of a contiguous array."""
    return types.Array(getattr(types, dtype), dimensions, "C", readonly=not writable)


def kernel(*arguments: Any) -> Callable[[Function], Function]:
    """Compile at import, to run without the GIL. Forked workers then inherit the machine code."""

    def compile_now(function: Function) -> Function:
        # Numba renews its cache when the kernel's own file changes, but not for its helpers'.
        function.__qualname__ += _sources_digest(Path(function.__code__.co_filename).parent)
        options = {"nogil": True, "error_model": "numpy"}
        try:
            compiled = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # There is no writable folder for the cache.
            compiled = numba.njit(**options)(function)
        compiled.compile(arguments)
        compiled.disable_compile()
        return cast(Function, compiled)

    return compile_now


@cache
def _sources_digest(folder: Path) -> str:
    """Of this module, and of those in a folder that hold compiled code."""
    sources = (path.read_bytes() for path in sorted(folder.glob("*.py")))
    compiled = [source for source in sources if b"captiondb.runtime.native" in source]
    return xxh32_hexdigest(b"".join([Path(__file__).read_bytes(), *compiled]))


def helper(function: Function) -> Function:
    """A function that only kernels call."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**options)(function))


def leaf(function: Function) -> Function:
    """A helper in an inner loop. It may not allocate, and so counts no references."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(_nrt=False, forceinline=True, **options)(function))


class Memory:
    """A flat array inside an intrinsic, read and written at any element and without alignment."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context, self._builder = context, builder
        self._array = context.make_array(array_type)(context, builder, value)
        self._item_size = array_type.dtype.bitwidth // 8

    def load(self, at: Any, kind: Any) -> Any:
        return self._builder.load(self._pointer(at, kind), align=1)

    def store(self, at: Any, value: Any) -> None:
        self._builder.store(value, self._pointer(at, value.type), align=1)

    def _pointer(self, at: Any, kind: Any) -> Any:
        builder = self._builder
        if self._context.enable_boundscheck:
            last = builder.add(at, I64(self._context.get_abi_sizeof(kind) // self._item_size - 1))
            for index in (at, last):
                cgutils.do_boundscheck(self._context, builder, index, self._array.nitems)
        return builder.bitcast(builder.gep(self._array.data, [at]), kind.as_pointer())


@intrinsic
def load_word(typing_context: Any, data: Any, at: Any) -> Any:
    """Eight bytes of `data` as a big-endian number."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bswap(Memory(context, builder, data, values[0]).load(values[1], I64))

    return types.uint64(data, INT), generate


@intrinsic
def store_word(typing_context: Any, data: Any, at: Any, word: Any) -> Any:
    """The inverse of `load_word`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        Memory(context, builder, data, values[0]).store(values[1], builder.bswap(values[2]))

    return types.void(data, INT, types.uint64), generate
