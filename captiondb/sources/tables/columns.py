"""Telling which columns of a table hold the image, the captions and the id."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NoReturn

from captiondb.errors import CaptionDBError
from captiondb.sources.base import NO_CAPTIONS, POSITION, SourceOptions
from captiondb.sources.finding.names import PICTURES
from captiondb.sources.tables.fields import BadRow, ImageCell, is_absent, is_url, picture_of

# Names without case, spaces or punctuation. Earlier groups win; two of one group are ambiguous.
_IMAGES = (
    ("image",),
    ("filename",),
    ("filepath", "imagepath", "imagename", "imagefile", "imagefilename", "imgpath", "imgname"),
    ("img", "images", "file", "path", "photo", "picture", "jpg", "png", "imagebytes"),
)
_CAPTIONS = (
    ("captions",),
    ("caption",),
    ("text", "txt"),
    ("sentences", "conversations"),
    ("comment", "sentence", "sentencesraw", "raw", "messages"),
    ("title", "description", "descriptions", "prompt", "alttext", "alt"),
)
_IDS = ("imageid", "cocoid", "imgid", "id", "key")
_ROW_IDS = ("id", "key")  # These may number the rows rather than the images.
_NUMBERED = re.compile(r"(caption|text|sentence|comment)\d+")
_PICTURE_NAME = re.compile(
    rf"({'|'.join(map(re.escape, PICTURES))})(\.\d+)?(#\d+)?\s*$", re.IGNORECASE
)
_NUMBER = re.compile(r"[-+\d\s.,:/eE%]*")


@dataclass(frozen=True)
class Roles:
    """Which columns hold what. A stopped pack on Ray holds a hash of its `repr`."""

    image: str | None
    captions: tuple[str, ...]
    image_id: str | None = None
    name: str | None = None  # of an image whose content is in the table
    split: str | None = None
    folder: str | None = None  # that `image` lies in
    id_may_be_per_row: bool = False
    spare_captions: tuple[str, ...] = ()  # for a row that lacks the caption column
    embedded: bool = False  # whether the table holds the images themselves

    def __str__(self) -> str:
        chosen = {"image": self.image, "caption": ",".join(self.captions), "id": self.image_id}
        return ", ".join(f"{role} column {name!r}" for role, name in chosen.items() if name)


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def names_picture(value: Any) -> bool:
    return isinstance(value, str) and bool(_PICTURE_NAME.search(value[-32:]))


def is_known(name: str, options: SourceOptions) -> bool:
    """Whether a cell reads as the name of a column."""
    told = (options.image_column, options.caption_column, options.id_column)
    groups = (*_IMAGES, *_CAPTIONS, _IDS, ("url", "imageurl"), [plain(n) for n in told if n])
    return any(plain(name) in group for group in groups if not plain(name).isdigit())


def choose_roles(
    source: str, sample: Sequence[Mapping[str, Any]], options: SourceOptions, *, with_images: bool
) -> Roles:
    """By the flags, then by the columns' names, then by what the first rows hold."""
    return _Chooser(source, sample, options).roles(with_images)


class _Chooser:
    """Chooses the roles from a sample of rows, and refuses where two columns fit alike."""

    def __init__(
        self, source: str, sample: Sequence[Mapping[str, Any]], options: SourceOptions
    ) -> None:
        self.source, self.options = source, options
        self.values: dict[str, list[Any]] = {}
        for row in sample:
            for name, value in row.items():
                values = self.values.setdefault(name, [])
                if not is_absent(value) and not (isinstance(value, str) and not value.strip()):
                    values.append(value)

    def roles(self, with_images: bool) -> Roles:
        told = self.options.id_column
        image_id = self._told(told, "id") if told and told != POSITION else None
        if told is None:
            ids = (name for known in _IDS for name in self._called(known) if self.values[name])
            image_id = next(ids, None)
        if self.options.caption_column == NO_CAPTIONS and not with_images:
            return self._naming_roles(image_id)
        image = self._image()
        if image is None and image_id is None and list(self.values) == ["1", "2"]:  # no header
            fits = self._mostly("2", _is_text) and not self._mostly("1", is_url)
            image_id = "1" if fits and not self._mostly("1", _is_sentence) else None
        if image is None and with_images:
            self._refuse_urls()
            image = image_id  # Ids are often file names without their suffix.
        if image is None and image_id is None:
            self._refuse("has no image column", "image")
        embedded = image is not None and self._mostly(image, _is_embedded)
        texts = [*self._called(*chain(*_CAPTIONS)), self.options.caption_column]
        others = [name for name in self.values if name != image and name not in texts]
        names = [name for name in others if embedded and self._mostly(name, _is_named)]
        folders = [n for n in self._called("filepath") if not self._mostly(n, _is_named)]
        captions = self._captions({image, image_id, *names})
        return Roles(
            image,
            captions,
            image_id=None if image_id == image and self._mostly(image, _is_named) else image_id,
            name=names[0] if names else None,
            split=next(iter(self._called("split")), None),
            folder=folders[0] if folders and plain(image or "") == "filename" else None,
            id_may_be_per_row=told is None and plain(image_id or "") in _ROW_IDS,
            spare_captions=tuple(
                name
                for group in _CAPTIONS[: 0 if self.options.caption_column else 3]
                for name in self._called(*group)
            ),
            embedded=embedded,
        )

    def _naming_roles(self, image_id: str | None) -> Roles:
        """Of a table of fields: one column names the record, and all others are its fields."""
        if image_id is not None and not self.options.image_column:
            return Roles(None, (), image_id)
        if (image := self._image()) is None:
            self._refuse("has no id column", "id")
        return Roles(image, (), image_id if self.options.id_column else None)

    def _image(self) -> str | None:
        if self.options.image_column:
            image = self._told(self.options.image_column, "image")
            if self._mostly(image, is_url):
                self._refuse_urls()
            return image
        local = [name for name in self.values if not self._mostly(name, is_url)]
        named = [[name for name in self._called(*group) if name in local] for group in _IMAGES]
        for test in (_is_embedded, _is_named):
            fitting = [name for name in local if self._mostly(name, test)]
            if test is _is_embedded:  # Embeddings and masks are arrays too.
                fitting = [name for name in fitting if self._is_image(name, named)]
            for group in ([name for name in group if name in fitting] for group in named):
                if group:
                    return self._only(group, "image")
            if fitting:
                return self._only(fitting, "image")
        return next((self._only(group, "image") for group in named if group), None)

    def _is_image(self, name: str, named: list[list[str]]) -> bool:
        return any(name in group for group in named) or self._mostly(name, _is_picture_content)

    def _captions(self, taken: set[str | None]) -> tuple[str, ...]:
        if told := self.options.caption_column:
            names = [told] if told in self.values else told.split(",")
            return tuple(self._told(name, "caption") for name in names)
        free = [name for name in self.values if name not in taken]
        for group in _CAPTIONS:
            if names := [name for name in self._called(*group) if name in free]:
                return (self._only(names, "caption"),)
        if numbered := [name for name in free if _NUMBERED.fullmatch(plain(name))]:
            return tuple(numbered)
        texts = [
            name for name in free if self._mostly(name, _is_text) and plain(name) != "split"
        ] or [name for name in free if name.isdigit() and len(free) == 1]
        if len(texts) > 1 and all(name.isdigit() for name in texts):  # There is no header.
            texts = [name for name in texts if self._mostly(name, _is_sentence)] or texts
        if len(texts) != 1:
            self._refuse("has no caption column", "caption")
        return (texts[0],)

    def _called(self, *known: str) -> list[str]:
        return [name for name in self.values if plain(name) in known]

    def _mostly(self, name: str | None, test: Callable[[Any], bool]) -> bool:
        values = self.values.get(name or "", [])
        return bool(values) and 2 * sum(map(test, values)) >= len(values)

    def _told(self, name: str, role: str) -> str:
        """A column by its name, or by its number from 1."""
        if name in self.values:
            return name
        if names := self._called(plain(name)):
            return self._only(names, role)
        if name.isdecimal() and 1 <= int(name) <= len(self.values):
            return list(self.values)[int(name) - 1]
        self._refuse(f"has no column {name!r}", role)

    def _only(self, names: list[str], role: str) -> str:
        if len(names) > 1:
            self._refuse(f"has several columns that may hold the {role}", role, names)
        return names[0]

    def _refuse(self, problem: str, role: str, names: list[str] | None = None) -> NoReturn:
        found = ", ".join(" ".join(name.split())[:40] for name in (names or list(self.values))[:30])
        raise CaptionDBError(
            f"{self.source} {problem} (found: {found}). Name one with --{role}-column."
        )

    def _refuse_urls(self) -> None:
        if any(self._mostly(name, is_url) for name in self.values):
            raise CaptionDBError(
                f"{self.source} lists URLs, not image files. Download them with img2dataset, "
                "and pack the folder that it writes."
            )


def _picture(value: Any) -> ImageCell:
    with suppress(BadRow):
        return picture_of(value[0] if isinstance(value, list) and value else value)
    return ImageCell()


def _is_embedded(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    picture = _picture(value)
    return picture.content is not None or (isinstance(first, Mapping) and picture.name is not None)


def _is_picture_content(value: Any) -> bool:
    content = _picture(value).content
    if isinstance(content, bytes):
        return content.startswith((b"\xff\xd8", b"\x89PNG", b"RIFF", b"GIF8", b"BM", b"II*", b"MM"))
    return content is None or hasattr(content, "getpixel") or getattr(content, "ndim", 0) == 3


def _is_named(value: Any) -> bool:
    return names_picture(_picture(value).name) and not is_url(_picture(value).name)


def _is_text(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    return isinstance(value, str) and not (
        _NUMBER.fullmatch(value) or is_url(value) or names_picture(value)
    )


def _is_sentence(value: Any) -> bool:
    return isinstance(value, str) and " " in value.strip()
