"""pandas DataFrames."""

import sys
from collections.abc import Iterator
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.base import SourceOptions
from captiondb.sources.tables.records import InputTable
from captiondb.sources.tables.rows import InputRow


def is_frame(source: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(source, pandas.DataFrame)


def table(frame: Any, options: SourceOptions) -> InputTable:
    if named := [n for n in frame.index.names if n is not None and n not in frame.columns]:
        frame = frame.reset_index(named)
    columns = [str(name) for name in frame.columns]
    if len(set(columns)) < len(columns):
        raise CaptionDBError(f"The DataFrame repeats a column name, in {columns}. Rename one.")
    return InputTable(
        "the DataFrame",
        "dataframe",
        _rows(frame, columns),
        options,
        count=len(frame),
        has_schema=True,
    )


def _rows(frame: Any, columns: list[str]) -> Iterator[InputRow]:
    pandas = sys.modules["pandas"]
    for number, values in enumerate(frame.itertuples(index=False, name=None)):
        cells = (None if pandas.isna(value) is True else _plain(value) for value in values)
        yield f"row {number}", dict(zip(columns, cells, strict=True))


def _plain(value: Any) -> Any:
    """A frame read from Parquet holds its lists as arrays."""
    return value.tolist() if getattr(value, "ndim", 2) < 2 else value
