"""Stored images as files that other programs read as captiondb does."""

import re
from dataclasses import replace
from typing import NamedTuple

from captiondb.images.decode import decode, orientation_of
from captiondb.images.encode import encode
from captiondb.images.encoded import Encoded
from captiondb.images.jpeg import markers
from captiondb.images.pillow import open_image
from captiondb.images.settings import ImageSettings

# By codec. No other text from the dataset file is let into a suffix.
_SUFFIXES = {"jpeg": "jpg"} | {name: name for name in ("png", "webp", "tiff", "bmp", "gif", "avif")}

# An orientation from 2 to 8 in big-endian EXIF, little-endian EXIF and XMP, and how each says 1.
_TURNS = (
    (re.compile(rb"(?<=\x01\x12\0\x03\0\0\0\x01\0)[\x02-\x08]"), b"\x01"),
    (re.compile(rb"(?<=\x12\x01\x03\0\x01\0\0\0)[\x02-\x08]"), b"\x01"),
    (re.compile(rb'(?<=tiff:Orientation=")[2-8]|(?<=tiff:Orientation>)[2-8]'), b"1"),
)
_PNG_TURN_MARKS = (b"eXIf", b"exif", b"tiff:Orientation", b"XML:com.adobe.xmp")


class Picture(NamedTuple):
    suffix: str
    data: bytes
    converted: bool = False  # to PNG


def picture_file(image: Encoded) -> Picture:
    """The stored file where it will do, and otherwise the same pixels as PNG.

    A file packed with `exif=False` still has its orientation tag, which other programs would obey.
    """
    form = image.form
    if form.codec in _SUFFIXES:
        data = bytes(image.file)
        if form.codec == "jpeg":
            return Picture("jpg", _unturned_jpeg(data) if form.orientation == 1 else data)
        if form.orientation != 1 or not _asks_for_a_turn(data, image):
            return Picture(_SUFFIXES[form.codec], data)
    settings = ImageSettings(codec="png", max_pixels=form.height * form.width)
    return Picture("png", bytes(encode(decode(image), settings).file), converted=True)


def _asks_for_a_turn(data: bytes, image: Encoded) -> bool:
    if image.form.codec == "png" and not any(mark in data for mark in _PNG_TURN_MARKS):
        return False  # Pillow would decode the whole picture to look for a tag after it.
    return orientation_of(open_image(data, image.form.height * image.form.width)) != 1


def _unturned_jpeg(data: bytes) -> bytes:
    """The same picture data and metadata, with an orientation of 1."""
    header = markers.read_header(data)
    segments = []
    for marker, body in header.segments:
        if marker == markers.EXIF:  # XMP has the same marker.
            for turn, upright in _TURNS:
                body = turn.sub(upright, body)
            if body.startswith(b"Exif\0") and orientation_of(body) != 1:
                continue  # Its tag is spelled in some other way.
        segments.append(markers.Segment(marker, body))
    if segments == header.segments:
        return data
    return bytes(replace(header, segments=segments)) + data[header.scan_start :]
