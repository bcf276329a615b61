"""The base of stores that show another store's records in a changed form."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import BadImage
from captiondb.images.encoded import Blobs, Encoded
from captiondb.sampling.order import Indices
from captiondb.store.base import DamagedRecord, Head, ImageId, Record, Store


class WrappingStore(Store):
    """Reads through `inner`, a batch at a time as that does. A head's locator is the inner head.

    Positions are those of `inner`, unless `inner_positions` says otherwise. `change` goes into the
    fingerprint, and so must tell this from any other store over `inner`.
    """

    # It pickles by its attributes, as it has no address of its own.
    __reduce__ = object.__reduce__  # type: ignore[assignment]

    def __init__(self, inner: Store, change: str) -> None:
        self.inner, self.fingerprint = inner, f"{inner.fingerprint}, {change}"
        self.name, self.path, self.count = inner.name, inner.path, inner.count
        self.is_remote, self.scan_size = inner.is_remote, inner.scan_size
        self.has_id_index = inner.has_id_index

    @abstractmethod
    def _wrapped(self, positions: Sequence[int], heads: list[Head]) -> list[Head]:
        """The heads at these positions, given the inner store's."""

    def inner_positions(self, positions: Indices) -> Indices:
        return positions

    def caption_numbers(self, heads: Sequence[Head]) -> Sequence[Sequence[int]]:
        """Which of its inner record's captions each of these has."""
        return [range(len(head.captions)) for head in heads]

    @property
    def per_caption_fields(self) -> list[str]:
        """Joined extra fields that are lists with a value for each caption."""
        return self.inner.per_caption_fields if isinstance(self.inner, WrappingStore) else []

    def _below(self, positions: Sequence[int]) -> list[int]:
        below: list[int] = self.inner_positions(np.array(positions, np.int64)).tolist()
        return below

    @property
    def read_whole(self) -> bool:
        return self.inner.read_whole

    @read_whole.setter
    def read_whole(self, whole: bool) -> None:
        self.inner.read_whole = whole

    def head(self, position: int) -> Head:
        return self._wrapped([position], [self.inner.head(self._below([position])[0])])[0]

    def heads(self, positions: Sequence[int], *, images: bool = True) -> list[Head]:
        return self._wrapped(positions, self.inner.heads(self._below(positions), images=images))

    def prefetch(self, positions: Sequence[int], *, extras: bool = False) -> None:
        self.inner.prefetch(self._below(positions), extras=extras)

    def image(self, head: Head) -> Encoded:
        return self.inner.image(head.locator)

    def image_digest(self, head: Head) -> int | None:
        return self.inner.image_digest(head.locator)

    def image_nbytes(self, heads: Sequence[Head]) -> int:
        return self.inner.image_nbytes([head.locator for head in heads])

    def images(self, heads: Sequence[Head], into: NDArray[np.uint8] | None = None) -> Blobs:
        return self.inner.images([head.locator for head in heads], into)

    def extra(self, head: Head) -> dict[str, Any]:
        return self.extras([head])[0]

    def extras(self, heads: Sequence[Head]) -> list[dict[str, Any]]:
        return self.inner.extras([head.locator for head in heads])

    def record(self, position: int) -> Record:
        return self.records([position])[0]

    @abstractmethod
    def records(self, positions: Sequence[int]) -> list[Record]: ...

    def ids_at(self, positions: Sequence[int]) -> list[ImageId]:
        return self.inner.ids_at(self._below(positions))

    def sizes(self) -> NDArray[np.uint32]:
        return self.inner.sizes()

    def position_of(self, image_id: ImageId) -> int | None:
        """Only for a store that keeps the positions."""
        return self.inner.position_of(image_id)

    def info(self) -> dict[str, Any]:
        return self.inner.info()

    def damaged(
        self, position: int, reason: str | BadImage, image_id: ImageId | None = None
    ) -> DamagedRecord:
        return self.inner.damaged(self._below([position])[0], reason, image_id)


def unwrapped(store: Store, positions: Indices) -> tuple[Store, Indices]:
    """The dataset itself, and the positions in it of the records behind these."""
    while isinstance(store, WrappingStore):
        positions = store.inner_positions(positions)
        store = store.inner
    return store, positions
