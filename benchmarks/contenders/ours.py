"""captiondb, with its defaults."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

import captiondb
from benchmarks.workloads import BATCH, SIZE, WORKERS


def packed(folder: Path, raw: bool) -> Path:
    path = folder / ("raw.lmdb" if raw else "auto.lmdb")
    if not path.exists():
        # The other tools ignore EXIF orientation.
        settings = {"images": folder / "images", "codec": "raw" if raw else "auto", "exif": False}
        captiondb.pack(folder / "captions.json", path, **settings)
    return path


def dataset(folder: Path, raw: bool) -> captiondb.CaptionDataset:
    reader = captiondb.LmdbReader(packed(folder, raw))
    return captiondb.CaptionDataset(reader, crop=captiondb.RandomResizedCrop(SIZE), flip=0.5)


def build(folder: Path, raw: bool) -> captiondb.Loader:
    return captiondb.Loader(dataset(folder, raw), BATCH, num_workers=WORKERS)


class Stock:
    """PyTorch's own DataLoader."""

    def __init__(self, folder: Path, raw: bool) -> None:
        self._dataset, self._epochs = dataset(folder, raw), count()
        self._loader = DataLoader(
            self._dataset, BATCH, num_workers=WORKERS, persistent_workers=True
        )

    def __iter__(self) -> Iterator[Any]:
        self._dataset.set_epoch(next(self._epochs))
        return iter(self._loader)
