"""`to_tensorflow`: a `Loader` as a `tf.data.Dataset`."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from loguru import logger

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_int
from captiondb.runtime.extras import require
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

    It starts at the dataset's epoch. With `epochs=1`, each pass is a new epoch, as Keras's
    `fit(epochs=...)` needs; otherwise every pass is the same. The batch axis is static if all
    batches are full, which `drop_last` ensures. `prefetch` is in batches, and tuned by default.
    """
    tf = require("tensorflow", "tensorflow")
    epochs = None if epochs is None else check_int("epochs", epochs, 1)
    prefetch = tf.data.AUTOTUNE if prefetch is None else check_int("prefetch", prefetch, 0)
    passes = _Passes(dataset, batch_size, epochs, num_workers=num_workers, drop_last=drop_last)
    loader, recipe = passes.loader(), dataset._recipe
    if not len(loader):
        raise UsageError(f"{len(dataset)} records make no batch of {batch_size}")

    global_size = batch_size * loader._schedule.ranks()[1]
    full = drop_last or (recipe.buckets is None and len(dataset) % global_size == 0)
    one_size = all(crop.one_size for crop in recipe.views.values())
    example = _for_tensorflow(tf, next(iter(Loader(dataset, 1, num_workers=0, output="numpy"))))
    signature = tf.nest.map_structure(
        lambda value: _spec(tf, value, batch_size if full else None, one_size), example
    )
    if isinstance(signature, dict) and dataset._tokenizer and dataset._tokenizer.to_longest:
        signature |= {name: _of_any_length(tf, signature[name]) for name in TOKEN_FIELDS}

    def channels_last(*parts: Any) -> Any:
        """TensorFlow does this without the GIL. It spreads a tuple over the arguments."""
        return tf.nest.map_structure(
            lambda value: tf.transpose(value, (0, 2, 3, 1)) if _is_planar(value) else value,
            parts if isinstance(example, tuple) else parts[0],
        )

    result = tf.data.Dataset.from_generator(
        lambda: (_for_tensorflow(tf, batch) for batch in passes.batches()),
        output_signature=signature,
    ).map(channels_last)
    if epochs is None:
        result = result.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    elif recipe.buckets is None or not dataset._population().varies:
        # A mix or a weighted view fills its buckets differently in each epoch.
        result = result.apply(tf.data.experimental.assert_cardinality(epochs * len(loader)))
    return result.prefetch(prefetch) if prefetch else result


class _Passes:
    """Gives each of TensorFlow's iterators a loader of its own, and its epochs."""

    def __init__(
        self, dataset: CaptionDataset, batch_size: int, epochs: int | None, **options: Any
    ) -> None:
        self.loader = partial(Loader, dataset, batch_size, output="numpy", **options)
        self._epochs, self._first = epochs, dataset.reader.__captiondb_epoch__().epoch or 0
        self._next, self._running = count(self._first), 0

    def batches(self) -> Iterator[Any]:
        loader = self.loader()
        loader.set_epoch(next(self._next) if self._epochs == 1 else self._first)
        if self._running and self._epochs == 1:
            logger.warning(
                "Two passes over one to_tensorflow dataset run at once, and are different epochs. "
                "To pair images with labels, use one map rather than a zip of two."
            )
        self._running += 1
        try:
            for _ in count() if self._epochs is None else range(self._epochs):
                yield from loader
        finally:
            self._running -= 1


def _is_planar(value: Any) -> bool:
    """Whether it is a batch of images, channels first."""
    return len(value.shape) == 4 and value.shape[1] in (1, 3)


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


def _spec(tf: Any, value: Any, batch_size: int | None, one_size: bool) -> Any:
    shape = (batch_size, *value.shape[1:])
    if len(shape) == 4 and not one_size:
        shape = (
            (*shape[:2], None, None) if _is_planar(value) else (batch_size, None, None, shape[3])
        )
    if isinstance(value, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, value.dtype, ragged_rank=1)
    return tf.TensorSpec(shape, tf.string if value.dtype == object else value.dtype)


def _of_any_length(tf: Any, spec: Any) -> Any:
    shape = (*spec.shape[:-1], None)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, ragged_rank=1)
    return tf.TensorSpec(shape, spec.dtype)
