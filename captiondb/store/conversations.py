"""A record's conversations, as transformers writes messages. Their answers are its captions.

They lie in one extra field, as text with a line for each: the JSON of its messages, and then, if it
has tools, a tab and the JSON of those. Text keeps the order of a tool's arguments, which a chat
template prints, and costs a reader of other fields no parsing.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from captiondb.errors import UsageError
from captiondb.store import caption_fields

FIELD = caption_fields.CONVERSATIONS
PROMPT = "Describe this image."  # the question for a caption that has none
QUESTIONS = "prompt", "question", "instruction", "query"  # fields that a caption may answer
IMAGE_KEYS = (  # where a part of a message may name its picture
    *("image", "images", "image_url", "image_path", "url", "path", "source", "data", "base64"),
    *("inline_data", "inlineData", "file_data", "fileData", "file_uri", "fileUri"),
)

Message = dict[str, Any]
Conversation = list[Message]

_ASKING = "question", "instruction"
_ANSWERS = frozenset(["answer", "answers", "response", "completion", "output"])
_ROLES = "system", "developer", "user", "assistant", "tool"
# Where the picture stands in a text, for LLaVA, Qwen-VL, DeepSeek-VL, MiniCPM-V, Phi, Llama and
# MiniGPT-4. The line break beside it is the chat template's business.
MARK = re.compile(
    r"\n?(?:<img>[^<]*[./][^<]*</img>|<image(?:_placeholder|[_ ]\d+)?>|<\|image(?:_\d+)?\|>"
    r"|<Img><ImageHere></Img>|<ImageHere>|<\|vision_start\|><\|image_pad\|><\|vision_end\|>)\n?"
)
_QUESTION = re.compile(
    r"<image>|[?\uff1f]\s*$"
    r"|^\s*(please )?(tell me|(describe|caption|explain|summari[sz]e) (the|this|these|what|in|it)"
    r"|(write|provide|generate|give) (an?|me|the))\b"
    r"|^\s*((what|which|where|who|why|how) (is|are|do|does|can|many|colou?r|kind)|can you) "
    r"|<\|\w+\|>|<start_of_turn>|\[INST\]|^\W*(user|human|question) ?:",  # a chat template
    re.IGNORECASE,
)


class _Described(Protocol):
    def info(self) -> dict[str, Any]: ...


def may_be_in(store: _Described) -> bool:
    """Whether any record of a store may have conversations. No record is read."""
    return FIELD in store.info()["extra_fields"]


def of(captions: Sequence[str], extra: Mapping[str, Any]) -> list[Conversation]:
    """Return a record's conversations.

    There are none if their answers are not its captions. A user's code may have copied the extra
    fields to other captions, and an edit by an earlier release keeps them too.
    """
    if FIELD in extra:
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            found = [json.loads(line.partition("\t")[0]) for line in extra[FIELD].split("\n")]
            if [text for one in found for text, _ in answers(one)] == list(captions):
                return found
    return []


def held(captions: Sequence[str], extra: Mapping[str, Any]) -> str:
    """The field's value, if it holds these captions' conversations, and otherwise nothing."""
    return extra[FIELD] if of(captions, extra) else ""


def tools_of(extra: Mapping[str, Any], number: int) -> Any:
    """Return the tools that the conversation of this number may call, or None."""
    tools = extra[FIELD].split("\n")[number].partition("\t")[2]
    return json.loads(tools) if tools else None


def for_caption(
    captions: Sequence[str], extra: Mapping[str, Any], number: int, prompt: str = PROMPT
) -> Conversation:
    """Return the caption of this number as the answer to its own question, or else to `prompt`.

    With -1 for a number, the conversation has only the question. A `prompt` that the user has
    chosen yields to the caption's `prompt` field alone.
    """
    own = caption_fields.dicts(extra, len(captions))[number] if number >= 0 else {}
    question = own.get("prompt") if isinstance(own.get("prompt"), str) else None
    if not question and prompt in ("", PROMPT):
        question = _question_among({**extra, **own})
    question = question or prompt
    messages = [{"role": "user", "content": [text_part(question)]}]
    if number >= 0:
        messages.append({"role": "assistant", "content": [text_part(captions[number])]})
        messages[-1] |= _unlearnt(own)
    return with_picture(messages)


def _unlearnt(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those that keep an answer out of the loss, as OpenAI and ms-swift write them."""
    return {key: fields[key] for key in ("weight", "loss") if fields.get(key) == 0}


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and not _unlearnt(message)


def _question_among(fields: Mapping[str, Any]) -> str | None:
    """Earlier releases left a question that had a column of its own among the other fields."""
    if not _ANSWERS.isdisjoint(fields):  # Then the caption is not the answer.
        return None
    # A `prompt` may be what a picture was generated from, and a `query` what found it.
    sure = [name for name in QUESTIONS if name in _ASKING or is_question(fields.get(name))]
    return next((one for one in map(fields.get, sure) if isinstance(one, str) and one), None)


def for_template(messages: Conversation) -> Conversation:
    """Return the messages with tool calls' arguments as dicts. OpenAI writes them as text."""
    messages = copy.deepcopy(messages) if any("tool_calls" in one for one in messages) else messages
    for message in messages:
        for call in message["tool_calls"] if isinstance(message.get("tool_calls"), list) else ():
            with suppress(ValueError, LookupError, TypeError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


def stored(given: Sequence[Conversation], tools: Any = None) -> tuple[list[str], dict[str, Any]]:
    """The captions and the extra fields that hold these conversations.

    Raises `TypeError` or `ValueError` for what JSON cannot hold.
    """
    found = [answer for messages in given for answer in answers(messages)]
    extra = caption_fields.replaced({}, [fields for _, fields in found])
    lines = "\n".join(_line(with_picture(messages), tools) for messages in given)
    return [text for text, _ in found], extra | {FIELD: lines}


def combined(parts: Iterable[tuple[Sequence[str], Mapping[str, Any], str]]) -> str:
    """The field's value for a record that is made of several: their captions, fields and values.

    A caption that is in no conversation gets one, in which its own question is asked, or none.
    """
    lines: list[str] = []
    for captions, extra, value in parts:
        made = (_line(for_caption(captions, extra, n, "")) for n in range(len(captions)))
        lines += [value] if value else made
    return "\n".join(lines)


def is_question(value: Any) -> bool:
    return isinstance(value, str) and bool(_QUESTION.search(value))


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def text_of(message: Message) -> str:
    texts = [part["text"] for part in message["content"] if part["type"] == "text"]
    return "\n".join(filter(None, texts))


def image_count(messages: Conversation) -> int:
    """How often the conversation shows the record's picture."""
    return sum(part["type"] == "image" for message in messages for part in message["content"])


def answers(messages: Conversation) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each caption, with its fields: its `prompt`, and the other keys of its message."""
    asked: dict[str, Any] = {}
    for message in messages:
        if message["role"] == "user":
            asked = {"prompt": text_of(message)}
        elif message["role"] == "assistant" and (text := text_of(message)).strip():
            yield text, asked | {k: v for k, v in message.items() if k not in ("role", "content")}
            asked = {}


def with_picture(messages: Conversation) -> Conversation:
    """Return the messages with a part wherever the picture stands.

    That is at the image parts that they have, or else at the marks in their questions, or else
    before the first question. No mark stays, as a processor would take it for another picture.
    """
    is_shown = image_count(messages) > 0
    placed = []
    for message in messages:
        content = []
        for part in message["content"]:
            if part["type"] == "text" and message["role"] != "assistant":
                for number, text in enumerate(MARK.split(part["text"])):
                    content += [{"type": "image"}] if number and not is_shown else []
                    content += [part | {"text": text}] if text else []
            elif part != text_part(""):
                content.append(part)
        placed.append(message | {"content": content})
    if not image_count(placed):
        roles = [message["role"] for message in placed]
        if "user" not in roles:
            first = roles.index("assistant") if "assistant" in roles else len(roles)
            placed.insert(first, {"role": "user", "content": []})
        next(one for one in placed if one["role"] == "user")["content"].insert(0, {"type": "image"})
    return placed


def _line(messages: Conversation, tools: Any = None) -> str:
    return _encode(messages) + (f"\t{_encode(tools)}" if isinstance(tools, list) and tools else "")


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else msgspec.to_builtins(value)


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=plain).encode


def without_nulls(fields: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """Also without the `others`. Arrow gives each object the keys of its neighbours, as nulls."""
    return {key: value for key, value in fields.items() if value is not None and key not in others}


def checked(given: Any) -> list[Conversation]:
    """A user's conversations, with lists of parts. A lone conversation is a list of one."""
    if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
        given = [given]
    if not isinstance(given, list | tuple) or not all(isinstance(c, list | tuple) for c in given):
        raise TypeError(f"conversations must be lists of messages, not {given!r:.80}")
    pictures: set[str] = set()
    return [[_checked_message(one, pictures) for one in messages] for messages in given if messages]


def _checked_message(message: Any, pictures: set[str]) -> Message:
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise UsageError(
            f"A message must be a dict with a role ({', '.join(_ROLES)}) and content, not "
            f"{message!r:.80}. For other layouts, use captiondb.pack."
        )
    content = message.get("content") or []
    given = content if isinstance(content, list | tuple) else [content]
    parts = [_checked_part(part, pictures) for part in given]
    return {"role": message["role"], "content": parts} | without_nulls(message, "content")


def _checked_part(part: Any, pictures: set[str]) -> dict[str, Any]:
    if isinstance(part, str):
        return text_part(part)
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(kind, str) or (kind == "text" and not isinstance(part.get("text"), str)):
        raise TypeError(f"content must be text, or parts with a type, not {part!r:.80}")
    if kind in ("image", "image_url"):
        pictures.update(repr(part[key]) for key in IMAGE_KEYS if part.get(key) is not None)
        if len(pictures) > 1:
            raise UsageError(
                "The conversations name several pictures, and a record holds one. Write its "
                'place as {"type": "image"}.'
            )
        return {"type": "image"} | without_nulls(part, "type", *IMAGE_KEYS)
    return {"type": kind} | without_nulls(part)
