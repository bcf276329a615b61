"""The small files that go with a picture: its captions and its other fields."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources import fields
from captiondb.sources.base import POSITION, Item, SourceOptions
from captiondb.sources.decoding import Decoder
from captiondb.sources.documents import loads
from captiondb.sources.fields import BadRow, is_whole_number
from captiondb.store.base import ImageId

CAPTION_SUFFIXES = ("caption", "txt", "text")
_TEXT_SUFFIXES = (*CAPTION_SUFFIXES, "json", "cls", "id", "index", "tags", "url")
_CAPTION_FIELDS = ("caption", "text", "txt", "sentences", "conversations")


class Companions:
    """Reads the companions of one source's pictures.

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
        """`files` reads each companion, by its suffix. `key` is the id if none of them has one."""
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
