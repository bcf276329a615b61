"""What users' files and experiments depend on. Never change an expected value or a file here."""

from pathlib import Path

import numpy as np
import pytest

import captiondb
from captiondb import (
    AspectBuckets,
    CaptionDataset,
    LmdbReader,
    LmdbWriter,
    Loader,
    Mix,
    RandomCrop,
    RandomResizedCrop,
)
from captiondb.sampling.selection import Everything
from captiondb.sampling.subsets import Subset
from captiondb.store.read.opening import open_store
from tests.images.jpeg.test_tiles import rendered
from tests.support import pillow_pixels

VERSION_1 = Path(__file__).with_name("version-1.lmdb")
GRADIENT = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)


@pytest.mark.parametrize("path", [VERSION_1, VERSION_1.with_name("version-1-shards")])
def test_a_version_1_dataset_opens_whole(path):
    assert captiondb.verify(path).ok
    reader, store = LmdbReader(path, shuffle=False), open_store(path)
    assert reader.by_id(-2).captions == ["turned"]
    assert reader.info["fingerprint"] == "2762655ddd36095dd80846ec8b3ba7ba"
    assert [(r.image_id, r.captions, r.extra, r.height, r.width) for r in reader.records()] == [
        (1, ["tiled", "猫"], {"captions": [{"id": 1}, {}], "score": 0.5}, 40, 72),
        (-2, ["turned"], {}, 72, 40),
        (3, [], {}, 6, 8),
        (4, ["raw"], {}, 6, 8),
    ]
    for position in (0, 1):
        image = store.image(store.header(position))
        whole = pillow_pixels(bytes(image.file))
        assert image.format.tiles and np.array_equal(reader[position][1], whole)
        assert np.array_equal(rendered(image, 18, 39, 20, 37), whole[18:39, 20:37])
    assert np.array_equal(reader[2][1], GRADIENT) and np.array_equal(reader[3][1], GRADIENT)


def test_a_version_1_file_can_be_edited(tmp_path):
    path = tmp_path / "a.lmdb"
    path.write_bytes(VERSION_1.read_bytes())
    with LmdbWriter(path, "a") as writer:
        writer.remove(1)
    assert captiondb.verify(path).ok and LmdbReader(path, shuffle=False)[0][0] == 4


@pytest.fixture
def reader(small_file):
    return LmdbReader(small_file, seed=3)


def first_ids(source):
    source.set_epoch(2)
    return [source.record(index).image_id for index in range(6)]


def test_subsets_never_change(small_file):
    tenth = LmdbReader(small_file, percentage=10, by="@position")
    assert tenth.get_keys() == [b"31", b"33", b"16", b"8"]
    store = open_store(small_file)
    store.count = 118_287  # COCO's: past the size up to which a permutation is a sort
    five = Subset(count=5, seed=1, by="@position").of(Everything(store)).selection
    assert five.positions().tolist() == [
        18115,
        117365,
        110781,
        6209,
        63418,
    ]


def test_orders_never_change(small_file, reader):
    assert first_ids(reader) == [110, 133, 102, 106, 111, 130]
    assert first_ids(reader.repeat(100)) == [127, 131, 104, 121, 126, 130]
    assert first_ids(reader.split([0.5, 0.5], seed=1, by="@position")[1]) == [
        110,
        100,
        122,
        105,
        127,
        124,
    ]
    reader = LmdbReader(small_file, shuffle=True, seed=3)
    reader.set_epoch(2)
    assert first_ids(Mix([reader[:10], reader[10:]], [1, 2], seed=4)) == [
        126,
        118,
        109,
        130,
        100,
        124,
    ]


def test_orders_in_blocks_never_change(small_file):
    options = {"seed": 3, "shuffle_block": 3}
    assert first_ids(LmdbReader(small_file, **options)) == [139, 100, 101, 115, 116, 117]
    half = LmdbReader(small_file, percentage=50, by="@position", **options)
    assert first_ids(half) == [133, 134, 135, 136, 139, 100]


def test_boxes_flips_and_captions_never_change(reader):
    def first_batch(crop):
        dataset = CaptionDataset(
            reader, crop=crop, flip=0.5, caption_dropout=0.3, include=["crop_top_left", "flipped"]
        )
        loader = Loader(dataset, 4)
        loader.set_epoch(1)
        return next(iter(loader))

    batch = first_batch(RandomResizedCrop(1000))
    assert batch["crop_top_left"].tolist() == [[30, 105], [77, 35], [391, 833], [0, 846]]
    assert batch["flipped"].tolist() == [True, False, False, False]
    assert [caption[-1:] for caption in batch["caption"]] == ["1", "", "0", ""]
    assert first_batch(RandomCrop(20, 40))["crop_top_left"].tolist() == [
        [2, 7],
        [17, 7],
        [11, 32],
        [6, 39],
    ]
    assert first_batch(AspectBuckets(32, 4))["image_id"].tolist() == [120, 132, 108]
