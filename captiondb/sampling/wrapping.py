"""The base of stores that show another store's records in a changed form."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import BadImage
from captiondb.images.encoded import Blobs, Encoded
from captiondb.sampling.order import Indices
from captiondb.store.base import DamagedRecord, Head, ImageId, Store


class WrappingStore(Store):
    """Reads through `inner`, a batch at a time as that does. Its heads keep the inner ones.

    Positions and captions are those of `inner`, unless `inner_positions` and `_kept` say otherwise.
    `change` goes into the fingerprint, and so must tell this from any other store over `inner`.
    """

    # It pickles by its attributes, as it has no address of its own.
    __reduce__ = object.__reduce__  # type: ignore[assignment]

    def __init__(self, inner: Store, change: str) -> None:
        self.inner, self.fingerprint = inner, f"{inner.fingerprint}, {change}"
        self.name, self.path, self.count = inner.name, inner.path, inner.count
        self.is_remote, self.scan_size = inner.is_remote, inner.scan_size
        self.has_id_index = inner.has_id_index

    def inner_positions(self, positions: Indices) -> Indices:
        return positions

    def inner_heads(self, heads: Sequence[Head]) -> list[Head]:
        return cast(list[Head], [head.inner for head in heads])

    def _kept(self, positions: Sequence[int], heads: list[Head]) -> list[list[int]] | None:
        """Which captions each record keeps, given the inner store's heads. None if it keeps all."""
        return None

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

    def heads(
        self, positions: Sequence[int], *, images: bool = True, extras: bool = False
    ) -> list[Head]:
        inner = self.inner.heads(self._below(positions), images=images, extras=extras)
        return self._wrapped(positions, inner)

    def head(self, position: int) -> Head:
        return self._wrapped([position], [self.inner.head(self._below([position])[0])])[0]

    def _wrapped(self, positions: Sequence[int], inner: list[Head]) -> list[Head]:
        """The heads at these positions, given the inner store's."""
        kept: Sequence[list[int] | None] = self._kept(positions, inner) or [None for _ in inner]
        heads = []
        for at, head, numbers in zip(positions, inner, kept, strict=True):
            captions = head.captions if numbers is None else [head.captions[n] for n in numbers]
            heads.append(Head(at, head.image_id, captions, head.form, head.location, head, numbers))
        return heads

    def images(self, heads: Sequence[Head], into: NDArray[np.uint8] | None = None) -> Blobs:
        return self.inner.images(self.inner_heads(heads), into)

    def image(self, head: Head) -> Encoded:
        return self.inner.image(self.inner_heads([head])[0])

    def extras(self, heads: Sequence[Head]) -> list[dict[str, Any]]:
        """A field that describes each caption keeps only the parts for those that are shown."""
        inner, names = self.inner_heads(heads), ["captions", *self.per_caption_fields]
        extras = self.inner.extras(inner)
        for head, whole, extra in zip(heads, inner, extras, strict=True):
            if not extra or head.caption_numbers is None:
                continue
            for name in names:
                notes = extra.get(name)
                if isinstance(notes, list) and len(notes) == len(whole.captions):
                    extra[name] = [notes[number] for number in head.caption_numbers]
        return extras

    def prefetch(self, positions: Sequence[int], *, extras: bool = False) -> None:
        self.inner.prefetch(self._below(positions), extras=extras)

    def ids_at(self, positions: Sequence[int]) -> list[ImageId]:
        return self.inner.ids_at(self._below(positions))

    def sizes(self) -> NDArray[np.uint32]:
        return self.inner.sizes()[self.inner_positions(np.arange(self.count))]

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
