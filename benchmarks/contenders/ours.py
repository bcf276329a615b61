"""captiondb, with its defaults."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

import captiondb
from benchmarks.workloads import BATCH, SIZE, WORKERS, Job


def packed(folder: Path, raw: bool) -> Path:
    path = folder / ("raw.lmdb" if raw else "auto.lmdb")
    if not path.exists():
        # The other tools ignore EXIF orientation.
        settings = {"images": folder / "images", "codec": "raw" if raw else "auto", "exif": False}
        captiondb.pack(folder / "captions.json", path, **settings)
    return path


def dataset(folder: Path, job: Job) -> captiondb.CaptionDataset:
    reader, recipe = captiondb.LmdbReader(packed(folder, job.raw)), job.recipe
    interpolation = "bicubic" if recipe.bicubic else "bilinear"
    crop = captiondb.RandomResizedCrop(SIZE, scale=recipe.scale, interpolation=interpolation)
    return captiondb.CaptionDataset(reader, crop=crop, flip=recipe.flip)


def build(folder: Path, job: Job) -> captiondb.Loader:
    return captiondb.Loader(dataset(folder, job), BATCH, num_workers=WORKERS)


class Stock:
    """PyTorch's own DataLoader."""

    def __init__(self, folder: Path, job: Job) -> None:
        self._dataset, self._epochs = dataset(folder, job), count()
        self._loader = DataLoader(
            self._dataset, BATCH, num_workers=WORKERS, persistent_workers=True
        )

    def __iter__(self) -> Iterator[Any]:
        self._dataset.set_epoch(next(self._epochs))
        return iter(self._loader)
