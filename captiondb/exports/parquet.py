"""Parquet with the images' bytes, as Hugging Face's `datasets` writes it."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from captiondb.exports.destination import Destination
from captiondb.exports.records import Records, json_text
from captiondb.runtime.extras import require
from captiondb.store.write.limits import WriteLimit

# A reader loads a whole row group to get at one row.
_GROUP_BYTES, _GROUP_ROWS = 32 << 20, 10_000


def write(records: Records, destination: Destination) -> str:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with destination.file() as path, path.open("xb") as file:
        groups = map(list, WriteLimit(_GROUP_BYTES, _GROUP_ROWS).groups(_rows(records), _size_of))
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


def _rows(records: Records) -> Iterator[dict[str, Any]]:
    for row in records.files():
        records.require_unicode(row)
        image = {"bytes": row.image.data, "path": f"{row.stem}.{row.image.suffix}"}
        extra = json_text(row.extra)
        yield {"image_id": row.image_id, "image": image, "captions": row.captions, "extra": extra}


def _size_of(row: dict[str, Any]) -> int:
    return len(row["image"]["bytes"]) + len(row["extra"]) + sum(map(len, row["captions"]))
