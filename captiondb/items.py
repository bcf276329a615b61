"""A reader's items, and the batches that PyTorch's default collate makes of them."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from captiondb.columns.format import Array
from captiondb.images.decode import decode
from captiondb.images.encoded import Pixels
from captiondb.store.base import ImageId, Store

ReaderItem = tuple[ImageId, Pixels, list[str]]


class Item(tuple[Any, ...]):
    """An ordinary tuple, but for its batches: images of several sizes stay a list."""

    __slots__ = ()


def read_item(store: Store, position: int) -> ReaderItem:
    header = store.header(position)
    with store.decoding(header):
        item = Item((header.image_id, decode(store.image(header)), header.captions))
    return cast(ReaderItem, item)


def as_item(value: Any) -> Any:
    """What a subclass gives is an `Item` too, if it has that form."""
    is_like = type(value) is tuple and len(value) == 3 and isinstance(value[2], list)
    return Item(value) if is_like and isinstance(value[1], np.ndarray | torch.Tensor) else value


def as_tensor(array: Array) -> torch.Tensor:
    tensor = torch.from_numpy(array.bits)
    return tensor if array.is_numpy else tensor.view(getattr(torch, array.type))


def as_array(value: Array | list[Array]) -> Any:
    if isinstance(value, list):
        return list(map(as_array, value))
    return value.bits if value.is_numpy else as_tensor(value)


def _collate_items(items: Sequence[ReaderItem], **_: Any) -> tuple[Any, Any, list[list[str]]]:
    ids, images, captions = map(list, zip(*items, strict=True))
    are_numbers = all(isinstance(image_id, int) for image_id in ids)
    tensors = [torch.as_tensor(image) for image in images]
    have_one_size = len({image.shape for image in tensors}) == 1
    return (
        default_collate(ids) if are_numbers else ids,
        default_collate(tensors) if have_one_size else tensors,
        captions,
    )


# This is the way to extend the default collate that its documentation gives.
default_collate_fn_map[Item] = _collate_items
