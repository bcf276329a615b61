"""The base of stores that show another store's records in a changed form."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import BadImage
from captiondb.images.encoded import Blobs, Encoded
from captiondb.sampling.order import Indices
from captiondb.store import caption_fields
from captiondb.store.base import DamagedRecord, ImageId, RecordHeader, Store


class WrappingStore(Store):
    """Reads through `inner`, a batch at a time as that does. Its headers keep the inner ones.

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

    def inner_headers(self, headers: Sequence[RecordHeader]) -> list[RecordHeader]:
        return cast(list[RecordHeader], [header.inner for header in headers])

    def _kept(
        self, positions: Sequence[int], headers: list[RecordHeader]
    ) -> list[list[int]] | None:
        """Which captions each record keeps, given the inner headers. None if it keeps all."""
        return None

    @property
    def per_caption_fields(self) -> list[str]:
        return per_caption_fields(self.inner)

    def _below(self, positions: Sequence[int]) -> list[int]:
        below: list[int] = self.inner_positions(np.array(positions, np.int64)).tolist()
        return below

    @property
    def read_whole(self) -> bool:
        return self.inner.read_whole

    @read_whole.setter
    def read_whole(self, whole: bool) -> None:
        self.inner.read_whole = whole

    def headers(
        self, positions: Sequence[int], *, images: bool = True, extras: bool = False
    ) -> list[RecordHeader]:
        inner = self.inner.headers(self._below(positions), images=images, extras=extras)
        return self._wrapped(positions, inner)

    def header(self, position: int) -> RecordHeader:
        return self._wrapped([position], [self.inner.header(self._below([position])[0])])[0]

    def _wrapped(self, positions: Sequence[int], inner: list[RecordHeader]) -> list[RecordHeader]:
        """The headers at these positions, given the inner store's."""
        kept: Sequence[list[int] | None] = self._kept(positions, inner) or [None for _ in inner]
        headers = []
        for at, header, numbers in zip(positions, inner, kept, strict=True):
            captions = header.captions if numbers is None else [header.captions[n] for n in numbers]
            headers.append(
                RecordHeader(
                    at, header.image_id, captions, header.format, header.location, header, numbers
                )
            )
        return headers

    def images(
        self, headers: Sequence[RecordHeader], into: NDArray[np.uint8] | None = None
    ) -> Blobs:
        return self.inner.images(self.inner_headers(headers), into)

    def image(self, header: RecordHeader) -> Encoded:
        return self.inner.image(self.inner_headers([header])[0])

    def extras(self, headers: Sequence[RecordHeader]) -> list[dict[str, Any]]:
        """A field that describes each caption keeps only the parts for those that are shown."""
        inner = self.inner_headers(headers)
        return list(map(self._narrowed, headers, inner, self.inner.extras(inner)))

    def _narrowed(
        self, header: RecordHeader, whole: RecordHeader, extra: dict[str, Any]
    ) -> dict[str, Any]:
        if not extra or (numbers := header.caption_numbers) is None:
            return extra
        count = len(whole.captions)
        rows = caption_fields.rows(extra, count, self.per_caption_fields)
        shown = {name: self._rows_shown(own, numbers) for name, own in rows.items()}
        return caption_fields.selected(extra, count, numbers) | shown

    def _rows_shown(self, rows: list[Any], numbers: Sequence[int]) -> Any:
        return [rows[number] for number in numbers]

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


def per_caption_fields(store: Store) -> list[str]:
    """The joined extra fields that are lists with a value for each caption."""
    return store.per_caption_fields if isinstance(store, WrappingStore) else []


def unwrapped(store: Store, positions: Indices) -> tuple[Store, Indices]:
    """The dataset itself, and the positions in it of the records behind these."""
    while isinstance(store, WrappingStore):
        positions = store.inner_positions(positions)
        store = store.inner
    return store, positions
