"""Runs one tool in a process of its own: an epoch for each line of input, answered by its speed."""

import os
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.workloads import JOBS, SIZE


def main(module: str, function: str, folder: str, job: str, *checkout: str) -> None:
    sys.path[:0] = checkout  # of another version of captiondb
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Some tools print.
    loader = getattr(import_module(f"benchmarks.contenders.{module}"), function)(
        Path(folder), JOBS[job]
    )
    for _ in sys.stdin:
        count, started = 0, time.perf_counter()
        for batch in loader:
            images = batch["image"] if isinstance(batch, dict) else batch[0]
            if images.shape[1:] != (3, SIZE, SIZE):
                raise ValueError(f"{module} gave a batch of {images.shape}")
            count += len(images)
        print(count, time.perf_counter() - started, file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
