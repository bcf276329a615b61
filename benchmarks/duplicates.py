"""How the search for duplicates grows with the number of pictures, and how fast they are hashed.

python -m benchmarks.duplicates [FILE]
"""

import sys
import time
from functools import partial

import numpy as np

from benchmarks.measuring import seconds
from captiondb.audit.duplicates import find_duplicates
from captiondb.audit.neighbours import Appearances, originals
from captiondb.images.perceptual import DETAIL, SKETCH_BYTES
from captiondb.store.read.opening import open_store

SIZES = 100_000, 300_000, 1_000_000


def made_up(count: int, placeholders: float) -> tuple[Appearances, np.ndarray]:
    """Random looks and each one's original. A tenth are copies, with up to five bits changed.

    A share of all are near copies of the first, each with pixels of its own.
    """
    rng = np.random.default_rng(count)
    digests, hashes = rng.integers(-(2**63), 2**63, (2, count))
    hashes |= -(2**63)
    sketches = rng.integers(0, 256, (count, SKETCH_BYTES), np.uint8)
    sketches[:, DETAIL] = 80
    sketches[:, -128:] = ~sketches[:, -256:-128]  # No coefficient has both signs.
    crowd, copies = int(count * placeholders), count // 10
    first = count - crowd - copies
    truth = np.concatenate([np.arange(first), rng.integers(0, first, copies), np.zeros(crowd, int)])
    hashes[first:], sketches[first:] = hashes[truth[first:]], sketches[truth[first:]]
    for _ in range(5):
        hashes[first:] ^= 1 << rng.integers(0, 63, count - first)
    return Appearances(digests, hashes, sketches), truth


def search(placeholders: float) -> None:
    jobs = {}
    for count in SIZES:
        looks, truth = made_up(count, placeholders)
        jobs[f"{count:,}"] = job = partial(originals, looks, lambda: None)
        assert np.array_equal(job(), truth)
    times = seconds(jobs, lambda: None, rounds=5)
    figures = ", ".join(f"{name} in {taken:.2f} s" for name, taken in times.items())
    least, *_, most = times.values()
    print(f"{placeholders:.0%} placeholders: {figures}: {most / least:.1f} times as long")


def main() -> None:
    search(0)
    search(0.5)
    for file in sys.argv[1:]:
        store, started = open_store(file), time.perf_counter()
        find_duplicates(store)
        print(f"{store.name}: {store.count / (time.perf_counter() - started):,.0f} images a second")


if __name__ == "__main__":
    main()
