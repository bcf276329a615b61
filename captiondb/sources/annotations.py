"""The `annotations` of a COCO file, sorted by image.

They are held as a few long arrays. An object for each would double the time and the memory.
"""

import re
from array import array
from collections.abc import Iterator
from itertools import count, pairwise, repeat
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from numpy.typing import NDArray

from captiondb.errors import CaptionDBError
from captiondb.sources import fields
from captiondb.sources.base import Skip
from captiondb.sources.documents import decoded_as, pieces_of, value_of
from captiondb.sources.given import Given
from captiondb.store.base import ImageId

_NUMBER = re.compile(r"\s*([0-9]{1,40})(\.0)?\s*")
_NO_IMAGE = -1
_BATCH = 64  # images


class _Usual(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    image_id: int | str
    caption: str
    id: int | str | UnsetType = UNSET


class _Unusual(msgspec.Struct, gc=False):
    image_id: ImageId
    caption: str
    note: dict[str, Any]


class Annotations:
    def __init__(self, given: Given, piece: Any, images: list[ImageId]) -> None:
        self._given = given
        self.skips: list[Skip] = []
        entries = None if given.options.caption_column else decoded_as(piece, list[_Usual])
        self.usual = entries is not None  # whether they have COCO's three fields and no other
        entries = list(self._unusual(piece)) if entries is None else entries

        owners = self._owners(_column(entries, "image_id"), dict(zip(images, count())))
        # A stable argsort, several times quicker than NumPy's own.
        order = np.sort(owners.astype(np.int64) << 32 | np.arange(len(owners))) & 0xFFFFFFFF
        self._starts = np.searchsorted(owners[order], np.arange(len(images) + 1))
        captions = np.fromiter(map(attrgetter("caption"), entries), object, len(entries))
        self.longest = max(map(len, captions), default=0)
        self._captions = captions[order]
        self._notes = _column(entries, "id" if self.usual else "note")[order]

    def __iter__(self) -> Iterator[tuple[list[str], list[dict[str, Any]]]]:
        """Each image's captions, and each caption's other fields."""
        for first in range(0, len(self._starts), _BATCH):
            starts = self._starts[first : first + _BATCH + 1]
            batch = slice(starts[0], starts[-1])
            captions, notes = self._captions[batch].tolist(), self._notes[batch].tolist()
            self._captions[batch] = None  # They are freed while they are still in the cache.
            if self.usual:
                notes = [{} if value is UNSET else {"id": value} for value in notes]
            for start, stop in pairwise((starts - starts[0]).tolist()):
                yield captions[start:stop], notes[start:stop]

    def _owners(self, column: NDArray[Any], images: dict[ImageId, int]) -> NDArray[np.int32]:
        """An annotation may say `"042"` where its image says `42`, or the other way round."""
        if column.dtype == object:
            owners = np.fromiter(map(images.get, column, repeat(_NO_IMAGE)), np.int32)
        else:  # Each id is looked up once.
            distinct, which = np.unique(column, return_inverse=True)
            owners = np.fromiter(map(images.get, distinct.tolist(), repeat(_NO_IMAGE)), np.int32)
            owners = owners[which]
        strays = np.flatnonzero(owners == _NO_IMAGE)
        ids = column[strays].tolist()
        spellings: dict[ImageId, int] = {}
        for image_id, number in images.items() if ids else ():
            spellings[_number(image_id)] = _NO_IMAGE if _number(image_id) in spellings else number
        owners[strays] = [spellings.get(_number(image_id), _NO_IMAGE) for image_id in ids]
        for image_id in dict.fromkeys(column[owners == _NO_IMAGE].tolist()):
            reason = "it has captions, but no entry in 'images'"
            self.skips.append(Skip(image_id, self._given.name, reason))
        return owners

    def _unusual(self, piece: Any) -> Iterator[_Unusual]:
        name, column = self._given.name, self._given.options.caption_column or "caption"
        entries = pieces_of(piece) or []
        if not isinstance(entries, list):
            raise CaptionDBError(f"{name}: its 'annotations' are not a list. Mend the file.")
        sample = [entry for entry in map(value_of, entries[:100]) if isinstance(entry, dict)]
        if sample and not any(column in entry for entry in sample):
            raise CaptionDBError(
                f"{name} has annotations without a {column} (their fields: "
                f"{list(sample[0])!s:.300}). Give COCO's captions_*.json, not instances_*.json or "
                "person_keypoints_*.json, or name the field with --caption-column."
            )
        for number, entry in enumerate(map(value_of, entries), 1):
            image_id, rest = None, entry if isinstance(entry, dict) else {}
            try:
                if (image_id := fields.id_of(rest.pop("image_id", None))) is None:
                    raise fields.BadRow("it has no 'image_id'")
                if fields.is_absent(value := rest.pop(column, None)):
                    raise fields.BadRow(f"it has no {column!r}")
                for caption, note in zip(*fields.captions_of(value), strict=True):
                    yield _Unusual(image_id, caption, rest | note)
            except fields.BadRow as error:
                self.skips.append(Skip(image_id, f"{name}, annotation {number}", str(error)))


def as_array(values: list[Any]) -> NDArray[Any]:
    """Of integers, if they all are, or else of objects."""
    try:
        return np.asarray(array("q", values))
    except (TypeError, OverflowError):
        return np.fromiter(values, object, len(values))


def _column(entries: list[Any], name: str) -> NDArray[Any]:
    return as_array(list(map(attrgetter(name), entries)))


def _number(image_id: ImageId) -> ImageId:
    match = _NUMBER.fullmatch(image_id) if isinstance(image_id, str) else None
    return int(match[1]) if match else image_id
