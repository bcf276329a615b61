"""Reading images, and the arrays and pictures of a join: only those asked for, into a buffer."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from captiondb.errors import BadImage, CaptionDBError
from captiondb.images.decode import decode
from captiondb.images.encoded import Blobs, Encoded, ImageFormat, Pixels
from captiondb.images.masks import is_crossed, mask_values, names_a_mask, turned_with
from captiondb.sampling.joined import JoinedStore, Placement, origins
from captiondb.store.base import RecordHeader, Store, by_store
from captiondb.store.columns import ARRAY, DTYPES, PICTURE, Array, Directory, Piece, directory_of

_ALIGNMENT = 16


class StoredValue(NamedTuple):
    """A value that has not been read. Without a piece, it is the image of that record."""

    store: Store
    header: RecordHeader
    piece: Piece | None


class ColumnRecords:
    """Finds the values of some records of a view. Each file's record is read once."""

    def __init__(self, store: Store, headers: Sequence[RecordHeader]) -> None:
        self.store, self.headers, self.caption_numbers = origins(store, headers)
        self.columns = self.store.columns if isinstance(self.store, JoinedStore) else {}
        self._found: dict[Placement, list[tuple[Store, RecordHeader, Directory]]] = {}

    def _records(self, name: str) -> list[tuple[Store, RecordHeader, Directory]]:
        placement, headers = self.columns[name].placement, self.headers
        if placement not in self._found:
            found: list[Any] = [None] * len(headers)
            for part, numbers, own in placement.records(headers, name, extras=False):
                for number, header in zip(numbers, own, strict=True):
                    directory = directory_of(part, header) if part.holds_columns else {}
                    found[number] = part, header, directory
            self._found[placement] = found
        return self._found[placement]

    def pieces(self, name: str, number: int) -> list[StoredValue]:
        """One, or for a `per_caption` column one for each caption that the view shows."""
        part, header, directory = self._records(name)[number]
        if not part.holds_columns:
            return [StoredValue(part, header, None)]
        pieces = directory.get(name, [])
        if self.columns[name].per_caption:
            pieces = self.of_captions(name, number, pieces)
        return [StoredValue(part, header, piece) for piece in pieces]

    def of_captions(self, name: str, number: int, rows: list[Any]) -> list[Any]:
        """The rows of the captions that the view shows."""
        header, kept = self.headers[number], self.caption_numbers[number]
        self.columns[name].check_rows(header, len(rows))
        if -1 in kept:
            raise CaptionDBError(
                f"{self.store.name}: the reader adds a caption to image_id {header.image_id!r}, "
                f"for which {name!r} has no row. Join the new captions as a column, with their "
                "rows."
            )
        return [rows[row] for row in kept]

    def picture_format(self, number: int, picture: StoredValue) -> ImageFormat:
        format = (
            picture.header.format
            if picture.piece is None
            else ImageFormat(*picture.piece.format or ())
        )
        return turned_with(format, self.headers[number].format)

    def aligned_format(self, number: int, picture: StoredValue) -> ImageFormat:
        """For a picture that is to take its image's crop."""
        format, header = self.picture_format(number, picture), self.headers[number]
        if is_crossed(format, header.format):
            raise CaptionDBError(
                f"{picture.store.name}: the picture of image_id {header.image_id!r} is portrait "
                f"where its image in {self.store.name} is landscape, or the reverse, so they "
                "cannot be aligned. If EXIF orientation rotated the image, rotate the picture too."
            )
        return format

    def picture(self, name: str, number: int) -> Encoded:
        (located,) = self.pieces(name, number)
        return Encoded(self.picture_format(number, located), read_images([located])[0])

    def arrays(self, name: str, number: int) -> Array | list[Array]:
        """One, or a list of a `per_caption` column's rows."""
        arrays = read_arrays(self.pieces(name, number))
        rows = arrays if isinstance(arrays, list) else arrays.rows()
        return rows if self.columns[name].per_caption else rows[0]

    def decoded(self, number: int) -> dict[str, Array | list[Array]]:
        """All of one record's arrays and pictures. Rows are stacked where their shapes agree."""
        values = {}
        for name, column in self.columns.items():
            if column.kind == ARRAY and column.per_caption:
                values[name] = read_arrays(self.pieces(name, number))
            elif column.kind == ARRAY:
                values[name] = self.arrays(name, number)
            elif column.kind == PICTURE:
                with decoding(self.pieces(name, number)[0]):
                    read = mask_values if names_a_mask(name) else decode
                    pixels = read(self.picture(name, number))
                values[name] = Array(pixels, pixels.dtype.name)
        return values


@contextmanager
def decoding(picture: StoredValue) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise picture.store.damaged(
            picture.header.position, error, picture.header.image_id
        ) from None


def _empty(size: int) -> Pixels:
    return np.empty(size, np.uint8)


def read_arrays(
    wanted: Sequence[StoredValue], allocator: Callable[[int], Pixels] = _empty
) -> Array | list[Array]:
    """One array for all, if they have one type and shape."""
    pieces = [one.piece for one in wanted if one.piece is not None]
    alike = len({(piece.type, piece.shape) for piece in pieces}) == 1
    sizes = [piece.length + (0 if alike else -piece.length % _ALIGNMENT) for piece in pieces]
    *places, size = accumulate(sizes, initial=0)
    _read_into(buffer := allocator(size), places, wanted)
    if alike:
        first = pieces[0]
        return Array(buffer.view(DTYPES[first.type]).reshape(len(pieces), *first.shape), first.type)
    return [one.array(buffer[at : at + one.length]) for one, at in zip(pieces, places, strict=True)]


def image_nbytes(wanted: Sequence[StoredValue]) -> int:
    """The room that `read_images` needs for these, as far as the hints tell."""
    room = 0
    for _, header, piece in wanted:
        location = header.location
        room += piece.length if piece else location.image_length or len(location.image or b"")
    return room


def read_images(wanted: Sequence[StoredValue], into: Pixels | None = None) -> Blobs:
    """Records' images or columns' pictures, end to end at the start of `into` if that is given."""
    stores, headers, pieces = zip(*wanted, strict=True)
    if all(pieces):
        bounds = np.cumsum([0, *(piece.length for piece in pieces)])
        buffer = _empty(bounds[-1]) if into is None else into[: bounds[-1]]
        _read_into(buffer, bounds[:-1].tolist(), wanted)
        return Blobs(buffer, bounds)
    if stores.count(stores[0]) < len(stores):  # They come from the readers of a mix.
        return Blobs.of(by_store(stores, wanted, lambda _, own: read_images(own).views()), into)
    images: Blobs = stores[0].images(headers, into)
    return images


def _read_into(buffer: Pixels, places: list[int], wanted: Sequence[StoredValue]) -> None:
    """By the index's hints. What fails its checksum there is read the slow way, with its record."""
    by_part, view = defaultdict(list), buffer.data
    for place, (part, header, piece) in zip(places, wanted, strict=True):
        assert piece is not None
        by_part[part].append((header, piece, place))
    for part, own in by_part.items():
        spans = np.array([(piece.start, piece.length, place) for _, piece, place in own], np.int64)
        digests = part.read_slices([header for header, _, _ in own], spans, buffer)
        failed = [
            (header, piece, place)
            for (header, piece, place), digest in zip(own, digests, strict=True)
            if piece.length and digest != piece.digest
        ]
        if not failed:
            continue
        payloads = part.images([header for header, _, _ in failed]).views()
        for (header, piece, place), payload in zip(failed, payloads, strict=True):
            data = payload[piece.start : piece.start + piece.length]
            if len(data) != piece.length or xxh3_64_intdigest(data) != piece.digest:
                raise part.damaged(header.position, "an array fails its checksum", header.image_id)
            view[place : place + piece.length] = data
