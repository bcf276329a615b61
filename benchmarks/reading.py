"""Opening as the file grows, memory over epochs, and reads from a cold disk.

python -m benchmarks.reading COCO_ROOT LARGE_PHOTOS
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lmdb
import numpy as np
from loguru import logger

import captiondb
from benchmarks import workloads
from benchmarks.contenders import ours
from benchmarks.measuring import drop_from_cache, private_megabytes, seconds
from benchmarks.workloads import BATCH
from captiondb.store.read.opening import open_store


def _open_and_read(warm_up: Path, path: Path) -> tuple[float, float]:
    """Milliseconds to open, and private megabytes after that and 2,000 reads."""
    captiondb.LmdbReader(warm_up)[0]
    memory, started = private_megabytes(), time.perf_counter()
    reader = captiondb.LmdbReader(path, percentage=99, by="@position")
    taken = time.perf_counter() - started
    for index in range(2000):
        reader[index]
    return 1000 * taken, private_megabytes() - memory


def _opening(folder: Path, warm_up: Path) -> None:
    rows, path = workloads.rows(folder), folder / "grown.lmdb"
    for times in (1, 10):
        captiondb.pack(((i, *row[1:]) for i, row in enumerate(rows * times)), path, overwrite=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            taken, memory = fresh.submit(_open_and_read, warm_up, path).result()
        print(f"{times * len(rows):,} records: {taken:.2f} ms to open, {memory:.1f} MB to read")
    path.unlink()


def _epochs(folder: Path) -> None:
    loader, readings = ours.build(folder, workloads.JOBS["original"]), []
    for _ in range(20):
        readings.append(max(private_megabytes() for _ in loader))
    print("Peak private MB in each of 20 epochs:", *(f"{reading:.0f}" for reading in readings))


def _cold(folder: Path) -> None:
    """Both read every image's bytes in one random order, on one thread, and decode none."""
    packed, plain, rows = (
        ours.packed(folder, raw=False),
        folder / "plain.lmdb",
        workloads.rows(folder),
    )
    with (
        lmdb.open(str(plain), 1 << 40, subdir=False, lock=False) as out,
        out.begin(write=True) as writing,
    ):
        for number, (_, path, _) in enumerate(rows):
            writing.put(b"%d" % number, path.read_bytes())
    order = np.random.default_rng(0).permutation(len(rows)).tolist()

    def read_ours() -> None:
        store = open_store(packed)
        ahead = store.headers(order[:BATCH])
        for start in range(BATCH, len(order) + BATCH, BATCH):
            headers, ahead = (
                ahead,
                store.headers(order[start : start + BATCH]) if start < len(order) else [],
            )
            store.images(headers)

    def read_plain(readahead: bool) -> None:
        options = {"subdir": False, "readonly": True, "lock": False, "readahead": readahead}
        with lmdb.open(str(plain), **options) as environment, environment.begin() as transaction:
            for number in order:
                transaction.get(b"%d" % number)

    jobs = {
        "captiondb": read_ours,
        "plain LMDB, as VirTex opens it": lambda: read_plain(False),
        "plain LMDB with readahead": lambda: read_plain(True),
    }
    times = seconds(jobs, lambda: drop_from_cache(packed, plain))
    for name, taken in times.items():
        print(
            f"Cold, {name}: {len(rows) / taken:,.0f}/s, {taken / times['captiondb']:.1f}x our time"
        )
    plain.unlink()


def main() -> None:
    logger.disable("captiondb")
    arguments = workloads.argument_parser(__doc__).parse_args()
    original, small = (workloads.prepared(name, arguments) for name in ("original", "256"))
    _cold(original)
    _opening(small, ours.packed(small, raw=False))
    _epochs(small)


if __name__ == "__main__":
    main()
