"""Parquet files, with the images' bytes or their paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import READ_ERRORS, AnyPath, cause_of
from captiondb.runtime.extras import require
from captiondb.sources.base import Source
from captiondb.sources.given import Format, Given
from captiondb.sources.table import Row, Table, read_table

_BATCH_BYTES = 16 << 20
_MOST_ROWS = 1024


@contextmanager
def opened(path: AnyPath) -> Iterator[Any]:
    pyarrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        with path.open("rb") as file:
            # Without a buffer size, a whole row group is read at once.
            yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (*READ_ERRORS, pyarrow.ArrowException) as error:
        raise CaptionDBError(
            f"{path} cannot be read as Parquet: {cause_of(error)}. Copy or download it again."
        ) from None


def rows_of(path: AnyPath, groups: range | None = None, number: int = 0) -> Iterator[Row]:
    """Of all its row groups, or of some that have `number` rows before them."""
    with opened(path) as file:
        for index in groups or range(file.num_row_groups):
            group = file.metadata.row_group(index)
            size = group.num_rows * _BATCH_BYTES // max(group.total_byte_size, 1)
            size = min(max(size, 1), _MOST_ROWS)
            for batch in file.iter_batches(size, [index], use_threads=False):
                for cells in batch.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", cells


def table(given: Given) -> Table:
    count = 0
    for path in () if given.files[0].is_remote else given.files:  # It would cost requests.
        with opened(path) as file:
            count += file.metadata.num_rows
    rows = (row for path in given.files for row in rows_of(path))
    return Table.of(given, "parquet", rows, count=count or None)


def _claims(given: Given) -> bool:
    return given.has_suffix(".parquet") or given.text.first_bytes.startswith(b"PAR1\x15")


def _read(given: Given) -> Source:
    return read_table(table(given))


FORMAT = Format(_claims, _read)
