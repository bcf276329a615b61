"""Captions to token ids of one length, with any of the tokenizers that users bring."""

import copy
import inspect
import os
import pickle
import threading
from typing import Any

import numpy as np

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_choice, check_int
from captiondb.sampling.order import Indices

_NO_LIMIT = 100_000  # Hugging Face gives a huge `model_max_length` where the model has none.
_LONGEST_PADDED = 512  # A larger limit is a language model's context, which no caption nears.
# Hugging Face's fast tokenizers change their own settings on each call.
_lock = threading.Lock()


class Tokenizer:
    """Wraps a user's tokenizer. Rows have one length, and keep their end token.

    That length is `max_length`, or with `padding="longest"` that of the longest row in the call.
    """

    def __init__(
        self,
        tokenizer: Any,
        max_length: int | None,
        pad_id: int | None,
        padding: str | None = None,
    ) -> None:
        if padding is not None:
            check_choice("padding", padding, ("max_length", "longest"))
        self._tokenizer, self.to_longest = tokenizer, padding == "longest"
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
            if padding is None and (max_length or 0) > _LONGEST_PADDED:
                self.to_longest = True
            if max_length is None or max_length > _NO_LIMIT:
                if not self.to_longest:
                    raise UsageError("this tokenizer has no length of its own: give max_length")
                max_length = _NO_LIMIT
        self._length = check_int("max_length", max_length, 1)
        has_context = self._length != _NO_LIMIT and _takes(tokenizer, "context_length")
        self._options = {"context_length": self._length} if has_context else {}
        inner = _inner(tokenizer)
        self._private: tuple[Any, Tokenizer] | None = None  # with the settings that it has
        self._own_pad, self._end = (
            getattr(inner, f"{name}_token_id", None) for name in ("pad", "eos")
        )
        self._left = getattr(inner, "padding_side", "right") == "left" and self._hugging_face
        self._pad = self._default_pad() if pad_id is None else check_int("pad_id", pad_id)

    @property
    def wrapped(self) -> Any:
        return self._tokenizer

    def for_threads(self) -> "Tokenizer | None":
        """One that may run beside the user's own calls, or None if there can be none.

        Each call of a fast tokenizer leaves its truncation and padding in a backend that all
        threads share, so that is copied. A plain function may wrap one.
        """
        inner = _inner(self._tokenizer)
        if not getattr(inner, "is_fast", False):
            is_known = hasattr(inner, "model_max_length") or hasattr(
                self._tokenizer, "context_length"
            )
            return self if is_known else None
        settings = _settings_of(inner)
        if self._private is None or self._private[0] != settings:
            twin = copy.copy(self)
            twin._tokenizer, twin._private = copy.deepcopy(self._tokenizer), None
            self._private = settings, twin
        return self._private[1]

    def arguments(self) -> dict[str, Any]:
        """As `CaptionDataset` takes them, for its repr."""
        return {
            "max_length": None if self._length == _NO_LIMIT else self._length,
            "pad_id": self._pad,
            "padding": "longest" if self.to_longest else None,
        }

    def _default_pad(self) -> int:
        for token in (self._own_pad, self._end):  # GPT-2 has none to pad with, and takes its end.
            if token is not None:
                return int(token)
        if not self._hugging_face and np.ndim(self._tokenizer("a", **self._options)) == 2:
            return 0
        raise UsageError("this tokenizer does not say what it pads with: give pad_id")

    def __call__(self, captions: list[str]) -> tuple[Indices, Indices]:
        """`input_ids` and `attention_mask`, with a row for each caption."""
        rows = self._encode(captions) if captions else []
        length = self._length
        if self.to_longest:
            length = min(length, max(map(len, rows), default=0))
        ids = np.full((len(captions), length), self._pad, np.int64)
        mask = np.zeros_like(ids)
        for row, tokens in enumerate(rows):
            if len(tokens) > length:
                tokens = [*tokens[: length - 1], tokens[-1]]
            used = self._used(len(tokens), length)
            ids[row, used], mask[row, used] = tokens, 1
        return ids, mask

    def lengthened(self, ids: Indices, mask: Indices, length: int) -> tuple[Indices, Indices]:
        """A result of this tokenizer, or a row of one, with more padding."""
        shape, used = (*ids.shape[:-1], length), self._used(ids.shape[-1], length)
        longer = np.full(shape, self._pad, ids.dtype), np.zeros(shape, mask.dtype)
        longer[0][..., used], longer[1][..., used] = ids, mask
        return longer

    def _used(self, count: int, length: int) -> slice:
        return slice(length - count, None) if self._left else slice(count)

    def _encode(self, captions: list[str]) -> Any:
        with _lock:
            if self._hugging_face:
                encoded = self._tokenizer(captions, truncation=True, max_length=self._length)
                return encoded["input_ids"]
            return [self._unpadded(self._tokenizer(text, **self._options)) for text in captions]

    def _unpadded(self, tokens: Any) -> Any:
        """OpenCLIP gives one padded row. Its pad, 0, is also "!", so only the tail is padding."""
        if getattr(tokens, "ndim", 1) != 2:
            return tokens
        row, pad = np.asarray(tokens[0]), self._pad if self._own_pad is None else self._own_pad
        return row[: len(np.trim_zeros(row - pad, "b")) + (pad == self._end)]


def _inner(tokenizer: Any) -> Any:
    """OpenCLIP wraps the Hugging Face tokenizers of some of its models."""
    is_bare = hasattr(tokenizer, "model_max_length")
    return tokenizer if is_bare else getattr(tokenizer, "tokenizer", None)


def _settings_of(fast: Any) -> tuple[Any, ...]:
    """Programs add tokens, or choose a language, after they have made the dataset."""
    backend = fast.backend_tokenizer
    steps = pickle.dumps([backend.normalizer, backend.pre_tokenizer, backend.post_processor])
    added = repr(sorted(backend.get_added_tokens_decoder().items()))
    return steps, added, fast.truncation_side, fast.split_special_tokens


def _takes(function: Any, name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_new_lock)
