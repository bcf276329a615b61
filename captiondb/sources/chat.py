"""Conversations, in the layouts of LLaVA, OpenAI, Gemini, Qwen-VL, TRL and their kin.

Only what the answering side says is a caption. The question is kept as that caption's `prompt`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from captiondb.sources.nested import entries_of, unserialized

_SPEAKER_KEYS = ("from", "role", "speaker", "author", "sender")
_CONTENT_KEYS = ("value", "content", "text", "parts", "message")
_ASKS = re.compile(r"human|user|question|query|prompt(er)?|instruction|q")
_ANSWERS = re.compile(r"(chat)?gpt.*|assistant|model|(chat)?bot|ai|answer|response|completion|a")
_ASIDE = re.compile(r"system|developer|observation|ipython|knowledge|(tool|function).*")
_IMAGE_KEYS = (
    *("image", "images", "image_url", "image_path", "url", "path", "source", "data"),
    *("inline_data", "inlineData", "file_data", "fileData", "file_uri", "fileUri"),
)
_PART_TYPES = ("text", "image", "image_url")
_IMAGE_TAG = re.compile(r"<img>(.*?)</img>")


class Chat(NamedTuple):
    """What a conversation holds."""

    answers: list[str]
    notes: list[dict[str, Any]]  # each answer's prompt, and the other fields of its turn
    images: list[Any]  # the names or contents that its turns give
    prompt: str  # the last one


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
    if not entries or not isinstance(entries[0], Mapping):
        return None
    turns = [turn for entry in entries if isinstance(entry, Mapping) for turn in _turns(entry)]
    speakers = {turn.speaker for turn in turns}
    if not any(map(_is_known, speakers)) or speakers == {"a", "b"}:  # Beside B, A is no answer.
        return None
    answers, notes, images, prompt, asked = [], [], [], "", False
    answerer_is_known = any(_ANSWERS.fullmatch(turn.speaker) for turn in turns)
    for speaker, content, fields in turns:
        parts = _parts(content)
        text = "\n".join(filter(None, map(_text_of, parts)))
        images += [image for part in parts for image in _images_of(part)]
        images += _images_in(fields.get("images") or fields.get("image"))
        if _ANSWERS.fullmatch(speaker) or (asked and not (answerer_is_known or _is_known(speaker))):
            if text.strip():
                answers.append(text)
                notes.append(({"prompt": prompt} if asked else {}) | fields)
                asked = False
        elif not _ASIDE.fullmatch(speaker):
            prompt, asked = text, True
    return Chat(answers, notes, images, prompt)


def read_history(value: Any) -> Chat | None:
    """Earlier turns, which ms-swift and LLaMA-Factory write as pairs of question and answer."""
    entries = entries_of(unserialized(value))
    if all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in entries):
        entries = [{"user": question, "assistant": answer} for question, answer in entries]
    return read_chat(entries)


def unknown_speaker(entry: Mapping[str, Any]) -> str | None:
    """Of what looks like a turn, though `read_chat` knew nobody in its conversation."""
    speaker = entry.get("from") or entry.get("role")
    return str(speaker) if speaker and ("value" in entry or "content" in entry) else None


def _is_known(speaker: str) -> bool:
    return any(kind.fullmatch(speaker) for kind in (_ASKS, _ANSWERS, _ASIDE))


def _spelled(speaker: object) -> str:
    return str(speaker).strip("<|>#:[] ").lower()


def _turns(entry: Mapping[str, Any]) -> Iterator[_Turn]:
    """Of `{"role": "user", "content": ...}`, or of a pair such as `{"user": ..., "model": ...}`."""
    who = next((key for key in _SPEAKER_KEYS if isinstance(entry.get(key), str)), None)
    what = next((key for key in _CONTENT_KEYS if key in entry), None)
    if who is None and what == "content" and entry.get("type") in ("human", "ai", "system"):
        who = "type"  # as LangChain has it
    if who and what:
        fields = {key: value for key, value in entry.items() if key not in (who, what)}
        if who in ("from", "role") or _is_known(_spelled(entry[who])):
            yield _Turn(_spelled(entry[who]), entry[what], fields)
    elif what is None and "caption" not in entry and "raw" not in entry:
        asks = [key for key in entry if _ASKS.fullmatch(_spelled(key))]
        answers = [key for key in entry if _ANSWERS.fullmatch(_spelled(key))]
        answers = [key for key in answers if key != "model"] or answers  # It may name the model.
        fields = {key: value for key, value in entry.items() if key not in asks[:1] + answers[:1]}
        yield from (_Turn(_spelled(key), entry[key], {}) for key in asks[:1])
        yield from (_Turn(_spelled(key), entry[key], fields) for key in answers[:1])


def _parts(content: Any) -> list[Any]:
    """They may be written as text. An answer that is other JSON stays as it is."""
    if isinstance(content, str) and isinstance(parts := unserialized(content), list):
        are_parts = all(isinstance(one, dict) and one.get("type") in _PART_TYPES for one in parts)
        return parts if parts and are_parts else [content]
    return entries_of(content)


def _text_of(part: Any) -> str:
    if isinstance(part, Mapping):
        is_text = str(part.get("type") or "text").endswith("text") and not part.get("thought")
        part = is_text and (part.get("text") or part.get("value") or part.get("content"))
    return str(part) if isinstance(part, str) or type(part) in (int, float) else ""


def _images_of(part: Any) -> list[Any]:
    if isinstance(part, Mapping):
        if "image" in str(part.get("type") or "image") and (found := _images_in(part)):
            return found
        if "image" in str(part.get("type")):
            return _images_in(part.get("value") or part.get("content"))
    return _IMAGE_TAG.findall(_text_of(part))


def _images_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [image for entry in value for image in _images_in(entry)]
    if isinstance(value, Mapping) and value.get("bytes") is None:
        return next((found for key in _IMAGE_KEYS if (found := _images_in(value.get(key)))), [])
    return [] if value is None or (isinstance(value, str) and not value) else [value]
