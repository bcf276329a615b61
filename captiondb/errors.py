"""The exceptions that every layer raises, and errors in users' own functions."""

from contextlib import suppress


class CaptionDBError(Exception):
    """A fault in a dataset, a source or a file. The message names the file, cause and cure."""


class UsageError(ValueError):
    """A value that the user gave is wrong. Any other `ValueError` is a bug, and keeps its trace."""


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
