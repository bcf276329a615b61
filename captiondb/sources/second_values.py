"""A source's arrays and second pictures, for `--keep-columns`.

They travel among an item's extra fields, each as a `SecondValue`, until `pack` takes them out.
"""

import io
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from captiondb.errors import BadImage, CaptionDBError
from captiondb.fs.path import AnyPath, cause_of, split_name
from captiondb.fs.resolve import as_path
from captiondb.fs.zips import unzipped
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from captiondb.runtime.messages import count_text, logger
from captiondb.sources import limits
from captiondb.sources.base import Item, Skip, Source, SourceOptions
from captiondb.sources.finding.names import bare, is_picture
from captiondb.sources.inputs import InputFiles
from captiondb.sources.tables.fields import BadRow, picture_of
from captiondb.store.columns import CAPTIONS, RESERVED

ARRAY_SUFFIXES = ("npy", "npz")
_MASK_FOLDERS = ("masks", "mask")
_MASK_ENDING = re.compile(r"[._-]mask$")
_PICTURE, _READY = "picture", "ready"


@dataclass(frozen=True)
class SecondValue:
    """`content` is a file's bytes or its path, unless it is ready for a `ColumnWriter`."""

    kind: str  # an array file's suffix, `_PICTURE` or `_READY`
    content: Any

    def columns(self, name: str, options: SourceOptions, settings: ImageSettings) -> dict[str, Any]:
        """Raises `BadRow`. A picture keeps its file's bytes, whatever the dataset's codec."""
        content = self.content
        try:
            content = (
                limits.read_path(content, options) if isinstance(content, AnyPath) else content
            )
            if self.kind == _READY:
                found = {name: content}
            elif self.kind == _PICTURE:
                exact = ImageSettings(exif=settings.exif, max_pixels=settings.max_pixels)
                found = {name: encode(content, exact)}
            else:
                found = _arrays(name, content, options)
        except (BadImage, BadRow) as error:
            raise BadRow(f"its {name} cannot be kept: {error}") from None
        return {_column_name(own): value for own, value in found.items()}


def _column_name(name: str) -> str:
    name = "".join(sign if sign.isprintable() else "_" for sign in name)
    return f"{name}_column" if name in (*RESERVED, CAPTIONS, "") else name


def _arrays(name: str, data: bytes, options: SourceOptions) -> dict[str, Any]:
    """Nothing is unpickled. An `.npz` gives a column for each of its arrays."""
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {name: loaded}
        with loaded, zipfile.ZipFile(io.BytesIO(data)) as archive:
            limits.check_size(sum(member.file_size for member in archive.infolist()), options)
            prefix = "" if name == "npz" else f"{name}_"
            return {prefix + key: np.asarray(loaded[key]) for key in loaded.files}
    except BadRow:
        raise
    except Exception as error:  # NumPy's and zipfile's parsers raise many kinds.
        raise BadRow(f"it is damaged, or holds pickles ({cause_of(error):.80})") from None


def is_array_file(suffix: str) -> bool:
    return suffix.lower().rpartition(".")[2] in ARRAY_SUFFIXES


def with_files(item: Item, files: Mapping[str, Any]) -> Item:
    """By suffix: `latent.npy` becomes the column `latent`, and `npy` the column `npy`."""
    extra = dict(item.extra or {})
    for suffix, content in files.items():
        name, _, kind = suffix.rpartition(".")
        name = suffix if not name or name in extra else name
        extra[name] = SecondValue(kind.lower() if is_array_file(kind) else _PICTURE, content)
    return item._replace(extra=extra)


def mask_folder(inputs: InputFiles | None, options: SourceOptions) -> AnyPath | None:
    """The one that was named, or else a usual one in a local source's folder."""
    if options.masks is not None:
        folder = unzipped(as_path(options.masks, options.storage_options).cached())
        if not folder.is_dir():
            raise CaptionDBError(f"{folder} is not a folder. Check --masks.")
        return folder
    if inputs is None or not inputs.with_images or not inputs.paths[0].local:
        return None
    root = inputs.folder or inputs.paths[0].parent
    return next((root / name for name in _MASK_FOLDERS if (root / name).is_dir()), None)


def keep_second_values(source: Source, options: SourceOptions, inputs: InputFiles | None) -> None:
    """Mark what a column file is to hold, or say what is left out for want of one."""
    folder = mask_folder(inputs, options)
    if not options.keeps_columns:
        if folder is not None:
            logger.warning("{} is not kept as the images' masks. See --keep-columns.", folder)
        return
    roots = [inputs.paths[0].parent] if inputs else []
    if options.images is not None:
        roots.insert(0, unzipped(as_path(options.images, options.storage_options).cached()))
    source.items = (_marked(item, source, roots) for item in source.items)
    if folder is not None:
        masks = _MaskFolder(folder)
        source.items = masks.attach(source.items)
        source.unlisted = [path for path in source.unlisted if not masks.holds(path)]


def _marked(item: Item | Skip, source: Source, roots: list[AnyPath]) -> Item | Skip:
    if isinstance(item, Skip):
        return item
    if source.format == "sidecars" and isinstance(image := item.image, AnyPath):
        stem = image.name.rpartition(".")[0]
        beside = {suffix: image.parent / f"{stem}.{suffix}" for suffix in ARRAY_SUFFIXES}
        item = with_files(item, {suffix: path for suffix, path in beside.items() if path.is_file()})
    if not isinstance(item.extra, Mapping):
        return item
    extra = {}
    for name, value in item.extra.items():
        try:
            if value is not None or name not in (*source.array_types, *source.other_pictures):
                extra[name] = _second_value(name, value, source, roots) or value
        except BadRow as error:
            return Skip(item.image_id, item.where, f"its {name} cannot be kept: {error}")
    return item._replace(extra=extra)


def _second_value(
    name: str, value: Any, source: Source, roots: list[AnyPath]
) -> SecondValue | None:
    if isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 0:
        return SecondValue(_READY, value)
    if name in source.array_types:
        with suppress(TypeError, ValueError):  # Uneven lists, and those with gaps, stay JSON.
            return SecondValue(_READY, np.array(value, source.array_types[name]))
    elif name in source.other_pictures:
        path, content = picture_of(value)
        if content is None and path and roots:
            places = [root / path for root in roots]
            content = next((place for place in places if place.is_file()), places[0])
        return None if content is None else SecondValue(_PICTURE, content)
    return None


class _MaskFolder:
    """A mask has its image's name, perhaps with `_mask` added, and any of its last folders."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder, self._prefix = folder, f"{folder.resolve()}/"
        names = sorted(filter(is_picture, folder.walk()))
        self._names = {_MASK_ENDING.sub("", bare(bare(name))): name for name in names}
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
                yield with_files(item, {"mask.png": mask})
            else:
                lacking += 1
                yield item
        if lacking:
            logger.warning(
                "{} has no mask for {}. Join the columns with missing='drop'.",
                *(self._folder, count_text(lacking, "image")),
            )
