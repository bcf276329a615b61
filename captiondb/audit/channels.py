"""The mean and standard deviation of each colour channel, from exact sums."""

import math
from typing import Any

import numpy as np

from captiondb.images.decode import decode_stored
from captiondb.images.encoded import Encoded, Pixels
from captiondb.runtime.native import array, kernel


def channel_sums(image: Encoded) -> list[int]:
    """The number of pixels, the sums of R, G and B, and the sums of their squares."""
    return list(_sums(np.ascontiguousarray(decode_stored(image)).reshape(-1)))


def moments(sums: list[int]) -> dict[str, list[float]] | None:
    """Of values from 0 to 1, given the total of `channel_sums`. None if there is no pixel."""
    count, plain, squared = sums[0], sums[1:4], sums[4:]
    if not count:
        return None
    return {
        "mean": [total / (255 * count) for total in plain],
        "std": [
            math.sqrt(count * squares - total**2) / (255 * count)
            for total, squares in zip(plain, squared, strict=True)
        ],
    }


@kernel(array("uint8"))
def _sums(values: Pixels) -> tuple[Any, ...]:
    count = len(values) // 3
    r = g = b = rr = gg = bb = np.int64(0)
    for i in range(count):
        red, green = np.int64(values[3 * i]), np.int64(values[3 * i + 1])
        blue = np.int64(values[3 * i + 2])
        r, g, b = r + red, g + green, b + blue
        rr, gg, bb = rr + red * red, gg + green * green, bb + blue * blue
    return count, r, g, b, rr, gg, bb
