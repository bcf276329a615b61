"""`pack`: a whole source into one dataset."""

import os
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from captiondb.errors import CaptionDBError, UsageError
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.retries import Unreachable
from captiondb.packing.checkpoint import PackCheckpoint
from captiondb.packing.columns import KeptColumns
from captiondb.packing.dry_run import preview
from captiondb.packing.prepare import Prepared, prepare_all
from captiondb.packing.ray.cluster import connected
from captiondb.packing.ray.driver import spread
from captiondb.packing.ray.task import PackJob
from captiondb.packing.ray.workers import RayWorkers
from captiondb.packing.report import (
    PackResult,
    Report,
    SkipList,
    check_not_empty,
    note_kept,
    refusal,
)
from captiondb.packing.review import Review
from captiondb.packing.settings import USUAL_SHARD_SIZE, PackSettings, make_settings
from captiondb.runtime.log import logger
from captiondb.runtime.text import count_text, progress_bar
from captiondb.sources.base import Item, Skip, Source
from captiondb.sources.detect import open_source
from captiondb.sources.formats import ray_dataset
from captiondb.sources.partitions.divide import divide
from captiondb.sources.splits import canonical, split_in
from captiondb.store.write.entry import Entry
from captiondb.store.write.outputs import AnyBuilder, open_output
from captiondb.store.write.shard import ShardPlan


def pack(
    source: Any,
    output: PathLike | None = None,
    *,
    format: str | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    caption_lines: bool | None = None,
    id_column: str | None = None,
    encoding: str | None = None,
    keep_columns: bool | None = None,
    masks: PathLike | None = None,
    short_edge_size: int | None = None,
    codec: str | None = None,
    quality: int | None = None,
    exif: bool | None = None,
    no_exif: bool | None = None,
    max_pixels: int | None = None,
    max_file_size: int | None = None,
    max_annotation_size: int | None = None,
    max_caption_length: int | None = None,
    max_nesting: int | None = None,
    shard_size: int | str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    strict: bool | None = None,
    overwrite: bool | None = None,
    dry_run: bool | None = None,
    config: PathLike | None = None,
    storage_options: StorageOptions = None,
    transform: Callable[[dict[str, Any]], Any] | None = None,
) -> Report:
    """Pack a path or URL, a reader, or an iterable or `Dataset` of records, into `output`.

    The keywords are the flags of `captiondb pack`. One that is None takes its value from the
    `config` file, or else the flag's default. `storage_options` are for fsspec. `transform` gets
    each record as a dict of `image_id`, `image`, `captions` and `extra`, on several threads, and
    returns it or None. A `dry_run` reports on the first records, and needs no `output`.

    The result does not depend on `workers` or `ray`. If packing fails or is stopped, whatever was
    at `output` stays as it was, and the same call goes on from the last commit.
    """
    keywords = {name: value for name, value in locals().items() if name not in ("source", "output")}
    started = time.perf_counter()
    chosen = make_settings(**keywords)
    if chosen.source.dry_run:
        return preview(open_source(source, chosen.source), started)
    if output is None:
        raise UsageError("Name the output with --output, or add --dry-run.")
    path = as_path(output, chosen.source.storage_options)
    with closing(SkipList(path)) as skips, closing(KeptColumns(path, chosen)) as kept:
        if chosen.ray is None:
            opened = kept.taken_from(open_source(source, chosen.source))
            packed = _pack_here(source, opened, output, chosen, skips, kept.taken_from)
        else:
            opened, packed = _pack_on_ray(source, output, chosen, skips)
        columns = kept.finish()
        try:
            skips.publish()
            unlisted = _list_unlisted(path, opened)
        except OSError as error:
            raise CaptionDBError(
                f"{packed.output} is packed, but {error.filename or skips.path} could not be "
                f"written: {error.strerror}. Make room for it and pack again."
            ) from None
        except Unreachable as error:
            raise CaptionDBError(
                f"{packed.output} is packed, with {skips.count:,} skipped, but {error}"
            ) from None

    report = Report(
        output=packed.output,
        format=opened.format,
        count=packed.records,
        captions=packed.captions,
        skipped=skips.count,
        skipped_list=str(skips.path) if skips.count else None,
        uncaptioned=packed.uncaptioned,
        dropped=packed.dropped,
        resumed=packed.resumed,
        unlisted_files=opened.unlisted_files,
        size=packed.size,
        fingerprint=packed.fingerprint,
        seconds=round(time.perf_counter() - started, 3),
        columns=columns,
    )
    _warn(report, opened, unlisted)
    return report


def _is_resumable(source: Any, settings: PackSettings) -> bool:
    """A stream cannot be read again if it turns out to differ, nor a function be compared."""
    rereadable = isinstance(source, os.PathLike) or (
        isinstance(source, Sized) and hasattr(source, "__getitem__")
    )
    return rereadable and settings.transform is None and not ray_dataset.is_dataset(source)


def _metadata(source: Source) -> dict[str, Any]:
    """It names a split that is held out, so that no export takes that for training data."""
    split = split_in(source.split or "")
    is_held_out = split and canonical(split) in ("val", "test", "eval")
    return {"split": source.split} | source.metadata if is_held_out else source.metadata


def _pack_on_ray(
    source: Any, output: PathLike, settings: PackSettings, skips: SkipList
) -> tuple[Source, PackResult]:
    shard_size = settings.shard_size or USUAL_SHARD_SIZE
    settings = replace(settings, shard_size=shard_size)
    path = as_path(output, settings.source.storage_options)
    assert settings.ray is not None
    with connected(settings.ray) as ray:
        reserve = not ray_dataset.is_dataset(source)
        with closing(RayWorkers(ray, str(path), settings.workers or 1, reserve=reserve)) as workers:
            partitioned = divide(source, settings.source, workers, shard_size)
            if not isinstance(partitioned, Source):
                opened = partitioned.source
                plan = ShardPlan(path, shard_size, asdict(settings.image), _metadata(opened))
                resumable = _is_resumable(source, settings)
                job = PackJob(
                    opened.name, replace(settings, workers=workers.cores), plan, resumable
                )
                return opened, spread(partitioned, job, workers, skips)
    return partitioned, _pack_here(source, partitioned, output, settings, skips)


def _pack_here(
    source: Any,
    opened: Source,
    output: PathLike,
    settings: PackSettings,
    skips: SkipList,
    reopened: Callable[[Source], Source] = lambda source: source,
) -> PackResult:
    checkpoint, resumable = PackCheckpoint(opened, settings, skips), _is_resumable(source, settings)
    builder = open_output(
        output,
        replace=settings.overwrite,
        settings=asdict(settings.image),
        metadata=_metadata(opened),
        progress=checkpoint.note if resumable else None,
        shard_size=settings.shard_size,
        storage_options=settings.source.storage_options,
    )
    try:
        items = _remaining(
            builder, checkpoint, opened, lambda: reopened(open_source(source, settings.source))
        )
        resumed = len(builder)
        review = Review(opened)
        results = prepare_all(opened.name, settings, review.watch(items), stamped=resumable)
        with closing(results):
            _fill(builder, checkpoint, results, opened, settings.strict)
        builder.finish()
    finally:
        builder.discard()
        if builder.kept:
            note_kept(builder.kept)
    tally = checkpoint.tally
    review.judge_counts(len(builder), tally.uncaptioned)
    counts = resumed, tally.captions, tally.uncaptioned, tally.dropped
    return PackResult(builder.name, len(builder), builder.size, builder.fingerprint, *counts)


def _remaining(
    builder: AnyBuilder, checkpoint: PackCheckpoint, source: Source, reopen: Callable[[], Source]
) -> Iterator[Item | Skip]:
    """The items that are still to be packed, after whatever a stopped run left."""
    items = iter(source.items)
    if not builder.earlier:
        if builder.found_leftover:
            logger.info(
                "{}: a stopped pack left nothing to go on from. Starting afresh.", builder.name
            )
        return items
    if changed := checkpoint.resume(builder.earlier, items):
        logger.warning(
            "{}: the {} changed since its pack stopped. Starting afresh.", builder.name, changed
        )
        builder.restart()
        return iter(reopen().items)
    logger.info("Resuming {} after {}.", builder.name, count_text(len(builder), "record"))
    return items


def _fill(
    builder: AnyBuilder,
    checkpoint: PackCheckpoint,
    results: Iterator[Prepared],
    source: Source,
    strict: bool,
) -> None:
    with progress_bar("Packing", source.count) as bar:
        bar.update(checkpoint.tally.consumed)
        for stamp, result in results:
            if isinstance(result, Entry):
                builder.append(result)  # Any commit comes first, and so agrees with `checkpoint`.
            elif result is not None and strict:
                raise refusal(result)
            checkpoint.count(stamp, result)
            bar.update()
    check_not_empty(source.name, len(builder), checkpoint.tally.dropped, checkpoint.skips)


def _list_unlisted(output: AnyPath, source: Source) -> AnyPath:
    with closing(SkipList(output, "unlisted")) as unlisted:
        for path in source.unlisted:
            unlisted.add(Skip(None, path, "the annotations do not name it"))
        unlisted.publish()
    return unlisted.path


def _warn(report: Report, source: Source, listed: AnyPath) -> None:
    if report.skipped:
        logger.warning("Skipped {:,}: {} gives the reasons.", report.skipped, report.skipped_list)
    if report.uncaptioned:
        logger.warning("Kept {} with no caption.", count_text(report.uncaptioned, "image"))
    if report.unlisted_files:
        files = count_text(report.unlisted_files, "image file")
        logger.warning("Left out {} not named in {}: see {}.", files, source.name, listed)
