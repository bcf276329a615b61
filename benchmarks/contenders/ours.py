"""captiondb, with its defaults."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

import captiondb
from benchmarks.workloads import BATCH, JITTER, RANDAUGMENT, SIGMA, SIZE, WORKERS, Job, Recipe


def packed(folder: Path, raw: bool) -> Path:
    path = folder / ("raw.lmdb" if raw else "auto.lmdb")
    if not path.exists():
        # The other tools ignore EXIF orientation.
        settings = {"images": folder / "images", "codec": "raw" if raw else "auto", "exif": False}
        captiondb.pack(folder / "captions.json", path, **settings)
    return path


def _crop(recipe: Recipe) -> captiondb.RandomResizedCrop:
    interpolation = "bicubic" if recipe.bicubic else "bilinear"
    return captiondb.RandomResizedCrop(SIZE, scale=recipe.scale, interpolation=interpolation)


def _steps(recipe: Recipe) -> list[Any]:
    steps = [
        recipe.jitter and captiondb.ColorJitter(*JITTER, p=recipe.jitter),
        recipe.grayscale and captiondb.RandomGrayscale(recipe.grayscale),
        recipe.blur and captiondb.GaussianBlur(SIGMA, recipe.blur),
        recipe.randaugment and captiondb.RandAugment(*RANDAUGMENT),
    ]
    return list(filter(None, steps))


def dataset(folder: Path, job: Job) -> captiondb.CaptionDataset:
    reader, recipe = captiondb.LmdbReader(packed(folder, job.raw)), job.recipe
    if not recipe.has_steps:  # A baseline may have no `augment`.
        return captiondb.CaptionDataset(reader, crop=_crop(recipe), flip=recipe.flip)
    views = {"image": recipe} | {f"view{n}": view for n, view in enumerate(recipe.more_views)}
    return captiondb.CaptionDataset(
        reader,
        crop={name: _crop(view) for name, view in views.items()},
        flip={name: view.flip for name, view in views.items()},
        augment={name: _steps(view) for name, view in views.items()},
    )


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
