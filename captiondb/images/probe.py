"""Finding out what an image file is, and proving it whole, before it is stored."""

import re
from typing import NamedTuple

import simplejpeg

from captiondb.errors import BadImage
from captiondb.images import jpeg, tiles
from captiondb.images.decode import decode_stored, load_rgb, open_image, orientation_of
from captiondb.images.encoded import ORIENTATIONS, Encoded, Form, Pixels, upright

_STRAY_AT_END = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


class Probed(NamedTuple):
    plain: Encoded  # the file as it came
    tiled: Encoded | None = None
    pixels: Pixels | None = None  # as stored, where checking the file meant decoding it

    def upright_pixels(self) -> Pixels:
        pixels = decode_stored(self.plain) if self.pixels is None else self.pixels
        return upright(pixels, self.plain.form.orientation)


def probe(data: bytes, *, exif: bool, max_pixels: int) -> Probed:
    """Raises `BadImage` for a file that is empty, truncated, damaged or too large."""
    if not data:
        raise BadImage("empty file")
    if data.startswith(jpeg.SOI):
        return _probe_jpeg(data, exif, max_pixels)
    picture = open_image(data)
    check_size(picture.height, picture.width, max_pixels)
    if picture.format == "PNG":
        _check_png(data)
    pixels, orientation = load_rgb(picture)
    height, width, _ = pixels.shape
    form = _form(str(picture.format).lower(), height, width, orientation if exif else 1)
    return Probed(Encoded(form, data), pixels=pixels)


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width == 0:
        raise BadImage(f"empty image: {width} x {height} pixels")
    if height * width > max_pixels:
        raise BadImage(
            f"too large: {width} x {height} is over {max_pixels:,} pixels; raise --max-pixels"
        )


def _form(codec: str, height: int, width: int, orientation: int) -> Form:
    size = (width, height) if ORIENTATIONS[orientation][2] else (height, width)
    return Form(codec, *size, size, orientation)


def _check_png(data: bytes) -> None:
    """Decoding alone does not look at the picture data's checksums."""
    try:
        open_image(data).verify()
    except Exception as error:
        kind = "damaged" if b"IEND" in data else "truncated"
        raise BadImage(f"{kind} PNG: {error}") from None


def _probe_jpeg(data: bytes, exif: bool, max_pixels: int) -> Probed:
    header = jpeg.read_header(data)
    check_size(header.height, header.width, max_pixels)
    blocks = [body for body in header.bodies(jpeg.EXIF) if body.startswith(b"Exif\0")]
    orientation = orientation_of(blocks[0]) if exif and blocks else 1
    form = _form("jpeg", header.height, header.width, orientation)
    plain = Encoded(form, data)

    if parts := tiles.tile(data, header):  # Tiling checks every block.
        tiled = Encoded(form._replace(tiles=len(parts[1])), b"".join(parts))
        if _decodes_a_tile(tiled) and _turbo_accepts(data):
            return Probed(plain, tiled)
    if data.find(jpeg.EOI, header.scan_start) < 0:
        raise BadImage("truncated JPEG: it ends before the picture does")
    if _turbo_accepts(data):
        _decode_strictly(bytes(header) + data[header.scan_start :])
        return Probed(plain)
    return Probed(plain, pixels=load_rgb(open_image(data))[0])


def _decodes_a_tile(image: Encoded) -> bool:
    """Tiling reads no quantisation table, so the decoder has to accept the header too."""
    try:
        simplejpeg.decode_jpeg(tiles.cut(image, (0, 1, 0, 1), 1)[0])
    except (ValueError, BadImage):
        return False
    return True


def _turbo_accepts(data: bytes) -> bool:
    try:
        simplejpeg.decode_jpeg_header(data, strict=False)
    except (ValueError, KeyError):
        return False
    return True


def _decode_strictly(data: bytes) -> None:
    try:
        simplejpeg.decode_jpeg(data, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        # Zeros before the last marker are padding. Other bytes may be the end of a damaged scan.
        stray = _STRAY_AT_END.search(str(error))
        if not (stray and bytes(int(stray[1])) + jpeg.EOI in data):
            raise BadImage(f"damaged JPEG: {error}") from None
