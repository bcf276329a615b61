"""Python objects as sources: iterables and datasets of tuples or dicts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import protocol_of
from captiondb.sampling.selection import HasFiles, HasSelection
from captiondb.sources.base import Item, Skip, Source, SourceOptions
from captiondb.sources.formats import dataframe, huggingface, packed, ray_dataset, tfdata
from captiondb.sources.splits import refuse
from captiondb.sources.tables.fields import FIELDS, has_fields, is_table, merge_extra
from captiondb.sources.tables.records import InputTable, read_table
from captiondb.sources.tables.rows import InputRow


def read_objects(source: Any, options: SourceOptions) -> Source:
    if isinstance(source, HasSelection):
        return packed.read_selection(source.__captiondb_selection__(), options)
    name = f"the {type(source).__name__}"
    if isinstance(source, HasFiles):
        source = source.__captiondb_files__() or source
    if tfdata.is_dataset(source):
        name, source = "the tf.data.Dataset", tfdata.Elements(source)
    if ray_dataset.is_dataset(source):
        name, source = ray_dataset.NAME, ray_dataset.all_rows(source, options)
    if huggingface.is_dataset(source):
        return read_table(huggingface.table(source, options))
    if dataframe.is_frame(source):
        return read_table(dataframe.table(source, options))
    count = _length(source)
    if isinstance(source, Iterable):
        values = source
    elif count is not None and hasattr(source, "__getitem__"):
        values = map(source.__getitem__, range(count))
    else:
        raise TypeError(f"source must be a path, an iterable or a Dataset, not {source!r:.80}")
    return Source(name, "python", items_of(name, values, options), count)


def _length(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def items_of(
    name: str, source: Iterable[Any], options: SourceOptions, start: int = 0
) -> Iterator[Item | Skip]:
    values = iter(source)
    first = list(islice(values, 1))
    numbered = enumerate(chain(first, values), start)
    if first and is_table(first[0], options):
        rows = (_row(name, number, value) for number, value in numbered)
        yield from read_table(InputTable(name, "python", rows, options, lazy=True)).items
        return
    if options.split:
        refuse(name, options.split, ())
    folder = as_path(options.images or "", options.storage_options).cached()
    for number, value in numbered:
        image_id, image, captions, extra = _fields(name, number, value)
        if isinstance(image, str) and protocol_of(image):
            image = as_path(image, options.storage_options).cached()
        elif options.images and isinstance(image, str | os.PathLike):
            image = Path(image) if Path(image).is_absolute() else folder / Path(image).as_posix()
        where = f"item {number}"
        if isinstance(image, str | os.PathLike | AnyPath):
            where = str(image) if isinstance(image, AnyPath) else os.fsdecode(image)
        yield Item(image_id, _snapshot(image), _snapshot(captions), extra, where)


def _fields(name: str, number: int, value: Any) -> list[Any]:
    if has_fields(value):
        extra = {key: item for key, item in value.items() if key not in FIELDS}
        return [*(value[field] for field in FIELDS), merge_extra(extra)]
    if isinstance(value, tuple | list):
        if len(value) in (3, 4):
            return [*value, None][:4]
        # torchvision's caption datasets give (image, captions).
        if len(value) == 2 and not isinstance(value[0], int) and isinstance(value[1], str | list):
            return [number, *value, None]
    _refuse(name, number, value)


def _row(name: str, number: int, value: Any) -> InputRow:
    if not isinstance(value, Mapping):
        _refuse(name, number, value)
    return f"item {number}", {str(key): _snapshot(cell) for key, cell in value.items()}


def _refuse(name: str, number: int, value: Any) -> NoReturn:
    found = f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is {value!r:.80}"
    raise CaptionDBError(
        f"Item {number} of {name} {found}. Give (image_id, image, captions), as a tuple "
        "or as a dict with those keys."
    )


def _snapshot(value: Any) -> Any:
    """Workers read a value after the source has moved on, and it may reuse its buffer."""
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if hasattr(value, "clone"):
        return value.clone()
    if hasattr(value, "copy") and not isinstance(value, os.PathLike):
        with suppress(OSError, SyntaxError):  # Copying loads a PIL image. Encoding will skip it.
            return value.copy()
    return value
