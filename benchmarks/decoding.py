"""Microseconds to decode a whole image on one core, beside libjpeg-turbo.

python -m benchmarks.decoding COCO_ROOT LARGE_PHOTOS
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import simplejpeg

from benchmarks import workloads
from benchmarks.workloads import WORKLOADS
from captiondb.images.decode import decode_stored
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings

_IMAGES = {"original": 100, "256": 100, "large": 12}
_ROUNDS = 9


def _microseconds(decode: Callable[[Any], object], images: list[Any]) -> float:
    started = time.thread_time()
    for image in images:
        decode(image)
    return (time.thread_time() - started) / len(images) * 1e6


def main() -> None:
    arguments = workloads.argument_parser(__doc__).parse_args()
    turbo = partial(simplejpeg.decode_jpeg, fastdct=False, fastupsample=False)
    print(f"{'':34}{'captiondb':>10}{'libjpeg-turbo':>15}   ratio (least to most)")
    for name, count in _IMAGES.items():
        rows = workloads.rows(workloads.prepared(name, arguments))[:count]
        files = [path.read_bytes() for _, path, _ in rows]
        images = [encode(file, ImageSettings()) for file in files]
        if not all(map(np.array_equal, map(decode_stored, images), map(turbo, files))):
            raise SystemExit("The two decoders' pixels differ.")
        rounds = [
            (_microseconds(decode_stored, images), _microseconds(turbo, files))
            for _ in range(_ROUNDS)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratios = [b / a for a, b in rounds]
        print(
            f"{WORKLOADS[name].title:34}{ours:10,.0f}{theirs:15,.0f}   "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
