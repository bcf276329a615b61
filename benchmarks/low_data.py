"""What subsets, weights and pairs cost: to make, to hold, to hand to workers and to read.

python -m benchmarks.low_data COCO_ROOT LARGE_PHOTOS
"""

import multiprocessing
import os
import re
import statistics
import time
import tracemalloc
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from loguru import logger
from torch.utils.data import DataLoader, Dataset

from benchmarks import workloads
from benchmarks.contenders import ours
from benchmarks.measuring import seconds
from benchmarks.workloads import BATCH, SIZE, WORKERS
from captiondb import CaptionDataset, LmdbReader, Loader, RandomResizedCrop
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from captiondb.store.write.entry import plain_entry
from captiondb.store.write.outputs import open_output

_CLASSES, _HANDED_TO, _TURNS = 1000, 8, 15


def _labelled(folder: Path, count: int) -> Path:
    """COCO's captions and a label. The picture is one pixel, as making a view reads none."""
    path = folder / f"labelled-{count}.lmdb"
    if not path.exists():
        image = encode(np.zeros((1, 1, 3), np.uint8), ImageSettings(codec="raw"))
        labels = np.random.default_rng(0).zipf(1.3, count) % _CLASSES
        builder = open_output(path, replace=False, settings={})
        rows = zip(range(count), labels.tolist(), cycle(workloads.rows(folder)))
        for image_id, label, (_, _, captions) in rows:
            builder.append(plain_entry(image_id, image, captions, {"label": label}))
        builder.finish()
    return path


def _making(path: Path) -> None:
    """`benchmarks.calls` has the times."""
    reader = LmdbReader(path)
    reader[:10].subset(count=1, by="label")  # This loads the kernels.
    tracemalloc.start()
    view = reader.subset(100)
    held, most = (size / len(view) for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    print(f"subset(100): {held:.1f} bytes a record held, {most:.0f} at most while it is made")


class _WorkerCost(Dataset[tuple[float, float]]):
    """An item is a worker's private megabytes and CPU seconds, after it has read some records."""

    def __init__(self, reader: LmdbReader) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> tuple[float, float]:
        for number in range(1000):
            self._reader[number]
        own = re.findall(r"Private_Dirty:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())
        return int(own[0]) * 1024 / 1e6, time.process_time()


def _handing_over(path: Path) -> None:
    reader = LmdbReader(path)
    subset = reader.subset(100)
    views = {
        "the plain reader": reader,
        "subset": subset,
        "weighted": subset.weighted(np.arange(len(subset)) % 4 + 1),
        "pairs": subset.pairs(),
    }
    # Like spawn, forkserver pickles what it hands over. It need not import torch each time.
    multiprocessing.set_forkserver_preload(["benchmarks.low_data"])
    os.environ["PYTHONWARNINGS"] = "ignore::RuntimeWarning:runpy"  # that this module is preloaded
    for method in "fork", "forkserver":
        for name, view in views.items():
            costs = DataLoader(
                _WorkerCost(view), None, num_workers=_HANDED_TO, multiprocessing_context=method
            )
            memory, cpu = map(statistics.median, zip(*islice(costs, _HANDED_TO), strict=True))
            print(f"A worker, by {method}, of {name}: {memory:.1f} MB, {cpu:.2f} s")


def _epochs(folder: Path) -> None:
    """Each view's epoch is as long as the plain reader's, so that its start weighs the same."""
    reader = LmdbReader(ours.packed(folder, raw=False))
    views = {
        "the plain reader": reader,
        "subset": reader.subset(100),
        "subset(captions=1)": reader.subset(captions=1),
        "weighted": reader.weighted(np.arange(len(reader)) % 4 + 1),
        "pairs": reader.pairs()[: len(reader)],
    }
    crop = RandomResizedCrop(SIZE)
    loaders = {
        name: Loader(CaptionDataset(view, crop=crop, flip=0.5), BATCH, num_workers=WORKERS)
        for name, view in views.items()
    }
    jobs: dict[str, Callable[[], object]] = {
        name: partial(deque, loader, 0) for name, loader in loaders.items()
    }
    turns = [seconds(jobs, lambda: None, 1) for _ in range(1 + _TURNS)][1:]
    for name in views:
        rate = len(reader) / statistics.median(turn[name] for turn in turns)
        ratio = statistics.median(turn["the plain reader"] / turn[name] for turn in turns)
        print(f"An epoch of {name}: {rate:,.0f} images a second ({ratio:.2f}x)")


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    arguments = parser.parse_args()
    logger.disable("captiondb")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    folder = workloads.prepared("256", arguments)
    _making(_labelled(folder, arguments.records))
    _handing_over(_labelled(folder, arguments.records))
    _epochs(folder)


if __name__ == "__main__":
    main()
