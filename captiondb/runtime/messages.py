"""What users are shown: the log, progress, and numbers and calls as messages spell them."""

import inspect
import os
import threading
import time
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any
from weakref import WeakSet

import loguru

from captiondb.errors import printable

_PATIENCE = 2  # seconds


def _escape(record: "loguru.Record") -> None:
    record["message"] = printable(record["message"])


logger = loguru.logger.patch(_escape)


def progress_bar(label: str, total: int | None = None, values: Iterable[Any] | None = None) -> Any:
    """On standard error, and only if that is a terminal or a notebook."""
    bar = _bar_class(os.getpid())
    return bar(values, desc=label, total=total, unit=" records", disable=None, leave=False)


def with_late_progress(runs: Iterable[list[int]], total: int) -> Iterator[list[int]]:
    """The runs of a scan. One that proves slow gets a bar, unless there is one already."""
    started, done, runs = time.monotonic(), 0, iter(runs)
    for run in runs:
        yield run
        done += len(run)
        is_main = threading.current_thread() is threading.main_thread()
        if time.monotonic() > started + _PATIENCE and is_main and done < total:
            break
    else:
        return
    if any(not bar.disable for bar in _bar_class(os.getpid())._instances):
        yield from runs
        return
    with progress_bar("Scanning", total) as bar:
        bar.update(done)
        for run in runs:
            yield run
            bar.update(len(run))


@cache
def _bar_class(process: int) -> Any:
    """Forked processes share tqdm's own lock, and all hang if one is killed while it holds that."""
    from tqdm import tqdm

    own = {"_lock": threading.RLock(), "_instances": WeakSet(), "monitor_interval": 0}
    return type("Bar", (tqdm,), own)


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def call_text(name: str, /, *arguments: object, **keywords: object) -> str:
    """A repr in the form of a call. Keywords that are None are left out."""
    given = {key: value for key, value in keywords.items() if value is not None}
    parts = [*map(_argument_text, arguments)]
    parts += (f"{key}={_argument_text(value)}" for key, value in given.items())
    return f"{name}({', '.join(parts)})"


def _argument_text(value: object) -> str:
    """One line. A function goes by its name, and a callable with a long repr by its class's."""
    text = value.__name__ if inspect.isroutine(value) else " ".join(repr(value).split())
    return f"{type(value).__name__}(...)" if callable(value) and len(text) > 200 else text
