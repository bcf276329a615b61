import gc
import multiprocessing
import os
import pickle
import shutil
import signal
from itertools import islice

import pytest
import torch
from torchvision import transforms

from captiondb import LmdbReader, LmdbWriter, Loader, RandAugment
from tests.training.support import dataset_of, plain, workers_alive

SETTINGS = {"label": 0}


def with_pid(sample, rng):
    return sample | {"pid": os.getpid(), "label": SETTINGS["label"]}


def pids(batches):
    return {pid for batch in batches for pid in batch["pid"].tolist()}


def test_persistent_workers_last_from_pass_to_pass_and_end_with_the_loader(small_file):
    gc.collect()
    before = workers_alive()
    dataset = dataset_of(small_file, process=with_pid, transform=transforms.ColorJitter(0.4))
    passing = Loader(dataset, 8, num_workers=2)
    assert not pids(passing) & pids(islice(passing, 2)) and not workers_alive() - before
    loader = Loader(dataset, 8, num_workers=2, persistent_workers=True)
    first = pids(loader)
    assert len(first) == 2 and pids(islice(loader, 2)) == pids(loader) == first
    del loader
    assert not workers_alive() - before


def test_workers_that_ctrl_c_ended_between_passes_are_replaced(small_file):
    loader = Loader(
        dataset_of(small_file, process=with_pid), 8, num_workers=1, persistent_workers=True
    )
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # The worker inherits it.
    first = pids(loader)
    signal.signal(signal.SIGINT, handler)
    (worker,) = (child for child in multiprocessing.active_children() if child.pid in first)
    os.kill(worker.pid, signal.SIGINT)
    worker.join(30)
    assert len(second := pids(loader)) == 1 and second != first


@pytest.mark.parametrize("lasting", [False, True])
def test_a_pass_after_a_break_or_inside_another_has_its_own_batches(small_file, lasting):
    dataset = dataset_of(small_file, transform=abs)
    reference, loader = (
        Loader(dataset, 8, num_workers=workers, persistent_workers=lasting) for workers in (0, 2)
    )
    epochs = [plain(reference) for _ in range(3)]
    assert plain(islice(loader, 1)) == epochs[0][:1]
    outer = iter(loader)
    assert plain(next(outer)) == epochs[1][0]
    assert plain(loader) == epochs[2]
    assert plain(outer) == epochs[1][1:]
    loader.set_epoch(0)
    assert plain(pickle.loads(pickle.dumps(loader))) == epochs[0]


def test_the_next_pass_sees_what_the_program_changed(small_file, monkeypatch):
    resize = transforms.Resize(8)
    loader = Loader(dataset_of(small_file, transform=resize, process=with_pid), 40, num_workers=1)
    list(loader)
    resize.size = 12
    assert next(iter(loader))["image"].shape[-1] == 12
    monkeypatch.setitem(SETTINGS, "label", 7)
    assert next(iter(loader))["label"][0] == 7


def test_idle_workers_do_not_keep_a_closed_file_from_an_editor(small_file, tmp_path):
    dataset = dataset_of(shutil.copy(small_file, tmp_path), transform=abs)
    loader = Loader(dataset, 8, num_workers=1, persistent_workers=True)
    list(loader)
    dataset.reader.close()
    with LmdbWriter(tmp_path / small_file.name, "a") as writer:
        writer.remove(100)
    assert len(LmdbReader(tmp_path / small_file.name)) == 39


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.integration
def test_every_start_method_gives_the_same_batches(small_file, method):
    dataset = dataset_of(small_file, transform=transforms.ColorJitter(0.4), augment=RandAugment())
    loader = Loader(
        dataset, 8, num_workers=1, multiprocessing_context=method, persistent_workers=True
    )
    reference = Loader(dataset, 8, num_workers=0)
    assert plain(loader) == plain(reference)
    started = workers_alive()
    assert plain(loader) == plain(reference) and workers_alive() <= started


@pytest.mark.filterwarnings("ignore:Got pickle error", "ignore:Exception ignored")
def test_a_hook_that_cannot_be_pickled_is_named(small_file):
    dataset = dataset_of(small_file, transform=abs, process=lambda sample, rng: sample)
    loader = Loader(dataset, 8, num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(ValueError, match=r"process cannot be pickled.*top level"):
        list(loader)


@pytest.mark.parametrize("hooks", [{}, {"transform": abs}], ids=["threads", "processes"])
def test_a_process_forked_during_a_pass_is_told_so_and_can_start_its_own(small_file, hooks):
    dataset = dataset_of(small_file, **hooks)
    reference, loader = (Loader(dataset, 4, num_workers=workers) for workers in (0, 2))
    epochs, batches = [plain(reference) for _ in range(2)], iter(loader)
    next(batches)

    def in_child():
        torch.set_num_threads(1)
        with pytest.raises(RuntimeError, match="before the process was forked"):
            next(batches)
        gc.collect()
        assert plain(loader) == epochs[1]

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert plain(batches) == epochs[0][1:]
