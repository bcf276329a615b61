"""Parquet files, with the images' bytes or their paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import READ_ERRORS, AnyPath, cause_of
from captiondb.runtime.environment import require
from captiondb.sources.base import Source
from captiondb.sources.inputs import InputFiles, InputFormat
from captiondb.sources.tables.records import InputTable, read_table
from captiondb.sources.tables.rows import InputRow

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


def rows_of(path: AnyPath, groups: range | None = None, number: int = 0) -> Iterator[InputRow]:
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


def table(inputs: InputFiles) -> InputTable:
    count = 0
    for path in () if inputs.paths[0].is_remote else inputs.paths:  # It would cost requests.
        with opened(path) as file:
            count += file.metadata.num_rows
    rows = (row for path in inputs.paths for row in rows_of(path))
    return InputTable.of(inputs, "parquet", rows, count=count or None, has_schema=True)


def _claims(inputs: InputFiles) -> bool:
    return inputs.has_suffix(".parquet") or inputs.text.first_bytes.startswith(b"PAR1\x15")


def _read(inputs: InputFiles) -> Source:
    source = read_table(table(inputs))
    if inputs.options.keeps_columns:
        with opened(inputs.paths[0]) as file:
            source.array_types = array_types(file.schema_arrow)
    return source


def array_types(schema: Any) -> dict[str, Any]:
    """The NumPy type of each column of lists of numbers, however deeply they nest."""
    kinds, found = require("pyarrow.types", "parquet"), {}
    for column in schema:
        inner = getattr(column.type, "storage_type", column.type)
        while kinds.is_list(inner) or kinds.is_large_list(inner) or kinds.is_fixed_size_list(inner):
            inner = inner.value_type
            if kinds.is_integer(inner) or kinds.is_floating(inner) or kinds.is_boolean(inner):
                found[column.name] = inner.to_pandas_dtype()
    return found


FORMAT = InputFormat(("parquet",), _read, (".parquet", ".parq", ".pq"), _claims, sharded=True)
