"""Finding out what an image file is, and proving it whole, before it is stored."""

import re
from contextlib import suppress
from typing import NamedTuple

import simplejpeg

from captiondb.errors import BadImage
from captiondb.images import png
from captiondb.images.decode import decode_stored, load_rgb, orientation_of, plain_webp, turbo_reads
from captiondb.images.encoded import ORIENTATIONS, Encoded, ImageFormat, Pixels, upright
from captiondb.images.jpeg import markers, progressive, tiles
from captiondb.images.pillow import check_size, open_image

_STRAY = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_FEW_BYTES = 4
_OWN_COLOURS = {1: "GRAY", 4: "CMYK"}  # libjpeg converts no colours of a lossless JPEG.
_MOST_HEADERS = 64
_accepted_headers: set[bytes] = set()


class Probed(NamedTuple):
    """A file that is known to be a whole image, and what checking it has yielded."""

    plain: Encoded  # the file as it came
    tiled: Encoded | None = None
    pixels: Pixels | None = None  # as stored, where checking the file meant decoding it

    def upright_pixels(self) -> Pixels:
        pixels = decode_stored(self.plain) if self.pixels is None else self.pixels
        return upright(pixels, self.plain.format.orientation)


def probe(data: bytes, *, exif: bool, max_pixels: int, recode: bool = False) -> Probed:
    """Raises `BadImage` for a file that is empty, truncated, damaged or too large.

    With `recode`, a JPEG of several scans gets tiles too, as a file of one scan.
    """
    if not data:
        raise BadImage("empty file")
    if data.startswith(markers.SOI):
        return _probe_jpeg(data, exif, max_pixels, recode)
    picture = open_image(data, max_pixels)
    if picture.format == "PNG":
        _check_png(data, max_pixels)
        with suppress(BadImage):  # The slower way says better what is wrong.
            size = picture.height, picture.width
            if not png.may_turn(data) and (plain := png.plain_rgb(data, size)) is not None:
                return Probed(Encoded(_format("png", *size, 1), data), pixels=plain)
        png.check_rows(data)
    plain = plain_webp(data, (picture.height, picture.width)) if picture.format == "WEBP" else None
    pixels, orientation = load_rgb(picture) if plain is None else (plain, orientation_of(picture))
    height, width, _ = pixels.shape
    format = _format(str(picture.format).lower(), height, width, orientation if exif else 1)
    return Probed(Encoded(format, data), pixels=pixels)


def _format(codec: str, height: int, width: int, orientation: int) -> ImageFormat:
    size = (width, height) if ORIENTATIONS[orientation][2] else (height, width)
    return ImageFormat(codec, *size, size, orientation)


def _check_png(data: bytes, max_pixels: int) -> None:
    """Decoding alone does not look at the picture data's checksums."""
    try:
        open_image(data, max_pixels).verify()
    except Exception as error:
        kind = "damaged" if b"IEND" in data else "truncated"
        raise BadImage(f"{kind} PNG: {error}") from None


def jpeg_orientation(header: markers.JpegHeader) -> int:
    blocks = [body for body in header.bodies(markers.EXIF) if body.startswith(b"Exif\0")]
    return orientation_of(blocks[0]) if blocks else 1


def _probe_jpeg(data: bytes, exif: bool, max_pixels: int, recode: bool = False) -> Probed:
    header = markers.read_header(data)
    markers.check_supported(header)
    check_size(header.height, header.width, max_pixels)
    format = _format("jpeg", header.height, header.width, jpeg_orientation(header) if exif else 1)
    plain = Encoded(format, data)
    if recode and header.scan is None and (recoded := progressive.as_one_scan(data, header)):
        with suppress(BadImage):  # Then the file itself is judged.
            if (found := _probe_jpeg(recoded, exif, max_pixels)).tiled:
                return found._replace(plain=plain)
    tiled = None
    if parts := tiles.tile(data, header):  # Tiling checks every block.
        tiled = Encoded(format._replace(tiles=len(parts.tile_index)), parts.jpeg + parts.tile_index)
        flawless = markers.has_one_scan(data, header) and _decodes(header, parts.first_mcu)
        tiled = tiled if flawless else None
    else:
        flawless = _check_scans(data, header)
    if flawless and not header.lossless and turbo_reads(data, header.height, header.width):
        return Probed(plain, tiled)
    # After a harmless warning simplejpeg reports no error, however grave. Pillow does.
    return Probed(plain, tiled, load_rgb(open_image(data, max_pixels))[0])


def _decodes(header: markers.JpegHeader, first_mcu: bytes) -> bool:
    """Tiling reads no quantisation table, so the decoder has to accept the header too.

    Most pictures of a dataset have one of a few headers, apart from their sizes.
    """
    assert header.scan is not None
    if (sizeless := first_mcu[: len(header.scan.header)]) not in _accepted_headers:
        try:
            simplejpeg.decode_jpeg(first_mcu, strict=True)
        except ValueError:
            return False
        if len(_accepted_headers) < _MOST_HEADERS:
            _accepted_headers.add(sizeless)
    return True


def _check_scans(data: bytes, header: markers.JpegHeader) -> bool:
    """Have libjpeg read a JPEG that has no tiles. False if it did not get to the end."""
    # With Huffman coding a block takes at least a bit, and stands for at most 32 x 32 pixels.
    too_short = header.huffman_coded and header.height * header.width > 8 * 1024 * len(data)
    if too_short or data.find(markers.EOI, header.scan_start) < 0:
        raise BadImage("truncated JPEG: it ends before the picture does")
    # Only the first warning is told, so the header must give no cause for one.
    data = markers.bare_header(header) + data[header.scan_start :]
    try:
        simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return False  # Its sampling is unusual, and only Pillow can tell.
    try:
        if header.lossless:
            colours = _OWN_COLOURS.get(header.components, "RGB")
            simplejpeg.decode_jpeg(data, colorspace=colours, strict=True)
        else:
            simplejpeg.decode_jpeg(data, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if not _is_padding(str(error), data):
            raise BadImage(f"damaged JPEG: {error}") from None
        return False
    return True


def _is_padding(warning: str, data: bytes) -> bool:
    """Encoders leave a few bytes, or zeros, before a marker. More is the end of a damaged scan."""
    stray = _STRAY.search(warning)
    if stray is None:
        return False
    count, marker = int(stray[1]), bytes.fromhex(f"ff{stray[2]}")
    return count <= _FEW_BYTES or bytes(count) + marker in data
