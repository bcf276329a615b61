"""LitData: JPEGs in 64 MB chunks, decoded by torchvision to tensors, as its README advises."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import litdata
from PIL import Image

from benchmarks.contenders.files import OPTIONS, transform
from benchmarks.workloads import IMAGENET, Job, Recipe, Row, rows


def _stored(row: Row) -> dict[str, Any]:
    """A JPEG that Pillow has only opened is stored as its file's bytes."""
    return {"image": Image.open(row[1]), "captions": "\0".join(row[2])}


def _sample(augment: Any, item: dict[str, Any]) -> tuple[Any, str]:
    return augment(item["image"].expand(3, -1, -1)), random.choice(item["captions"].split("\0"))


def build(folder: Path, job: Job) -> Any:
    chunks = folder / "litdata"
    if not (chunks / "index.json").exists():
        litdata.optimize(_stored, rows(folder), str(chunks), chunk_bytes="64MB", num_workers=1)
    return loader_of(str(chunks), job.recipe)


def loader_of(place: str, recipe: Recipe = IMAGENET, **options: Any) -> Any:
    sample = partial(_sample, transform(recipe))
    dataset = litdata.StreamingDataset(place, shuffle=True, transform=sample, **options)
    return litdata.StreamingDataLoader(dataset, **OPTIONS)
