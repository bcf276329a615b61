"""A JSON object with a key for each split, under which lies any other layout of JSON."""

import re
from dataclasses import replace

from captiondb.errors import CaptionDBError
from captiondb.runtime.messages import logger
from captiondb.sources import splits
from captiondb.sources.base import Source
from captiondb.sources.documents import json_of, start_of
from captiondb.sources.formats import coco, json_columns, json_list, json_map
from captiondb.sources.image_splits import SplitClues
from captiondb.sources.inputs import JSON_SUFFIXES, InputFiles, InputFormat, json_has_captions
from captiondb.sources.tables.cells import names_picture
from captiondb.sources.tables.nested import shared_steps

_LAYOUTS = (json_columns.FORMAT, coco.FORMAT, json_map.FORMAT, json_list.FORMAT)
_MOST_KEYS = 50
# A list of rows or an object, but not the captions of an image called `train_1`.
_TABLE = re.compile(r'\[[\[{]|\{"(?!(?:caption|text)":")')


def _keys(inputs: InputFiles) -> list[str]:
    document, options = inputs.document, inputs.options
    if not isinstance(document, dict) or len(document) > _MOST_KEYS:
        return []
    if any(map(names_picture, document)) or shared_steps(
        options.image_column, options.caption_column
    ):
        return []
    return [
        key
        for key, value in document.items()
        if splits.split_in(key, options.split) and _TABLE.match(start_of(value))
    ]


def _claims(inputs: InputFiles) -> bool:
    """COCO's layout may list the ids of each split beside its `images`."""
    return bool(_keys(inputs)) and "images" not in inputs.document


def _read(inputs: InputFiles) -> Source:
    if not _claims(inputs):
        raise CaptionDBError(f"{inputs.name} has no key such as 'train'. Check --format.")
    keys, named = splits.choose_files(inputs.name, _keys(inputs), inputs.options.split)
    texts = [json_of(inputs.document[key]).strip() for key in keys]
    part = replace(
        inputs,
        options=replace(inputs.options, split=None),
        clues=SplitClues(named),
        part=texts[0][:1] + b",".join(text[1:-1] for text in texts) + texts[0][-1:],
    )
    layout = next(layout for layout in _LAYOUTS if layout.is_format_of(part))
    if len(keys) > 1 and texts[0][:1] == b"{" and layout is not json_map.FORMAT:
        raise CaptionDBError(
            f"{inputs.name}: {' and '.join(keys)} cannot be joined. Pack each, and merge the two."
        )
    source = layout.read(part)
    source.split = named
    others = (key for key, value in inputs.document.items() if _TABLE.match(start_of(value)))
    if unread := [key for key in others if key not in keys]:
        logger.info("Keys of {} not read: {}.", inputs.name, ", ".join(unread))
    return source


FORMAT = InputFormat(("splits",), _read, JSON_SUFFIXES, _claims, has_captions=json_has_captions)
