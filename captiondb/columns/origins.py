"""The record that a value was made from: noting it, and telling later whether a record is that."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from captiondb.columns.format import Origin, captions_digest
from captiondb.errors import CaptionDBError
from captiondb.sampling.captions import were_pairs
from captiondb.sampling.overrides import OverriddenStore
from captiondb.sampling.selection import HasSelection, Selection
from captiondb.store.base import ImageId, RecordHeader, UnknownId

RENUMBERED = "source_id", "source_file"  # the extra fields that say where such a record came from
ONCE_LOSSY = "captiondb.once_lossy"  # in the metadata of a lossless copy of a lossy dataset

_SAME_SHAPE = 0.02  # A resize rounds the sides.


def origin_from(header: RecordHeader) -> Origin:
    """Of a record of any view. It describes the dataset's own record under that."""
    while header.inner is not None:
        header = header.inner
    format = header.format
    digest = header.location.image_digest or 0
    stored_as = format.codec + "-tiles" * bool(format.tiles), format.height, format.width
    return Origin(digest, stored_as, format.original_size, captions_digest(header.captions))


def has_other_bytes(one: Origin, other: Origin) -> bool:
    """Whether two images that are stored alike differ, in their quality or their picture."""
    can_compare = one.image_digest and other.image_digest and one.stored_as == other.stored_as
    return bool(can_compare) and one.image_digest != other.image_digest


def is_same_record(one: Origin, other: Origin) -> bool:
    """A record may be encoded again, resized or given new captions, and still be the same."""
    if one.image_digest and one.image_digest == other.image_digest:
        return True
    (height, width), (other_height, other_width) = one.original_size, other.original_size
    if abs(height * other_width / (width * other_height) - 1) > _SAME_SHAPE:
        return False
    if one.captions and one.captions == other.captions:
        return True
    return one.original_size == other.original_size and not has_other_bytes(one, other)


def foreign(file: str, dataset: str, image_id: ImageId) -> CaptionDBError:
    return CaptionDBError(
        f"{file} was made from other records than those of {dataset}: image_id {image_id!r} is "
        "another picture there, as it is once it is replaced or renumbered. Join the file to the "
        "dataset that it was made from, or write it again from this one."
    )


class SourceRecord(NamedTuple):
    """A record of a writer's source."""

    origin: Origin
    captions: list[str]  # all of them, or those of a joined column
    shown: Sequence[int]  # the numbers of those that the source shows


def _source_record(header: RecordHeader) -> SourceRecord:
    whole = header
    numbers: Sequence[int] = range(len(header.captions))
    while header.inner is not None:
        if header.caption_numbers is not None:
            numbers, whole = [header.caption_numbers[n] for n in numbers], header.inner
        header = header.inner
    return SourceRecord(origin_from(header), whole.captions, numbers)


class Source:
    """The records that a writer's values are made from."""

    def __init__(self, selection: Selection) -> None:
        self._store, self._count = selection.store, selection.count
        self.holds_pairs = were_pairs(selection)
        if isinstance(self._store, OverriddenStore):  # A join lies under a subclass's changes.
            self._store = self._store.inner

    @staticmethod
    def of(reader: Any) -> "Source":
        """The argument `source`."""
        if isinstance(reader, Source):
            return reader
        if not isinstance(reader, HasSelection):
            raise TypeError(
                f"source must be the LmdbReader that the values are made from, not {reader!r:.80}"
            )
        return Source(reader.__captiondb_selection__())

    @cached_property
    def _position_of(self) -> Any:
        return self._store.finder(self._count)

    def _headers(self, ids: list[ImageId]) -> list[RecordHeader]:
        positions = list(map(self._position_of, ids))
        if None in positions:
            raise UnknownId(f"The source {self._store.name}", ids[positions.index(None)])
        return self._store.headers(positions, images=False)

    def records(self, ids: list[ImageId]) -> list[SourceRecord]:
        return list(map(_source_record, self._headers(ids)))


class CopiedSource(Source):
    """The dataset that is being made of a view, whose own captions are those that it shows."""

    def __init__(self, selection: Selection) -> None:
        super().__init__(selection)
        self.holds_pairs = False

    def records(self, ids: list[ImageId]) -> list[SourceRecord]:
        return [_source_record(replace(header, inner=None)) for header in self._headers(ids)]
