"""Hugging Face's image folders: a `metadata` table in each folder of pictures."""

from collections.abc import Iterator
from dataclasses import replace

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.sources.base import Skip, Source
from captiondb.sources.formats import delimited, jsonl, parquet
from captiondb.sources.inputs import InputFiles, InputFormat
from captiondb.sources.tables.columns import plain
from captiondb.sources.tables.records import InputTable, read_table
from captiondb.sources.tables.rows import InputRow

NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower().removesuffix(".gz") in NAMES


def _table(inputs: InputFiles) -> InputTable:
    if inputs.has_suffix(".parquet"):
        return parquet.table(inputs)
    return jsonl.table(inputs) if inputs.has_suffix(".jsonl") else delimited.table(inputs)


def _rows(inputs: InputFiles) -> Iterator[InputRow | Skip]:
    """Every table's rows, with their file names made relative to the top folder."""
    for file in inputs.paths:
        prefix = _path_of(file.parent, inputs.folder)
        for row in _table(replace(inputs, name=str(file), paths=[file])).rows:
            if isinstance(row, Skip) or not prefix:
                yield row
                continue
            names = {n: f"{prefix}/{v}" for n, v in row[1].items() if v and plain(n) == "filename"}
            yield row[0], {**row[1], **names}


def _path_of(folder: AnyPath, top: AnyPath | None) -> str:
    if folder in (top, folder.parent):
        return ""
    return f"{_path_of(folder.parent, top)}/{folder.name}".lstrip("/")


def _claims(inputs: InputFiles) -> bool:
    return inputs.folder is not None and all(is_metadata(file.name) for file in inputs.paths)


def _read(inputs: InputFiles) -> Source:
    if not all(is_metadata(file.name) for file in inputs.paths):
        raise CaptionDBError(f"{inputs.name} has no {' or '.join(NAMES)}. Check --format.")
    if len(inputs.paths) == 1 or inputs.folder is None:
        return read_table(replace(_table(inputs), format="folder"))
    table = InputTable.of(inputs, "folder", _rows(inputs))
    return read_table(replace(table, file=inputs.folder / NAMES[0]))


FORMAT = InputFormat(("folder",), _read, claims=_claims, sharded=True)
