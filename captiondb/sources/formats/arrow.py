"""Parquet, and Arrow's own files: what Hugging Face's `save_to_disk` writes, and Feather."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import READ_ERRORS, AnyPath, cause_of, stop_if_transient
from captiondb.runtime.environment import require
from captiondb.sources.base import Row, SourceOptions
from captiondb.sources.spec import InputFiles, InputFormat, Table
from captiondb.sources.splits import is_split, may_mark_splits
from captiondb.sources.text import loads

_FILE_MARK = b"ARROW1"  # A stream has none.
_BATCH_BYTES = 16 << 20  # that are made into Python objects at once
_MOST_ROWS = 1024
_JSON = "extension<arrow.json>"


@contextmanager
def _opened(path: AnyPath, format: str) -> Iterator[IO[bytes]]:
    pyarrow = require("pyarrow", "parquet")
    try:
        with path.open("rb") as file:
            yield file
    except (*READ_ERRORS, pyarrow.ArrowException) as error:
        stop_if_transient(error, path)
        raise CaptionDBError(
            f"{path} cannot be read as {format}: {cause_of(error)}. Copy or download it again."
        ) from None


@contextmanager
def parquet_file(path: AnyPath) -> Iterator[Any]:
    with _opened(path, "Parquet") as file:
        # Without a buffer size, a whole row group is read at once.
        parquet = require("pyarrow.parquet", "parquet")
        yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def _batch_size(rows: int, size: int) -> int:
    return min(max(rows * _BATCH_BYTES // max(size, 1), 1), _MOST_ROWS)


def parquet_rows(
    path: AnyPath, options: SourceOptions, groups: range | None = None, before: int = 0
) -> Iterator[Row]:
    """Of all its row groups, or of some that have so many rows `before` them."""
    with parquet_file(path) as file:
        batches = (
            batch
            for index in groups or range(file.num_row_groups)
            for group in [file.metadata.row_group(index)]
            for batch in file.iter_batches(
                _batch_size(group.num_rows, group.total_byte_size), [index], use_threads=False
            )
        )
        yield from _numbered(path, cells_of(batches, file.schema_arrow, options), before)


def _arrow_rows(path: AnyPath, options: SourceOptions, types: dict[str, Any]) -> Iterator[Row]:
    ipc = require("pyarrow", "parquet").ipc
    with _opened(path, "Arrow") as file:
        is_stream = file.read(len(_FILE_MARK)) != _FILE_MARK
        file.seek(0)
        reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
        types.update(_array_types(reader.schema))

        def batches() -> Iterator[Any]:
            for batch in (
                reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            ):
                batch.validate(full=True)  # Unlike Parquet's reader, this one trusts the offsets.
                size = _batch_size(len(batch), batch.nbytes)
                yield from (batch.slice(start, size) for start in range(0, len(batch), size))

        yield from _numbered(path, cells_of(batches(), reader.schema, options), 0)


def _numbered(path: AnyPath, rows: Iterable[dict[str, Any]], before: int) -> Iterator[Row]:
    name = str(path)
    return ((f"{name}, row {number}", cells) for number, cells in enumerate(rows, before + 1))


def cells_of(
    batches: Iterable[Any], schema: Any, options: SourceOptions
) -> Iterator[dict[str, Any]]:
    """Each row. A Hugging Face `ClassLabel` gives its name, if it is the split or the caption."""
    labels, told = {}, (options.caption_column or "").split(",")
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        for column, feature in loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            names: Any = feature.get("names") if isinstance(feature, dict) else None
            is_label = isinstance(names, list) and column in schema.names
            if is_label and (
                column in told or may_mark_splits(column) or all(map(is_split, names))
            ):
                labels[column] = dict(enumerate(names))
    having_json = [column for column in schema if _JSON in str(column.type)]
    for batch in batches:
        rows = batch.to_pylist()
        for column in having_json:
            for cells in rows:
                cells[column.name] = _parsed(cells[column.name], column.type)
        for column, names in labels.items():
            for cells in rows:
                cells[column] = names.get(cells[column])
        yield from rows


def _parsed(value: Any, kind: Any) -> Any:
    """Hugging Face stores objects of differing keys, such as messages, as Arrow's type for JSON."""
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(entry, kind.value_type) for entry in value]
    if isinstance(value, dict):
        return {field.name: _parsed(value[field.name], field.type) for field in kind}
    if isinstance(value, str) and str(kind) == _JSON:
        with suppress(ValueError, RecursionError):
            return loads(value)
    return value


def _array_types(schema: Any) -> dict[str, Any]:
    """The NumPy type of each column of lists of numbers, however deeply they nest."""
    kinds, found = require("pyarrow.types", "parquet"), {}
    for column in schema:
        inner = getattr(column.type, "storage_type", column.type)
        while kinds.is_list(inner) or kinds.is_large_list(inner) or kinds.is_fixed_size_list(inner):
            inner = inner.value_type
            if kinds.is_integer(inner) or kinds.is_floating(inner) or kinds.is_boolean(inner):
                found[column.name] = inner.to_pandas_dtype()
    return found


def _each_file(rows: Any, paths: list[AnyPath], *arguments: Any) -> Iterator[Row]:
    for path in paths:
        yield from rows(path, *arguments)


def _open_parquet(inputs: InputFiles) -> list[Table]:
    rows = partial(_each_file, parquet_rows, inputs.paths, inputs.options)
    table = inputs.table("parquet", rows, has_schema=True)
    is_remote = inputs.paths[0].is_remote  # Counting would then cost requests.
    for path in inputs.paths[: int(inputs.options.keeps_columns) if is_remote else None]:
        with parquet_file(path) as file:
            table.count = (table.count or 0) + file.metadata.num_rows
            table.array_types = _array_types(file.schema_arrow)
    return [table]


def _open_arrow(inputs: InputFiles) -> list[Table]:
    types: dict[str, Any] = {}
    rows = partial(_each_file, _arrow_rows, inputs.paths, inputs.options, types)
    return [inputs.table("arrow", rows, has_schema=True, array_types=types)]


def _is_parquet(inputs: InputFiles) -> bool:
    return inputs.has_suffix(".parquet") or inputs.text.first_bytes.startswith(b"PAR1\x15")


PARQUET = InputFormat(
    ("parquet",), _open_parquet, (".parquet", ".parq", ".pq"), _is_parquet, sharded=True
)
FORMAT = InputFormat(("arrow",), _open_arrow, (".arrow", ".feather"), sharded=True)
