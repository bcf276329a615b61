"""Records and their pictures, read so that a damaged one takes its own place and spoils no other.

Each image is decoded here, never by the browser, so that it shows what a reader gives whatever its
codec, colours or orientation.
"""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image

from captiondb.columns.joined import columns_of
from captiondb.fs.retries import Unreachable
from captiondb.images.decode import decode_stored
from captiondb.images.encoded import Encoded, Pixels, upright
from captiondb.runtime.native import Ints
from captiondb.sampling.wrapping import unwrapped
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
from captiondb.store.read.packed import PackedStore
from captiondb.store.read.unpickling import Texts, load_captions

_LEAST_SIDE = 64  # Below it, the decoder's scale cannot be asked for by size.


def read_each(
    store: Store,
    read: Callable[[Any], Sequence[Value]],
    keys: Sequence[int],
    positions: Sequence[int] | None = None,
) -> list[Value | DamagedRecord]:
    """The records of a shard that is lost, or that its server fails to give, count as damaged too.

    `positions` are the keys', if those differ.
    """
    positions = keys if positions is None else positions
    try:
        return each_or_damage(read, keys)
    except (LostShard, Unreachable) as error:
        failure = error
    if isinstance(failure, Unreachable) and sum(len(_counts(one)) for one in files_of(store)) == 1:
        raise failure
    groups = _by_shards(store, positions)
    found: dict[int, Value | DamagedRecord] = {}
    for own in groups:
        if len(groups) > 1:
            values = read_each(store, read, [keys[n] for n in own], [positions[n] for n in own])
        else:
            values = [_lost(store, position, failure) for position in positions]
        found.update(zip(own, values, strict=True))
    return [found[number] for number in range(len(keys))]


def _lost(store: Store, position: int, failure: LostShard | Unreachable) -> DamagedRecord:
    reason = failure.reason if isinstance(failure, LostShard) else "its server fails to give it"
    damage = store.damaged(position, reason)
    damage.__cause__ = failure
    return damage


def _by_shards(store: Store, positions: Sequence[int]) -> list[list[int]]:
    """The numbers of those that lie in the same shard of the dataset, and of each joined file."""
    dataset, below = unwrapped(store, np.array(positions, np.int64))
    places = [([dataset], below)]
    places += [
        (one.placement.parts, one.placement.rows[below]) for one in columns_of(store).values()
    ]
    shards = [
        np.cumsum([count for file in files for count in _counts(file)]).searchsorted(rows, "right")
        for files, rows in places
    ]
    groups = defaultdict(list)
    for number, own in enumerate(np.transpose(shards).tolist()):
        groups[tuple(own)].append(number)
    return list(groups.values())


def _counts(file: Store) -> list[int]:
    """Of the records in each shard."""
    if isinstance(file, PackedStore):
        return [shard.count for shard in file.manifest.shards]
    return [file.count]


def files_of(store: Store) -> list[Store]:
    """The dataset, and then whatever is joined to it."""
    parts = (part for column in columns_of(store).values() for part in column.placement.parts)
    return [unwrapped(store, np.empty(0, np.int64))[0], *dict.fromkeys(parts)]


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
    with suppress(InvalidRecord, LostShard, Unreachable):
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
