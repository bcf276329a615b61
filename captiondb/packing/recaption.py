"""`captiondb edit`: new captions for a packed file, from any annotation format."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.packing.copying import building, copy_into
from captiondb.selection import Everything
from captiondb.sources.base import Item, Skip, Source, SourceOptions
from captiondb.sources.detect import open_captions
from captiondb.sources.fields import respelled
from captiondb.sources.places import split_name
from captiondb.store.base import ImageId, UnknownId
from captiondb.store.editor import Editor, Found
from captiondb.store.entry import plain_captions, plain_extra, with_notes
from captiondb.store.inplace import InPlace
from captiondb.store.opening import open_store
from captiondb.text import progress_bar


def recaption(
    file: str,
    captions: str,
    options: SourceOptions,
    *,
    append: bool,
    output: str | None,
    overwrite: bool,
) -> dict[str, Any]:
    """All or nothing. Records that get no new caption stay as they are."""
    source = open_captions(captions, options)
    if output is not None:
        store = open_store(file)
        with building(output, [store], overwrite) as builder:
            copy_into(builder, Everything(store))
            builder.commit()
            return _apply(builder, source, append, file) | {"output": output}
    editor = InPlace(file)
    try:
        result = _apply(editor, source, append, file)
        editor.finish()
    finally:
        editor.discard()
    return result | {"output": file}


def _apply(editor: Editor, source: Source, append: bool, name: str) -> dict[str, Any]:
    finder, done = _Finder(editor), set()
    unknown: list[ImageId] = []
    skipped: list[Skip] = []
    named: dict[ImageId, list[Item]] = defaultdict(list)
    for item in progress_bar("Editing", source.count, source.items):
        if isinstance(item, Skip):
            skipped.append(item)
        elif not item.captions:
            continue
        elif old := finder.by_id(item):
            _change(editor, old, item, append or old.position in done)
            done.add(old.position)
        elif old := finder.by_name(item):
            named[old.image_id].append(item)
        else:
            unknown.append(item.image_id)
    matched = len(done)
    for image_id, items in named.items():  # A name counts only if nothing else claims its record.
        old = editor.find(image_id)
        if len(items) > 1 or old.position in done:
            unknown += [item.image_id for item in items]
        else:
            _change(editor, old, items[0], append)
            done.add(old.position)
    if len(done) > matched:
        logger.info("Matched {:,} by file name.", len(done) - matched)
    if not done:
        example = f", such as {unknown[0]!r}" if unknown else ""
        raise CaptionDBError(
            f"{source.name} has no caption for any id of {name}: {len(unknown):,} are of other ids"
            f"{example}. Check the file, and --id-column."
        )
    return {
        "updated": len(done),
        "unchanged": len(editor) - len(done),
        "unknown_ids": unknown,
        "skipped": [skip._asdict() for skip in skipped],
    }


def _change(editor: Editor, old: Found, item: Item, append: bool) -> None:
    captions, notes = plain_captions(item.captions), _notes(item.extra or {}, len(item.captions))
    if any(notes):
        notes = plain_extra({"captions": notes})["captions"]
    if append:
        captions, notes = old.captions + captions, _notes(old.extra, len(old.captions)) + notes
    editor.update(old, captions, with_notes(old.extra, notes))


def _notes(extra: dict[str, Any], count: int) -> list[Any]:
    """The fields of each of `count` captions."""
    notes = extra.get("captions")
    return notes if isinstance(notes, list) and len(notes) == count else [{}] * count


class _Finder:
    """By id, however it is spelled, or else by the image's name."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._by_name: dict[str, ImageId | None] | None = None

    def by_id(self, item: Item) -> Found | None:
        return self._with_id(item.image_id) or self._with_id(respelled(item.image_id))

    def by_name(self, item: Item) -> Found | None:
        if item.image is None or not isinstance(item.image_id, str):
            return None
        # The pack may have been given a shorter path to the same picture.
        parts = split_name(str(item.image))
        for name in ("/".join(parts[start:]) for start in range(len(parts))):
            if found := self._with_id(name) or self._with_id(self._names().get(name)):
                return found
        return None

    def _with_id(self, image_id: ImageId | None) -> Found | None:
        with suppress(UnknownId):
            return None if image_id is None else self._editor.find(image_id)
        return None

    def _names(self) -> dict[str, ImageId | None]:
        """Ids by the `file_name` that COCO's records keep. A name that two have is no use."""
        if self._by_name is None:
            self._by_name = {}
            if "file_name" in self._editor.header.extra_fields:
                for record in self._editor:
                    name = str(record.extra.get("file_name"))
                    self._by_name[name] = None if name in self._by_name else record.image_id
        return self._by_name
