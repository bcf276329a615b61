"""`to_tensorflow`: a `Loader` as a `tf.data.Dataset`."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from captiondb.columns.joined import Column, columns_of
from captiondb.errors import UsageError
from captiondb.pipeline.columns import FLIPPED
from captiondb.runtime.arguments import check_int
from captiondb.runtime.environment import require
from captiondb.store.format import JSON, PICTURE, common_type
from captiondb.training.collate import TOKEN_FIELDS
from captiondb.training.dataset import CaptionDataset
from captiondb.training.loader import Loader
from captiondb.training.ranks import Ranks
from captiondb.training.samples import Feed


def to_tensorflow(
    dataset: CaptionDataset,
    batch_size: int,
    *,
    epochs: int | None = 1,
    num_workers: int | None = None,
    prefetch: int | None = None,
    drop_last: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
) -> Any:
    """Return `Loader`'s batches as a `tf.data.Dataset`, with images channels last.

    Args:
        dataset: The passes start at its epoch.
        batch_size: The batch axis is static if all batches are full, which `drop_last` ensures.
        epochs: How many make one pass, or None to go on for ever. With 1, each pass is a new
            epoch, as Keras's `fit(epochs=...)` needs. Otherwise every pass is the same.
        num_workers: As `Loader` takes it.
        prefetch: The batches to make ahead. By default, TensorFlow tunes it.
        drop_last: Drop a short last batch.
        rank: Which share of the data to give.
        world_size: The number of shares.
    """
    tf = require("tensorflow", "tensorflow")
    epochs = None if epochs is None else check_int("epochs", epochs, 1)
    prefetch = tf.data.AUTOTUNE if prefetch is None else check_int("prefetch", prefetch, 0)
    options = {"num_workers": num_workers, "rank": rank, "world_size": world_size}
    passes = _Passes(dataset, batch_size, epochs, drop_last=drop_last, **options)
    loader, feed = passes.loader(), dataset.__captiondb_feed__()
    recipe = feed.maker.recipe
    if recipe.image_processor is not None:
        raise UsageError(
            "to_tensorflow cannot tell the shapes of an image_processor's batches. Give the "
            "dataset a crop, or use Loader(..., output='numpy')."
        )
    if not len(loader):
        raise UsageError(f"{len(dataset)} records make no batch of {batch_size}")

    global_size = batch_size * Ranks(rank, world_size, None).share()[1]
    full = drop_last or (recipe.buckets is None and len(dataset) % global_size == 0)
    one_size = all(crop.one_size for crop in recipe.views.values())
    columns = _stored_columns(feed)
    first = next(
        iter(Loader(dataset, 1, num_workers=0, output="numpy", rank=rank, world_size=world_size))
    )
    example = _with_columns(tf, first, columns)
    rows = batch_size if full else None
    signature = tf.nest.map_structure(lambda value: _spec(tf, value, rows, one_size), example)
    for name in columns.keys() & (signature if isinstance(signature, dict) else ()):
        signature[name] = _column_spec(tf, example[name], rows, columns[name])
    if isinstance(signature, dict) and feed.maker.pads_to_longest:
        signature |= {name: _of_any_length(tf, signature[name]) for name in TOKEN_FIELDS}

    def channels_last(*parts: Any) -> Any:
        """TensorFlow does this without the GIL. It spreads a tuple over the arguments."""
        batch = parts if isinstance(example, tuple) else parts[0]
        turned = tf.nest.map_structure(
            lambda value: tf.transpose(value, (0, 2, 3, 1)) if _is_planar(value) else value, batch
        )
        if isinstance(batch, dict):
            turned |= {name: batch[name] for name in columns if name in batch}
        return turned

    result = tf.data.Dataset.from_generator(
        lambda: (_with_columns(tf, batch, columns) for batch in passes.batches()),
        output_signature=signature,
    ).map(channels_last)
    if epochs is None:
        result = result.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    elif recipe.buckets is None or not feed.population.varies:
        # A mix or a weighted view fills its buckets differently in each epoch.
        result = result.apply(tf.data.experimental.assert_cardinality(epochs * len(loader)))
    return result.prefetch(prefetch) if prefetch else result


class _Passes:
    """Gives each of TensorFlow's iterators a loader of its own, and its epochs."""

    def __init__(
        self, dataset: CaptionDataset, batch_size: int, epochs: int | None, **options: Any
    ) -> None:
        self.loader = partial(Loader, dataset, batch_size, output="numpy", **options)
        self._epochs, self._shared = epochs, dataset.__captiondb_epoch__()
        self._followed_calls, self._passes = 0, count()  # of and since the dataset's `set_epoch`
        self._numbers = count()
        self._running: set[int] = set()  # the numbers of the passes under way

    def batches(self) -> Iterator[Any]:
        loader = self.loader()
        if self._epochs != 1:
            for _ in count() if self._epochs is None else range(self._epochs):
                yield from loader
            return
        state = self._shared.state
        if state.own_calls != self._followed_calls:
            self._followed_calls, self._passes = state.own_calls, count()
        loader.set_epoch(state.own_epoch + next(self._passes))
        self._running.add(number := next(self._numbers))
        try:
            for batch in loader:
                # Only the older pass fails, so one that was left after a peek harms nobody.
                if max(self._running) > number:
                    raise UsageError(
                        "Two passes over one to_tensorflow dataset run at once, and are different "
                        "epochs. To pair images with labels, use one map and not a zip of two. To "
                        "look at batches during a pass, call to_tensorflow again."
                    )
                yield batch
        finally:
            self._running.discard(number)


def _stored_columns(feed: Feed) -> dict[str, list[Column]]:
    """The included arrays and JSON, as each reader has them. Their axes stay as they are."""
    joined = [columns_of(store) for store in feed.population.stores]
    return {
        name: [own[one] for own in joined for one in (name, name + FLIPPED) if one in own]
        for name in feed.maker.joined
        if joined[0][name].kind != PICTURE
    }


def _with_columns(tf: Any, batch: Any, columns: dict[str, list[Column]]) -> Any:
    """JSON that is not numbers throughout, or text throughout, comes as JSON text."""
    for name in columns.keys() & (batch if isinstance(batch, dict) else ()):
        values, types = batch[name], _types(columns[name])
        if columns[name][0].kind == JSON and not columns[name][0].per_caption:
            if types == {"int", "float"}:
                batch[name] = np.asarray(values, np.float64)
            elif types not in ({"int"}, {"float"}, {"bool"}, {"str"}):
                listed = values if isinstance(values, list) else values.tolist()
                batch[name] = list(map(json.dumps, listed))
        elif isinstance(values, list) and isinstance(values[0], np.ndarray):
            raise UsageError(
                f"{name} has several shapes in one batch, which make no tensor. Give the dataset "
                "the AspectBuckets that it was made with, or store it padded."
            )
        elif isinstance(values, list) and not all(isinstance(one, str) for one in values):
            batch[name] = list(map(json.dumps, values))
    return _for_tensorflow(tf, batch)


def _types(columns: list[Column]) -> set[str]:
    return {one for column in columns for one in column.type.split(" | ")}


def _column_spec(tf: Any, value: Any, batch_size: int | None, columns: list[Column]) -> Any:
    """A side is static if the files' headers show that it never differs."""
    sides = common_type(_types(columns)).partition("[")[2][:-1].split(",")
    shape = [batch_size] + [None] * (value.ndim - 1)
    if len(sides) < len(shape) and all(re.fullmatch(r"\d+|\*", side) for side in sides):
        for axis in range(-len(sides), 0):
            shape[axis] = None if sides[axis] == "*" else value.shape[axis]
    return tf.TensorSpec(shape, tf.string if value.dtype == object else value.dtype)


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
