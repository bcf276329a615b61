"""What every format is written from: records, their images as files, and their extra fields."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar

from captiondb.columns.exporting import ColumnValue, column_values
from captiondb.columns.joined import columns_of
from captiondb.errors import CaptionDBError
from captiondb.images import png
from captiondb.images.decode import decode, orientation_of
from captiondb.images.encode import as_file, encode
from captiondb.images.encoded import Encoded, ImageFormat, Pixels
from captiondb.images.jpeg import markers
from captiondb.images.pillow import open_image
from captiondb.images.settings import ImageSettings
from captiondb.runtime.environment import THREAD_BYTES, fitting, usable_cores
from captiondb.runtime.messages import progress_bar
from captiondb.runtime.threads import map_in_order
from captiondb.sampling.order import Indices
from captiondb.sources.spool import batched
from captiondb.store.base import ImageId, Record, Store
from captiondb.store.caption_fields import CONVERSATIONS, with_row_names
from captiondb.store.format import JSON

Converted = TypeVar("Converted")

_MOST_THREADS = 8
_SCANNED_TOGETHER = 256
_RUN_BYTES, _LONGEST_RUN = 1 << 18, 64
_LONGEST_HINT = 60
# Hugging Face makes a split of the files that have such a word in their names.
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])", re.IGNORECASE
)

# By codec. No other text from the dataset file is let into a suffix.
_SUFFIXES = {"jpeg": "jpg"} | {name: name for name in ("png", "webp", "tiff", "bmp", "gif", "avif")}

# An orientation from 2 to 8 in big-endian EXIF, little-endian EXIF and XMP, and how each says 1.
_TURNS = (
    (re.compile(rb"(?<=\x01\x12\0\x03\0\0\0\x01\0)[\x02-\x08]"), b"\x01"),
    (re.compile(rb"(?<=\x12\x01\x03\0\x01\0\0\0)[\x02-\x08]"), b"\x01"),
    (re.compile(rb'(?<=tiff:Orientation=")[2-8]|(?<=tiff:Orientation>)[2-8]'), b"1"),
)

# What readers take for the id, the image or the captions, without case or punctuation.
_MEANINGFUL = re.compile(r"imageid|image|.*filenames?|filepath|captions|text|split|extra")


class ImageFile(NamedTuple):
    """An image as a file that other programs show as captiondb does."""

    suffix: str
    data: bytes
    converted: bool = False  # to PNG


@dataclass(frozen=True)
class ExportRow(Generic[Converted]):
    """A record as a format is given it, with its image as a file or as pixels."""

    number: int  # in the export, from 0
    image_id: ImageId
    captions: list[str]
    extra: dict[str, Any]
    format: ImageFormat
    image: Converted
    columns: dict[str, ColumnValue] = field(default_factory=dict)  # the joined arrays and pictures

    @property
    def stem(self) -> str:
        """A short name without dots or slashes, unique even where case is ignored."""
        if isinstance(self.image_id, int) and self.image_id >= 0:
            return f"{self.image_id:012d}"
        words = re.findall("[A-Za-z0-9_]+", PurePosixPath(str(self.image_id)).stem)
        hint = "-".join(words)[:_LONGEST_HINT]
        return f"{self.number:09d}" + (f"-{hint}" if hint and not _SPLIT_WORD.search(hint) else "")


class Records:
    """Counts what it hands out. Closing it stops its threads."""

    def __init__(self, store: Store, positions: range | Indices) -> None:
        self.store, self._positions = store, positions
        self.info = store.info()
        self.columns = {name: one for name, one in columns_of(store).items() if one.kind != JSON}
        self._row_names = [name for name, one in columns_of(store).items() if one.per_caption]
        self.captions = self.converted = 0
        self._running = ExitStack()

    def __len__(self) -> int:
        return len(self._positions)

    def close(self) -> None:
        self._running.close()

    def scanned(self) -> Iterator[Record]:
        """A first pass, for a format whose layout depends on every record's fields."""
        runs = self.store.scan(self.store.records, self._positions, size=_SCANNED_TOGETHER)
        for record in self._shown(chain.from_iterable(runs), "Scanning"):
            record.extra = with_row_names(record.extra, self._row_names)
            yield record

    def has_jpeg(self) -> bool:
        """It reads no image, and no further than to the first JPEG."""
        if self.info["format"] == "virtex":
            return False
        return any(one.format.codec == "jpeg" for one in self.store.many_headers(self._positions))

    def files(self) -> Iterator[ExportRow[ImageFile]]:
        for row in self._rows(image_file):
            self.converted += row.image.converted
            yield row

    def arrays(self) -> Iterator[ExportRow[Pixels]]:
        return self._rows(decode)

    def without_images(self) -> Iterator[ExportRow[str]]:
        """No image is read. In its place is the suffix of its format."""
        for number, position in enumerate(self._shown(self._positions, "Exporting")):
            header = self.store.header(int(position))
            self.captions += len(header.captions)
            suffix, extra = (
                _SUFFIXES.get(header.format.codec, "png"),
                with_row_names(self.store.extra(header), self._row_names),
            )
            yield ExportRow(number, header.image_id, header.captions, extra, header.format, suffix)

    def require_unicode(self, row: ExportRow[ImageFile]) -> None:
        """Arrow refuses a whole table for half a surrogate pair, as a cut-off emoji leaves."""
        try:
            "".join([str(row.image_id), *row.captions]).encode()
        except UnicodeError:
            raise CaptionDBError(
                f"{self.store.name}: image_id {row.image_id!r} has text that is not valid Unicode, "
                "which this format's readers refuse. Fix it, or export as webdataset or coco."
            ) from None

    def _rows(self, convert: Callable[[Encoded], Converted]) -> Iterator[ExportRow[Converted]]:
        threads = fitting(min(usable_cores(), _MOST_THREADS), THREAD_BYTES)
        positions = self._running.enter_context(closing(self.store.prefetched(self._positions)))
        size = min(self.store.records_in(_RUN_BYTES), _LONGEST_RUN)
        tasks = map(dict, batched(enumerate(positions), size))
        done = map_in_order(partial(self._converted, convert), tasks, threads, 2 * threads)
        rows = chain.from_iterable(self._running.enter_context(closing(done)))
        seen: set[ImageId] = set()
        for row in self._shown(rows, "Exporting"):
            if self.info["format"] == "virtex":
                self._check_id(row.image_id, seen)
            self.captions += len(row.captions)
            yield row

    def _converted(
        self, convert: Callable[[Encoded], Converted], positions: dict[int, int]
    ) -> list[ExportRow[Converted]]:
        """`positions` has that of each row, by the row's number."""
        rows, records = [], self.store.read_full(list(positions.values()))
        for number, (header, stored, extra) in zip(positions, records, strict=True):
            with self.store.decoding(header):
                image = convert(stored)
            extra = with_row_names(extra, self._row_names)
            columns = column_values(self.store, header, image_file) if self.columns else {}
            fields = header.image_id, header.captions, extra, header.format
            rows.append(ExportRow(number, *fields, image, columns))
        return rows

    def _check_id(self, image_id: ImageId, seen: set[ImageId]) -> None:
        """Nothing makes the ids of VirTex's files unique, or of one type."""
        if image_id in seen or type(image_id) is not type(next(iter(seen), image_id)):
            raise CaptionDBError(
                f"{self.store.name}: image_id {image_id!r} repeats, or is of another type than the "
                "ids before it. Pack the file with --id-column @position, and export that."
            )
        seen.add(image_id)

    def _shown(self, values: Iterable[Any], label: str) -> Iterable[Any]:
        bar: Iterable[Any] = self._running.enter_context(progress_bar(label, len(self), values))
        return bar


def image_file(image: Encoded) -> ImageFile:
    """The stored file where it will do, and otherwise the same pixels as PNG.

    A file packed with `exif=False` still has its orientation tag, which other programs would obey.
    """
    image = as_file(image)
    format = image.format
    if format.codec in _SUFFIXES:
        data = bytes(image.file)
        if format.codec == "jpeg":
            return ImageFile("jpg", _unturned_jpeg(data) if format.orientation == 1 else data)
        if format.orientation != 1 or not _asks_for_a_turn(data, image):
            return ImageFile(_SUFFIXES[format.codec], data)
    settings = ImageSettings(codec="png", max_pixels=format.height * format.width)
    return ImageFile("png", bytes(encode(decode(image), settings).file), converted=True)


def _asks_for_a_turn(data: bytes, image: Encoded) -> bool:
    if image.format.codec == "png" and not png.may_turn(data):
        return False
    return orientation_of(open_image(data, image.format.height * image.format.width)) != 1


def _unturned_jpeg(data: bytes) -> bytes:
    """The same picture data and metadata, with an orientation of 1."""
    jpeg = markers.read_header(data)
    segments = []
    for marker, body in jpeg.segments:
        if marker == markers.EXIF:  # XMP has the same marker.
            for turn, upright in _TURNS:
                body = turn.sub(upright, body)
            if body.startswith(b"Exif\0") and orientation_of(body) != 1:
                continue  # Its tag is spelled in some other way.
        segments.append(markers.Segment(marker, body))
    if segments == jpeg.segments:
        return data
    return bytes(replace(jpeg, segments=segments)) + data[jpeg.scan_start :]


def is_reserved(name: str) -> bool:
    return name == CONVERSATIONS or bool(
        _MEANINGFUL.fullmatch(re.sub(r"[\W_]+", "", name.casefold()))
    )


def divided(
    extra: dict[str, Any], stands_alone: Callable[[str], bool]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that go under their own names, and those that go inside one named `extra`."""
    outer = {name: value for name, value in extra.items() if stands_alone(name)}
    return outer, {name: value for name, value in extra.items() if name not in outer}


def json_text(value: Any) -> str:
    """In ASCII, which reads the same under every locale."""
    return json.dumps(value, separators=(",", ":"))
