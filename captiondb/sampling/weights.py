"""Drawing an epoch's records in proportion to their weights.

The records lie along a line in a random order, each as long as its weight, and an epoch's draws are
evenly spaced along it. So each record comes its expected number of times, rounded up or down, and a
draw is one search: no epoch needs an index of its own.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from captiondb.errors import UsageError
from captiondb.runtime.shared_memory import SharesArrays
from captiondb.sampling import frames, keys, order
from captiondb.sampling.keys import Key
from captiondb.sampling.order import Indices
from captiondb.sampling.selection import SelectedRecords, Selection
from captiondb.store.base import Record, Store

Floats = NDArray[np.float64]

# Steps of the golden ratio spread the epochs' offsets evenly, so that rounding evens out soon.
_GOLDEN = 0x9E3779B97F4A7C15


class Weights(SharesArrays):
    """A positive weight for each row of a selection, and the number of draws in an epoch."""

    def __init__(self, values: Floats, epoch_size: int, seed: int) -> None:
        self._values, self.epoch_size, self._seed = values, epoch_size, seed
        self._layout_key = order.key("weights", seed)
        laid_out = values[order.permute(np.arange(len(values)), len(values), self._layout_key)]
        self._edges = np.concatenate([[0], np.cumsum(laid_out / values.max())])
        fingerprint = xxh3_64_hexdigest(values.astype("<f8").tobytes())
        self.description = f"{epoch_size} draws by weight ({fingerprint})"

    def at_rows(self, rows: Indices) -> "Weights":
        """For a selection of these rows. The epoch grows or shrinks with their number."""
        size = max(round(self.epoch_size * len(rows) / len(self._values)), 1)
        return Weights(self._values[rows], size, self._seed)

    def resized(self, epoch_size: int) -> "Weights":
        return Weights(self._values, epoch_size, self._seed)

    def draw(self, numbers: Indices, epoch: int) -> tuple[Indices, Indices]:
        """The row of each of these draws, and how many of the epoch's drew it before."""
        count, spacing = len(self._values), self._edges[-1] / self.epoch_size
        offset = (order.key("draws", self._seed) + epoch * _GOLDEN) % 2**64 / 2**64
        places = np.searchsorted(self._edges[:-1], (numbers + offset) * spacing, "right") - 1
        firsts = np.ceil(self._edges[places] / spacing - offset).astype(np.int64)
        return order.permute(places, count, self._layout_key), numbers - firsts


class Drawn(Selection):
    """One epoch's draws from `base`. Each draw of a record has other `repeats`."""

    may_repeat = True

    def __init__(self, base: Selection, weights: Weights, epoch: int) -> None:
        self.store, self.count = base.store, weights.epoch_size
        self._base, self._weights, self._epoch = base, weights, epoch
        self.description = f"{base.description}, {weights.description} in epoch {epoch}"

    def pick(self, rows: Indices) -> SelectedRecords:
        rows, before = self._weights.draw(rows, self._epoch)
        positions, repeats = self._base.pick(rows)
        return SelectedRecords(positions, repeats + before * self._base.count)


def weight_values(selection: Selection, weights: Key | Iterable[float]) -> Floats:
    """One for each row, from a key or from numbers. None is negative, and some are not 0."""
    store = selection.store
    if isinstance(weights, str) or callable(weights):
        found = (_weight_of(store, record, weights) for record in selection.records(weights))
        values = np.fromiter(found, np.float64)
    else:
        values = _numbers(weights, selection)
    if len(wrong := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        image_id = next(selection.at_rows(wrong[:1]).records()).image_id
        raise UsageError(
            f"{store.name}: image_id {image_id!r} has the weight {values[wrong[0]]}, and "
            f"{len(wrong):,} in all are negative, infinite or NaN. Give 0 to leave a record out."
        )
    if not values.any():
        raise UsageError(f"{store.name}: no weight is above 0, so there is nothing to draw.")
    return values


def _weight_of(store: Store, record: Record, key: Key) -> float:
    value = keys.value_of(record, key)
    if value is None:
        raise keys.no_value(store, record, key, "weights")
    try:
        return float(value)  # A table's numbers may have been packed as text.
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):
        raise UsageError(
            f"{store.name}: weights={keys.key_name(key)} is {value!r:.80} for image_id "
            f"{record.image_id!r}, which is no number. Give a function that returns the weight."
        ) from None


def _numbers(weights: Any, selection: Selection) -> Floats:
    values = None
    if not isinstance(weights, Mapping | set | frozenset):
        with suppress(TypeError, ValueError):
            given = weights.tolist() if hasattr(weights, "tolist") else list(weights)
            values = np.array(given, np.float64)
    if values is None or values.ndim != 1:
        raise TypeError(
            "weights must be the name of an extra field, a function of a Record, or a number for "
            f"each record in the order of records(), not {weights!r:.80}"
        )
    if frames.is_pandas(weights):
        values = frames.in_row_order(weights, values, selection, "column of weights")
    if len(values) != selection.count:
        raise UsageError(
            f"{len(values):,} weights do not fit the {selection.count:,} records of this reader of "
            f"{selection.store.name}. Give one for each, in the order of records()."
        )
    return values
