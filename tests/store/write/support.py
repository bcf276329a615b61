"""A file's index, read as docs/format.md describes it."""

import struct
from pathlib import Path

import lmdb

TABLES = b"records", b"images", b"extras"


def checked_ranges(path):
    """The offset and length of each value, by table. Each range must hold its value."""
    content, ranges = Path(path).read_bytes(), {name: [] for name in TABLES}
    with lmdb.open(str(path), subdir=False, readonly=True, lock=False, max_dbs=5) as file:
        meta, *tables = map(file.open_db, (b"meta", *TABLES))
        with file.begin() as transaction:
            chunks = (value for key, value in transaction.cursor(meta) if key.startswith(b"index"))
            index = b"".join(chunk[:-8] for chunk in chunks)
            for position, row in enumerate(struct.iter_unpack("<IIQIQIQI", index)):
                for name, table, at, size in zip(TABLES, tables, row[2::2], row[3::2], strict=True):
                    value = transaction.get(position.to_bytes(8, "big"), b"", table)
                    assert content[at : at + size] == value
                    ranges[name].append((at, size))
    return ranges
