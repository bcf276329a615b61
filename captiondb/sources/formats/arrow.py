"""Arrow files: what Hugging Face's `save_to_disk` writes, and Feather."""

from collections.abc import Iterator
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import READ_ERRORS, AnyPath, cause_of, stop_if_transient
from captiondb.runtime.environment import require
from captiondb.sources.base import Source
from captiondb.sources.formats.parquet import array_types
from captiondb.sources.inputs import InputFiles, InputFormat
from captiondb.sources.tables.records import InputTable, read_table
from captiondb.sources.tables.rows import InputRow

_FILE_MARK = b"ARROW1"  # A stream has none.
_BATCH = 32  # rows made into Python objects at once


def _rows(path: AnyPath, types: dict[str, Any]) -> Iterator[InputRow]:
    pyarrow, number = require("pyarrow", "parquet"), 0
    try:
        with path.open("rb") as file:
            is_stream = file.read(len(_FILE_MARK)) != _FILE_MARK
            file.seek(0)
            if is_stream:
                batches = pyarrow.ipc.open_stream(file)
            else:
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                if not number:
                    types.update(array_types(batch.schema))
                batch.validate(full=True)  # Unlike Parquet's reader, this one trusts the offsets.
                for start in range(0, len(batch), _BATCH):
                    for cells in batch.slice(start, _BATCH).to_pylist():
                        number += 1
                        yield f"{path}, row {number}", cells
    except (*READ_ERRORS, pyarrow.ArrowException) as error:
        stop_if_transient(error, path)
        raise CaptionDBError(
            f"{path} cannot be read as Arrow: {cause_of(error)}. Copy or download it again."
        ) from None


def _read(inputs: InputFiles) -> Source:
    types: dict[str, Any] = {}
    rows = (row for path in inputs.paths for row in _rows(path, types))
    source = read_table(InputTable.of(inputs, "arrow", rows, has_schema=True))
    source.array_types = types
    return source


FORMAT = InputFormat(("arrow",), _read, (".arrow", ".feather"), sharded=True)
