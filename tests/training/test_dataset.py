import random

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import transforms

import captiondb
from captiondb import CaptionDataset, CenterCrop, LmdbReader, RandomResizedCrop
from tests.support import make_records, pillow_pixels
from tests.training.support import dataset_of, plain, samples


def noisy(image):
    return image.float() + torch.rand(()) + random.random() + np.random.rand()


def test_without_a_crop_a_sample_is_the_whole_image(small_file):
    dataset = CaptionDataset(LmdbReader(small_file, shuffle=False), caption="first")
    fetched = dataset.__getitems__(range(40))
    for sample, (image_id, data, captions) in zip(fetched, make_records(40), strict=True):
        assert list(sample) == ["image", "image_id", "caption"]
        assert (sample["image_id"], sample["caption"]) == (image_id, captions[0])
        assert sample["image"].dtype == torch.uint8 and sample["image"].is_contiguous()
        assert np.array_equal(sample["image"].permute(1, 2, 0), pillow_pixels(data))


def test_a_sample_depends_on_seed_epoch_and_record_alone(small_file, tmp_path):
    def by_id(path=small_file, epoch=2, batch_size=7, **reader_options):
        dataset = dataset_of(path, reader_options)
        dataset.set_epoch(epoch)
        return set(samples(DataLoader(dataset, batch_size)))

    captiondb.pack(make_records(40)[::-1], tmp_path / "reversed.lmdb", codec="copy")
    assert by_id() == by_id(shuffle=False, batch_size=1) == by_id(tmp_path / "reversed.lmdb")
    assert by_id(percentage=25) < by_id()
    assert not by_id() & by_id(epoch=3) and not by_id() & by_id(seed=1)
    assert not by_id(epoch=1, seed=0) & by_id(epoch=0, seed=1)


def test_set_shuffle_seed_changes_the_order_only(small_file):
    dataset = dataset_of(small_file)
    dataset.set_epoch(1)
    before = samples(DataLoader(dataset, 8))
    dataset.reader.set_shuffle_seed(9)
    after = samples(DataLoader(dataset, 8))
    assert before != after and set(before) == set(after)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_the_main_processs_batches_in_every_epoch(small_file, method):
    cv2.resize(np.zeros((900, 900, 3), np.uint8), (2000, 2000))  # The parent has used threads.
    torch.ones(500, 500) @ torch.ones(500, 500)
    dataset = dataset_of(small_file, transform=transforms.ColorJitter(0.5))
    workers = DataLoader(
        dataset, 8, num_workers=2, persistent_workers=True, multiprocessing_context=method
    )
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert plain(workers) == plain(DataLoader(dataset, 8))


def test_without_an_epoch_crops_follow_torchs_generator_and_never_repeat(small_file):
    dataset = dataset_of(small_file)
    loader = DataLoader(dataset, 8, num_workers=2, persistent_workers=True)
    assert not set(samples(loader)) & set(samples(loader))
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(plain(dataset[0]))
    assert runs[0] == runs[1] != plain(dataset[0])


def test_a_transform_is_seeded_for_each_call_and_the_generators_are_restored(small_file):
    dataset, bare = dataset_of(small_file, transform=noisy), dataset_of(small_file)
    for each in (dataset, bare):
        each.set_epoch(0)

    def noise_and_next_draw(indices, seed):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        noise = [float((dataset[i]["image"] - bare[i]["image"]).mean()) for i in indices]
        return noise, float(noisy(torch.zeros(())))

    noise, draw = noise_and_next_draw([0, 1], seed=1)
    assert noise[0] != noise[1]
    assert noise_and_next_draw([1, 0], seed=2)[0] == noise[::-1]
    assert noise_and_next_draw([], seed=1)[1] == draw


def test_process_sees_the_transformed_sample_and_may_return_anything(small_file):
    def process(sample, rng):
        return sample["image"].dtype, sample["caption"], rng.random()

    dataset = dataset_of(
        small_file, {"shuffle": False}, transform=noisy, process=process, caption="first"
    )
    dataset.set_epoch(0)
    first = dataset[0]
    assert first[:2] == (torch.float32, "picture 100, caption 0")
    assert dataset[0] == first and dataset[1][2] != first[2]
    dataset.set_epoch(1)
    assert dataset[0][2] != first[2]


def test_views_are_independent_and_the_first_is_the_single_crop(small_file):
    crop = RandomResizedCrop(16)
    views = dataset_of(small_file, crop={"image": crop, "view2": crop, "small": CenterCrop(8)})
    single = dataset_of(small_file, crop=crop)
    (batch,), (expected,) = captiondb.Loader(views, 40), captiondb.Loader(single, 40)
    assert batch["image"].equal(expected["image"]) and batch["small"].shape == (40, 3, 8, 8)
    assert not any(a.equal(b) for a, b in zip(batch["image"], batch["view2"], strict=True))


def test_included_fields_are_of_the_source_image(tmp_path):
    records = [(*record, {f"key {record[0]}": 1}) for record in make_records(3)]
    captiondb.pack(records, tmp_path / "a.lmdb", short_edge_size=20)
    dataset = dataset_of(
        tmp_path / "a.lmdb", {"shuffle": False}, include=["extra", "original_size"]
    )
    for loader in (
        captiondb.Loader(dataset, 3),
        DataLoader(dataset, 3, collate_fn=dataset.collate),
    ):
        (batch,) = loader
        assert batch["extra"] == [record[3] for record in records]
        assert batch["original_size"].tolist() == [[40, 48], [48, 56], [56, 64]]


def test_no_loader_bypasses_a_subclasss_getitem(small_file):
    class Labelled(CaptionDataset):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return sample | {"label": sample["image_id"] % 2}

    dataset = Labelled(LmdbReader(small_file), crop=RandomResizedCrop(8))
    dataset.set_epoch(0)
    stock = list(DataLoader(ConcatDataset([dataset]), 8))
    assert stock[0]["label"].equal(stock[0]["image_id"] % 2)
    assert plain(captiondb.Loader(dataset, 8, num_workers=2)) == plain(stock)


@pytest.mark.parametrize(
    "options",
    [
        {"crop": transforms.RandomResizedCrop(8)},
        {"crop": {}},
        {"crop": {"caption": CenterCrop(8)}},
        {"flip": 2},
        {"caption": "last"},
        {"caption_dropout": -1},
        {"include": ["url"]},
        {"transform": 3},
    ],
)
def test_wrong_arguments_are_refused(small_file, options):
    with pytest.raises((ValueError, TypeError)):
        dataset_of(small_file, **options)
