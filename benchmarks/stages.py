"""Microseconds per image in each stage, and with the GIL held, from py-spy's samples.

python -m benchmarks.stages COCO_ROOT LARGE_PHOTOS
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import captiondb
from benchmarks import workloads
from benchmarks.contenders import ours
from benchmarks.workloads import BATCH, WORKLOADS

_SECONDS, _RATE = 5, 500
# The first of these that is in a sample's stack names its stage.
_STAGES = {
    "store/file.py": "read",
    "images/tiles.py": "cut",
    "images/decode.py": "decode",
    "render (captiondb/images/region.py": "resize",
    "": "plan",
}


def _load(folder: Path, raw: bool, images: Any, seconds: Any) -> None:
    """One thread, so that no sample is of waiting for the GIL."""
    loader = captiondb.Loader(ours.dataset(folder, raw), BATCH, num_workers=0)
    sum(1 for _ in loader)
    started = time.thread_time()
    for batch in chain.from_iterable(repeat(loader)):
        images.value += len(batch["image"])
        seconds.value = time.thread_time() - started


def _samples(pid: int | None, *options: str) -> Counter[str]:
    with tempfile.NamedTemporaryFile("r") as out:
        spy = [Path(sys.executable).with_name("py-spy"), "record", "-f", "raw", "-o", out.name]
        settings = ["-p", str(pid), "-d", str(_SECONDS), "-r", str(_RATE), "--full-filenames"]
        subprocess.run([*spy, *settings, *options], check=True, capture_output=True)
        root = f"{Path(captiondb.__file__).parent.parent}/"
        found: Counter[str] = Counter()
        for line in out.read().replace(root, "").splitlines():
            stack, count = line.rsplit(" ", 1)
            if "captiondb" in stack:
                found[next(stage for mark, stage in _STAGES.items() if mark in stack)] += int(count)
    return found


def main() -> None:
    arguments = workloads.argument_parser(__doc__).parse_args()
    print(f"{'':30}" + "".join(f"{name:>8}" for name in (*_STAGES.values(), "total", "GIL")))
    for name, workload in WORKLOADS.items():
        images, seconds = multiprocessing.RawValue("q"), multiprocessing.RawValue("d")
        folder = workloads.prepared(name, arguments)
        child = multiprocessing.Process(target=_load, args=(folder, workload.raw, images, seconds))
        child.start()
        try:
            while seconds.value < 2 and child.is_alive():
                time.sleep(0.1)
            total = 1e6 * seconds.value / images.value  # before sampling slows it
            every, held = _samples(child.pid), _samples(child.pid, "--gil")
        finally:
            child.kill()
        counts = [*(every[stage] for stage in _STAGES.values()), every.total(), held.total()]
        cells = "".join(f"{total * count / every.total():8.0f}" for count in counts)
        print(f"{workload.title:30}{cells}", flush=True)


if __name__ == "__main__":
    main()
