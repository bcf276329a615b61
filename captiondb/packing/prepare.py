"""From a source's item to an entry. This is what the workers run."""

import copy
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from captiondb.errors import BadImage, CaptionDBError, UsageError, naming
from captiondb.fs.path import stop_if_transient
from captiondb.fs.transfers import prefetch
from captiondb.images.decode import decode
from captiondb.images.encode import encode, encode_with_fields
from captiondb.images.encoded import Encoded
from captiondb.images.settings import ImageSettings
from captiondb.packing.checkpoint import has_remote_image, stamp_of
from captiondb.packing.settings import PackSettings
from captiondb.runtime.threads import map_in_order
from captiondb.sources.base import Item, Skip
from captiondb.sources.limits import with_image_read
from captiondb.store import caption_fields
from captiondb.store.write.entry import Entry, make_entry, plain_captions, plain_id

_FIELDS = ("image_id", "image", "captions", "extra")
_AHEAD_PER_THREAD = 8  # keeps the threads busy while a commit is written
_QUICK = 0.0004  # seconds. Threads would spend longer than that on passing the GIL around.
_MOST_OVERRUN = 0.03  # seconds

Prepared = tuple[str, Entry | Skip | None]


def prepare_all(
    source: str, settings: PackSettings, items: Iterable[Item | Skip], *, stamped: bool = True
) -> Generator[Prepared, None, None]:
    """Each item's stamp and what became of it, in order. None means that the transform dropped it.

    Images at URLs are fetched on further threads of their own. A pack that cannot be resumed needs
    no stamps. Closing this stops the threads.
    """

    def fetch(item: Item | Skip) -> tuple[str | None, Item | Skip]:
        return _read(settings, stamped, item) if has_remote_image(item) else (None, item)

    def finish(task: tuple[str | None, Item | Skip]) -> Prepared:
        stamp, item = task
        if stamp is None:
            stamp, item = _read(settings, stamped, item)
        return _prepared(source, settings, stamp, item)

    threads = settings.threads
    with closing(prefetch(fetch, items, has_remote_image)) as fetched:
        if settings.transform is None:
            yield from _while_quick(finish, fetched)
        yield from map_in_order(finish, fetched, threads, threads * _AHEAD_PER_THREAD)


def _while_quick(function: Callable[[Any], Prepared], tasks: Iterator[Any]) -> Iterator[Prepared]:
    """On this thread, until the records prove slow enough to be worth handing to others."""
    overrun = 0.0
    for task in tasks:
        started = time.perf_counter()
        result = function(task)
        seconds = min(time.perf_counter() - started, _MOST_OVERRUN / 3)  # One may be a hiccup.
        yield result
        if (overrun := max(overrun + seconds - _QUICK, 0)) > _MOST_OVERRUN:
            return


def _read(settings: PackSettings, stamped: bool, item: Item | Skip) -> tuple[str, Item | Skip]:
    # A file on disk is read after its stamp, so that one that changes no longer matches. A web
    # server gives the bytes and their version in one answer.
    read = with_image_read(item, settings.source)
    return stamp_of(item) if stamped else "", read


def _prepared(source: str, settings: PackSettings, stamp: str, item: Item | Skip) -> Prepared:
    if isinstance(item, Skip):
        return stamp, item
    try:
        image_id = _checked(source, item, plain_id, item.image_id)
        if item.image is None:
            raise BadImage("missing image")
        changed = _transformed(source, item, settings) if settings.transform else item
        return stamp, changed and _checked(source, item, _entry, changed, settings.image)
    except BadImage as error:
        return stamp, Skip(image_id, item.where, str(error))


def _checked(source: str, item: Item, function: Any, *arguments: Any) -> Any:
    """A field of the wrong kind is a fault of the source."""
    try:
        return function(*arguments)
    except (TypeError, UsageError) as error:
        raise CaptionDBError(f"{source}, {item.where}: {error}.") from error
    except OSError as error:
        stop_if_transient(error, item.where)
        raise


def _entry(item: Item, settings: ImageSettings) -> Entry:
    extra = None if isinstance(item.extra, dict) and not item.extra else item.extra
    image, of_image = encode_with_fields(item.image, settings)
    return make_entry(item.image_id, image, item.captions, extra, of_image)


def _transformed(source: str, item: Item, settings: PackSettings) -> Item | None:
    assert settings.transform
    raw = ImageSettings("raw", exif=settings.image.exif, max_pixels=settings.image.max_pixels)
    stored = _checked(source, item, encode, item.image, raw)
    captions = _checked(source, item, plain_captions, item.captions)
    values = (item.image_id, decode(stored), list(captions), dict(item.extra or {}))
    old_fields = copy.deepcopy(caption_fields.stored(values[3], len(captions)))
    try:
        result = settings.transform(dict(zip(_FIELDS, values, strict=True)))
    except Exception as error:
        raise naming(error, item.image_id) from error
    if result is None:
        return None
    if isinstance(result, tuple) and len(result) in (3, 4):
        result = dict(zip(_FIELDS, (*result, values[3]), strict=False))
    if not isinstance(result, Mapping) or not all(name in result for name in _FIELDS[:3]):
        raise TypeError(
            f"transform must return its dict, a tuple of the values, or None, not {result!r:.80}"
        )
    extra = dict(result.get("extra") or {}) | {k: v for k, v in result.items() if k not in _FIELDS}
    new_captions = _checked(source, item, plain_captions, result["captions"])
    extra = caption_fields.following(extra, old_fields, captions, new_captions)
    return Item(
        result["image_id"], _image(result["image"], stored, item), new_captions, extra, item.where
    )


def _image(image: Any, before: Encoded, item: Item) -> Any:
    size = before.format.height, before.format.width, 3
    if not (isinstance(image, np.ndarray) and image.shape == size and image.dtype == np.uint8):
        return image
    # Untouched pixels keep their bytes, and so their size and quality; others, their first size.
    data = image.tobytes()
    return item.image if data == before.data else Encoded(before.format, data)
