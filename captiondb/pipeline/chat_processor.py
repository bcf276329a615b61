"""A model's whole processor: the tokens that it makes of a text with a picture in it.

It puts a block of tokens in the picture's place, which depends on the picture's size alone. So it
is asked once for each size, and the block is then spliced into each text's tokens. That is done
only where a trial shows that the result is the processor's own. Otherwise the processor is called.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from xxhash import xxh3_128_hexdigest

from captiondb.errors import UsageError
from captiondb.pipeline.chat_counts import TokenCounter
from captiondb.pipeline.chat_template import Chat, ChatTemplate, added_tokens
from captiondb.pipeline.processors.processor import ImageProcessor, changed, settings_of
from captiondb.runtime.messages import logger
from captiondb.sampling.order import Indices
from captiondb.store import conversations

Size = tuple[int, int]  # height and width
Tokens = dict[str, Indices]  # `input_ids`, and the other arrays that have a value for each token

TRIAL = [
    Chat(conversations.for_caption(["A cat."], {}, 0, "<image>What is it?"), (90, 400)),
    Chat(conversations.for_caption(["2 dogs, asleep"], {}, 0, "Look: <image> 1 or 2?"), (700, 160)),
]
_OWN_MODULES = "captiondb.pipeline.chat", "captiondb.training.chat", conversations.__name__
_LARGE = 10_000  # entries, from which a tokenizer's dict or list is a copy of its vocabulary


class _Block(NamedTuple):
    """What a picture becomes. Plain text at its edges may merge with the text beside it."""

    text: str  # with one image token, which stands for `tokens`
    tokens: Tokens


class ChatProcessor:
    """Wraps a copy of a processor, which the user's own calls cannot disturb.

    Attributes:
        trial: What the processor makes of `TRIAL`, as one batch.
        images: Its image processor, or None if that cannot be called apart from it.
        is_compiled: Whether `images` and `spliced` together make its batches. Any thread may then
            call the methods.
    """

    def __init__(self, processor: Any, *, generate: bool) -> None:
        _check(processor)
        self.wrapped, self._settings = processor, _settings_of(processor)
        large = [one for one in vars(processor.tokenizer).values() if _is_large(one)]
        self._processor = copy.deepcopy(processor, {id(one): one for one in large})
        self.tokenizer = tokenizer = self._processor.tokenizer
        tokenizer.padding_side = "left" if generate else "right"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.template = ChatTemplate(self._processor, needs_end=not generate)
        self._count = TokenCounter(self._backend)
        self._added = np.array(list(added_tokens(processor)))
        self._mark = str(getattr(processor, "image_token", ""))
        self._blocks: dict[Any, _Block] = {}  # by size, by outline and by content
        self.images: ImageProcessor | None = None
        self.is_compiled = self._has_blocks = False
        self._try(list(map(self.template.text, TRIAL)))

    def _try(self, texts: list[str]) -> None:
        real, pictures = self._processor.image_processor, [[blank(one.size)] for one in TRIAL]
        calls = []

        def watched(images: Any, **options: Any) -> Any:
            outputs = real(images, **options)
            calls.append((images, options, dict(outputs)))
            return outputs

        try:
            self.trial = self(texts, pictures, watched)
        except Exception:  # It takes no stand-in, or has an error of its own to raise.
            self.trial, calls = self(texts, pictures), []
        shape = self.trial["input_ids"].shape
        self.token_names = [
            name for name, value in self.trial.items() if getattr(value, "shape", ())[:2] == shape
        ]
        with suppress(Exception):
            self.images = ImageProcessor(real, calls[0][1] if calls else {})
            ((given, _, outputs),) = calls
            passed = [one[0] if isinstance(one, list) else one for one in given]
            self.is_compiled = (
                self.images.is_compiled
                and list(map(id, passed)) == [id(picture) for (picture,) in pictures]
                and all(
                    np.array_equal(value, outputs[name])
                    for name, value in self.trial.items()
                    if name not in self.token_names
                )
            )
        alike = self._spliced_alike(texts)
        self._has_blocks = "input_ids" in alike
        self.is_compiled &= alike == self.token_names
        if self.images is not None and self.images.is_compiled and not self.is_compiled:
            name = type(self.wrapped).__name__
            logger.info("{} has no compiled form, so it is called itself, which is slower.", name)

    def _spliced_alike(self, texts: list[str]) -> list[str]:
        """The names of the arrays that splicing gets right."""
        with suppress(Exception):
            used = self.trial["attention_mask"].bool()
            ours = [self.spliced(text, chat.size) for text, chat in zip(texts, TRIAL, strict=True)]
            return [
                name
                for name in ours[0]
                if np.array_equal(
                    np.concatenate([one[name] for one in ours]), self.trial[name][used]
                )
            ]
        return []

    def __call__(
        self,
        texts: list[str],
        pictures: list[list[Any]],
        image_processor: Callable[..., Any] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The processor's own batch, with any function in the place of its image processor."""
        processor = copy.copy(self._processor)
        if image_processor is not None:
            processor.image_processor = _StandIn(processor.image_processor, image_processor)
        if self._has_start(texts[0]):
            options["add_special_tokens"] = False
        options = {"padding": len(texts) > 1, "return_tensors": "pt", **options}
        if options["padding"]:
            options["padding_side"] = self.tokenizer.padding_side
        try:
            return dict(processor(text=texts, images=pictures, **options))
        finally:
            if options["padding"]:
                self._backend.no_padding()

    @property
    def _backend(self) -> Any:
        return self.tokenizer.backend_tokenizer

    def _has_start(self, text: str) -> bool:
        """If the template has written the first token, the tokenizer must not add it again."""
        return bool(self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def plain(self, text: str) -> Any:
        """The tokenizer's `Encoding` of the text as it is, with each token's characters."""
        return _encoding(self._backend, text)

    def spliced(self, text: str, size: Size) -> Tokens:
        """The tokens of a text that shows its picture once."""
        block = self._block(size)
        plain, adds = self.plain(text.replace(self._mark, block.text)), not self._has_start(text)
        ids = np.array(self._backend.post_process(plain, add_special_tokens=adds).ids)
        (at,) = np.flatnonzero(ids == self.tokenizer.convert_tokens_to_ids(self._mark))
        around = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        tokens = {}
        for name, inside in block.tokens.items():
            values = around.get(name, np.zeros_like(ids))
            tokens[name] = np.concatenate([values[:at], inside, values[at + 1 :]])
        return tokens

    def check_marks(self, chat: Chat, text: str) -> None:
        """A processor takes each of its image tokens for a picture."""
        count = conversations.image_count(chat.messages)
        if self._has_blocks and text.count(self._mark) != count:
            raise UsageError(
                f"A conversation's text has the image token {self._mark!r} "
                f"{text.count(self._mark)} times, and not {count}. Leave the record out with "
                "reader.filter, or take the token out of the source and pack again."
            )

    def lengths(self, chats: Sequence[Chat], texts: Sequence[str]) -> list[int]:
        """The number of tokens of each text, with its pictures. No image is needed."""
        pairs = list(zip(chats, texts, strict=True))
        counts = [conversations.image_count(chat.messages) for chat in chats]
        if not self._has_blocks:
            return [
                self([text], [[blank(chat.size)] * count])["input_ids"].shape[1]
                for (chat, text), count in zip(pairs, counts, strict=True)
            ]
        blocks = [self._block(chat.size) for chat in chats]
        filled = [text.replace(self._mark, b.text) for text, b in zip(texts, blocks, strict=True)]
        lengths = self._count(filled, not self._has_start(texts[0]))
        return [
            length + count * (len(block.tokens["input_ids"]) - 1)
            for length, count, block in zip(lengths, counts, blocks, strict=True)
        ]

    def _block(self, size: Size) -> _Block:
        if size not in self._blocks:
            if self.images is None or not self.is_compiled:
                self._blocks[size] = self._new_block(blank(size), None)
            else:
                outline = self.images.outline(*size)
                key = repr([_numbers(value) for value in outline.values()])
                if key not in self._blocks:
                    picture = np.broadcast_to(np.uint8(0), (*size, 3))
                    self._blocks[key] = self._new_block(picture, lambda *_, **__: outline)
                self._blocks[size] = self._blocks[key]
        return self._blocks[size]

    def _new_block(self, picture: Any, image_processor: Callable[..., Any] | None) -> _Block:
        options = {"add_special_tokens": False, "return_tensors": None}
        outputs = self([self._mark], [[picture]], image_processor, **options)
        ids = np.array(outputs["input_ids"][0])
        added = np.flatnonzero(np.isin(ids, self._added))
        inside, decode = slice(added[0], added[-1] + 1), self._backend.decode
        text = (
            decode(ids[: inside.start].tolist()) + self._mark + decode(ids[inside.stop :].tolist())
        )
        tokens = {name: np.array(outputs[name][0])[inside] for name in self.token_names}
        return self._blocks.setdefault((text, ids.tobytes()), _Block(text, tokens))

    def check_unchanged(self) -> None:
        if _settings_of(self.wrapped) != self._settings:
            raise changed(self.wrapped)

    def digest(self) -> str:
        """Of all that lengths depend on. The sample has any date that the template writes."""
        processor = self._processor
        parts = (processor, processor.image_processor, self.tokenizer)
        modules = {kind.__module__ for part in parts for kind in type(part).__mro__}
        modules |= {name for name in list(sys.modules) if name.startswith(_OWN_MODULES)}
        files = (getattr(sys.modules.get(name), "__file__", None) for name in sorted(modules))
        code = [Path(file).read_bytes() for file in files if file and Path(file).is_file()]
        releases = [sys.modules[name].__version__ for name in ("transformers", "tokenizers")]
        facts = [releases, self._settings, self.template.sample, self.trial["input_ids"].tolist()]
        return xxh3_128_hexdigest(
            b"".join([repr(facts).encode(), self._backend.to_str().encode(), *code])
        )


class _StandIn:
    """Has the attributes of an image processor, and calls another function."""

    def __init__(self, real: Any, function: Callable[..., Any]) -> None:
        self._real, self._function = real, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __call__(self, images: Any, **options: Any) -> Any:
        return self._function(images, **options)


def blank(size: Size) -> Image.Image:
    return Image.new("RGB", size[::-1], "gray")


@lru_cache(maxsize=32)
def _encoding(backend: Any, text: str) -> Any:
    """A sample's tokens and then its labels ask for it. Only a batch call releases the GIL."""
    return backend.encode_batch([text], add_special_tokens=False)[0]


def _numbers(value: Any) -> Any:
    """What a processor may count tokens by. The pixels of an outline take no memory."""
    if not isinstance(value, np.ndarray):
        return value
    return value.shape if value.size > 1024 else value.tolist()


def _is_large(value: Any) -> bool:
    return isinstance(value, dict | list) and len(value) > _LARGE


def _settings_of(processor: Any) -> str:
    tokenizer, kinds = processor.tokenizer, (str, int, float, list, tuple, dict)
    own = {name: value for name, value in vars(processor).items() if isinstance(value, kinds)}
    words = len(added_tokens(processor)), tokenizer.bos_token, tokenizer.split_special_tokens
    return repr([sorted(own.items()), settings_of(processor.image_processor), words])


def _check(processor: Any) -> None:
    name = type(processor).__name__
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise TypeError(
            f"processor must have a tokenizer and an image processor, and a {name} has not. Load "
            "it with AutoProcessor.from_pretrained."
        )
    if not getattr(processor, "chat_template", None):
        raise UsageError(
            f"This {name} has no chat template. Set its chat_template, or use "
            "CaptionDataset(reader, image_processor=..., tokenizer=...)."
        )
    if not hasattr(processor.tokenizer, "backend_tokenizer"):
        raise UsageError(
            f"The {type(processor.tokenizer).__name__} of this {name} cannot tell which tokens are "
            "an answer's. Give it a tokenizer whose backend is the tokenizers library."
        )
