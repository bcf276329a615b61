"""The CUDA tests, and then images per second on a GPU, by the number of cores.

python -m benchmarks.gpu COCO_ROOT [--peers PYTHON] [--prototype FOLDER CHECKOUT] [--device cpu]

Each part has a process and a time limit of its own, and prints each figure as soon as it has it.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from benchmarks import workloads

MISSING = 78  # the exit status of a part whose tool is not installed
_TESTS = "tests/training/test_gpu.py", "tests/pipeline/processors/test_datasets.py"


class Part(NamedTuple):
    title: str
    limit: int  # in seconds, about twice what it should take
    workload: str = "original"


# In the order of their worth, as the time may run out.
PARTS = {
    "tests": Part("The CUDA tests", 180),
    "loader": Part("Loader", 150),
    "loader-256": Part("Loader, short edge 256", 60, "256"),
    "resnet50": Part("ResNet-50", 120),
    "vit_b_32": Part("ViT-B/32", 120),
    "prototype": Part("The prototype", 200),
    "dali": Part("DALI", 75),
    "nvjpeg": Part("torchvision's nvJPEG", 75),
    "nvimagecodec": Part("nvImageCodec", 75),
    "files": Part("Files + torchvision", 90),
}
_GPU_PEERS = "dali", "nvjpeg", "nvimagecodec"


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help="A COCO 2017 root, whole or in part.")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="Takes 2 GB.")
    parser.add_argument("--peers", default=sys.executable, help="A Python with the GPU decoders.")
    parser.add_argument(
        "--prototype",
        nargs=2,
        metavar=("FOLDER", "CHECKOUT"),
        help="A folder with a decoder in prototype.py, and the version of captiondb that it needs.",
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--cores", nargs="+", type=int, default=[1, 2, 4, 8, 16])
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=2, help="The least for each figure.")
    parser.add_argument("--minutes", type=float, default=9.5, help="The most for the whole run.")
    return parser


def _command(name: str, arguments: argparse.Namespace) -> list[str]:
    if name == "tests":
        workers = ["--numprocesses=logical", "--maxprocesses=6"] if find_spec("xdist") else []
        return [sys.executable, "-m", "pytest", "-q", "--tb=short", *workers, "-k", "gpu", *_TESTS]
    python = arguments.peers if name in _GPU_PEERS else sys.executable
    return [python, "-u", "-m", "benchmarks.gpu.measuring", name, *sys.argv[1:]]


def _run(name: str, arguments: argparse.Namespace, seconds: float) -> bool:
    """Run one part, and say what went wrong. A tool that is not installed is no failure."""
    log = arguments.work / f"gpu-{name}.log"
    with log.open("w") as file:
        process = subprocess.Popen(_command(name, arguments), stderr=file, start_new_session=True)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        print(f"Stopped after {seconds:.0f} s. See {log}.")
        return False
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its workers
        process.wait()
    if status not in (0, MISSING):
        print(f"Failed with status {status}.", *log.read_text().splitlines()[-12:], sep="\n")
    return status in (0, MISSING)


def _print_ratios(rates: dict[str, dict[int, float]]) -> None:
    """Compare ours with the fastest peer on as many cores."""
    for ours, peers in ("loader", (*_GPU_PEERS, "files")), ("prototype", _GPU_PEERS):
        for cores, rate in rates.get(ours, {}).items():
            rivals = [(rates[peer][cores], peer) for peer in peers if cores in rates.get(peer, ())]
            if rivals:
                theirs, peer = max(rivals)
                titles = PARTS[ours].title, PARTS[peer].title
                print(f"{titles[0]}, cores={cores}: {rate / theirs:.2f}x {titles[1]}")


def main() -> None:
    arguments = argument_parser().parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    deadline = time.monotonic() + 60 * arguments.minutes
    arguments.work.mkdir(parents=True, exist_ok=True)
    (results := arguments.work / "gpu.jsonl").write_text("")
    failed = []
    for name in arguments.parts:
        print(f"\n{PARTS[name].title}")
        if name == "prototype" and not arguments.prototype:
            print("Left out: --prototype is not given.")
        elif name == "nvimagecodec" and arguments.device == "cpu":
            print("Left out: it needs a GPU.")
        elif time.monotonic() > deadline:
            print("Left out: the time is up.")
            failed.append(name)
        else:
            workloads.prepared(PARTS[name].workload, arguments)
            if not _run(name, arguments, min(PARTS[name].limit, deadline - time.monotonic())):
                failed.append(name)
    rates: dict[str, dict[int, float]] = {}
    for name, cores, rate in map(json.loads, results.read_text().splitlines()):
        rates.setdefault(name, {})[cores] = rate
    print()
    _print_ratios(rates)
    if failed:
        raise SystemExit(f"To run the unfinished parts again, add --parts {' '.join(failed)}")


if __name__ == "__main__":
    main()
