"""A record's joined arrays and pictures, as the page's JSON."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from captiondb.images.masks import names_a_mask
from captiondb.sampling.column_values import ColumnRecords
from captiondb.store.base import Head, Store
from captiondb.store.columns import PICTURE, Array
from captiondb.viewer.records import data_url, png

_SIDE = 640
_STEPS = np.array([97, 181, 53])  # Odd, so that each of 256 labels gets a colour of its own.


def joined_columns(store: Store, head: Head) -> list[dict[str, Any]]:
    """Each has its `name` and a `text`, and a picture also has a preview."""
    records, shown = ColumnRecords(store, [head]), []
    for name, value in records.decoded(0).items():
        rows = value if isinstance(value, list) else [value]
        shown.append({"name": name, "text": "; ".join(map(_summary, rows)) or "no rows"})
        if records.columns[name].kind == PICTURE:
            shown[-1]["picture"] = _preview(rows[0].bits, names_a_mask(name))
    return shown


def _summary(array: Array) -> str:
    text, values = f"{array.type}[{', '.join(map(str, array.bits.shape))}]", array.widened()
    if values.dtype.kind == "c" or not values.size:
        return text
    finite = values[np.isfinite(values)].astype(np.float64)
    if finite.size:
        text += f" from {finite.min():.4g} to {finite.max():.4g}, mean {finite.mean():.4g}"
    odd = values.size - finite.size
    return text + (f", {odd:,} not finite" if odd else "")


def _preview(pixels: NDArray[Any], is_mask: bool) -> str:
    """Labels that differ by 1 would look alike in grey."""
    if pixels.ndim == 2 or pixels.shape[2] != 3:
        labels = np.nan_to_num(np.atleast_3d(pixels)).astype(np.int64).sum(axis=2, keepdims=True)
        pixels = (labels * _STEPS).astype(np.uint8)
    picture = Image.fromarray(pixels)
    filters = Image.Resampling
    picture.thumbnail((_SIDE, _SIDE), filters.NEAREST if is_mask else filters.BILINEAR)
    return data_url("png", png(np.asarray(picture)))
