"""The formats of files, in order. The first to claim a source reads it."""

from captiondb.sources.formats import (
    arrow,
    coco,
    delimited,
    imagefolder,
    json_columns,
    json_list,
    json_map,
    json_splits,
    jsonl,
    packed,
    parquet,
    sidecars,
    spreadsheet,
    webdataset,
)

REGISTERED = (
    sidecars.FORMAT,
    imagefolder.FORMAT,
    webdataset.FORMAT,
    packed.FORMAT,
    parquet.FORMAT,
    arrow.FORMAT,
    spreadsheet.FORMAT,
    jsonl.FORMAT,
    json_splits.FORMAT,
    json_columns.FORMAT,
    coco.FORMAT,
    json_map.FORMAT,
    json_list.FORMAT,
    delimited.FORMAT,  # It claims any text, so it comes last.
)
FORMATS = {name: format for format in REGISTERED for name in format.names}
