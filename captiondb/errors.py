"""The one exception that data or a file can cause."""


class CaptionDBError(Exception):
    """A fault in a dataset, a source or a file. The message names the file, cause and cure."""


class BadImage(CaptionDBError):
    """One image cannot be used. The message is the reason; the caller adds which image it was."""
