"""The last step of every source: its records are held to the limits, and made fit to store."""

import base64
import datetime
import decimal
import gzip
import io
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, count
from typing import IO, Any, cast

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.path import (
    READ_ERRORS,
    AnyPath,
    FileTooLarge,
    NotRegularFile,
    cause_of,
    read_limited,
    stop_if_transient,
)
from captiondb.runtime.messages import size_text
from captiondb.sources.base import POSITION, BadRow, Item, Skip, SourceOptions
from captiondb.sources.spec import Source
from captiondb.store import caption_fields

_NOT_REGULAR = "unreadable file: it is not a regular file"
_LINE_END = re.compile(r"[\r\n]")
_CONTAINERS = (dict, list, tuple, Mapping)
_SCALARS = frozenset((str, int, float, bool, type(None)))


def check_size(size: int, options: SourceOptions) -> None:
    if size > options.max_file_size:
        raise _too_large(size, options)


def _too_large(size: int, options: SourceOptions) -> BadRow:
    return BadRow(
        f"too large: a file of {size_text(size)} is over {size_text(options.max_file_size)}; "
        "raise --max-file-size"
    )


def read_within(file: IO[bytes], options: SourceOptions) -> bytes:
    try:
        return read_limited(file, options.max_file_size)
    except FileTooLarge as error:
        raise _too_large(error.size, options) from None


def gunzipped(data: bytes, options: SourceOptions) -> bytes:
    try:
        return read_within(cast(IO[bytes], gzip.open(io.BytesIO(data))), options)
    except READ_ERRORS as error:
        raise BadRow(f"its .gz file is truncated or damaged: {cause_of(error)}") from None


def read_path(path: AnyPath, options: SourceOptions) -> bytes:
    try:
        return path.read_limited(options.max_file_size)
    except FileTooLarge as error:
        raise _too_large(error.size, options) from None
    except NotRegularFile:
        raise BadRow(_NOT_REGULAR) from None
    except FileNotFoundError:
        raise BadRow("missing file") from None
    except READ_ERRORS as error:
        stop_if_transient(error, path)
        raise BadRow(f"unreadable file {path.name}: {cause_of(error)}") from None


def with_image_read(item: Item | Skip, options: SourceOptions) -> Item | Skip:
    """Sources leave a zip's member and a file at a URL unread, for the workers to read."""
    if isinstance(item, Skip) or isinstance(item.image, LocalPath | bytes):
        return item
    if not isinstance(item.image, AnyPath):
        return item
    try:
        return item._replace(image=read_path(item.image, options))
    except BadRow as error:
        return Skip(_listable(item.image_id), item.where, str(error))


def _check_file(path: "str | os.PathLike[str]", options: SourceOptions) -> None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return  # Reading it will say why.
    if not stat.S_ISREG(status.st_mode):  # A pipe or a device may never end.
        raise BadRow(_NOT_REGULAR)
    check_size(status.st_size, options)


def limited(source: Source) -> Source:
    spec = source.spec
    options, with_images, table = spec.options, spec.with_images, spec.tables[0]
    try:
        table.metadata = _plain(table.metadata, options.max_nesting)
    except BadRow as error:
        raise CaptionDBError(f"{source.name}: {error}.") from None
    if options.no_captions and with_images:
        source.items = _each(source.items, _without_captions)
    if options.caption_lines:
        source.items = _each(source.items, _with_a_caption_a_line)
    if not source.within_limits:
        source.items = _each(source.items, partial(_with_plain_fields, options))
    if with_images:
        source.items = _each(source.items, partial(_with_image, options))
    if options.id_column == POSITION:
        source.items = numbered(source.items)
    return source


def _each(items: Iterable[Item | Skip], step: Callable[[Item], Item]) -> Iterator[Item | Skip]:
    for item in items:
        if isinstance(item, Item):
            try:
                item = step(item)
            except BadRow as error:
                item = Skip(_listable(item.image_id), item.where, str(error))
        yield item


def numbered(items: Iterable[Item | Skip], first: int = 0) -> Iterator[Item | Skip]:
    """With their positions as ids. A row that is skipped has none."""
    numbers = count(first)
    for item in items:
        yield item._replace(image_id=next(numbers)) if isinstance(item, Item) else item


def _listable(image_id: Any) -> Any:
    image_id = image_id.tolist() if hasattr(image_id, "tolist") else image_id
    return image_id if isinstance(image_id, int | str) else None


def _without_captions(item: Item) -> Item:
    extra = item.extra
    if isinstance(extra, Mapping):
        extra = caption_fields.without(extra)
    return item._replace(captions=[], extra=extra)


def _with_a_caption_a_line(item: Item) -> Item:
    """Each line keeps the fields of the caption that it was in."""
    texts = item.captions if isinstance(item.captions, list | tuple) else [item.captions]
    if not all(isinstance(text, str) for text in texts):
        return item  # Packing it will say what is wrong.
    lines = [[line for line in _LINE_END.split(text) if line.strip()] for text in texts]
    numbers = [number for number, some in enumerate(lines) for _ in some]
    extra = item.extra and caption_fields.selected(item.extra, len(texts), numbers)
    return item._replace(captions=list(chain(*lines)), extra=extra)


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
    if value is None:
        return None
    if isinstance(value, _CONTAINERS):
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
