"""What every run here trains on, and how to tell what it saw."""

import hashlib
import os
from collections import Counter

from torch.utils.data import DataLoader

from captiondb import CaptionDataset, LmdbReader, RandomResizedCrop
from tests.support import ROOT, run_python

# Of `small_file`'s 40 records. A prime, so that the last batch is short, and padded on two ranks.
RECORDS = 37
EPOCHS = 3


def make_dataset(path, shuffle=None, **options):
    reader = LmdbReader(path, shuffle=shuffle)
    reader.set_keys(reader.get_keys()[:RECORDS])
    return CaptionDataset(reader, **{"crop": RandomResizedCrop(16), "flip": 0.5, **options})


def seen(batch, **more):
    """A batch as JSON."""
    ids = batch["image_id"].tolist()
    return {
        "ids": ids,
        "valid": batch["valid"].tolist() if "valid" in batch else [True] * len(ids),
        "pixels": [hashlib.sha1(image.numpy().tobytes()).hexdigest() for image in batch["image"]],
        **more,
    }


def has_each_record_once(steps):
    counts = Counter(
        image_id
        for step in steps
        for image_id, valid in zip(step["ids"], step["valid"], strict=True)
        if valid
    )
    return counts == Counter(range(100, 100 + RECORDS))


def undisturbed(dataset, batch_size):
    """Each epoch's batches, from a stock DataLoader that no trainer and no schedule has touched."""
    steps = []
    for epoch in range(EPOCHS):
        dataset.set_epoch(epoch)
        steps += [seen(batch) for batch in DataLoader(dataset, batch_size)]
    return steps


def torchrun(script, *arguments, preload=()):
    """With `preload`, ranks are forked after those imports, which then cost a third as much."""
    forked = ["--run-path", "--start-method=fork"] if preload else []
    environment = {"OMP_NUM_THREADS": "1", "PRELOAD": " ".join(preload), "PYTHONPATH": str(ROOT)}
    command = "-m", "tests.training.trainers.torchrun", *forked, script, *arguments
    return run_python(*command, env=os.environ | environment)
