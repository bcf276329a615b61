"""A folder of pictures, each with its caption in a `.txt` or `.caption` file of the same name."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, composed
from captiondb.fs.transfers import prefetch
from captiondb.sources import limits, splits
from captiondb.sources.base import POSITION, Item, Skip, Source, SourceOptions
from captiondb.sources.decoding import Decoder
from captiondb.sources.documents import loads
from captiondb.sources.finding.names import is_picture
from captiondb.sources.inputs import InputFiles, InputFormat
from captiondb.sources.tables import fields
from captiondb.sources.tables.fields import BadRow, is_whole_number
from captiondb.store.base import ImageId

_ABOUT_THE_DATASET = re.compile(
    r"(readme|licen[sc]e|copying|credits|notice|citation|requirements)([-_. ].*)?", re.IGNORECASE
)
CAPTION_SUFFIXES = ("caption", "txt", "text")
_TEXT_SUFFIXES = (*CAPTION_SUFFIXES, "json", "cls", "id", "index", "tags", "url")
_CAPTION_FIELDS = ("caption", "text", "txt", "sentences", "conversations")


class SidecarReader:
    """Reads the sidecars of one source's pictures.

    For a part of a source, `found` gathers what `finish` goes by, and `id_type` is that of the
    source's first id.
    """

    def __init__(
        self,
        source: str,
        options: SourceOptions,
        found: Counter[str] | None = None,
        id_type: type | None = None,
    ) -> None:
        self._source, self._options, self._decoder = source, options, Decoder(options.encoding)
        self._told = (options.caption_column or "").removeprefix(".")
        self._id_type, self._found = id_type, Counter() if found is None else found
        self._seen: dict[ImageId, str] = {}

    def is_text(self, suffix: str) -> bool:
        suffix = suffix.lower()
        return suffix.rpartition(".")[2] in _TEXT_SUFFIXES or suffix == self._told.lower()

    def item(
        self, where: str, key: str, image: Any, files: Mapping[str, Callable[[], bytes]]
    ) -> Item:
        """`files` reads each sidecar, by its suffix. `key` is the id if none of them has one."""
        texts: dict[str, Any] = {}
        extra: dict[str, Any] = {}
        for suffix, read in sorted(files.items()):
            value = self._value(where, suffix, read())
            if suffix.lower().endswith("json") and isinstance(value, dict):
                extra |= {name: item for name, item in value.items() if name not in extra}
                if clashing := {n: item for n, item in value.items() if extra[n] is not item}:
                    extra[suffix] = clashing
            else:
                texts[suffix.lower()] = value
        captions, notes = self._captions(texts, extra)
        extra |= {
            s: int(t) if s == "cls" and is_whole_number(str(t)) else t for s, t in texts.items()
        }
        if any(notes):
            extra["captions"] = notes
        image_id = self._id(key, extra)
        if self._options.id_column != POSITION:
            fields.claim_id(self._source, self._seen, image_id, where)
        return Item(image_id, image, captions, fields.merge_extra(extra), where)

    def finish(self) -> None:
        if self._found["asked"] and not self._found["told"]:
            raise CaptionDBError(
                f"{self._source} has no file suffix or JSON field {self._told!r}. Check "
                "--caption-column."
            )

    def _value(self, where: str, suffix: str, data: bytes) -> Any:
        try:
            text = self._decoder.decode(data, where)
            if suffix.lower().endswith("json"):
                return loads(text)
        except UnicodeError:
            raise BadRow(f"its .{suffix} is in an unknown encoding; see --encoding") from None
        except RecursionError:
            raise BadRow(f"its .{suffix} is nested too deeply") from None
        except ValueError as error:
            raise BadRow(f"its .{suffix} is not valid JSON: {error}") from None
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        end = text.find("\n", len(text.rstrip()))  # Blank lines go; the last line stays whole.
        return text if end < 0 else text[:end]

    def _captions(
        self, texts: dict[str, Any], extra: dict[str, Any]
    ) -> tuple[list[str], list[dict[str, Any]]]:
        """Takes the captions out of the texts or the fields."""
        if self._told:
            self._found["asked"] += 1
            self._found["told"] += self._told.lower() in texts or self._told in extra
            value = texts.pop(self._told.lower(), None)
            return fields.captions_of(extra.pop(self._told, None) if value is None else value or [])
        plain = [texts.pop(suffix) for suffix in CAPTION_SUFFIXES if suffix in texts]
        if isinstance(extra.get("captions"), list):
            return fields.captions_of(extra.pop("captions"))
        if plain:
            return fields.captions_of([text for text in dict.fromkeys(plain) if text.strip()])
        if dotted := [s for s in texts if s.rpartition(".")[2] in CAPTION_SUFFIXES]:
            return fields.captions_of([text for s in dotted if (text := texts.pop(s)).strip()])
        name = next((name for name in _CAPTION_FIELDS if name in extra), None)
        return fields.captions_of(extra.pop(name) if name else texts.pop("json", None))

    def _id(self, key: str, extra: dict[str, Any]) -> ImageId:
        told = self._options.id_column
        if told in (POSITION, "__key__"):
            return key
        image_id = fields.id_of(extra.pop(told or "image_id", None))
        if image_id is None and told:
            raise BadRow(f"it has no {told!r}; check --id-column")
        image_id = key if image_id is None else image_id
        self._id_type = self._id_type or type(image_id)
        return str(image_id) if self._id_type is str else image_id


def is_about_the_dataset(name: str) -> bool:
    return bool(_ABOUT_THE_DATASET.fullmatch(name.rpartition("/")[2]))


def pair(names: list[str]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Each picture's sidecars, by suffix, and the files that go with no picture."""
    pictures: dict[str, dict[str, str]] = {name: {} for name in names if is_picture(name)}
    owners = defaultdict(list)
    for name in pictures:
        for key in (composed(name), composed(name).rpartition(".")[0]):  # a.jpg.txt, or a.txt
            owners["=", key].append(name)
            owners["~", key.casefold()].append(name)
    strays = []
    for name in (name for name in names if name not in pictures):
        stem, _, suffix = composed(name).rpartition(".")
        found = owners.get(("=", stem)) or owners.get(("~", stem.casefold()), [])
        free = [picture for picture in found if suffix.lower() not in pictures[picture]]
        for picture in free:
            pictures[picture][suffix.lower()] = name
        if not free:
            strays.append(name)
    return pictures, strays


def _claims(inputs: InputFiles) -> bool:
    return inputs.paths == [inputs.folder]


def _read(inputs: InputFiles) -> Source:
    folder, options, names = inputs.paths[0], inputs.options, inputs.contents
    if not _claims(inputs):
        raise CaptionDBError(f"{inputs.name} is not a folder. Check --format.")
    if options.split:
        tops = [name.rpartition("/")[0] for name in names]
        names = [
            n for n, top in zip(names, tops, strict=True) if splits.names_split(top, options.split)
        ]
        if not names:
            splits.refuse(
                folder, options.split, sorted({*filter(None, map(splits.split_in, tops))})
            )
    sidecars = SidecarReader(inputs.name, options)
    pictures, strays = pair(names)
    suffixes = tuple(f".{suffix}" for suffix in CAPTION_SUFFIXES)
    strays = [n for n in strays if n.lower().endswith(suffixes) and not is_about_the_dataset(n)]
    if not inputs.with_images:
        for name in strays:
            stem, _, suffix = name.rpartition(".")
            pictures.setdefault(stem, {})[suffix.lower()] = name
        strays = []

    def texts_of(name: str) -> dict[str, bytes | BadRow]:
        files = (item for item in pictures[name].items() if sidecars.is_text(item[0]))
        return {suffix: _attempt(folder / file, options) for suffix, file in files}

    def items() -> Iterator[Item | Skip]:
        with closing(prefetch(texts_of, pictures, lambda _: folder.is_remote)) as fetched:
            for name, texts in zip(pictures, fetched, strict=True):
                image = folder / name
                readers = {suffix: partial(_outcome, text) for suffix, text in texts.items()}
                try:
                    yield sidecars.item(str(image), composed(name), image, readers)
                except BadRow as error:
                    yield Skip(composed(name), str(image), str(error))
        for name in strays:
            yield Skip(None, f"{folder}/{name}", "missing file: no picture goes with this caption")
        sidecars.finish()

    return Source(inputs.name, "sidecars", items(), len(pictures) + len(strays))


def _attempt(path: AnyPath, options: SourceOptions) -> bytes | BadRow:
    try:
        return limits.read_path(path, options)
    except BadRow as error:
        return error


def _outcome(text: bytes | BadRow) -> bytes:
    if isinstance(text, BadRow):
        raise text
    return text


FORMAT = InputFormat(("sidecars",), _read, claims=_claims)
