"""Telling which format a source is in."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand
from loguru import logger

from captiondb.arguments import check_choice
from captiondb.errors import CaptionDBError
from captiondb.sources import (
    coco,
    delimited,
    imagefolder,
    jsonl,
    lists,
    maps,
    packed,
    parquet,
    places,
    sidecars,
    splits,
    webdataset,
)
from captiondb.sources.base import Source, SourceOptions
from captiondb.sources.fields import is_url
from captiondb.sources.given import Format, Given
from captiondb.sources.limits import limited
from captiondb.sources.objects import read_objects
from captiondb.sources.survey import survey

# The first to claim a source reads it. The names are those of --format.
_REGISTERED = (
    (("sidecars",), sidecars.FORMAT),
    (("folder",), imagefolder.FORMAT),
    (("webdataset",), webdataset.FORMAT),
    (("captiondb", "virtex"), packed.FORMAT),
    (("parquet",), parquet.FORMAT),
    (("jsonl",), jsonl.FORMAT),
    (("coco",), coco.FORMAT),
    (("map",), maps.FORMAT),
    (("json", "karpathy", "llava"), lists.FORMAT),
    (("csv", "tsv"), delimited.FORMAT),
)
FORMATS = {name: format for names, format in _REGISTERED for name in names}
_SHARDED = (webdataset.FORMAT, parquet.FORMAT, imagefolder.FORMAT)
_MOST_SHARDS = 1_000_000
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


def _open(name: str, options: SourceOptions, with_images: bool) -> Source:
    if options.format is not None:
        check_choice("format", options.format, sorted(FORMATS))
    given = _given(name, options, with_images)
    format = _format(given)
    if len(given.files) > 1 and format not in _SHARDED:
        raise CaptionDBError(f"{name} names several files, as only tars and Parquet may. Give one.")
    source = format.read(given)
    verb = "Reading" if options.format else "Detected"
    columns = f" ({source.columns})" if source.columns else ""
    logger.info("{} {}: {}{}", verb, source.format, source.name, columns)
    return limited(source, given.options, with_images=with_images)


def _given(name: str, options: SourceOptions, with_images: bool) -> Given:
    if is_url(name):
        raise CaptionDBError(f"{name} is a URL. Download it, and give its path.")
    path = Path(name)
    with places.reading(path):
        if not os.path.exists(path):  # noqa: PTH110
            names = splits.choose_files(name, _expanded(name), options.split)
            if options.split and splits.names_split(names[0], options.split):
                options = replace(options, split=None)
            return Given(name, [Path(shard) for shard in names], options, with_images)
        if not (path.is_dir() or path.is_file()):
            raise CaptionDBError(f"{path} is a pipe or a device. Save it to a file first.")
    place = places.entered(path)
    if place.is_dir():
        return survey(place, options, with_images)
    return Given(str(path), [place], options, with_images)


def _expanded(pattern: str) -> list[str]:
    """The files of a pattern such as `shard-{000..012}.tar` or `*.parquet`. All must be there."""
    names = []
    for name in _braces(pattern):
        path = Path(name)
        found = sorted(map(str, path.parent.glob(path.name))) if "*" in path.name else [name]
        found = [one for one in found if "*" not in name or not places.is_litter(Path(one).name)]
        if not found or not os.path.isfile(found[0]):  # noqa: PTH113
            raise CaptionDBError(f"{name} does not exist. Check the path.")
        names += found
    return names


def _braces(pattern: str) -> list[str]:
    # The library spells out a whole range before it gives the first name.
    ranges = re.findall(r"(-?\d+)\.\.(-?\d+)", pattern)
    with suppress(ValueError):
        if all(abs(int(last) - int(first)) < _MOST_SHARDS for first, last in ranges):
            return list(islice(braceexpand(pattern, escape=False), _MOST_SHARDS))
    return [pattern]


def _format(given: Given) -> Format:
    if given.options.format:
        return FORMATS[given.options.format]
    if not given.files[0].is_dir() and not webdataset.FORMAT.claims(given):
        start = given.text.first_bytes[:200].lstrip().lower()
        for mark, kind in _NOT_DATASETS.items():
            if start.startswith(mark):
                raise CaptionDBError(f"{given.files[0]} is {kind}.")
    for _, format in _REGISTERED:
        if format.claims(given):
            return format
    raise CaptionDBError(
        f"{given.name} is in no format that captiondb reads ({', '.join(sorted(FORMATS))}). "
        "Read it in Python, and give its records to captiondb.pack."
    )
