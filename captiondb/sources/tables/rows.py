"""A row by what its cells mean, and the captions and fields of an image's rows together."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from captiondb.sources.base import Skip
from captiondb.sources.tables import fields, nested
from captiondb.sources.tables.chat import read_chat
from captiondb.sources.tables.columns import Roles
from captiondb.sources.tables.fields import BadRow, ImageCell
from captiondb.store.base import ImageId

InputRow = tuple[str, Mapping[str, Any]]  # where it is, and its cells

_NO_PICTURE = ImageCell()


class ParsedRow(NamedTuple):
    """A row, by what its cells mean."""

    where: str
    image_id: ImageId | None
    picture: ImageCell
    captions: list[str]
    notes: list[dict[str, Any]]  # each caption's fields
    fields: dict[str, Any]


def parse_rows(rows: Iterable[InputRow | Skip], roles: Roles) -> Iterator[ParsedRow | Skip]:
    for row in rows:
        if isinstance(row, Skip):
            yield row
            continue
        try:
            yield parse_row(row[0], dict(row[1]), roles)
        except BadRow as error:
            yield Skip(None, row[0], str(error))


def parse_row(where: str, cells: dict[str, Any], roles: Roles) -> ParsedRow:
    for name in roles.dotted:
        cells[name] = nested.reach(cells, name)
    image_id = fields.id_of(cells.get(roles.image_id)) if roles.image_id else None
    picture = _take_picture(cells, roles)
    if roles.image_id and not roles.id_may_be_per_row:
        cells.pop(roles.image_id, None)

    columns = [name for name in roles.captions if cells.get(name) is not None]
    columns = columns or [n for n in roles.spare_captions if cells.get(n) is not None][:1]
    captions, notes = [], []
    for name in columns:
        value = nested.unserialized(cells[name]) if name in roles.serialized else cells[name]
        more, their_notes = fields.captions_of(value)
        captions += more
        notes += their_notes
    for name in (*columns, *roles.captions):
        cells.pop(name, None)
    if "captions" in columns and (cells.get("text") or "") == "".join(captions[:1]):
        cells.pop("text", None)  # It repeats the first caption, for tools that take only one.
    return ParsedRow(where, image_id, picture, captions, notes, cells)


def _take_picture(cells: dict[str, Any], roles: Roles) -> ImageCell:
    if roles.image is None:
        return _NO_PICTURE
    picture = fields.picture_of(value := cells.get(roles.image))
    if roles.image not in roles.captions:
        cells.pop(roles.image, None)
        if isinstance(value, list) and (chat := read_chat(value)):
            cells[roles.image] = chat.prompt
    if picture.content is not None and roles.image in roles.dotted:
        root = nested.root_of(roles.image, cells)
        if root not in roles.captions:  # It would be stored once more, among the fields.
            cells.pop(root, None)
    if roles.name and not picture.name:
        picture = picture._replace(name=fields.picture_of(cells.get(roles.name)).name)
    if roles.folder and picture.name and (folder := cells.get(roles.folder)):
        picture = picture._replace(name=f"{folder}/{picture.name}")
    if picture.content is None and fields.is_url(picture.name):
        raise BadRow(f"{picture.name} is a URL; download it first, as img2dataset does")
    return picture


def differing(rows: list[ParsedRow]) -> set[str]:
    """The fields that describe a caption rather than the image."""
    first: dict[str, Any] = {}
    return {
        name
        for row in (rows if len(rows) > 1 else ())
        for name, value in row.fields.items()
        if first.setdefault(name, repr(value)) != repr(value)
    }


def joined(rows: list[ParsedRow], per_caption: set[str]) -> tuple[list[str], dict[str, Any]]:
    """One image's captions and extra fields. A list that each row repeats is taken once."""
    captions: list[str] = []
    extra: dict[str, Any] = {}
    notes, lists = [], set()
    for row in rows:
        repeats = len(row.captions) > 1 and tuple(row.captions) in lists
        own = {name: value for name, value in row.fields.items() if name in per_caption}
        if not repeats:
            lists.add(tuple(row.captions))
            captions += row.captions
            notes += [own | note for note in row.notes]
        for name, value in row.fields.items():
            if name not in own or not row.captions:
                extra.setdefault(name, value)
    if any(notes):
        extra["captions"] = notes
    return captions, fields.merge_extra(extra)
