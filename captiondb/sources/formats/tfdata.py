"""TensorFlow's `tf.data.Dataset`, and so TFDS."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.tables.fields import captions_of

# TFDS names the fields of an image like paths.
_RENAMED = {"image/id": "image_id", "image/filename": "file_name"}


def is_dataset(source: Any) -> bool:
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow is not None and isinstance(source, tensorflow.data.Dataset)


class Elements:
    """A dataset's elements as the tuples or dicts that any Python source gives."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._count = dataset, int(dataset.cardinality())
        if self._count == sys.modules["tensorflow"].data.INFINITE_CARDINALITY:
            raise CaptionDBError("The tf.data.Dataset never ends. Pack it before its repeat().")

    def __len__(self) -> int:
        if self._count < 0:
            raise TypeError("the length is unknown")
        return self._count

    def __iter__(self) -> Iterator[Any]:
        for element in self._dataset:
            value = _plain(element)
            if isinstance(value, dict):
                renamed = {old: new for old, new in _RENAMED.items() if new not in value}
                value = {renamed.get(name, name): item for name, item in value.items()}
                if isinstance(value.get("captions"), dict) and "text" in value["captions"]:
                    value["captions"], notes = captions_of(value["captions"])
                    value["extra"] = {"captions": notes} if any(notes) else None
            yield value


def _plain(value: Any) -> Any:
    """TensorFlow has one type for text and for encoded images: what is UTF-8 is taken for text."""
    if hasattr(value, "numpy"):
        value = value.to_list() if hasattr(value, "to_list") else value.numpy()
    if hasattr(value, "tolist") and not (value.dtype == "uint8" and value.ndim >= 2):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            return value
    return value
