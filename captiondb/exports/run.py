"""`export`: a dataset, or a reader's part of one, in another format."""

import os
import time
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module

import lmdb
import numpy as np

from captiondb.errors import CaptionDBError, UsageError
from captiondb.exports import FORMATS
from captiondb.exports.destination import Destination
from captiondb.exports.records import Records
from captiondb.fs.path import PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.staging import write_failure
from captiondb.fs.urls import local_path, shown
from captiondb.runtime.arguments import check_choice, check_flag, check_int
from captiondb.runtime.messages import count_text, logger, size_text
from captiondb.sampling.selection import HasSelection, Selection
from captiondb.store.read.opening import open_store

_WITH_COLUMNS = ("folder", "parquet", "webdataset")


@dataclass(frozen=True)
class Exported:
    """The result of `export`. `str()` gives its summary."""

    output: str  # for shards, a brace pattern that names them all
    format: str
    count: int  # records
    captions: int
    converted: int  # images written as PNG, since the format could not take them as stored
    size: int  # bytes
    seconds: float

    def __str__(self) -> str:
        return (
            f"Exported {count_text(self.count, 'image')} and "
            f"{count_text(self.captions, 'caption')} to {self.output} ({size_text(self.size)}) "
            f"in {self.seconds:.1f} s."
        ) + (f" Wrote {self.converted:,} as PNG." if self.converted else "")


def export(
    source: PathLike | HasSelection | Selection,
    output: PathLike,
    *,
    format: str,
    max_count: int | None = None,
    max_size: int | None = None,
    split: str | None = None,
    annotations_only: bool = False,
    storage_options: StorageOptions = None,
) -> Exported:
    """Write a dataset in another format, and return what was written.

    The output appears whole or not at all, and never in place of anything that is already there.

    Args:
        source: The path or URL of a dataset, or a reader. A reader gives the records that it has
            selected, in their order before the shuffle.
        output: A path or a URL. For `webdataset` it may be a pattern such as `train-%06d.tar`.
        format: `coco`, `folder`, `webdataset`, `parquet`, `messages` or `virtex`.
        max_count: For `webdataset`, the most records of a shard.
        max_size: For `webdataset`, the most bytes of a shard.
        split: For `coco`, the name of the image folder and of the captions file.
        annotations_only: For `coco`, whether to write just the captions file, as `output`.
        storage_options: Options for fsspec, such as credentials, for the source and the output.
    """
    started = time.perf_counter()
    check_choice("format", format, FORMATS)
    given = {"max_count": max_count, "max_size": max_size}
    limits = {name: check_int(name, value, 1) for name, value in given.items() if value is not None}
    if limits and format != "webdataset":
        raise UsageError(f"{next(iter(limits))} limits a webdataset's shards; {format} has none")
    check_flag("annotations_only", annotations_only)
    layout = {"split": split, "annotations_only": annotations_only} if format == "coco" else {}
    if not layout and (split is not None or annotations_only):
        raise UsageError(f"split and annotations_only are for coco, not for {format}")
    name = os.fsdecode(output)
    if not name:
        raise UsageError("output must name a file or a folder, not ''")
    path = as_path(name, storage_options)
    write = import_module(f"captiondb.exports.{format}").write

    with closing(_records(source, storage_options)) as records:
        if not len(records):
            raise CaptionDBError(f"{records.store.name} has no records to export. Check the file.")
        if records.columns and format not in _WITH_COLUMNS:
            logger.warning(
                "The {} format has no place for {}. Arrays and pictures are written as {}.",
                *(format, ", ".join(records.columns), ", ".join(_WITH_COLUMNS)),
            )
            records.columns = {}
        try:
            destination = Destination(path, shown(local_path(name)))
            written = write(records, destination, **limits, **layout)
        except (OSError, lmdb.Error) as error:
            raise write_failure(shown(name), error) from None
    seconds = round(time.perf_counter() - started, 3)
    return Exported(
        written,
        format,
        len(records),
        records.captions,
        records.converted,
        destination.size,
        seconds,
    )


def _records(
    source: PathLike | HasSelection | Selection, storage_options: StorageOptions
) -> Records:
    if isinstance(source, str | os.PathLike):
        store = open_store(source, storage_options)
        return Records(store, range(store.count))
    if isinstance(source, Selection):  # from the command line
        return Records(source.store, source.positions())
    if not isinstance(source, HasSelection):
        raise TypeError(f"source must be a path or an LmdbReader, not {source!r:.80}")
    selection = source.__captiondb_selection__()
    positions = selection.positions()
    firsts = np.sort(np.unique(positions, return_index=True)[1])
    if repeats := len(positions) - len(firsts):
        logger.warning("Left out {}: an id is exported once.", count_text(repeats, "repeat"))
    return Records(selection.store, positions[firsts])
