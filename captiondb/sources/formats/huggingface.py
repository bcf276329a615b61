"""Hugging Face datasets. Their images are taken as the bytes that they store."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from captiondb.sources import splits
from captiondb.sources.base import SourceOptions
from captiondb.sources.tables.records import InputTable
from captiondb.sources.tables.rows import InputRow

_KINDS = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
_BATCH = 32


def is_dataset(source: Any) -> bool:
    """The library is loaded already if it made the source. Users have modules of that name too."""
    kinds = (getattr(sys.modules.get("datasets"), name, None) for name in _KINDS)
    return any(
        isinstance(kind, type)
        and kind.__module__.endswith(("arrow_dataset", "iterable_dataset", "dataset_dict"))
        and isinstance(source, kind)
        for kind in kinds
    )


def table(source: Any, options: SourceOptions) -> InputTable:
    name = f"the {type(source).__name__}"
    if isinstance(source, dict):
        names = {str(split).lower(): split for split in source}
        wanted = splits.wanted_of(name, names, options.split) if options.split else set(names)
        if len(wanted) != 1:
            splits.refuse(name, options.split, map(str, source))
        source, options = source[names[wanted.pop()]], replace(options, split=None)
    elif options.split and splits.is_named(str(source.split), options.split):
        options = replace(options, split=None)
    count = getattr(source, "num_rows", None)
    return InputTable(name, "huggingface", _rows(source), options, count=count, has_schema=True)


def _rows(dataset: Any) -> Iterator[InputRow]:
    rows = dataset
    # Arrow's view skips decoding. It would also skip a transform that the user has set.
    if dataset.features is not None and getattr(dataset, "format", {}).get("type") != "custom":
        batches = dataset.with_format("arrow").iter(_BATCH)
        rows = (cells for batch in batches for cells in batch.to_pylist())
    for number, cells in enumerate(rows):
        yield f"row {number}", cells
