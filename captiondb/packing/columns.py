"""`--keep-columns`: a source's arrays and second pictures go to a column file as its items pass."""

import io
import os
import re
import zipfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from captiondb.columns.format import CAPTIONS, RESERVED
from captiondb.columns.writer import ColumnWriter, columns_beside
from captiondb.errors import BadImage, CaptionDBError, UsageError
from captiondb.fs.path import AnyPath, cause_of, split_name
from captiondb.fs.resolve import as_path
from captiondb.fs.zips import unzipped
from captiondb.images.encode import encode
from captiondb.images.jpeg.markers import SOI
from captiondb.images.settings import ImageSettings
from captiondb.packing.settings import PackSettings
from captiondb.runtime.messages import count_text, logger
from captiondb.runtime.threads import map_in_order
from captiondb.sources import records
from captiondb.sources.base import BadRow, Item, Skip, SourceOptions
from captiondb.sources.cells import (
    PICTURE,
    READY,
    SecondValue,
    is_array_file,
    picture_of,
    with_files,
)
from captiondb.sources.detect import detect
from captiondb.sources.finder import images_folder
from captiondb.sources.limits import check_size, read_path
from captiondb.sources.names import MASK_ENDING, MASK_FOLDERS, bare, is_picture
from captiondb.sources.spec import Source, SourceSpec
from captiondb.store.caption_fields import row_names

_EXPORTED = re.compile("_(array|file_name)$")  # how a folder export names the field of a column


class _WriterBeside(ColumnWriter):
    """Of a dataset that is still being packed, and so cannot be a source."""

    _needs_source = False


class KeptColumns:
    """Does nothing unless the settings ask for it. The file appears only on `finish`.

    A pack that resumes passes over its items again, so this file is always written afresh.
    """

    def __init__(self, output: AnyPath, settings: PackSettings) -> None:
        self._settings, self._path = settings, columns_beside(output, settings.shard_size)
        self._running = ExitStack()
        self._writer: ColumnWriter | None = None
        self._count = 0
        self.output: str | None = None  # the file's name, once it has appeared

    def open(self, given: Any) -> Source:
        """Open a source, whose items come without those values. An earlier one's are dropped."""
        settings = self._settings
        source = records.read(detect(given, settings.source), _mark_second_values)
        if settings.source.keeps_columns:
            self.close()
            self._count = 0
            self._start([])
            source.items = self._running.enter_context(closing(self._taken(source.items)))
        return source

    def _start(self, per_caption: list[str]) -> None:
        settings = self._settings
        if self._writer is not None:
            self._writer.__exit__(CaptionDBError)
        self._writer = _WriterBeside(
            self._path.full_name,
            "w" if settings.overwrite else "x",
            per_caption=per_caption,
            shard_size=settings.shard_size,
            storage_options=settings.source.storage_options,
        )
        self._running.callback(self._writer.__exit__, CaptionDBError)

    def _taken(self, items: Iterable[Item | Skip]) -> Generator[Item | Skip, None, None]:
        threads = self._settings.threads
        with closing(map_in_order(self._parted, items, threads, 2 * threads)) as parted:
            for item, values in parted:
                if values and isinstance(item, Item):
                    self._add(item, values)
                yield item

    def _parted(self, item: Item | Skip) -> tuple[Item | Skip, dict[str, Any]]:
        if isinstance(item, Skip) or not isinstance(item.extra, dict):
            return item, {}
        extra: dict[str, Any] = {}
        values: dict[str, Any] = {}
        try:
            for name, value in item.extra.items():
                if isinstance(value, SecondValue):
                    is_rows = name in row_names(item.extra)
                    values |= _columns(
                        name, value, self._settings.source, self._settings.image, is_rows
                    )
                else:
                    extra[name] = value
        except BadRow as error:
            return Skip(item.image_id, item.where, str(error)), {}
        return item._replace(extra=extra), values

    def _add(self, item: Item, values: dict[str, Any]) -> None:
        if not self._count and (names := values.keys() & row_names(item.extra or {})):
            self._start(sorted(names))  # An export says which of its arrays are `per_caption`.
        writer = self._writer
        assert writer is not None
        try:
            if item.image_id not in writer:  # Packing says best what is wrong with a duplicate.
                writer.add(item.image_id, **values)
                self._count += 1
        except (TypeError, UsageError) as error:
            raise CaptionDBError(f"{item.where}: {str(error).rstrip('.')}.") from None

    def finish(self) -> None:
        if self._writer is not None and self._count:
            self._writer.close()
            self.output = str(self._path)
        else:
            logger.warning("The source has no arrays or second pictures for {}.", self._path)

    def close(self) -> None:
        self._running.close()


def _columns(
    name: str, value: SecondValue, options: SourceOptions, settings: ImageSettings, is_rows: bool
) -> dict[str, Any]:
    """Raises `BadRow`. A picture keeps its file's bytes, whatever the dataset's codec."""
    content = value.content
    try:
        content = read_path(content, options) if isinstance(content, AnyPath) else content
        if value.kind == READY:
            found = {name: content}
        elif value.kind == PICTURE:
            # A column file of version 2 may hold a JPEG's tiles, but not a PNG's.
            codec = "auto" if isinstance(content, bytes) and content.startswith(SOI) else "copy"
            exact = ImageSettings(codec, exif=settings.exif, max_pixels=settings.max_pixels)
            found = {name: encode(content, exact)}
        else:
            found = _arrays(name, content, options, is_rows)
    except (BadImage, BadRow) as error:
        raise BadRow(f"its {name} cannot be kept: {error}") from None
    return {_column_name(own): value for own, value in found.items()}


def _column_name(name: str) -> str:
    name = "".join(sign if sign.isprintable() else "_" for sign in name)
    return f"{name}_column" if name in (*RESERVED, CAPTIONS, "") else name


def _arrays(name: str, data: bytes, options: SourceOptions, is_rows: bool) -> dict[str, Any]:
    """Nothing is unpickled. Each array of an `.npz` is a column, unless they are rows."""
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {name: loaded}
        with loaded, zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), options)
            if is_rows:
                return {name: [np.asarray(loaded[key]) for key in loaded.files]}
            prefix = "" if name == "npz" else f"{name}_"
            return {prefix + key: np.asarray(loaded[key]) for key in loaded.files}
    except BadRow:
        raise
    except Exception as error:  # NumPy's and zipfile's parsers raise many kinds.
        raise BadRow(f"it is damaged, or holds pickles ({cause_of(error):.80})") from None


def _mask_folder(spec: SourceSpec) -> AnyPath | None:
    """The one that was named, or else a usual one in a local source's folder."""
    options, base = spec.options, spec.tables[0].base
    if options.masks is not None:
        folder = unzipped(as_path(options.masks, options.storage_options).cached())
        if not folder.is_dir():
            raise CaptionDBError(f"{folder} is not a folder. Check --masks.")
        return folder
    if not (base and spec.with_images and base.local):
        return None
    root = spec.folder or base.parent
    return next((root / name for name in MASK_FOLDERS if (root / name).is_dir()), None)


def _mark_second_values(source: Source) -> None:
    """Mark what a column file is to hold, or say what is left out for want of one."""
    spec, base = source.spec, source.spec.tables[0].base
    folder = _mask_folder(spec)
    if not spec.options.keeps_columns:
        if folder is not None:
            logger.warning("{} is not kept as the images' masks. See --keep-columns.", folder)
        source.items = _noting_arrays(spec.name, source.items)
        return
    roots = list(filter(None, (images_folder(spec.options), base and base.parent)))
    source.items = (_marked(item, spec, roots) for item in source.items)
    if folder is not None:
        masks = _MaskFolder(folder)
        source.items = masks.attach(source.items)
        source.unlisted = [path for path in source.unlisted if not masks.holds(path)]


def _marked(item: Item | Skip, spec: SourceSpec, roots: list[AnyPath]) -> Item | Skip:
    if isinstance(item, Skip) or not isinstance(item.extra, Mapping):
        return item
    extra, seconds = {}, (*spec.tables[0].array_types, *spec.roles.other_pictures)
    for name, value in item.extra.items():
        try:
            if value is not None or name not in seconds:
                second = _second_value(name, value, spec, roots)
                is_exported = second and isinstance(value, str) and value.startswith("columns/")
                extra[_EXPORTED.sub("", name) if is_exported else name] = second or value
        except BadRow as error:
            return Skip(item.image_id, item.where, f"its {name} cannot be kept: {error}")
    return item._replace(extra=extra)


def _second_value(
    name: str, value: Any, spec: SourceSpec, roots: list[AnyPath]
) -> SecondValue | None:
    if isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 0:
        return SecondValue(READY, value)
    if name in spec.tables[0].array_types:
        with suppress(TypeError, ValueError):  # Uneven lists, and those with gaps, stay JSON.
            return SecondValue(READY, np.array(value, spec.tables[0].array_types[name]))
    elif name in spec.roles.other_pictures:
        path, content = picture_of(value)
        if content is None and path and roots:
            content = _file_in(roots, path)
        return None if content is None else SecondValue(PICTURE, content)
    elif _names_an_array(value) and roots:
        file = _file_in(roots, value)
        if file.is_file() or _EXPORTED.search(name):  # Any other may only say where it came from.
            return SecondValue(value[-3:].lower(), file)
    return None


def _names_an_array(value: Any) -> bool:
    return isinstance(value, str) and "." in value and is_array_file(value)


def _file_in(roots: list[AnyPath], path: str) -> AnyPath:
    places = [root / path for root in roots]
    return next((place for place in places if place.is_file()), places[0])


def _noting_arrays(name: str, items: Iterable[Item | Skip]) -> Iterator[Item | Skip]:
    """Say so if the first record names files of arrays, which are being left out."""
    items = iter(items)
    for item in islice(items, 1):
        fields = item.extra if isinstance(item, Item) and isinstance(item.extra, Mapping) else {}
        if names := [repr(field) for field, value in fields.items() if _names_an_array(value)]:
            logger.warning(
                "{} names files of arrays in {}, which are left out. See --keep-columns.",
                *(name, ", ".join(names)),
            )
        yield item
    yield from items


class _MaskFolder:
    """A mask has its image's name, perhaps with `_mask` added, and any of its last folders."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder, self._prefix = folder, f"{folder.resolve()}/"
        names = sorted(filter(is_picture, folder.walk()))
        self._names = {MASK_ENDING.sub("", bare(bare(name))): name for name in names}
        self._names |= {bare(name): name for name in names}

    def holds(self, path: Any) -> bool:
        if isinstance(path, str | os.PathLike) and not isinstance(path, AnyPath):
            return os.path.realpath(path).startswith(self._prefix)
        return isinstance(path, AnyPath) and str(path.resolve()).startswith(self._prefix)

    def _mask_of(self, item: Item) -> AnyPath | None:
        names = [item.image] if isinstance(item.image, str | os.PathLike | AnyPath) else []
        for name in *names, item.image_id:
            steps = split_name(bare(str(name)))
            for first in range(len(steps)):
                if found := self._names.get("/".join(steps[first:])):
                    return self._folder / found
        return None

    def attach(self, items: Iterable[Item | Skip]) -> Iterator[Item | Skip]:
        """The masks themselves, which a folder's listing takes for images, are no records."""
        lacking = 0
        for item in items:
            if isinstance(item, Skip):
                yield item
            elif self.holds(item.image):
                continue
            elif mask := self._mask_of(item):
                yield item._replace(extra=with_files(item.extra or {}, {"mask.png": mask}))
            else:
                lacking += 1
                yield item
        if lacking:
            logger.warning(
                "{} has no mask for {}. Join the columns with missing='drop'.",
                *(self._folder, count_text(lacking, "image")),
            )
