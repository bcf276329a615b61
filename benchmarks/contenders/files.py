"""Plain files, Pillow and torchvision."""

import random
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from benchmarks.workloads import BATCH, SIZE, WORKERS, Job, Recipe, rows

OPTIONS = {"batch_size": BATCH, "num_workers": WORKERS, "persistent_workers": True}


def transform(recipe: Recipe) -> v2.Compose:
    kind = v2.InterpolationMode.BICUBIC if recipe.bicubic else v2.InterpolationMode.BILINEAR
    crop = v2.RandomResizedCrop(SIZE, recipe.scale, interpolation=kind)
    return v2.Compose([crop, v2.RandomHorizontalFlip(recipe.flip), v2.PILToTensor()])


class _Files(Dataset[Any]):
    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self._rows, self._transform = rows(folder), transform(recipe)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, str]:
        _, path, captions = self._rows[index]
        return self._transform(Image.open(path).convert("RGB")), random.choice(captions)


def build(folder: Path, job: Job) -> DataLoader[Any]:
    return DataLoader(_Files(folder, job.recipe), shuffle=True, **OPTIONS)
