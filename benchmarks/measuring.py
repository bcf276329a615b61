"""Timing and memory readings that the benchmarks share."""

import gc
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path


def seconds(
    jobs: dict[str, Callable[[], object]], before: Callable[[], object], rounds: int = 3
) -> dict[str, float]:
    """The median time of each job. They take turns, each after `before` and with the disk idle."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            before()
            gc.collect()
            os.sync()
            started = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in times.items()}


def private_megabytes(process: int | str = "self") -> float:
    """Mapped pages of a file count towards RSS, and are not the process's own."""
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0  # A process that has ended has none.


def drop_from_cache(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
