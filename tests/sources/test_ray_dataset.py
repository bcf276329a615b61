"""A row of a Ray Dataset becomes a record as a transform's result does."""

import json

import pytest

from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from captiondb.sources.base import SourceOptions
from captiondb.sources.formats import ray_dataset
from tests.support import picture


@pytest.mark.parametrize(
    ("captions", "given", "kept"),
    [
        (["A", "B"], [1, 2], [1, 2]),
        (["b", "a"], [1, 2], [2, 1]),
        (["b", "a"], [2, 1], [2, 1]),
        (["b"], [1, 2], [2]),
    ],
    ids=["reworded", "reordered", "reordered with their fields", "dropped"],
)
def test_each_caption_keeps_its_fields(captions, given, kept):
    def extra(numbers):
        return {"captions": [{"n": n} for n in numbers]}

    stored = ray_dataset.carried(
        encode(picture(), ImageSettings()), picture(), ["a", "b"], extra([1, 2])
    )
    row = {"image_id": 1, "captions": captions, "extra": json.dumps(extra(given)), "stored": stored}
    assert ray_dataset._record(row, SourceOptions())["extra"] == extra(kept)
