"""What a reader's subclass returns from `__getitem__`, so that nothing bypasses it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from captiondb.errors import CaptionDBError, naming
from captiondb.sampling.order import Indices
from captiondb.sampling.selection import SelectedRecords, Selection
from captiondb.store.base import RecordHeader, Store, raw_header


class Row(int):
    """An index into a reader's selection, which the reader must not shuffle again."""


class Overridden(Selection):
    """The rows of `base`, with the ids, pixels and captions that `get_item` gives for them."""

    def __init__(self, base: Selection, get_item: Callable[[int], Any]) -> None:
        self.store, self._base = OverriddenStore(base, get_item), base
        self.count, self.description = base.count, base.description

    def pick(self, rows: Indices) -> SelectedRecords:
        return SelectedRecords(rows, self._base.pick(rows).repeats)

    def stored_order(self, rows: Indices) -> Indices:
        return self._base.stored_order(rows)


class OverriddenStore(Store):
    """A store whose records come from `get_item`. Its positions are the rows of `base`."""

    def __init__(self, base: Selection, get_item: Callable[[int], Any]) -> None:
        self._base, self._get_item, self.inner = base, get_item, base.store
        self.name, self.path, self.count = base.store.name, base.store.path, base.count
        self.fingerprint = f"{base.store.fingerprint}, {base.description}"

    def _positions(self, rows: Sequence[int]) -> list[int]:
        positions: list[int] = self._base.pick(np.array(rows, np.int64)).positions.tolist()
        return positions

    def headers(
        self, positions: Sequence[int], *, images: bool = True, extras: bool = False
    ) -> list[RecordHeader]:
        self.prefetch(positions, extras=extras)
        return [self._header(position) for position in positions]

    def _header(self, position: int) -> RecordHeader:
        try:
            image_id, image, captions = self._get_item(Row(position))
            pixels = np.asarray(image).astype(np.uint8, order="C", casting="safe")
        except CaptionDBError:
            raise
        except Exception as error:
            stored = self._base.store.header(self._positions([position])[0])
            raise naming(error, stored.image_id) from error
        return raw_header(position, image_id, captions, pixels)

    def prefetch(self, positions: Sequence[int], *, extras: bool = False) -> None:
        self._base.store.prefetch(self._positions(positions), extras=extras)

    def extras(self, headers: Sequence[RecordHeader]) -> list[dict[str, Any]]:
        return self.inner.extras(self.inner_headers(headers))

    def inner_headers(self, headers: Sequence[RecordHeader]) -> list[RecordHeader]:
        """These records as they are stored."""
        return self.inner.headers(
            self._positions([header.position for header in headers]), images=False
        )

    def info(self) -> dict[str, Any]:
        return self._base.store.info()
