"""A stock DataLoader's batches lie in memory that is used again, but never while it is held."""

import os
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from captiondb import CaptionDataset, LmdbReader, Resize

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture(scope="module")
def dataset(small_file):
    return CaptionDataset(LmdbReader(small_file, shuffle=False).repeat(3), crop=Resize(160))


@pytest.fixture(scope="module")
def due(dataset):
    return torch.stack([sample["image"] for sample in dataset]).split(2)


def block_of(tensor):
    """The inode of the mapping that holds it."""
    if not Path("/proc/self/maps").exists():
        pytest.skip("this system does not list a process's mappings")
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *_ = line.split()
        low, high = (int(end, 16) for end in span.split("-"))
        if low <= tensor.data_ptr() < high:
            return inode


def test_a_few_blocks_serve_a_whole_loop(dataset, due):
    blocks = set()
    for batch, images in zip(DataLoader(dataset, 2, num_workers=1), due, strict=True):
        assert type(batch["image"]) is torch.Tensor
        assert torch.equal(batch["image"], images)
        blocks.add(block_of(batch["image"]))
        batch["image"].zero_()
    assert len(blocks) < 8 < len(due)


def test_ids_and_tokens_arrive_as_plain_tensors_that_hold_no_descriptor(small_file):
    reader = LmdbReader(small_file, shuffle=False)
    dataset = CaptionDataset(
        reader, crop=Resize(160), caption="first", tokenizer=str.encode, max_length=8, pad_id=0
    )
    batches = DataLoader(dataset, 2, num_workers=1)
    for batch, due in zip(batches, DataLoader(dataset, 2), strict=True):
        for name in "image_id", "input_ids", "attention_mask":
            assert type(batch[name]) is torch.Tensor and not batch[name].is_shared()
            assert batch[name].dtype == due[name].dtype and torch.equal(batch[name], due[name])


@pytest.mark.parametrize("keep", [lambda images: images, lambda images: images[1, :, 5:].numpy()])
def test_a_batch_or_a_view_that_is_kept_never_changes(dataset, due, keep):
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=True)
    kept = [keep(batch["image"]) for batch in loader]
    for _ in range(2):
        next(iter(loader))
    for batch in loader:
        batch["image"].zero_()
    del loader
    for found, images in zip(kept, due, strict=True):
        assert (torch.as_tensor(found) == torch.as_tensor(keep(images))).all()


def test_a_forked_child_keeps_a_batch_that_its_parent_drops(dataset, due):
    batches, (reading, writing) = iter(DataLoader(dataset, 2, num_workers=1)), os.pipe()
    first = next(batches)["image"].numpy()
    if not (child := os.fork()):
        os.read(reading, 1)
        os._exit(int((first != due[0].numpy()).any()))
    del first
    for batch in batches:
        batch["image"].zero_()
    os.write(writing, b"x")
    assert os.waitpid(child, 0)[1] == 0


class Remembering:
    """A wrapper that also gives the images of the batch before."""

    def __init__(self, dataset):
        self.dataset, self.before = dataset, None

    def __len__(self):
        return len(self.dataset)

    def __getitems__(self, indices):
        images = [sample["image"] for sample in self.dataset.__getitems__(indices)]
        before, self.before = self.before or images, images
        return [(own, other.clone()) for own, other in zip(images, before, strict=True)]


def test_samples_that_a_worker_keeps_do_not_change_with_their_batch(dataset, due):
    loader = DataLoader(Remembering(dataset), 2, num_workers=1, prefetch_factor=1)
    for number, (images, before) in enumerate(loader):
        assert torch.equal(images, due[number])
        assert torch.equal(before, due[max(number - 1, 0)])
        images.zero_()


def test_a_collate_of_your_own_may_change_a_batch_and_then_read_its_samples(dataset, due):
    def collate(samples):
        default_collate(samples)["image"].zero_()
        return default_collate(samples)["image"]

    batches = list(DataLoader(dataset, 2, num_workers=1, collate_fn=collate))
    assert all(map(torch.equal, batches, due))
