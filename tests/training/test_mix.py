import pickle
from collections import Counter
from itertools import islice

import pytest
from torch.utils.data import DataLoader

import captiondb
from captiondb import AspectBuckets, CaptionDataset, LmdbReader, Loader, Mix, RandomResizedCrop
from tests.support import make_records
from tests.training.support import plain, samples


@pytest.fixture(scope="module")
def readers(small_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("mix") / "few.lmdb"
    captiondb.pack(make_records(7, first_id=0), path, codec="raw")
    return [LmdbReader(small_file), LmdbReader(path)]


def drawn_ids(mix, epoch):
    loader = Loader(CaptionDataset(mix, crop=RandomResizedCrop(2)), 500)
    loader.set_epoch(epoch)
    return [image_id for batch in loader for image_id in batch["image_id"].tolist()]


def test_sources_get_their_weights_and_cycle_without_replacement_across_epochs(readers):
    mix = Mix(readers, [0.7, 0.3], epoch_size=1500)
    epochs = [drawn_ids(mix, epoch) for epoch in range(2)]
    assert [sum(image_id >= 100 for image_id in epoch) for epoch in epochs] == [1050, 1050]
    for members in (range(100, 140), range(7)):
        own, size = [i for i in epochs[0] + epochs[1] if i in members], len(members)
        cycles = [own[at : at + size] for at in range(0, len(own) - size, size)]
        assert all(sorted(cycle) == list(members) for cycle in cycles)
        assert cycles[0] != cycles[1]
    assert epochs[0] != drawn_ids(Mix(readers, [0.7, 0.3], epoch_size=1500, seed=1), 0)


def test_a_rare_source_gets_its_turn_and_one_of_weight_zero_none(readers):
    rare, never = (Mix(readers, weights, epoch_size=10) for weights in ([99, 1], [1, 0]))
    assert sum(i < 100 for epoch in range(20) for i in drawn_ids(rare, epoch)) == 2
    assert min(drawn_ids(never, 0)) >= 100


def test_samples_name_their_source_and_a_repeat_gets_another_crop(readers):
    dataset = CaptionDataset(Mix(readers, [1, 1], epoch_size=56), crop=RandomResizedCrop(16))
    (batch,) = Loader(dataset, 56)
    assert batch["source"].equal((batch["image_id"] < 100).long())
    assert Counter(batch["image_id"].tolist())[3] == 4
    assert len({pixels for _, pixels, _ in samples([batch])}) == 56


def test_a_mix_stands_where_a_reader_does(readers):
    mix = Mix(readers, [1, 2])
    dataset = CaptionDataset(mix, crop=RandomResizedCrop(8))
    stock, loader = (
        DataLoader(dataset, 9, num_workers=1, persistent_workers=True),
        Loader(dataset, 9),
    )
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert plain(stock) == plain(loader)
    mix.set_epoch(1)
    assert [item[0] for item in pickle.loads(pickle.dumps(mix))] == drawn_ids(mix, 1)
    assert len(mix) == 47 and mix.record(5).image_id == mix[5][0]


def test_a_mix_resumes_with_buckets_and_refuses_other_weights(readers):
    def loader_of(weights):
        return Loader(CaptionDataset(Mix(readers, weights), crop=AspectBuckets(24, 4)), 4)

    expected, first, second = plain(loader_of([1, 1])), loader_of([1, 1]), loader_of([2, 2])
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert plain(second) == expected[3:]
    with pytest.raises(ValueError, match="weights"):
        loader_of([1, 2]).load_state_dict(first.state_dict())


def test_ids_of_both_types_collate_as_strings(readers, tmp_path):
    captiondb.pack([("cat", *make_records(1)[0][1:])], tmp_path / "a.lmdb")
    mix = Mix([readers[1], LmdbReader(tmp_path / "a.lmdb")], [7, 1])
    (batch,) = DataLoader(CaptionDataset(mix, crop=RandomResizedCrop(4)), 8)
    assert sorted(batch["image_id"]) == [*"0123456", "cat"]


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, float("nan")]])
def test_wrong_weights_are_refused(readers, weights):
    with pytest.raises(ValueError, match="weight"):
        Mix(readers, weights)
