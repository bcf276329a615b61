"""What an index names, and whose an epoch is, under PyTorch's ordinary habits."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    StackDataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    random_split,
)

from captiondb import CaptionDataset, CenterCrop, LmdbReader, Loader, Mix, RandomResizedCrop
from tests.support import make_records
from tests.training.support import dataset_of, plain, samples

IDS = list(range(100, 140))
WORKERS = {
    "no workers": {},
    "fork": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "spawn": {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
}
ANY_WORKERS = pytest.mark.parametrize(
    "workers",
    [*list(WORKERS.values())[:3], pytest.param(WORKERS["spawn"], marks=pytest.mark.integration)],
    ids=WORKERS,
)


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def ids(batches):
    """Of a reader's batches or a dataset's."""
    columns = (batch["image_id"] if isinstance(batch, dict) else batch[0] for batch in batches)
    return [image_id for column in columns for image_id in column.tolist()]


def order_of(path, epoch):
    loader = Loader(dataset_of(path), 40, num_workers=0)
    loader.set_epoch(epoch)
    return ids(loader)


class Part(Dataset):
    """As people write their own."""

    def __init__(self, dataset, indices):
        self.dataset, self.indices = dataset, indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.dataset[self.indices[index]]


def test_an_index_is_a_row_until_an_epoch_is_set(small_file):
    reader = LmdbReader(small_file)
    dataset = CaptionDataset(reader, crop=RandomResizedCrop(8))
    assert [item[0] for item in reader] == [one["image_id"] for one in dataset] == IDS
    assert ids(DataLoader(reader, 7)) == ids(DataLoader(dataset, 7)) == reader.ids()
    reader.set_epoch(3)
    assert [item[0] for item in reader] == [one["image_id"] for one in dataset] != IDS
    assert ids(DataLoader(reader, 7)) == ids(DataLoader(dataset, 7)) == order_of(small_file, 3)


@ANY_WORKERS
def test_random_split_never_trains_on_validation(small_file, workers):
    dataset = dataset_of(small_file)
    train, validation = random_split(dataset, [30, 10])
    loaders = DataLoader(train, 8, shuffle=True, **workers), DataLoader(validation, 8)
    crops = set()
    for epoch in range(4):
        dataset.set_epoch(epoch)
        trained = samples(loaders[0])
        assert sorted(sample[0] for sample in trained) == sorted(IDS[i] for i in train.indices)
        assert ids(loaders[1]) == [IDS[i] for i in validation.indices]
        crops |= set(trained)
    assert len(crops) == 120


@ANY_WORKERS
def test_a_sampler_names_rows_and_a_sequence_follows_the_epoch(small_file, workers):
    dataset = dataset_of(small_file)
    weights = [image_id % 4 == 0 for image_id in dataset.reader.ids()]
    sampled = DataLoader(dataset, 8, sampler=WeightedRandomSampler(weights, 10, False), **workers)
    in_sequence = DataLoader(dataset, 8, **workers)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert sorted(ids(sampled)) == IDS[::4]
        assert ids(in_sequence) == order_of(small_file, epoch)


HOLDERS = {
    "Subset": lambda one: DataLoader(Subset(one, range(5)), 3),
    "Subset of a ConcatDataset": lambda one: DataLoader(Subset(ConcatDataset([one]), range(5)), 3),
    "SubsetRandomSampler": lambda one: DataLoader(one, 3, sampler=SubsetRandomSampler(range(5))),
    "list": lambda one: DataLoader(one, 3, sampler=[0, 1, 2, 3, 4]),
    "batches": lambda one: DataLoader(one, batch_sampler=[[0, 1], [2, 3, 4]]),
    "own subset": lambda one: DataLoader(Part(one, range(5)), 3),
    "own subset, by hand": lambda one: DataLoader(list(Part(one, range(5))), 3),
    "own subsets, joined": lambda one: DataLoader(Part(one, [0, 1]) + Part(one, [2, 3, 4]), 3),
    "own subset, shuffled": lambda one: DataLoader(Part(one, range(5)), 3, shuffle=True),
}


def cropped(reader):
    return CaptionDataset(reader, crop=CenterCrop(8))


@pytest.mark.parametrize("wrap", [lambda one: one, cropped], ids=["reader", "dataset"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_stored_indices_keep_their_records_or_name_split(small_file, holder, wrap):
    source = wrap(LmdbReader(small_file))
    for epoch in range(3):
        source.set_epoch(epoch)
        assert sorted(ids(HOLDERS[holder](source))) == IDS[:5]
    with pytest.raises(ValueError, match=r"shuffle=True.*reader\.split"):
        list(HOLDERS[holder](wrap(LmdbReader(small_file, shuffle=True))))


def test_a_longer_wrapper_keeps_its_records_too(small_file):
    dataset = dataset_of(small_file)
    dataset.set_epoch(1)
    assert ids(DataLoader(Part(dataset, [*range(30)] * 2), 8)) == IDS[:30] * 2


@ANY_WORKERS
@pytest.mark.parametrize("make", [LmdbReader, lambda path: LmdbReader(path).weighted([1] * 40)])
def test_an_epoch_that_is_set_during_a_pass_loses_no_record_of_it(small_file, make, workers):
    dataset = cropped(make(small_file))
    loader = DataLoader(dataset, 4, **workers)
    batches = iter(loader)
    first = next(batches)
    dataset.set_epoch(1)
    assert sorted(ids([first, *batches])) == IDS
    assert ids(loader) == ids(Loader(dataset, 4))


def test_a_hook_that_indexes_the_reader_gets_the_same_with_any_workers(small_file):
    reader = LmdbReader(small_file, shuffle=True)
    dataset = CaptionDataset(
        reader, process=lambda one, rng: reader.record(rng.integers(40)).image_id
    )
    assert plain(Loader(dataset, 8, num_workers=1)) == plain(Loader(dataset, 8, num_workers=0))


def test_a_subclass_may_take_other_arguments_and_indices(small_file):
    class Flexible(CaptionDataset):
        def __getitem__(self, index, tries=1):
            if getattr(index, "ndim", 0):
                return [self[one] for one in index]
            return (
                self.__getitem__(index + 1, 0) if tries else super().__getitem__(index)["image_id"]
            )

    assert Flexible(LmdbReader(small_file))[torch.arange(3)] == [101, 102, 103]


def test_a_subset_or_stack_that_is_indexed_by_hand_keeps_its_records(small_file):
    reader = LmdbReader(small_file)
    reader.set_epoch(2)
    assert [item[0] for item in Subset(reader, [3, 1])] == [103, 101]
    assert [(item[0], label) for item, label in StackDataset(reader, IDS)] == [(n, n) for n in IDS]


@pytest.mark.parametrize("shuffle", [None, True])
def test_samplers_that_take_every_index_give_every_record(small_file, shuffle):
    dataset = dataset_of(small_file, {"shuffle": shuffle})
    dataset.set_epoch(1)
    ranks = [DataLoader(dataset, 8, sampler=DistributedSampler(dataset, 2, n)) for n in range(2)]
    assert sorted(ids(ranks[0]) + ids(ranks[1])) == IDS
    assert sorted(ids(DataLoader(dataset, 8, shuffle=True))) == IDS


def test_the_batch_sampler_gives_rows(small_file):
    dataset = dataset_of(small_file)
    rows = [row for batch in dataset.batch_sampler(7) for row in batch]
    assert [IDS[row] for row in rows] == order_of(small_file, 0)


class Labelled(CaptionDataset):
    def __getitem__(self, index):
        own = {"listed": IDS[index], "looked up": self.reader.record(index).image_id}
        return super().__getitem__(index) | own


def test_a_subclass_finds_the_samples_record_at_its_index(small_file):
    dataset = Labelled(LmdbReader(small_file), crop=CenterCrop(8))
    dataset.reader.set_epoch(1)
    dataset.set_epoch(2)
    by_hand = [dataset.collate([dataset[index] for index in range(40)])]
    for batches in Loader(dataset, 40, num_workers=1), DataLoader(dataset, 40), by_hand:
        (batch,) = batches
        for name in "image_id", "listed", "looked up":
            assert batch[name].tolist() == order_of(small_file, 2)


def test_a_subclass_that_holds_indices_keeps_its_records_under_a_loader(small_file):
    class Even(CaptionDataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return super().__getitem__(2 * index)

    loader = Loader(Even(LmdbReader(small_file), crop=CenterCrop(8)), 8, num_workers=0)
    first, second = ids(loader), ids(loader)
    assert first != second and sorted(first) == sorted(second) == IDS[::2]


def test_stored_order_is_logged_once_and_only_beside_a_random_crop(small_file, logs):
    dataset, ordered = dataset_of(small_file), dataset_of(small_file)
    ordered.set_epoch(0)
    quiet = [dataset_of(small_file, crop=CenterCrop(8)), dataset_of(small_file, {"shuffle": False})]
    for loader in (
        DataLoader(dataset, 8, True),
        *(DataLoader(one, 8) for one in (ordered, *quiet)),
    ):
        list(loader)
    assert dataset[0] and logs == []
    list(DataLoader(dataset, 8)), list(DataLoader(dataset, 8))
    assert ["stored order" in line for line in logs] == [True]


@pytest.mark.parametrize(
    "make", [Subset, lambda one, _: ConcatDataset([one])], ids=["split", "Mix"]
)
def test_torchs_own_views_are_answered_with_ours(small_file, make, request):
    dataset = dataset_of(small_file)
    for refused in (
        lambda: Loader(make(dataset, [0]), 1),
        lambda: CaptionDataset(make(dataset.reader, [0])),
        lambda: Mix([make(dataset.reader, [0])], [1]),
    ):
        with pytest.raises(TypeError, match=f"Use .*{request.node.callspec.id}"):
            refused()


@pytest.mark.parametrize("workers", [0, 1])
def test_all_captions_stay_with_their_record_under_the_default_collate(small_file, workers):
    tokens = {"tokenizer": lambda text: list(text.encode()), "max_length": 9, "pad_id": 0}
    dataset = dataset_of(small_file, caption="all", **tokens)
    (batch,) = DataLoader(dataset, 40, num_workers=workers)
    expected = [record[2] for record in make_records(40)]
    assert batch["caption"] == expected and type(batch) is dict
    assert [len(rows) for rows in batch["input_ids"]] == list(map(len, expected))
    renamed = dataset_of(small_file, caption="all", process=lambda one, rng: (one["caption"], 0))
    assert next(iter(DataLoader(renamed, 40, num_workers=workers)))[0] == expected


def mix_of(path):
    reader = LmdbReader(path)
    return Mix([reader[:20], reader[20:]], [1, 3])


@ANY_WORKERS
def test_with_no_epoch_each_pass_over_a_mix_is_a_whole_new_epoch(small_file, workers):
    loader = DataLoader(cropped(mix_of(small_file)), 7, True, **workers)
    passes = [Counter(ids(loader)) for _ in range(12)]
    for drawn in passes:
        assert sum(drawn[image_id] for image_id in IDS[:20]) == 10
        assert {drawn[image_id] for image_id in IDS[:20]} == {0, 1}
        assert all(drawn[image_id] for image_id in IDS[20:])
    assert sorted(set().union(*passes)) == IDS


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_ranks_with_a_distributed_sampler_share_each_passs_draws(small_file, workers, sets_epoch):
    dataset, ranks = cropped(mix_of(small_file)), []
    for rank in range(2):
        torch.manual_seed(rank)
        sampler, passes = DistributedSampler(dataset, 2, rank), []
        loader = DataLoader(dataset, 10, sampler=sampler, num_workers=workers)
        for epoch in range(3):
            sampler.set_epoch(epoch * sets_epoch)
            passes.append(ids(loader))
        ranks.append(passes)
    drawn = [frozenset(first + second) for first, second in zip(*ranks, strict=True)]
    assert len(set(drawn)) == 3 and {len(one) for one in drawn} == {30}


def test_with_no_epoch_a_weighted_view_draws_from_torchs_generator(small_file):
    loader = DataLoader(LmdbReader(small_file).weighted([1] * 40, epoch_size=10), 4)
    passes = [ids(loader) for _ in range(40)]
    assert {len(set(drawn)) for drawn in passes} == {10} and len(set().union(*passes)) == 40
    torch.manual_seed(0)
    assert ids(loader) == passes[0]
    loader.dataset.set_epoch(1)
    assert ids(loader) == ids(loader)


def test_a_split_of_draws_is_refused(small_file):
    for source in mix_of(small_file), LmdbReader(small_file).weighted([1] * 40):
        with pytest.raises(ValueError, match=r"reader\.split"):
            random_split(CaptionDataset(source), [30, 10])[1][0]
        for holder in "list", "own subset":
            with pytest.raises(ValueError, match=r"reader\.split"):
                list(HOLDERS[holder](source))


@pytest.mark.parametrize("owner", ["dataset", "reader"])
def test_a_loader_made_inside_the_loop_takes_the_epoch(small_file, owner):
    reference, dataset = Loader(dataset_of(small_file), 8), dataset_of(small_file)
    for epoch in range(3):
        (dataset if owner == "dataset" else dataset.reader).set_epoch(epoch)
        assert plain(Loader(dataset, 8)) == plain(reference)


def test_the_latest_of_the_datasets_epoch_the_loaders_and_a_checkpoint_counts(small_file):
    dataset = dataset_of(small_file)
    loader = Loader(dataset, 8)
    dataset.set_epoch(5)
    assert ids(loader) + ids(loader) == order_of(small_file, 5) + order_of(small_file, 6)
    dataset.set_epoch(5)
    next(iter(loader))
    state = loader.state_dict()
    dataset.set_epoch(1)
    loader.set_epoch(2)
    assert ids(loader) == order_of(small_file, 2)
    dataset.set_epoch(0)
    loader.load_state_dict(state)
    assert ids(loader) == order_of(small_file, 5)[8:]
    loader.load_state_dict(state)
    dataset.set_epoch(5)
    assert ids(loader) == order_of(small_file, 5)[8:]


@ANY_WORKERS
def test_two_datasets_on_one_reader_have_their_own_epochs(small_file, workers):
    reader = LmdbReader(small_file)
    train, other = (CaptionDataset(reader, crop=RandomResizedCrop(8)) for _ in range(2))
    train.set_epoch(3)
    seen = []
    for number, batch in enumerate(DataLoader(train, 2, **workers)):
        seen += ids([batch])
        other.set_epoch(number)
    assert seen == order_of(small_file, 3) and reader[1][0] == 101


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))]
)
def test_a_copy_of_a_dataset_has_its_own_epoch_and_follows_its_reader(small_file, twin):
    dataset = dataset_of(small_file)
    dataset.set_epoch(1)
    other = twin(dataset)
    other.set_epoch(2)
    assert ids(DataLoader(dataset, 8)) == order_of(small_file, 1)
    other.reader.set_epoch(4)
    assert ids(DataLoader(other, 8)) == order_of(small_file, 4)
