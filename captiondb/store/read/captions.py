"""The captions of many records as UTF-8, cut from their pickles without making Python objects."""

import pickle
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.runtime.native import Ints, array, kernel, leaf, signed
from captiondb.store import pickles
from captiondb.store.base import ImageId

UInt8s = NDArray[np.uint8]

_NUMBER, _TEXT, _APPENDS = pickle.LONG1[0], pickle.BINUNICODE[0], pickle.APPENDS[0]
_BETWEEN = pickles.BETWEEN_CODEC_AND_CAPTIONS
_HEADER, _END = 5, 3  # bytes: a text's opcode and length; the opcodes after the last caption


class Texts(NamedTuple):
    """Many texts' UTF-8, end to end."""

    data: UInt8s
    ends: Ints

    @staticmethod
    def of(texts: Iterable[str]) -> "Texts":
        return Texts.joined([text.encode(errors="surrogatepass") for text in texts])

    @staticmethod
    def joined(parts: Sequence[bytes]) -> "Texts":
        ends = np.fromiter(map(len, parts), np.int64, len(parts)).cumsum()
        return Texts(np.frombuffer(b"".join(parts), np.uint8), ends)


def load_captions(payloads: Sequence[bytes]) -> tuple[list[ImageId], Texts, Ints]:
    """The ids, all captions, and how many each record has. Raises `InvalidRecord`."""
    data, ends, counts = _cut(*Texts.joined(payloads))
    if len(counts) < len(payloads):
        raise pickles.InvalidRecord("it is not laid out as captiondb lays out a record")
    return pickles.load_ids(payloads), Texts(data, ends), counts


@leaf
def _text_end(data: UInt8s, at: int, end: int) -> int:
    """Of the pickled text that starts `at`. It is past `end` if there is none."""
    if at + _HEADER > end or data[at] != _TEXT:
        return end + 1
    length = 0
    for byte in range(4):
        length |= signed(data[at + 1 + byte]) << 8 * byte
    return at + _HEADER + length


@kernel(array("uint8"), array("int64"))
def _cut(data: UInt8s, ends: Ints) -> tuple[UInt8s, Ints, Ints]:
    """It stops at the first record that `pickles.dump` cannot have written."""
    text, caption_ends = np.empty(len(data), np.uint8), np.empty(len(data) // _HEADER, np.int64)
    counts = np.zeros(len(ends), np.int64)
    start = size = captions = done = 0
    for end in ends:
        if not start + _END < end <= len(data):
            break
        after_id = start + 12 if data[start + 2] == _NUMBER else _text_end(data, start + 2, end)
        at = _text_end(data, after_id + 2, end) + _BETWEEN
        after = _text_end(data, at, end)
        while after <= end:
            caption, place = data[at + _HEADER : after], text[size:]
            for i in range(len(caption)):
                place[i] = caption[i]
            size = caption_ends[captions] = size + len(caption)
            at, after, captions = after, _text_end(data, after, end), captions + 1
            counts[done] += 1
        if at + _END != end or data[at] != _APPENDS:
            break
        start, done = end, done + 1
    return text[:size], caption_ends[:captions].copy(), counts[:done]
