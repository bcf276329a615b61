"""The manual's recipes, run as they are written on several ranks, avoid the frameworks' faults."""

import os
import re

import pytest
import torch
import torch.distributed as dist

from captiondb import Loader
from tests.manual.pages import examples
from tests.support import ROOT
from tests.training.gloo import on_ranks
from tests.training.trainers.rank import loss_of, make_model, make_optimizer
from tests.training.trainers.runs import RECORDS, has_each_record_once, make_dataset, seen

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")

PAGE = ROOT / "docs/trainers.md"


def recipe(words):
    (code,) = (example.code for example in examples(PAGE) if words in example.code)
    return code


def users_objects(path, steps):
    model = make_model()
    optimizer = make_optimizer(model)

    def noting(model, batch):
        steps.append(seen(batch, rate=optimizer.param_groups[0]["lr"]))
        return loss_of(model, batch)

    own = {"model": model, "optimizer": optimizer, "loss_of": noting, "dataset": make_dataset(path)}
    return own | {"Loader": Loader, "torch": torch, "lightning": lightning}


def check_two_whole_epochs(ranks):
    for steps in ranks:
        falling = [0.01 * (1 - step / len(steps)) for step in range(len(steps))]
        assert [step["rate"] for step in steps] == pytest.approx(falling)
    half = len(ranks[0]) // 2
    for epoch in slice(half), slice(half, None):
        assert has_each_record_once([step for steps in ranks for step in steps[epoch]])


def test_under_accelerate_the_rate_lasts_the_run_and_each_record_is_scored_once(small_file):
    def job(rank):
        os.environ["ACCELERATE_USE_CPU"] = "true"
        names = users_objects(small_file, steps := [])
        exec(recipe("step_scheduler_with_optimizer"), names)
        exec(recipe("accelerator.gather("), names)
        dist.barrier()
        return steps, sorted(names["ids"])

    ranks, scored = zip(*on_ranks(job, 4), strict=True)
    check_two_whole_epochs(ranks)
    assert list(scored) == [list(range(100, 100 + RECORDS))] * 4


def test_accelerates_tensor_parallel_peers_get_the_same_batches(small_file):
    def job(rank):
        os.environ["ACCELERATE_USE_CPU"] = "true"
        state = accelerate.Accelerator().state
        # On a CPU, Accelerate builds this mesh but refuses to be given its configuration.
        config = accelerate.ParallelismConfig(dp_shard_size=2, tp_size=2)
        state.device_mesh = config.get_device_mesh("cpu")
        return list(map(seen, Loader(make_dataset(small_file), 4))), dist.barrier()

    first, peer, second, other_peer = (steps for steps, _ in on_ranks(job, 4))
    assert (first, second) == (peer, other_peer) and has_each_record_once(first + second)


def test_deepspeed_trains_with_the_manuals_configuration(small_file, tmp_path):
    deepspeed = pytest.importorskip("deepspeed")
    (text,) = re.findall(r"(?s)```json\n(.*?)```", PAGE.read_text())
    (file := tmp_path / "deepspeed.json").write_text(text)

    def job(rank):
        # It would spend a minute compiling a quicker all-reduce than gloo's.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        os.environ.update(
            ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_CONFIG_FILE=str(file)
        )
        names = users_objects(small_file, steps := [])
        exec(recipe("step_scheduler_with_optimizer"), names)
        dist.barrier()
        return steps, type(names["model"]).__name__

    ranks, models = zip(*on_ranks(job), strict=True)
    assert set(models) == {"DeepSpeedEngine"}
    check_two_whole_epochs(ranks)


def test_fabric_shares_out_an_epoch_and_resumes_in_its_middle(small_file, tmp_path):
    code = recipe("Fabric()").replace("Fabric()", "Fabric(accelerator='cpu', devices=2)")

    class Stopped(Exception):
        pass

    class Stopping(list):
        def append(self, step):
            if len(self) == 2:
                raise Stopped
            super().append(step)

    def job(rank):
        os.chdir(tmp_path)
        with pytest.raises(Stopped):
            exec(code, users_objects(small_file, before := Stopping()))
        resuming = code.replace("\nfor batch", "\nfabric.load('last.ckpt', state)\nfor batch")
        exec(resuming, users_objects(small_file, after := []))
        return [*before, *after]

    first, second = on_ranks(job)
    assert len(first) == 5 and has_each_record_once(first + second)
