"""Training jobs whose checkpoints and batches each release leaves in the tests.

To add a release, run this file with that release's code, and never again:

    python -m tests.released.jobs release-3
"""

import hashlib
import json
import sys
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from captiondb import (
    AspectBuckets,
    CaptionDataset,
    CenterCrop,
    ColorJitter,
    ColumnWriter,
    GaussianBlur,
    LmdbReader,
    Loader,
    Mix,
    RandAugment,
    RandomCrop,
    RandomGrayscale,
    RandomResizedCrop,
    RandomSolarize,
    Resize,
    ResizeAndPad,
)

HERE = Path(__file__).parent
DATASET = HERE / "release-1" / "train.lmdb"
COLUMNS = HERE / "release-2" / "columns.lmdb"
BATCH = 3


def _crops(reader, crop=None, **options):
    return CaptionDataset(reader, crop=crop or RandomResizedCrop(24), flip=0.5, **options)


def _reader(**options):
    return LmdbReader(DATASET, **options)


def _code_points(text):
    return list(map(ord, text))


def _video(record):
    return record.image_id // 3


def _label(record):
    return record.image_id % 2


def _view(by=None, shuffle=None):
    train = _reader(seed=5, **shuffle or {}).split([0.75, 0.25], seed=2, **by or {})[0]
    return _crops(train.filter(lambda one: one.image_id % 5).repeat(2)[1:25], include=["flipped"])


def _keys():
    reader = _reader()
    reader.set_keys([b"%d" % position for position in range(22, 0, -2)])
    return _crops(reader)


def _mix(by=None, shuffle=None):
    readers = [_reader(**shuffle or {})[:10], _reader(percentage=50, **by or {})]
    return _crops(Mix(readers, [1, 3], epoch_size=20, seed=4))


def _augmented():
    steps = [ColorJitter(0.4, 0.4, 0.4, 0.1), RandomGrayscale(), RandomSolarize(), GaussianBlur()]
    return _crops(_reader(), ResizeAndPad(24, fill=9), augment=[*steps, RandAugment()])


def _joined(invariant=None):
    include = ["latent", "embedding", "mask", "score"]
    return _crops(_reader().join(COLUMNS), include=include, **invariant or {})


VIEWS = {"a": RandomCrop(16, 20), "b": CenterCrop(16), "c": Resize(8, interpolation="bicubic")}
# A job's keywords take the changelog's upgrade steps, and it ran without them.
DATASETS = {
    "plain": lambda: _crops(_reader(seed=1), caption_dropout=0.2),
    "whole": lambda: CaptionDataset(_reader(shuffle=False).select([0, 3, 6] * 3)),
    "percentage": lambda by=None: _crops(_reader(percentage=60, subset_seed=3, **by or {})),
    "blocks": lambda: _crops(_reader(shuffle_block=4), VIEWS, caption="first"),
    "view": _view,
    "keys": _keys,
    "tokens": lambda: _crops(_reader(), tokenizer=_code_points, max_length=9, pad_id=0),
    "mix": _mix,
    "buckets": lambda: _crops(_reader(seed=6), AspectBuckets(32, 8)),
    "slice": lambda shuffle=None: _crops(_reader(**shuffle or {})[2:14]),
    "select": lambda shuffle=None: _crops(_reader(**shuffle or {}).select([9, 1, 4, 4, 20, 7, 0])),
    "mask": lambda: _crops(_reader().select([number % 3 > 0 for number in range(24)])),
    "select_ids": lambda: _crops(_reader().select_ids([111, 100, 123, 104, 105, 117, 102])),
    "filter": lambda: _crops(_reader().filter(_label).repeat(2)),
    "subset": lambda: _crops(_reader(shuffle_block=2).subset(50, seed=1)),
    "subset of groups": lambda: _crops(_reader().subset(50, by=_video, captions=1)),
    "stratified subset": lambda: _crops(_reader().subset(count=10, stratify=_label)),
    "split": lambda by=None: _crops(_reader().split([0.5, 0.5], seed=1, **by or {})[1]),
    "split by counts": lambda by=None: _crops(_reader().split([14, 10], **by or {})[1]),
    "split by id": lambda: _crops(_reader().split([0.5, 0.5], by="image_id")[0]),
    "split by id and counts": lambda: _crops(_reader().split([14, 10], by="image_id")[0]),
    "stratified split": lambda: _crops(_reader().split([0.5, 0.5], stratify=_label)[1]),
    "weighted": lambda: _crops(_reader(seed=2).weighted(range(24), epoch_size=14)),
    "weighted slice": lambda: _crops(_reader().weighted(range(24))[:12]),
    "pairs": lambda: _crops(_reader().subset(count=6).pairs()),
    "mix by id": lambda: _crops(Mix(_reader().split([0.5, 0.5], by="image_id"), [2, 1])),
    "augment": _augmented,
    "joined": _joined,
    "steps": lambda: _crops(_reader().subset(count=5)),
    "bucket steps": lambda: _crops(_reader().subset(count=8), AspectBuckets(32, 8)),
}


def loader_of(name, **upgrade):
    return Loader(DATASETS[name](**upgrade), BATCH, steps=4 if name.endswith("steps") else None)


def summary(batch):
    """Small values as they are, and pixels as a digest."""
    return {
        name: value
        if isinstance(value, list)
        else value.tolist()
        if value.ndim < 3
        else f"{tuple(value.shape)} {hashlib.sha256(value.numpy().tobytes()).hexdigest()[:16]}"
        for name, value in batch.items()
    }


def next_batches(loader):
    """The rest of the epoch, and the start of the next."""
    return [summary(batch) for batch in chain(loader, islice(loader, 2))]


def first_items(reader):
    reader.set_epoch(2)
    return [
        [image_id, hashlib.sha256(image.tobytes()).hexdigest()[:16], captions]
        for image_id, image, captions in (reader[index] for index in range(4))
    ]


def first_samples(dataset):
    dataset.set_epoch(2)
    return summary(dataset.collate(dataset.__getitems__([0])))


def sampled_ids(**upgrade):
    """The order of a DataLoader that shuffles too."""
    dataset = _crops(_reader(**upgrade))
    dataset.set_epoch(2)
    sampler = torch.utils.data.DistributedSampler(dataset, num_replicas=1, rank=0)
    return next(iter(DataLoader(dataset, 24, sampler=sampler)))["image_id"].tolist()


def _write_columns():
    with ColumnWriter(COLUMNS, per_caption=["embedding"]) as writer:
        for number in range(24):
            latent = np.arange(4, dtype=np.float32) + number
            writer.add(
                100 + number,
                latent=latent,
                latent_flipped=-latent,
                embedding=np.full((2, 3), number, np.int16) + np.int16([[0], [100]]),
                mask=Image.fromarray(np.arange(16, dtype=np.uint8).reshape(4, 4) + number),
                score=number / 4,
            )


def _run(name):
    loader = loader_of(name)
    loader.set_epoch(1)
    batches = iter(loader)
    next(batches)
    made = {"state": loader.state_dict()}
    made["batches"] = [summary(batch) for batch in chain(batches, islice(loader, 2))]
    dataset = loader.dataset
    return made | {"items": first_items(dataset.reader), "samples": first_samples(dataset)}


def main(release):
    (HERE / release).mkdir()
    if not COLUMNS.exists():
        _write_columns()
    made = {name: _run(name) for name in DATASETS} | {"sampled": sampled_ids()}
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in made.items()]
    (HERE / release / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
