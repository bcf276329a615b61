"""Users' own objects in the loop: pipelines, batches of their own types, and their mistakes."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from torchvision import transforms

from captiondb import CaptionDataset, CenterCrop, LmdbReader, Loader, pack
from tests.support import picture
from tests.training.support import dataset_of, plain


@pytest.fixture(scope="module")
def albumentations():
    return pytest.importorskip("albumentations")


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """One picture under 64 ids, so that samples differ only by their random numbers."""
    path = tmp_path_factory.mktemp("twins") / "twins.lmdb"
    pack([(number, picture(8, 8), ["a"]) for number in range(64)], path)
    return LmdbReader(path)


def distinct(batches):
    return len({image.numpy().tobytes() for batch in batches for image in batch["image"]})


def _apply(pipeline, image):
    return torch.from_numpy(pipeline(image=image.permute(1, 2, 0).numpy())["image"])


class Subclass(CaptionDataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"image": _apply(self.pipeline, sample["image"])}


def subclassed(reader, pipeline):
    dataset = Subclass(reader)
    dataset.pipeline = pipeline
    return dataset


WAYS = {
    "as it is": lambda reader, one: CaptionDataset(reader, transform=one),
    "in a closure": lambda reader, one: CaptionDataset(reader, transform=lambda x: _apply(one, x)),
    "deep inside": lambda reader, one: CaptionDataset(
        reader, transform=transforms.Compose([transforms.RandomApply([partial(_apply, one)], 1)])
    ),
    "in a subclass": subclassed,
}


@pytest.mark.integration
@pytest.mark.parametrize("way", WAYS)
def test_albumentations_draws_anew_for_each_sample_and_reproducibly(albumentations, twins, way):
    dataset = WAYS[way](twins, albumentations.Compose([albumentations.GaussNoise(p=1)]))
    stock = DataLoader(dataset, 8, num_workers=2)
    assert distinct([*stock, *stock]) == 128
    loaders = [Loader(dataset, 8, num_workers=workers) for workers in (0, 2)]
    epochs = [[*loader, *loader] for loader in loaders]
    assert plain(epochs[0]) == plain(epochs[1]) and distinct(epochs[0]) == 128


@pytest.mark.integration
def test_a_compose_gets_channels_last_and_its_steps_decide_independently(albumentations, twins):
    flips = albumentations.Compose([albumentations.HorizontalFlip(), albumentations.VerticalFlip()])
    (batch,) = Loader(CaptionDataset(twins, transform=flips), 64, num_workers=0)
    planes = picture(8, 8).transpose(2, 0, 1)
    expected = {np.flip(planes, axes).tobytes() for axes in [(), 1, 2, (1, 2)]}
    assert {image.numpy().tobytes() for image in batch["image"]} == expected


@pytest.mark.integration
def test_a_collate_fns_pipeline_is_seeded_and_left_as_it_was(albumentations, twins):
    noise, same = (albumentations.Compose([albumentations.GaussNoise(p=1)], seed=1) for _ in "ab")

    def collate(samples):
        return {"image": [_apply(noise, samples[0]["image"])]}

    dataset = CaptionDataset(twins, transform=abs)
    runs = [list(Loader(dataset, 8, num_workers=count, collate_fn=collate)) for count in (0, 2)]
    assert plain(runs[0]) == plain(runs[1]) and distinct(runs[0]) == 8
    assert np.array_equal(noise(image=picture())["image"], same(image=picture())["image"])


@dataclass(frozen=True, slots=True)
class Batch:
    images: torch.Tensor
    words: object
    more: object


def test_device_reaches_the_tensors_of_any_batch_but_not_a_sequences_batch_sizes(small_file):
    def collate(samples):
        words = pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
        images = torch.stack([sample["image"] for sample in samples])
        return Batch(images, words, [SimpleNamespace(masks=[torch.ones(1)], name="a")])

    batch = next(iter(Loader(dataset_of(small_file), 2, collate_fn=collate, device="meta")))
    moved = batch.images, batch.words.data, batch.words.unsorted_indices, batch.more[0].masks[0]
    assert all(tensor.is_meta for tensor in moved) and batch.more[0].name == "a"
    assert batch.words.batch_sizes.tolist() == [2, 2, 1]


def test_a_batch_that_cannot_be_pickled_is_an_error_and_no_hang(small_file):
    dataset = dataset_of(small_file, process=lambda sample, rng: lambda: sample)
    with pytest.raises(ValueError, match=r"cannot be pickled.*num_workers=0"):
        list(Loader(dataset, 4, num_workers=1, collate_fn=list))


def test_a_flip_swaps_sides_in_a_question_as_in_its_answer(tmp_path):
    def record(one, other):
        notes = [{"prompt": f"What is on the {one}?", "note": "left"}]
        extra = {"question": f"Who stands to the {other}?", "captions": notes}
        return 1, picture(), [f'A "Keep Right" sign is on the {one}.'], extra

    pack([record("left", "right")], path := tmp_path / "a.lmdb")
    options = {"crop": CenterCrop(8), "include": ["extra"]}
    for settings, expected in [
        ({"flip": 1}, record("right", "left")),
        ({"flip": 1, "swap_left_right": False}, record("left", "right")),
        ({"flip": 0}, record("left", "right")),
    ]:
        (batch,) = Loader(CaptionDataset(LmdbReader(path), **settings, **options), 1)
        assert (batch["caption"], batch["extra"][0]) == expected[2:]
