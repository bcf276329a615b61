"""The values in a row: ids, captions, images and the rest, however they are spelled."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.sources.base import POSITION, SourceOptions
from captiondb.sources.documents import loads
from captiondb.store.base import ImageId
from captiondb.store.write.entry import with_notes

FIELDS = ("image_id", "image", "captions")  # of a record that a dict gives as it stands
_TEXT_KEYS = ("raw", "caption", "text", "value", "content", "sentence")
_ANSWERS = ("gpt", "assistant")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_URL = re.compile(r"(https?|ftp)://", re.IGNORECASE)


class BadRow(Exception):
    """One row cannot be used. The message is the reason."""


class ImageCell(NamedTuple):
    """What a cell says of an image: its name, its content, or both."""

    name: str | None = None
    content: Any = None


def is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(_URL.match(value.lstrip()))


def is_absent(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_whole_number(text: str) -> bool:
    """Whether the number spells exactly this text. `007` does not."""
    return bool(_WHOLE_NUMBER.fullmatch(text))


def id_of(value: Any) -> ImageId | None:
    if type(value) is int:
        return value if -(2**63) <= value < 2**63 else str(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if is_absent(value):
        return None
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)  # as pandas saves a column of integers that has a gap
    if isinstance(value, str):
        return value
    if type(value) is int:
        return id_of(value)
    raise BadRow(f"its id is {value!r:.80}, neither a whole number nor text")


def respelled(image_id: ImageId | None) -> ImageId | None:
    """`42` for `"42"`, and the other way round."""
    if isinstance(image_id, str) and is_whole_number(image_id):
        return int(image_id)
    return None if image_id is None else str(image_id)


def claim_id(source: str, seen: dict[ImageId, str], image_id: ImageId, where: str) -> None:
    if image_id in seen:
        raise CaptionDBError(
            f"{source}: two images have the duplicate id {image_id!r}: {seen[image_id]} and "
            f"{where}. Give each its own, or choose other ids with --id-column ({POSITION} "
            "numbers them)."
        )
    seen[image_id] = where


def require_unique(source: str, images: Iterable[tuple[ImageId, str]]) -> None:
    seen: dict[ImageId, str] = {}
    for image_id, where in images:
        claim_id(source, seen, image_id, where)


def picture_of(value: Any) -> ImageCell:
    if isinstance(value, list | tuple):
        if len(value) > 1:
            raise BadRow(f"it holds {len(value)} images, and a record holds one")
        value = value[0] if value else None
    if isinstance(value, str | os.PathLike):
        return ImageCell(os.fsdecode(value).strip() or None)
    if isinstance(value, Mapping) and ("bytes" in value or "path" in value):  # Hugging Face's
        return ImageCell(picture_of(value.get("path")).name, value.get("bytes"))
    if is_absent(value):
        return ImageCell()
    if type(value) is int:  # a file's name without its suffix
        return ImageCell(str(value))
    if isinstance(value, bytes | bytearray | memoryview) or hasattr(value, "__array_interface__"):
        return ImageCell(None, value)
    if hasattr(value, "__array__"):
        return ImageCell(None, value)
    raise BadRow(f"its image is {value!r:.80}, neither a path nor a picture")


def captions_of(value: Any) -> tuple[list[str], list[dict[str, Any]]]:
    """The captions in a cell, and each one's other fields."""
    if isinstance(value, str):
        return [value], [{}]
    value = value.tolist() if hasattr(value, "tolist") else value
    captions, notes, prompt = [], [], {}
    for entry in value if isinstance(value, list | tuple) else [value]:
        note: dict[str, Any] = {}
        if isinstance(entry, Mapping):
            key = next((key for key in _TEXT_KEYS if key in entry), None)
            if key is None:
                raise BadRow(f"its caption has no text, only {list(entry)!s:.80}")
            note = dict(entry)
            entry = note.pop(key)
            if isinstance(entry, list):  # a table of columns, as Hugging Face nests them
                return captions_of(entry)[0], _turned(note, len(entry))
            speaker = note.pop("from", None) or note.pop("role", None)
            if speaker is not None and speaker not in _ANSWERS:
                prompt = {"prompt": entry}
                continue
            note, prompt = prompt | note, {}
        if not is_absent(entry):
            captions.append(_text(entry))
            notes.append(note)
    return captions, notes


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise BadRow("its caption is bytes that are not UTF-8") from None
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"its caption is {value!r:.80}, which is not text")
    return str(value)


def _turned(columns: dict[str, Any], count: int) -> list[dict[str, Any]]:
    return [
        {
            name: values[i] if isinstance(values, list) and len(values) == count else values
            for name, values in columns.items()
        }
        for i in range(count)
    ]


def merge_extra(fields: dict[str, Any]) -> dict[str, Any]:
    """A field named `extra` that holds an object, or the JSON of one, holds more fields."""
    if "extra" not in fields:
        return fields
    inner = fields["extra"]
    if isinstance(inner, str) and inner.lstrip().startswith("{"):
        try:
            inner = loads(inner)
        except (ValueError, RecursionError):
            return fields
    if inner is not None and not isinstance(inner, Mapping):
        return fields
    return {name: value for name, value in fields.items() if name != "extra"} | dict(inner or {})


def has_fields(value: Any) -> bool:
    return isinstance(value, Mapping) and all(name in value for name in FIELDS)


def is_table(first: Any, options: SourceOptions) -> bool:
    """Whether the values are rows, whose columns have to be told apart."""
    told = options.image_column or options.caption_column or options.id_column or options.split
    return isinstance(first, Mapping) and bool(told or not has_fields(first))


def recaptioned(
    extra: dict[str, Any], notes: Any, old: list[str], new: list[str]
) -> dict[str, Any]:
    """Each caption's fields follow it, or stay in place with one that was reworded.

    `notes` is what `extra["captions"]` held beside `old`. Whoever has changed that knows better.
    """
    now, matched = extra.get("captions"), isinstance(notes, list) and len(notes) == len(old)
    if new == old or not matched or not isinstance(now, list) or now != notes:
        return extra
    following = []
    for i, text in enumerate(new):
        if text in old:
            following.append(notes[old.index(text)])
        else:
            reworded = len(new) == len(old) and old[i] not in new
            following.append(notes[i] if reworded else {})
    return with_notes(extra, following) or {}


def of_one_type(source: str, ids: Iterable[ImageId]) -> list[ImageId]:
    """A file holds numbers or text, so a mixture becomes text."""
    ids = list(ids)
    if len(set(map(type, ids))) < 2:
        return ids
    text = next(value for value in ids if isinstance(value, str))
    logger.warning("{}: all ids are kept as text, since some are, such as {!r}.", source, text)
    return [str(value) for value in ids]
