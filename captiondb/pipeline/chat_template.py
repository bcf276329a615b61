"""A conversation's text by the processor's own template, and where in it the answers lie.

Few templates mark the answers, so they are found by what the template writes for other
conversations: those that stop before and after an answer, or that have a mark in its place.
"""

import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

from captiondb.errors import UsageError
from captiondb.store import conversations
from captiondb.store.conversations import Conversation, Message

_MARK = "\ue000"  # a character for private use, with which no answer starts or ends
_MARKED: Message = {"role": "assistant", "content": [conversations.text_part(_MARK)]}


class Chat(NamedTuple):
    """A conversation about a picture of this height and width."""

    messages: Conversation
    size: tuple[int, int]
    tools: Any = None


class ChatTemplate:
    """Applies a processor's template. `end` is its text from an answer through its end tokens.

    With `needs_end`, answers get the tokenizer's end token if the template writes none, since a
    model would otherwise not learn to stop.
    """

    def __init__(self, processor: Any, *, needs_end: bool) -> None:
        self._processor, self._own_end = processor, ""
        self._study()
        if needs_end and not self.end:
            self._own_end = processor.tokenizer.eos_token or ""
            self._study()
        if needs_end and not self.end:
            raise UsageError(
                f"The chat template of this {type(processor).__name__} writes no end token after "
                "an answer, so a model would not learn to stop. Set processor.tokenizer.eos_token, "
                "or add one to processor.chat_template."
            )

    def _study(self) -> None:
        asked = Chat([*conversations.for_caption([], {}, -1), _MARKED], (1, 1))
        self.sample = self.text(asked)
        before, _, after = self.sample.partition(_MARK)
        self._opening = before[_in_common(before, self.text(asked, 1)) :]  # of an answer's turn
        prompt = self.text(asked, 1, to_answer=True)
        self._lead = len(before) - len(prompt) if before.startswith(prompt) else 0  # as of a space
        added = (re.escape(token.content) for token in added_tokens(self._processor).values())
        found = re.search(f"({'|'.join(added) or '(?!)'})+", after)
        self.end = after[: found.end()] if found else ""
        self._surplus = after[len(self.end) :]  # such as a line break, which no model has to write

    def text(self, chat: Chat, turns: int | None = None, *, to_answer: bool = False) -> str:
        """Of the first `turns` messages. With `to_answer`, it ends where an answer would start."""
        messages = chat.messages[:turns]
        if self._own_end:
            messages = list(map(self._ended, messages))
        options = {"tools": chat.tools, "add_generation_prompt": to_answer, "tokenize": False}
        try:
            return str(self._processor.apply_chat_template(messages, **options))
        except Exception:
            if all(message["content"] for message in messages):
                raise
        # A turn that only calls a tool has no parts, and some templates look at the first.
        blank = [conversations.text_part("")]
        filled = [message | {"content": message["content"] or blank} for message in messages]
        return str(self._processor.apply_chat_template(filled, **options))

    def _ended(self, message: Message) -> Message:
        """The token joins the last text, as a template may put a space after each part."""
        parts = message["content"]
        is_answer = message["role"] == "assistant" and "tool_calls" not in message
        if not is_answer or not parts or parts[-1]["type"] != "text":
            return message
        last = conversations.text_part(parts[-1]["text"] + self._own_end)
        return message | {"content": [*parts[:-1], last]}

    def answers(self, chat: Chat, text: str) -> list[tuple[range, bool]]:
        """Each one's characters in `text`, which is all of `chat`, and whether it is learnt."""
        plain = dict(self._plain_answers(chat, text))
        spans = [
            (plain.get(turn) or self.answer(chat, text, turn), conversations.is_learnt(message))
            for turn, message in enumerate(chat.messages)
            if message["role"] == "assistant"
        ]
        # A template that knows no tools writes nothing for a call, and silence is no answer.
        return [
            one for one in spans if text[one[0].start : one[0].stop].strip() != self.end.strip()
        ]

    def _plain_answers(self, chat: Chat, text: str) -> Iterator[tuple[int, range]]:
        """Those that the template writes as it did the sample's, all by one call of it."""
        turns = [turn for turn, message in enumerate(chat.messages) if _is_plain(message)]
        at = 0
        for turn, before in zip(turns, self._marked(chat, turns).split(_MARK), strict=False):
            answer = conversations.text_of(chat.messages[turn])
            forms = (answer, answer.strip())
            written = [one for one in forms if text.startswith(before + one + self.end, at)]
            if not written:
                return
            start = at + len(before)
            at = start + len(written[0])
            if before.endswith(self._opening):
                yield turn, range(start - self._lead, at + len(self.end))

    def _marked(self, chat: Chat, turns: list[int]) -> str:
        messages = [_MARKED if turn in turns else one for turn, one in enumerate(chat.messages)]
        return self.text(chat._replace(messages=messages))

    def answer(self, chat: Chat, text: str, turn: int) -> range:
        """From where the model would start to write this turn, through its end token."""
        before = self.text(chat, turn, to_answer=True) if turn else None
        through = text if turn == len(chat.messages) - 1 else self.text(chat, turn + 1)
        through = through.removesuffix(self._surplus)
        start = len(before) if before and text.startswith(before) else None
        stop = len(through) if text.startswith(through) else None
        if start is not None and stop is not None:
            return range(start, stop)
        # This template writes a turn in another way once more follow, as to drop its reasoning.
        marked = self._marked(chat, [turn])
        if start is None:
            start = _in_common(text, marked)
        if stop is None:
            stop = len(text) - _in_common(text[::-1], marked[::-1])
            stop += len(self.end) if text.startswith(self.end, stop) else 0
        return range(start, stop)


def _is_plain(message: Message) -> bool:
    kinds = [part["type"] for part in message["content"]]
    return message["role"] == "assistant" and kinds == ["text"] and "tool_calls" not in message


def _in_common(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071  (These are no paths.)


def added_tokens(processor: Any) -> dict[int, Any]:
    """By their ids. The text on each side of one is tokenized without regard to the other."""
    return dict(processor.tokenizer.backend_tokenizer.get_added_tokens_decoder())
