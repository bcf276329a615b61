"""`captiondb stats --against`: how a subset's classes differ from those of the whole."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from captiondb.errors import UsageError
from captiondb.sampling import keys
from captiondb.store.base import Record, Store, each_or_damage

_BINS = 10
_MOST_FRACTIONS = 20  # A key with more values, of which some are not whole, is a measurement.


def compare(subset: Store, whole: Store, by: Sequence[str]) -> dict[str, Any]:
    """Compare the shares of a subset's classes with those of the whole.

    Returns `outside` and `keys`, as docs/audit.md describes them. Damaged records are left out.

    Args:
        subset: The part.
        whole: The dataset that it should stand for.
        by: The extra fields whose values are the classes, or "image_id".
    """
    known = [keys.ID, *whole.info()["extra_fields"]]
    if unknown := [key for key in by if key not in known]:
        raise UsageError(
            f"{whole.name} has no extra field {unknown[0]!r}. Give --by one of: {', '.join(known)}."
        )
    part, total = _Tally(subset, by), _Tally(whole, by)
    shares = {}
    for key in by:
        own, theirs = part.counts[key], total.counts[key]
        is_number = key not in part.not_numbers | total.not_numbers
        if is_number and len(theirs) > _MOST_FRACTIONS and key in total.fractional:
            own, theirs = _binned(own, theirs)
        else:
            theirs = Counter(dict(sorted(theirs.items(), key=lambda item: (-item[1], item[0]))))
        shares[key] = _shares(own, theirs)
    return {"outside": int((~np.isin(part.ids, total.ids)).sum()), "keys": shares}


class _Tally:
    """A dataset's hashed ids, and how often each key has each value. No value counts as ""."""

    def __init__(self, store: Store, by: Sequence[str]) -> None:
        self._store = store
        self.counts: dict[str, Counter[str]] = {key: Counter() for key in by}
        self.not_numbers: set[str] = set()
        self.fractional: set[str] = set()
        ids = [np.empty(0, np.uint64)]
        for run in store.scan(partial(each_or_damage, store.records)):
            records = [record for record in run if isinstance(record, Record)]
            ids.append(keys.hashes("id", 0, keys.digests_of_ids([one.image_id for one in records])))
            for key, counts in self.counts.items():
                counts.update(self._text(record, key) for record in records)
        self.ids = np.concatenate(ids)

    def _text(self, record: Record, key: str) -> str:
        value = keys.value_of(record, key)
        try:
            text = keys.text_of(value)
        except TypeError as error:
            raise UsageError(
                f"{self._store.name}: --by {key} cannot be used for image_id "
                f"{record.image_id!r}: {error}. Name another field."
            ) from None
        if text and type(value) not in (int, float):
            self.not_numbers.add(key)
        elif text and type(value) is float and not value.is_integer():
            self.fractional.add(key)
        return text


def _binned(own: Counter[str], theirs: Counter[str]) -> tuple[Counter[str], Counter[str]]:
    """In ranges that each hold about as much of the whole."""
    values = sorted(filter(None, theirs), key=float)
    below = list(accumulate(theirs[value] for value in values))
    cuts = {bisect_right(below, below[-1] * number / _BINS) for number in range(_BINS)}
    starts = [float(values[cut]) for cut in sorted(cuts)]
    labels = [f"from {start!r}" for start in starts]
    binned = Counter(dict.fromkeys(labels, 0)), Counter(dict.fromkeys(labels, 0))
    for counts, bins in zip((own, theirs), binned, strict=True):
        for text, count in counts.items():
            bins[text and labels[max(bisect_right(starts, float(text)) - 1, 0)]] += count
    return binned


def _shares(own: Counter[str], theirs: Counter[str]) -> dict[str, Any]:
    size, whole_size = max(own.total(), 1), max(theirs.total(), 1)
    classes: list[dict[str, Any]] = [
        {
            "value": value or None,
            "count": own[value],
            "share": own[value] / size,
            "whole_count": theirs[value],
            "whole_share": theirs[value] / whole_size,
        }
        for value in dict.fromkeys([*theirs, *own])
    ]
    return {
        "absent": sum(not one["count"] for one in classes),
        "distance": sum(abs(one["share"] - one["whole_share"]) for one in classes) / 2,
        "classes": classes,
    }
