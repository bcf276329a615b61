"""Hugging Face's image folders: a `metadata` table in each folder of pictures."""

from collections.abc import Iterator
from dataclasses import replace

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.sources import jsonl, parquet
from captiondb.sources.base import Skip, Source
from captiondb.sources.columns import plain
from captiondb.sources.delimited import Delimited
from captiondb.sources.given import Format, Given
from captiondb.sources.table import Row, Table, read_table

NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower().removesuffix(".gz") in NAMES


def _table(given: Given) -> Table:
    if given.has_suffix(".parquet"):
        return parquet.table(given)
    return jsonl.table(given) if given.has_suffix(".jsonl") else Delimited(given).table()


def _rows(given: Given) -> Iterator[Row | Skip]:
    """Every table's rows, with their file names made relative to the top folder."""
    for file in given.files:
        prefix = _path_of(file.parent, given.folder)
        for row in _table(replace(given, name=str(file), files=[file])).rows:
            if isinstance(row, Skip) or not prefix:
                yield row
                continue
            names = {n: f"{prefix}/{v}" for n, v in row[1].items() if v and plain(n) == "filename"}
            yield row[0], {**row[1], **names}


def _path_of(folder: AnyPath, top: AnyPath | None) -> str:
    if folder in (top, folder.parent):
        return ""
    return f"{_path_of(folder.parent, top)}/{folder.name}".lstrip("/")


def _claims(given: Given) -> bool:
    return given.folder is not None and all(is_metadata(file.name) for file in given.files)


def _read(given: Given) -> Source:
    if not all(is_metadata(file.name) for file in given.files):
        raise CaptionDBError(f"{given.name} has no {' or '.join(NAMES)}. Check --format.")
    if len(given.files) == 1 or given.folder is None:
        return read_table(replace(_table(given), format="folder"))
    table = Table.of(given, "folder", _rows(given))
    return read_table(replace(table, file=given.folder / NAMES[0]))


FORMAT = Format(_claims, _read)
