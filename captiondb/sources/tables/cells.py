"""What one cell looks like: a picture, its name, a link, a question, an answer or prose."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from captiondb.sources.finding.names import PICTURES
from captiondb.sources.splits import split_in
from captiondb.sources.tables import nested
from captiondb.sources.tables.chat import Chat, read_chat
from captiondb.sources.tables.fields import (
    BadRow,
    ImageCell,
    captions_of,
    is_absent,
    is_base64,
    is_url,
    picture_of,
)

_PICTURE_NAME = re.compile(
    rf"({'|'.join(map(re.escape, PICTURES))})(\.\d+)?(#[a-z#]*\d+)?\s*$", re.IGNORECASE
)
_NUMBER = re.compile(r"[-+\d\s.,:/eE%]*")
_QUESTION = re.compile(
    r"<image>|[?\uff1f]\s*$"
    r"|^\s*(please )?(describe|caption|write|provide|generate|give|explain|summari[sz]e|tell me) "
    r"|^\s*((what|which|where|who|why|how) (is|are|do|does|can|many|colou?r|kind)|can you) "
    r"|<\|\w+\|>|<start_of_turn>|\[INST\]|^\W*(user|human|question) ?:",  # a chat template
    re.IGNORECASE,
)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return is_absent(value) or (isinstance(value, list) and not value)


def is_question(value: Any) -> bool:
    return isinstance(value, str) and bool(_QUESTION.search(value))


def names_picture(value: Any) -> bool:
    return isinstance(value, str) and bool(_PICTURE_NAME.search(value[-32:]))


def first_picture(value: Any) -> ImageCell:
    """The first, if there are several."""
    with suppress(BadRow):
        value = nested.unserialized(value)
        value = chat.images if (chat := chat_in(value)) else value
        return picture_of(value[0] if isinstance(value, list) and value else value)
    return ImageCell()


def chat_in(value: Any) -> Chat | None:
    return read_chat(nested.unserialized(value)) if isinstance(value, str | list | dict) else None


def has_image_inside(value: Any) -> bool:
    return bool((chat := chat_in(value)) and chat.images)


def has_picture(value: Any) -> bool:
    return any(part is not None for part in first_picture(value))


def is_in_a_split(value: Any) -> bool:
    folder = (first_picture(value).name or "").rpartition("/")[0]
    return not folder.startswith("/") and split_in(folder) is not None


def has_answers(value: Any) -> bool:
    return bool((chat := chat_in(value)) and chat.answers)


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


def is_picture_content(value: Any) -> bool:
    content = first_picture(value).content
    if isinstance(content, bytes):
        return content.startswith((b"\xff\xd8", b"\x89PNG", b"RIFF", b"GIF8", b"BM", b"II*", b"MM"))
    return content is None or hasattr(content, "getpixel") or getattr(content, "ndim", 0) == 3


def is_named(value: Any) -> bool:
    return names_picture(first_picture(value).name) and not is_url(first_picture(value).name)


def _first_text(value: Any) -> str:
    value = nested.unserialized(value)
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


def inner_captions(name: str, value: Any) -> list[str]:
    """The dotted names that lead to a field which is called a caption."""
    names = nested.dotted_names(name, value) if not chat_in(value) else ()
    return [one for one in names if one != name and one.lower().endswith(("caption", "captions"))]


def is_list_as_text(text: str) -> bool:
    """Of captions or of turns. A caption may itself be an object in JSON, and then stays text."""
    value = nested.unserialized(text)
    with suppress(BadRow):
        if isinstance(value, list | tuple):
            return captions_of(value) is not None
    return chat_in(value) is not None
