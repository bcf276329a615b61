"""Parquet files, with the images' bytes or their paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.base import Source
from captiondb.sources.given import Format, Given
from captiondb.sources.places import READ_ERRORS, Place, cause_of
from captiondb.sources.table import Row, Table, read_table

_BATCH_BYTES = 16 << 20
_MOST_ROWS = 1024


@contextmanager
def _opened(place: Place) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise CaptionDBError(
            f"{place} is a Parquet file, which needs pyarrow. In a clone of captiondb, run: "
            'pip install ".[parquet]"'
        ) from None
    try:
        with place.open("rb") as file:
            # Without a buffer size, a whole row group is read at once.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except (*READ_ERRORS, pyarrow.ArrowException) as error:
        raise CaptionDBError(
            f"{place} cannot be read as Parquet: {cause_of(error)}. Copy or download it again."
        ) from None


def _rows(place: Place) -> Iterator[Row]:
    with _opened(place) as file:
        number = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            size = group.num_rows * _BATCH_BYTES // max(group.total_byte_size, 1)
            size = min(max(size, 1), _MOST_ROWS)
            for batch in file.iter_batches(size, [index], use_threads=False):
                for cells in batch.to_pylist():
                    number += 1
                    yield f"{place}, row {number}", cells


def table(given: Given) -> Table:
    count = 0
    for place in given.files:
        with _opened(place) as file:
            count += file.metadata.num_rows
    rows = (row for place in given.files for row in _rows(place))
    return Table.of(given, "parquet", rows, count=count)


def _claims(given: Given) -> bool:
    return given.has_suffix(".parquet") or given.text.first_bytes.startswith(b"PAR1\x15")


def _read(given: Given) -> Source:
    return read_table(table(given))


FORMAT = Format(_claims, _read)
