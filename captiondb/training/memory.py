"""Memory for batches, used again once nothing refers to it."""

import weakref
from collections import deque

import numpy as np

from captiondb.images.encoded import Pixels

_SPARE = 4  # blocks


class Recycler:
    """The kernel zeroes each fresh block, and taking one back holds the GIL.

    A block returns only when the last array or tensor that views it is gone, so a batch that the
    user keeps never changes.
    """

    def __init__(self) -> None:
        self._lent: dict[int, tuple[weakref.ref[Pixels], Pixels]] = {}  # by the reference's id
        self._returned: deque[weakref.ref[Pixels]] = deque()

    def __call__(self, size: int) -> Pixels:
        block = self._spare(size)
        # Through a memoryview, so that views of `lent` refer to it and not straight to `block`.
        lent = np.frombuffer(block.data, np.uint8, size)
        # The callback must not be Python code: a Ctrl-C that landed in it would be swallowed.
        reference = weakref.ref(lent, self._returned.append)
        self._lent[id(reference)] = reference, block
        return lent

    def _spare(self, size: int) -> Pixels:
        while True:
            try:
                reference = self._returned.popleft()
            except IndexError:
                return np.empty(size, np.uint8)
            block = self._lent.pop(id(reference))[1]
            if size <= len(block) <= 2 * size and len(self._returned) < _SPARE:
                return block
