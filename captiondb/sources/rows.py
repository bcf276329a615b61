"""A row by what its cells mean, and the captions and fields of an image's rows together."""

from collections.abc import Set
from typing import Any, NamedTuple

from captiondb.sources import cells, nested
from captiondb.sources.base import NO_RECORD, BadRow, Row
from captiondb.sources.cells import ImageCell
from captiondb.sources.chat import read_chat
from captiondb.sources.dialogues import whole
from captiondb.sources.roles import SAMPLE, Roles, is_numbered
from captiondb.sources.splits import SPLIT_CELL
from captiondb.store import caption_fields, conversations
from captiondb.store.base import ImageId

STATUS = "status"  # the column in which img2dataset marks a failed download


class ParsedRow(NamedTuple):
    """A row, by what its cells mean."""

    where: str
    image_id: ImageId | None
    picture: ImageCell
    captions: list[str]
    notes: list[dict[str, Any]]  # each caption's fields
    fields: dict[str, Any]
    conversations: str = ""  # as a record stores them


def parse_row(row: Row, roles: Roles) -> ParsedRow:
    """Raises `BadRow`."""
    where, fields = row[0], dict(row[1])
    fields.pop(SPLIT_CELL, None)
    for name in roles.dotted:
        fields[name] = nested.reach(fields, name)
    image_id = cells.id_of(fields.get(roles.image_id)) if roles.image_id else None
    picture = _take_picture(fields, roles)
    if roles.image_id and not roles.id_may_be_per_row:
        fields.pop(roles.image_id, None)
    if not (roles.captions or roles.spare_captions or roles.answers or roles.image == SAMPLE):
        return ParsedRow(where, image_id, picture, [], [], fields)
    found = _take_captions(fields, roles)
    captions, notes, stored = whole(row[1], fields, found, roles)
    if roles.image == SAMPLE:
        fields = {name.removeprefix("."): value for name, value in fields.items()}
    return ParsedRow(where, image_id, picture, captions, notes, fields, stored)


def _take_picture(fields: dict[str, Any], roles: Roles) -> ImageCell:
    if roles.image is None:
        return ImageCell()
    picture = cells.picture_of(value := fields.get(roles.image))
    if roles.image not in roles.captions:
        fields.pop(roles.image, None)
        if isinstance(value, list) and (chat := read_chat(value)):
            fields[roles.image] = chat.prompt
    if picture.content is not None and roles.image in roles.dotted:
        root = nested.root_of(roles.image, fields)
        if root not in roles.captions:  # It would be stored once more, among the fields.
            fields.pop(root, None)
    if roles.name and not picture.name:
        picture = picture._replace(name=cells.picture_of(fields.get(roles.name)).name)
    if roles.folder and picture.name and (folder := fields.get(roles.folder)):
        picture = picture._replace(name=f"{folder}/{picture.name}")
    if picture.content is None:
        if str(fields.get(STATUS)).startswith("failed_to_" if picture.name else "fail"):
            raise BadRow(f"the source marks it as {fields[STATUS]}", NO_RECORD)
        if cells.is_url(picture.name):
            raise BadRow(f"{picture.name} is a URL; download it first, as img2dataset does")
    return picture


def _take_captions(fields: dict[str, Any], roles: Roles) -> list[cells.Captions]:
    """Those of each caption column."""
    columns = [name for name in roles.captions if name in fields]
    columns = columns or [name for name in roles.spare_captions if name in fields][:1]
    if roles.guessed and columns:  # A `caption_2` may first appear late.
        columns += [
            name for name in fields if name not in columns and is_numbered(name, columns[0])
        ]
    found: list[cells.Captions] = []
    for name in columns:
        value = fields.pop(name)
        if isinstance(value, cells.Captions):  # The format has read them already.
            return [value]
        if not (name in roles.verbatim or (roles.answers and cells.is_other_json(value))):
            value = nested.unserialized(value)
        more = cells.captions_of(value)
        if not (name.startswith(".") and [more] == found):  # `a.caption` may be a copy of `a.txt`.
            found.append(more)
    if not roles.exported:
        found = list(map(_without_blanks, found))
    # These repeat the first caption, for tools that take only one.
    for name in ("text", ".txt") if "captions" in columns else ():
        first = next((text for one in found for text in one.texts), "")
        if str(fields.get(name) or "") == first or (roles.exported and name == ".txt"):
            fields.pop(name, None)
    return found


def _without_blanks(found: cells.Captions) -> cells.Captions:
    if all(map(str.strip, found.texts)):
        return found
    kept = [number for number, text in enumerate(found.texts) if text.strip()]
    return cells.Captions([found.texts[n] for n in kept], [found.notes[n] for n in kept])


def differing(rows: list[ParsedRow]) -> set[str]:
    """The fields that describe a caption rather than the image."""
    first: dict[str, Any] = {}
    return {
        name
        for row in (rows if len(rows) > 1 else ())
        for name, value in row.fields.items()
        if first.setdefault(name, repr(value)) != repr(value)
    }


def joined(
    rows: list[ParsedRow], roles: Roles, per_caption: Set[str] = frozenset()
) -> tuple[list[str], dict[str, Any]]:
    """One image's captions and extra fields.

    A list of captions that each row repeats is taken once, but answers may well repeat. The fields
    that differ between the rows, and those named in `per_caption`, go with the captions.
    """
    per_caption = per_caption | differing(rows)
    captions: list[str] = []
    extra: dict[str, Any] = {}
    notes, lists, taken = [], set(), []
    for row in rows:
        repeats = len(row.captions) > 1 and not roles.answers and tuple(row.captions) in lists
        own = {name: value for name, value in row.fields.items() if name in per_caption}
        if row.conversations or not repeats:
            taken.append(row)
            lists.add(tuple(row.captions))
            captions += row.captions
            notes += [own | note for note in row.notes]
        for name, value in row.fields.items():
            if name not in own or not row.captions:
                extra.setdefault(name, value)
    if any(notes):
        extra[caption_fields.FIELD] = notes
    if any(row.conversations for row in taken):
        extra[conversations.FIELD] = conversations.combined(
            (row.captions, caption_fields.replaced(row.fields, row.notes), row.conversations)
            for row in taken
        )
    return captions, cells.merge_extra(extra)
