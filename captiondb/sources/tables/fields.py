"""The values in a row: ids, captions, images and the rest, however they are spelled."""

import base64
import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from captiondb.runtime.messages import logger
from captiondb.sources.base import SourceOptions
from captiondb.sources.documents import loads
from captiondb.sources.tables.chat import read_chat, unknown_speaker
from captiondb.sources.tables.nested import unserialized
from captiondb.store.base import ImageId
from captiondb.store.write.entry import with_notes

FIELDS = ("image_id", "image", "captions")  # of a record that a dict gives as it stands
_TEXT_KEYS = ("raw", "caption", "text", "value", "content", "sentence")
# How JPEG, PNG, GIF, WebP, TIFF and BMP start, perhaps as a data URL or as Python's bytes.
_BASE64 = re.compile(
    r"""(?:data:[\w/+.-]*;base64,|(?:b')?(?=[/_]9j[/_]|iVBORw0K|R0lGOD|UklGR|SUkq|TU0A|Qk[0-3]))"""
    r"(?=[\w+/\s-]{32})"
)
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


def is_base64(text: str) -> bool:
    """Whether it holds a picture. A file's name has a dot near its end."""
    return len(text) > 40 and bool(_BASE64.match(text)) and "." not in text[-12:]


def _from_base64(text: str) -> bytes:
    code = text.rpartition(",")[2].removeprefix("b'").removesuffix("'")
    try:
        return base64.urlsafe_b64decode(code + "==")  # It takes both alphabets.
    except ValueError:
        raise BadRow("its image is damaged Base64") from None


def picture_of(value: Any) -> ImageCell:
    if isinstance(value, str):
        value = value.strip()
        if is_base64(value):
            return ImageCell(None, _from_base64(value))
        if not value.endswith(("]", "}")) or isinstance(value := unserialized(value), str):
            return ImageCell(value or None)
    if isinstance(value, list | tuple | Mapping) and (chat := read_chat(value)):
        value = chat.images
    if isinstance(value, list | tuple):
        if len(value) > 1:
            raise BadRow(
                f"it holds {len(value)} images, and a record holds one; --image-column NAME.0 "
                "takes the first"
            )
        return picture_of(value[0] if value else None)
    if isinstance(value, Mapping) and ("bytes" in value or "path" in value):  # Hugging Face's
        content = value.get("bytes")
        content = picture_of(content).content if isinstance(content, str | list) else content
        return ImageCell(picture_of(value.get("path")).name, content)
    if isinstance(value, Mapping) and is_url(value.get("url")):
        return ImageCell(value["url"])
    if isinstance(value, os.PathLike):
        return ImageCell(os.fsdecode(value).strip() or None)
    if is_absent(value):
        return ImageCell()
    if type(value) is int:  # a file's name without its suffix
        return ImageCell(str(value))
    if isinstance(value, bytes | bytearray | memoryview) or hasattr(value, "__array_interface__"):
        return ImageCell(None, value)
    if hasattr(value, "__array__"):
        return ImageCell(None, value)
    raise BadRow(f"its image is {value!r:.80}, neither a path nor a picture; see --image-column")


def captions_of(value: Any) -> tuple[list[str], list[dict[str, Any]]]:
    """The captions in a cell, and each one's other fields."""
    if isinstance(value, str):
        return [value], [{}]
    if chat := read_chat(value):
        return chat.answers, chat.notes
    value = value.tolist() if hasattr(value, "tolist") else value
    captions, notes = [], []
    for entry in value if isinstance(value, list | tuple) else [value]:
        note: dict[str, Any] = {}
        if isinstance(entry, Mapping):
            key = _text_key(entry)
            note = dict(entry)
            entry = note.pop(key)
            if isinstance(entry, list):  # a table of columns, as Hugging Face nests them
                texts = captions_of(entry)[0]
                return texts, _turned(note, len(texts))
        if not is_absent(entry):
            captions.append(_text(entry))
            notes.append(note)
    return captions, notes


def _text_key(entry: Mapping[str, Any]) -> str:
    if speaker := unknown_speaker(entry):
        raise BadRow(
            f"{speaker!r:.40} may ask or answer; name the turn, as in --caption-column "
            "conversations.1.value"
        )
    if key := next((key for key in _TEXT_KEYS if key in entry), None):
        return key
    raise BadRow(
        f"its caption has no text, only {list(entry)!s:.80}; name one, as in --caption-column "
        "COLUMN.FIELD"
    )


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            raise BadRow("its caption is bytes that are not UTF-8") from None
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"its caption is {value!r:.80}, which is not text; see --caption-column")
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


def warn_of_mixed_ids(source: str, text: ImageId) -> None:
    """A file holds numbers or text, so a mixture becomes text."""
    logger.warning("{}: all ids are kept as text, since some are, such as {!r}.", source, text)
