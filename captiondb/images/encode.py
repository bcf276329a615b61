"""From an image as users have it to an image as it is stored."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from captiondb.errors import BadImage, UsageError
from captiondb.fs.path import stop_if_transient
from captiondb.images import lossless, png
from captiondb.images.decode import decode, load_rgb
from captiondb.images.encoded import TILED_PNG, Encoded, ImageFormat, Pixels, upright
from captiondb.images.jpeg import markers, tiles
from captiondb.images.masks import lossless_file, mask_values
from captiondb.images.pillow import check_size, open_image
from captiondb.images.probe import probe
from captiondb.images.resize import resized
from captiondb.images.settings import ImageSettings
from captiondb.runtime.arguments import check_unmasked

TURNED = "exif_orientation"  # the extra field of an image that was turned upright for good

_MOST_GROWTH = 1.25  # of a PNG that is tiled. Photographs shrink, and drawings may grow much.
_LIKE_A_PHOTOGRAPH = 5  # A picture that compresses by no more than this needs no comparing.
_LONGEST_SIDE = {"jpeg": 65_500, "webp": 16_383, "png": 1_000_000}
# One that holds exact RGB pixels and nothing else: no alpha, and no chunk of metadata.
_LOSSLESS_WEBP = re.compile(rb"RIFF.{4}WEBPVP8L.{8}[\0-\x0f]", re.DOTALL)


def encode(image: Any, settings: ImageSettings) -> Encoded:
    """`image` is a path, encoded bytes, an array, a PIL image or an image already stored.

    Raises `BadImage` if it is missing or damaged, and `TypeError` or `UsageError` for a
    value that is no image.
    """
    return _encode(image, settings)[0]


def encode_with_fields(image: Any, settings: ImageSettings) -> tuple[Encoded, dict[str, int]]:
    """`encode`, and the extra fields that its record needs.

    An image that is encoded again is stored upright. Its record keeps the orientation that it had,
    since a mask of it may still lie that way.
    """
    encoded, orientation = _encode(image, settings)
    return encoded, {} if orientation == encoded.format.orientation else {TURNED: orientation}


def _encode(image: Any, settings: ImageSettings) -> tuple[Encoded, int]:
    if isinstance(image, Encoded):
        return _from_stored(image, settings), image.format.orientation
    if isinstance(image, str | os.PathLike):
        image = read_file(image)
    if not isinstance(image, bytes | bytearray | memoryview):
        picture = _picture(image, settings)
        if not isinstance(picture, Image.Image):
            return _from_pixels(picture, settings), 1
        pixels, orientation = load_rgb(picture)
        image = lossless_file(picture, 1) if _keeps_values(picture, settings) else None
        # A TIFF's own tags may say what its deep values mean, and a new file would lack them.
        if image is None or (picture.format == "TIFF" and not _shows(image, pixels)):
            orientation = orientation if settings.exif else 1
            return _from_pixels(upright(pixels, orientation), settings), orientation

    is_auto = settings.codec == "auto"
    recode = is_auto and not settings.short_edge_size  # Otherwise it may well be resized.
    found = probe(bytes(image), exif=settings.exif, max_pixels=settings.max_pixels, recode=recode)
    format = found.plain.format
    keeps_size = _size(format.height, format.width, settings) == format.original_size
    if format.codec == "ppm":  # It is not compressed, and few programs show it.
        encoded = _from_pixels(found.upright_pixels(), settings)
    elif settings.codec == "copy":
        encoded = found.plain
    elif keeps_size and is_auto:
        is_settled = recode and format.codec == "jpeg"
        encoded = found.tiled or (found.plain if is_settled else _tiled(found.plain, found.pixels))
    elif keeps_size and _is_kept_png(found.plain, settings):
        encoded = found.plain
    else:
        encoded = _from_pixels(found.upright_pixels(), settings)
    return encoded, format.orientation


def _keeps_values(picture: Image.Image, settings: ImageSettings) -> bool:
    """Whether it is to be stored in its own mode. It may be a mask, whose values RGB would lose."""
    size = picture.height, picture.width
    is_exact = settings.codec in ("auto", "copy", "png") and _size(*size, settings) == size
    return is_exact and (len(picture.getbands()) == 1 or picture.mode == "LA")


def _shows(file: bytes, pixels: Pixels) -> bool:
    return np.array_equal(load_rgb(open_image(file, pixels.size))[0], pixels)


def _is_kept_png(image: Encoded, settings: ImageSettings) -> bool:
    is_png = settings.codec == image.format.codec == "png"
    return is_png and _keeps_values(open_image(image.file, settings.max_pixels), settings)


def _from_stored(image: Encoded, settings: ImageSettings) -> Encoded:
    """An image of another dataset keeps its orientation and its original size."""
    format = image.format
    if settings.codec == "copy":
        return image
    size = format.height, format.width
    check_size(*size, settings.max_pixels)
    if settings.codec != "auto" or format.codec == "raw" or _size(*size, settings) != size:
        if settings.codec == "png" and _is_kept_png(plain := as_file(image), settings):
            return plain
        made = _from_pixels(decode(image), settings)
        return Encoded(made.format._replace(original_size=format.original_size), made.data)
    return _tiled(image)


def _tiled(image: Encoded, pixels: Pixels | None = None) -> Encoded:
    """With tiles, if it is of a kind that can have them. `pixels` are its own, if at hand."""
    format, data = image.format, bytes(image.data)
    if format.codec == "jpeg" and not format.tiles:
        area = format.height * format.width
        tiled = probe(data, exif=False, max_pixels=area, recode=True).tiled
        return Encoded(format._replace(tiles=tiled.format.tiles), tiled.data) if tiled else image
    if format.codec == "webp" and _LOSSLESS_WEBP.match(data):
        tiles = lossless.tiled(decode(image) if pixels is None else pixels)
        return _unless_grown(image, Encoded(format._replace(codec=TILED_PNG), tiles))
    if (
        format.codec != "png"
        or format.orientation != 1
        or not (channels := png.plain_channels(data))
    ):
        return image
    if pixels is None or channels == 4:
        pixels = png.plain_rgb(data, format.stored_size)
    if pixels is None:
        return image
    tiles = lossless.tiled(pixels, channels, png.notes(data))
    return _unless_grown(image, Encoded(format._replace(codec=TILED_PNG), tiles))


def _unless_grown(plain: Encoded, tiled: Encoded) -> Encoded:
    return tiled if len(tiled.data) <= _MOST_GROWTH * len(plain.data) else plain


def as_file(image: Encoded) -> Encoded:
    """A PNG's tiles as a PNG again, with its channels and metadata. Any other image as it is."""
    if image.format.codec != TILED_PNG:
        return image
    file = _with_opencv(np.atleast_3d(mask_values(image)), "png")
    notes = lossless.png_details(image.data)[1]
    return Encoded(image.format._replace(codec="png"), png.with_notes(file, notes))


def read_pixels(path: Path) -> Pixels:
    """The picture that packing this file with the default settings would give back."""
    found = probe(read_file(path), exif=True, max_pixels=ImageSettings.max_pixels)
    return np.require(found.upright_pixels(), requirements="W")


def read_file(path: "str | os.PathLike[str]") -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        raise BadImage("missing file") from None
    except (OSError, ValueError) as error:
        stop_if_transient(error, path)
        raise BadImage(f"unreadable file: {getattr(error, 'strerror', error)}") from None


def _picture(image: Any, settings: ImageSettings) -> Pixels | Image.Image:
    """RGB pixels as they are, and anything else as a PIL image."""
    if not isinstance(image, Image.Image):
        array = _array(image)
        check_size(array.shape[0], array.shape[1], settings.max_pixels)
        if array.shape[2] == 3:
            return np.ascontiguousarray(array)
        return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    check_size(image.height, image.width, settings.max_pixels)
    return image


def _array(image: Any) -> Pixels:
    """Height x width x channels, from that, from grey, or from channels first."""
    if not hasattr(image, "__array__"):
        kind = type(image).__name__
        raise TypeError(f"an image is a path, encoded bytes, an array or a PIL image, not {kind}")
    check_unmasked("an image array", image)
    array = np.asarray(image)
    if array.dtype != np.uint8:
        raise UsageError(f"an image array must be uint8, from 0 to 255, not {array.dtype}")
    if array.ndim == 2:
        return array[..., None]
    if array.ndim == 3 and array.shape[2] in (1, 3, 4):
        return array
    if array.ndim == 3 and array.shape[0] in (1, 3, 4):
        return array.transpose(1, 2, 0)
    raise UsageError(f"an image array must be height x width x 3, not {array.shape}")


def _size(height: int, width: int, settings: ImageSettings) -> tuple[int, int]:
    short, wanted = min(height, width), settings.short_edge_size
    if wanted is None or short <= wanted:
        return height, width
    return round(height * wanted / short), round(width * wanted / short)


def _from_pixels(pixels: Pixels, settings: ImageSettings) -> Encoded:
    original = pixels.shape[0], pixels.shape[1]
    size = _size(*original, settings)
    if size != original:
        pixels = resized(pixels, *size)
    codec = settings.codec
    if codec in ("auto", "copy"):
        codec = "png" if size == original else "jpeg"
    format = ImageFormat(codec, *size, original)
    if codec == "raw":
        return Encoded(format, pixels.tobytes())
    if max(size) > _LONGEST_SIDE[codec]:
        raise BadImage(f"too large for {codec}: {size[1]} x {size[0]}; use --codec raw")
    if codec == "png" and settings.codec == "auto":
        tiled = Encoded(format._replace(codec=TILED_PNG), lossless.tiled(pixels))
        if len(tiled.data) * _LIKE_A_PHOTOGRAPH > pixels.size:
            return tiled
        return _unless_grown(Encoded(format, _with_opencv(pixels, codec, settings.quality)), tiled)
    if codec != "jpeg":
        return Encoded(format, _with_opencv(pixels, codec, settings.quality))
    data = simplejpeg.encode_jpeg(pixels, settings.quality, colorsubsampling="420", fastdct=False)
    data, index, _ = tiles.tile(data, markers.read_header(data)) or (data, b"", b"")
    return Encoded(format._replace(tiles=len(index)), data + index)


def _with_opencv(pixels: Pixels, codec: str, quality: int = 0) -> bytes:
    import cv2  # It writes PNG several times faster than Pillow.

    planes = cv2.split(pixels)
    options = [cv2.IMWRITE_WEBP_QUALITY, quality] if codec == "webp" else []
    done, data = cv2.imencode(f".{codec}", cv2.merge([*planes[2::-1], *planes[3:]]), options)
    if not done:
        raise BadImage(f"OpenCV could not write it as {codec}")
    return data.tobytes()
