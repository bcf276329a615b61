"""Plain files, Pillow and torchvision."""

import random
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from benchmarks.workloads import BATCH, SIZE, WORKERS, rows

AUGMENT = v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip(), v2.PILToTensor()])
OPTIONS = {"batch_size": BATCH, "num_workers": WORKERS, "persistent_workers": True}


class _Files(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        self._rows = rows(folder)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, str]:
        _, path, captions = self._rows[index]
        return AUGMENT(Image.open(path).convert("RGB")), random.choice(captions)


def build(folder: Path, raw: bool) -> DataLoader[Any]:
    return DataLoader(_Files(folder), shuffle=True, **OPTIONS)
