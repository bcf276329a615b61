"""Column files for the `small_file` dataset, whose values can be worked out from the id."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import captiondb
from captiondb import ColumnWriter
from captiondb.columns.format import settings_for
from captiondb.store.write.outputs import open_output
from tests.support import make_records

RECORDS = make_records(40)
IDS = [image_id for image_id, _, _ in RECORDS]
CAPTIONS = {image_id: captions for image_id, _, captions in RECORDS}


def latent(image_id, shape=(4, 6, 5)):
    return np.random.default_rng(image_id).standard_normal(shape).astype(np.float16)


def embeddings(image_id):
    """A row for each caption, which spells the id and the caption's number."""
    return np.array([[image_id, number, 7] for number in range(len(CAPTIONS[image_id]))], np.int32)


@cache
def _packed():
    folder = TemporaryDirectory()
    captiondb.pack(RECORDS, Path(folder.name, "source.lmdb"))
    return folder


def source():
    """A reader of the records of `small_file`."""
    return captiondb.LmdbReader(Path(_packed().name, "source.lmdb"))


def write_columns(path, ids=IDS, mode="x", **options):
    """In another order than the dataset's."""
    with ColumnWriter(
        path, mode, source=source(), per_caption=["embedding", "match"], **options
    ) as writer:
        for image_id in sorted(ids, key=lambda number: number * 17 % 41):
            writer.add(
                image_id,
                latent=latent(image_id),
                embedding=embeddings(image_id),
                score=image_id / 1000,
                match=[f"of {caption}" for caption in CAPTIONS[image_id]],
            )
    return path


def write(path, per_caption=(), ids=IDS, **functions):
    """A file of version 2, whose values do not remember their records."""
    if per_caption:
        open_output(path, replace=False, settings=settings_for(per_caption, False)).finish()
    with ColumnWriter(path, "a" if per_caption else "x") as writer:
        for image_id in ids:
            writer.add(image_id, **{name: of(image_id) for name, of in functions.items()})
    return path


def check_batch(batch):
    """Of a dataset that includes all of `write_columns` and `caption_index`."""
    for row, image_id in enumerate(map(int, batch["image_id"])):
        number = CAPTIONS[image_id].index(batch["caption"][row])
        assert np.array_equal(batch["latent"][row], latent(image_id))
        assert batch["embedding"][row].tolist() == [image_id, number, 7]
        assert batch["caption_index"][row] == number
        assert batch["score"][row] == image_id / 1000
        assert batch["match"][row] == f"of {batch['caption'][row]}"


INCLUDE = ["latent", "embedding", "score", "match", "caption_index"]
