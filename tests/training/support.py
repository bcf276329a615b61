import multiprocessing
import threading

import torch

from captiondb import CaptionDataset, LmdbReader, RandomResizedCrop


def dataset_of(path, reader_options=None, **options):
    options = {"crop": RandomResizedCrop(16), "flip": 0.5} | options
    return CaptionDataset(LmdbReader(path, **(reader_options or {})), **options)


def workers_alive():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("captiondb")]
    return {*threads, *multiprocessing.active_children()}


def plain(batches):
    """Batches as values that `==` compares in full."""
    if isinstance(batches, torch.Tensor):
        return batches.dtype, tuple(batches.shape), batches.tolist()
    if isinstance(batches, dict):
        return {name: plain(value) for name, value in batches.items()}
    if isinstance(batches, str | int | float | None):
        return batches
    return [plain(batch) for batch in batches]


def samples(batches):
    """`(id, pixels, caption)` of each sample that is no padding."""
    return [
        (int(batch["image_id"][i]), batch["image"][i].numpy().tobytes(), batch["caption"][i])
        for batch in batches
        for i in range(len(batch["image"]))
        if "valid" not in batch or batch["valid"][i]
    ]
