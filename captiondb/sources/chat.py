"""Conversations, in the layouts of LLaVA, OpenAI, Gemini, Qwen-VL, TRL and their kin.

Each becomes messages as transformers writes them. Their text keeps its marks, such as `<image>`.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from captiondb.sources.nested import entries_of, unserialized
from captiondb.store import conversations
from captiondb.store.conversations import IMAGE_KEYS, Conversation, Message, without_nulls

_SPEAKER_KEYS = ("from", "role", "speaker", "author", "sender")
_CONTENT_KEYS = ("value", "content", "text", "parts", "message")
_CALL = "call"  # a turn whose content is a call of a tool
_ROLES = {
    "user": re.compile(r"human|user|question|query|prompt(er)?|instruction|q"),
    "assistant": re.compile(
        r"(chat)?gpt.*|assistant|model|(chat)?bot|ai|answer|response|completion|a"
    ),
    _CALL: re.compile(r"(tool|function)[_ ]?calls?"),
    "tool": re.compile(r"observation|ipython|(tool|function).*"),
    **{role: re.compile(role) for role in ("system", "developer", "knowledge")},
}
_TEXT_KEYS = ("text", "value", "content")
_PART_KEYS = frozenset(["type", *_TEXT_KEYS, *IMAGE_KEYS])
_PART_TYPES = ("text", "image", "image_url")
_IMAGE_TAG = re.compile(r"<img>(.*?)</img>")


class Chat(NamedTuple):
    """What a cell of turns holds."""

    conversations: list[Conversation]
    images: list[Any]  # the names or contents that its turns give

    @property
    def answers(self) -> list[tuple[str, dict[str, Any]]]:
        return [answer for one in self.conversations for answer in conversations.answers(one)]

    @property
    def prompt(self) -> str:
        """The last one."""
        asking = [message for message in self.conversations[-1] if message["role"] == "user"]
        return conversations.text_of(asking[-1]) if asking else ""


class _Turn(NamedTuple):
    """Its speaker is in lower case, without marks such as those of `<|User|>`."""

    speaker: str
    content: Any
    fields: dict[str, Any]


def read_chat(value: Any) -> Chat | None:
    """None for a value that is no conversation, or in which no speaker is known."""
    if isinstance(value, str):
        return None
    if isinstance(value, Mapping):
        value = value.get("messages", value.get("conversations", value))
    entries = entries_of(value)
    if entries and isinstance(entries[0], list) and all(chats := list(map(_read_turns, entries))):
        found = [chat for chat in chats if chat]
        return Chat(
            [chat.conversations[0] for chat in found],
            [image for chat in found for image in chat.images],
        )
    return _read_turns(entries)


def _read_turns(entries: Any) -> Chat | None:
    if not (isinstance(entries, list) and entries and isinstance(entries[0], Mapping)):
        return None
    turns = [turn for entry in entries if isinstance(entry, Mapping) for turn in _turns(entry)]
    speakers = {turn.speaker for turn in turns}
    known = set(map(_role_of, speakers))
    if known <= {None} or speakers == {"a", "b"}:  # Beside B, A is no answer.
        return None
    messages, asked = [], False
    images: list[Any] = []
    for speaker, content, fields in turns:
        if (role := _role_of(speaker)) is None:
            role = speaker if "user" in known else "user"
            role = "assistant" if asked and "assistant" not in known else role
        asked = role == "user" or (asked and role != "assistant")
        messages += _messages(role, content, fields, images)
    return Chat([messages], images)


def read_history(value: Any) -> Chat | None:
    """Earlier turns, which ms-swift and LLaMA-Factory write as pairs of question and answer."""
    entries = entries_of(unserialized(value))
    if all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in entries):
        entries = [{"user": question, "assistant": answer} for question, answer in entries]
    return read_chat(entries)


def read_turn(role: str, value: Any) -> Conversation:
    """What a cell holds that is one side's alone, as a column of questions is."""
    if chat := read_chat(unserialized(value)):
        return chat.conversations[0]
    content = value.get("parts", value) if isinstance(value, Mapping) else value
    return [message for message in _messages(role, content, {}, []) if message["content"]]


def unknown_speaker(entry: Mapping[str, Any]) -> str | None:
    """Of what looks like a turn, though `read_chat` knew nobody in its conversation."""
    speaker = entry.get("from") or entry.get("role")
    return str(speaker) if speaker and ("value" in entry or "content" in entry) else None


@lru_cache(1024)
def _role_of(speaker: str) -> str | None:
    return next((role for role, names in _ROLES.items() if names.fullmatch(speaker)), None)


def _spelled(speaker: object) -> str:
    return str(speaker).strip("<|>#:[] ").lower()


def _turns(entry: Mapping[str, Any]) -> Iterator[_Turn]:
    """Of `{"role": "user", "content": ...}`, or of a pair such as `{"user": ..., "model": ...}`."""
    who = next((key for key in _SPEAKER_KEYS if isinstance(entry.get(key), str)), None)
    what = next((key for key in _CONTENT_KEYS if key in entry), None)
    if who is None and what == "content" and entry.get("type") in ("human", "ai", "system", "tool"):
        who = "type"  # as LangChain has it
    if what is None and who == "role" and ("tool_calls" in entry or "function_call" in entry):
        what = "content"
    if who and what:
        if who in ("from", "role") or _role_of(_spelled(entry[who])):
            yield _Turn(_spelled(entry[who]), entry.get(what), without_nulls(entry, who, what))
    elif what is None and "caption" not in entry and "raw" not in entry:
        systems, asks, answers = (
            [key for key in entry if _role_of(_spelled(key)) == role]
            for role in ("system", "user", "assistant")
        )
        answers = [key for key in answers if key != "model"] or answers  # It may name the model.
        systems = [key for key in systems if entry[key] and asks]
        yield from (_Turn("system", entry[key], {}) for key in systems[:1])
        yield from (_Turn("user", entry[key], {}) for key in asks[:1])
        fields = without_nulls(entry, *systems[:1], *asks[:1], *answers[:1])
        yield from (_Turn(_spelled(key), entry[key], fields) for key in answers[:1])


def _messages(role: str, content: Any, fields: dict[str, Any], images: list[Any]) -> Conversation:
    """A turn as a message, after one for each tool's result in it. It adds to `images`."""
    results: Conversation = []
    parts: list[dict[str, Any]] = []
    calls = []
    if role == _CALL:
        calls = entries_of(unserialized(content))
        if all(isinstance(call, Mapping) and "name" in call for call in calls):
            role, content = "assistant", None
        else:
            role, calls = "tool", []
    for part in _parts(content, role):
        if not isinstance(part, Mapping):
            parts += [conversations.text_part(str(part))] if _is_text(part) else []
        elif call := _function(part, "call"):
            calls.append({"name": call.get("name"), "arguments": call.get("args") or {}})
        elif result := _function(part, "response"):
            said = conversations.text_part(_json_text(result.get("response")))
            results.append({"role": "tool", "content": [said]} | without_nulls(result, "response"))
        else:
            parts += _parts_of(part, images)
    message: Message = {"role": role, "content": parts}
    text = conversations.text_of(message)
    images += _IMAGE_TAG.findall(text) if role != "assistant" else []
    if fields and (beside := _images_in(fields.get("images") or fields.get("image"))):
        images += beside
        if role == "user" and not (
            conversations.image_count([message]) or conversations.MARK.search(text)
        ):
            parts.insert(0, {"type": "image"})
    if calls:
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    message |= without_nulls(fields, "role", "content", "images", "image")
    return results if results and not parts else [*results, message]


def _parts(content: Any, role: str) -> list[Any]:
    """They may be written as text. Other JSON, such as a box or a tool's result, is text."""
    if isinstance(content, str):
        parts = unserialized(content)
        are_parts = isinstance(parts, list) and parts and all(map(_is_usual_part, parts))
        return parts if are_parts else [content]
    parts = entries_of(content)
    objects = [part for part in parts if isinstance(part, Mapping | list)]
    if all(map(_is_usual_part if role == "tool" else _may_be_part, objects)):
        return parts
    return [_json_text(content)]


def _json_text(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=conversations.plain)
    except (TypeError, ValueError, RecursionError):
        return str(value)


def _is_usual_part(part: Any) -> bool:
    is_object = isinstance(part, Mapping)
    return is_object and (part.get("type") in _PART_TYPES or _is_function(part))


def _may_be_part(part: Any) -> bool:
    return isinstance(part, Mapping) and (not _PART_KEYS.isdisjoint(part) or _is_function(part))


def _is_function(part: Mapping[str, Any]) -> bool:
    return bool(_function(part, "call") or _function(part, "response"))


def _function(part: Mapping[str, Any], kind: str) -> Mapping[str, Any] | None:
    """Gemini has a tool's call, and its result, as a part."""
    found = part.get(f"function{kind.title()}") or part.get(f"function_{kind}")
    return found if isinstance(found, Mapping) else None


def _is_text(value: Any) -> bool:
    return bool(value) if isinstance(value, str) else type(value) in (int, float)


def _parts_of(part: Mapping[str, Any], images: list[Any]) -> Iterator[dict[str, Any]]:
    """A part without a type may hold both a picture and text. It adds to `images`."""
    kind = "thinking" if part.get("thought") else str(part.get("type") or "").strip().lower()
    others = without_nulls(part, "type", *_TEXT_KEYS, *IMAGE_KEYS)
    found = _images_in(part) if not kind or "image" in kind else []
    if found or "image" in kind:
        images += found or _images_in(part.get("value") or part.get("content"))
        yield {"type": "image"} | others
    elif kind and not kind.endswith("text"):
        yield {"type": kind} | without_nulls(part, "type")
    text = next(filter(_is_text, map(part.get, _TEXT_KEYS)), None)
    if text is not None and (not kind or kind.endswith("text")):
        yield conversations.text_part(str(text)) | others


def _images_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [image for entry in value for image in _images_in(entry)]
    if isinstance(value, Mapping) and value.get("bytes") is None:
        return next((found for key in IMAGE_KEYS if (found := _images_in(value.get(key)))), [])
    return [] if value is None or (isinstance(value, str) and not value) else [value]
