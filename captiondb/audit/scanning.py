"""Measuring every record of a store, on threads, in a scan that goes on past damage."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from msgspec.structs import replace

from captiondb.audit.verify import Damage
from captiondb.errors import BadImage
from captiondb.images.encoded import Encoded
from captiondb.runtime.environment import THREAD_BYTES, fitting, usable_cores
from captiondb.store.base import DamagedRecord, Location, RecordHeader, Store, each_or_damage

OnProgress = Callable[[int], object]

_IMAGES_TOGETHER = 64
_PIXELS_TOGETHER = 32_000_000  # Raw ones take three bytes each, in every thread.
_READERS = 4  # Captions are Python's work, so more threads would only wait for each other.


def measure_all(
    store: Store,
    take: Callable[[list[tuple[RecordHeader, Any]]], None],
    measure: Callable[[Encoded], Any] | None,
    progress: OnProgress | None,
) -> list[Damage]:
    """Give `take` the valid records, in order and a few at a time, and return the others.

    Each is a header and what `measure` made of its image. With no `measure`, neither images nor
    extra fields are read.
    """
    threads = fitting(usable_cores(), THREAD_BYTES) if measure else min(usable_cores(), _READERS)
    size = _IMAGES_TOGETHER if measure else None
    damaged: list[Damage] = []
    with closing(store.scan(partial(_read, store, measure), size=size, threads=threads)) as done:
        for valid, unread in done:
            if valid:
                take(valid)
            damaged += unread
            if progress:
                progress(len(valid) + len(unread))
    return damaged


def _read(
    store: Store, measure: Callable[[Encoded], Any] | None, positions: list[int]
) -> tuple[list[tuple[RecordHeader, Any]], list[Damage]]:
    headers, valid, damaged = [], [], []
    read = each_or_damage(partial(store.headers, images=measure is not None), positions)
    for position, header in zip(positions, read, strict=True):
        if isinstance(header, DamagedRecord):
            damaged.append(Damage(position, None, header.reason))
        else:
            headers.append(header)
    if measure is None:
        return [(header, None) for header in headers], damaged
    for part in _parts(headers):
        images = each_or_damage(lambda some: store.images(some).views(), part)
        # Or a record that cannot be copied might be kept, and its valid duplicate dropped.
        extras = each_or_damage(store.extras, part)
        for header, image, extra in zip(part, images, extras, strict=True):
            data = extra if isinstance(extra, DamagedRecord) else image
            if isinstance(data, DamagedRecord):
                damaged.append(Damage(header.position, header.image_id, data.reason))
                continue
            try:
                # The location may hold the image's bytes, which must not pile up.
                kept = replace(header, location=Location(header.position), inner=None)
                valid.append((kept, measure(Encoded(header.format, data))))
            except BadImage as error:
                damaged.append(Damage(header.position, header.image_id, str(error)))
    return valid, sorted(damaged)


def _parts(headers: list[RecordHeader]) -> Iterator[list[RecordHeader]]:
    start = pixels = 0
    for end, header in enumerate(headers, 1):
        pixels += header.format.height * header.format.width
        if pixels >= _PIXELS_TOGETHER or end == len(headers):
            yield headers[start:end]
            start, pixels = end, 0
