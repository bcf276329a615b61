"""Parquet with the images' bytes, as Hugging Face's `datasets` writes it."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from captiondb.columns.exporting import ValueFile, arrow_type, nested, size_of
from captiondb.columns.joined import Column
from captiondb.exports.destination import Destination
from captiondb.exports.records import Records, json_text
from captiondb.runtime.environment import require
from captiondb.store.format import ARRAY
from captiondb.store.write.limits import WriteLimit

# A reader loads a whole row group to get at one row.
GROUP_BYTES, GROUP_ROWS = 32 << 20, 10_000
_JOINED_BYTES = ""  # a key of each row that names no column


def write(records: Records, destination: Destination) -> str:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with destination.file() as path, path.open("xb") as file:
        groups = map(list, WriteLimit(GROUP_BYTES, GROUP_ROWS).groups(_rows(records), _size_of))
        first = [next(groups)]
        id_type = "int64" if isinstance(first[0][0]["image_id"], int) else "string"
        schema = _schema(arrow, id_type, records.columns)
        options = {"use_dictionary": False, "write_statistics": ["image_id"]}
        with parquet.ParquetWriter(file, schema, **options) as writer:
            for group in chain(first, groups):
                writer.write_table(_table(arrow, group, schema, records.columns))
    return destination.name


def _table(arrow: Any, rows: list[dict[str, Any]], schema: Any, joined: dict[str, Column]) -> Any:
    columns = []
    for field in schema:
        values = [row[field.name] for row in rows]
        if field.name in joined and joined[field.name].kind == ARRAY:
            columns.append(nested(arrow, values, field.type))
        else:
            columns.append(arrow.array(values, field.type))
    return arrow.Table.from_arrays(columns, schema=schema)


def _schema(arrow: Any, id_type: str, joined: dict[str, Column]) -> Any:
    text = arrow.string()
    columns = {
        "image_id": arrow.type_for_alias(id_type),
        "image": arrow.struct({"bytes": arrow.binary(), "path": text}),
        "captions": arrow.list_(text),
        "extra": text,
    }
    for name, column in joined.items():
        columns[name] = arrow_type(arrow, column) if column.kind == ARRAY else columns["image"]
    # `datasets` works out the other columns by itself.
    pictures = [name for name, kind in columns.items() if kind == columns["image"]]
    features = {"info": {"features": {name: {"_type": "Image"} for name in pictures}}}
    return arrow.schema(columns, {"huggingface": json_text(features)})


def _rows(records: Records) -> Iterator[dict[str, Any]]:
    for row in records.files():
        records.require_unicode(row)
        image, extra = _picture(row.stem, row.image), json_text(row.extra)
        cells: dict[str, Any] = {
            "image_id": row.image_id,
            "image": image,
            "captions": row.captions,
            "extra": extra,
        }
        for name, value in row.columns.items():
            is_file = isinstance(value, ValueFile)
            cells[name] = _picture(f"{row.stem}.{name}", value) if is_file else value
        yield cells | {_JOINED_BYTES: sum(map(size_of, row.columns.values()))}


def _picture(stem: str, file: Any) -> dict[str, Any]:
    return {"bytes": file.data, "path": f"{stem}.{file.suffix}"}


def _size_of(row: dict[str, Any]) -> int:
    own = len(row["image"]["bytes"]) + len(row["extra"]) + sum(map(len, row["captions"]))
    return own + int(row[_JOINED_BYTES])
