"""Giving records new captions: at once in an open file, or later, as a dataset is copied."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from captiondb.selection import Everything
from captiondb.sources.base import Item
from captiondb.store.base import ImageId, Record, Store, UnknownId
from captiondb.store.editor import Editor, Found
from captiondb.store.entry import plain_captions, plain_extra, with_notes


class Known(NamedTuple):
    position: int
    image_id: ImageId


class Immediate:
    def __init__(self, editor: Editor) -> None:
        self._editor, self.count = editor, len(editor)

    def find(self, image_id: ImageId) -> Found | None:
        with suppress(UnknownId):
            return self._editor.find(image_id)
        return None

    def having(self, field: str) -> Iterable[Found]:
        """Every record, or none if none has this extra field."""
        return self._editor if field in self._editor.header.extra_fields else ()

    def change(self, old: Any, item: Item, append: bool) -> None:
        self._editor.update(old, *_changed(old, item, append))


class Postponed:
    """The new captions wait in memory. About `lookups` ids will be looked for."""

    def __init__(self, store: Store, lookups: int) -> None:
        self._store, self.count, self._position_of = store, store.count, store.finder(lookups)
        self._waiting: dict[ImageId, list[tuple[Item, bool]]] = defaultdict(list)

    def find(self, image_id: ImageId) -> Known | None:
        with suppress(OverflowError):  # No dataset holds an id of over 64 bits.
            if (position := self._position_of(image_id)) is not None:
                return Known(position, image_id)
        return None

    def having(self, field: str) -> Iterable[Record]:
        has_it = field in self._store.info()["extra_fields"]
        return Everything(self._store).records() if has_it else ()

    def change(self, old: Any, item: Item, append: bool) -> None:
        notes = {"captions": (item.extra or {}).get("captions")}
        self._waiting[old.image_id].append((Item(old.image_id, None, item.captions, notes), append))

    def applied(self, record: Record) -> Record:
        for item, append in self._waiting.pop(record.image_id, ()):
            captions, extra = _changed(record, item, append)
            record = replace(
                record, captions=captions, extra=record.extra if extra is None else extra
            )
        return record


def _changed(
    old: Found | Record, item: Item, append: bool
) -> tuple[list[str], dict[str, Any] | None]:
    """The new captions, and the extra fields if those change."""
    captions, notes = plain_captions(item.captions), _notes(item.extra or {}, len(item.captions))
    if any(notes):
        notes = plain_extra({"captions": notes})["captions"]
    if append:
        captions, notes = old.captions + captions, _notes(old.extra, len(old.captions)) + notes
    return captions, with_notes(old.extra, notes)


def _notes(extra: dict[str, Any], count: int) -> list[Any]:
    """The fields of each of `count` captions."""
    notes = extra.get("captions")
    return notes if isinstance(notes, list) and len(notes) == count else [{}] * count
