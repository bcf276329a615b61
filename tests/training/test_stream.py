"""`Loader(steps=)`: full batches that run on through the epochs' edges."""

import copy
from collections import Counter, defaultdict
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from captiondb import AspectBuckets, CaptionDataset, LmdbReader, Loader, RandomResizedCrop, pack
from tests.support import picture
from tests.training.support import dataset_of, plain, samples
from tests.training.test_schedule import BUCKETS, CROPS, ranks, run


def epochs(dataset, count):
    """The samples of plain epochs, one after another, in the order of their indices."""
    dataset, result = copy.copy(dataset), []
    for epoch in range(count):
        dataset.set_epoch(epoch)
        result += [
            (sample["image_id"], sample["image"].numpy().tobytes(), sample["caption"])
            for sample in dataset.__getitems__(range(len(dataset)))
        ]
    return result


@pytest.mark.parametrize("hooks", [{}, {"transform": abs}], ids=["threads", "processes"])
@pytest.mark.parametrize("percentage", [8, 100], ids=["smaller than a batch", "larger"])
def test_passes_are_the_plain_epochs_end_to_end_in_full_batches(small_file, percentage, hooks):
    dataset = dataset_of(small_file, {"percentage": percentage}, **hooks)
    loader = Loader(dataset, 7, steps=5, num_workers=1, drop_last=True)
    batches = [*loader, *loader]
    assert len(loader) == 5 and [len(batch["image"]) for batch in batches] == [7] * 10
    assert samples(batches) == epochs(dataset, 24)[:70]


def test_a_bucket_gives_a_batch_whenever_it_is_full(small_file):
    dataset = dataset_of(small_file, {"percentage": 50}, crop=BUCKETS)
    waiting, expected = defaultdict(list), []
    for epoch in range(8):
        dataset.set_epoch(epoch)
        for index in range(len(dataset)):
            sample = dataset[index]
            bucket = waiting[sample["image"].shape]
            bucket.append(
                (sample["image_id"], sample["image"].numpy().tobytes(), sample["caption"])
            )
            if len(bucket) == 6:
                expected.append(waiting.pop(sample["image"].shape))
    dataset.set_epoch(0)
    loaders = ranks(dataset, 3, 2, steps=8)
    assert run(loaders) + run(loaders) == expected[:16]


@settings(max_examples=25)
@given(
    CROPS,
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from([1, 2, 3, 6])), min_size=2, max_size=4),
)
def test_any_chain_of_resumes_on_any_ranks_gives_the_batches_that_were_due(small_file, crop, legs):
    def endless(loaders):
        while True:
            yield from map(samples, zip(*loaders, strict=True))

    dataset, state, seen = dataset_of(small_file, {"percentage": 25}, crop=crop), None, []
    for steps, world in legs:
        loaders = ranks(dataset, 6 // world, world, state, steps=4)
        seen += islice(endless(loaders), steps)
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert seen == list(islice(endless(ranks(dataset, 6, 1, steps=4)), len(seen)))


def test_another_global_batch_size_goes_on_from_the_same_sample(small_file):
    dataset = dataset_of(small_file)
    first = ranks(dataset, 4, 2, steps=5)
    seen = run(first, 2)
    second = ranks(dataset, 4, 3, first[0].state_dict(), steps=5)
    seen += run(second)
    for loader in second:
        loader.set_epoch(1)
    seen += run(second)
    assert list(map(len, seen)) == [8] * 2 + [12] * 8
    assert [sample for step in seen for sample in step] == epochs(dataset, 3)[:112]


@pytest.mark.parametrize("crop", [RandomResizedCrop(8), BUCKETS], ids=["plain", "buckets"])
def test_set_epoch_chooses_a_pass(small_file, crop):
    loader = Loader(dataset_of(small_file, crop=crop), 9, steps=6, num_workers=0)
    passes = [plain(loader) for _ in range(3)]
    for number in (0, 2, 1):
        loader.set_epoch(number)
        assert plain(loader) == passes[number]


def test_wrong_steps_are_refused(small_file):
    dataset = dataset_of(small_file)
    with pytest.raises(ValueError, match="steps"):
        Loader(dataset, 4, steps=0)
    with pytest.raises(ValueError, match="has none"):
        Loader(CaptionDataset(LmdbReader(small_file)[:0]), 4, steps=1)
    with pytest.raises(ValueError, match="steps was None and is 3"):
        Loader(dataset, 4, steps=3).load_state_dict(Loader(dataset, 4).state_dict())


def test_a_drop_last_that_leaves_nothing_is_refused_and_names_steps(small_file):
    with pytest.raises(ValueError, match=r"4 of the 4 records fill no batch of 8.*steps="):
        list(Loader(dataset_of(small_file, {"percentage": 10}), 8, drop_last=True))


def test_buckets_that_drop_last_would_never_show_are_refused_and_steps_shows_them(coco_file):
    dataset = dataset_of(coco_file, crop=AspectBuckets(64, step=4))
    shapes = Counter(sample["image"].shape for sample in dataset)
    unseen = sum(count for count in shapes.values() if count < 8)
    with pytest.raises(ValueError, match=f"{unseen} of the 50 records never .*steps="):
        len(Loader(dataset, 8, drop_last=True))
    assert len({sample[0] for sample in samples(Loader(dataset, 8, steps=60))}) == 50


@pytest.mark.parametrize(("shuffle", "unseen"), [(None, 1), (False, 2)])
def test_under_one_in_a_hundred_unseen_is_logged_once(tmp_path, logs, shuffle, unseen):
    sizes = [(8, 8)] * 201 + [(8, 32)]
    pack([(n, picture(*size), ["a"]) for n, size in enumerate(sizes)], tmp_path / "a.lmdb")
    dataset = dataset_of(tmp_path / "a.lmdb", {"shuffle": shuffle}, crop=AspectBuckets(16, 4))
    loader = Loader(dataset, 4, drop_last=True, num_workers=0)
    assert len({sample[0] for _ in range(3) for sample in samples(loader)}) == 202 - unseen
    assert sum(f"{unseen} of the 202 records" in line for line in logs) == 1
