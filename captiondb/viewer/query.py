"""What a search asks for, and where in a caption that is."""

import re
import unicodedata
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from captiondb.store.read.captions import Texts
from captiondb.viewer.matching import Term, words_of

_TERMS = re.compile(r'["“”]([^"“”]*)["“”]?|([^\s"“”]+)')
_INTEGER = re.compile(r"-?[0-9]{1,30}")
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u0640\u064b-\u065f\u0670]")
# These marks are part of their letters, so no normal form takes them off.
_STROKED = dict(zip("\u0111\u0127\u0131\u0142\u00f8\u0167", "dhilot", strict=True))
_MOST_MARKS = 100  # of each term in one caption


def fold(text: str) -> str:
    """Without case, accents or vowel marks."""
    if text.isascii():
        return text.lower()
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    for stroked, letter in _STROKED.items():
        plain = plain.replace(stroked, letter)
    return unicodedata.normalize("NFC", plain)


def fold_all(texts: Texts) -> Texts:
    """Only those that are not ASCII take a call each."""
    data = texts.data.tobytes().lower()
    if data.isascii():
        return Texts(np.frombuffer(data, np.uint8), texts.ends)
    parts = [data[start:end] for start, end in pairwise([0, *texts.ends.tolist()])]
    return Texts.joined([part if part.isascii() else _fold_bytes(part) for part in parts])


def _fold_bytes(text: bytes) -> bytes:
    return fold(text.decode(errors="surrogatepass")).encode(errors="surrogatepass")


class Query:
    """Terms that one caption must all hold, or else an id.

    A bare word matches the start of a word, and words in quotes match whole words in a row.
    Punctuation separates words as a space does, unless the query has nothing else.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        is_id = _INTEGER.fullmatch(self.text) and -(2**63) <= int(self.text) < 2**63
        self.number = int(self.text) if is_id else None
        self.folded = fold(self.text)
        parts = _TERMS.findall(self.folded)
        phrases = [words for quoted, _ in parts if (words := words_of(quoted))]
        words = [word for _, bare in parts for word in words_of(bare)]
        if not (phrases or words):
            words = [signs for quoted, bare in parts for signs in (quoted or bare).split()]
        # The longest tend to be the rarest, and leave the others least to check.
        self._terms = [Term(phrase, True) for phrase in phrases]
        self._terms += [Term([word], False) for word in sorted(set(words), key=len, reverse=True)]

    def in_captions(self, folded: Texts) -> NDArray[np.intp]:
        """Which of these match."""
        wanted = np.full(len(folded.ends), bool(self._terms))
        for term in self._terms:
            if wanted.any():
                term.narrow(folded, wanted)
        return wanted.nonzero()[0]

    def marked(self, caption: str) -> list[str]:
        """The caption in parts, of which the second, fourth and so on are its first matches."""
        folded, ends = _folded_letters(caption)
        spans = [span for term in self._terms for span in term.spans(folded, _MOST_MARKS)]
        parts, done = [], 0
        for first, last in sorted(spans):
            start, inside, end = ends.searchsorted([first, last - 1, last], "right").tolist()
            if (end := max(end, inside + 1)) > done:
                parts += [caption[done:start], caption[max(start, done) : end]]
                done = end
        return [*parts, caption[done:]]


def _folded_letters(caption: str) -> Texts:
    """Each letter as a text of its own, so that a match can be traced back to its letters."""
    if caption.isascii():
        return Texts(Texts.of([caption.lower()]).data, np.arange(1, len(caption) + 1))
    codes = np.frombuffer(caption.encode("utf-32-le", "surrogatepass"), "<u4")
    distinct = np.flatnonzero(np.bincount(codes))
    folded = Texts.of(fold(chr(code)) for code in distinct.tolist())
    sizes, letters = np.diff(folded.ends, prepend=0), distinct.searchsorted(codes)
    ends = sizes[letters].cumsum()
    shifts = np.repeat(folded.ends[letters] - ends, sizes[letters])
    return Texts(folded.data[shifts + np.arange(len(shifts))], ends)
