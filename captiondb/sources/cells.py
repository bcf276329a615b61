"""The values in a row, however they are spelled: what each holds, and what it looks like."""

import base64
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from captiondb.fs.path import AnyPath
from captiondb.images.encoded import Encoded
from captiondb.runtime.messages import logger
from captiondb.sources.base import BadRow, SourceOptions
from captiondb.sources.chat import Chat, read_chat, unknown_speaker
from captiondb.sources.names import PICTURE_SUFFIX
from captiondb.sources.nested import unserialized
from captiondb.sources.text import loads
from captiondb.store.base import ImageId
from captiondb.store.conversations import Conversation

FIELDS = ("image_id", "image", "captions")  # of a record that a dict gives as it stands
PICTURE, READY = "picture", "ready"  # kinds of `SecondValue`
_TEXT_KEYS = ("raw", "caption", "text", "value", "content", "sentence")
# How JPEG, PNG, GIF, WebP, TIFF and BMP start, perhaps as a data URL or as Python's bytes.
_BASE64 = re.compile(
    r"""(?:data:[\w/+.-]*;base64,|(?:b')?(?=[/_]9j[/_]|iVBORw0K|R0lGOD|UklGR|SUkq|TU0A|Qk[0-3]))"""
    r"(?=[\w+/\s-]{32})"
)
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,15})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_URL = re.compile(r"(https?|ftp)://", re.IGNORECASE)
_PICTURE_NAME = re.compile(rf"{PICTURE_SUFFIX}(\.\d+)?(#[a-z#]*\d+)?\s*$", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\d\s.,:/eE%]*")


class ImageCell(NamedTuple):
    """What a cell says of an image: its name, its content, or both."""

    name: str | None = None
    content: Any = None


class Captions(NamedTuple):
    """The captions in a cell, and each one's other fields."""

    texts: list[str]
    notes: list[dict[str, Any]]
    conversations: Sequence[Conversation] = ()  # whose answers they are
    images: Sequence[Any] = ()  # that those show


@dataclass(frozen=True)
class SecondValue:
    """An array or a second picture, which travels among an item's fields to its column file.

    `content` is a file's bytes or its path, unless it is ready for a `ColumnWriter`.
    """

    kind: str  # an array file's suffix, `PICTURE` or `READY`
    content: Any


def is_array_file(suffix: str) -> bool:
    return suffix.lower().rpartition(".")[2] in ("npy", "npz")


def with_files(fields: Mapping[str, Any], files: Mapping[str, Any]) -> dict[str, Any]:
    """By suffix: `latent.npy` becomes the column `latent`, and `npy` the column `npy`."""
    fields = dict(fields)
    for suffix, content in files.items():
        name, _, kind = suffix.rpartition(".")
        name = suffix if not name or name in fields else name
        fields[name] = SecondValue(kind.lower() if is_array_file(kind) else PICTURE, content)
    return fields


def is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(_URL.match(value.lstrip()))


def is_absent(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return is_absent(value) or (isinstance(value, list) and not value)


def is_whole_number(text: str) -> bool:
    """Whether the number spells exactly this text. `007` does not."""
    return bool(_WHOLE_NUMBER.fullmatch(text))


def number_of(text: str) -> int | float | str:
    """The number, if it would be written the same way again, and else the text. `1.10` is text."""
    if is_whole_number(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) and repr(float(text)) == text else text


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


def is_no_id(value: Any) -> bool:
    with suppress(BadRow):
        return id_of(value) is None
    return True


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
    if isinstance(value, ImageCell):
        return value
    if isinstance(value, str):
        value = value.strip()
        if is_base64(value):
            return ImageCell(None, _from_base64(value))
        if not value.endswith(("]", "}")) or isinstance(value := unserialized(value), str):
            return ImageCell(value or None)
    if isinstance(value, list | tuple | Mapping) and (chat := read_chat(value)):
        value = chat.images
    if isinstance(value, list | tuple):
        # A conversation may list its picture once for each time that it shows it.
        pictures = [picture_of(entry) for entry in value] or [ImageCell()]
        if len(pictures) > 1 and len({(one.name, digest_of(one.content)) for one in pictures}) > 1:
            raise BadRow(
                f"it holds {len(value)} images, and a record holds one; --image-column NAME.0 "
                "takes the first"
            )
        return pictures[0]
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
    is_array = hasattr(value, "__array_interface__") or hasattr(value, "__array__")
    if is_array or isinstance(value, bytes | bytearray | memoryview):
        return ImageCell(None, value)
    raise BadRow(f"its image is {value!r:.80}, neither a path nor a picture; see --image-column")


def digest_of(content: Any) -> int | None:
    """A 63-bit hash of a picture's bytes or pixels. None if it has neither.

    These are ids, so the way that they are computed must never change.
    """
    if isinstance(content, Encoded):
        content = content.data
    elif isinstance(content, AnyPath):
        content = str(content).encode(errors="surrogatepass")
    if isinstance(content, bytes | bytearray | memoryview):
        return xxh3_64_intdigest(content) >> 1
    with suppress(Exception):  # Encoding it will say what is wrong.
        pixels = np.ascontiguousarray(content)
        if not pixels.dtype.hasobject:  # Its bytes would be addresses.
            palette = content.getpalette() if hasattr(content, "getpalette") else None
            head = ",".join(map(str, [*pixels.shape, *(palette or ())])).encode()
            return xxh3_64_intdigest(head + b";" + pixels.tobytes()) >> 1
    return None


def captions_of(value: Any) -> Captions:
    """The empty ones too."""
    if isinstance(value, str):
        return Captions([value], [{}])
    if chat := read_chat(value):
        answers = chat.answers
        texts, fields = [text for text, _ in answers], [note for _, note in answers]
        return Captions(texts, fields, chat.conversations, chat.images)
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
                return Captions(texts, _turned(note, len(texts)))
        if not is_absent(entry):
            captions.append(_text(entry))
            notes.append(note)
    return Captions(captions, notes)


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


def is_record(row: Mapping[str, Any], options: SourceOptions) -> bool:
    """Whether a dict is a record as it stands, so that no column has to be chosen."""
    is_told = options.image_column or options.caption_column or options.id_column
    return not is_told and all(name in row for name in FIELDS)


def warn_of_mixed_ids(source: str, text: ImageId) -> None:
    """A file holds numbers or text, so a mixture becomes text."""
    logger.warning("{}: all ids are kept as text, since some are, such as {!r}.", source, text)


def is_other_json(value: Any) -> bool:
    """Whether it is JSON as text, but neither a list of captions nor a conversation."""
    if not isinstance(value, str) or (parsed := unserialized(value)) is value or chat_in(parsed):
        return False
    try:
        captions_of(parsed)
    except BadRow:
        return True
    return isinstance(parsed, dict)


def names_picture(value: Any) -> bool:
    return isinstance(value, str) and bool(_PICTURE_NAME.search(value[-32:]))


def first_picture(value: Any) -> ImageCell:
    """The first, if there are several."""
    with suppress(BadRow):
        if isinstance(value, ImageCell):
            return value
        value = unserialized(value)
        value = chat.images if (chat := chat_in(value)) else value
        return picture_of(value[0] if isinstance(value, list) and value else value)
    return ImageCell()


def chat_in(value: Any) -> Chat | None:
    return read_chat(unserialized(value)) if isinstance(value, str | list | dict) else None


def has_image_inside(value: Any) -> bool:
    return bool((chat := chat_in(value)) and chat.images)


def has_picture(value: Any) -> bool:
    return any(part is not None for part in first_picture(value))


def has_answers(value: Any) -> bool:
    return bool((chat := chat_in(value)) and chat.answers)


def ends_with_question(value: Any) -> bool:
    chat = chat_in(value)
    return chat is not None and chat.conversations[-1][-1]["role"] == "user"


def may_answer(value: Any) -> bool:
    return type(value) in (str, int, list) and not (is_named(value) or is_link(value))


def is_link(value: Any) -> bool:
    picture = first_picture(value)
    return picture.content is None and is_url(picture.name)


def is_embedded(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    picture = first_picture(value)
    is_struct = isinstance(first, Mapping) and not chat_in(value)
    return picture.content is not None or (is_struct and picture.name is not None)


def holds_a_picture(value: Any) -> bool:
    """Itself, and not only its name."""
    return first_picture(value).content is not None


def is_picture_content(value: Any) -> bool:
    content = first_picture(value).content
    if isinstance(content, bytes):
        return content.startswith((b"\xff\xd8", b"\x89PNG", b"RIFF", b"GIF8", b"BM", b"II*", b"MM"))
    return content is None or hasattr(content, "getpixel") or getattr(content, "ndim", 0) == 3


def is_named(value: Any) -> bool:
    name = first_picture(value).name
    return names_picture(name) and not is_url(name)


def _first_text(value: Any) -> str:
    value = unserialized(value)
    value = value[0] if isinstance(value, list | tuple) and value else value
    return value if isinstance(value, str) else ""


def is_text(value: Any) -> bool:
    text = _first_text(value)
    return not (_NUMBER.fullmatch(text) or is_url(text) or names_picture(text) or is_base64(text))


def is_sentence(value: Any) -> bool:
    return isinstance(value, str) and " " in value.strip()


def is_prose(value: Any) -> bool:
    """Chinese and Japanese have no spaces."""
    text = _first_text(value)
    words = len(text.split(None, 4)) + sum(letter > "\u2e7f" for letter in text[:20]) // 2
    return is_text(text) and words >= 4
