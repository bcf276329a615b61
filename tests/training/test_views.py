"""Every view by key, under everything that takes a reader."""

import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

import captiondb
from captiondb import CaptionDataset, LmdbReader, Loader, Mix, RandomResizedCrop
from tests.remote_datasets import epoch_of
from tests.training.support import samples
from tests.training.test_schedule import BUCKETS, ranks

CROP = RandomResizedCrop(8)
VIEWS = {
    "subset": lambda reader: reader.subset(40, by="video", stratify="label"),
    "captions": lambda reader: reader.subset(40, captions=1),
    "split": lambda reader: reader.split([0.6, 0.4], stratify="label")[1],
    "select_ids": lambda reader: reader.select_ids(range(130, 105, -1)),
    "weighted": lambda reader: reader.subset(count=12).weighted("weight", epoch_size=25),
    "pairs": lambda reader: reader.subset(20).pairs(),
    "chained": lambda reader: reader.subset(20, captions=2).weighted("weight").pairs().repeat(2),
}


@pytest.fixture
def reader(labelled_file):
    return LmdbReader(labelled_file)


@pytest.fixture(params=VIEWS)
def make(request):
    return VIEWS[request.param]


@pytest.fixture
def view(make, reader):
    return make(reader)


def endless(loaders):
    while True:
        yield from map(samples, zip(*loaders, strict=True))


@pytest.mark.parametrize("steps", [None, 3])
@pytest.mark.parametrize("crop", [CROP, BUCKETS], ids=["plain", "buckets"])
def test_a_view_resumes_exactly_on_another_number_of_ranks(make, labelled_file, crop, steps):
    def loaders(world, state=None):
        dataset = CaptionDataset(make(LmdbReader(labelled_file)), crop=crop, flip=0.5)
        return ranks(dataset, 6 // world, world, state, steps=steps)

    state, seen = None, []
    for world, count in (2, 2), (3, 5), (1, 5):
        running = loaders(world, state)
        seen += islice(endless(running), count)
        state = running[0].state_dict()
    assert seen == list(islice(endless(loaders(1)), 12))


def test_a_checkpoint_of_one_view_is_refused_by_any_other(reader):
    views = [make(reader) for make in VIEWS.values()]
    views += [reader.subset(40), reader.subset(40, captions=2), reader.subset(40, seed=1)]
    views += [reader.subset(count=12).weighted(np.arange(1, 13) ** n) for n in (1, 2)]
    states = [json.dumps(Loader(CaptionDataset(view), 4).state_dict()) for view in views]
    assert len(set(states)) == len(views)
    with pytest.raises(ValueError, match="selection was"):
        Loader(CaptionDataset(views[-1]), 4).load_state_dict(json.loads(states[-2]))


def test_a_pickled_view_gives_a_dataloader_the_loaders_samples_each_with_its_own_crop(view):
    loader = Loader(CaptionDataset(view, crop=CROP), 7)
    twin = CaptionDataset(pickle.loads(pickle.dumps(view)), crop=CROP)
    for epoch in range(2):
        view.set_epoch(epoch)
        twin.set_epoch(epoch)
        seen = samples(loader)
        assert seen == samples(DataLoader(twin, 5))
        assert len({pixels for _, pixels, _ in seen}) == len(view)
        for (image_id, _, caption), item in zip(seen, view, strict=True):
            assert image_id == item[0] and caption in item[2]


def test_a_mix_gives_an_epoch_of_a_view_before_any_more(view, reader):
    mix = Mix([view, reader], [1, 1], epoch_size=2 * len(view))
    [batch] = Loader(CaptionDataset(mix, crop=CROP), len(mix))
    own = [(i, c) for (i, _, c), s in zip(samples([batch]), batch["source"], strict=True) if not s]
    assert len(own) == len(view)
    assert set(own) <= {(one.image_id, text) for one in view.records() for text in one.captions}
    if len(view) == len(view.ids()) and "weighted" not in repr(view):
        assert Counter(image_id for image_id, _ in own) == Counter(view.ids())


def test_pack_and_export_write_each_image_of_a_view_once_with_its_captions(view, tmp_path):
    expected = {}
    for record in view.records():
        expected.setdefault(record.image_id, []).extend(record.captions)
    assert captiondb.pack(view, tmp_path / "a.lmdb").skipped == 0
    captiondb.export(view, tmp_path / "a.parquet", format="parquet")
    captiondb.pack(tmp_path / "a.parquet", tmp_path / "b.lmdb")
    for copy in LmdbReader(tmp_path / "a.lmdb"), LmdbReader(tmp_path / "b.lmdb"):
        assert {record.image_id: record.captions for record in copy.records()} == expected
        assert copy.digest() == view.digest()


class Shouting(LmdbReader):
    def __getitem__(self, index):
        image_id, image, captions = super().__getitem__(index)
        return image_id, image, [caption.upper() for caption in captions]


def test_a_view_of_a_subclass_keeps_its_items(make, view, labelled_file, tmp_path):
    own = make(Shouting(labelled_file))
    plain, changed = (
        [
            (one[0], one[2])
            for one in samples(Loader(CaptionDataset(v, crop=CROP), 7, num_workers=0))
        ]
        for v in (view, own)
    )
    assert changed == [(image_id, caption.upper()) for image_id, caption in plain]
    assert captiondb.pack(own, tmp_path / "a.lmdb").skipped == 0
    assert all(item[2][0].isupper() for item in LmdbReader(tmp_path / "a.lmdb"))


def test_blocks_of_a_view_hold_what_a_full_shuffle_does(make, view, labelled_file):
    blocked = make(LmdbReader(labelled_file, shuffle_block=4))
    assert sorted((one[0], one[2]) for one in blocked) == sorted((one[0], one[2]) for one in view)


def test_views_at_a_url_give_the_batches_of_those_on_a_disk(url, packed):
    def views(reader):
        subset = reader.subset(10, stratify=lambda record: record.extra["n"] % 3, captions=1)
        return [subset, subset.weighted("n"), subset.pairs(), reader.select_ids([7, 3])]

    local = views(LmdbReader(packed / "one.lmdb"))
    assert list(map(epoch_of, views(LmdbReader(url)))) == list(map(epoch_of, local))
