"""Errors in users' own functions."""

from contextlib import suppress


def naming(error: Exception, image_id: int | str) -> Exception:
    """The error with the record's id in its message, and of the same type if that can be built."""
    message = f"{error} (while working on image_id {image_id!r})"
    with suppress(Exception):
        named = type(error)(message)
        # A loop would take StopIteration for the end of the records.
        if "image_id" in str(named) and not isinstance(named, StopIteration):
            return named
    return RuntimeError(f"{type(error).__name__}: {message}")
