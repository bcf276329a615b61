"""Ranks, checkpoints and buckets."""

import json
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import captiondb
from captiondb import AspectBuckets, CaptionDBError, Loader, RandomResizedCrop
from tests.support import make_records
from tests.training.support import dataset_of, plain, samples

BUCKETS = AspectBuckets(24, step=4)
CROPS = st.sampled_from([RandomResizedCrop(8), BUCKETS])


def ranks(dataset, batch_size, world_size, state=None, **options):
    loaders = [
        Loader(dataset, batch_size, rank=rank, world_size=world_size, num_workers=0, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def run(loaders, steps=None):
    """The samples of each global step."""
    return [samples(step) for step in islice(zip(*loaders, strict=True), steps)]


@settings(max_examples=60)
@given(st.integers(1, 9), st.integers(2, 6), st.sampled_from([3, 20, 100]), CROPS)
def test_ranks_keep_in_step_and_each_record_is_valid_once(
    small_file, size, world, percentage, crop
):
    dataset = dataset_of(small_file, {"percentage": percentage}, crop=crop)
    loaders = ranks(dataset, size, world)
    steps = list(zip(*loaders, strict=True))
    assert {len(loader) for loader in loaders} == {len(steps)}
    for step in steps:
        assert len({batch["image"].shape for batch in step}) == 1
        assert sum(int((~batch["valid"]).sum()) for batch in step) < world
    assert [samples(step) for step in steps] == run(ranks(dataset, size * world, 1))
    seen = [sample[0] for step in steps for sample in samples(step)]
    assert sorted(seen) == sorted(100 + int(key) for key in dataset.reader.get_keys())


@pytest.mark.parametrize("crop", [RandomResizedCrop(8), BUCKETS], ids=["plain", "buckets"])
def test_the_batch_sampler_gives_a_stock_dataloader_the_same_ranks(small_file, crop, logs):
    dataset = dataset_of(small_file, crop=crop)
    for rank, loader in enumerate(ranks(dataset, 3, 4)):
        sampler = dataset.batch_sampler(3, rank=rank, world_size=4)
        assert plain(DataLoader(dataset, batch_sampler=sampler)) == plain(loader)
    assert "Rank 3 of 4" in logs[-1]


def test_valid_survives_a_process_that_builds_a_new_dict(small_file):
    dataset = dataset_of(small_file, process=lambda sample, rng: {"id": sample["image_id"]})
    assert [list(loader)[-1]["valid"].tolist() for loader in ranks(dataset, 1, 3)] == [
        [True],
        [False],
        [False],
    ]


def test_drop_last_drops_the_short_global_batch(small_file):
    loaders = ranks(dataset_of(small_file), 6, 2, drop_last=True)
    assert len(loaders[0]) == 3 and list(map(len, run(loaders))) == [12] * 3


@settings(max_examples=40)
@given(
    CROPS,
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from([1, 2, 3, 6])), min_size=2, max_size=4),
)
def test_any_chain_of_resumes_on_any_ranks_gives_the_batches_that_were_due(small_file, crop, legs):
    def endless(loaders):
        while True:
            yield from map(samples, zip(*loaders, strict=True))

    dataset, state, seen = dataset_of(small_file, crop=crop), None, []
    for steps, world in legs:
        loaders = ranks(dataset, 6 // world, world, state)
        seen += islice(endless(loaders), steps)
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert len(json.dumps(state)) < 600
    assert seen == list(islice(endless(ranks(dataset, 6, 1)), len(seen)))


@pytest.mark.parametrize("hooks", [{}, {"transform": abs}], ids=["threads", "processes"])
def test_a_checkpoint_counts_batches_handed_out_and_not_those_fetched(small_file, hooks):
    dataset = dataset_of(small_file, **hooks)
    expected, loader = plain(Loader(dataset, 4)), Loader(dataset, 4, num_workers=2)
    batches = iter(loader)
    next(batches), next(batches)
    resumed = Loader(dataset, 4, num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert len(resumed) == 10 and plain(resumed) == expected[2:]


def test_another_global_batch_size_still_gives_the_remaining_samples(small_file):
    dataset = dataset_of(small_file)
    first = ranks(dataset, 4, 2)
    seen = run(first, 2) + run(ranks(dataset, 5, 3, first[0].state_dict()))
    assert [sample for step in seen for sample in step] == samples(Loader(dataset, 40))


def test_set_epoch_keeps_the_place_only_in_the_epoch_being_resumed(small_file):
    dataset = dataset_of(small_file)
    loader = Loader(dataset, 8)
    epochs = [plain(loader) for _ in range(3)]

    def resumed(steps, epoch):
        loader.set_epoch(1)
        list(islice(loader, steps))
        (other,) = ranks(dataset, 8, 1, loader.state_dict())
        if epoch is not None:
            other.set_epoch(epoch)
        return plain(other)

    assert resumed(2, 1) == epochs[1][2:]
    assert resumed(2, 0) == epochs[0]
    assert resumed(5, 1) == []
    assert resumed(5, 2) == resumed(5, None) == resumed(None, 2) == resumed(None, None) == epochs[2]


@pytest.mark.parametrize(
    ("reader_options", "options", "named"),
    [
        ({"seed": 1}, {}, "seed was 0 and is 1"),
        ({"percentage": 50}, {}, "selection"),
        ({"shuffle": False}, {}, "shuffle"),
        ({}, {"flip": 0}, "flip"),
        ({}, {"crop": RandomResizedCrop(9)}, "crop"),
    ],
)
def test_state_from_other_settings_is_refused_with_what_differs(
    small_file, reader_options, options, named
):
    state = Loader(dataset_of(small_file), 4).state_dict()
    with pytest.raises(CaptionDBError, match=named):
        Loader(dataset_of(small_file, reader_options, **options), 4).load_state_dict(state)


def test_state_from_other_data_or_another_bucket_batch_is_refused(small_file, tmp_path):
    captiondb.pack(make_records(40, first_id=0), tmp_path / "other.lmdb")
    state = Loader(dataset_of(small_file, crop=BUCKETS), 4).state_dict()
    for path, size, given_state, named in (
        (tmp_path / "other.lmdb", 4, state, "fingerprint"),
        (small_file, 5, state, "batch_size"),
        (small_file, 4, {"model": 1}, "not a loader's"),
    ):
        with pytest.raises(ValueError, match=named):
            Loader(dataset_of(path, crop=BUCKETS), size).load_state_dict(given_state)


def test_buckets_fit_the_pictures_keep_short_batches_and_change_by_epoch(coco_file):
    dataset = dataset_of(coco_file, crop=AspectBuckets(128, step=16), include=["original_size"])
    loader = Loader(dataset, 4)
    batches = list(loader)
    assert len(samples(batches)) == 50
    shapes = Counter(batch["image"].shape[2:] for batch in batches if len(batch["image"]) < 4)
    assert len(shapes) > 2 and set(shapes.values()) == {1}
    for batch in batches:
        height, width = batch["image"].shape[2:]
        misfit = batch["original_size"][:, 1] / batch["original_size"][:, 0] / (width / height)
        assert ((misfit > 1 / 1.3) & (misfit < 1.3)).all()  # midway from 2.4:1 to 4:1
    assert [b["image"].shape for b in loader] != [b["image"].shape for b in batches]


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("crop", [RandomResizedCrop(8), BUCKETS], ids=["plain", "buckets"])
def test_pad_fills_every_batch_and_marks_the_padding(small_file, world, crop):
    steps = list(zip(*ranks(dataset_of(small_file, crop=crop), 7, world, pad=True), strict=True))
    assert {len(batch["valid"]) for step in steps for batch in step} == {7}
    assert sorted(sample[0] for step in steps for sample in samples(step)) == list(range(100, 140))


def test_a_look_at_another_pass_inside_the_loop_does_not_move_the_place(small_file, logs):
    (loader,), states = ranks(dataset_of(small_file), 8, 2)[:1], []
    for step, _ in enumerate(loader):
        states.append(loader.state_dict())
        if step == 0:
            next(iter(loader))
    assert [(state["epoch"], state["consumed"]) for state in states] == [(0, 16), (0, 32), (0, 40)]
    assert loader.state_dict()["epoch"] == 1
    assert "call set_epoch" in logs[-1]


def test_a_subclass_with_its_own_length_and_indices_keeps_epochs_and_padding(small_file):
    class Twice(captiondb.CaptionDataset):
        def __len__(self):
            return 80

        def __getitem__(self, index):
            return dict(super().__getitem__(index % 40))

    loaders = ranks(Twice(captiondb.LmdbReader(small_file), crop=RandomResizedCrop(8)), 9, 3)
    epochs = [[sample[0] for step in run(loaders) for sample in step] for _ in range(2)]
    assert (
        epochs[0] != epochs[1] and set(Counter(epochs[0]).values()) == {2} and len(epochs[0]) == 80
    )


def test_padding_that_cannot_be_marked_is_refused_at_the_first_batch(small_file):
    dataset = dataset_of(small_file, process=lambda sample, rng: (sample["image"], 0))
    for loader in Loader(dataset, 16, pad=True, num_workers=0), ranks(dataset, 2, 3)[0]:
        with pytest.raises(ValueError, match=r"no place for `valid`.*drop_last"):
            next(iter(loader))
    unpadded = ranks(dataset, 3, 2)[0], ranks(dataset, 2, 3, drop_last=True)[0]
    assert [sum(len(images) for images, _ in loader) for loader in unpadded] == [20, 12]
    marked = dataset_of(small_file, process=lambda sample, rng: (sample["image"], sample["valid"]))
    assert sum(valid.sum() for loader in ranks(marked, 2, 3) for _, valid in loader) == 40


@pytest.mark.parametrize("options", [{"rank": 1}, {"world_size": 2}])
def test_half_of_a_share_is_refused(small_file, options):
    with pytest.raises(ValueError, match="both rank and world_size"):
        list(Loader(dataset_of(small_file), 4, **options))


def test_a_launched_rank_with_no_process_group_is_refused(small_file, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    dataset = dataset_of(small_file)
    for loader in Loader(dataset, 8), dataset.batch_sampler(8), Loader(dataset, 8, rank=0):
        assert len(loader) == 5  # A trainer may still start one.
        with pytest.raises(ValueError, match=r"WORLD_SIZE is 4.*init_process_group"):
            next(iter(loader))
    assert len(samples(Loader(dataset, 8, world_size=1))) == 40
    assert len(samples(Loader(dataset, 5, rank=3, world_size=4))) == 10
