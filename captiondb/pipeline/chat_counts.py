"""The number of tokens in each of many texts, for less than it costs to tokenize them.

Most tokenizers first split a text before its words, and then tokenize each part alone. Each
distinct word then has to be tokenized only once.
"""

import re
import string
from itertools import chain
from typing import Any

_BEFORE_A_WORD = re.compile(r" (?=[A-Za-z])(?<=[!-~] )")
_PROBE = "".join(f"{c} a{c} B{c}{c} the\n{c} s " for c in string.punctuation + "aZ0")
_MOST_WORDS = 200_000


class TokenCounter:
    """Counts as `backend` would, which is of the tokenizers library. Any thread may call it."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._words: dict[str, int] = {}
        self._may_split = _splits_before_words(backend) and all(
            self._by_words([_PROBE], adds) == self._whole([_PROBE], adds) for adds in (False, True)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenCounter, (self._backend,)

    def __call__(self, texts: list[str], add_special_tokens: bool) -> list[int]:
        count = self._by_words if self._may_split else self._whole
        return count(texts, add_special_tokens)

    def _whole(self, texts: list[str], adds: bool) -> list[int]:
        return list(map(len, self._backend.encode_batch_fast(texts, add_special_tokens=adds)))

    def _by_words(self, texts: list[str], adds: bool) -> list[int]:
        each = list(map(_BEFORE_A_WORD.split, texts))
        starts = self._whole([parts.pop(0) for parts in each], adds)
        known = self._words = self._words if len(self._words) < _MOST_WORDS else {}
        new = [word for word in set(chain.from_iterable(each)) if word not in known]
        known.update(zip(new, self._whole([f" {word}" for word in new], False), strict=True))
        return [sum(map(known.__getitem__, own), n) for n, own in zip(starts, each, strict=True)]


def _splits_before_words(backend: Any) -> bool:
    """An added token is matched before any split, and may take in a space."""
    added = backend.get_added_tokens_decoder().values()
    if backend.pre_tokenizer is None or type(backend.normalizer).__name__ not in (
        "NoneType",
        "NFC",
    ):
        return False
    if any(token.rstrip or (token.content.strip() and " " in token.content) for token in added):
        return False
    starts = {start for _, (start, _) in backend.pre_tokenizer.pre_tokenize_str(_PROBE)}
    return starts >= {space.start() for space in _BEFORE_A_WORD.finditer(_PROBE)}
