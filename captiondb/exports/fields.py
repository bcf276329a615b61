"""A record's extra fields, beside the fields that a format has of its own."""

import json
import re
from collections.abc import Callable
from typing import Any

# What readers take for the id, the image or the captions, without case or punctuation.
_MEANINGFUL = re.compile(r"imageid|image|.*filenames?|filepath|captions|text|split|extra")


def is_reserved(name: str) -> bool:
    return bool(_MEANINGFUL.fullmatch(re.sub(r"[\W_]+", "", name.casefold())))


def divided(
    extra: dict[str, Any], stands_alone: Callable[[str], bool]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that go under their own names, and those that go inside one named `extra`."""
    outer = {name: value for name, value in extra.items() if stands_alone(name)}
    return outer, {name: value for name, value in extra.items() if name not in outer}


def json_text(value: Any) -> str:
    """In ASCII, which reads the same under every locale."""
    return json.dumps(value, separators=(",", ":"))
