"""The exceptions that every layer raises, and text that is safe to show in a message."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

# Control codes, and those that end a line or turn the direction of the text after them.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(line: str) -> str:
    """With whatever a terminal would obey spelled out, as in `\\x1b`. All messages pass here."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), line)


def _safe_text(error: Exception) -> str:
    """PyTorch rebuilds a worker's error with a whole traceback as its message."""
    return "\n".join(map(printable, Exception.__str__(error).split("\n")))


class CaptionDBError(Exception):
    """A fault in a dataset, a source or a file. The message names the file, cause and cure."""

    __str__ = _safe_text


class UsageError(ValueError):
    """A value that the user gave is wrong. Any other `ValueError` is a bug, and keeps its trace."""

    __str__ = _safe_text


class Mismatch(CaptionDBError, ValueError):
    """A checkpoint or a rank that does not fit: both a fault of the data and a wrong argument."""


def differences(one: Mapping[str, Any], other: Mapping[str, Any], form: str) -> str:
    """The settings that differ, each as `form` with its name and its two values."""
    names = [name for name in {**one, **other} if one.get(name) != other.get(name)]
    return "; ".join(form.format(name, one.get(name), other.get(name)) for name in names)


class BadImage(CaptionDBError):
    """One image cannot be used. The message is the reason; the caller adds which image it was."""


def naming(error: Exception, image_id: int | str) -> Exception:
    """The error with the record's id in its message, and of the same type if that can be built."""
    message = f"{error} (while working on image_id {image_id!r})"
    with suppress(Exception):
        named = type(error)(message)
        # A loop would take StopIteration for the end of the records.
        if "image_id" in str(named) and not isinstance(named, StopIteration):
            return named
    return RuntimeError(f"{type(error).__name__}: {message}")
