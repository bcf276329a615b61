"""What a search asks for, and which text answers it."""

import re
import unicodedata
from collections.abc import Sequence

from captiondb.store.base import ImageId

_TERMS = re.compile(r'["“”]([^"“”]*)["“”]?|([^\s"“”]+)')
_INTEGER = re.compile(r"-?[0-9]{1,30}")
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u0640\u064b-\u065f\u0670]")
# These marks are part of their letters, so no normal form takes them off.
_STROKES = str.maketrans("\u0111\u0127\u0131\u0142\u00f8\u0167", "dhilot")
_GAP = re.compile(r"[\s!'(),./:;?_\-\u02bc\u060c\u2010-\u2019\u3001\u3002]+")  # between words
# Digits, Latin, Greek and Cyrillic. Chinese has no spaces, and Arabic joins articles to words.
_LETTER = "[0-9a-z\u00df-\u00f6\u00f8-\u052f]"


def fold(text: str) -> str:
    """Without case, accents or vowel marks."""
    if text.isascii():
        return text.lower()
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", plain).translate(_STROKES)


def fold_all(texts: list[str]) -> list[str]:
    return list(map(str.lower if "".join(texts).isascii() else fold, texts))


class Query:
    """Terms that one caption must all hold, or else an id.

    A bare term matches the start of a word, and one in quotes matches whole words in a row.
    Punctuation only parts words, unless a term has nothing else.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.number = int(self.text) if _INTEGER.fullmatch(self.text) else None
        self._folded = fold(self.text)
        terms = [
            (words, bool(quoted))
            for quoted, bare in _TERMS.findall(self._folded)
            if (words := _GAP.sub(" ", quoted or bare).split() or (quoted or bare).split())
        ]
        self._patterns = [_pattern(words, whole) for words, whole in terms]
        self._words = sorted({word for words, _ in terms for word in words}, key=len, reverse=True)

    def in_captions(self, folded: Sequence[str]) -> Sequence[int]:
        """Which of these match."""
        found: Sequence[int] = range(len(folded) if self._words else 0)
        for word in self._words:  # Many times quicker than the patterns.
            found = [i for i in found if word in folded[i]]
        for pattern in self._patterns:
            found = [i for i in found if pattern.search(folded[i])]
        return found

    def in_ids(self, folded: Sequence[ImageId | None]) -> list[int]:
        """Which of these match: a number as a whole, and text by any part."""
        numbers = () if self.number is None else (self.number,)
        return [
            i
            for i, one in enumerate(folded)
            if (self._folded in one if isinstance(one, str) else one in numbers)
        ]

    def marked(self, caption: str) -> list[str]:
        """The caption in parts, of which the second, fourth and so on match."""
        letters = [fold(letter) for letter in caption]
        origins = [i for i, folded in enumerate(letters) for _ in folded] + [len(caption)]
        spans = (
            (origins[match.start()], max(origins[match.end()], origins[match.end() - 1] + 1))
            for pattern in self._patterns
            for match in pattern.finditer("".join(letters))
        )
        parts, done = [], 0
        for start, end in sorted(spans):
            if end > done:
                parts += [caption[done:start], caption[max(start, done) : end]]
                done = end
        return [*parts, caption[done:]]


def _pattern(words: list[str], whole: bool) -> re.Pattern[str]:
    first, *others = map(re.escape, words)
    if re.match(_LETTER, words[0]):  # Looking back afterwards lets `re` search for a literal.
        first += f"(?<!{_LETTER}{first})"
    end = f"(?!{_LETTER})" if whole and re.match(_LETTER, words[-1][-1]) else ""
    return re.compile(_GAP.pattern.join([first, *others]) + end)
