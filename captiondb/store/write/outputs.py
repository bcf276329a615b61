"""A new dataset, as one file or as shards, at a path or a URL."""

from collections.abc import Callable
from typing import Any

from captiondb.fs.path import PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import local_path
from captiondb.store.write.builder import Builder
from captiondb.store.write.cutting import Plan
from captiondb.store.write.sharder import Sharder
from captiondb.store.write.upload import Uploader

# Both have `name`, `len`, `append`, `finish` and `discard`; once finished, `size` and
# `fingerprint`; and to go on from a stopped run, `earlier`, `found_leftover`, `restart` and `kept`.
Output = Builder | Sharder


def open_file(output: PathLike, storage_options: StorageOptions = None, **details: Any) -> Builder:
    """`details` are those of `Builder`."""
    location = as_path(output, storage_options)
    if location.is_remote:
        return Uploader(location, storage_options, **details)
    return Builder(local_path(output), **details)


def open_output(
    output: PathLike,
    *,
    replace: bool,
    settings: dict[str, Any],
    metadata: Any = None,
    progress: Callable[[], Any] | None = None,
    shard_size: int | None = None,
    storage_options: StorageOptions = None,
) -> Output:
    """Nothing is at `output` until `finish`. Call `discard` in any case."""
    if shard_size is None:
        details = {"settings": settings, "metadata": metadata, "progress": progress}
        return open_file(output, storage_options, replace=replace, **details)
    plan = Plan(as_path(output, storage_options), shard_size, settings, metadata)
    return Sharder(plan, replace=replace, progress=progress)
