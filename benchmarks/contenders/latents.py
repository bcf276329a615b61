"""Shuffled epochs of latents and embeddings. Each tool runs in a process of its own.

For each line of input it runs an epoch, and answers with its samples a second.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

BATCH, WORKERS = 32, 2
SHAPES = {"latent": (4, 64, 64), "embedding": (77, 768)}
_OPTIONS: dict[str, Any] = {"batch_size": BATCH, "num_workers": WORKERS, "persistent_workers": True}


def values(number: int) -> dict[str, Any]:
    """Noise, as no tool compresses."""
    rng = np.random.default_rng(number)
    return {
        name: rng.integers(0, 0x3C00, shape, np.uint16).view(np.float16)
        for name, shape in SHAPES.items()
    }


def _tensors(number: int) -> dict[str, Any]:
    return {name: torch.from_numpy(array) for name, array in values(number).items()}


class _NpzFiles(Dataset[dict[str, Any]]):
    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self._count = folder, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> dict[str, Any]:
        with np.load(self._folder / f"{number}.npz") as file:
            return {name: torch.from_numpy(file[name]) for name in SHAPES}


def npz(folder: Path, count: int) -> Any:
    """One uncompressed file for each image, as sd-scripts caches them."""
    (files := folder / "npz").mkdir(exist_ok=True)
    if not (files / f"{count - 1}.npz").exists():
        for number in range(count):
            np.savez(files / f"{number}.npz", **values(number))
    return DataLoader(_NpzFiles(files, count), shuffle=True, **_OPTIONS)


def litdata(folder: Path, count: int) -> Any:
    import litdata

    if not (folder / "litdata/index.json").exists():
        chunks = str(folder / "litdata")
        litdata.optimize(_tensors, list(range(count)), chunks, chunk_bytes="64MB", num_workers=1)
    dataset = litdata.StreamingDataset(str(folder / "litdata"), shuffle=True)
    return litdata.StreamingDataLoader(dataset, **_OPTIONS)


def ours(folder: Path, count: int) -> Any:
    from captiondb import CaptionDataset, LmdbReader, Loader

    reader = LmdbReader(folder / "images.lmdb").join(folder / "latents.lmdb")
    return Loader(CaptionDataset(reader, image=False, include=SHAPES), BATCH, num_workers=WORKERS)


def main(tool: str, folder: str, count: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some tools print.
    loader = {"npz": npz, "litdata": litdata, "ours": ours}[tool](Path(folder), int(count))
    for _ in sys.stdin:
        seen, started = 0, time.perf_counter()
        for batch in loader:
            if any(batch[name].shape[1:] != shape for name, shape in SHAPES.items()):
                raise ValueError(f"{tool} gave a batch of other shapes")
            seen += len(batch["latent"])
        taken = time.perf_counter() - started
        if seen != int(count):
            raise ValueError(f"{tool} gave {seen} of {count} samples")
        print(seen / taken, file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
