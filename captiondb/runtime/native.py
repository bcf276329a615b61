"""How functions are compiled by Numba: kernels, which Python calls, and the helpers that they call.

Importing a kernel compiles nothing. Numba checks no bounds, so each kernel checks what it is given;
`NUMBA_BOUNDSCHECK=1` turns the checks on, which is how the fuzz tests see a stray access.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core import compiler_lock
from numba.extending import register_jitable
from numpy.typing import NDArray

from captiondb.runtime.kernel_cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = NDArray[np.int64]

INT, WORD = types.int64, types.uint64
# In a kernel, `int(x)` keeps the type of a narrow or unsigned integer. This always gives 64 bits.
signed = cast(Callable[[Any], int], np.int64)

_HELPER = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_kernels: list["_Kernel"] = []


class _Kernel:
    """A function of one signature, loaded from the cache or compiled when it is first needed."""

    def __init__(
        self, arguments: tuple[Any, ...], on_demand: bool, function: Callable[..., Any]
    ) -> None:
        update_wrapper(self, function)
        self._arguments, self._function = arguments, function
        self._compiled: Callable[..., Any] | None = None
        if not on_demand:
            _kernels.append(self)

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self.compile())(*arguments)

    def compile(self) -> Callable[..., Any]:
        if self._compiled is None:
            options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
            with _compiling():
                dispatcher = numba.njit(**options)(self._function)
                KernelCache(self._function, self._arguments).compile(dispatcher)
            dispatcher.disable_compile()
            self._compiled = dispatcher
        return self._compiled


@contextmanager
def _compiling() -> Iterator[None]:
    """Kernels are partly machine instructions, so `NUMBA_DISABLE_JIT` cannot apply to them."""
    # Numba's lock comes before the cache's: two threads must not each hold one of the two.
    with compiler_lock.global_compiler_lock:
        numba.config.reload_config()
        disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = disabled


def array(dtype: str, dimensions: int = 1, *, writable: bool = False) -> Any:
    """The Numba type of a contiguous array."""
    return types.Array(getattr(types, dtype), dimensions, "C", readonly=not writable)


def kernel(*arguments: Any, on_demand: bool = False) -> Callable[[Function], Function]:
    """A function that Python calls with arguments of these types. It runs without the GIL.

    `compile_kernels` leaves out one that is `on_demand`, so its first call compiles it.
    """
    return cast(Callable[[Function], Function], partial(_Kernel, arguments, on_demand))


def compile_kernels() -> None:
    """Make ready every kernel that has been imported, so that forked workers inherit the code."""
    for imported in _kernels:
        imported.compile()


def helper(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, register_jitable(**_HELPER)(function))


def leaf(function: Function) -> Function:
    """A helper in an inner loop. It may not allocate, and so counts no references."""
    return cast(Function, register_jitable(_nrt=False, forceinline=True, **_HELPER)(function))


@leaf
def little_endian(data: NDArray[np.uint8], at: int, size: int) -> int:
    """The number in `size` bytes from `at`."""
    value = 0
    for byte in range(size):
        value |= signed(data[np.uint64(at + byte)]) << 8 * byte
    return value
