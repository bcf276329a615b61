"""Reading images, and the arrays and pictures of a join: only those asked for, into a buffer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from captiondb.columns.format import DTYPES, Array, Directory, Piece, directory_of
from captiondb.columns.joined import NO_ROW, JoinedStore, Placement, joined_records
from captiondb.errors import CaptionDBError, UsageError
from captiondb.images.encode import TURNED
from captiondb.images.encoded import Blobs, Encoded, ImageFormat, Pixels
from captiondb.images.masks import is_crossed, turned_with
from captiondb.store.base import RecordHeader, Store, by_store

_ALIGNMENT = 16


class StoredValue(NamedTuple):
    """A value that has not been read. Without a piece, it is the image of that record."""

    store: Store
    header: RecordHeader
    piece: Piece | None


class ColumnRecords:
    """Finds the values of some records of a view. Each file's record is read once."""

    def __init__(self, store: Store, headers: Sequence[RecordHeader]) -> None:
        self.store, self.headers, self.caption_numbers = joined_records(store, headers)
        self.columns = self.store.columns if isinstance(self.store, JoinedStore) else {}
        self._found: dict[Placement, list[tuple[Store, RecordHeader, Directory]]] = {}
        self._json: dict[str, list[dict[str, Any]]] = {}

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

    def json(self, name: str, number: int, *, whole: bool = False) -> Any:
        """A JSON column's value. Unless `whole`, rows are those of the view's captions."""
        if name not in self._json:
            assert isinstance(self.store, JoinedStore)
            self._json[name] = self.store.json_values([name], self.headers)
        value = self._json[name][number][name]
        is_narrowed = self.columns[name].per_caption and not whole
        return self._of_captions(name, number, value) if is_narrowed else value

    def pieces(self, name: str, number: int) -> list[StoredValue]:
        """One, or for a `per_caption` column one for each caption that the view shows."""
        part, header, directory = self._records(name)[number]
        if not part.holds_columns:
            return [StoredValue(part, header, None)]
        column, pieces = self.columns[name], directory.get(name, [])
        if column.per_caption:
            rows = column.by_caption(self.headers[number], part, header, pieces)
            pieces = self._of_captions(name, number, rows)
        return [StoredValue(part, header, piece) for piece in pieces]

    def _of_captions(self, name: str, number: int, rows: list[Any]) -> list[Any]:
        image_id, kept = self.headers[number].image_id, self.caption_numbers[number]
        if -1 in kept:
            raise CaptionDBError(
                f"{self.store.name}: the reader adds a caption to image_id {image_id!r}, for "
                f"which {name!r} has no row. Join the new captions as a column, with their rows."
            )
        if lacking := [row for row in kept if rows[row] is NO_ROW]:
            raise CaptionDBError(
                f"{self._records(name)[number][0].name} has no row of {name!r} for caption "
                f"{lacking[0]} of image_id {image_id!r}. Write the rest, or join it to the view "
                "that it was made from. If ranks shared out the pairs, make one file of their "
                "parts with `captiondb merge --on-clash first`."
            )
        return [rows[row] for row in kept]

    @cached_property
    def _orientations(self) -> list[Any]:
        """The EXIF orientation of each record's image, as its source had it."""
        turns = [header.format.orientation for header in self.headers]
        assert isinstance(self.store, JoinedStore)
        if not self.store.has_turned_images:
            return turns
        extras = self.store.inner.extras(self.store.inner_headers(self.headers))
        noted = [extra.get(TURNED) for extra in extras]
        pairs = zip(turns, noted, strict=True)
        return [note if turn == 1 and note in range(9)[1:] else turn for turn, note in pairs]

    def picture_format(
        self, name: str, number: int, *, is_mask: bool = False, must_tell: bool = False
    ) -> ImageFormat:
        """With the turn that makes it agree with its image.

        One that could lie either way stays as it is, or with `must_tell` is an error.
        """
        ((part, own, piece),), header = self.pieces(name, number), self.headers[number]
        column = self.columns[name]
        format = own.format if piece is None else ImageFormat(*piece.format or ())
        if is_mask and not _is_exact(format, part, column.placement):
            raise blended(part.name)
        turn, said = self._orientations[number], column.orientation
        turned = turned_with(format, header.format, turn, said)
        if turned is None and must_tell:
            raise UsageError(
                f"{part.name}: the image of image_id {header.image_id!r} has the EXIF orientation "
                f"{turn}, and it cannot be told whether its {name} needs the same turn. Say so in "
                "join: orientation='stored' if the pictures lie as the pixels in the image files "
                "do, or orientation='upright' if they lie as a photo viewer shows those."
            )
        return turned or format

    def aligned_format(self, name: str, number: int, is_mask: bool) -> ImageFormat:
        """For a picture that is to take its image's crop."""
        format = self.picture_format(name, number, is_mask=is_mask, must_tell=True)
        if is_crossed(format, (header := self.headers[number]).format):
            raise CaptionDBError(
                f"{self._records(name)[number][0].name}: the picture of image_id "
                f"{header.image_id!r} is portrait where its image in {self.store.name} is "
                "landscape, or the reverse, so they cannot be aligned. If EXIF orientation rotated "
                "the image, rotate the picture too."
            )
        return format

    def picture(self, name: str, number: int, **checks: bool) -> Encoded:
        """`checks` are those of `picture_format`."""
        format = self.picture_format(name, number, **checks)
        return Encoded(format, read_images(self.pieces(name, number))[0])

    def decoding(self, name: str, number: int) -> AbstractContextManager[None]:
        part, header, _ = self._records(name)[number]
        return part.decoding(header)

    def arrays(self, name: str, number: int) -> Array | list[Array]:
        """One, or a list of a `per_caption` column's rows."""
        arrays = read_arrays(self.pieces(name, number))
        rows = arrays if isinstance(arrays, list) else arrays.rows()
        return rows if self.columns[name].per_caption else rows[0]


def _is_exact(format: ImageFormat, part: Store, placement: Placement) -> bool:
    """Whether a picture has its file's values. Raw pixels have lost any palette or depth."""
    if part in placement.once_lossy:
        return False
    is_compressed = part in placement.encoded_again and format.codec in ("jpeg", "webp")
    has_size = format.original_size in (format[1:3], format.stored_size)
    return has_size and not is_compressed and format.codec != "raw"


def blended(name: str) -> CaptionDBError:
    return CaptionDBError(
        f"{name} was resized or encoded again as it was packed, which blends a mask's values. "
        "Pack the masks again from their files, without --codec and --short-edge-size."
    )


def new_buffer(size: int) -> Pixels:
    return np.empty(size, np.uint8)


def read_arrays(
    wanted: Sequence[StoredValue | Array], allocator: Callable[[int], Pixels] = new_buffer
) -> Array | list[Array]:
    """One array for all, if they have one type and shape. Any that are at hand are copied in."""
    pieces: list[Any] = [
        one.piece if type(one) is StoredValue else _unstored(one) for one in wanted
    ]
    alike = len({(piece.type, piece.shape) for piece in pieces}) == 1
    sizes = [piece.length + (0 if alike else -piece.length % _ALIGNMENT) for piece in pieces]
    *places, size = accumulate(sizes, initial=0)
    _read_into(buffer := allocator(size), places, wanted)
    if alike:
        first = pieces[0]
        return Array(buffer.view(DTYPES[first.type]).reshape(len(pieces), *first.shape), first.type)
    return [one.array(buffer[at : at + one.length]) for one, at in zip(pieces, places, strict=True)]


def _unstored(array: Any) -> Piece:
    return Piece(array.type, array.bits.shape, 0, array.bits.nbytes, 0)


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
        buffer = new_buffer(bounds[-1]) if into is None else into[: bounds[-1]]
        _read_into(buffer, bounds[:-1].tolist(), wanted)
        return Blobs(buffer, bounds)
    if stores.count(stores[0]) < len(stores):  # They come from the readers of a mix.
        return Blobs.of(by_store(stores, wanted, lambda _, own: read_images(own).views()), into)
    images: Blobs = stores[0].images(headers, into)
    return images


def _read_into(buffer: Pixels, places: list[int], wanted: Sequence[StoredValue | Array]) -> None:
    """By the index's hints. What fails its checksum there is read the slow way, with its record."""
    by_part, view = defaultdict(list), buffer.data
    for place, one in zip(places, wanted, strict=True):
        if isinstance(one, Array):
            buffer[place : place + one.bits.nbytes] = one.bits.ravel().view(np.uint8)
        elif one.piece is not None:
            by_part[one.store].append((one.header, one.piece, place))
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
