"""Keys of records, and the hash that orders them. docs/low-data.md defines both.

Published subsets are rebuilt from that definition, so no value here may ever change.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_digest

from captiondb.errors import UsageError, naming
from captiondb.sampling.order import Indices, RandomKeys
from captiondb.sampling.selection import Everything, Selection, ranges
from captiondb.sampling.wrapping import unwrapped
from captiondb.store.base import ImageId, Record, Store, UnknownId
from captiondb.store.read.hashing import number_digests, row_hashes
from captiondb.store.read.packed import PackedStore

Key = str | Callable[[Record], Any]
Digests = NDArray[np.bytes_]  # the XXH3-128 of each key's text

ID = "image_id"
_DIGEST = np.dtype("S16")
_AT_ONCE = 1 << 14  # keys that are hashed at one time, which then stay in the CPU's cache
_TABLE_GAIN = 4  # ids that are read from a store's table in the time that a scan reads one
LOOKUP_COST = 50  # ids that a scan reads in the time of one look-up


def check_key(name: str, key: Any) -> None:
    if not isinstance(key, str) and not callable(key):
        raise TypeError(
            f"{name} must be 'image_id', the name of an extra field or a function of a Record, "
            f"not {key!r:.80}"
        )


def key_name(key: Key) -> str:
    return repr(key) if isinstance(key, str) else getattr(key, "__name__", type(key).__name__)


def value_of(record: Record, key: Key) -> Any:
    """None if the record has no such field."""
    if isinstance(key, str):
        return record.image_id if key == ID else record.extra.get(key)
    try:
        return key(record)
    except Exception as error:
        raise naming(error, record.image_id) from error


def text_of(value: Any) -> str:
    """What is hashed: 17, 17.0 and "17" are one key. Empty for what stands for no value."""
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        if isinstance(value, int) or value.is_integer():
            return str(int(value))
        return "" if math.isnan(value) else repr(float(value))
    if isinstance(value, list | tuple):
        parts = list(map(text_of, value))
        return json.dumps(parts, separators=(",", ":")) if parts and all(parts) else ""
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays
        return text_of(value.tolist())
    raise TypeError(f"a key is text, a number or a list of those, not {value!r:.80}")


def key_text(store: Store, record: Record, key: Key, role: str) -> str:
    """`role` is the argument that named the key."""
    value = value_of(record, key)
    try:
        text = text_of(value)
    except TypeError as error:
        raise UsageError(
            f"{store.name}: {role}={key_name(key)} cannot be used for image_id "
            f"{record.image_id!r}: {error}. Give a function of a Record that returns one."
        ) from None
    if not text and key != ID:
        raise no_value(store, record, key, role)
    return text


def number_of(store: Store, record: Record, key: Key) -> int | float:
    """A value to rank by. A table's numbers may have been packed as text."""
    value = value_of(record, key)
    if type(value) in (int, float) and value == value:
        return cast(float, value)
    value = value.tolist() if hasattr(value, "tolist") else value
    with suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    if value is None or value == "" or value != value:  # NaN
        raise no_value(store, record, key, "key")
    if not isinstance(value, int | float):
        cure = "If it has one for each caption, call pairs() first. Or give" * isinstance(
            value, list
        )
        raise UsageError(
            f"{store.name}: key={key_name(key)} is {value!r:.80} for image_id {record.image_id!r}, "
            f"and no number. {cure or 'Give'} a function of a Record that returns one."
        )
    return value


def no_value(store: Store, record: Record, key: Key, role: str) -> UsageError:
    if isinstance(key, str) and key not in (fields := store.info()["extra_fields"]):
        return UsageError(
            f"{store.name} has no extra field {key!r} (found: {', '.join(fields) or 'none'}). "
            f"Give {role} one that it has, 'image_id', or a function of a Record."
        )
    absent = isinstance(key, str) and key not in record.extra
    found = "no value" if absent else f"the empty value {value_of(record, key)!r}"
    return UsageError(
        f"{store.name}: image_id {record.image_id!r} has {found} for {role}={key_name(key)}. "
        "Filter such records out first, or give a function that returns a value for each."
    )


def digests_of(texts: Iterable[str]) -> Digests:
    joined = b"".join([xxh3_128_digest(text.encode("utf-8", "surrogatepass")) for text in texts])
    return np.frombuffer(joined, _DIGEST)


def digests_of_ids(ids: Sequence[ImageId]) -> Digests:
    if set(map(type, ids)) == {int}:
        with suppress(OverflowError):
            return number_digests(np.array(ids, np.int64))
    return digests_of(map(str, ids))


def _digests_of_key(store: Store, records: list[Record], key: Key, role: str) -> Digests:
    if isinstance(key, str):  # Labels repeat, and are mostly text or whole numbers.
        values: list[Any] = [record.extra.get(key) for record in records]
        if {int, str}.issuperset(map(type, values)) and "" not in (distinct := set(values)):
            digests = dict(
                zip(distinct, digests_of(map(str, distinct)).view("V16").tolist(), strict=True)
            )
            return np.frombuffer(b"".join(map(digests.__getitem__, values)), _DIGEST)
    return digests_of([key_text(store, record, key, role) for record in records])


def hashes(purpose: str, seed: int, digests: Digests) -> RandomKeys:
    """Purposes are independent, so that a subset and a split of one seed are unrelated."""
    prefix, result = f"{purpose}:{seed}:".encode(), np.empty(len(digests), np.uint64)
    for start in range(0, len(digests), _AT_ONCE):
        part = digests[start : start + _AT_ONCE]
        rows = np.empty(len(part), [("prefix", f"S{len(prefix)}"), ("digest", _DIGEST)])
        rows["prefix"], rows["digest"] = prefix, part
        result[start : start + len(part)] = row_hashes(rows)
    return result


def caption_hashes(seed: int, image_id: ImageId, captions: Sequence[str]) -> list[int]:
    """`hashes` for a few captions, without the cost of arrays."""
    prefix = b"caption:%d:" % seed
    texts = [f"{image_id}:{caption}".encode("utf-8", "surrogatepass") for caption in captions]
    return [xxh3_64_intdigest(prefix + xxh3_128_digest(text)) for text in texts]


def id_runs(selection: Selection) -> Iterator[list[ImageId]]:
    return selection.store.scan(selection.store.ids_at, selection)


def id_digests(selection: Selection) -> Digests:
    """One for each row."""
    if selection.count * _TABLE_GAIN > selection.store.count:
        store, positions = unwrapped(selection.store, selection.positions())
        if isinstance(store, PackedStore):
            keys, held = store.id_table()  # A text's key there is its digest.
            digests = np.empty(store.count, _DIGEST)
            digests[held] = number_digests(keys.view(np.int64)) if store.id_type == "int" else keys
            return digests.take(positions)
    return _joined(map(digests_of_ids, id_runs(selection)))


def key_digests(selection: Selection, **keys: Key | None) -> dict[str, Digests]:
    """For `image_id` and each role that has a key, one for each row. It takes one scan at most."""
    scanned = {role: key for role, key in keys.items() if key is not None and key != ID}
    if scanned:
        store = selection.store
        runs: dict[str, list[Digests]] = {role: [] for role in [ID, *scanned]}
        for records in selection.record_runs(*scanned.values()):
            runs[ID].append(digests_of_ids([record.image_id for record in records]))
            for role, key in scanned.items():
                runs[role].append(_digests_of_key(store, records, key, role))
        found = {role: _joined(parts) for role, parts in runs.items()}
    else:
        found = {ID: id_digests(selection)}
    return found | {role: found[ID] for role, key in keys.items() if key == ID}


def _joined(parts: Iterable[Digests]) -> Digests:
    return np.concatenate([np.empty(0, _DIGEST), *parts])


def digest_of(selection: Selection) -> str:
    """Of the set of its ids."""
    digests = id_digests(selection)
    low, high = digests.view(">u8")[1::2], digests.view(">u8")[::2]
    digests = digests[np.lexsort((low, high))]  # much quicker than sorting them as text
    return xxh3_64_hexdigest(
        np.append(digests[:1], digests[1:][digests[1:] != digests[:-1]]).tobytes()
    )


def as_id(value: Any) -> ImageId:
    """A whole float counts: pandas turns a column of integers into those."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if not isinstance(value, int | str) or isinstance(value, bool):
        raise TypeError(f"an image_id is an int or a str, not {value!r:.80}")
    return value


def rows_of_ids(selection: Selection, ids: Sequence[ImageId], whose: str) -> Indices:
    """In the order of `ids`. Where the selection repeats records, each id brings its rows once."""
    store = selection.store
    if isinstance(selection, Everything) and len(ids) * LOOKUP_COST < store.count:
        found = [_position_of(store, image_id) for image_id in ids]
        _require_known(ids, np.array([position is not None for position in found], bool), whose)
        return np.array(found, np.int64)
    if selection.may_repeat:
        ids = list({str(image_id): image_id for image_id in ids}.values())
    held, wanted = id_digests(selection), digests_of_ids(ids)
    rows = np.argsort(held, kind="stable")
    held = held[rows]
    starts, stops = held.searchsorted(wanted), held.searchsorted(wanted, "right")
    counts = stops - starts
    _require_known(ids, counts > 0, whose)
    return rows[ranges(starts, counts)]


def _position_of(store: Store, image_id: ImageId) -> int | None:
    text = str(image_id)
    position = store.position_of(text)
    if position is None and len(text) <= 20 and text.removeprefix("-").isdecimal():
        number = int(text)
        if str(number) == text and -(2**63) <= number < 2**63:
            return store.position_of(number)
    return position


def _require_known(ids: Sequence[ImageId], known: NDArray[np.bool_], whose: str) -> None:
    if not known.all():
        unknown = ", ".join(repr(ids[number]) for number in np.flatnonzero(~known)[:3])
        raise UnknownId(
            f"{whose} lacks {int((~known).sum()):,} of the {len(ids):,} ids, such as {unknown}. "
            "Take them out of the list."
        )
