"""Training jobs whose checkpoints, pickles and batches each release leaves in the tests.

To add a release, run this file with that release's code, and never again:

    python -m tests.formats.jobs release-2
"""

import hashlib
import json
import pickle
import shutil
import sys
from itertools import chain, islice
from pathlib import Path

import captiondb
from captiondb import (
    AspectBuckets,
    CaptionDataset,
    CenterCrop,
    LmdbReader,
    Loader,
    Mix,
    RandomCrop,
    RandomResizedCrop,
    Resize,
)
from tests.support import image_bytes, picture

MADE_IN = "/tmp/captiondb-release/"  # A pickle holds its dataset's absolute path.
URL = "memory://release/train.lmdb"
BATCH = 3


def _crops(reader, crop=None, **options):
    return CaptionDataset(reader, crop=crop or RandomResizedCrop(24), flip=0.5, **options)


def code_points(text):
    return list(map(ord, text))


def _view(reader):
    train = reader.split([0.75, 0.25], seed=2)[0]
    return train.filter(lambda record: record.image_id % 5).repeat(2)[1:25]


def _keys(reader):
    reader.set_keys([b"%d" % position for position in range(22, 0, -2)])
    return reader


def _mix(path):
    readers = [LmdbReader(path)[:10], LmdbReader(path, percentage=50)]
    return Mix(readers, [1, 3], epoch_size=20, seed=4)


VIEWS = {"a": RandomCrop(16, 20), "b": CenterCrop(16), "c": Resize(8, interpolation="bicubic")}
DATASETS = {
    "plain": lambda path: _crops(LmdbReader(path, seed=1), caption_dropout=0.2),
    "whole": lambda path: CaptionDataset(LmdbReader(path, shuffle=False).select([0, 3, 6] * 3)),
    "percentage": lambda path: _crops(LmdbReader(path, percentage=60, subset_seed=3)),
    "blocks": lambda path: _crops(LmdbReader(path, shuffle_block=4), VIEWS, caption="first"),
    "view": lambda path: _crops(_view(LmdbReader(path, seed=5)), include=["flipped"]),
    "keys": lambda path: _crops(_keys(LmdbReader(path))),
    "tokens": lambda path: _crops(LmdbReader(path), tokenizer=code_points, max_length=9, pad_id=0),
    "mix": lambda path: _crops(_mix(path)),
    "buckets": lambda path: _crops(LmdbReader(path, seed=6), AspectBuckets(32, 8)),
}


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
    return [
        [image_id, hashlib.sha256(image.tobytes()).hexdigest()[:16], captions]
        for image_id, image, captions in (reader[index] for index in range(4))
    ]


def first_samples(dataset):
    return summary(dataset.collate(dataset.__getitems__([0])))


def _records():
    for number in range(24):
        height, width = [(40, 72), (56, 56), (70, 38)][number % 3]
        data = image_bytes(picture(height, width, number), subsampling=number // 3 % 3)
        yield 100 + number, data, [f"picture {number} on the left", f"photo {number}"]


def _save(folder, name, path):
    dataset = DATASETS[name](path) if name in DATASETS else _crops(LmdbReader(path))
    loader = Loader(dataset, BATCH, num_workers=0)
    loader.set_epoch(1)
    batches = iter(loader)
    next(batches)
    made = {"state": loader.state_dict()}
    dataset.set_epoch(2)
    objects = {"reader": dataset.reader, "dataset": dataset, "loader": loader}
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(objects))
    made["batches"] = [summary(batch) for batch in chain(batches, islice(loader, 2))]
    return made | {"items": first_items(dataset.reader), "samples": first_samples(dataset)}


def main(release):
    import fsspec

    folder, path = Path(__file__).with_name(release), Path(MADE_IN, "train.lmdb")
    report = captiondb.pack(list(_records()), path, overwrite=True)
    folder.mkdir()
    shutil.copy(path, folder)
    fsspec.filesystem("memory").pipe(URL, path.read_bytes())
    made = {name: _save(folder, name, str(path)) for name in DATASETS}
    made["url"] = _save(folder, "url", URL)
    results = {"record": LmdbReader(path).by_id(100), "report": report}
    results["verification"] = captiondb.verify(path)
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
    lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in made.items()]
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from tests.formats import jobs  # Pickles then name this module, and not `__main__`.

    jobs.main(sys.argv[1])
