"""Telling which format a source is in."""

import os
from pathlib import Path
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources import coco
from captiondb.sources.base import Source, SourceOptions
from captiondb.sources.objects import read_objects


def open_source(source: Any, options: SourceOptions) -> Source:
    if not isinstance(source, str | os.PathLike):
        return read_objects(source)
    path = Path(source)
    if not path.exists():
        raise CaptionDBError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        return coco.read_split(path, options.split, options.images)
    return coco.read_captions(path, options.images)
