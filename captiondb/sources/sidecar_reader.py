"""From the small files that go with a picture, in a folder or in a tar, to its record."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources import splits
from captiondb.sources.base import POSITION, Item, SourceOptions
from captiondb.sources.decoding import Decoder
from captiondb.sources.documents import loads
from captiondb.sources.spool import ClaimedIds
from captiondb.sources.tables import fields
from captiondb.sources.tables.cells import chat_in, is_blank
from captiondb.sources.tables.columns import caption_field
from captiondb.sources.tables.fields import BadRow, is_whole_number
from captiondb.sources.tables.nested import reach, unserialized
from captiondb.store.base import ImageId

_ABOUT_THE_DATASET = re.compile(
    r"(readme|licen[sc]e|copying|credits|notice|citation|requirements)([-_. ].*)?", re.IGNORECASE
)
CAPTION_SUFFIXES = ("caption", "txt", "text")
FIELD_SUFFIXES = ("json", "cls", "id", "index", "url")
_TEXT_SUFFIXES = (*CAPTION_SUFFIXES, *FIELD_SUFFIXES, "tags")
_SPLIT = "split "  # starts a key of `found`


class SidecarReader:
    """Reads the sidecars of one source's pictures.

    For a part of a source, `found` gathers what `finish` goes by, and `id_type` is that of the
    source's first id. Without `by_split`, the split has been chosen already.
    """

    def __init__(
        self,
        source: str,
        options: SourceOptions,
        found: Counter[str] | None = None,
        id_type: type | None = None,
        *,
        by_split: bool = True,
    ) -> None:
        self._source, self._options, self._decoder = source, options, Decoder(options.encoding)
        self._told = told_suffixes(options)
        self._splits = splits.SplitFilter(source, options.split) if by_split else None
        self._id_type, self._found = id_type, Counter() if found is None else found
        self._seen = ClaimedIds(source)

    def is_text(self, suffix: str) -> bool:
        suffix = suffix.lower()
        return suffix.rpartition(".")[2] in _TEXT_SUFFIXES or any(
            suffix == name.lower().lstrip("_-") for name in self._told
        )

    def item(
        self,
        where: str,
        key: str,
        image: Any,
        files: Mapping[str, Callable[[], bytes]],
        split: str | None = None,
    ) -> Item | None:
        """`files` reads each sidecar, by its suffix. None for a sample of another split.

        `key` is the id, and `split` the split, if none of the files gives one.
        """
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
        own = extra.get(splits.field_of(extra))
        if not self._is_wanted(split if is_blank(own) else own):
            return None
        captions, notes = self._captions(texts, extra)
        extra |= {
            s: int(t) if s == "cls" and is_whole_number(str(t)) else t for s, t in texts.items()
        }
        if any(notes):
            extra["captions"] = notes
        image_id = self._id(key, extra)
        if self._options.id_column != POSITION:
            self._seen.claim(image_id, where)
        return Item(image_id, image, captions, fields.merge_extra(extra), where)

    def _is_wanted(self, split: Any) -> bool:
        if self._splits is None:
            return True
        if split is None and not self._split_counts():
            splits.require_named(self._source, self._options.split)
            return True
        self._found[f"{_SPLIT}{split}".lower()] += 1
        return self._splits.wants(split)

    def _split_counts(self) -> Counter[str]:
        found = self._found.items()
        return Counter({key[len(_SPLIT) :]: n for key, n in found if key.startswith(_SPLIT)})

    def finish(self) -> None:
        splits.SplitFilter(self._source, self._options.split, self._split_counts()).finish()
        if self._found["asked"] and not self._found["told"]:
            raise CaptionDBError(
                f"{self._source} has no file suffix or JSON field {','.join(self._told)!r}. Check "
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
            found = [_take(name, texts, extra) for name in self._told]
            self._found["asked"] += 1
            self._found["told"] += any(value is not None for value in found)
            parts = [fields.captions_of(value) for value in found if value]
            return [c for part in parts for c in part[0]], [n for part in parts for n in part[1]]
        usual = [texts.pop(suffix) for suffix in CAPTION_SUFFIXES if suffix in texts]
        if isinstance(extra.get("captions"), list):
            return fields.captions_of(extra.pop("captions"))
        if usual:
            return fields.captions_of([text for text in dict.fromkeys(usual) if text.strip()])
        if dotted := [s for s in texts if s.rpartition(".")[2] in CAPTION_SUFFIXES]:
            return fields.captions_of([text for s in dotted if (text := texts.pop(s)).strip()])
        name = caption_field(extra)
        value = extra.pop(name) if name else texts.pop("json", None)
        return fields.captions_of(unserialized(value) if chat_in(value) else value)

    def _id(self, key: str, extra: dict[str, Any]) -> ImageId:
        told = self._options.id_column
        if told in (POSITION, "__key__"):
            return key
        image_id = fields.id_of(_take(told or "image_id", {}, extra))
        if image_id is None and told:
            raise BadRow(f"it has no {told!r}; check --id-column")
        image_id = key if image_id is None else image_id
        self._id_type = self._id_type or type(image_id)
        return str(image_id) if self._id_type is str else image_id


def told_suffixes(options: SourceOptions) -> list[str]:
    """What --caption-column names: suffixes, or fields of the JSON."""
    names = options.caption_column.split(",") if options.caption_column else []
    return [name.strip().removeprefix(".") for name in names]


def _take(name: str, texts: dict[str, Any], extra: dict[str, Any]) -> Any:
    if (suffix := name.lower().lstrip("_-")) in texts:
        return texts.pop(suffix)
    if name in extra or "." not in name:
        return extra.pop(name, None)
    return reach({"json": extra} | texts | extra, name)


def is_about_the_dataset(name: str) -> bool:
    return bool(_ABOUT_THE_DATASET.fullmatch(name.rpartition("/")[2]))
