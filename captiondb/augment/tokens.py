"""Captions to token ids of one length, with any of the tokenizers that users bring."""

import inspect
import os
import threading
from typing import Any

import numpy as np

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_int
from captiondb.sampling.order import Indices

_NO_LIMIT = 100_000  # Hugging Face gives a huge `model_max_length` where the model has none.
# Hugging Face's fast tokenizers change their own settings on each call.
_lock = threading.Lock()


class Tokenizer:
    """Wraps a user's tokenizer for any thread. Rows have one length, and keep their end token."""

    def __init__(self, tokenizer: Any, max_length: int | None, pad_id: int | None) -> None:
        self._tokenizer = tokenizer
        self._hugging_face = hasattr(tokenizer, "model_max_length")
        if not callable(tokenizer):
            raise TypeError(
                f"tokenizer must be callable, and a {type(tokenizer).__name__} is not. Wrap it in "
                "a function from str to list[int], and give pad_id."
            )
        if max_length is None:
            max_length = getattr(tokenizer, "model_max_length", None) or getattr(
                tokenizer, "context_length", None
            )
            if max_length is None or max_length > _NO_LIMIT:
                raise UsageError("this tokenizer has no length of its own: give max_length")
        self._length = check_int("max_length", max_length, 1)
        self._options = (
            {"context_length": self._length} if _takes(tokenizer, "context_length") else {}
        )
        # OpenCLIP wraps the Hugging Face tokenizers of some of its models.
        inner = tokenizer if self._hugging_face else getattr(tokenizer, "tokenizer", None)
        self._own_pad, self._end = (
            getattr(inner, f"{name}_token_id", None) for name in ("pad", "eos")
        )
        self._left = getattr(inner, "padding_side", "right") == "left" and self._hugging_face
        self._pad = self._default_pad() if pad_id is None else check_int("pad_id", pad_id)

    def _default_pad(self) -> int:
        for token in (self._own_pad, self._end):  # GPT-2 has none to pad with, and takes its end.
            if token is not None:
                return int(token)
        if not self._hugging_face and np.ndim(self._tokenizer("a", **self._options)) == 2:
            return 0
        raise UsageError("this tokenizer does not say what it pads with: give pad_id")

    def __call__(self, captions: list[str]) -> tuple[Indices, Indices]:
        """`input_ids` and `attention_mask`, with a row for each caption."""
        ids = np.full((len(captions), self._length), self._pad, np.int64)
        mask = np.zeros_like(ids)
        for row, tokens in enumerate(self._encode(captions) if captions else ()):
            if len(tokens) > self._length:
                tokens = [*tokens[: self._length - 1], tokens[-1]]
            used = slice(self._length - len(tokens), None) if self._left else slice(len(tokens))
            ids[row, used], mask[row, used] = tokens, 1
        return ids, mask

    def _encode(self, captions: list[str]) -> Any:
        with _lock:
            if self._hugging_face:
                return self._tokenizer(captions, truncation=True, max_length=self._length)[
                    "input_ids"
                ]
            return [self._unpadded(self._tokenizer(text, **self._options)) for text in captions]

    def _unpadded(self, tokens: Any) -> Any:
        """OpenCLIP gives one padded row. Its pad, 0, is also "!", so only the tail is padding."""
        if getattr(tokens, "ndim", 1) != 2:
            return tokens
        row, pad = np.asarray(tokens[0]), self._pad if self._own_pad is None else self._own_pad
        return row[: len(np.trim_zeros(row - pad, "b")) + (pad == self._end)]


def _takes(function: Any, name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_new_lock)
