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
        self._spare: deque[Pixels] = deque(maxlen=_SPARE)

    def __call__(self, size: int) -> Pixels:
        try:
            block = self._spare.popleft()
        except IndexError:
            block = None
        if block is None or not size <= len(block) <= 2 * size:
            block = np.empty(size, np.uint8)
        # Through a memoryview, so that views of `lent` refer to it and not straight to `block`.
        lent = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lent, self._spare.append, block).atexit = False
        return lent
