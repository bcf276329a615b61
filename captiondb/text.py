"""What users are shown: numbers as messages spell them, and progress."""

from collections.abc import Iterable
from typing import Any


def progress_bar(label: str, total: int | None = None, values: Iterable[Any] | None = None) -> Any:
    """On standard error, and only if that is a terminal or a notebook."""
    from tqdm import tqdm

    return tqdm(values, desc=label, total=total, unit=" records", disable=None, leave=False)


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
