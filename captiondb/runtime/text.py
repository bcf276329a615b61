"""What users are shown: numbers as messages spell them, and progress."""

import os
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakSet


def progress_bar(label: str, total: int | None = None, values: Iterable[Any] | None = None) -> Any:
    """On standard error, and only if that is a terminal or a notebook."""
    bar = _bar_class(os.getpid())
    return bar(values, desc=label, total=total, unit=" records", disable=None, leave=False)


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
