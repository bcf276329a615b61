"""Telling which format a source is in."""

import os
from dataclasses import replace
from typing import Any

from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.fs.path import reading
from captiondb.fs.resolve import as_path, expand
from captiondb.fs.urls import shown
from captiondb.fs.zips import unzipped
from captiondb.runtime.arguments import check_choice
from captiondb.sources import splits
from captiondb.sources.base import NO_CAPTIONS, Source, SourceOptions
from captiondb.sources.discovery import find_dataset
from captiondb.sources.formats import (
    webdataset,
)
from captiondb.sources.formats.objects import read_objects
from captiondb.sources.formats.registry import FORMATS, REGISTERED
from captiondb.sources.inputs import InputFiles, InputFormat
from captiondb.sources.limits import limited

_TABLES = frozenset(["csv", "json", "jsonl", "map", "parquet"])
_NOT_DATASETS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch its content with `git lfs pull`",
    b"<!doctype html": "a web page. Download the file itself",
    b"<html": "a web page. Download the file itself",
    b"pk\x03\x04": "a zip or a spreadsheet. Name a zip *.zip, and save a spreadsheet as CSV",
    b"\xff\xd8\xff": "one picture. Give its folder",
    b"\x89png": "one picture. Give its folder",
}


def open_source(source: Any, options: SourceOptions) -> Source:
    """Items come in an order that depends on the source's content alone."""
    if isinstance(source, str | os.PathLike):
        return _open(os.fspath(source), options, with_images=True)
    return limited(read_objects(source, options), options, with_images=True)


def open_captions(path: str | os.PathLike[str], options: SourceOptions) -> Source:
    """Ids and captions alone. An item's image is its name as written, or None."""
    return _open(os.fspath(path), options, with_images=False)


def open_fields(path: str | os.PathLike[str], options: SourceOptions) -> Source:
    """A table of ids, or of images' names, whose other columns are each item's extra fields."""
    options = replace(options, caption_column=NO_CAPTIONS)
    inputs, format = identify(os.fspath(path), options, with_images=False)
    if not _TABLES.intersection(format.names):
        raise CaptionDBError(
            f"{inputs.name} is in the format {format.names[0]}, and is no table. Give a CSV, JSON "
            "or Parquet file with a row for each image."
        )
    return read_as(inputs, format)


def _open(name: str, options: SourceOptions, with_images: bool) -> Source:
    return read_as(*identify(name, options, with_images))


def identify(
    name: str, options: SourceOptions, with_images: bool
) -> tuple[InputFiles, InputFormat]:
    if options.format is not None:
        check_choice("format", options.format, sorted(FORMATS))
    inputs = _inputs(name, options, with_images)
    format = _format(inputs)
    if len(inputs.paths) > 1 and not format.sharded:
        raise CaptionDBError(
            f"{inputs.name} names several files, as only tars and Parquet may. Give one."
        )
    return inputs, format


def read_as(inputs: InputFiles, format: InputFormat) -> Source:
    announce(source := format.read(inputs), inputs.options)
    return limited(source, inputs.options, with_images=inputs.with_images)


def announce(source: Source, options: SourceOptions) -> None:
    verb = "Reading" if options.format else "Detected"
    columns = f" ({source.columns})" if source.columns else ""
    logger.info("{} {}: {}{}", verb, source.format, source.name, columns)


def _inputs(name: str, options: SourceOptions, with_images: bool) -> InputFiles:
    whole = as_path(name, options.storage_options).cached()
    with reading(whole):
        if files := expand(name, whole):
            names = splits.choose_files(shown(name), list(map(str, files)), options.split)
            if options.split and splits.names_split(names[0], options.split):
                options = replace(options, split=None)
            chosen = set(names)  # Files whose names are cut at a query may share one.
            return InputFiles(
                shown(name), [f for f in files if str(f) in chosen], options, with_images
            )
        if whole.local and not (whole.is_dir() or whole.is_file()):
            raise CaptionDBError(f"{whole} is a pipe or a device. Save it to a file first.")
    path = unzipped(whole)
    if path.is_dir():
        return find_dataset(path, options, with_images)
    return InputFiles(str(whole), [path], options, with_images)


def _format(inputs: InputFiles) -> InputFormat:
    if inputs.options.format:
        return FORMATS[inputs.options.format]
    if not inputs.paths[0].is_dir() and not webdataset.FORMAT.is_format_of(inputs):
        start = inputs.text.first_bytes[:200].lstrip().lower()
        for mark, kind in _NOT_DATASETS.items():
            if start.startswith(mark):
                raise CaptionDBError(f"{inputs.paths[0]} is {kind}.")
    for format in REGISTERED:
        if format.is_format_of(inputs):
            return format
    raise CaptionDBError(
        f"{inputs.name} is in no format that captiondb reads ({', '.join(sorted(FORMATS))}). "
        "Read it in Python, and give its records to captiondb.pack."
    )
