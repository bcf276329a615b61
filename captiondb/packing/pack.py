"""`pack`: a whole source into one dataset."""

import os
import time
from collections.abc import Callable, Sized
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from captiondb.columns.origins import ONCE_LOSSY
from captiondb.errors import CaptionDBError, UsageError
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.retries import Unreachable
from captiondb.images.settings import is_lossy
from captiondb.packing.checkpoint import Checkpoint
from captiondb.packing.columns import KeptColumns
from captiondb.packing.prepare import prepare_all
from captiondb.packing.ray.cluster import connected
from captiondb.packing.ray.driver import spread
from captiondb.packing.ray.partitions import PartitionedSource, divide
from captiondb.packing.ray.task import RayPack
from captiondb.packing.ray.workers import RayWorkers
from captiondb.packing.report import Report, SkipList, Tally, refusal
from captiondb.packing.review import Review, preview
from captiondb.packing.settings import USUAL_SHARD_SIZE, PackSettings, make_settings
from captiondb.runtime.messages import count_text, logger, progress_bar
from captiondb.sources.base import Skip
from captiondb.sources.detect import open_source
from captiondb.sources.formats import ray_dataset
from captiondb.sources.spec import Source, SourceSpec
from captiondb.sources.splits import is_held_out
from captiondb.store.write.entry import Entry
from captiondb.store.write.outputs import Sink, open_output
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
    no_captions: bool | None = None,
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
    max_skipped: int | str | None = None,
    overwrite: bool | None = None,
    dry_run: bool | None = None,
    config: PathLike | None = None,
    storage_options: StorageOptions = None,
    transform: Callable[[dict[str, Any]], Any] | None = None,
) -> Report:
    """Pack images and their captions into a dataset, and return a `Report` of it.

    The result does not depend on `workers` or `ray`. If packing fails or is stopped, whatever was
    at `output` stays as it was, and the same call goes on from the last commit.

    The keywords are the flags of `captiondb pack`. One that is None takes its value from the
    `config` file, or else the flag's default.

    Args:
        source: A path, a URL or a pattern of files; a reader; or an iterable or `Dataset` of
            records.
        output: The path or URL of the new file, or with `shard_size` of a folder.
        format: The source's format, where it is not detected rightly.
        split: The split to pack, several joined with `+`, or `"all"`. A source that
            has several needs it.
        images: The folder, zip or URL that holds the images.
        image_column: The column or field that holds or names the image.
        caption_column: The column, dotted field or file suffix of the captions.
        caption_lines: Whether each line of a text is a caption of its own.
        no_captions: Whether to pack the pictures alone, though a file may hold captions.
        id_column: The column of the image ids. `"@position"` numbers the records.
        encoding: The encoding of the source's text files, if they are not Unicode.
        keep_columns: Whether to keep the source's arrays and second pictures, in a column file.
        masks: A folder of masks, which go into that column file.
        short_edge_size: Shrink images to this short edge. None is enlarged.
        codec: How images are stored: `auto`, `copy`, `jpeg`, `png`, `webp` or `raw`.
        quality: The quality of images that are encoded with loss, from 1 to 100.
        exif: Whether to apply EXIF orientation.
        no_exif: The opposite of `exif`, as the flag is spelled.
        max_pixels: Skip an image that has more pixels.
        max_file_size: Skip an image, or a file beside it, that has more bytes.
        max_annotation_size: Refuse an annotation file that has more bytes, unpacked.
        max_caption_length: Skip a record with a caption of more characters.
        max_nesting: Skip a record whose other fields have more levels of lists and objects.
        shard_size: Write shards of at most this many bytes, as a number or text such as `"1GB"`.
        workers: The number of threads, or on Ray the cores of each task.
        ray: Pack on a Ray cluster: `"local"`, `"auto"` or the address of its head.
        strict: Whether to stop at a bad record instead of skipping it.
        max_skipped: How many records may be unusable, as a count or a share such as `"20%"`.
            Without it, a pack fails if over 10% of them are, and over ten.
        overwrite: Whether to replace a dataset at `output`. No other file is ever replaced.
        dry_run: Whether to report on the first records and write nothing. It needs no `output`.
        config: A TOML file of these settings.
        storage_options: Options for fsspec, such as credentials, for the source and the output.
        transform: Gets each record as a dict of `image_id`, `image`, `captions` and `extra`, on
            several threads. It returns the record, or None to drop it.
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
        tally = Tally(skips, chosen)
        opened: Source | PartitionedSource
        if chosen.ray is None:
            opened = kept.open(source)
            packed = _pack_here(source, opened, output, chosen, tally, kept)
        else:
            opened, packed = _pack_on_ray(source, output, chosen, tally, kept)
        try:
            skips.publish()
            unlisted = _list_unlisted(path, opened.unlisted)
        except OSError as error:
            raise CaptionDBError(
                f"{packed.name} is packed, but {error.filename or skips.path} could not be "
                f"written: {error.strerror}. Make room for it and pack again."
            ) from None
        except Unreachable as error:
            raise CaptionDBError(
                f"{packed.name} is packed, with {skips.count:,} skipped, but {error}"
            ) from None

    report = Report(
        output=packed.name,
        format=opened.spec.format,
        count=len(packed),
        captions=tally.captions,
        skipped=skips.count,
        skipped_list=str(skips.path) if skips.count else None,
        uncaptioned=tally.uncaptioned,
        dropped=tally.dropped,
        resumed=tally.resumed,
        unlisted_files=len(opened.unlisted),
        size=packed.size,
        fingerprint=packed.fingerprint,
        seconds=round(time.perf_counter() - started, 3),
        columns=kept.output,
    )
    _warn(report, opened.spec, unlisted)
    return report


def _is_resumable(source: Any, settings: PackSettings) -> bool:
    """A stream cannot be read again if it turns out to differ, nor a function be compared."""
    rereadable = isinstance(source, os.PathLike) or (
        isinstance(source, Sized) and hasattr(source, "__getitem__")
    )
    return rereadable and settings.transform is None and not ray_dataset.is_dataset(source)


def _metadata(spec: SourceSpec, settings: PackSettings) -> dict[str, Any]:
    """It names a split that is held out, so that no export takes that for training data.

    It also notes losses that the settings no longer show, so that no join takes those for masks.
    """
    metadata = spec.tables[0].metadata
    if is_lossy(spec.tables[0].image_settings) and not is_lossy(_settings(spec, settings)):
        metadata = metadata | {ONCE_LOSSY: True}
    return {"split": spec.split} | metadata if is_held_out(spec.split or "") else metadata


def _settings(spec: SourceSpec, settings: PackSettings) -> dict[str, Any]:
    """How the images came to be. Those that another dataset hands on still have its losses."""
    own, earlier = asdict(settings.image), spec.tables[0].image_settings
    if own["codec"] not in ("auto", "copy") or own["short_edge_size"] or not is_lossy(earlier):
        return own
    return own | {name: earlier[name] for name in ("codec", "quality", "short_edge_size")}


def _pack_on_ray(
    source: Any, output: PathLike, settings: PackSettings, tally: Tally, kept: KeptColumns
) -> tuple[Source | PartitionedSource, Sink]:
    shard_size = settings.shard_size or USUAL_SHARD_SIZE
    settings = replace(settings, shard_size=shard_size)
    path = as_path(output, settings.source.storage_options)
    assert settings.ray is not None
    with connected(settings.ray) as ray:
        reserve = not ray_dataset.is_dataset(source)
        with closing(RayWorkers(ray, str(path), settings.workers or 1, reserve=reserve)) as workers:
            partitioned = divide(source, settings.source, workers, shard_size)
            if not isinstance(partitioned, Source):
                spec = partitioned.spec
                plan = ShardPlan(
                    path, shard_size, _settings(spec, settings), _metadata(spec, settings)
                )
                resumable = _is_resumable(source, settings)
                job = RayPack(spec.name, replace(settings, workers=workers.cores), plan, resumable)
                return partitioned, spread(partitioned, job, workers, tally)
    return partitioned, _pack_here(source, partitioned, output, settings, tally, kept)


def _pack_here(
    source: Any,
    opened: Source,
    output: PathLike,
    settings: PackSettings,
    tally: Tally,
    kept: KeptColumns,
) -> Sink:
    resumable, review = _is_resumable(source, settings), Review(opened.spec)
    checkpoint = Checkpoint(opened, settings, tally, lambda: kept.open(source))
    sink = open_output(
        output,
        replace=settings.overwrite,
        settings=_settings(opened.spec, settings),
        metadata=_metadata(opened.spec, settings),
        progress=checkpoint if resumable else None,
        shard_size=settings.shard_size,
        storage_options=settings.source.storage_options,
    )
    try:
        tally.resumed = len(sink)
        items = checkpoint.items if len(sink) else review.watch(checkpoint.items)
        results = prepare_all(opened.name, settings, items, stamped=resumable)
        with closing(results), progress_bar("Packing", opened.count) as bar:
            bar.update(checkpoint.passed_over)
            for stamp, result in results:
                if isinstance(result, Entry):
                    sink.append(result)  # Any commit comes first, and so agrees with `checkpoint`.
                elif result is not None and (stop := refusal(result, settings)):
                    raise stop
                checkpoint.count(stamp, result)
                bar.update()
        if len(sink):
            if error := tally.too_many_skips(opened.name, len(sink), checkpoint.pending_skips):
                if resumable:
                    sink.commit()  # With --max-skipped, the same command has nothing left to do.
                raise error
            if settings.source.keeps_columns:
                sink.commit()  # Neither of the two appears until both are written.
                kept.finish()
            sink.finish()
    finally:
        sink.discard()
    checkpoint.end_part()
    if not len(sink):
        raise tally.nothing_to_pack(opened.name)
    review.judge_counts(len(sink), tally.uncaptioned)
    return sink


def _list_unlisted(output: AnyPath, paths: list[str]) -> AnyPath:
    with closing(SkipList(output, "unlisted")) as unlisted:
        for path in paths:
            unlisted.add(Skip(None, path, "the annotations do not name it"))
        unlisted.publish()
    return unlisted.path


def _warn(report: Report, spec: SourceSpec, listed: AnyPath) -> None:
    if report.skipped:
        # The command line prints the report, which says the same.
        logger.bind(is_in_report=True).warning(
            "Skipped {:,}: {} gives the reasons.", report.skipped, report.skipped_list
        )
    if report.uncaptioned and not spec.options.no_captions:
        logger.warning("Kept {} with no caption.", count_text(report.uncaptioned, "image"))
    if report.unlisted_files:
        files = count_text(report.unlisted_files, "image file")
        logger.warning("Left out {} not named in {}: see {}.", files, spec.name, listed)
