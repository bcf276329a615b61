"""Two processes on gloo, killed in their second epoch and resumed. `rank.py` is what they run."""

import json
from functools import cache

import pytest

from tests.support import ROOT
from tests.training.trainers.rank import BATCH_SIZE, KILLED_AFTER, SAVED_AFTER, STEPS, TRAINERS
from tests.training.trainers.runs import (
    EPOCHS,
    has_each_record_once,
    make_dataset,
    torchrun,
    undisturbed,
)

RANKS = 0, 1
EACH_TRAINER = pytest.mark.parametrize("trainer", TRAINERS)
# With `--dist loadgroup`, one worker runs these, and each job is launched once.
pytestmark = pytest.mark.xdist_group("two_ranks")


@pytest.fixture(scope="module")
def journal(small_file, tmp_path_factory):
    """`journal(trainer, run, rank)`. A trainer's job is launched when it is first asked about."""

    @cache
    def launch(trainer):
        pytest.importorskip(trainer)
        folder = tmp_path_factory.mktemp(trainer)
        command = ROOT / "tests" / "training" / "trainers" / "rank.py", trainer, small_file, folder
        preload = trainer, "torch._dynamo", "tests.training.trainers.rank"
        return folder, *(torchrun(*command, turn, preload=preload) for turn in ("first", "second"))

    def read(trainer, run, rank):
        folder, first, second = launch(trainer)
        assert first.returncode != 0 and "SIGKILL" in first.stderr, first.stderr
        assert second.returncode == 0, second.stderr
        lines = (folder / f"{run}.{rank}.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    return read


def of_epoch(steps, epoch):
    return [step for step in steps if step["epoch"] == epoch]


def valid(steps, field):
    return [
        value
        for step in steps
        for value, counts in zip(step[field], step["valid"], strict=True)
        if counts
    ]


@EACH_TRAINER
def test_a_killed_and_resumed_run_has_an_undisturbed_runs_ids_pixels_and_weights(journal, trainer):
    for rank in RANKS:
        whole = journal(trainer, "undisturbed", rank)
        assert len(whole) == EPOCHS * STEPS
        assert journal(trainer, "killed", rank) == whole[:KILLED_AFTER]
        assert journal(trainer, "resumed", rank) == whole[SAVED_AFTER:]


@EACH_TRAINER
def test_each_record_is_valid_once_an_epoch_across_the_kill(journal, trainer):
    steps = [
        step
        for rank in RANKS
        for step in journal(trainer, "killed", rank)[:SAVED_AFTER]
        + journal(trainer, "resumed", rank)
    ]
    assert not all(all(step["valid"]) for step in steps)
    for epoch in range(EPOCHS):
        assert has_each_record_once(of_epoch(steps, epoch))


@EACH_TRAINER
def test_two_ranks_see_what_one_stock_dataloader_of_twice_the_batch_does(
    journal, trainer, small_file
):
    pairs = list(zip(*(journal(trainer, "undisturbed", rank) for rank in RANKS), strict=True))
    expected = undisturbed(make_dataset(small_file), 2 * BATCH_SIZE)
    for field in "ids", "pixels":
        assert [valid(pair, field) for pair in pairs] == [step[field] for step in expected]
    assert all(len(first["ids"]) == len(second["ids"]) for first, second in pairs)


@EACH_TRAINER
def test_a_stock_dataloader_that_the_trainer_leaves_alone_gives_loaders_batches(journal, trainer):
    for rank in RANKS:
        stock, whole = (journal(trainer, run, rank) for run in ("stock", "undisturbed"))
        for field in "ids", "valid", "pixels":
            assert [step[field] for step in stock] == [step[field] for step in whole]


def test_a_loader_made_before_lightning_starts_the_process_group_is_split(journal):
    assert journal("lightning", "undisturbed-group", 0) == [False]
    first, second = (of_epoch(journal("lightning", "undisturbed", rank), 0) for rank in RANKS)
    assert has_each_record_once(first + second)


def test_lightning_validates_on_each_record_once(journal):
    steps = [step for rank in RANKS for step in journal("lightning", "resumed-validation", rank)]
    assert has_each_record_once(of_epoch(steps, 1))
    assert has_each_record_once(of_epoch(steps, 2))


def test_lightning_refuses_to_split_the_batch_sampler_again(journal):
    for rank in RANKS:
        [refusal] = journal("lightning", "split-again", rank)
        assert "use_distributed_sampler=False" in refusal["error"]


@pytest.mark.parametrize(
    ("run", "ranks"), [("split-again", RANKS), ("buckets", RANKS), ("dispatched", [0])]
)
def test_the_batch_sampler_refuses_where_accelerate_would_lose_records(journal, run, ranks):
    for rank in ranks:
        [refusal] = journal("accelerate", run, rank)
        assert "Leave the DataLoader out of prepare" in refusal["error"]


def test_accelerate_may_split_a_batch_sampler_of_world_size_one(journal):
    first, second = (valid(journal("accelerate", "unsplit", rank), "ids") for rank in RANKS)
    assert len(first) == len(second) == STEPS * BATCH_SIZE
    assert set(first + second) == set(range(100, 137))
