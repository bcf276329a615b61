"""Whole images to 8-bit RGB."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from captiondb.errors import BadImage
from captiondb.images import lossless, png
from captiondb.images.encoded import TILED_PNG, Bytes, Encoded, Pixels, upright
from captiondb.images.jpeg import markers
from captiondb.images.jpeg.decoder import decode_box
from captiondb.images.pillow import open_image, read_exif
from captiondb.runtime.native import INT, array, kernel

ORIENTATION_TAG = 0x0112
_BITS_TAG, _PHOTOMETRIC_TAG, _SAMPLE_FORMAT_TAG = 258, 262, 339  # of a TIFF
_WHITE_IS_ZERO, _SIGNED = 0, 2
_INVERSE_TURN = {6: 8, 8: 6}


def decode(image: Encoded) -> Pixels:
    """The upright picture, in writable memory of its own."""
    pixels = upright(decode_stored(image), image.format.orientation)
    return pixels if pixels.flags.writeable else pixels.copy()


def decode_stored(image: Encoded, shrink: int = 1) -> Pixels:
    """The picture before it is turned upright. Only a JPEG can shrink: by 2, 4 or 8."""
    height, width = image.format.stored_size
    if image.format.codec == "raw":
        if len(image.data) != height * width * 3:
            raise BadImage(f"{len(image.data)} bytes are not {width} x {height} pixels")
        return np.frombuffer(image.data, np.uint8).reshape(height, width, 3)
    if image.format.codec == TILED_PNG:
        import cv2  # Many times quicker than NumPy at interleaving bytes.

        return np.asarray(cv2.merge(list(lossless.top_left(image, height, width))))
    read_plain = _PLAIN_READERS.get(image.format.codec)
    if read_plain and (plain := read_plain(image.data, (height, width))) is not None:
        return plain
    if image.format.tiles:
        try:
            data = np.frombuffer(image.data, np.uint8)
            pixels = _decode_tiled(data, image.format.tiles, height, width, shrink)
        except ValueError as error:
            raise BadImage(f"damaged JPEG: {error}") from None
        if len(pixels):
            return pixels
    is_lossless = image.format.codec == "jpeg" and markers.read_header(image.file).lossless
    if image.format.codec == "jpeg" and not is_lossless and turbo_reads(image.file, height, width):
        return _decode_with_turbo(image.file, height, width, shrink)
    picture = open_image(image.file, height * width)
    if picture.height * picture.width != height * width:
        raise BadImage(f"it has {picture.width} x {picture.height} pixels, not {width} x {height}")
    if is_lossless:
        return np.asarray(Image.fromarray(load_rgb(picture)[0]).reduce(shrink))
    if shrink > 1 and image.format.codec == "jpeg":
        picture.draft(None, (max(width // shrink, 1), max(height // shrink, 1)))
    return load_rgb(picture)[0]


@kernel(array("uint8"), INT, INT, INT, INT)
def _decode_tiled(data: Pixels, index_length: int, height: int, width: int, shrink: int) -> Pixels:
    box = 0, -(-height // shrink), 0, -(-width // shrink)
    return decode_box(data, index_length, (height, width), box, shrink, False)[0]


def plain_webp(data: Bytes, size: tuple[int, int]) -> Pixels | None:
    """One that has no alpha and one frame. Pillow is slower, as it goes through RGBA."""
    import cv2

    start = bytes(data[:25]).ljust(25, b"\xff")
    has_more = {b"VP8 ": 0, b"VP8X": start[20] & 0x12, b"VP8L": start[24] & 0x10}
    if has_more.get(start[12:16], True):
        return None
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None or pixels.shape != (*size, 3):
        return None
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels))


_PLAIN_READERS: dict[str, Callable[[Bytes, tuple[int, int]], Pixels | None]] = {
    "png": png.plain_rgb,
    "webp": plain_webp,
}


def turbo_reads(data: Bytes, height: int, width: int) -> bool:
    """simplejpeg refuses unusual sampling and odd headers, and converts CMYK less exactly."""
    try:
        *size, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return False
    return size == [height, width] and colours not in ("CMYK", "YCCK")


def _decode_with_turbo(data: Bytes, height: int, width: int, shrink: int) -> Pixels:
    least = (-(-height // shrink), -(-width // shrink)) if shrink > 1 else (0, 0)
    try:
        # Packing checked it strictly. Only harmless warnings are left.
        pixels: Pixels = simplejpeg.decode_jpeg(
            data, min_height=least[0], min_width=least[1], strict=False
        )
    except ValueError as error:
        raise BadImage(f"damaged JPEG: {error}") from None
    return pixels


def orientation_of(source: Image.Image | bytes) -> int:
    """The EXIF orientation of a picture or an EXIF block; 1 if it has none that can be read."""
    try:
        exif = read_exif(source) if isinstance(source, bytes) else source.getexif()
        value = exif.get(ORIENTATION_TAG)
    except Exception:  # Broken metadata is no reason to lose the picture.
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def load_rgb(picture: Image.Image) -> tuple[Pixels, int]:
    """The first frame as stored, with any transparency over white, and its EXIF orientation."""
    try:
        before = orientation_of(picture) if picture.format == "TIFF" else 1
        pixels = _rgb(picture)
    except Exception as error:
        kind = "truncated" if "truncated" in str(error).lower() else "damaged"
        raise BadImage(f"{kind} {picture.format or 'image'}: {error}") from None
    if before != 1 and orientation_of(picture) == 1:  # Pillow turns a TIFF as it loads it.
        return upright(pixels, _INVERSE_TURN.get(before, before)), before
    return pixels, orientation_of(picture)


def _rgb(picture: Image.Image) -> Pixels:
    keyed = _keyed_pixels(picture)
    picture.load()
    if picture.mode.startswith(("I", "F")):
        return _deep_grey(picture)
    if keyed is not None:
        return np.where(keyed[..., None], np.uint8(255), np.asarray(picture.convert("RGB")))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))


def _keyed_pixels(picture: Any) -> NDArray[np.bool_] | None:
    """Where a PNG has its transparent colour, at the depths for which Pillow gets that wrong.

    Pillow brings the samples to 8 bits, but not the colour that they are compared with.
    """
    colour = picture.info.get("transparency")
    if picture.format != "PNG" or colour is None or not picture.tile:
        return None
    layout = picture.tile[0].args
    if layout in ("L;2", "L;4"):
        top = (1 << int(layout[-1])) - 1
        return np.asarray(np.asarray(picture) == (colour & top) * 255 // top)
    if layout != "RGB;16B":
        return None
    picture.fp.seek(0)
    low_bytes: Any = open_image(picture.fp.read(), picture.height * picture.width)
    low_bytes.tile = [low_bytes.tile[0]._replace(args="RGB;16L")]
    samples = np.asarray(picture).astype(np.uint16) << 8 | np.asarray(low_bytes)
    return np.asarray((samples == colour).all(axis=2))


def _deep_grey(picture: Image.Image) -> Pixels:
    """Pillow leaves these as they are stored, and its own conversion clips them at 255."""
    values, tags = np.asarray(picture), getattr(picture, "tag_v2", {})
    if picture.mode == "F":
        values = np.nan_to_num(values)
        grey = np.rint(values * 255 if values.max() <= 1 else values)
    else:
        grey = _high_byte(values, picture.format, tags)
    grey = grey.clip(0, 255).astype(np.uint8)
    if tags.get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in picture.info:
        grey[values == picture.info["transparency"]] = 255
    return np.repeat(grey[..., None], 3, axis=2)


def _high_byte(values: NDArray[Any], format: str | None, tags: Mapping[int, Any]) -> NDArray[Any]:
    """The top eight bits, of those that the file has for a sample that is not negative."""
    bits, is_signed = 8 * values.itemsize, values.dtype.kind == "i"
    if tags:
        bits, is_signed = tags[_BITS_TAG][0], tags.get(_SAMPLE_FORMAT_TAG) == (_SIGNED,)
    elif format == "PPM":
        bits, is_signed = 16, False
    if bits == 32:
        values = values if is_signed else values.view(np.uint32)  # Pillow has only the signed type.
        # Programs save 8 and 16 bits in this depth too, as it is their type for whole numbers.
        for fewer in (8, 16):
            if values.max() < 1 << fewer:
                return np.asarray(values >> (fewer - 8))
    return np.asarray(values >> (bits - is_signed - 8))
