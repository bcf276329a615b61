import re

import pytest
from PIL import Image

import captiondb
from tests.support import ROOT, run_cli, run_python
from tests.training.trainers.runs import torchrun

TRAIN, SWEEP = (ROOT / "examples" / name for name in ("train_clip.py", "low_data_sweep.py"))
# Validation gets 101 images, so that two ranks must pad its last batch. Chance is about 1%.
COUNT, VALIDATION = 505, 101
pytestmark = pytest.mark.xdist_group("examples")


def lines(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def score(line):
    """The validation loss, the accuracy in percent, and how many images were scored."""
    found = re.search(r"validation loss (\S+)  accuracy (\S+)% of (\d+)", line)
    return tuple(map(float, found.groups()))


def assert_learns(report):
    (loss_before, before, _), (loss_after, after, _) = score(report[0]), score(report[-1])
    assert before < 6 and after > 30, report
    assert loss_after < loss_before / 2, report
    assert {score(line)[2] for line in report} == {VALIDATION}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    lines(run_cli("demo", folder / "coco", "--count", COUNT))
    for split in "train", "val":
        captiondb.pack(folder / "coco", folder / f"{split}.lmdb", split=split)
    return folder / "train.lmdb", folder / "val.lmdb"


@pytest.fixture(scope="module")
def report(files):
    return lines(run_python(TRAIN, *files))


def test_the_model_learns(report):
    assert_learns(report)


def test_a_run_resumed_in_mid_epoch_prints_what_an_undisturbed_one_does(files, report, tmp_path):
    command = TRAIN, *files, "--checkpoint", tmp_path / "clip.pt", "--steps"
    assert lines(run_python(*command, 25)) == report[:2]
    resumed, *rest = lines(run_python(*command, 50))
    assert "resumed" in resumed
    assert score(resumed) == score(report[1])
    assert rest == report[2:3]


def test_two_ranks_learn_and_score_each_validation_image_once(files):
    assert_learns(lines(torchrun(TRAIN, *files)))


def test_the_sweep_shows_that_more_data_gives_a_better_model(files, tmp_path):
    pytest.importorskip("matplotlib")
    flags = "--percentages", 4, 100, "--seeds", 2, "--steps", 120, "--plot", tmp_path / "a.png"
    *runs, _ = lines(run_python(SWEEP, *files, *flags))
    reader = captiondb.LmdbReader(files[0])
    for run, percentage, seed in zip(runs, [4, 4, 100, 100], [0, 1, 0, 1], strict=True):
        subset = reader.subset(percentage, seed=seed)
        assert f" {len(subset)} images" in run and subset.digest() in run
    accuracies = [score(run)[1] for run in runs]
    assert min(accuracies[2:]) > 1.5 * max(accuracies[:2])
    assert Image.open(tmp_path / "a.png").convert("RGB").getcolors(8) is None
