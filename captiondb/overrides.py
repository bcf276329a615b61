"""What a reader's subclass returns from `__getitem__`, so that nothing bypasses it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.hooks import naming
from captiondb.images.encoded import Encoded, Form
from captiondb.order import Indices
from captiondb.selection import Picks, Selection
from captiondb.store.base import Head, Store


class Slot(int):
    """An index that is shuffled already."""


class Overridden(Selection):
    def __init__(self, base: Selection, get_item: Callable[[int], Any]) -> None:
        self.store, self._base = _Items(base, get_item), base
        self.count, self.description = base.count, base.description

    def pick(self, slots: Indices) -> Picks:
        return Picks(slots, self._base.pick(slots).repeats)


class _Items(Store):
    """Its positions are the slots of `base`."""

    def __init__(self, base: Selection, get_item: Callable[[int], Any]) -> None:
        self._base, self._get_item = base, get_item
        self.name, self.path, self.count = base.store.name, base.store.path, base.count
        self.fingerprint = f"{base.store.fingerprint}, {base.description}"

    def _stored(self, slot: int) -> Head:
        return self._base.store.head(int(self._base.pick(np.array([slot])).positions[0]))

    def head(self, position: int) -> Head:
        try:
            image_id, pixels, captions = self._get_item(Slot(position))
            data = np.asarray(pixels).astype(np.uint8, casting="safe").tobytes()
        except CaptionDBError:
            raise
        except Exception as error:
            raise naming(error, self._stored(position).image_id) from error
        size = pixels.shape[0], pixels.shape[1]
        return Head(position, image_id, captions, Form("raw", *size, size), data)

    def image(self, head: Head) -> Encoded:
        return Encoded(head.form, head.locator)

    def extra(self, head: Head) -> dict[str, Any]:
        return self._base.store.extra(self._stored(head.position))

    def info(self) -> dict[str, Any]:
        return self._base.store.info()
