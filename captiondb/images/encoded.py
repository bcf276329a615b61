"""How an image is held between its source and its pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Bytes = bytes | memoryview

TILED_PNG = "png-tiles"  # the codec of `images.lossless`

# What each EXIF orientation asks of the stored pixels, in order: mirror y, mirror x, transpose.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


class ImageFormat(NamedTuple):
    """What is known of an image without its bytes. Sizes are those of the upright picture."""

    codec: str  # "raw", `TILED_PNG`, or a file format in lower case
    height: int
    width: int
    original_size: tuple[int, int]  # before any resize
    orientation: int = 1  # the EXIF turn that the decoded pixels still need
    tiles: int = 0  # the length of the tile index that ends the bytes

    @property
    def stored_size(self) -> tuple[int, int]:
        """The size as the decoder gives it."""
        transposed = ORIENTATIONS[self.orientation][2]
        return (self.width, self.height) if transposed else (self.height, self.width)


class Encoded(NamedTuple):
    """An image as it is stored."""

    format: ImageFormat
    data: Bytes

    @property
    def file(self) -> memoryview:
        """The bytes without the tile index: an ordinary image file, unless the codec is raw."""
        return memoryview(self.data)[: len(self.data) - self.format.tiles]


@dataclass(frozen=True)
class Blobs:
    """Several byte strings end to end, as a kernel takes them."""

    data: NDArray[np.uint8]
    bounds: NDArray[np.int64]  # one more than there are strings

    @staticmethod
    def of(parts: Sequence[Bytes], into: NDArray[np.uint8] | None = None) -> "Blobs":
        """These, at the start of `into` if they fit there."""
        bounds = np.cumsum([0, *map(len, parts)])
        if into is None or len(into) < bounds[-1]:
            data = np.frombuffer(parts[0] if len(parts) == 1 else b"".join(parts), np.uint8)
            return Blobs(data, bounds)
        # Unlike a memoryview's, NumPy's copy releases the GIL.
        arrays = [np.frombuffer(part, np.uint8) for part in parts]
        return Blobs(np.concatenate(arrays, out=into[: bounds[-1]]), bounds)

    def views(self) -> list[memoryview]:
        data = self.data.data
        return [data[start:end] for start, end in pairwise(self.bounds.tolist())]

    def __getitem__(self, number: int) -> memoryview:
        return self.data.data[self.bounds[number] : self.bounds[number + 1]]


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """The pixels turned as the EXIF orientation asks, in contiguous memory."""
    if orientation == 1:
        return pixels
    import cv2  # Many times quicker than NumPy at moving three-byte pixels.

    mirror_y, mirror_x, transposed = ORIENTATIONS[orientation]
    if mirror_y or mirror_x:
        pixels = np.asarray(cv2.flip(pixels, -1 if mirror_y and mirror_x else int(mirror_x)))
    return np.asarray(cv2.transpose(pixels)) if transposed else pixels
