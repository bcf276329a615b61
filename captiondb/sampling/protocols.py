"""What the layers below the readers may ask of one, without importing it, and so torch.

The names are dunders, like `__fspath__`, since they are no part of a reader's public interface.
"""

from typing import Protocol, runtime_checkable

from captiondb.sampling.selection import Selection
from captiondb.store.base import ImageId


@runtime_checkable
class HasSelection(Protocol):
    """A reader of a packed dataset."""

    def __captiondb_selection__(self) -> Selection:
        """Its records in the order before the shuffle, as its own `__getitem__` shows them."""


@runtime_checkable
class HasFiles(Protocol):
    """A dataset of image files, which `pack` can then keep as they are."""

    def __captiondb_files__(self) -> list[tuple[ImageId, str, list[str]]] | None:
        """Each record's id, path and captions. None if a subclass changes the items."""
