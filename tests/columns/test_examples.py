"""The examples of columns, run in this process so that their libraries load once."""

import re
import runpy

import pytest
import torch

import captiondb
from captiondb import LmdbReader
from captiondb.sources.demo import draw_dataset
from tests.support import ROOT

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("column examples")]


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    draw_dataset(folder / "coco", {"train": 100})
    captiondb.pack(folder / "coco", folder / "train.lmdb", split="train")
    return folder / "train.lmdb"


@pytest.fixture
def run(shapes, tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)

    def printed(name, steps):
        arguments = shapes, tmp_path / "columns.lmdb", "--steps", steps
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        with torch.random.fork_rng([]):
            runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return printed


def learns(printed):
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", printed).groups())
    return last < 0.9 * first


def test_latents_are_cached_once_and_a_unet_learns_from_them(run):
    pytest.importorskip("diffusers")
    printed = run("cache_latents.py", 20)
    assert "cached 100 of 100" in printed and learns(printed), printed
    assert "cached 0 of 100" in run("cache_latents.py", 1)


def test_the_best_scored_pairs_are_kept_and_learnt(run, shapes, tmp_path):
    printed = run("filter_by_score.py", 30)
    records = LmdbReader(shapes).join(tmp_path / "columns.lmdb").records()
    least = sorted(record.extra["clip_score"] for record in records)[70]
    assert f"kept 30 of 100 pairs, from {least:.4f} up" in printed and learns(printed), printed


def test_half_of_the_samples_get_a_new_caption(run):
    assert "50% of the samples had a new caption" in run("swap_captions.py", 25)
