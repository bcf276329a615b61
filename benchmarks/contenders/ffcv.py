"""FFCV, with the pipeline of its ImageNet example. Its caption is a fixed one, left as bytes.

It resizes with the area filter, whichever a recipe asks for. Its jitter has no hue, and its other
three changes come in a fixed order.
"""

from pathlib import Path
from typing import Any

import numpy as np
from ffcv.fields import BytesField, RGBImageField
from ffcv.fields.decoders import BytesDecoder, RandomResizedCropRGBImageDecoder
from ffcv.fields.rgb_image import IMAGE_MODES
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import (
    RandomBrightness,
    RandomContrast,
    RandomHorizontalFlip,
    RandomSaturation,
    ToTensor,
    ToTorchImage,
)
from ffcv.writer import DatasetWriter
from PIL import Image

from benchmarks.workloads import BATCH, JITTER, SIZE, WORKERS, Job, rows


def _store_file(destination: Any, path: Path, malloc: Any) -> None:
    """In place of the image field's `encode`, which would compress the image again."""
    data = np.fromfile(path, np.uint8)
    destination["mode"] = IMAGE_MODES["jpg"]
    destination["width"], destination["height"] = Image.open(path).size
    destination["data_ptr"], storage = malloc(data.nbytes)
    storage[:] = data


class _Source:
    def __init__(self, folder: Path, raw: bool) -> None:
        self._rows, self._raw = rows(folder), raw

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        _, path, captions = self._rows[index]
        image = np.array(Image.open(path).convert("RGB")) if self._raw else path
        return image, np.frombuffer(captions[0].encode(), np.uint8)


def build(folder: Path, job: Job) -> Loader:
    path = folder / "ffcv.beton"
    if not path.exists():
        field = RGBImageField(write_mode="raw")
        if not job.raw:
            field.encode = _store_file
        writer = DatasetWriter(
            f"{path}.new", {"image": field, "caption": BytesField()}, num_workers=1
        )
        writer.from_indexed_dataset(_Source(folder, job.raw))
        Path(f"{path}.new").rename(path)
    jitter = zip((RandomBrightness, RandomContrast, RandomSaturation), JITTER, strict=False)
    image = [
        RandomResizedCropRGBImageDecoder((SIZE, SIZE), scale=job.recipe.scale),
        *([RandomHorizontalFlip(job.recipe.flip)] if job.recipe.flip else []),
        *(step(amount, job.recipe.jitter) for step, amount in jitter if job.recipe.jitter),
        ToTensor(),
        ToTorchImage(),
    ]
    return Loader(
        str(path),
        batch_size=BATCH,
        num_workers=WORKERS,
        order=OrderOption.RANDOM,
        os_cache=True,
        drop_last=False,
        pipelines={"image": image, "caption": [BytesDecoder()]},
    )
