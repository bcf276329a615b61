"""DALI on the CPU, with its decoder of random crops. It has no captions: its label is a number.

Its jitter is `color_twist`: one colour matrix, with contrast about mid-grey and not the mean.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from nvidia.dali import fn, pipeline_def, types

from benchmarks.workloads import BATCH, JITTER, RATIO, SIZE, WORKERS, Job, rows


def _jittered(images: Any) -> Any:
    brightness, contrast, saturation = (fn.random.uniform(range=(1 - x, 1 + x)) for x in JITTER[:3])
    hue = fn.random.uniform(range=(-360 * JITTER[3], 360 * JITTER[3]))
    return fn.color_twist(
        images, brightness=brightness, contrast=contrast, saturation=saturation, hue=hue
    )


@pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None, enable_conditionals=True)
def _pipeline(files: list[str], job: Job) -> Any:
    data, labels = fn.readers.file(files=files, shuffle_after_epoch=True)
    images = fn.decoders.image_random_crop(
        data,
        device="cpu",
        random_area=job.recipe.scale,
        random_aspect_ratio=RATIO,
        adjust_orientation=False,
    )
    images = fn.resize_crop_mirror(
        images,
        size=(SIZE, SIZE),
        interp_type=types.INTERP_CUBIC if job.recipe.bicubic else types.INTERP_LINEAR,
        mirror=fn.random.coin_flip(probability=job.recipe.flip),
    )
    if job.recipe.jitter:  # noqa: SIM102 (DALI turns the inner condition into a split of the batch)
        if fn.random.coin_flip(probability=job.recipe.jitter):
            images = _jittered(images)
    return images, labels


class _Epochs:
    def __init__(self, files: list[str], job: Job) -> None:
        self._pipeline, self._batches = _pipeline(files, job), len(files) // BATCH

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._batches):
            images, labels = self._pipeline.run()
            # Channels stay last in memory, as FFCV leaves them.
            yield torch.from_numpy(images.as_array()).permute(0, 3, 1, 2), labels


def build(folder: Path, job: Job) -> _Epochs:
    return _Epochs([str(path) for _, path, _ in rows(folder)], job)
