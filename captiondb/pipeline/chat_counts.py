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
_FEW = 8  # texts, which share too few words


def token_counts(backend: Any, texts: list[str], add_special_tokens: bool) -> list[int]:
    """`backend` is a tokenizer of the tokenizers library."""
    if len(texts) > _FEW and _splits_before_words(backend):
        *counts, probed = _by_words(backend, [*texts, _PROBE], add_special_tokens)
        if [counts[0], probed] == _whole(backend, [texts[0], _PROBE], add_special_tokens):
            return counts
    return _whole(backend, texts, add_special_tokens)


def _whole(backend: Any, texts: list[str], add_special_tokens: bool) -> list[int]:
    return list(map(len, backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)))


def _by_words(backend: Any, texts: list[str], add_special_tokens: bool) -> list[int]:
    each = list(map(_BEFORE_A_WORD.split, texts))
    starts = _whole(backend, [parts.pop(0) for parts in each], add_special_tokens)
    words = list(set(chain.from_iterable(each)))
    counts = dict(zip(words, _whole(backend, [f" {word}" for word in words], False), strict=True))
    return [sum(map(counts.__getitem__, own), n) for n, own in zip(starts, each, strict=True)]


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
