"""Microseconds per image in each stage of the Loader, and with the GIL held.

python -m benchmarks.stages COCO_ROOT LARGE_PHOTOS

It needs a C compiler, and a Python that is linked to a shared libpython.
"""

import ctypes
import gc
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import captiondb
from benchmarks import workloads
from benchmarks.contenders import ours
from benchmarks.workloads import BATCH, JOBS
from captiondb.images import region
from captiondb.images.operations import program
from captiondb.store.read.packed import PackedStore

_ROUNDS = 3
_STAGES = {
    "read": [(PackedStore, "headers"), (PackedStore, "images")],
    "render": [(region.Regions, "render")],  # decoding and resizing
    "augment": [(program, "run")],
}
_spent: Counter[str] = Counter()


def _time_calls(stage: str, owner: Any, name: str) -> None:
    function = getattr(owner, name)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter_ns()
        result = function(*arguments, **keywords)
        _spent[stage] += time.perf_counter_ns() - started
        return result

    setattr(owner, name, timed)


def _epoch(loader: captiondb.Loader, released: ctypes.c_longlong) -> dict[str, float]:
    _spent.clear()
    before, started = released.value, time.perf_counter_ns()
    count = sum(len(batch["caption"]) for batch in loader)
    total = time.perf_counter_ns() - started
    if released.value == before:
        raise SystemExit("The GIL cannot be watched: this Python has libpython built in.")
    times = {stage: _spent[stage] for stage in _STAGES}
    times |= {
        "rest": total - _spent.total(),
        "total": total,
        "GIL": total - released.value + before,
    }
    return {name: value / count / 1000 for name, value in times.items()}


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    library = arguments.work.resolve() / "gil.so"
    if os.environ.get("LD_PRELOAD") != str(library):
        library.parent.mkdir(parents=True, exist_ok=True)
        source = Path(__file__).with_name("gil.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        os.execve(
            sys.executable,
            [sys.executable, *sys.orig_argv[1:]],
            os.environ | {"LD_PRELOAD": str(library)},
        )
    released = ctypes.c_longlong.in_dll(ctypes.CDLL(str(library)), "nanoseconds_without_gil")
    for stage, functions in _STAGES.items():
        for owner, name in functions:
            _time_calls(stage, owner, name)

    print(f"{'':52}batch" + "".join(f"{name:>8}" for name in (*_STAGES, "rest", "total", "GIL")))
    for job in map(JOBS.__getitem__, arguments.jobs):
        dataset = ours.dataset(workloads.prepared(job.workload, arguments), job)
        for batch_size in (BATCH, 4 * BATCH):
            loader = captiondb.Loader(dataset, batch_size, num_workers=0)
            next(iter(loader))
            gc.collect()  # of what importing left
            rounds = [_epoch(loader, released) for _ in range(_ROUNDS)]
            cells = "".join(
                f"{statistics.median(r[part] for r in rounds):8.0f}" for part in rounds[0]
            )
            print(f"{job.title:52}{batch_size:5}{cells}", flush=True)


if __name__ == "__main__":
    main()
