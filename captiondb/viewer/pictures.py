"""Stored images as pictures for a browser.

Each is decoded here, never by the browser, so that it shows what a reader gives whatever its codec,
colours or orientation.
"""

import base64
import io
from collections.abc import Sequence

from PIL import Image

from captiondb.images.decode import decode_stored
from captiondb.images.encoded import Encoded, Pixels, upright
from captiondb.store.base import DamagedRecord, Head, Store
from captiondb.viewer.reading import read_each

_LEAST_SIDE = 64  # Below it, the decoder's scale cannot be asked for by size.


def previews(store: Store, positions: Sequence[int], side: int) -> list[str | DamagedRecord]:
    """JPEGs that fit a square of `side` pixels, as `data:` URLs."""
    return [
        stored if isinstance(stored, DamagedRecord) else _preview(store, *stored, side)
        for stored in read_each(store, store.with_images, positions)
    ]


def whole_png(store: Store, position: int) -> bytes:
    """Exactly the pixels that a reader gives."""
    [(head, image)] = store.with_images([position])
    return png(_decoded(store, head, image, 1))


def png(pixels: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def data_url(format: str, content: bytes) -> str:
    return f"data:image/{format};base64,{base64.b64encode(content).decode()}"


def _preview(store: Store, head: Head, image: Encoded, side: int) -> str | DamagedRecord:
    short, long = sorted((head.form.height, head.form.width))
    shrink = 8 if head.form.codec == "jpeg" else 1
    while shrink > 1 and (long < side * shrink or short < _LEAST_SIDE):
        shrink //= 2
    try:
        picture = Image.fromarray(_decoded(store, head, image, shrink))
    except DamagedRecord as error:
        return error
    picture.thumbnail((side, side), Image.Resampling.BILINEAR)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=88, subsampling="4:4:4")
    return data_url("jpeg", file.getvalue())


def _decoded(store: Store, head: Head, image: Encoded, shrink: int) -> Pixels:
    with store.decoding(head):
        return upright(decode_stored(image, shrink), head.form.orientation)
