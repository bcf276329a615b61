"""Which joined pictures are masks, whose values are class ids that must never be blended."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from captiondb.columns.format import Array
from captiondb.columns.joined import JoinedStore
from captiondb.columns.reading import ColumnRecords, read_arrays
from captiondb.errors import UsageError
from captiondb.images.decode import decode
from captiondb.images.masks import mask_values
from captiondb.store.format import ARRAY, PICTURE

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MASK_WORD = re.compile("(mask|seg|segmentation|label)s?", re.IGNORECASE)
_PROBED = 6  # pictures
_FEW_COLOURS = 256
_COUNTED_SIDE = 256  # Colours are counted on a grid of about so many pixels each way.


def holds_labels(name: str, declared: Mapping[str, bool] | None = None) -> bool:
    """Whether the picture of this name is declared to be a mask, or else is named as one."""
    if declared and name in declared:
        return declared[name]
    return any(map(_MASK_WORD.fullmatch, _WORD.findall(name)))


def checked_masks(masks: Any) -> dict[str, bool]:
    """The argument `masks`."""
    if masks is None:
        return {}
    if not isinstance(masks, Mapping) or not {bool, np.bool_} >= set(map(type, masks.values())):
        raise TypeError(
            f"masks must be a dict from a picture's name to True or False, not {masks!r:.80}"
        )
    return {name: bool(is_mask) for name, is_mask in masks.items()}


def mask_likeness(store: JoinedStore, name: str) -> str | None:
    """What makes the pictures of a column look like masks, judging by a few of them."""
    if name not in store.mask_likeness:
        records = ColumnRecords(store, store.sample(name, _PROBED, run=1))
        signs = [_sign(records, name, number) for number in range(len(records.headers))]
        found = [sign for sign in signs if sign]
        # A few grey photographs do not make masks of the others.
        store.mask_likeness[name] = found[0] if found and 2 * len(found) >= len(signs) else None
    return store.mask_likeness[name]


def _sign(records: ColumnRecords, name: str, number: int) -> str | None:
    with records.decoding(name, number):
        values = mask_values(records.picture(name, number))
    if values.ndim == 2:
        return "one channel or a palette"
    grid = values[:: -(-len(values) // _COUNTED_SIDE), :: -(-values.shape[1] // _COUNTED_SIDE)]
    colours = np.unique(grid.astype(np.int64) @ (256 ** np.arange(grid.shape[2])))
    return "few colours" if len(colours) <= _FEW_COLOURS else None


def check_declared(store: JoinedStore, name: str, declared: Mapping[str, bool]) -> None:
    """Refuse to guess at pictures that could be masks."""
    if name not in declared and not holds_labels(name) and (sign := mask_likeness(store, name)):
        raise UsageError(
            f"{store.columns[name].placement.parts[0].name}: the pictures of {name!r} have {sign}, "
            f"so they could be masks. Give masks={{{name!r}: True}} if they hold class ids, which "
            f"are never blended, or masks={{{name!r}: False}} to resize them as RGB pictures."
        )


def decoded(
    records: ColumnRecords, number: int, declared: Mapping[str, bool], *, must_tell: bool
) -> dict[str, Array | list[Array]]:
    """All of one record's arrays and pictures. Rows are stacked where their shapes agree.

    A picture that could be a mask keeps its own values until it is declared to be none.
    """
    values = {}
    for name, column in records.columns.items():
        if column.kind == ARRAY and column.per_caption:
            values[name] = read_arrays(records.pieces(name, number))
        elif column.kind == ARRAY:
            values[name] = records.arrays(name, number)
        elif column.kind == PICTURE:
            is_mask = holds_labels(name, declared)
            picture = records.picture(name, number, is_mask=is_mask, must_tell=must_tell)
            with records.decoding(name, number):
                pixels = (mask_values if is_mask else decode)(picture)
                if not is_mask and name not in declared and _could_be_masks(records, name):
                    # Grey has its own values in each channel of RGB.
                    own = mask_values(picture)
                    pixels = pixels if (np.atleast_3d(own)[..., :1] == pixels).all() else own
            values[name] = Array(pixels, pixels.dtype.name)
    return values


def _could_be_masks(records: ColumnRecords, name: str) -> bool:
    assert isinstance(records.store, JoinedStore)
    return mask_likeness(records.store, name) is not None
