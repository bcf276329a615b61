"""`pack`: a whole source into one file."""

import os
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.packing.prepare import prepare
from captiondb.packing.progress import Progress
from captiondb.packing.report import Report, SkipList
from captiondb.packing.settings import Settings, make_settings
from captiondb.parallel import map_in_order
from captiondb.sources.base import Item, Skip, Source
from captiondb.sources.detect import open_source
from captiondb.store.builder import Builder
from captiondb.store.entry import Entry
from captiondb.store.opening import PathLike
from captiondb.text import count_text, progress_bar

_AHEAD_PER_THREAD = 8  # keeps the threads busy while a commit is written


def pack(source: Any, output: PathLike, **settings: Any) -> Report:
    """Pack a path, a reader, or an iterable or `Dataset` of records, into `output`.

    The settings are the flags of `captiondb pack`, with underscores, and `transform`. That is given
    each record as a dict of `image_id`, `image`, `captions` and `extra`, on several threads, and
    returns it or None.

    The result does not depend on `workers`. If packing fails or is stopped, whatever was at
    `output` stays as it was, and the same call goes on from the last commit.
    """
    started = time.perf_counter()
    chosen = make_settings(**settings)
    opened = open_source(source, chosen.source)
    # A stream cannot be read again if it turns out to differ, and a function cannot be compared.
    rereadable = isinstance(source, os.PathLike) or (
        isinstance(source, Sized) and hasattr(source, "__getitem__")
    )
    resumable = rereadable and chosen.transform is None
    with closing(SkipList(os.fsdecode(output))) as skips:
        progress = Progress(opened, chosen, skips)
        builder = Builder(
            output,
            replace=chosen.overwrite,
            settings=asdict(chosen.image),
            metadata=opened.metadata,
            progress=progress.note if resumable else None,
        )
        try:
            items = _remaining(
                builder, progress, opened, lambda: open_source(source, chosen.source)
            )
            resumed = len(builder)
            _fill(builder, progress, items, opened, chosen)
            builder.finish()
        finally:
            builder.discard()
            if builder.kept:
                logger.info(
                    "The work so far is in {}. The same command goes on from it.", builder.kept
                )
        try:
            skips.publish()
            _list_unlisted(builder.name, opened)
        except OSError as error:
            raise CaptionDBError(
                f"{builder.name} is packed, but {error.filename or skips.path} could not be "
                f"written: {error.strerror}. Make room for it and pack again."
            ) from None

    report = Report(
        output=builder.name,
        format=opened.format,
        count=len(builder),
        captions=progress.tally.captions,
        skipped=skips.count,
        skipped_list=str(skips.path) if skips.count else None,
        uncaptioned=progress.tally.uncaptioned,
        dropped=progress.tally.dropped,
        resumed=resumed,
        unlisted_files=opened.unlisted_files,
        size=Path(builder.name).stat().st_size,
        fingerprint=builder.header.fingerprint,
        seconds=round(time.perf_counter() - started, 3),
    )
    _warn(report, opened)
    return report


def _remaining(
    builder: Builder, progress: Progress, source: Source, reopen: Callable[[], Source]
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
    builder: Builder,
    progress: Progress,
    items: Iterator[Item | Skip],
    source: Source,
    settings: Settings,
) -> None:
    threads, skips = settings.threads, progress.skips
    results = map_in_order(
        partial(prepare, source.name, settings), items, threads, threads * _AHEAD_PER_THREAD
    )
    with closing(results), progress_bar("Packing", source.count) as bar:
        bar.update(progress.tally.consumed)
        for stamp, result in results:
            if isinstance(result, Entry):
                builder.append(result)  # Any commit comes first, and so agrees with `progress`.
            elif result is not None and settings.strict:
                raise CaptionDBError(f"{_described(result)}. Mend it, or drop --strict to skip it.")
            progress.count(stamp, result)
            bar.update()
    if progress.tally.dropped and not len(builder):
        raise CaptionDBError(
            f"{source.name}: nothing to pack, as the transform dropped all. Check it."
        )
    if skips.first and not len(builder):
        raise CaptionDBError(
            f"{source.name}: nothing to pack, as all {skips.count:,} were skipped. The first is "
            f"{_described(skips.first)}. Check the images, and --images."
        )
    if not len(builder):
        raise CaptionDBError(
            f"{source.name}: nothing to pack, as it has no images. Check the source."
        )


def _list_unlisted(output: str, source: Source) -> None:
    with closing(SkipList(output, "unlisted")) as unlisted:
        for path in source.unlisted:
            unlisted.add(Skip(None, path, "the annotations do not name it"))
        unlisted.publish()


def _described(skip: Skip) -> str:
    which = "" if skip.image_id is None else f" (image_id {skip.image_id!r})"
    return f"{skip.where}{which}: {skip.reason}"


def _warn(report: Report, source: Source) -> None:
    if report.skipped:
        logger.warning("Skipped {:,}: {} gives the reasons.", report.skipped, report.skipped_list)
    if report.uncaptioned:
        logger.warning("Kept {} with no caption.", count_text(report.uncaptioned, "image"))
    if report.unlisted_files:
        files = count_text(report.unlisted_files, "image file")
        listed = f"{report.output}.unlisted.jsonl"
        logger.warning("Left out {} not named in {}: see {}.", files, source.name, listed)
