"""The last step of every source: its records are held to the limits, and made fit to store."""

import base64
import datetime
import decimal
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

from captiondb.errors import CaptionDBError
from captiondb.fs.listed import RemotePlace
from captiondb.fs.places import READ_ERRORS, Member, Place, cause_of, is_remote, size_of
from captiondb.runtime.text import size_text
from captiondb.sources.base import POSITION, Item, Skip, Source, SourceOptions
from captiondb.sources.fields import BadRow

_CHUNK = 1 << 22
_SCALARS = frozenset((str, int, float, bool, type(None)))


def check_size(size: int, options: SourceOptions) -> None:
    if size > options.max_file_size:
        raise BadRow(
            f"too large: a file of {size_text(size)} is over {size_text(options.max_file_size)}; "
            "raise --max-file-size"
        )


def read_within(file: IO[bytes], options: SourceOptions) -> bytes:
    """An archive's header may understate a size."""
    chunks, size = [], 0
    while chunk := file.read(_CHUNK):
        chunks.append(chunk)
        check_size(size := size + len(chunk), options)
    return b"".join(chunks)


def read_place(place: Place, options: SourceOptions) -> bytes:
    try:
        if isinstance(place, RemotePlace):
            data, status = place.read(options.max_file_size), place.status()
            check_size(max(len(data), (status and status.size) or 0), options)
            return data
        if isinstance(place, Path):
            _check_file(place, options)
        check_size(size_of(place), options)
        return _read_file(place, options)
    except FileNotFoundError:
        raise BadRow("missing file") from None
    except READ_ERRORS as error:
        raise BadRow(f"unreadable file {place.name}: {cause_of(error)}") from None


def _read_file(place: Path | Member, options: SourceOptions) -> bytes:
    try:
        with place.open("rb") as file:
            return read_within(file, options)
    except READ_ERRORS:
        if not (isinstance(place, Member) and place.stored and is_remote(place)):
            raise
        with place.archive.zip.again().open(place.stored) as file:  # It may be spoiled on its way.
            return read_within(file, options)


def with_image_read(item: Item | Skip, options: SourceOptions) -> Item | Skip:
    """Sources leave a zip's member and a file at a URL unread, for the workers to read."""
    if isinstance(item, Skip) or not isinstance(item.image, Member | RemotePlace):
        return item
    try:
        return item._replace(image=read_place(item.image, options))
    except BadRow as error:
        return Skip(_listable(item.image_id), item.where, str(error))


def _check_file(path: "str | os.PathLike[str]", options: SourceOptions) -> None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return  # Reading it will say why.
    if not stat.S_ISREG(status.st_mode):  # A pipe or a device may never end.
        raise BadRow("unreadable file: it is not a regular file")
    check_size(status.st_size, options)


def limited(source: Source, options: SourceOptions, *, with_images: bool) -> Source:
    try:
        source.metadata = _plain(source.metadata, options.max_nesting)
    except BadRow as error:
        raise CaptionDBError(f"{source.name}: {error}.") from None
    if not source.within_limits:
        source.items = _each(source.items, partial(_with_plain_fields, options))
    if with_images:
        source.items = _each(source.items, partial(_with_image, options))
    if options.id_column == POSITION:
        source.items = _numbered(source.items)
    return source


def _each(items: Iterable[Item | Skip], step: Callable[[Item], Item]) -> Iterator[Item | Skip]:
    for item in items:
        if isinstance(item, Item):
            try:
                item = step(item)
            except BadRow as error:
                item = Skip(_listable(item.image_id), item.where, str(error))
        yield item


def _numbered(items: Iterable[Item | Skip]) -> Iterator[Item | Skip]:
    for number, item in enumerate(items):
        yield item._replace(image_id=number) if isinstance(item, Item) else item


def _listable(image_id: Any) -> Any:
    image_id = image_id.tolist() if hasattr(image_id, "tolist") else image_id
    return image_id if isinstance(image_id, int | str) else None


def _with_plain_fields(options: SourceOptions, item: Item) -> Item:
    image_id, image, captions, extra, where = item
    for caption in captions if isinstance(captions, list | tuple) else [captions]:
        if isinstance(caption, str) and len(caption) > options.max_caption_length:
            raise BadRow(
                f"a caption of {len(caption):,} characters is over "
                f"{options.max_caption_length:,}; raise --max-caption-length"
            )
    return Item(image_id, image, captions, _plain(extra, options.max_nesting), where)


def _with_image(options: SourceOptions, item: Item) -> Item:
    image = item.image
    if isinstance(image, str | os.PathLike):
        _check_file(image, options)
    elif isinstance(image, bytes):
        check_size(len(image), options)
    return item


def _plain(value: Any, levels: int) -> Any:
    """The value in JSON's types, as far as it has a usual spelling there."""
    if isinstance(value, dict | list | tuple | Mapping):
        if levels == 0:
            raise BadRow("its fields are nested too deeply; raise --max-nesting")
        if isinstance(value, list | tuple):
            return [v if type(v) in _SCALARS else _plain(v, levels - 1) for v in value]
        if _SCALARS.issuperset(map(type, value.values())):
            return value
        return {k: v if type(v) in _SCALARS else _plain(v, levels - 1) for k, v in value.items()}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, decimal.Decimal | datetime.timedelta | uuid.UUID | os.PathLike):
        return str(value)
    return value
