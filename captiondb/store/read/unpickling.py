"""Many records at once, cut from their pickles by kernels. That is what makes a scan quick."""

import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numba import types
from numpy.typing import NDArray

from captiondb.images.encoded import Blobs
from captiondb.images.operations.planes import copy
from captiondb.runtime.native import Ints, array, kernel, leaf, little_endian
from captiondb.store import pickles
from captiondb.store.base import ImageId
from captiondb.store.format import load_extra

UInt8s = NDArray[np.uint8]

_NUMBER, _TEXT, _APPENDS = pickle.LONG1[0], pickle.BINUNICODE[0], pickle.APPENDS[0]
_BETWEEN = pickles.BETWEEN_CODEC_AND_CAPTIONS
_HEADER, _END = 5, 3  # bytes: a text's opcode and length; the opcodes after the last caption
_PACKED_NUMBER, _PACKED_TEXT, _PACKED_LIST = 0xD3, 0xDB, 0xDD
_DIGEST = 11  # bytes, with its opcode
# The four sides, the orientation and the tile index's length: where they lie after the codec.
_NUMBERS_AT = 1, 6, 11, 16, 22, 27
_LEAST, _MOST = (1, 1, 1, 1, 1, 0), (*[2**31 - 1] * 4, 8, 2**31 - 1)

_unpack = msgspec.msgpack.Decoder().decode
_load_fields = msgspec.json.Decoder(list[dict[str, Any]]).decode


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


def load_many(records: Blobs, *, captions: bool = True) -> pickles.LoadedFields | None:
    """From their payloads. None if anything is unusual, such as half a surrogate pair.

    Without `captions`, each record has an empty list of those, which saves half of the time.
    """
    packed, numbers = _as_msgpack(records.data, records.bounds, captions)
    if numbers.shape[1] != len(records.bounds) - 1:
        return None
    try:
        values = _unpack(packed.data)
    except (msgspec.DecodeError, UnicodeError):
        return None
    heights, widths, old_heights, old_widths, *rest = numbers.tolist()
    sizes = list(zip(old_heights, old_widths, strict=True))
    ids, codecs, texts = values[::3], values[1::3], values[2::3]
    return pickles.LoadedFields(ids, texts, codecs, heights, widths, sizes, *rest)


def load_extras(extras: Blobs) -> list[dict[str, Any]]:
    """From their payloads, which are empty for records that have none."""
    try:
        if (
            len(fields := _load_fields(_as_json(extras.data, extras.bounds).data))
            == len(extras.bounds) - 1
        ):
            return fields
    except (msgspec.DecodeError, UnicodeError):  # such as for a NaN
        pass
    return [load_extra(payload) if payload else {} for payload in extras.views()]


@leaf
def _text_end(data: UInt8s, at: int, end: int) -> int:
    """Of the pickled text that starts `at`. It is past `end` if there is none."""
    if at + _HEADER > end or data[at] != _TEXT:
        return end + 1
    return at + _HEADER + little_endian(data, at + 1, 4)


@leaf
def _parts(data: UInt8s, start: int, end: int) -> tuple[int, int]:
    """Where a record's id ends, and its codec. The second is past `end` for no record."""
    if not start + _END < end <= len(data):
        return start, end + 1
    after_id = start + 12 if data[start + 2] == _NUMBER else _text_end(data, start + 2, end)
    return after_id, _text_end(data, after_id + 2, end)


@leaf
def _put_head(out: UInt8s, to: int, kind: int, value: int, size: int) -> int:
    """MessagePack's byte for a kind of value, and a big-endian number. Returns the next place."""
    out[to] = kind
    for byte in range(size):
        out[np.uint64(to + size - byte)] = value >> 8 * byte & 0xFF
    return to + 1 + size


@leaf
def _put_text(out: UInt8s, to: int, data: UInt8s, at: int, after: int) -> int:
    to = _put_head(out, to, _PACKED_TEXT, after - at - _HEADER, 4)
    copy(out, to, data, at + _HEADER, after - at - _HEADER)
    return to + after - at - _HEADER


@kernel(array("uint8"), array("int64"), types.boolean)
def _as_msgpack(data: UInt8s, bounds: Ints, with_captions: bool) -> tuple[UInt8s, Any]:
    """A list of each record's id, codec and captions, which is shorter than the pickles.

    The rows of numbers are those of the image's format, and then the two digests. They are empty
    if `pickles.dump` cannot have written one of the records.
    """
    out = np.empty(len(data) + _HEADER, np.uint8)
    numbers = np.empty((len(_NUMBERS_AT) + 2, len(bounds) - 1), np.uint64)
    to = _put_head(out, 0, _PACKED_LIST, 3 * (len(bounds) - 1), 4)
    for done in range(len(bounds) - 1):
        start, end = bounds[done], bounds[done + 1]
        after_id, after_codec = _parts(data, start, end)
        at = after_codec + _BETWEEN
        if at + _END > end:
            return out[:0], numbers[:, :0]
        if data[start + 2] == _NUMBER:
            to = _put_head(out, to, _PACKED_NUMBER, little_endian(data, start + 4, 8), 8)
        else:
            to = _put_text(out, to, data, start + 2, after_id)
        to = _put_text(out, to, data, after_id + 2, after_codec)
        for row, place in enumerate(_NUMBERS_AT):
            number = numbers[row, done] = little_endian(data, after_codec + place, 4)
            if not _LEAST[row] <= number <= _MOST[row]:
                return out[:0], numbers[:, :0]
        numbers[-2, done] = little_endian(data, after_codec + pickles.AFTER_CODEC - _DIGEST, 8)
        numbers[-1, done] = little_endian(data, after_codec + pickles.AFTER_CODEC, 8)
        list_at, to, count = to, to + _HEADER, 0
        after = _text_end(data, at, end)
        while after <= end:
            if with_captions:
                to, count = _put_text(out, to, data, at, after), count + 1
            at, after = after, _text_end(data, after, end)
        _put_head(out, list_at, _PACKED_LIST, count, 4)
        if at + _END != end or data[at] != _APPENDS:
            return out[:0], numbers[:, :0]
    return out[:to], numbers[:, :]


@kernel(array("uint8"), array("int64"))
def _as_json(data: UInt8s, bounds: Ints) -> UInt8s:
    """A list of these objects. An empty payload is an empty one."""
    out, to = np.empty(len(data) + 3 * len(bounds), np.uint8), 0
    for number in range(len(bounds) - 1):
        start, length = bounds[number], bounds[number + 1] - bounds[number]
        out[to], out[to + 1], out[to + 2] = ord(",") if number else ord("["), ord("{"), ord("}")
        copy(out, to + 1, data, start, length)
        to += 1 + (length or 2)
    out[to] = ord("]")
    return out[: to + 1]


@kernel(array("uint8"), array("int64"), on_demand=True)
def _cut(data: UInt8s, ends: Ints) -> tuple[UInt8s, Ints, Ints]:
    """It stops at the first record that `pickles.dump` cannot have written."""
    text, caption_ends = np.empty(len(data), np.uint8), np.empty(len(data) // _HEADER, np.int64)
    counts = np.zeros(len(ends), np.int64)
    start = size = captions = done = 0
    for end in ends:
        at = _parts(data, start, end)[1] + _BETWEEN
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
