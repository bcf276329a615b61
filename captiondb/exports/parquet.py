"""Parquet with the images' bytes, as Hugging Face's `datasets` writes it."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from captiondb.exports.destination import Destination
from captiondb.exports.records import Records, json_text
from captiondb.runtime.extras import require

# A reader loads a whole row group to get at one row.
_GROUP_BYTES, _GROUP_ROWS = 32 << 20, 10_000


def write(records: Records, destination: Destination) -> str:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with destination.file() as path, path.open("xb") as file:
        groups = _groups(records)
        first = [next(groups)]
        schema = _schema(arrow, "int64" if isinstance(first[0][0]["image_id"], int) else "string")
        options = {"use_dictionary": False, "write_statistics": ["image_id"]}
        with parquet.ParquetWriter(file, schema, **options) as writer:
            for group in chain(first, groups):
                writer.write_table(arrow.Table.from_pylist(group, schema))
    return destination.name


def _schema(arrow: Any, id_type: str) -> Any:
    text = arrow.string()
    columns = {
        "image_id": arrow.type_for_alias(id_type),
        "image": arrow.struct({"bytes": arrow.binary(), "path": text}),
        "captions": arrow.list_(text),
        "extra": text,
    }
    # `datasets` works out the other columns by itself.
    features = {"info": {"features": {"image": {"_type": "Image"}}}}
    return arrow.schema(columns, {"huggingface": json_text(features)})


def _groups(records: Records) -> Iterator[list[dict[str, Any]]]:
    group, size = [], 0
    for row in records.files():
        records.require_unicode(row)
        extra = json_text(row.extra)
        size += len(row.image.data) + len(extra) + sum(map(len, row.captions))
        image = {"bytes": row.image.data, "path": f"{row.stem}.{row.image.suffix}"}
        group.append(
            {"image_id": row.image_id, "image": image, "captions": row.captions, "extra": extra}
        )
        if size >= _GROUP_BYTES or len(group) == _GROUP_ROWS or row.number == len(records) - 1:
            yield group
            group, size = [], 0
