"""The formats of files, in order. The first to claim a source reads it.

Each module defines `FORMAT`, a `spec.InputFormat`, whose tables give their rows in the same order
on every machine. Python objects, such as a DataFrame, are told apart in `objects`.
"""

from captiondb.sources.formats import (
    arrow,
    delimited,
    json_tables,
    packed,
    sidecars,
    spreadsheet,
    webdataset,
)

REGISTERED = (
    sidecars.FORMAT,
    webdataset.FORMAT,
    packed.FORMAT,
    arrow.PARQUET,
    arrow.FORMAT,
    spreadsheet.FORMAT,
    json_tables.FORMAT,
    delimited.FORMAT,  # It claims any text, so it comes last.
)
FORMATS = {name: format for format in REGISTERED for name in format.names}
