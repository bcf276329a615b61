"""Which columns hold the image, the captions and the id. Every format has them chosen here.

A role is taken on a strong sign: a flag, a usual name, or contents that can be nothing else.
Without one, the source is refused with the candidates and the flag that names one.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NoReturn

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.runtime.messages import progress_bar
from captiondb.sources import cells, nested
from captiondb.sources.base import POSITION, PREVIEWED, REMARK, Row, Skip, SourceOptions
from captiondb.sources.names import CAPTION_SUFFIXES, LESSER_SUFFIXES
from captiondb.sources.splits import SPLIT_CELL, SplitColumns
from captiondb.store.conversations import is_question

# A sample is a picture with files beside it. As a row, it has the picture in this cell, the fields
# of its JSON, and a cell such as `.txt` for each other text.
SAMPLE = "@image"
# An export as `messages` has these columns: the fields of each answer, as JSON, and whether the
# messages were only made up around a caption.
ANSWER_FIELDS, IS_CAPTION = "answer_fields", "is_caption"

# Names without case, spaces or punctuation. Earlier groups win; two of one group are ambiguous.
SYSTEM = ("system", "systemprompt", "systeminstruction")
_IMAGES = (
    ("image",),
    ("filename",),
    ("filepath", "imagepath", "imagename", "imagefile", "imagefilename", "imgpath", "imgname"),
    ("img", "images", "file", "path", "photo", "picture", "jpg", "png", "imagebytes"),
)
_CAPTIONS = (("captions",), ("caption",), ("text", "txt"), ("sentences", "conversations"))
_LESSER_CAPTIONS = ("comment", "sentence", "sentencesraw", "raw", "messages")
_ANSWERS = ("response", "completion", "answer", "answers", "output", "chosen", "assistant", "gpt")
_QUESTIONS = ("question", "questions", "query", "problem", "prompt", "user", "human", "input")
_DESCRIPTIONS = ("description", "descriptions")
_TITLES = ("title", "alttext", "alt", "prompt")  # These may stand beside the real captions.
_TEXTS = (*chain(*_CAPTIONS), *_LESSER_CAPTIONS, *_DESCRIPTIONS, *_TITLES)
_IDS = ("imageid", "cocoid", "imgid", "id", "key")
_ROW_IDS = ("id", "key")  # These may number the rows rather than the images.
_ABOUT_CAPTIONS = re.compile(
    r"negative|^caption.*(prompt|instruction|model|source|licen[sc]e|right|credit|author|"
    r"attribution|lang|language|locale|url)s?$"
)
_NUMBERED = re.compile(r"(caption|text|sentence|comment)\d+")
_FILES = tuple(f".{suffix}" for suffix in CAPTION_SUFFIXES)
_LESSER_FILES = tuple(f".{suffix}" for suffix in (*LESSER_SUFFIXES, "json"))
_SPARE = ("captions", *_FILES, "caption", "text", "txt", "conversations", "messages")
_NO_CAPTIONS = "has no caption column"
_SAMPLE_ROWS = 200
_SAMPLE_ROWS_WITH_IMAGES = 8
_MOST_COLUMNS = 500


class MissingColumn(CaptionDBError):
    """The rows seen so far lack a column. Later ones may have it."""


class SeveralColumns(CaptionDBError):
    """More than one column may have a role."""


@dataclass(frozen=True)
class Roles:
    """Which columns hold what."""

    image: str | None = None
    captions: tuple[str, ...] = ()
    image_id: str | None = None
    splits: SplitColumns = field(default_factory=SplitColumns)
    name: str | None = None  # of an image whose content is in the table
    folder: str | None = None  # that `image` lies in
    embedded: bool = False  # whether the table holds the images themselves
    id_may_be_per_row: bool = False
    text_ids: bool = False  # whether a stream's ids become text, since some of its first are
    spare_captions: tuple[str, ...] = ()  # for a row that does not have the caption column at all
    uses_spares: bool = False  # whether any of the first rows has one of those
    dotted: tuple[str, ...] = ()  # the columns that lie inside others
    verbatim: tuple[str, ...] = ()  # caption columns whose texts are themselves JSON
    answers: bool = False  # whether the captions answer questions
    questions: tuple[str, ...] = ()  # the columns that together ask them
    exported: bool = False  # whether the rows are records as `export` writes them
    guessed: bool = False  # whether only a name or a layout says that the captions are captions
    other_texts: tuple[str, ...] = ()  # the columns that might have been the captions
    other_pictures: tuple[str, ...] = ()  # the columns that might have been the image

    @property
    def columns(self) -> dict[str, str]:
        """By role, those that a flag could name."""
        is_sample = self.image == SAMPLE
        chosen = {
            "image": None if is_sample else self.image,
            "caption": ",".join(self.captions),
            "id": None if is_sample else self.image_id,
            "split": self.splits.column or ",".join(self.splits.flags),
        }
        return {role: name for role, name in chosen.items() if name}


@lru_cache(4096)
def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@lru_cache(4096)
def is_numbered(name: str, first: str) -> bool:
    """As `caption_2` is beside `caption` or `caption_1`."""
    numbered = _NUMBERED.fullmatch(plain(name))
    return numbered is not None and numbered[1] == plain(first).rstrip("0123456789")


def is_known(name: str, options: SourceOptions) -> bool:
    """Whether a cell reads as the name of a column."""
    told = (options.image_column, options.caption_column, options.id_column)
    own = [plain(spelling) for one in told if one for spelling in (one, one.partition(".")[0])]
    groups = (*_IMAGES, _TEXTS, _IDS, ("url", "imageurl", "imageurls"), own)
    return any(plain(name) in group for group in groups if not plain(name).isdigit())


def choose_roles(
    source: str,
    rows: Iterable[Row | Skip],
    options: SourceOptions,
    *,
    with_images: bool = True,
    has_schema: bool = False,
    most: int | None = None,
) -> Roles | None:
    """Choose by the flags, then by the columns' names, then by what the first rows hold.

    It reads on for as long as a column is lacking. An empty table has no roles.

    Args:
        source: The source's name, for messages.
        rows: The table's rows.
        options: What the user said.
        with_images: Whether the images are wanted, or only their ids or names.
        has_schema: Whether every row has the same columns.
        most: How many later rows may be read, where the rows may never end.
    """
    rest, sample = iter(rows), _Sample(options)
    for row in islice(rest, _SAMPLE_ROWS):
        sample.add(row)
        is_enough = len(sample.rows) >= _SAMPLE_ROWS_WITH_IMAGES and not isinstance(row, Skip)
        if is_enough and any(map(_is_heavy, sample.rows[-1].values())):
            break
    later = islice(rest, most)
    if not (sample.rows or sample.read_on(later)):
        return None
    while True:
        try:
            roles = _Chooser(source, sample, options, with_images).roles()
        except MissingColumn:
            if has_schema or not sample.read_on(later):
                raise
            continue
        # A mixture may open with rows that have no image, whose ids would be taken for names.
        may_come = not has_schema or not sample.filled >= sample.rows[0].keys()
        by_id = roles.image == roles.image_id and may_come and not options.image_column
        lacks_image = with_images and (by_id or roles.image not in {*sample.filled, *roles.dotted})
        lacks_captions = not (roles.captions or options.no_captions)
        if not (lacks_image and sample.read_on(later)) and not (
            lacks_captions and sample.read_on(islice(later, PREVIEWED))
        ):
            return roles


def _is_heavy(value: Any) -> bool:
    content = cells.first_picture(value).content
    return content is not None and not isinstance(content, AnyPath)


class _Sample:
    """The first rows, and those later ones that fill a new column."""

    def __init__(self, options: SourceOptions) -> None:
        self.rows: list[Mapping[str, Any]] = []
        self.filled: set[str] = set()
        self.unread: dict[str, None] = {}  # the suffixes of files that lie beside the pictures
        told = (options.image_column, options.caption_column, options.id_column)
        self._dotted = [name for one in told if one and "." in one for name in one.split(",")]

    def add(self, row: Row | Skip) -> None:
        if not isinstance(row, Skip):
            self.rows.append(row[1])
            self.filled.update(self._filled_in(row[1]))
        elif row.kind == REMARK and row.where:
            self.unread[row.where] = None

    def _filled_in(self, row: Mapping[str, Any]) -> Iterator[str]:
        """Its columns, the dotted names that lead somewhere, and a mark for a turn's image."""
        yield from (name for name, value in row.items() if not cells.is_blank(value))
        yield from (f"/{n}" for n in self._dotted if not cells.is_blank(nested.reach(row, n)))
        if any(map(cells.has_image_inside, row.values())):
            yield "/"

    def read_on(self, rows: Iterator[Row | Skip]) -> bool:
        """Up to a row that fills a new column. Returns False if there is none."""
        with progress_bar("Looking for columns") as bar:
            for row in rows if len(self.filled) <= _MOST_COLUMNS else ():
                bar.update()
                if not isinstance(row, Skip) and not self.filled >= {*self._filled_in(row[1])}:
                    self.add(row)
                    return True
        return False


class _Chooser:
    """Chooses the roles from a sample of rows, and refuses where two columns fit alike."""

    def __init__(
        self, source: str, sample: _Sample, options: SourceOptions, with_images: bool
    ) -> None:
        self.source, self.options, self._with_images = source, options, with_images
        self.values: dict[str, list[Any]] = {}
        for row in sample.rows:
            for name, value in row.items():
                values = self.values.setdefault(name, [])
                if not cells.is_blank(value):
                    values.append(value)
        self._is_sample = self.values.pop(SAMPLE, None) is not None
        self.values.pop(SPLIT_CELL, None)
        self._sample, self._unread = sample.rows, list(sample.unread)
        self._dotted: list[str] = []

    def roles(self) -> Roles:
        options, image_id = self.options, self._id()
        if options.no_captions and not self._with_images:
            return self._naming_roles(image_id)
        image, image_id = (SAMPLE, image_id) if self._is_sample else self._image_and_id(image_id)
        embedded = self._mostly(image, cells.is_embedded, among=cells.has_picture)
        texts = [*self._called(*_TEXTS), options.caption_column]
        others = [name for name in self.values if name != image and name not in texts]
        names = [name for name in others if embedded and self._mostly(name, cells.is_named)]
        names = [name for name in names if not self._mostly(name, cells.holds_a_picture)]
        folders = [n for n in self._called("filepath") if not self._mostly(n, cells.is_named)]
        taken = {None if self._mostly(image, cells.chat_in) else image, image_id, *names}
        captions = self._captions([name for name in self.values if name not in taken])
        spare = self._spare(captions)
        roots = {nested.root_of(name, self.values.keys() - self._dotted) for name in self._dotted}
        taken |= {image, *captions, *spare}
        rest = [name for name in self.values if name not in taken and name not in roots]
        other_texts = (*filter(self._may_be_captions, rest), *self._inner(rest))
        if not (captions or options.no_captions) and (other_texts or self._unread):
            self._refuse(_NO_CAPTIONS, "caption", [*other_texts, *self._unread])

        is_chat = any(self._mostly(name, cells.has_answers) for name in captions)
        is_chat = is_chat or (captions == ("messages",) and ANSWER_FIELDS in self.values)
        answers = is_chat or any(plain(name) in _ANSWERS for name in captions)
        columns = self.values.keys()
        exported = captions == ("captions",) and "image_id" in columns
        exported = exported and not columns.isdisjoint(("extra", "text", ".txt"))
        ids = [nested.reach(row, image_id or "") for row in self._sample]
        return Roles(
            image,
            captions,
            None if image_id == image and self._mostly(image, cells.is_named) else image_id,
            SplitColumns.of(self.values, taken - {*spare}),
            name=names[0] if names else None,
            folder=folders[0] if folders and plain(image or "") == "filename" else None,
            embedded=embedded,
            # A `key` beside the image's own bytes is the sample's, as in a tar.
            id_may_be_per_row=not options.id_column
            and plain(image_id or "") in (("id",) if embedded else _ROW_IDS),
            text_ids=any(isinstance(one, str) or (self._is_sample and one is None) for one in ids),
            spare_captions=spare,
            uses_spares=not columns.isdisjoint(spare),
            dotted=tuple(self._dotted),
            verbatim=tuple(name for name in captions if self._mostly(name, cells.is_other_json)),
            answers=answers,
            questions=self._questions(captions) if answers else (),
            exported=exported,
            guessed=not (options.caption_column or options.no_captions or exported or is_chat),
            other_texts=() if exported else other_texts,
            other_pictures=tuple(
                name for name in rest if not self._is_sample and self._is_other_picture(name, image)
            ),
        )

    def _id(self) -> str | None:
        told = self.options.id_column
        if told == POSITION or (told == "__key__" and self._is_sample):
            return None
        if told:
            if self._mostly(name := self._told(told, "id"), cells.is_no_id):
                self._refuse(f"has neither whole numbers nor text in {name!r}", "id")
            return name
        if self._is_sample:  # An `id` or a `key` in its JSON is no better than its own key.
            return None if self._mostly("image_id", cells.is_no_id) else "image_id"
        names = (name for known in _IDS for name in self._called(known) if self.values[name])
        return next((name for name in names if not self._mostly(name, cells.is_no_id)), None)

    def _image_and_id(self, image_id: str | None) -> tuple[str | None, str | None]:
        image = self._image()
        if image is None and image_id is None and list(self.values) == ["1", "2"]:  # no header
            fits = self._mostly("2", cells.is_text) and not self._mostly("1", cells.is_url)
            image_id = "1" if fits and not self._mostly("1", cells.is_sentence) else None
        if image is None and self._with_images:
            self._refuse_urls()
            image = image_id  # Ids are often file names without their suffix.
        if image is None and image_id is None:
            self._refuse("has no image column", "image")
        return image, image_id

    def _naming_roles(self, image_id: str | None) -> Roles:
        """Of a table of fields: one column names the record, and all others are its fields."""
        if image_id is not None and not self.options.image_column:
            return Roles(None, (), image_id, dotted=tuple(self._dotted))
        if (image := self._image()) is None:
            self._refuse("has no id column", "id")
        image_id = image_id if self.options.id_column else None
        return Roles(image, (), image_id, dotted=tuple(self._dotted))

    def _image(self) -> str | None:
        if self.options.image_column:
            image = self._told(self.options.image_column, "image")
            if self._mostly(image, cells.is_link):
                self._refuse_urls()
            return image
        local = [name for name in self.values if not self._mostly(name, cells.is_link)]
        named = [[name for name in self._called(*group) if name in local] for group in _IMAGES]
        if any(named) or not self._with_images:  # A caption may end in the name of a file.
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
        if self.options.no_captions:
            return ()
        if told := self.options.caption_column:
            names = [told] if told in self.values else told.split(",")
            return tuple(self._told(name.strip(), "caption") for name in names)
        if {"messages", ANSWER_FIELDS} <= {*free}:  # It may have no answers at all.
            return ("messages",)
        files = [name for name in free if self._is_sample and name.startswith(".")]
        # An export's `.txt` has only the first of the captions in its JSON.
        if not any(isinstance(row.get("captions"), list) for row in self._sample):
            if usual := [name for name in _FILES if name in files]:
                return tuple(usual)
            if kinds := sorted(name for name in files if name.endswith(_FILES)):
                if len({name.strip(".0123456789_") for name in kinds}) > 1:
                    self._only(kinds, "caption")
                return tuple(kinds)
        if named := self._by_name([name for name in free if name not in files]):
            return named
        if lesser := [name for name in files if name in _LESSER_FILES]:
            return (self._only(lesser, "caption"),)
        if self._is_sample:
            return ()
        if all(name.isdigit() for name in free):  # There is no header.
            texts = [name for name in free if len(free) == 1 or self._mostly(name, cells.is_text)]
            texts = [name for name in texts if self._mostly(name, cells.is_sentence)] or texts
            if len(texts) == 1:
                return (texts[0],)
        self._refuse(_NO_CAPTIONS, "caption")

    def _by_name(self, free: list[str]) -> tuple[str, ...]:
        answers = [
            name
            for name in free
            if self._mostly(name, cells.has_answers)
            or (plain(name) in _ANSWERS and self._mostly(name, cells.may_answer))
        ]
        free = [name for name in free if name in answers or not self._asks(name, bool(answers))]

        def called(*known: str) -> list[str]:
            return [name for name in self._called(*known) if name in free]

        numbered = [name for name in free if _NUMBERED.fullmatch(plain(name))]
        for group in _CAPTIONS:
            if names := called(*group):
                if self._mostly(names[0], is_question):
                    names += [n for n in free if n not in names and self._has_prose(n)]
                first = self._only(names, "caption")
                return first, *(name for name in numbered if is_numbered(name, first))
        if numbered:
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
        return ()

    def _questions(self, captions: tuple[str, ...]) -> tuple[str, ...]:
        """Turns that end with a question, or else an instruction and then a question."""
        taken = (*captions, *self._called("history", *SYSTEM))
        free = [name for name in self.values if name not in taken]
        if chats := [name for name in free if self._mostly(name, cells.ends_with_question)]:
            return (chats[0],)
        texts = [name for name in free if self._mostly(name, cells.may_answer)]
        named = [name for known in _QUESTIONS for name in texts if plain(name) == known]
        instructions = [name for name in texts if plain(name) == "instruction"]
        asking = [name for name in texts if self._mostly(name, is_question)]
        return tuple(instructions[:1] + named[:1] or asking[:1])

    def _spare(self, captions: tuple[str, ...]) -> tuple[str, ...]:
        """Other names for the captions, but none that any row gives another text beside them."""
        if self.options.caption_column or self.options.no_captions:
            return ()
        files = [name for name in self.values if self._is_sample and name.endswith(_FILES)]
        spare = dict.fromkeys([*_SPARE, *files])
        rivals = {
            name
            for row in self._sample
            for own in captions
            for name in spare
            if own in row and name in row and row[name] != row[own]
        }
        return tuple(name for name in spare if name not in {*rivals, *captions})

    def _inner(self, names: list[str]) -> list[str]:
        """The dotted names that lead to a field which is called a caption."""
        return [
            dotted
            for name in names
            for value in self.values[name][:1]
            for dotted in (() if cells.chat_in(value) else nested.dotted_names(name, value))
            if dotted != name and dotted.lower().endswith(("caption", "captions"))
        ]

    def _asks(self, name: str, is_answered: bool) -> bool:
        if self._mostly(name, cells.chat_in):
            return True
        return is_answered and (plain(name) == "prompt" or self._mostly(name, is_question))

    def _may_be_captions(self, name: str) -> bool:
        is_called_so = "caption" in plain(name) and not _ABOUT_CAPTIONS.search(plain(name))
        return self._has_prose(name) or (is_called_so and self._mostly(name, cells.is_text))

    def _has_prose(self, name: str) -> bool:
        """Sentences that differ from row to row, as those of a licence do not."""
        values = self.values[name]
        varies = len(values) < 3 or any(repr(value) != repr(values[0]) for value in values)
        return self._mostly(name, cells.is_prose) and varies

    def _called(self, *known: str) -> list[str]:
        return [name for name in self.values if plain(name) in known]

    def _mostly(
        self,
        name: str | None,
        test: Callable[[Any], object],
        among: Callable[[Any], bool] | None = None,
    ) -> bool:
        values = [one for one in self.values.get(name or "", []) if not among or among(one)]
        return bool(values) and 2 * sum(bool(test(value)) for value in values) >= len(values)

    def _told(self, name: str, role: str) -> str:
        """A column by its name, by its number from 1, or by a dotted name that leads into one."""
        name = name.removeprefix("json.") if self._is_sample else name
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
        other_way = ", or pack the pictures alone with --no-captions" * (problem == _NO_CAPTIONS)
        raise (SeveralColumns if names else MissingColumn)(
            f"{self.source} {problem} (found: {found}). Name one with --{role}-column{other_way}."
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
