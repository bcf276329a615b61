"""Large arrays that never change, and that all worker processes read from one copy."""

from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.runtime.shared_memory import shared_block

_LEAST_BYTES = 1 << 18  # A smaller array is not worth the file descriptors.


class SharesArrays:
    """Its array attributes reach spawned workers as shared memory. Forked ones share them anyway.

    An array moves there when the first worker starts. Any other pickle holds the values.
    """

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_mapped"}
        if get_spawning_popen() is None:
            return state
        mapped: dict[str, _Mapped] = vars(self).setdefault("_mapped", {})
        for name, value in state.items():
            if name not in mapped and isinstance(value, np.ndarray) and value.nbytes > _LEAST_BYTES:
                mapped[name] = _Mapped(value)
                setattr(self, name, mapped[name].array)
        return state | mapped


class _Mapped:
    """A copy of an array in a mapping of its own, which unpickles as an array of that mapping.

    A `RawArray` would not do: its room is used again once its owner drops it, under any workers.
    """

    def __init__(self, values: NDArray[Any]) -> None:
        self._place = shared_block(values.nbytes), values.dtype, values.shape
        self.array = _array_in(*self._place)
        self.array[...] = values

    def __reduce__(self) -> tuple[Any, ...]:
        return _array_in, self._place


def _array_in(arena: Arena, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    return np.frombuffer(arena.buffer, dtype).reshape(shape)
