"""`to_tensorflow`: a `Loader` as a `tf.data.Dataset`."""

import json
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np

from captiondb.arguments import check_int
from captiondb.augment.crops import AspectBuckets, Whole
from captiondb.extras import require
from captiondb.reader import LmdbReader
from captiondb.training.collate import TOKEN_FIELDS
from captiondb.training.dataset import CaptionDataset
from captiondb.training.loader import Loader


def to_tensorflow(
    dataset: CaptionDataset,
    batch_size: int,
    *,
    epochs: int | None = 1,
    num_workers: int | None = None,
    prefetch: int | None = None,
    drop_last: bool = False,
) -> Any:
    """`Loader`'s batches, with images channels last. `epochs=None` repeats for ever.

    Each pass goes on to new epochs, as Keras's `fit(epochs=...)` needs. The batch axis is static if
    all batches are full, which `drop_last` ensures. `prefetch` is in batches, and tuned by default.
    """
    tf = require("tensorflow", "tensorflow")
    epochs = None if epochs is None else check_int("epochs", epochs, 1)
    prefetch = tf.data.AUTOTUNE if prefetch is None else check_int("prefetch", prefetch, 0)
    loader = Loader(
        dataset, batch_size, num_workers=num_workers, drop_last=drop_last, output="numpy"
    )
    if not len(loader):
        raise ValueError(f"{len(dataset)} records make no batch of {batch_size}")

    def batches() -> Iterator[Any]:
        for _ in count() if epochs is None else range(epochs):
            for batch in loader:
                yield _for_tensorflow(tf, batch)

    recipe = dataset._recipe
    world_size = loader._schedule.ranks()[1]
    full = drop_last or (recipe.buckets is None and len(dataset) % (batch_size * world_size) == 0)
    example = _for_tensorflow(tf, next(iter(Loader(dataset, 1, num_workers=0, output="numpy"))))
    signature = tf.nest.map_structure(
        lambda value: _spec(tf, value, batch_size if full else None), example
    )
    views = [
        name for name in recipe.views if isinstance(example, dict) and _is_planar(example.get(name))
    ]
    for name in views:
        if isinstance(recipe.views[name], AspectBuckets | Whole):
            spec = signature[name]
            signature[name] = tf.TensorSpec((*spec.shape[:2], None, None), spec.dtype)

    result = tf.data.Dataset.from_generator(batches, output_signature=signature)
    if views:  # TensorFlow does this without the GIL.
        result = result.map(
            lambda b: b | {name: tf.transpose(b[name], (0, 2, 3, 1)) for name in views}
        )
    if epochs is None:
        result = result.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    elif recipe.buckets is None or isinstance(dataset.reader, LmdbReader):
        # A mix fills its buckets differently in each epoch.
        result = result.apply(tf.data.experimental.assert_cardinality(epochs * len(loader)))
    return result.prefetch(prefetch) if prefetch else result


def _is_planar(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 4 and value.shape[1] in (1, 3)


def _for_tensorflow(tf: Any, value: Any, name: str | None = None) -> Any:
    """Lists become tensors: of text, of each `extra`'s JSON, or ragged for all captions."""
    if isinstance(value, Mapping):
        return {key: _for_tensorflow(tf, item, key) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if name == "extra":
        value = [json.dumps(fields) for fields in value]
    if all(isinstance(item, str) for item in value):
        return np.array([text.encode("utf-8", "replace") for text in value], object)
    if name == "caption":
        texts = _for_tensorflow(tf, [text for captions in value for text in captions])
        return tf.RaggedTensor.from_row_lengths(
            tf.constant(texts, tf.string), list(map(len, value))
        )
    if name in TOKEN_FIELDS:
        return tf.RaggedTensor.from_row_lengths(np.concatenate(value), list(map(len, value)))
    return tuple(_for_tensorflow(tf, item) for item in value)


def _spec(tf: Any, value: Any, batch_size: int | None) -> Any:
    shape = (batch_size, *value.shape[1:])
    if isinstance(value, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, value.dtype, ragged_rank=1)
    return tf.TensorSpec(shape, tf.string if value.dtype == object else value.dtype)
