"""Detection: a look at a source, which ends in its `SourceSpec` or in a refusal."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import reading
from captiondb.fs.resolve import as_path, expand
from captiondb.fs.urls import shown
from captiondb.fs.zips import unzipped
from captiondb.runtime.arguments import check_choice
from captiondb.sources import nested, records, splits
from captiondb.sources.base import PREVIEWED, Row, Skip, SourceOptions
from captiondb.sources.discovery import IMAGE_FOLDER, find_dataset, is_metadata
from captiondb.sources.formats import FORMATS, REGISTERED, objects, spreadsheet, webdataset
from captiondb.sources.manifests import partition_of
from captiondb.sources.roles import SAMPLE, Roles, choose_roles
from captiondb.sources.spec import InputFiles, InputFormat, Source, SourceSpec, Table

_MOST_KEPT = 200  # rows that were read for the roles, and need not be read again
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
    """Detect a source, and open it."""
    return records.read(detect(source, options))


def open_captions(path: str | os.PathLike[str], options: SourceOptions) -> Source:
    """Ids and captions alone. An item's image is its name as written, or None."""
    return records.read(detect(path, options, with_images=False))


def open_fields(path: str | os.PathLike[str], options: SourceOptions) -> Source:
    """A table of ids, or of images' names, whose other columns are each item's extra fields."""
    spec = detect(path, replace(options, caption_column=None, no_captions=True), with_images=False)
    if spec.tables[0].read or spec.tables[1:] or spec.roles.image == SAMPLE:
        raise CaptionDBError(
            f"{spec.name} is in the format {spec.format}, and is no table. Give a CSV, JSON or "
            "Parquet file with a row for each image."
        )
    return records.read(spec)


def detect(source: Any, options: SourceOptions, *, with_images: bool = True) -> SourceSpec:
    """Find out what a path, a URL or a Python object holds, and how it is to be read.

    Args:
        source: What the user gave.
        options: What the user said about it.
        with_images: Whether its images are wanted, or only their ids and names.
    """
    spec = find_tables(source, options, with_images)
    settle_roles(spec)
    return spec


def find_tables(source: Any, options: SourceOptions, with_images: bool = True) -> SourceSpec:
    """The first half of `detect`, which reads no image."""
    if not isinstance(source, str | os.PathLike):
        spec = objects.describe(source, options)
    else:
        if options.format is not None:
            check_choice("format", options.format, sorted([*FORMATS, IMAGE_FOLDER]))
        spec = _find_files(os.fspath(source), options, with_images)
        spec.tables, spec.listing = list(_tables(spec)), None
        if spec.tables[1:] and any(table.read for table in spec.tables):
            raise CaptionDBError(f"{spec.name} names several datasets. Use `captiondb merge`.")
    if steps := nested.shared_steps(options.image_column, options.caption_column):
        for table in spec.tables:
            table.rows, table.blocks = partial(_unnested, table.rows, steps), None
    return spec


def settle_roles(spec: SourceSpec, choose: Callable[..., Roles | None] | None = None) -> None:
    """The second half. `choose` stands in for `roles_of`, to have another machine read the rows."""
    shared: Roles | None = None  # All shards have the same columns.
    for table in spec.tables:
        if table.roles is None and table.read is None:
            facts = spec.name, table, spec.options, spec.with_images
            table.roles = shared or (choose or roles_of)(*facts)
            if table is not spec.tables[0] and not table.once:
                table.begun = None  # It would keep a file open.
            if table.format in FORMATS and FORMATS[table.format].sharded:
                shared = table.roles


def roles_of(source: str, table: Table, options: SourceOptions, with_images: bool) -> Roles | None:
    """Choose a table's roles. The rows that this takes are kept for its reader, if they are few."""
    rest = iter(table.rows())
    seen: list[Row | Skip] = []

    def rows() -> Iterator[Row | Skip]:
        for row in rest:
            if table.once or len(seen) <= _MOST_KEPT:
                seen.append(row)
            yield row if isinstance(row, Skip) else (row[0], {**table.cells, **row[1]})

    most = PREVIEWED if table.once else None
    roles = choose_roles(
        source, rows(), options, with_images=with_images, has_schema=table.has_schema, most=most
    )
    if table.once or len(seen) <= _MOST_KEPT:
        table.begun = chain(seen, rest)
    if roles is None and table.format == "webdataset":
        return Roles(SAMPLE)
    if roles is None and seen and isinstance(skip := seen[0], Skip):
        raise CaptionDBError(f"{skip.where}: {skip.reason}. Fix the file, or see --format.")
    return roles


def _unnested(rows: Callable[[], Any], steps: str) -> Iterator[Row | Skip]:
    for row in rows():
        if isinstance(row, Skip):
            yield row
        else:
            yield from ((row[0], cells) for cells in nested.unnested(row[1], steps))


def _find_files(name: str, options: SourceOptions, with_images: bool) -> SourceSpec:
    whole = as_path(name, options.storage_options).cached()
    with reading(whole):
        if files := expand(name, whole):
            paths = [f"/{file}" for file in files]
            top = os.path.commonpath([path.rpartition("/")[0] or "/" for path in paths])
            below = [os.path.relpath(path, top) for path in paths]
            labels = splits.splits_of(below, options.split)
            labels = splits.choose_files(shown(name), labels, options.split)
            # Files whose names are cut at a query may share one.
            chosen = {f: labels[own] for f, own in zip(files, below, strict=True) if own in labels}
            return SourceSpec(shown(name), options, with_images, chosen)
        if whole.local and not (whole.is_dir() or whole.is_file()):
            raise CaptionDBError(f"{whole} is a pipe or a device. Save it to a file first.")
    path = unzipped(whole)
    if path.is_dir():
        return find_dataset(path, options, with_images)
    split, folder = splits.split_in(path.name, options.split), path.parent
    spec = SourceSpec(str(whole), options, with_images, {path: split})
    if not split and (options.split or not folder.is_remote) and folder.can_list():
        lists = splits.find_lists(folder, folder.listdir(), options)
        spec.lists = {folder / own: label for own, label in lists.items() if own != path.name}
    return spec


def _tables(spec: SourceSpec) -> Iterator[Table]:
    """A table for each file, or for the shards of one split in one folder."""
    is_image_folder = spec.folder and all(is_metadata(file.name) for file in spec.files)
    if spec.options.format == IMAGE_FOLDER and not all(is_metadata(f.name) for f in spec.files):
        raise CaptionDBError(f"{spec.name} has no table called metadata. Check --format.")
    format = None
    for (_, split), group in groupby(spec.files, lambda file: (file.parent, spec.files[file])):
        files = list(group)
        while files:
            inputs = InputFiles(spec, files[:1], split)
            if is_image_folder or not (format and format.sharded):
                format = _format(inputs)
            inputs.paths = files if format.sharded else files[:1]
            files = files[len(inputs.paths) :]
            for table in format.open(inputs):
                if is_image_folder or spec.options.format == IMAGE_FOLDER:
                    table.format = IMAGE_FOLDER
                elif table.base and not spec.listing:
                    folder, table.cells = partition_of(table.base, spec.folder)
                    table.base = folder / table.base.name if table.cells else table.base
                yield table


def _format(inputs: InputFiles) -> InputFormat:
    if inputs.options.format in FORMATS:
        return FORMATS[inputs.options.format]
    binary = spreadsheet.FORMAT, webdataset.FORMAT
    if not inputs.spec.listing and not any(format.is_format_of(inputs) for format in binary):
        start = inputs.text.first_bytes[:200].lstrip().lower()
        for mark, kind in _NOT_DATASETS.items():
            if start.startswith(mark):
                raise CaptionDBError(f"{inputs.paths[0]} is {kind}.")
    for format in REGISTERED:
        if format.is_format_of(inputs):
            return format
    raise CaptionDBError(
        f"{inputs.name} is in no format that captiondb reads ({', '.join(sorted(FORMATS))}). If "
        "it is text, give its --encoding, such as utf-16-le. Otherwise read it in Python, and give "
        "its records to captiondb.pack."
    )
