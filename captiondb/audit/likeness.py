"""Whether two pictures are the same, by their sketches.

The allowances grow with the pictures' detail. Resizing disturbs a busy photograph most, and it is
far from every other one. Drawings and pages of text are disturbed little, and differ little.
"""

import numpy as np
from numpy.typing import NDArray

from captiondb.images.perceptual import BRIGHTNESS, COLOUR, DETAIL, NEGATIVE, POSITIVE, SIDE
from captiondb.runtime.native import leaf

Sketch = NDArray[np.uint8]

_LEAST_LEVELS, _MOST_LEVELS, _COLOUR_LEVELS = 6, 32, 12
_COLOUR_BLUR = 1000  # levels, over the smaller picture's side
_DETAIL_PER_LEVEL = 4
_DETAIL_PER_PERCENT = 16
_BITS = np.array([byte.bit_count() for byte in range(256)])


@leaf
def are_alike(one: Sketch, other: Sketch) -> bool:
    detail = int(min(one[DETAIL], other[DETAIL]))
    levels = min(_LEAST_LEVELS + detail // _DETAIL_PER_LEVEL, _MOST_LEVELS)
    if _differ(one, other, BRIGHTNESS, COLOUR, levels):
        return False
    # JPEG keeps colour in blocks of 16 pixels, which in a small picture span several cells.
    levels = _COLOUR_BLUR // max(1, int(min(one[SIDE], other[SIDE])))
    if _differ(one, other, COLOUR, POSITIVE, min(max(levels, _COLOUR_LEVELS), _MOST_LEVELS)):
        return False
    # The signs see what the cells average away, such as other words in the same layout.
    same = opposed = 0
    for up in range(POSITIVE, NEGATIVE):
        down = up + NEGATIVE - POSITIVE
        same += _BITS[one[up] & other[up] | one[down] & other[down]]
        opposed += _BITS[one[up] & other[down] | one[down] & other[up]]
    return 100 * _DETAIL_PER_PERCENT * opposed <= detail * (same + opposed)


@leaf
def _differ(one: Sketch, other: Sketch, start: int, end: int, levels: int) -> bool:
    for cell in range(start, end):
        if abs(np.int64(one[cell]) - np.int64(other[cell])) > levels:
            return True
    return False
