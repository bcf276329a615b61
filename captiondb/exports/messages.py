"""Chat data as trainers read it: pictures, and a line of messages.jsonl for each conversation."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from captiondb.exports.destination import Destination
from captiondb.exports.folder import write_image
from captiondb.exports.records import ExportRow, Records, json_text
from captiondb.sources.roles import ANSWER_FIELDS, IS_CAPTION
from captiondb.store import caption_fields, conversations


def write(records: Records, destination: Destination) -> str:
    with destination.folder() as root, (root / "messages.jsonl").open("w") as out:
        for row in records.files():
            name = write_image(row, root, destination)
            out.writelines(json_text(line) + "\n" for line in _lines(row, name))
    return destination.name


def _lines(row: ExportRow[Any], name: str) -> Iterator[dict[str, Any]]:
    """A record with only captions has a line for each. What `pack` alone needs is JSON text."""
    captions, extra = row.captions, caption_fields.without_conversations(row.extra)
    fields = caption_fields.dicts(extra, len(captions))
    if any(fields) and fields == extra[caption_fields.FIELD]:
        extra = caption_fields.without(extra)
    stored = conversations.of(captions, row.extra)
    numbers = range(len(captions)) or [-1]
    made = (conversations.for_caption(captions, row.extra, number) for number in numbers)
    rest = iter(fields)
    for number, messages in enumerate(stored or made):
        count = len(list(conversations.answers(messages))) if stored else 1
        tools = conversations.tools_of(row.extra, number) if stored else None
        yield {
            "image_id": row.image_id,
            "images": [name] * conversations.image_count(messages),
            "messages": messages,
            **({"tools": tools} if tools else {}),
            IS_CAPTION: not stored,
            ANSWER_FIELDS: json_text(list(islice(rest, count))),
            "extra": json_text(extra),
        }
