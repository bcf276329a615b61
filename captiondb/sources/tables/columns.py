"""Telling which columns of a table hold the image, the captions and the id."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, NoReturn

from captiondb.errors import CaptionDBError
from captiondb.sources.base import NO_CAPTIONS, POSITION, SourceOptions
from captiondb.sources.splits import canonical, is_split, is_split_field, split_in
from captiondb.sources.tables import cells, nested
from captiondb.sources.tables.fields import (
    is_url,
)

# Names without case, spaces or punctuation. Earlier groups win; two of one group are ambiguous.
_IMAGES = (
    ("image",),
    ("filename",),
    ("filepath", "imagepath", "imagename", "imagefile", "imagefilename", "imgpath", "imgname"),
    ("img", "images", "file", "path", "photo", "picture", "jpg", "png", "imagebytes"),
)
_CAPTIONS = (("captions",), ("caption",), ("text", "txt"), ("sentences", "conversations"))
_LESSER_CAPTIONS = ("comment", "sentence", "sentencesraw", "raw", "messages")
_ANSWERS = ("response", "completion", "answer", "answers", "output", "chosen", "assistant", "gpt")
_DESCRIPTIONS = ("description", "descriptions")
_TITLES = ("title", "alttext", "alt", "prompt")  # These may stand beside the real captions.
_TEXTS = (*chain(*_CAPTIONS), *_LESSER_CAPTIONS, *_DESCRIPTIONS, *_TITLES)
_IDS = ("imageid", "cocoid", "imgid", "id", "key")
_ROW_IDS = ("id", "key")  # These may number the rows rather than the images.
_YES, _NO = ("true", "1", "yes"), ("false", "0", "no")
_ABOUT_CAPTIONS = re.compile(r"negative|^caption.*(prompt|instruction|model|source)s?$")
_NUMBERED = re.compile(r"(caption|text|sentence|comment)\d+")


class MissingColumn(CaptionDBError):
    """The rows seen so far lack a column. Later ones may have it."""


@dataclass(frozen=True)
class Roles:
    """Which columns hold what."""

    image: str | None
    captions: tuple[str, ...]
    image_id: str | None = None
    name: str | None = None  # of an image whose content is in the table
    split: str | None = None
    folder: str | None = None  # that `image` lies in
    id_may_be_per_row: bool = False
    spare_captions: tuple[str, ...] = ()  # for a row that lacks the caption column
    embedded: bool = False  # whether the table holds the images themselves
    dotted: tuple[str, ...] = ()  # those that lie inside other columns
    serialized: tuple[str, ...] = ()  # captions: lists written as text
    other_texts: tuple[str, ...] = ()
    other_pictures: tuple[str, ...] = ()

    def split_of(self, fields: Mapping[str, Any], image_name: str | None) -> Any:
        if self.split == self.image:
            return split_in((image_name or "").rpartition("/")[0])
        column = str(self.split)
        value = fields[column] if column in fields else nested.reach(fields, column)
        if own := _flagged_split(column):
            other = "test" if canonical(own) == "train" else "train"
            return own if str(value).lower() in _YES else other
        return value

    def __str__(self) -> str:
        chosen = {"image": self.image, "caption": ",".join(self.captions), "id": self.image_id}
        chosen["split"] = self.split
        return ", ".join(f"{role} column {name!r}" for role, name in chosen.items() if name)


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@cache
def _flagged_split(column: str) -> str | None:
    """As in `is_valid` or `is_training_image`. `is_valid_url` says something else."""
    own = split_in(column[2:]) if column[:2].lower() == "is" else None
    return None if own == "valid" and plain(column) != "isvalid" else own


def caption_field(fields: Mapping[str, Any]) -> str | None:
    """Of one sample's JSON, by the names alone."""
    names = {plain(name): name for name, value in fields.items() if value is not None}
    ending = [name for name in names if name.endswith(("caption", "captions"))]
    known = (*chain(*_CAPTIONS), "messages", *ending[: len(ending) == 1], *_ANSWERS[:3])
    return next((names[name] for name in (*known, *_DESCRIPTIONS) if name in names), None)


def is_known(name: str, options: SourceOptions) -> bool:
    """Whether a cell reads as the name of a column."""
    told = (options.image_column, options.caption_column, options.id_column)
    own = [plain(spelling) for one in told if one for spelling in (one, one.partition(".")[0])]
    groups = (*_IMAGES, _TEXTS, _IDS, ("url", "imageurl", "imageurls"), own)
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
                if not cells.is_blank(value):
                    values.append(value)
        self._sample = sample
        self._dotted: list[str] = []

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
            fits = self._mostly("2", cells.is_text) and not self._mostly("1", is_url)
            image_id = "1" if fits and not self._mostly("1", cells.is_sentence) else None
        if image is None and with_images:
            self._refuse_urls()
            image = image_id  # Ids are often file names without their suffix.
        if image is None and image_id is None:
            self._refuse("has no image column", "image")
        pictures = [value for value in self.values.get(image or "", []) if cells.has_picture(value)]
        embedded = bool(pictures) and 2 * sum(map(cells.is_embedded, pictures)) >= len(pictures)
        texts = [*self._called(*_TEXTS), self.options.caption_column]
        others = [name for name in self.values if name != image and name not in texts]
        names = [name for name in others if embedded and self._mostly(name, cells.is_named)]
        folders = [n for n in self._called("filepath") if not self._mostly(n, cells.is_named)]
        taken = {None if self._mostly(image, cells.chat_in) else image, image_id, *names}
        captions = self._captions([name for name in self.values if name not in taken])
        roots = {nested.root_of(name, self.values.keys() - self._dotted) for name in self._dotted}
        rest = [name for name in self.values if name not in {image, *taken, *captions, *roots}]
        # Where the images are files, their folders are looked at once all have been found.
        is_by_folder = embedded and all(map(cells.is_in_a_split, pictures))
        return Roles(
            image,
            captions,
            image_id=None
            if image_id == image and self._mostly(image, cells.is_named)
            else image_id,
            name=names[0] if names else None,
            split=self._split(rest) or (image if is_by_folder else None),
            folder=folders[0] if folders and plain(image or "") == "filename" else None,
            id_may_be_per_row=told is None and plain(image_id or "") in _ROW_IDS,
            spare_captions=tuple(
                name
                for group in _CAPTIONS[: 0 if self.options.caption_column else 3]
                for name in self._called(*group)
            ),
            embedded=embedded,
            dotted=tuple(self._dotted),
            serialized=tuple(name for name in captions if self._is_serialized(name)),
            other_texts=(*filter(self._has_prose, rest), *self._inner(rest)),
            other_pictures=tuple(name for name in rest if self._is_other_picture(name, image)),
        )

    def _naming_roles(self, image_id: str | None) -> Roles:
        """Of a table of fields: one column names the record, and all others are its fields."""
        if image_id is not None and not self.options.image_column:
            return Roles(None, (), image_id, dotted=tuple(self._dotted))
        if (image := self._image()) is None:
            self._refuse("has no id column", "id")
        image_id = image_id if self.options.id_column else None
        return Roles(image, (), image_id, dotted=tuple(self._dotted))

    def _split(self, free: list[str]) -> str | None:
        """`split`, a column of splits' names, one such as `is_valid`, or `*.split`."""
        filled = [name for name in free if self.values[name]]
        holding = [name for name in filled if all(map(is_split, self.values[name]))]
        holding += [n for n in filled if any(is_split_field(n, one) for one in self.values[n])]
        flags = [
            name
            for name in filled
            if _flagged_split(name)
            if all(str(value).lower() in _YES + _NO for value in self.values[name])
        ]
        inner = [
            f"{name}.split"
            for name in filled
            if isinstance(first := self.values[name][0], Mapping) and name != "extra"
            if is_split(first.get("split"))
        ]
        return next(iter(self._called("split") + holding + flags + inner), None)

    def _image(self) -> str | None:
        if self.options.image_column:
            image = self._told(self.options.image_column, "image")
            if self._mostly(image, cells.is_link):
                self._refuse_urls()
            return image
        local = [name for name in self.values if not self._mostly(name, cells.is_link)]
        named = [[name for name in self._called(*group) if name in local] for group in _IMAGES]
        if any(named):  # A caption may end in the name of a file.
            local = [name for name in local if name not in self._called("caption", "captions")]
        for test in (cells.is_embedded, cells.is_named):
            fitting = [name for name in local if self._mostly(name, test)]
            if test is cells.is_embedded:  # Embeddings and masks are arrays too.
                fitting = [name for name in fitting if self._is_image(name, named)]
            for group in ([name for name in group if name in fitting] for group in named):
                if group:
                    return self._only(group, "image")
            if fitting:
                return self._only(fitting, "image")
        chats = [name for name in local if any(map(cells.has_image_inside, self.values[name]))]
        return next((self._only(group, "image") for group in (*named, chats) if group), None)

    def _is_image(self, name: str, named: list[list[str]]) -> bool:
        return any(name in group for group in named) or self._mostly(name, cells.is_picture_content)

    def _is_other_picture(self, name: str, image: str | None) -> bool:
        """Rather than the same picture under another name."""
        if self._mostly(name, cells.is_embedded):
            return self._mostly(name, cells.is_picture_content)
        ends = [
            [
                (cells.first_picture(value).name or "").rpartition("/")[2]
                for value in self.values.get(one, [])
            ]
            for one in (name, image or "")
        ]
        return self._mostly(name, cells.is_named) and ends[0] != ends[1]

    def _captions(self, free: list[str]) -> tuple[str, ...]:
        if told := self.options.caption_column:
            names = [told] if told in self.values else told.split(",")
            return tuple(self._told(name, "caption") for name in names)
        answers = [
            name
            for name in free
            if self._mostly(name, cells.has_answers)
            or (plain(name) in _ANSWERS and self._mostly(name, cells.may_answer))
        ]
        free = [name for name in free if name in answers or not self._asks(name, bool(answers))]

        def called(*known: str) -> list[str]:
            return [name for name in self._called(*known) if name in free]

        for group in _CAPTIONS:
            if names := called(*group):
                if self._mostly(names[0], cells.is_question):
                    names += [n for n in free if n not in names and self._has_prose(n)]
                return (self._only(names, "caption"),)
        if numbered := [name for name in free if _NUMBERED.fullmatch(plain(name))]:
            return tuple(numbered)
        texts = [
            name for name in free if self._mostly(name, cells.is_text) and plain(name) != "split"
        ]
        prose = [name for name in free if self._has_prose(name)]
        rivals = [name for name in texts if not _ABOUT_CAPTIONS.search(plain(name))]
        captions = [name for name in rivals if "caption" in plain(name)]
        titles = called(*_TITLES)
        for names in (
            [name for name in captions if name in prose],
            [name for name in captions if plain(name).endswith(("caption", "captions"))],
            called(*_LESSER_CAPTIONS),
            answers and answers + called(*_DESCRIPTIONS, *_TITLES),
            called(*_DESCRIPTIONS) and called(*_DESCRIPTIONS) + titles,
            titles and titles + [name for name in prose if name in rivals] + self._inner(free),
        ):
            if names:
                return (self._only(list(dict.fromkeys(names)), "caption"),)
        texts = texts or [name for name in free if name.isdigit() and len(free) == 1]
        if len(texts) > 1 and all(name.isdigit() for name in texts):  # There is no header.
            texts = [name for name in texts if self._mostly(name, cells.is_sentence)] or texts
        if len(texts) != 1:
            self._refuse("has no caption column", "caption")
        return (texts[0],)

    def _inner(self, names: list[str]) -> list[str]:
        firsts = ((name, value) for name in names for value in self.values[name][:1])
        return [dotted for first in firsts for dotted in cells.inner_captions(*first)]

    def _asks(self, name: str, is_answered: bool) -> bool:
        if self._mostly(name, cells.chat_in):
            return True
        return is_answered and (plain(name) == "prompt" or self._mostly(name, cells.is_question))

    def _has_prose(self, name: str) -> bool:
        """Sentences that differ from row to row, as those of a licence do not."""
        values = self.values[name]
        varies = len(values) < 3 or any(repr(value) != repr(values[0]) for value in values)
        return self._mostly(name, cells.is_prose) and varies

    def _is_serialized(self, name: str) -> bool:
        texts = [value for value in self.values[name] if isinstance(value, str)]
        return bool(texts) and 10 * sum(map(cells.is_list_as_text, texts)) >= len(texts)

    def _called(self, *known: str) -> list[str]:
        return [name for name in self.values if plain(name) in known]

    def _mostly(self, name: str | None, test: Callable[[Any], object]) -> bool:
        values = self.values.get(name or "", [])
        return bool(values) and 2 * sum(bool(test(value)) for value in values) >= len(values)

    def _told(self, name: str, role: str) -> str:
        """A column by its name, by its number from 1, or by a dotted name that leads into one."""
        if name in self.values:
            return name
        if names := self._called(plain(name)):
            return self._only(names, role)
        if name.isdecimal() and 1 <= int(name) <= len(self.values):
            return list(self.values)[int(name) - 1]
        reached = [nested.reach(row, name) for row in self._sample]
        values = [value for value in reached if not cells.is_blank(value)]
        if not values:
            self._refuse(f"has no column {name!r}", role)
        self.values[name] = values
        self._dotted.append(name)
        return name

    def _only(self, names: list[str], role: str) -> str:
        if len(names) > 1:
            self._refuse(f"has several columns that may hold the {role}", role, names)
        return names[0]

    def _refuse(self, problem: str, role: str, names: list[str] | None = None) -> NoReturn:
        every = (
            dotted
            for name, values in self.values.items()
            for dotted in nested.dotted_names(name, next(iter(values), None))
        )
        found = ", ".join(" ".join(name.split())[:40] for name in (names or list(every))[:30])
        raise (CaptionDBError if names else MissingColumn)(
            f"{self.source} {problem} (found: {found}). Name one with --{role}-column."
        )

    def _refuse_urls(self) -> None:
        if any(self._mostly(name, cells.is_link) for name in self.values):
            raise urls_refusal(self.source)


def urls_refusal(source: str) -> CaptionDBError:
    return CaptionDBError(
        f"{source} lists URLs, not image files. Download them with img2dataset, and pack the "
        "folder that it writes. If you have the files, name the column of their names or ids with "
        "--image-column."
    )
