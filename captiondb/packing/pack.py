"""`pack`: a whole source into one dataset."""

import os
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, PathLike
from captiondb.fs.resolve import as_path
from captiondb.fs.retries import Unreachable
from captiondb.packing.prepare import Prepared, prepare_all
from captiondb.packing.progress import Progress
from captiondb.packing.ray.cluster import connected
from captiondb.packing.ray.driver import spread
from captiondb.packing.ray.task import Job
from captiondb.packing.ray.workers import RayWorkers
from captiondb.packing.report import (
    Packed,
    Report,
    SkipList,
    check_not_empty,
    list_beside,
    note_kept,
    refusal,
)
from captiondb.packing.settings import USUAL_SHARD_SIZE, Settings, make_settings
from captiondb.runtime.text import count_text, progress_bar
from captiondb.sources import blocks
from captiondb.sources.base import Item, Skip, Source
from captiondb.sources.detect import open_source
from captiondb.sources.partition import divide
from captiondb.store.write.entry import Entry
from captiondb.store.write.outputs import AnyBuilder, open_output
from captiondb.store.write.shard import ShardPlan


def pack(source: Any, output: PathLike, **settings: Any) -> Report:
    """Pack a path or URL, a reader, or an iterable or `Dataset` of records, into `output`.

    The settings are the flags of `captiondb pack`, with underscores, `storage_options` for
    fsspec, and `transform`. That is given each record as a dict of `image_id`, `image`, `captions`
    and `extra`, on several threads, and returns it or None.

    The result does not depend on `workers` or `ray`. If packing fails or is stopped, whatever was
    at `output` stays as it was, and the same call goes on from the last commit.
    """
    started = time.perf_counter()
    chosen = make_settings(**settings)
    path = as_path(output, chosen.source.storage_options)
    with closing(SkipList(path)) as skips:
        if chosen.ray is None:
            opened = open_source(source, chosen.source)
            packed = _pack_here(source, opened, output, chosen, skips)
        else:
            opened, packed = _pack_on_ray(source, output, chosen, skips)
        try:
            skips.publish()
            _list_unlisted(path, opened)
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
    )
    _warn(report, opened, path)
    return report


def _is_resumable(source: Any, settings: Settings) -> bool:
    """A stream cannot be read again if it turns out to differ, nor a function be compared."""
    rereadable = isinstance(source, os.PathLike) or (
        isinstance(source, Sized) and hasattr(source, "__getitem__")
    )
    return rereadable and settings.transform is None and not blocks.is_dataset(source)


def _pack_on_ray(
    source: Any, output: PathLike, settings: Settings, skips: SkipList
) -> tuple[Source, Packed]:
    shard_size = settings.shard_size or USUAL_SHARD_SIZE
    settings = replace(settings, shard_size=shard_size)
    path = as_path(output, settings.source.storage_options)
    assert settings.ray is not None
    with connected(settings.ray) as ray:
        reserve = not blocks.is_dataset(source)
        with closing(RayWorkers(ray, str(path), settings.workers or 1, reserve=reserve)) as workers:
            division = divide(source, settings.source, workers, shard_size)
            if not isinstance(division, Source):
                opened = division.source
                plan = ShardPlan(path, shard_size, asdict(settings.image), opened.metadata)
                resumable = _is_resumable(source, settings)
                job = Job(opened.name, replace(settings, workers=workers.cores), plan, resumable)
                return opened, spread(division, job, workers, skips)
    return division, _pack_here(source, division, output, settings, skips)


def _pack_here(
    source: Any, opened: Source, output: PathLike, settings: Settings, skips: SkipList
) -> Packed:
    progress, resumable = Progress(opened, settings, skips), _is_resumable(source, settings)
    builder = open_output(
        output,
        replace=settings.overwrite,
        settings=asdict(settings.image),
        metadata=opened.metadata,
        progress=progress.note if resumable else None,
        shard_size=settings.shard_size,
        storage_options=settings.source.storage_options,
    )
    try:
        items = _remaining(builder, progress, opened, lambda: open_source(source, settings.source))
        resumed = len(builder)
        results = prepare_all(opened.name, settings, items, stamped=resumable)
        with closing(results):
            _fill(builder, progress, results, opened, settings.strict)
        builder.finish()
    finally:
        builder.discard()
        if builder.kept:
            note_kept(builder.kept)
    tally = progress.tally
    counts = resumed, tally.captions, tally.uncaptioned, tally.dropped
    return Packed(builder.name, len(builder), builder.size, builder.fingerprint, *counts)


def _remaining(
    builder: AnyBuilder, progress: Progress, source: Source, reopen: Callable[[], Source]
) -> Iterator[Item | Skip]:
    """The items that are still to be packed, after whatever a stopped run left."""
    items = iter(source.items)
    if not builder.earlier:
        if builder.found_leftover:
            logger.info(
                "{}: a stopped pack left nothing to go on from. Starting afresh.", builder.name
            )
        return items
    if changed := progress.resume(builder.earlier, items):
        logger.warning(
            "{}: the {} changed since its pack stopped. Starting afresh.", builder.name, changed
        )
        builder.restart()
        return iter(reopen().items)
    logger.info("Resuming {} after {}.", builder.name, count_text(len(builder), "record"))
    return items


def _fill(
    builder: AnyBuilder,
    progress: Progress,
    results: Iterator[Prepared],
    source: Source,
    strict: bool,
) -> None:
    with progress_bar("Packing", source.count) as bar:
        bar.update(progress.tally.consumed)
        for stamp, result in results:
            if isinstance(result, Entry):
                builder.append(result)  # Any commit comes first, and so agrees with `progress`.
            elif result is not None and strict:
                raise refusal(result)
            progress.count(stamp, result)
            bar.update()
    check_not_empty(source.name, len(builder), progress.tally.dropped, progress.skips)


def _list_unlisted(output: AnyPath, source: Source) -> None:
    with closing(SkipList(output, "unlisted")) as unlisted:
        for path in source.unlisted:
            unlisted.add(Skip(None, path, "the annotations do not name it"))
        unlisted.publish()


def _warn(report: Report, source: Source, output: AnyPath) -> None:
    if report.skipped:
        logger.warning("Skipped {:,}: {} gives the reasons.", report.skipped, report.skipped_list)
    if report.uncaptioned:
        logger.warning("Kept {} with no caption.", count_text(report.uncaptioned, "image"))
    if report.unlisted_files:
        files = count_text(report.unlisted_files, "image file")
        listed = list_beside(output, "unlisted")
        logger.warning("Left out {} not named in {}: see {}.", files, source.name, listed)
