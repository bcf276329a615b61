"""Python objects as sources: readers, DataFrames, Hugging Face's and TensorFlow's datasets, and any
iterable or dataset of tuples or dicts. Each library is loaded already if it made the source."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, cause_of
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import protocol_of, shown
from captiondb.sampling.selection import HasFiles, HasSelection
from captiondb.sources import splits
from captiondb.sources.base import POSITION, Item, Row, Skip, SourceOptions
from captiondb.sources.cells import FIELDS, ImageCell, captions_of, is_record, merge_extra
from captiondb.sources.formats import arrow, packed, ray_dataset
from captiondb.sources.roles import Roles
from captiondb.sources.spec import Source, SourceSpec, Table
from captiondb.sources.splits import SplitColumns, SplitFilter
from captiondb.store import caption_fields

Values = Callable[[], Iterable[Any]]

_HUGGING_FACE = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
_BATCH = 32
_split_of = SplitColumns().label
# TFDS names the fields of an image like paths.
_RENAMED = {"image/id": "image_id", "image/filename": "file_name"}


def describe(source: Any, options: SourceOptions) -> SourceSpec:
    name = f"the {type(source).__name__}"
    pandas, tensorflow = sys.modules.get("pandas"), sys.modules.get("tensorflow")
    if isinstance(source, HasFiles) and not isinstance(source, HasSelection):
        source = source.__captiondb_files__() or source
    if isinstance(source, HasSelection):
        name, tables = packed.received(source).store.name, [packed.table_of(source, options)]
    elif _is_hugging_face(source):
        tables = _hugging_face_tables(name, source, options)
    elif pandas and isinstance(source, pandas.DataFrame):
        tables = [_frame_table(source)]
    elif tensorflow and isinstance(source, tensorflow.data.Dataset):
        name, count = "the tf.data.Dataset", int(source.cardinality())
        if count == tensorflow.data.INFINITE_CARDINALITY:
            raise CaptionDBError("The tf.data.Dataset never ends. Pack it before its repeat().")
        tables = [
            _stream_table(name, map(_element, source), options, count if count >= 0 else None)
        ]
    elif ray_dataset.is_dataset(source):
        name = ray_dataset.NAME
        tables = [_stream_table(name, ray_dataset.all_rows(source, options), options, None)]
    else:
        tables = [_python_table(name, source, options)]
    return SourceSpec(name, options, tables=tables)


def _python_table(name: str, source: Any, options: SourceOptions) -> Table:
    count = None
    with suppress(TypeError):  # a DataLoader over a stream
        count = len(source) if isinstance(source, Sized) else None
    is_indexed = count is not None and hasattr(source, "__getitem__")
    if not (is_indexed or isinstance(source, Iterable)):
        raise TypeError(f"source must be a path, an iterable or a Dataset, not {source!r:.80}")
    if not is_indexed:
        return _stream_table(name, source, options, count)
    values: Values = partial(iter, source)
    if not isinstance(source, Iterable):
        values = partial(map, source.__getitem__, range(count or 0))
    return table_of(name, values, next(iter(values()), None), options, count=count)


def _stream_table(
    name: str, source: Iterable[Any], options: SourceOptions, count: int | None
) -> Table:
    rest = iter(source)
    first = list(islice(rest, 1))
    values = partial(chain, first, rest)
    return table_of(name, values, next(iter(first), None), options, count=count, once=True)


def table_of(name: str, values: Values, first: Any, options: SourceOptions, **more: Any) -> Table:
    """The `first` value shows whether they are rows, pairs without ids, or whole records."""
    if isinstance(first, Mapping) and not is_record(first, options):
        return Table("python", partial(dict_rows, name, values), **more)
    if _is_pair(first) and options.id_column != POSITION:
        roles = Roles("image", ("captions",), embedded=not isinstance(first[0], str | os.PathLike))
        return Table("python", partial(_pair_rows, name, values, options), roles=roles, **more)
    return Table("python", partial(_numbered, values), read=_read_records, **more)


def _numbered(values: Values, start: int = 0) -> Iterator[tuple[str, Any]]:
    return ((f"item {number}", value) for number, value in enumerate(values(), start))


def dict_rows(name: str, values: Values, start: int = 0) -> Iterator[Row]:
    for where, value in _numbered(values, start):
        if not isinstance(value, Mapping):
            _refuse(name, where, value)
        yield where, {str(key): _snapshot(cell) for key, cell in value.items()}


def _is_pair(value: Any) -> bool:
    """torchvision's caption datasets give (image, captions)."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    return not isinstance(value[0], int) and isinstance(value[1], str | list)


def _pair_rows(name: str, values: Values, options: SourceOptions) -> Iterator[Row]:
    for where, value in _numbered(values):
        if not _is_pair(value):
            _refuse(name, where, value)
        image, captions = map(_snapshot, value)
        if isinstance(image, str) and protocol_of(image):
            image = ImageCell(
                shown(image).partition("://")[2], as_path(image, options.storage_options).cached()
            )
        yield where, {"image": image, "captions": captions}


def _read_records(spec: SourceSpec, split_filter: SplitFilter) -> Source:
    options, table = spec.options, spec.tables[0]
    folder = as_path(options.images or "", options.storage_options).cached()

    def items() -> Iterator[Item | Skip]:
        for where, value in table.rows():  # type: ignore[misc]
            image_id, image, captions, extra, label = _record(spec.name, where, value)
            # The fields under `extra` are the user's own, and count only if a split is asked for.
            if options.split and isinstance(extra, Mapping):
                label = _split_of(extra)
            if not split_filter.keeps(label):
                continue
            if isinstance(image, str) and protocol_of(image):
                image = as_path(image, options.storage_options).cached()
            elif options.images and isinstance(image, str | os.PathLike):
                image = (
                    Path(image) if Path(image).is_absolute() else folder / Path(image).as_posix()
                )
            if isinstance(image, str | os.PathLike | AnyPath):
                where = str(image) if isinstance(image, AnyPath) else os.fsdecode(image)
            yield Item(image_id, _snapshot(image), _snapshot(captions), extra, where)

    return Source(spec, items(), table.count)


def _record(name: str, where: str, value: Any) -> list[Any]:
    """Its id, image, captions, extra fields and split."""
    if isinstance(value, Mapping) and all(field in value for field in FIELDS):
        others = {key: item for key, item in value.items() if key not in FIELDS}
        return [*(value[field] for field in FIELDS), merge_extra(others), _split_of(others)]
    if isinstance(value, tuple | list) and len(value) in (3, 4):
        return [*value, None, None][:5]
    if _is_pair(value):  # Positions are to be the ids.
        return [None, *value, None, None]
    _refuse(name, where, value)


def _refuse(name: str, where: str, value: Any) -> NoReturn:
    found = f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is {value!r:.80}"
    raise CaptionDBError(
        f"{where.capitalize()} of {name} {found}. Give (image_id, image, captions), as a tuple "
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


def _frame_table(frame: Any) -> Table:
    if named := [n for n in frame.index.names if n is not None and n not in frame.columns]:
        frame = frame.reset_index(named)
    columns = [str(name) for name in frame.columns]
    if len(set(columns)) < len(columns):
        raise CaptionDBError(f"The DataFrame repeats a column name, in {columns}. Rename one.")
    rows = partial(_frame_rows, frame, columns)
    return Table("dataframe", rows, count=len(frame), has_schema=True)


def _frame_rows(frame: Any, columns: list[str]) -> Iterator[Row]:
    pandas = sys.modules["pandas"]
    for number, values in enumerate(frame.itertuples(index=False, name=None)):
        cells = (None if pandas.isna(value) is True else _frame_cell(value) for value in values)
        yield f"row {number}", dict(zip(columns, cells, strict=True))


def _frame_cell(value: Any) -> Any:
    """A frame read from Parquet holds its lists as arrays."""
    return value.tolist() if getattr(value, "ndim", 2) < 2 else value


def _is_hugging_face(source: Any) -> bool:
    """Users have modules called `datasets` too."""
    kinds = (getattr(sys.modules.get("datasets"), name, None) for name in _HUGGING_FACE)
    return any(
        isinstance(kind, type)
        and kind.__module__.endswith(("arrow_dataset", "iterable_dataset", "dataset_dict"))
        and isinstance(source, kind)
        for kind in kinds
    )


def _hugging_face_tables(name: str, source: Any, options: SourceOptions) -> list[Table]:
    if isinstance(source, dict):
        labels: splits.Labels = {key: str(key).lower() for key in source}
        parts = [
            (source[k], own) for k, own in splits.choose_files(name, labels, options.split).items()
        ]
    else:
        parts = [(source, source.split and splits.split_in(str(source.split), options.split))]
    return [
        Table(
            "huggingface",
            partial(_hugging_face_rows, dataset, options),
            split=split,
            count=getattr(dataset, "num_rows", None),
            has_schema=True,
        )
        for dataset, split in parts
    ] or [Table("huggingface")]


def _hugging_face_rows(dataset: Any, options: SourceOptions) -> Iterator[Row]:
    rows = dataset
    # Arrow's view skips decoding. It would also skip a transform that the user has set.
    if dataset.features is not None and getattr(dataset, "format", {}).get("type") != "custom":
        batches = dataset.with_format("arrow").iter(_BATCH)
        rows = arrow.cells_of(batches, dataset.features.arrow_schema, options)
    for number, cells in enumerate(rows):
        yield f"row {number}", {name: _fetched(cell) for name, cell in cells.items()}


def _fetched(cell: Any) -> Any:
    """A streamed dataset leaves its images at paths such as `zip://0.jpg::z.zip`."""
    if isinstance(cell, list) and cell and isinstance(cell[0], dict):
        return list(map(_fetched, cell))
    if not isinstance(cell, dict) or cell.get("bytes") or "://" not in str(cell.get("path")):
        return cell
    name = cell["path"].partition("::")[0].partition("://")[2]
    name = name if "::" in cell["path"] else name.partition("?")[0].rpartition("/")[2]
    try:
        with sys.modules["datasets.utils.file_utils"].xopen(cell["path"], "rb") as file:
            return {"bytes": file.read(), "path": name}
    except (FileNotFoundError, KeyError):
        return None
    except OSError as error:
        raise CaptionDBError(f"{name} cannot be read: {cause_of(error)}. Run it again.") from None


def _element(element: Any) -> Any:
    """An element of a `tf.data.Dataset`, as the tuple or the dict that any Python source gives."""
    value = _plain(element)
    if isinstance(value, dict):
        renamed = {old: new for old, new in _RENAMED.items() if new not in value}
        value = {renamed.get(name, name): item for name, item in value.items()}
        if isinstance(value.get("captions"), dict) and "text" in value["captions"]:
            value["captions"], notes, *_ = captions_of(value["captions"])
            value["extra"] = caption_fields.replaced({}, notes) or None
    return value


def _plain(value: Any) -> Any:
    """TensorFlow has one type for text and for encoded images: what is UTF-8 is taken for text."""
    if hasattr(value, "numpy"):
        value = value.to_list() if hasattr(value, "to_list") else value.numpy()
    if hasattr(value, "tolist") and not (value.dtype == "uint8" and value.ndim >= 2):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            return value
    return value
