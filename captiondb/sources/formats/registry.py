"""The formats of files, in order. The first to claim a source reads it."""

from captiondb.sources.formats import (
    coco,
    delimited,
    imagefolder,
    json_list,
    json_map,
    jsonl,
    packed,
    parquet,
    sidecars,
    webdataset,
)

REGISTERED = (
    sidecars.FORMAT,
    imagefolder.FORMAT,
    webdataset.FORMAT,
    packed.FORMAT,
    parquet.FORMAT,
    jsonl.FORMAT,
    coco.FORMAT,
    json_map.FORMAT,
    json_list.FORMAT,
    delimited.FORMAT,  # It claims any text, so it comes last.
)
FORMATS = {name: format for format in REGISTERED for name in format.names}
