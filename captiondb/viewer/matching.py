"""What a search asks for, and where in UTF-8 text that is. Searching and marking share one rule.

A term's words match in a row, with any gap of spaces and signs between them. In Latin, Greek and
Cyrillic a term starts where a word does. Chinese has no spaces, and Arabic joins articles to words,
so in other scripts it may start anywhere.
"""

import re
import unicodedata
from functools import cache
from itertools import groupby, pairwise

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from captiondb.runtime.native import INT, Ints, array, kernel, leaf, signed
from captiondb.store.read.unpickling import Texts, UInt8s

_OTHER, _LETTER, _GAP = range(3)
_CHARACTERS = 0x10000  # Those beyond are of no kind.
_AFTER_CYRILLIC = 0x530
_PICTOGRAMS = 0x2190  # Signs from here on, such as a heart, count as words. So do currencies.
_APOSTROPHE = "\u02bc"  # Unicode calls it a letter.
_SPACE = ord(" ")
_WINDOW = 1 << 13  # bytes that are sifted together
_SPARSE = 12  # If under one text in so many is wanted, those are quicker to read one by one.
_GATHER = np.uint64(0x0102040810204080)  # brings the low bits of eight bytes into the top byte

_TERMS = re.compile(r'["“”]([^"“”]*)["“”]?|([^\s"“”]+)')
# What parts the items of a list, in Latin, Arabic and Chinese. A number's comma does not.
_LIST_SIGNS = re.compile(r"(?<![0-9]),|,(?![0-9])|[;!?\u060c\u061b\u061f\u3001\u3002]")
_AROUND_ID = "\"'`\u2018\u2019“”()[]{}#,;:. "  # as it is copied from code or a log
_INTEGER = re.compile(r"-?[0-9]{1,30}")
_IGNORED = re.compile(
    "[\u0300-\u036f\u1ab0-\u1aff\u1dc0-\u1dff"  # accents
    "\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"  # Hebrew's points
    "\u0610-\u061a\u0640\u064b-\u065f\u0670\u06d6-\u06ed"  # Arabic's vowels and marks
    # Those that do not show: the soft hyphen, joiners, directions and variation selectors.
    "\u00ad\u061c\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]"
)
# These marks are part of their letters, so no normal form takes them off.
_STROKED = dict(zip("\u0111\u0127\u0131\u0142\u00f8\u0167", "dhilot", strict=True))
_MOST_MARKS = 100  # of each term in one caption
_SHORT = 3  # A word of fewer letters starts too many others.
_UNCUT, _CONTEXT = 100, 36  # characters: of a caption that shows whole, and on each side of a match


class Term:
    """With `whole`, the last word must end where the text's does."""

    def __init__(self, words: list[str], whole: bool) -> None:
        self._arguments = Texts.of([" ".join(words)]).data, whole, _kinds()
        # Texts are sifted by the first word, and the "t" of "t-shirt" is everywhere.
        longest = max(words, key=len)
        self._sieve = Term([longest], False) if len(words[0]) < _SHORT <= len(longest) else None

    def narrow(self, texts: Texts, wanted: NDArray[np.bool_]) -> None:
        """Clears `wanted` for each text that does not hold the term."""
        if len(wanted) != len(texts.ends) or (len(wanted) and texts.ends[-1] != len(texts.data)):
            raise ValueError("the texts and their flags do not fit together")
        if self._sieve:
            self._sieve.narrow(texts, wanted)
        is_sparse = np.count_nonzero(wanted) * _SPARSE < len(wanted)
        (_check_each if is_sparse else _sift_all)(texts.data, texts.ends, wanted, *self._arguments)

    def spans(self, data: UInt8s, most: int) -> list[list[int]]:
        """The start and end of its first matches in one text, in bytes."""
        spans: list[list[int]] = _spans(data, most, *self._arguments).tolist()
        return spans


def load_kernels() -> None:
    """Ahead of the first search, which would otherwise wait for them."""
    term, texts = Term(["a"], False), Texts.of(["a"])
    for wanted in (True, False):
        term.narrow(texts, np.array([wanted]))
    term.spans(texts.data, 1)


def words_of(text: str) -> list[str]:
    runs = groupby(text, lambda character: _kind_of(character) == _GAP)
    return ["".join(run) for is_gap, run in runs if not is_gap]


def _kind_of(character: str) -> int:
    if ord(character) >= _CHARACTERS:
        return _OTHER
    category = unicodedata.category(character)
    if category[0] in "PZ" or category in ("Cc", "Sk", "Sm") or character == _APOSTROPHE:
        return _GAP
    if category == "So" and ord(character) < _PICTOGRAMS:
        return _GAP
    return _LETTER if ord(character) < _AFTER_CYRILLIC and character.isalnum() else _OTHER


@cache
def _kinds() -> UInt8s:
    return np.fromiter(map(_kind_of, map(chr, range(_CHARACTERS))), np.uint8)


@leaf
def _length(first_byte: int) -> int:
    return 1 + (first_byte >= 0xC0) + (first_byte >= 0xE0) + (first_byte >= 0xF0)


@leaf
def _kind_at(text: UInt8s, at: int, end: int, kinds: UInt8s) -> int:
    code = signed(text[at])
    if code >= 0x80:
        length = _length(code)
        if length > min(3, end - at):
            return _OTHER
        code &= 0xFF >> length + 1
        for following in range(at + 1, at + length):
            code = code << 6 | text[following] & 0x3F
    return signed(kinds[code])


@leaf
def _kind_before(text: UInt8s, start: int, at: int, kinds: UInt8s) -> int:
    before = at - 1
    while before > start and text[before] & 0xC0 == 0x80:
        before -= 1
    return _kind_at(text, before, at, kinds) if at > start else _GAP


@leaf
def _match_end(
    text: UInt8s, start: int, at: int, end: int, term: UInt8s, whole: bool, kinds: UInt8s
) -> int:
    """Of a match that begins `at`, within the text from `start` to `end`. 0 if there is none."""
    here = at
    for i in range(len(term)):
        before = here
        if term[i] == _SPACE:
            while here < end and _kind_at(text, here, end, kinds) == _GAP:
                here += _length(text[here])
        elif here < end and text[here] == term[i]:
            here += 1
        if here == before:
            return 0
    if _splits_word(text, start, at, end, kinds):
        return 0
    return 0 if whole and _splits_word(text, start, here, end, kinds) else here


@leaf
def _splits_word(text: UInt8s, start: int, at: int, end: int, kinds: UInt8s) -> bool:
    return (
        at < end
        and _kind_before(text, start, at, kinds) == _LETTER
        and _kind_at(text, at, end, kinds) == _LETTER
    )


@leaf
def _sift(text: UInt8s, term: UInt8s, last: int, flags: UInt8s) -> None:
    """Flags each place where three of the bytes up to `term[last]` fit, a vector at a time."""
    middles, lasts = text[last // 2 :], text[last:]
    one, two, three = term[0], term[last // 2], term[last]
    count = min(len(flags), len(lasts))
    for i in range(count):
        flags[i] = (text[i] == one) & (middles[i] == two) & (lasts[i] == three)
    for i in range(count, len(flags)):
        flags[i] = 0


_TEXTS = array("uint8"), array("int64"), array("boolean", writable=True)
_TERM = array("uint8"), types.boolean, array("uint8")


@kernel(*_TEXTS, *_TERM)
def _sift_all(
    text: UInt8s, ends: Ints, wanted: NDArray[np.bool_], term: UInt8s, whole: bool, kinds: UInt8s
) -> None:
    last = 0  # of the first word, whose bytes have fixed places
    while last + 1 < len(term) and term[last + 1] != _SPACE:
        last += 1
    found, eights = np.zeros_like(wanted), np.empty(_WINDOW // 8, np.uint64)
    number = 0
    for window in range(0, len(text), _WINDOW):
        _sift(text[window:], term, last, eights.view(np.uint8))
        for group in range(0, len(eights), 8):
            places = np.uint64(0)
            for i in range(8):
                places |= eights[group + i] * _GATHER >> np.uint64(56) << np.uint64(8 * i)
            while places:
                at = window + 8 * group + signed(trailing_zeros(places))
                places &= places - np.uint64(1)
                while ends[number] <= at:
                    number += 1
                if wanted[number] > found[number]:
                    start = ends[number - 1] if number else 0
                    found[number] = (
                        _match_end(text, start, at, ends[number], term, whole, kinds) > 0
                    )
    for number in range(len(wanted)):
        wanted[number] = found[number]


@kernel(*_TEXTS, *_TERM)
def _check_each(
    text: UInt8s, ends: Ints, wanted: NDArray[np.bool_], term: UInt8s, whole: bool, kinds: UInt8s
) -> None:
    for number in np.flatnonzero(wanted):
        start, end = ends[number - 1] if number else 0, ends[number]
        wanted[number] = False
        for at in range(start, end):
            if text[at] == term[0] and _match_end(text, start, at, end, term, whole, kinds) > 0:
                wanted[number] = True
                break


@kernel(array("uint8"), INT, *_TERM)
def _spans(text: UInt8s, most: int, term: UInt8s, whole: bool, kinds: UInt8s) -> Ints:
    spans, count = np.empty((most, 2), np.int64), 0
    for at in range(len(text)):
        if count == most:
            break
        end = _match_end(text, signed(0), at, len(text), term, whole, kinds)
        if end > 0:
            spans[count, 0], spans[count, 1] = at, end
            count += 1
    return spans[:count]


def fold(text: str) -> str:
    """Without case, accents, vowel marks or invisible characters."""
    if text.isascii():
        return text.lower()
    text = text.replace("™", "®").replace("℠", "®")  # They would become letters of the word.
    plain = _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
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

    A bare word matches the start of a word, and words in quotes match whole words in a row. The
    parts of a word such as "t-shirt" match in a row too. Signs count only if there is nothing else.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.name = self.text.strip(_AROUND_ID) or self.text
        is_id = _INTEGER.fullmatch(self.name) and -(2**63) <= int(self.name) < 2**63
        self.number = int(self.name) if is_id else None
        parts = _TERMS.findall(fold(self.text))
        phrases = [words for quoted, _ in parts if (words := words_of(quoted))]
        self.names_whole_id = bool(phrases) and not is_id
        typed = dict.fromkeys(word for _, bare in parts for word in _LIST_SIGNS.split(bare))
        self._terms = [Term(phrase, True) for phrase in phrases]
        # The longest tend to be the rarest, and leave the others least to check.
        for word in sorted(typed, key=len, reverse=True):
            if words := words_of(word):
                # "dog's" must not find "dog sits", nor "c++" a cat.
                self._terms.append(Term(words, words != [word] and len(words[-1]) < _SHORT))
        if not self._terms:
            signs = [one for quoted, bare in parts for one in (quoted or bare).split()]
            self._terms = [Term([one], False) for one in signs]

    def in_captions(self, folded: Texts) -> NDArray[np.intp]:
        """Which of these match."""
        wanted = np.full(len(folded.ends), bool(self._terms))
        for term in self._terms:
            if wanted.any():
                term.narrow(folded, wanted)
        return wanted.nonzero()[0]

    def marked(self, caption: str) -> list[str]:
        """The caption in parts, of which the second, fourth and so on are its first matches."""
        parts, done = [], 0
        for start, end in self._spans(caption, _MOST_MARKS):
            if end > done:
                parts += [caption[done:start], caption[max(start, done) : end]]
                done = end
        return [*parts, caption[done:]]

    def excerpt(self, caption: str) -> str:
        """Of a long caption, only the words around each term's first match."""
        if len(caption) <= _UNCUT:
            return caption
        shown, done = "", 0
        for start, end in self._spans(caption, 1) or [(0, _CONTEXT)]:
            if start - done > _CONTEXT:
                done = max(start - _CONTEXT, caption.find(" ", start - _CONTEXT, start))
                shown += " …" if shown else "…"
            stop = end + _CONTEXT
            if stop < len(caption) and " " in caption[end:stop]:
                stop = caption.rindex(" ", end, stop)
            shown += caption[done:stop]
            done = max(done, stop)
        return shown + " …" * (done < len(caption))

    def _spans(self, caption: str, most: int) -> list[tuple[int, int]]:
        """The start and end of each term's first matches, in the caption's own letters."""
        folded, ends = _folded_letters(caption)
        spans = []
        for term in self._terms:
            for first, last in term.spans(folded, most):
                start, inside, end = ends.searchsorted([first, last - 1, last], "right").tolist()
                spans.append((start, max(end, inside + 1)))
        return sorted(spans)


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
