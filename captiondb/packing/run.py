"""`pack`: a whole source into one file."""

import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from loguru import logger
from tqdm import tqdm

from captiondb.errors import BadImage, CaptionDBError
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from captiondb.packing.report import Report, SkipList
from captiondb.packing.settings import Settings, make_settings
from captiondb.parallel import map_in_order
from captiondb.sources.base import Item, Skip, Source
from captiondb.sources.detect import open_source
from captiondb.store.builder import Builder
from captiondb.store.entry import Entry, make_entry, plain_id
from captiondb.store.opening import PathLike
from captiondb.text import count_text

_AHEAD_PER_THREAD = 8  # keeps the threads busy while a commit is written


def pack(source: Any, output: PathLike, **settings: Any) -> Report:
    """Pack a path, or an iterable or `Dataset` of `(image_id, image, captions)`, into `output`.

    The settings are the flags of `captiondb pack`, with underscores. The result does not depend on
    `workers`. If packing fails or is stopped, whatever was at `output` stays as it was.
    """
    started = time.perf_counter()
    chosen = make_settings(**settings)
    opened = open_source(source, chosen.source)
    builder = Builder(
        output, replace=chosen.overwrite, settings=asdict(chosen.image), metadata=opened.metadata
    )
    with closing(SkipList(builder.name)) as skips:
        try:
            captions, uncaptioned = _fill(builder, skips, opened, chosen)
            builder.finish()
        finally:
            builder.discard()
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
        captions=captions,
        skipped=skips.count,
        skipped_list=str(skips.path) if skips.count else None,
        uncaptioned=uncaptioned,
        unlisted_files=opened.unlisted_files,
        size=Path(builder.name).stat().st_size,
        fingerprint=builder.header.fingerprint,
        seconds=round(time.perf_counter() - started, 3),
    )
    _warn(report, opened)
    return report


def _fill(builder: Builder, skips: SkipList, source: Source, settings: Settings) -> tuple[int, int]:
    """Returns the number of captions, and of records without one."""
    captions = uncaptioned = 0
    prepare = partial(_prepare, source.name, settings.image)
    threads = settings.threads
    with (
        closing(
            map_in_order(prepare, source.items, threads, threads * _AHEAD_PER_THREAD)
        ) as results,
        _progress(results, source.count) as shown,
    ):
        for result in shown:
            if isinstance(result, Entry):
                builder.append(result)
                captions += result.caption_count
                uncaptioned += result.caption_count == 0
            elif settings.strict:
                raise CaptionDBError(f"{_described(result)}. Mend it, or drop --strict to skip it.")
            else:
                skips.add(result)
    if skips.first and not len(builder):
        raise CaptionDBError(
            f"{source.name}: nothing to pack, as all {skips.count:,} were skipped. The first is "
            f"{_described(skips.first)}. Check the images, and --images."
        )
    if not len(builder):
        raise CaptionDBError(
            f"{source.name}: nothing to pack, as it has no images. Check the source."
        )
    return captions, uncaptioned


def _list_unlisted(output: str, source: Source) -> None:
    with closing(SkipList(output, "unlisted")) as unlisted:
        for path in source.unlisted:
            unlisted.add(Skip(None, path, "the annotations do not name it"))
        unlisted.publish()


def _progress(results: Iterable[Entry | Skip], total: int | None) -> "tqdm[Entry | Skip]":
    return tqdm(results, desc="Packing", total=total, unit=" images", disable=None, leave=False)


def _prepare(source: str, settings: ImageSettings, item: Item | Skip) -> Entry | Skip:
    if isinstance(item, Skip):
        return item
    try:
        image_id = plain_id(item.image_id)
        if item.image is None:
            return Skip(image_id, item.where, "missing image")
        return make_entry(image_id, encode(item.image, settings), item.captions, item.extra)
    except BadImage as error:
        return Skip(image_id, item.where, str(error))
    except (TypeError, ValueError) as error:
        raise CaptionDBError(f"{source}, {item.where}: {error}.") from error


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
