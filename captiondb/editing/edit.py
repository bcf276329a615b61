"""`captiondb edit`: new captions or fields for a dataset, in place or as it is copied."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from captiondb.editing.copying import Target, building, copy_into, read_entries
from captiondb.errors import CaptionDBError
from captiondb.fs.path import split_name
from captiondb.runtime.environment import without_collections
from captiondb.runtime.messages import logger, progress_bar
from captiondb.sampling.selection import Everything
from captiondb.sources.base import Item, Skip, SourceOptions
from captiondb.sources.cells import respelled
from captiondb.sources.detect import open_captions, open_fields
from captiondb.sources.spec import Source
from captiondb.store import caption_fields, conversations
from captiondb.store.base import ImageId, Record, Store
from captiondb.store.read.opening import open_store
from captiondb.store.write.editor import CurrentRecord, Editor
from captiondb.store.write.entry import plain_captions, plain_extra
from captiondb.store.write.inplace import InPlace

# Given a record, its new captions, and its extra fields if those change.
Change = Callable[[CurrentRecord | Record], tuple[list[str], dict[str, Any] | None]]

# `to_dataframe` has these columns beside the extra fields.
_NOT_FIELDS = frozenset(
    ["captions", "width", "height", "original_size", "extra.captions", conversations.FIELD]
)


class InPlaceEdits:
    """Changes go straight to an editor, and take effect at its commit."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self.count, self.position_of = editor, len(editor), editor.position_of
        self.fields = set(editor.header.extra_fields)

    def records(self) -> Iterable[CurrentRecord]:
        return self._editor

    def change(self, position: int, change: Change) -> None:
        if isinstance(change, _CaptionChange) and not (change.append or change.chats):
            self._editor.set_captions(position, change.captions, change.notes)
        elif isinstance(change, _FieldChange):
            self._editor.set_fields(position, change.fields)
        else:
            record = self._editor.at(position)
            self._editor.update(record, *change(record))


class DeferredEdits:
    """Changes wait in memory. About `lookups` ids will be looked for."""

    def __init__(self, store: Store, lookups: int) -> None:
        self._store, self.count, self.position_of = store, store.count, store.finder(lookups)
        self.fields = set(store.info()["extra_fields"])
        self._waiting: dict[int, list[Change]] = defaultdict(list)

    def records(self) -> Iterable[Record]:
        return Everything(self._store).records()

    def change(self, position: int, change: Change) -> None:
        self._waiting[position].append(change)

    def apply(self, position: int, record: Record) -> None:
        for change in self._waiting.pop(position, ()):
            record.captions, extra = change(record)
            record.extra = record.extra if extra is None else extra


class _NewCaptions:
    """Each item's captions take the place of its record's, or with `append` follow them."""

    noun = "caption"

    def __init__(self, append: bool) -> None:
        self._append = append
        self.leaves_conversations_out = False

    def is_usable(self, item: Item) -> bool:
        return bool(item.captions)

    def change_for(self, item: Item, again: bool) -> Change:
        """`again` says that an earlier item has changed the same record."""
        notes = [plain_extra(one) for one in caption_fields.dicts(item.extra, len(item.captions))]
        captions = plain_captions(item.captions)
        chats = conversations.held(captions, item.extra or {})
        self.leaves_conversations_out |= not (chats or self._append or again)
        return _CaptionChange(captions, notes, chats, self._append or again)


@dataclass(slots=True)
class _CaptionChange:
    """A `Change` to these captions, with the fields of each."""

    captions: list[str]
    notes: list[Any]
    chats: str  # their conversations, as a record stores them
    append: bool

    def __call__(self, old: CurrentRecord | Record) -> tuple[list[str], dict[str, Any] | None]:
        captions, notes, chats = self.captions, self.notes, self.chats
        if self.append:
            before = conversations.held(old.captions, old.extra)
            if before or chats:
                new = captions, caption_fields.replaced({}, notes), chats
                chats = conversations.combined([(old.captions, old.extra, before), new])
            captions = old.captions + captions
            extra = caption_fields.extended(old.extra, len(old.captions), notes)
        else:
            extra = caption_fields.replaced(old.extra, notes)
        return captions, extra | ({conversations.FIELD: chats} if chats else {})


@dataclass(slots=True)
class _FieldChange:
    """A `Change` that sets these extra fields."""

    fields: dict[str, Any]

    def __call__(self, old: CurrentRecord | Record) -> tuple[list[str], dict[str, Any] | None]:
        return old.captions, old.extra | self.fields


class _NewFields:
    """Each item's fields join its record's. `names` and `ignored` collect the columns."""

    noun = "field"

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self.ignored: dict[str, None] = {}

    def is_usable(self, item: Item) -> bool:
        columns = item.extra or {}
        for name in columns:
            if name in _NOT_FIELDS or name.isdecimal():  # A column without a name has its number.
                self.ignored[name] = None
        return not self.ignored.keys() >= columns.keys()

    def change_for(self, item: Item, again: bool) -> Change:
        columns = (item.extra or {}).items()
        fields = {n.removeprefix("extra."): value for n, value in columns if n not in self.ignored}
        self.names |= dict.fromkeys(fields)
        return _FieldChange(plain_extra(fields))


def recaption(
    file: str, captions: str, options: SourceOptions, *, append: bool, target: Target | None
) -> dict[str, Any]:
    """All or nothing. Records that get no new caption stay as they are."""
    return _edit(file, partial(open_captions, captions, options), _NewCaptions(append), target)


def set_fields(
    file: str, table: str, options: SourceOptions, *, target: Target | None
) -> dict[str, Any]:
    """All or nothing. Records keep their other fields, and those whose cell is empty."""
    new = _NewFields()
    result = _edit(file, partial(open_fields, table, options), new, target)
    return result | {"fields": list(new.names), "ignored_columns": list(new.ignored)}


def _edit(
    file: str, opening: Callable[[], Source], new: _NewCaptions | _NewFields, target: Target | None
) -> dict[str, Any]:
    if target is not None:
        store = open_store(file)
        if target.shard_size is None and not target.output.endswith(".lmdb"):
            target = replace(target, shard_size=store.info().get("shard_size"))
        with building(target, [store]) as builder:
            source = opening()
            changes = DeferredEdits(store, source.count or store.count)
            with without_collections():
                result = _apply(changes, source, new, store.name)
            copy_into(builder, Everything(store), partial(read_entries, revise=changes.apply))
        return result | {"output": builder.name}
    source = opening()
    editor = InPlace(file)
    try:
        result = _apply(InPlaceEdits(editor), source, new, editor.name)
        editor.finish()
    finally:
        editor.discard()
    return result | {"output": file}


def _apply(
    changes: InPlaceEdits | DeferredEdits, source: Source, new: _NewCaptions | _NewFields, name: str
) -> dict[str, Any]:
    finder, done = _RecordFinder(changes), set()
    unknown: list[ImageId] = []
    skipped: list[Skip] = []
    named: dict[int, list[Item]] = defaultdict(list)
    for item in progress_bar("Editing", source.count, source.items):
        if isinstance(item, Skip):
            skipped.append(item)
        elif not new.is_usable(item):
            continue
        elif (position := finder.by_id(item.image_id)) is not None:
            changes.change(position, new.change_for(item, position in done))
            done.add(position)
        elif (position := finder.by_name(item)) is not None:
            named[position].append(item)
        else:
            unknown.append(item.image_id)
    matched = len(done)
    for position, items in named.items():  # A name counts only if nothing else claims its record.
        if len(items) > 1 or position in done:
            unknown += [item.image_id for item in items]
        else:
            changes.change(position, new.change_for(items[0], False))
            done.add(position)
    if len(done) > matched:
        logger.info("Matched {:,} by file name.", len(done) - matched)
    if not done:
        example = f", such as {unknown[0]!r}" if unknown else ""
        raise CaptionDBError(
            f"{source.name} has no {new.noun} for any id of {name}: {len(unknown):,} are of other "
            f"ids{example}. Check the file, and --id-column."
        )
    drops = isinstance(new, _NewCaptions) and new.leaves_conversations_out
    if drops and conversations.FIELD in changes.fields:
        loss = (
            "New captions take the place of a record's conversations, and of their questions. To "
            "change an answer and keep the rest, give a `messages` column, as "
            "`captiondb export --format messages` writes it."
        )
        if isinstance(changes, InPlaceEdits):
            raise CaptionDBError(f"{name} is unchanged. {loss} To go on, write a copy with -o.")
        logger.warning(loss)
    return {
        "updated": len(done),
        "unchanged": changes.count - len(done),
        "unknown_ids": unknown,
        "skipped": [
            {"image_id": skip.image_id, "where": skip.where, "reason": skip.reason}
            for skip in skipped
        ],
    }


class _RecordFinder:
    """Finds a record's position by its id, however that is spelled, or by its image's name."""

    def __init__(self, changes: InPlaceEdits | DeferredEdits) -> None:
        self._changes = changes

    def by_id(self, image_id: ImageId) -> int | None:
        position = self._with_id(image_id)
        return self._with_id(respelled(image_id)) if position is None else position

    def _with_id(self, image_id: ImageId | None) -> int | None:
        if image_id is None or (isinstance(image_id, int) and not -(2**63) <= image_id < 2**63):
            return None  # No dataset holds it.
        return self._changes.position_of(image_id)

    def by_name(self, item: Item) -> int | None:
        if item.image is None or not isinstance(item.image_id, str):
            return None
        # The pack may have been given a shorter path to the same picture.
        parts = split_name(str(item.image))
        for name in ("/".join(parts[start:]) for start in range(len(parts))):
            for position in self._changes.position_of(name), self._by_file_name.get(name):
                if position is not None:
                    return position
        return None

    @cached_property
    def _by_file_name(self) -> dict[str, int | None]:
        """COCO's records keep that field. A name that two have is no use."""
        positions: dict[str, int | None] = {}
        if "file_name" in self._changes.fields:
            records: Iterable[CurrentRecord | Record] = self._changes.records()
            for position, record in enumerate(records):
                name = str(record.extra.get("file_name"))
                positions[name] = None if name in positions else position
        return positions
