"""These run wherever PyTorch finds a GPU. Each has a process of its own, as CUDA spoils a fork."""

import pytest
import torch

from captiondb import Loader
from tests.support import ROOT, run_python
from tests.training.support import dataset_of

START = """
import multiprocessing, sys, torch
from captiondb import Loader
from tests.training.support import dataset_of
dataset = dataset_of(sys.argv[1], **({"transform": abs} if sys.argv[2] == "processes" else {}))
last = torch.device("cuda", torch.cuda.device_count() - 1)
options = {"num_workers": 2, "mean": 0.5, "std": 0.25}
"""
SAME_BATCHES = """
on_host, on_gpu = Loader(dataset, 4, **options), Loader(dataset, 4, device=last, **options)
for epoch in range(2):
    kept = list(on_gpu)  # None may be written over by a later one.
    for batch, expected in zip(kept, on_host, strict=True):
        assert batch["image"].device == batch["image_id"].device == last
        torch.testing.assert_close(batch["image"].cpu(), expected["image"])
"""
# The host runs far ahead of the GPU, and drops each batch long before the GPU has read it. Memory
# that is reused too early, on either side, then shows as another batch's pixels.
BUSY_STREAMS = """
from captiondb.training.delivery import _copy_stream
torch.cuda.set_device(last)
default, side, other = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
matrix = torch.ones(4096, 4096, device=last)

def stall(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(40_000_000)  # cycles, or about 20 ms

def late_on_gpu(samples):
    images = dataset.collate(samples)["image"].to(last)
    stall(torch.cuda.current_stream())
    return {"image": images.clone()}

cases = [(default, default, None), (side, side, None), (side, _copy_stream(last), None)]
if sys.argv[2] == "threads":
    cases.append((side, other, late_on_gpu))
for case, (reading, stalled, collate_fn) in enumerate(cases):
    expected = [batch["image"] for batch in Loader(dataset, 4, steps=40, **options)]
    seen = []
    with torch.cuda.stream(reading):
        for batch in Loader(dataset, 4, steps=40, device=last, collate_fn=collate_fn, **options):
            with torch.cuda.stream(other):
                matrix @ matrix
            stall(stalled)
            seen.append(batch["image"].clone())
    torch.cuda.synchronize()
    torch.testing.assert_close([images.cpu() for images in seen], expected, msg=f"case {case}")
"""
ONE_CONTEXT = """
assert len(list(Loader(dataset, 4, device=last, **options))) == 10
used = [n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]
assert used == [last.index], used
"""
LATER_FORK = """
loader = Loader(dataset, 4, device="cuda", **options)
rank = multiprocessing.get_context("fork").Process(target=list, args=[loader])
rank.start()
rank.join()
sys.exit(rank.exitcode)
"""


@pytest.mark.parametrize("kind", ["threads", "processes"])
@pytest.mark.parametrize(
    "program",
    [SAME_BATCHES, BUSY_STREAMS, ONE_CONTEXT, LATER_FORK],
    ids=[
        "the_batches_are_the_cpus",
        "busy_streams_change_no_pixel",
        "no_other_gpu_is_touched",
        "a_later_fork_can_use_it",
    ],
)
def test_on_a_gpu(gpu, small_file, kind, program):
    result = run_python("-c", START + program, small_file, kind, cwd=ROOT)
    assert result.returncode == 0, result.stderr


def test_making_a_loader_does_not_start_cuda(small_file, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("it starts the driver"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert len(Loader(dataset_of(small_file), 4, device="cuda:1")) == 10
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ValueError, match="no CUDA device"):
        Loader(dataset_of(small_file), 4, device="cuda")
