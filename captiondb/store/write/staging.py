"""These names have moved to `captiondb.fs.staging`."""

from captiondb.fs.staging import write_failure, writing

__all__ = ["write_failure", "writing"]
