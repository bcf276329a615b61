"""Telling which format a source is in."""

import os
from dataclasses import replace
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import reading
from captiondb.fs.resolve import as_path, expand
from captiondb.fs.urls import shown
from captiondb.fs.zips import unzipped
from captiondb.runtime.arguments import check_choice
from captiondb.sources import splits
from captiondb.sources.announce import announce
from captiondb.sources.base import NO_CAPTIONS, Source, SourceOptions
from captiondb.sources.discovery import find_dataset
from captiondb.sources.formats import spreadsheet, webdataset
from captiondb.sources.formats.objects import read_objects
from captiondb.sources.formats.registry import FORMATS, REGISTERED
from captiondb.sources.image_splits import SplitClues
from captiondb.sources.inputs import InputFiles, InputFormat
from captiondb.sources.limits import limited
from captiondb.sources.second_values import keep_second_values

_TABLES = frozenset(["arrow", "columns", "csv", "json", "jsonl", "map", "parquet", "spreadsheet"])
_NOT_DATASETS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch its content with `git lfs pull`",
    b"<!doctype html": "a web page. Download the file itself",
    b"<html": "a web page. Download the file itself",
    b"pk\x03\x04": "a zip or a spreadsheet. Name a zip *.zip, and a spreadsheet *.xlsx",
    b"sqlite format 3": "an SQLite database. Save its table as CSV",
    b"\x89hdf": "an HDF5 file. Read it with h5py, and give its records to captiondb.pack",
    **dict.fromkeys((b"rar!", b"7z\xbc"), "an archive that is no zip or tar. Unpack it first"),
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        "a pickle. If you trust it, load it and give its records to captiondb.pack",
    ),
    b"\xff\xd8\xff": "one picture. Give its folder",
    b"\x89png": "one picture. Give its folder",
}


def open_source(source: Any, options: SourceOptions) -> Source:
    """Items come in an order that depends on the source's content alone."""
    if isinstance(source, str | os.PathLike):
        return _open(os.fspath(source), options, with_images=True)
    return _ready(read_objects(source, options), options, None)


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
    return _ready(format.read(inputs), inputs.options, inputs)


def _ready(source: Source, options: SourceOptions, inputs: InputFiles | None) -> Source:
    if inputs or source.columns:
        announce(source, inputs or InputFiles(source.name, [], options))
    if source.index:
        source.index()
        source.index = None
    keep_second_values(source, options, inputs)
    return limited(source, options, with_images=inputs is None or inputs.with_images)


def _inputs(name: str, options: SourceOptions, with_images: bool) -> InputFiles:
    whole = as_path(name, options.storage_options).cached()
    with reading(whole):
        if files := expand(name, whole):
            paths = [f"/{file}" for file in files]
            top = os.path.commonpath([path.rpartition("/")[0] or "/" for path in paths])
            below = [os.path.relpath(path, top) for path in paths]
            names, named = splits.choose_files(shown(name), below, options.split)
            chosen = set(names)  # Files whose names are cut at a query may share one.
            files = [file for file, own in zip(files, below, strict=True) if own in chosen]
            options = replace(options, split=None) if named else options
            return InputFiles(shown(name), files, options, with_images, clues=SplitClues(named))
        if whole.local and not (whole.is_dir() or whole.is_file()):
            raise CaptionDBError(f"{whole} is a pipe or a device. Save it to a file first.")
    path = unzipped(whole)
    if path.is_dir():
        return find_dataset(path, options, with_images)
    clues = SplitClues(splits.split_in(path.name, options.split), folder=path.parent)
    return InputFiles(str(whole), [path], options, with_images, clues=clues)


def _format(inputs: InputFiles) -> InputFormat:
    if inputs.options.format:
        return FORMATS[inputs.options.format]
    if not inputs.paths[0].is_dir() and not any(
        binary.FORMAT.is_format_of(inputs) for binary in (spreadsheet, webdataset)
    ):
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
