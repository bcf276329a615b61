"""The two ways from a rendered batch to tensors, at once or by its rows, which give the same."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from captiondb.columns.format import Array
from captiondb.errors import UsageError, naming
from captiondb.items import as_tensor
from captiondb.pipeline.columns import BatchColumn, JsonValues, exact_array
from captiondb.pipeline.plan import BatchPlan
from captiondb.pipeline.processors import ImageProcessor
from captiondb.pipeline.render import Batch
from captiondb.pipeline.tokens import Tokenizer
from captiondb.sampling.epochs import Turn
from captiondb.training.worker_memory import rejoined

Collate = Callable[[Sequence[Any]], Any]

TOKEN_FIELDS = ("input_ids", "attention_mask")


class Captions(list[str]):
    """A record's captions, which the default collate does not transpose, wherever they are put."""

    __slots__ = ()


class Marked(dict[str, Any]):
    """A sample that tells the default collate how to make a batch of its like."""

    collate_fn: Collate


def marked(sample: Any, collate_fn: Collate) -> Any:
    if type(sample) is dict:
        sample = Marked(sample)
        sample.collate_fn = collate_fn
    return sample


def batch_tokens(plan: BatchPlan, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The fields that the tokenizer adds, if there is one."""
    if tokenizer is None:
        return {}
    try:
        return token_columns(tokenizer, plan.fields["caption"])
    except Exception:
        for header, caption in zip(plan.headers, plan.fields["caption"], strict=True):
            try:  # one by one, to find out which
                token_columns(tokenizer, [caption])
            except Exception as error:
                raise naming(error, header.image_id) from error
        raise


def token_columns(tokenizer: Tokenizer, captions: list[Any]) -> dict[str, Any]:
    """For each sample's caption, or its list of captions."""
    if isinstance(captions[0], str):
        return dict(zip(TOKEN_FIELDS, tokenizer(captions), strict=True))
    columns = tokenizer([text for several in captions for text in several])
    counts = list(map(len, captions))
    each = ([part.clone() for part in torch.from_numpy(own).split(counts)] for own in columns)
    return dict(zip(TOKEN_FIELDS, each, strict=True))


def as_batch(batch: Batch, tokens: dict[str, Any]) -> Any:
    """`collate(rows(batch, tokens))`, without copying the pixels."""
    result, joined = image_fields(batch), batch.columns()
    for name, column in {**batch.plan.fields, **tokens}.items():
        result[name] = torch.from_numpy(column) if isinstance(column, np.ndarray) else column
    if isinstance(result["image_id"][0], int):
        result["image_id"] = torch.from_numpy(np.array(result["image_id"], np.int64))
    return result | {name: _as_column(column) for name, column in joined.items()}


def rows(batch: Batch, tokens: dict[str, Any]) -> list[dict[str, Any]]:
    """A dict for each sample."""
    columns = {}
    for name, column in {**batch.plan.fields, **tokens}.items():
        if isinstance(column, np.ndarray):
            column = column.tolist() if column.ndim == 1 else list(torch.from_numpy(column))
        elif name == "caption" and isinstance(column[0], list):
            column = list(map(Captions, column))
        columns[name] = column
    columns |= {name: _as_rows(column) for name, column in batch.columns().items()}
    pairs = zip(image_rows(batch), zip(*columns.values(), strict=True), strict=True)
    return [images | dict(zip(columns, row, strict=True)) for images, row in pairs]


def image_fields(batch: Batch) -> dict[str, Any]:
    """The views of the records' own images, or else what a compiled image processor gives."""
    if batch.processed is not None:
        return _as_outputs(batch.processed.outputs())
    images = batch.images()
    if any(isinstance(pixels, list) for pixels in images.values()):
        return dict(collate(image_rows(batch)))
    return {name: _as_column(pixels) for name, pixels in images.items()}


def image_rows(batch: Batch) -> list[dict[str, Any]]:
    """Those fields for each sample. An image processor that is not compiled is called here."""
    headers, view = batch.plan.headers, batch.plan.views.get("image")
    processor = view and view.processor
    if processor and batch.processed is not None:
        each = map(batch.processed.outputs_of, range(len(headers)))
        return [processor.sample(_as_outputs(outputs)) for outputs in each]
    samples: list[dict[str, Any]] = [{} for _ in headers]
    for name, pixels in batch.images().items():
        for sample, header, image in zip(samples, headers, _as_rows(pixels), strict=True):
            try:
                sample.update(processor.processed(image) if processor else {name: image})
            except Exception as error:
                raise naming(error, header.image_id) from error
    return samples


def _as_outputs(outputs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: as_tensor(one) if isinstance(one, Array) else one for name, one in outputs.items()
    }


def _as_rows(column: BatchColumn) -> list[Any]:
    """Each has a storage of its own, so that saving or sending one does not take the others."""
    if isinstance(column, JsonValues):
        return column.values
    if isinstance(column, Array) and column.is_numpy and column.bits.ndim > 1:
        return list(map(torch.from_numpy, column.bits))  # as below, in a third of the time
    return list(map(_tensors, column.rows() if isinstance(column, Array) else column))


def _as_column(column: BatchColumn) -> Any:
    """`_stacked(_as_rows(column))`, without a copy."""
    return as_tensor(column) if isinstance(column, Array) else _stacked(_as_rows(column))


def _tensors(arrays: Any) -> Any:
    return as_tensor(arrays) if isinstance(arrays, Array) else list(map(_tensors, arrays))


def _stacked(values: list[Any]) -> Any:
    """A tensor of numbers, or of tensors of one type and shape. Anything else stays a list."""
    kinds = set(map(type, values))
    if kinds == {torch.Tensor} and len({(one.dtype, one.shape) for one in values}) == 1:
        return torch.utils.data.default_collate(values)
    numbers = exact_array(values)
    return values if numbers is None else torch.from_numpy(numbers)


def collate(
    samples: Sequence[Any], joined: Collection[str] = (), processor: ImageProcessor | None = None
) -> Any:
    """PyTorch's default, except for what differs in length or keys from sample to sample."""
    first = samples[0]
    if not isinstance(first, Mapping):
        return default_collate(list(samples))
    ragged = ["extra"]
    if isinstance(first.get("caption"), list):
        ragged += ["caption", *TOKEN_FIELDS]
    batch = {} if processor is None else processor.collate(samples, rejoined)
    for name in first:
        if processor is not None and name in processor.fields:
            continue
        column = [sample[name] for sample in samples]
        if name in joined:
            batch[name] = _stacked(column)
            continue
        if name not in ragged and isinstance(column[0], torch.Tensor):
            _check_one_shape(name, column)
        is_kept = name in ragged and not isinstance(column[0], Captions)
        batch[name] = column if is_kept else default_collate(column)
    return batch if type(first) in (dict, Marked) else _same_kind(first, batch)


default_collate_fn_map[Captions] = lambda captions, **_: [list(own) for own in captions]
default_collate_fn_map[Marked] = lambda samples, **_: samples[0].collate_fn(samples)


def with_valid(sample: Any, turn: Turn) -> Any:
    """Keep `valid` in what the user's code has made of a sample, or padding would count twice."""
    if turn.valid is not None and isinstance(sample, MutableMapping):
        sample.setdefault("valid", turn.valid)
    elif turn.beside_padding and not any(_is_mark(one, turn) for one in leaves(sample)):
        raise UsageError(
            f"This loop's batches hold padding, and a {type(sample).__name__} has no place for "
            "`valid`, which marks it. Return a dict, pass sample['valid'] on, or give the loader "
            "drop_last=True."
        )
    return sample


def _is_mark(value: Any, turn: Turn) -> bool:
    is_flag = isinstance(value, bool | np.bool_) or getattr(value, "dtype", None) is torch.bool
    return np.array_equal(value, bool(turn.valid)) if is_flag else hasattr(value, "valid")


def leaves(value: Any) -> Iterator[Any]:
    """What nested dicts, lists and tuples hold."""
    if isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(part)
    else:
        yield value


def padded_alike(tokenizer: Tokenizer, samples: Sequence[Any]) -> list[Any]:
    """Samples that were tokenized one by one, padded to the longest of them."""
    if not all(isinstance(s, MutableMapping) and s.keys() >= {*TOKEN_FIELDS} for s in samples):
        return list(samples)
    length = max(sample["input_ids"].shape[-1] for sample in samples)
    padded = list(map(copy.copy, samples))
    for sample in padded:
        if sample["input_ids"].shape[-1] < length:
            ids, mask = (np.asarray(sample[name]) for name in TOKEN_FIELDS)
            longer = map(torch.from_numpy, tokenizer.lengthened(ids, mask, length))
            sample.update(zip(TOKEN_FIELDS, longer, strict=True))
    return padded


def collate_padded(tokenizer: Tokenizer, collate_fn: Collate, samples: Sequence[Any]) -> Any:
    return collate_fn(padded_alike(tokenizer, samples))


def _check_one_shape(name: str, tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.shape != tensors[0].shape:
            raise UsageError(
                f"{name!r} has the shapes {tuple(tensors[0].shape)} and {tuple(tensor.shape)} in "
                "one batch. Give the dataset a crop, or the loader a collate_fn; AspectBuckets "
                "needs Loader or dataset.batch_sampler."
            )


def _same_kind(sample: Any, batch: dict[str, Any]) -> Any:
    """Hugging Face's processors return mappings that have methods such as `to`."""
    try:
        return type(sample)(batch)
    except TypeError:
        return batch
