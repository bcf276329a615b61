import gc
import os
import random
import signal
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms

import captiondb
from captiondb import Loader
from captiondb.pipeline import render
from captiondb.runtime.threads import Threads
from captiondb.store.read.packed import PackedStore
from captiondb.training.delivery import prefetch_one
from tests.support import image_bytes, make_records, picture
from tests.training.support import dataset_of, plain, samples, workers_alive

HOOKS = [
    {},
    {"augment": [captiondb.ColorJitter(0.4, hue=0.1), captiondb.RandAugment()]},
    {"transform": transforms.ColorJitter(0.4)},
    {"process": lambda s, rng: s | {"x": rng.random()}},
]


@pytest.mark.parametrize("hooks", HOOKS, ids=["threads", "augment", "transform", "process"])
def test_batches_equal_a_stock_dataloaders_for_any_workers(small_file, hooks, monkeypatch):
    monkeypatch.setattr(render, "PART_IMAGES", 3)
    include = ["flipped", "crop_top_left", "original_size", "target_size"]
    dataset = dataset_of(small_file, include=include, caption_dropout=0.2, **hooks)
    loaders = [Loader(dataset, 7, num_workers=workers) for workers in (0, 1, 3)]
    loaders.append(DataLoader(dataset, batch_sampler=dataset.batch_sampler(7), num_workers=2))
    for epoch in range(2):
        dataset.set_epoch(epoch)
        expected = plain(DataLoader(dataset, 7))
        for loader in loaders:
            assert len(loader) == len(expected) == 6
            assert plain(loader) == expected


def test_one_batch_may_hold_every_way_of_storing_an_image(tmp_path):
    pixels = picture(300, 400)
    images = [image_bytes(pixels, orientation=6), image_bytes(pixels, progressive=True), pixels]
    images += [image_bytes(pixels, "WEBP", orientation=3), image_bytes(pixels)]
    captiondb.pack(
        [(f"id {i}", image, ["a"]) for i, image in enumerate(images)], tmp_path / "a.lmdb"
    )
    dataset = dataset_of(tmp_path / "a.lmdb")
    dataset.set_epoch(0)
    (batch,) = Loader(dataset, 5)
    assert batch["image_id"] == [dataset[i]["image_id"] for i in range(5)]
    assert all(batch["image"][i].equal(dataset[i]["image"]) for i in range(5))


def test_every_pass_is_a_whole_new_epoch_and_iter_alone_is_none(small_file):
    dataset = dataset_of(small_file)
    reference = Loader(dataset, 8)
    epochs = [plain(reference) for _ in range(3)]
    loader = Loader(dataset, 8)
    iter(loader), iter(loader)
    assert plain(islice(loader, 2)) == epochs[0][:2]
    assert plain(loader) == epochs[1]
    assert plain(loader) == epochs[2]
    for _ in range(2):
        loader.set_epoch(1)
        assert plain(islice(loader, 3)) == epochs[1][:3]


def test_a_batch_owns_its_memory(small_file):
    loader = Loader(dataset_of(small_file), 4, num_workers=2)
    kept = [
        (batch["image"][1:].numpy()[0], batch["image"][1].clone())
        for batch in islice(loader, 0, None, 3)
    ]
    for _ in range(2):
        for batch in loader:
            batch["image"].zero_()
    assert all(copy.equal(torch.from_numpy(view)) for view, copy in kept)


def test_prefetch_is_bounded(small_file, monkeypatch):
    read, headers = [], PackedStore.headers
    monkeypatch.setattr(
        PackedStore, "headers", lambda store, at, **_: (read.extend(at), headers(store, at))[1]
    )
    batches = iter(Loader(dataset_of(small_file), 1, num_workers=2))
    next(batches)
    time.sleep(0.2)
    assert 1 < len(read) <= 8


def test_no_thread_outlives_a_pass(small_file):
    gc.collect()
    before, loader = workers_alive(), Loader(dataset_of(small_file), 4, num_workers=2)
    for _ in loader:
        assert workers_alive() - before
        break
    assert not workers_alive() - before
    list(loader)
    assert not workers_alive() - before


INTERRUPTED = """
import sys, captiondb
hook = {"transform": abs} if sys.argv[2] == "processes" else {}
reader = captiondb.LmdbReader(sys.argv[1])
dataset = captiondb.CaptionDataset(reader, crop=captiondb.Resize(400), **hook)
loader = captiondb.Loader(dataset, 4, num_workers=2)
while True:
    for batch in loader:
        print(flush=True)
"""


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_ctrl_c_ends_every_worker(small_file, kind):
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTED, small_file, kind],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:  # Python ignores one that lands in any library's __del__.
            os.killpg(process.pid, signal.SIGINT)
        # The pipes close only when every process that inherited them has gone.
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_error_in_a_hook_names_the_record(small_file, workers, raised, seen):
    def process(sample, rng):
        if sample["image_id"] == 117:
            raise raised("boom")
        return sample

    before = workers_alive()
    with pytest.raises(seen, match=r"boom.*image_id 117"):
        list(Loader(dataset_of(small_file, process=process), 4, num_workers=workers))
    assert not workers_alive() - before


def test_a_collate_fn_is_reproducible_and_leaves_the_generators_alone(small_file):
    def collate(rows):
        return [row["image"] for row in rows], random.random(), torch.rand(1)

    state = torch.get_rng_state()
    runs = [
        plain(
            Loader(
                dataset_of(small_file, crop=None, **hooks),
                8,
                num_workers=workers,
                collate_fn=collate,
            )
        )
        for hooks, workers in (({}, 0), ({}, 2), ({"transform": abs}, 2))
    ]
    assert runs[0] == runs[1] == runs[2] and runs[0][0][1] != runs[0][1][1]
    assert torch.get_rng_state().equal(state)


def test_mixed_sizes_without_a_crop_say_what_to_do(small_file):
    with pytest.raises(ValueError, match="crop"):
        list(Loader(dataset_of(small_file, crop=None), 8))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.half, torch.double])
@pytest.mark.parametrize("hooks", [{}, {"transform": abs}], ids=["threads", "processes"])
def test_normalising_equals_torchvisions(small_file, dtype, hooks):
    mean, std, dataset = (0.48, 0.45, 0.4), (0.26, 0.27, 0.28), dataset_of(small_file, **hooks)
    (batch,), (raw,) = (
        Loader(dataset, 40, device="cpu", mean=mean, std=std, dtype=dtype),
        Loader(dataset, 40),
    )
    expected = transforms.Normalize(mean, std)(raw["image"] / 255)
    tolerance = 1e-6 if dtype == torch.double else 0
    torch.testing.assert_close(
        batch["image"], expected.to(dtype or torch.float32), rtol=0, atol=tolerance
    )
    assert batch["image_id"].equal(raw["image_id"])


def test_every_tensor_goes_to_the_device(small_file):
    (batch,) = Loader(
        dataset_of(small_file, include=["flipped"]), 40, device="meta", dtype=torch.half
    )
    assert {batch[name].device.type for name in ("image", "image_id", "flipped")} == {"meta"}
    assert batch["image"].dtype == torch.half and len(batch["caption"]) == 40


def test_looking_one_ahead_keeps_an_error_in_its_turn():
    made, seen = [], []

    def items():
        for number in range(3):
            made.append(number)
            yield number
        raise KeyError

    with pytest.raises(KeyError):
        for item in prefetch_one(items()):
            seen.append((item, len(made)))
    assert seen == [(0, 2), (1, 3), (2, 3)]


def test_a_loader_sees_set_keys_on_its_next_pass(small_file):
    dataset = dataset_of(small_file, transform=abs)
    loader = Loader(dataset, 8, num_workers=1)
    list(loader)
    dataset.reader.set_keys([b"3", b"3"])
    first, second = samples(loader)
    assert len(loader) == 1 and first[0] == second[0] == make_records(4)[3][0] and first != second


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"num_workers": -1},
        {"rank": 2, "world_size": 2},
        {"std": 0},
        {"mean": (1, 2)},
        {"dtype": torch.int8},
    ],
)
def test_wrong_arguments_are_refused(small_file, options):
    with pytest.raises((ValueError, TypeError)):
        Loader(dataset_of(small_file), **{"batch_size": 4} | options)


def test_a_pool_can_be_stopped_from_one_of_its_own_threads():
    # as when the garbage collector finds an abandoned iterator there
    pool = Threads(1)
    assert pool.submit(pool.stop).exception(30) is None


def test_an_error_in_a_tokenizer_names_the_record(small_file):
    def tokenizer(text):
        return [1 // (not text.startswith("picture 117"))]

    with pytest.raises(ZeroDivisionError, match="image_id 117"):
        list(Loader(dataset_of(small_file, tokenizer=tokenizer, max_length=2, pad_id=0), 8))


def test_a_mean_on_the_scale_of_bytes_is_refused(small_file):
    with pytest.raises(ValueError, match="255"):
        list(Loader(dataset_of(small_file), 8, mean=(124, 116, 104)))


def test_a_repr_shows_the_settings_that_were_given(small_file):
    dataset = dataset_of(small_file, caption="first", transform=abs)
    crop = repr(captiondb.RandomResizedCrop(16))
    assert repr(dataset) == (
        f"CaptionDataset({dataset.reader!r}, crop={crop}, flip=0.5, caption='first', transform=abs)"
    )
    assert repr(Loader(dataset, 8, num_workers=2, drop_last=True, mean=0.5, std=0.25)) == (
        f"Loader({dataset!r}, batch_size=8, drop_last=True, num_workers=2, mean=[0.5], "
        "std=[0.25], dtype=torch.float32)"
    )
    assert repr(dataset.batch_sampler(4)) == "BatchSampler(batch_size=4)"


def test_an_8_bit_float_is_normalised_in_32_bits(small_file):
    dataset, narrow = dataset_of(small_file), torch.float8_e4m3fn
    wide, given = (next(iter(Loader(dataset, 4, mean=0.4, dtype=one))) for one in (None, narrow))
    assert torch.equal(given["image"].float(), wide["image"].to(narrow).float())


@pytest.mark.parametrize("arguments", [{"mean": (0.5, np.nan, 0.5)}, {"std": np.inf}])
def test_a_mean_or_std_that_would_wipe_out_the_images_is_refused(small_file, arguments):
    with pytest.raises(ValueError, match="must be finite"):
        Loader(dataset_of(small_file), 4, **arguments)
