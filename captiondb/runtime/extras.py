"""Optional dependencies, imported on use."""

from importlib import import_module
from typing import Any

from captiondb.errors import CaptionDBError


def require(module: str, extra: str) -> Any:
    """The module, or an error that gives the command which installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise CaptionDBError(
            f"{module.partition('.')[0]} is needed here and cannot be imported ({error}). "
            f'In a clone of captiondb, run: pip install ".[{extra}]"'
        ) from None
