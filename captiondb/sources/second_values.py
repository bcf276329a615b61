"""A source's arrays and second pictures, for `--keep-columns`.

They travel among an item's extra fields, each as a `SecondValue`, until `pack` takes them out.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, split_name
from captiondb.fs.resolve import as_path
from captiondb.fs.zips import unzipped
from captiondb.runtime.messages import count_text, logger
from captiondb.sources.base import BadRow, Item, Skip
from captiondb.sources.cells import picture_of
from captiondb.sources.finder import images_folder
from captiondb.sources.names import MASK_ENDING, MASK_FOLDERS, bare, is_picture
from captiondb.sources.spec import Source, SourceSpec

ARRAY_SUFFIXES = ("npy", "npz")
PICTURE, READY = "picture", "ready"


@dataclass(frozen=True)
class SecondValue:
    """`content` is a file's bytes or its path, unless it is ready for a `ColumnWriter`."""

    kind: str  # an array file's suffix, `PICTURE` or `READY`
    content: Any


def is_array_file(suffix: str) -> bool:
    return suffix.lower().rpartition(".")[2] in ARRAY_SUFFIXES


def with_files(fields: Mapping[str, Any], files: Mapping[str, Any]) -> dict[str, Any]:
    """By suffix: `latent.npy` becomes the column `latent`, and `npy` the column `npy`."""
    fields = dict(fields)
    for suffix, content in files.items():
        name, _, kind = suffix.rpartition(".")
        name = suffix if not name or name in fields else name
        fields[name] = SecondValue(kind.lower() if is_array_file(kind) else PICTURE, content)
    return fields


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


def keep_second_values(source: Source) -> None:
    """Mark what a column file is to hold, or say what is left out for want of one."""
    spec, base = source.spec, source.spec.tables[0].base
    folder = _mask_folder(spec)
    if not spec.options.keeps_columns:
        if folder is not None:
            logger.warning("{} is not kept as the images' masks. See --keep-columns.", folder)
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
                extra[name] = _second_value(name, value, spec, roots) or value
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
            places = [root / path for root in roots]
            content = next((place for place in places if place.is_file()), places[0])
        return None if content is None else SecondValue(PICTURE, content)
    return None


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
