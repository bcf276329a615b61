"""Records and their pictures, read so that a damaged one takes its own place and spoils no other.

Each image is decoded here, never by the browser, so that it shows what a reader gives whatever its
codec, colours or orientation.
"""

import base64
import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from PIL import Image

from captiondb.images.decode import decode_stored
from captiondb.images.encoded import Encoded, Pixels, upright
from captiondb.runtime.native import Ints
from captiondb.store.base import (
    DamagedRecord,
    ImageId,
    LostShard,
    Record,
    RecordHeader,
    Store,
    Value,
    each_or_damage,
)
from captiondb.store.pickles import InvalidRecord
from captiondb.store.read.captions import Texts, load_captions

_LEAST_SIDE = 64  # Below it, the decoder's scale cannot be asked for by size.


def read_each(
    store: Store,
    read: Callable[[Any], Sequence[Value]],
    keys: Sequence[int],
    positions: Sequence[int] | None = None,
) -> list[Value | DamagedRecord]:
    """A lost shard's records count as damaged too. `positions` are the keys', if those differ."""
    try:
        return each_or_damage(read, keys)
    except LostShard as error:
        lost, reason = error.positions, error.reason
        positions = keys if positions is None else positions
        rest = [(key, at) for key, at in zip(keys, positions, strict=True) if at not in lost]
        if len(rest) == len(keys):
            raise
    others = iter(read_each(store, read, [key for key, _ in rest], [at for _, at in rest]))
    return [store.damaged(at, reason) if at in lost else next(others) for at in positions]


def without_images(
    store: Store, positions: Sequence[int]
) -> list[Record | RecordHeader | DamagedRecord]:
    """A header stands for a record whose extra fields alone are damaged."""
    records = read_each(store, store.records, positions)
    failed = [positions[i] for i, one in enumerate(records) if isinstance(one, DamagedRecord)]
    headers = iter(read_each(store, partial(store.headers, images=False), failed))
    return [next(headers) if isinstance(one, DamagedRecord) else one for one in records]


def ids_and_captions(
    store: Store, positions: range
) -> tuple[Sequence[ImageId | None], Texts, Sequence[int] | Ints]:
    """The ids, all captions, and how many each record has: None and 0 if it cannot be read."""
    with suppress(InvalidRecord, LostShard):
        if payloads := store.record_payloads(positions):
            return load_captions(payloads)
    found = read_each(store, store.captions, positions)
    pairs = [(None, []) if isinstance(one, DamagedRecord) else one for one in found]
    ids, captions = zip(*pairs, strict=True)
    return ids, Texts.of(chain.from_iterable(captions)), list(map(len, captions))


def previews(store: Store, positions: Sequence[int], side: int) -> list[str | DamagedRecord]:
    """JPEGs that fit a square of `side` pixels, as `data:` URLs."""
    return [
        stored if isinstance(stored, DamagedRecord) else _preview(store, *stored, side)
        for stored in read_each(store, store.with_images, positions)
    ]


def whole_png(store: Store, position: int) -> bytes:
    """Exactly the pixels that a reader gives."""
    [(header, image)] = store.with_images([position])
    return png(_decoded(store, header, image, 1))


def png(pixels: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def data_url(format: str, content: bytes) -> str:
    return f"data:image/{format};base64,{base64.b64encode(content).decode()}"


def _preview(store: Store, header: RecordHeader, image: Encoded, side: int) -> str | DamagedRecord:
    short, long = sorted((header.format.height, header.format.width))
    shrink = 8 if header.format.codec == "jpeg" else 1
    while shrink > 1 and (long < side * shrink or short < _LEAST_SIDE):
        shrink //= 2
    try:
        picture = Image.fromarray(_decoded(store, header, image, shrink))
    except DamagedRecord as error:
        return error
    picture.thumbnail((side, side), Image.Resampling.BILINEAR)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=88, subsampling="4:4:4")
    return data_url("jpeg", file.getvalue())


def _decoded(store: Store, header: RecordHeader, image: Encoded, shrink: int) -> Pixels:
    with store.decoding(header):
        return upright(decode_stored(image, shrink), header.format.orientation)
