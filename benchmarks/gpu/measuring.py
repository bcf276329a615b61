"""One part of the benchmark: `python -m benchmarks.gpu.measuring PART`, and the whole's flags."""

import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import islice, repeat
from pathlib import Path

import torch

from benchmarks import workloads
from benchmarks.gpu.__main__ import MISSING, PARTS, argument_parser
from benchmarks.gpu.feeds import FEEDS, Setup
from benchmarks.workloads import SIZE

_CORES = sorted(os.sched_getaffinity(0))
_ENOUGH = 0.97  # of a model's speed on a batch that is already on its device

Step = Callable[[torch.Tensor], object]


def _confine(cores: int) -> None:
    """Keep every thread to these cores. Those that start later inherit that, as workers do."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), _CORES[:cores])


def _ignore(images: torch.Tensor) -> None:
    """The step of a loader that is measured alone."""


def _rate(batches: Iterator[torch.Tensor], step: Step, setup: Setup, seconds: float) -> float:
    """Images a second. Workers finish in bursts, so it counts whole rounds of a batch from each."""

    def run(step: Step, least_rounds: int, least_seconds: float) -> float:
        rounds, started = 0, time.perf_counter()
        while rounds < least_rounds or time.perf_counter() - started < least_seconds:
            for images in islice(batches, setup.cores):
                step(images)
            rounds += 1
        if setup.device == "cuda":
            torch.cuda.synchronize()
        return rounds * setup.cores * setup.batch / (time.perf_counter() - started)

    first = next(batches)
    found = first.shape, first.dtype, first.device.type
    if found != ((setup.batch, 3, SIZE, SIZE), setup.dtype, setup.device):
        raise ValueError(f"The first batch has {found}")
    if not (first.min() < 0 < first.max() < 3):
        raise ValueError("The first batch is blank, or is not normalised")
    step(first)  # A model's first step chooses its algorithms.
    run(step, 1, seconds / 4)
    run(_ignore, 4, 0)  # Batches that were made ahead would flatter a slow loader.
    return run(step, 1, seconds)


def _fed(feed: str, step: Step, setup: Setup, seconds: float) -> float:
    _confine(setup.cores)
    with closing(FEEDS[feed](setup)) as batches:
        return _rate(batches, step, setup, seconds)


def loading(name: str, setups: list[Setup], arguments: Namespace) -> None:
    first = None
    for setup in setups:
        rate = _fed(name.removesuffix("-256"), _ignore, setup, arguments.seconds)
        with (arguments.work / "gpu.jsonl").open("a") as results:
            print(json.dumps([name, setup.cores, rate]), file=results)
        first = first or rate
        print(f"  cores={setup.cores:<3}{rate:9,.0f} images/s {rate / first:6.1f}x")


def _steps(name: str, setup: Setup) -> dict[str, Step]:
    """Eager steps in mixed precision, with random weights and labels."""
    from torchvision.models import get_model

    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last
    model = get_model(name).to(setup.device, memory_format=layout)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=setup.device == "cuda")
    labels = torch.randint(1000, (setup.batch,), device=setup.device)
    mixed = torch.autocast(setup.device, torch.bfloat16, enabled=setup.device == "cuda")

    def train(images: torch.Tensor) -> None:
        with mixed:
            scores = model(images.contiguous(memory_format=layout))
            loss = torch.nn.functional.cross_entropy(scores, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def score(images: torch.Tensor) -> None:
        if model.training:
            model.eval()
        with mixed, torch.no_grad():
            model(images.contiguous(memory_format=layout))

    return {"training": train, "scoring": score}


def stepping(name: str, setups: list[Setup], arguments: Namespace) -> None:
    """Find the fewest cores on which `Loader` keeps up with a model."""
    seconds = 2 * arguments.seconds  # A step takes longer than a batch does.
    with closing(FEEDS["loader"](setups[-1])) as batches:
        resident = next(batches)
    for task, step in _steps(name, setups[0]).items():
        _confine(setups[-1].cores)
        best = _rate(repeat(resident), step, setups[0], seconds)
        print(f"  {task}, on a batch that is already there: {best:,.0f} images/s")
        for setup in setups:
            rate = _fed("loader", step, setup, seconds)
            print(f"  cores={setup.cores:<3}{rate:9,.0f} images/s {rate / best:6.1%}")
            if rate >= _ENOUGH * best:
                print(f"  The fewest cores that reach {_ENOUGH:.0%}: {setup.cores}")
                break
        else:
            print(f"  Up to {setups[-1].cores} cores do not reach {_ENOUGH:.0%}.")


def main(name: str, *flags: str) -> None:
    arguments = argument_parser().parse_args(flags)
    if name == "prototype":
        sys.path[:0] = arguments.prototype
    torch.set_num_threads(1)
    folder = workloads.prepared(PARTS[name].workload, arguments)
    counts = sorted({min(cores, len(_CORES)) for cores in arguments.cores})
    setups = [Setup(folder, arguments.device, arguments.batch, cores) for cores in counts]
    if name == "loader":
        device = torch.cuda.get_device_name() if arguments.device == "cuda" else "no GPU"
        print(f"  {device}, {len(_CORES)} cores, torch {torch.__version__}")
    try:
        (stepping if name in ("resnet50", "vit_b_32") else loading)(name, setups, arguments)
    except ImportError as error:
        if not (error.name or "").startswith(("nvidia", "torchvision")):
            raise
        print(f"Left out: {error}")
        sys.exit(MISSING)


if __name__ == "__main__":
    main(*sys.argv[1:])
