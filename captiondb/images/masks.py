"""Pictures whose values are labels: stored, decoded and resized without changing any."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from captiondb.errors import BadImage
from captiondb.images import lossless, png
from captiondb.images.decode import decode_stored, orientation_of
from captiondb.images.encoded import ORIENTATIONS, TILED_PNG, Encoded, ImageFormat
from captiondb.images.pillow import open_image
from captiondb.images.resize import HIGH, LOW, START, STEP, Window

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_INVERSE_TURN = {6: 8, 8: 6}


def is_crossed(picture: ImageFormat, image: ImageFormat) -> bool:
    """Whether one is portrait and the other landscape."""
    return (picture.height - picture.width) * (image.height - image.width) < 0


def turned_with(
    picture: ImageFormat, image: ImageFormat, orientation: int, said: str | None
) -> ImageFormat | None:
    """The format that makes a picture upright, beside an image whose file had this orientation.

    A picture with no orientation of its own may be upright, or lie as the pixels in that file do.
    After a quarter turn their shapes tell which, and otherwise only what the user has `said`. None
    means that nothing does.
    """
    if picture.orientation != 1 or orientation == 1:
        return picture
    is_sideways = ORIENTATIONS[orientation][2]
    if is_sideways and picture.height != picture.width and image.height != image.width:
        said = "stored" if is_crossed(picture, image) else "upright"
    if said != "stored":
        return picture if said else None
    height, width = picture[2:0:-1] if is_sideways else picture[1:3]
    return picture._replace(height=height, width=width, orientation=orientation)


def lossless_file(picture: Image.Image, compress_level: int = 6) -> bytes:
    """The picture in its own mode, with its EXIF orientation."""
    file, exif = io.BytesIO(), Image.Exif()
    picture.load()
    if (orientation := orientation_of(picture)) != 1:
        exif[0x0112] = orientation
    picture.save(
        file,
        "PNG" if picture.mode in _PNG_MODES else "TIFF",
        exif=exif,
        compress_level=compress_level,
    )
    return file.getvalue()


def mask_values(image: Encoded) -> NDArray[Any]:
    """Upright, in the file's own channels and depth. A palette gives its indices."""
    format = image.format
    values = _top_left(image, *format.stored_size)
    values = values[..., 0] if values.ndim == 3 and values.shape[2] == 1 else values
    return np.ascontiguousarray(_turned(values, format.orientation), _native(values))


def _native(values: NDArray[Any]) -> Any:
    return np.uint8 if values.dtype == bool else values.dtype.newbyteorder("=")


def _top_left(image: Encoded, height: int, width: int) -> NDArray[Any]:
    """At least so many rows and columns, as they are stored."""
    format = image.format
    if format.codec == "raw":
        return decode_stored(image)
    if format.codec == TILED_PNG:
        channels, planes = (
            lossless.png_details(image.data)[0],
            lossless.top_left(image, height, width),
        )
        planes = np.append(planes, np.full_like(planes[:1], 255), 0) if channels == 4 else planes
        return planes[:channels].transpose(1, 2, 0)
    if format.codec == "png":
        found = png.top_left(image.file, format.stored_size, height, width)
        if found is not None:
            return found
    picture = open_image(image.file, format.height * format.width)
    try:
        before = orientation_of(picture) if picture.format == "TIFF" else 1
        values = np.array(picture)
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadImage(f"damaged {picture.format or 'image'}: {error}") from None
    if before != 1 and orientation_of(picture) == 1:  # Pillow turns a TIFF as it loads it.
        values = _turned(values, _INVERSE_TURN.get(before, before))
    if values.shape[:2] != format.stored_size:
        raise BadImage(f"it has {picture.width} x {picture.height} pixels")
    return values


def _turned(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    mirror_y, mirror_x, transposed = ORIENTATIONS[orientation]
    values = values[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
    return values.swapaxes(0, 1) if transposed else values


def cropped_mask(image: Encoded, window: Window, target: list[int], flip: bool) -> NDArray[Any]:
    """Channels first: the value under each output pixel's centre, and 0 beyond the mask."""
    format = image.format
    needed = window[:, HIGH].astype(int).tolist() if format.orientation == 1 else format.stored_size
    values = _turned(np.atleast_3d(_top_left(image, *needed)), format.orientation)
    for axis, (edges, count) in enumerate(zip(window.tolist(), target, strict=True)):
        centres = edges[START] + (np.arange(count) + 0.5) * edges[STEP]
        centres = centres[::-1] if flip and axis else centres
        values = values.take(centres.clip(edges[LOW], edges[HIGH] - 1).astype(np.int64), axis)
        values.swapaxes(0, axis)[(centres < 0) | (centres >= format[1 + axis])] = 0
    return np.ascontiguousarray(values.transpose(2, 0, 1), _native(values))
