"""A record made ready for storing. This is the slow part of writing, and any thread may do it."""

import json
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from captiondb.errors import UsageError
from captiondb.images.encoded import Encoded
from captiondb.store import conversations, pickles
from captiondb.store.base import ImageId
from captiondb.store.format import dump_extra, extra_digest, load_extra

_ONLY_TEXT = frozenset([str])
_SCALARS = frozenset([str, float, bool, type(None)])  # An int may be too long to write.


class Entry(NamedTuple):
    """A record, checked and serialized, so that appending it only copies bytes."""

    image_id: ImageId
    image: Encoded
    image_digest: int
    record: bytes
    extra: bytes  # empty if there are no extra fields
    extra_types: list[tuple[str, str]]
    caption_count: int


def make_entry(
    image_id: Any, image: Encoded, captions: Any, extra: Any = None, of_image: Any = None
) -> Entry:
    """Raises `TypeError` or `UsageError` for a field of the wrong kind.

    `of_image` are the extra fields that `encode_with_fields` gave.
    """
    fields = plain_extra(extra) | (of_image or {})
    return plain_entry(plain_id(image_id), image, plain_captions(captions), fields)


def plain_entry(
    image_id: ImageId,
    image: Encoded,
    captions: list[str],
    extra: dict[str, Any],
    image_digest: int | None = None,
) -> Entry:
    """From fields that are known to be plain, as those of a stored record are."""
    text, image_digest = dump_extra(extra), image_digest or xxh3_64_intdigest(image.data)
    record = pickles.dump(image_id, captions, image.format, image_digest, extra_digest(text))
    return Entry(image_id, image, image_digest, record, text, types_of(extra), len(captions))


def types_of(extra: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (name, "null" if value is None else type(value).__name__) for name, value in extra.items()
    ]


def with_conversations(captions: Any, extra: Any, given: Any) -> tuple[Any, Any]:
    """The captions and extra fields of a record that a user gives with conversations, or none."""
    if given is None or not (checked := conversations.checked(given)):
        return captions, extra
    try:
        answers, fields = conversations.stored(checked, (extra or {}).get("tools"))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"conversations must hold only what JSON can: {error}") from None
    if captions is not None and plain_captions(captions) not in ([], answers):
        raise UsageError(
            f"The captions {captions!r:.80} are not the conversations' answers, {answers!r:.80}. "
            "Leave the captions out, or keep them in a field of extra."
        )
    held = {conversations.FIELD: fields.pop(conversations.FIELD)}
    return answers, fields | plain_extra(extra) | held


def plain_extra(extra: Any, name: str = "extra") -> dict[str, Any]:
    """A copy that holds only JSON's own types."""
    if type(extra) is dict and _ONLY_TEXT.issuperset(map(type, extra)):
        values = extra.values()
        if all(type(one) in _SCALARS or (type(one) is int and abs(one) < 2**63) for one in values):
            return extra.copy()
    return {} if extra is None else load_extra(to_json(name, extra))


def plain_id(image_id: Any) -> ImageId:
    """An exact builtin: a NumPy scalar would pickle, and then not load without running code."""
    if isinstance(image_id, str):
        return str.__str__(image_id)
    try:
        number = operator.index(None if isinstance(image_id, bool) else image_id)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"image_id must be an int or a str, not {image_id!r}") from None
    if not -(2**63) <= number < 2**63:
        raise UsageError(f"image_id {number} does not fit 64 bits; use strings as ids")
    return int(number)


def plain_captions(captions: Any) -> list[str]:
    """A lone string is one caption."""
    if type(captions) is list and _ONLY_TEXT.issuperset(map(type, captions)):
        return captions.copy()
    if isinstance(captions, str):
        captions = [captions]
    if not isinstance(captions, Iterable) or isinstance(captions, Mapping | set | bytes):
        raise TypeError(f"captions must be a list of str, not {type(captions).__name__}")
    captions = list(captions)
    for caption in captions:
        if not isinstance(caption, str):
            raise TypeError(f"a caption must be a str, not {caption!r:.80}")
    return [str.__str__(caption) for caption in captions]


def to_json(name: str, fields: Any) -> bytes:
    if fields is None:
        return b"{}"
    if not isinstance(fields, Mapping) or not all(isinstance(key, str) for key in fields):
        raise TypeError(f"{name} must be a dict with str keys, not {fields!r:.80}")
    try:
        return json.dumps(dict(fields), separators=(",", ":"), default=_listed).encode()
    except RecursionError:
        raise UsageError(f"{name} is nested too deeply") from None
    except ValueError as error:  # It holds itself, or a number of thousands of digits.
        raise UsageError(f"{name} must hold only what JSON can: {error}") from None
    except TypeError as error:
        raise TypeError(f"{name} must hold only what JSON can: {error}") from None


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays
        return value.tolist()
    raise TypeError(f"found a {type(value).__name__}")
