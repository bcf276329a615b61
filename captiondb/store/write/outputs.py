"""A new dataset, as one file or as shards, at a path or a URL."""

import os
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_hexdigest

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import local_path
from captiondb.store.read.opening import is_dataset
from captiondb.store.write.builder import Builder
from captiondb.store.write.shard import ShardPlan
from captiondb.store.write.sharded import ShardedBuilder
from captiondb.store.write.staging import check_may_replace, not_a_dataset, scratch_root

# Both have `name`, `len`, `append`, `finish` and `discard`; once finished, `size` and
# `fingerprint`; and to go on from a stopped run, `earlier`, `found_leftover`, `restart` and `kept`.
AnyBuilder = Builder | ShardedBuilder


class Uploader(Builder):
    """A single file for a URL, built on a local disk and uploaded only when it is whole."""

    def __init__(
        self, target: AnyPath, storage_options: StorageOptions, *, replace: bool, **details: Any
    ) -> None:
        self._target, self._options, self._replace = target, storage_options, replace
        target.check_file_name("train.lmdb")
        self._check_target()
        # The same URL has the same place, where the same command finds the work so far.
        self._built = scratch_root() / f"{xxh3_64_hexdigest(os.fsencode(str(target)))}.lmdb"
        super().__init__(self._built, replace=True, name=str(target), **details)

    def _check_target(self) -> None:
        target = self._target
        if not target.is_file():
            if target.is_dir():
                raise not_a_dataset(str(target), is_folder=True)
        elif not is_dataset(target.full_name, self._options):
            raise not_a_dataset(str(target), is_folder=False)
        else:
            check_may_replace(target, str(target), self._replace)

    def finish(self) -> None:
        super().finish()
        try:
            self._check_target()
            self._target.publish(self._built)
        except CaptionDBError as error:
            raise CaptionDBError(f"{error} The finished file is {self._built}.") from None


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
) -> AnyBuilder:
    """Nothing is at `output` until `finish`. Call `discard` in any case."""
    if shard_size is None:
        details = {"settings": settings, "metadata": metadata, "progress": progress}
        return open_file(output, storage_options, replace=replace, **details)
    plan = ShardPlan(as_path(output, storage_options), shard_size, settings, metadata)
    return ShardedBuilder(plan, replace=replace, progress=progress)
