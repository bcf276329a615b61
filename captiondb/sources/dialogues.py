"""A row's whole conversations, whose turns may lie in several columns."""

from collections.abc import Mapping
from typing import Any

from captiondb.sources import cells
from captiondb.sources.base import BadRow
from captiondb.sources.chat import read_history, read_turn
from captiondb.sources.nested import unserialized
from captiondb.sources.roles import ANSWER_FIELDS, IS_CAPTION, SYSTEM, Roles, plain
from captiondb.store import caption_fields, conversations
from captiondb.store.conversations import Conversation, text_of, text_part, without_nulls


def whole(
    row: Mapping[str, Any], fields: dict[str, Any], found: list[cells.Captions], roles: Roles
) -> tuple[list[str], list[dict[str, Any]], str]:
    """Return a row's captions, the fields of each, and its conversations as a record stores them.

    Args:
        row: Its cells as they came.
        fields: Those that are to be extra fields. What is now held elsewhere is taken out.
        found: What its caption columns hold.
        roles: Which columns hold what.
    """
    is_chat = any(one.conversations for one in found)
    names = {plain(name): name for name in fields} if roles.answers or is_chat else {}
    history = read_history(fields[names["history"]]) if "history" in names else None
    if not (history or roles.questions or is_chat):
        if len(found) == 1:
            return found[0].texts, found[0].notes, ""
        texts = [text for one in found for text in one.texts]
        return texts, [note for one in found for note in one.notes], ""
    if history:
        del fields[names["history"]]
    for one in found if roles.image not in roles.dotted else ():
        if len(one.images) > 1:
            cells.picture_of(list(one.images))  # It refuses different ones.
    endings = [messages for one in found for messages in one.conversations or _answers(one)] or [[]]
    opening = history.conversations[0] if history else []
    questions = _questions(row, roles, len(endings))
    systems = [fields[names[name]] for name in SYSTEM if name in names]
    system = next((read_turn("system", one) for one in systems if not cells.is_blank(one)), [])
    chats = [_joined(system, opening, *pair) for pair in zip(questions, endings, strict=True)]
    if not (chats := list(filter(None, chats))):
        return [], [], ""
    try:
        captions, extra = conversations.stored(
            chats, unserialized(row.get(names.get("tools", "tools")))
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRow(f"its conversation holds what JSON cannot: {error}") from None
    notes, stored = caption_fields.dicts(extra, len(captions)), extra[conversations.FIELD]
    if ANSWER_FIELDS in fields:  # It is a line of an export.
        fields.pop("tools", None)
        if fields.pop(IS_CAPTION, None):
            captions, stored = [text_of(one) for one in chats[0] if one["role"] == "assistant"], ""
        exported = {caption_fields.FIELD: unserialized(fields.pop(ANSWER_FIELDS))}
        if caption_fields.stored(exported, len(captions)) or not stored:
            notes = caption_fields.dicts(exported, len(captions))
    return captions, notes, stored


def _answers(found: cells.Captions) -> list[Conversation]:
    """Several texts are several answers to one question, as in VQA."""
    return [
        [
            {"role": "assistant", "content": [text_part(text)]}
            | without_nulls(note, "role", "content")
        ]
        for text, note in zip(found.texts, found.notes, strict=True)
    ]


def _questions(row: Mapping[str, Any], roles: Roles, count: int) -> list[Conversation]:
    """What comes before each of `count` answers. A list of texts has a question for each."""
    values = [value for name in roles.questions if not cells.is_blank(value := row.get(name))]
    if len(values) > 1 and all(isinstance(value, str) for value in values):
        values = ["\n".join(map(str, values))]
    if not values:
        return [[]] * count
    last = unserialized(values[-1])
    if isinstance(last, list) and len(last) == count and all(isinstance(q, str) for q in last):
        return [read_turn("user", question) for question in last]
    return [read_turn("user", values[-1])] * count


def _joined(
    system: Conversation, opening: Conversation, question: Conversation, ending: Conversation
) -> Conversation:
    """A column adds only what the turns lack."""
    is_asked = any(message["role"] == "user" for message in ending)
    messages = opening + ([] if is_asked else question) + ending
    is_told = any(message["role"] == "system" for message in messages)
    return system + messages if messages and not is_told else messages
