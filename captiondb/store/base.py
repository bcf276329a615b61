"""What every kind of stored dataset offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import BadImage, CaptionDBError
from captiondb.images.encoded import Blobs, Encoded, Form

ImageId = int | str


@dataclass(slots=True)
class Record:
    """A record without its image. `original_size` is `(height, width)` before any resize."""

    image_id: ImageId
    captions: list[str]
    width: int
    height: int
    original_size: tuple[int, int]
    extra: dict[str, Any]


class Head(NamedTuple):
    """The small part of a record, which is enough to plan a sample."""

    position: int
    image_id: ImageId
    captions: list[str]
    form: Form
    locator: Any  # how the store that made this finds the image


class DamagedRecord(CaptionDBError):
    """One record cannot be read. The others may be sound."""

    reason = ""


class UnknownId(CaptionDBError, KeyError):
    def __init__(self, name: str, image_id: ImageId | None = None) -> None:
        # With one argument it is a message, as when PyTorch rebuilds a worker's error.
        super().__init__(name if image_id is None else f"{name} has no image_id {image_id!r}.")

    __str__ = Exception.__str__


class Store(ABC):
    """Records at positions `0` to `count - 1`. Any thread, and any forked child, may read them.

    A read gives the right value or raises `CaptionDBError`. The file is released with the last
    reference to the store.
    """

    name: str  # as the user gave it, for messages
    path: str  # absolute
    count: int
    fingerprint: str

    @abstractmethod
    def head(self, position: int) -> Head: ...

    @abstractmethod
    def image(self, head: Head) -> Encoded: ...

    def extra(self, head: Head) -> dict[str, Any]:
        return {}

    @abstractmethod
    def info(self) -> dict[str, Any]:
        """Facts about the whole, as JSON."""

    def heads(self, positions: Sequence[int]) -> list[Head]:
        """Several at once. Their images are about to be read too."""
        return [self.head(position) for position in positions]

    def images(self, heads: Sequence[Head]) -> Blobs:
        """Several images' bytes at once."""
        return Blobs.of([self.image(head).data for head in heads])

    def sizes(self) -> NDArray[np.uint32]:
        """Every image's height and width."""
        forms = (self.head(position).form for position in range(self.count))
        return np.array([(form.height, form.width) for form in forms], np.uint32).reshape(-1, 2)

    def record(self, position: int) -> Record:
        head = self.head(position)
        _, height, width, original_size, *_ = head.form
        return Record(head.image_id, head.captions, width, height, original_size, self.extra(head))

    def records(self, positions: Sequence[int]) -> list[Record]:
        return [self.record(position) for position in positions]

    def position_of(self, image_id: ImageId) -> int | None:
        return self._positions_by_id.get(image_id)

    @cached_property
    def _positions_by_id(self) -> dict[ImageId, int]:
        return {self.head(position).image_id: position for position in reversed(range(self.count))}

    def damaged(
        self, position: int, reason: str | BadImage, image_id: ImageId | None = None
    ) -> DamagedRecord:
        which = f"record {position}" + ("" if image_id is None else f" (image_id {image_id!r})")
        error = DamagedRecord(
            f"{self.name}: {which} is damaged: {reason}. Copy or pack the file again; "
            "`captiondb verify` lists every damaged record."
        )
        error.reason = str(reason)
        return error

    def __reduce__(self) -> tuple[Any, ...]:
        from captiondb.store.opening import pickled

        return pickled(self)
