"""A home-made LMDB in VirTex's style: pickled arrays, and OpenCV's resize without antialiasing."""

import pickle
import random
from pathlib import Path
from typing import Any

import cv2
import lmdb
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import RandomResizedCrop

from benchmarks.contenders.files import OPTIONS
from benchmarks.workloads import SIZE, WORKERS, Job, rows


class _Decoded(Dataset[Any]):
    def __init__(self, folder: Path) -> None:
        self._rows = rows(folder)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        image_id, path, captions = self._rows[index]
        return image_id, cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB), captions


def write(folder: Path, path: Path) -> None:
    """DataLoader workers decode, and the main process pickles and commits sixteen at a time."""
    batches = DataLoader(_Decoded(folder), batch_size=16, num_workers=WORKERS, collate_fn=list)
    with lmdb.open(
        str(path), map_size=1 << 40, subdir=False, meminit=False, lock=False
    ) as environment:
        for number, batch in enumerate(batches):
            with environment.begin(write=True) as transaction:
                for key, record in enumerate(batch, 16 * number):
                    transaction.put(b"%d" % key, pickle.dumps(record, protocol=-1))


class _Pickles(Dataset[Any]):
    def __init__(self, path: Path) -> None:
        self._environment = lmdb.open(
            str(path), subdir=False, readonly=True, lock=False, readahead=False
        )

    def __len__(self) -> int:
        return int(self._environment.stat()["entries"])

    def __getitem__(self, index: int) -> tuple[Any, str]:
        with self._environment.begin(buffers=True) as transaction:
            _, image, captions = pickle.loads(transaction.get(b"%d" % index))
        planes = torch.from_numpy(image).permute(2, 0, 1)
        top, left, height, width = RandomResizedCrop.get_params(planes, (0.08, 1), (3 / 4, 4 / 3))
        image = cv2.resize(image[top : top + height, left : left + width], (SIZE, SIZE))
        if random.random() < 0.5:
            image = cv2.flip(image, 1)
        return torch.from_numpy(image).permute(2, 0, 1), random.choice(captions)


def build(folder: Path, job: Job) -> DataLoader[Any]:
    cv2.setNumThreads(0)
    path = folder / "virtex.lmdb"
    if not path.exists():
        write(folder, folder / "virtex.new")
        (folder / "virtex.new").rename(path)
    return DataLoader(_Pickles(path), shuffle=True, **OPTIONS)
