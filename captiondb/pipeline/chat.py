"""From conversations to the texts of samples, their lengths and their labels."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from captiondb.errors import UsageError
from captiondb.pipeline.chat_processor import ChatProcessor
from captiondb.pipeline.chat_template import Chat
from captiondb.pipeline.recipe import Recipe
from captiondb.sampling.order import Indices
from captiondb.store import conversations

IGNORED = -100  # the label that PyTorch's losses pass over
_CONTEXT = 3  # tokens before an answer, by which it is told from a question that repeats it


class ChatText(NamedTuple):
    """The turns that a sample keeps, and their text, which may be cut within the last answer."""

    chat: Chat
    text: str
    is_cut: bool = False


@dataclass(frozen=True, kw_only=True)
class ChatRecipe(Recipe):
    """Also has the settings that decide a sample's tokens."""

    processor: ChatProcessor
    prompt: str
    max_length: int | None
    generate: bool

    def describe(self) -> dict[str, Any]:
        own = {"prompt": self.prompt, "max_length": self.max_length, "generate": self.generate}
        return super().describe() | own

    def text(self, chat: Chat) -> ChatText:
        """The sample's text, within `max_length`."""
        whole = self.whole(chat)
        return whole if self.max_length is None else self._fitted(whole, self._length(whole))[0]

    def lengths(self, wholes: Sequence[ChatText]) -> list[int]:
        """The number of tokens that each has, once it is within `max_length`."""
        lengths = self.processor.lengths([one.chat for one in wholes], [one.text for one in wholes])
        return [self._fitted(*pair)[1] for pair in zip(wholes, lengths, strict=True)]

    def whole(self, chat: Chat) -> ChatText:
        """The sample's text, of any length."""
        is_answered = chat.messages[-1]["role"] == "assistant"
        whole = self._first(chat, len(chat.messages) - (self.generate and is_answered))
        self.processor.check_marks(whole.chat, whole.text)
        return whole

    def _first(self, chat: Chat, turns: int) -> ChatText:
        chat = chat._replace(messages=chat.messages[:turns])
        return ChatText(chat, self.processor.template.text(chat, to_answer=self.generate))

    def _length(self, sample: ChatText) -> int:
        return self.processor.lengths([sample.chat], [sample.text])[0]

    def _fitted(self, sample: ChatText, length: int) -> tuple[ChatText, int]:
        while self.max_length is not None and length > self.max_length:
            if self.generate:
                raise UsageError(
                    f"A conversation has {length:,} tokens before its last answer, and cannot be "
                    f"cut to max_length={self.max_length} without changing its question. With "
                    "generate=True, raise max_length or leave it out."
                )
            offsets, excess = self.processor.plain(sample.text).offsets, length - self.max_length
            shorter = self._shorter(sample, offsets[-excess][0] if excess < len(offsets) else 0)
            if shorter is None:
                raise UsageError(
                    f"A picture and its first question leave no room within max_length="
                    f"{self.max_length}: their conversation has {length:,} tokens. Raise "
                    "max_length, or have the processor make fewer tokens of a picture."
                )
            sample, length = shorter, self._length(shorter)
        return sample, length

    def _shorter(self, sample: ChatText, room: int) -> ChatText | None:
        """The most turns that fit in so many characters, or else the first answer's start."""
        chat, template = sample.chat, self.processor.template
        turns = [
            turn
            for turn, message in enumerate(chat.messages)
            if message["role"] == "assistant" and conversations.image_count(chat.messages[:turn])
        ]
        learnt = [turn for turn in turns if conversations.is_learnt(chat.messages[turn])]
        ends = [turn + 1 for turn in learnt or turns]
        if ends := [end for end in ends if end < len(chat.messages)]:
            fitting = bisect_right(ends, room, key=lambda end: len(self._first(chat, end).text))
            # A picture that is shown again is longer than its text, so this may drop too many.
            if conversations.image_count(chat.messages) > 1:
                fitting = len(ends)
            return self._first(chat, ends[max(fitting - 1, 0)])
        if chat.messages[-1]["role"] != "assistant":
            return None
        start = template.answer(chat, template.text(chat), len(chat.messages) - 1).start
        return ChatText(chat, sample.text[:room], True) if room > start else None

    def labels(self, sample: ChatText, input_ids: Indices) -> Indices:
        """The ids of the answers and their end tokens, and `IGNORED` for all the others."""
        template, plain = self.processor.template, self.processor.plain(sample.text)
        whole = template.text(sample.chat) if sample.is_cut else sample.text
        starts, stops = np.array(plain.offsets).T
        # The pictures' tokens have moved the answers, which are searched for as if they were text.
        own, given = _as_text(plain.ids), _as_text(input_ids.tolist())
        labels, end = np.full_like(input_ids, IGNORED), len(given)
        for span, is_learnt in reversed(template.answers(sample.chat, whole)):
            inside = np.flatnonzero((stops > span.start) & (starts < span.stop))
            if len(inside):
                first, stop = inside[0], inside[-1] + 1
                wanted = own[max(first - _CONTEXT, 0) : stop]
                if (found := given.rfind(wanted, 0, end)) < 0:
                    found, wanted = given.rfind(own[first:stop], 0, end), own[first:stop]
                if found < 0:
                    raise UsageError(
                        f"{type(self.processor.wrapped).__name__} has changed the text of an "
                        "answer, so its tokens cannot be labelled. Leave the record out with "
                        "reader.filter."
                    )
                last = found + len(wanted)
                end = last - (stop - first)
                labels[end:last] = input_ids[end:last] if is_learnt else IGNORED
        return labels


def _as_text(ids: list[int]) -> str:
    return "".join(map(chr, ids))
