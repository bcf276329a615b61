"""A reader's conversations as a Hugging Face dataset, which reads a record when it is asked for.

Its Arrow table holds only references, such as `{"captiondb.messages": [7, ...]}`, which its
transform looks up. Each names its own column, so that `map` and `rename_column` keep working.
"""

import copy
import io
import uuid
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64_hexdigest

from captiondb.errors import UsageError
from captiondb.images.decode import decode
from captiondb.runtime.environment import require
from captiondb.runtime.messages import progress_bar
from captiondb.sampling.overrides import Overridden
from captiondb.sampling.selection import HasSelection, Selection, array_hash, ranges
from captiondb.store import conversations
from captiondb.store.base import Record, Store

_COLUMNS = ("image_id", "images", "messages", "captions")
_PREFIX = "captiondb."


def to_huggingface(reader: HasSelection, *, prompt: str = conversations.PROMPT) -> Any:
    """Return a `datasets.Dataset` with a row for each conversation, in the order of `records()`.

    Its columns are `image_id`, `images` (PIL images, one for each that the messages show),
    `messages`, `captions`, and `tools` if any conversation has some. A record with only captions
    is one row, whose answer is its first caption. `reader.pairs()` gives a row for each of them.

    Args:
        reader: An `LmdbReader`, or a view of one.
        prompt: The question for a caption that has no `prompt` field.
    """
    if not isinstance(reader, HasSelection):
        raise TypeError(f"reader must be an LmdbReader, not {reader!r:.80}")
    if not isinstance(prompt, str):
        raise TypeError(f"prompt must be a str, not {prompt!r:.80}")
    _, arrow = require("datasets", "datasets"), require("pyarrow", "datasets")
    from captiondb.exports.huggingface_class import NO_FILE, RecordDataset

    rows = _Rows(copy.copy(reader), prompt)
    # Arrow cannot order lists, so `sort` fails, where it would otherwise sort by the row's number.
    count = len(rows.positions)
    pairs = np.column_stack([np.arange(count), np.full(count, rows.mark)])
    parts = arrow.FixedSizeListArray.from_arrays(pairs.ravel(), 2), arrow.repeat({}, count)
    table = arrow.table(
        {
            name: arrow.StructArray.from_arrays(parts, [_PREFIX + name, NO_FILE])
            for name in rows.columns
        }
    )
    dataset = RecordDataset(table, fingerprint=rows.fingerprint)
    dataset.set_transform(rows)
    dataset._fingerprint = rows.fingerprint  # `set_transform` has mixed in the reader's pickle.
    return dataset


class _Rows:
    """The dataset's transform. A row is a record's position, and a conversation's number in it."""

    def __init__(self, reader: Any, prompt: str) -> None:
        population = reader.__captiondb_population__()
        if population.varies:
            raise UsageError(
                "A Hugging Face dataset is the same in every epoch, and a weighted view is not. "
                "For the draws of one epoch, use to_huggingface(view[:])."
            )
        selection = population.selection
        counts, has_tools = _counts(selection)
        self._reader, self._prompt = reader, prompt
        self.columns = (*_COLUMNS, "tools") if has_tools else _COLUMNS
        self.positions = np.repeat(selection.positions(), counts)
        self._numbers = ranges(np.zeros_like(counts), counts)
        # Nothing tells when a subclass's own `__getitem__` has changed.
        salt = uuid.uuid4().hex if isinstance(selection, Overridden) else ""
        content = selection.store.fingerprint, array_hash(self.positions), prompt, salt
        self.fingerprint = xxh3_64_hexdigest(ascii(content).encode())
        self.mark = int(self.fingerprint[:12], 16)  # in each reference

    def __deepcopy__(self, memo: Any) -> "_Rows":
        """`datasets` copies its transform for each new dataset. This one never changes."""
        return self

    def __call__(self, batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        store = self._reader.__captiondb_population__().selection.store
        wanted = [[self._reference(cell) for cell in cells] for cells in batch.values()]
        found = [reference for references in wanted for reference in references if reference]
        positions = sorted({int(self.positions[row]) for _, row in found})
        records = dict(zip(positions, store.records(positions) if found else [], strict=True))
        shown = sorted({int(self.positions[row]) for name, row in found if name == "images"})
        value = partial(self._value, records, _pictures(store, shown))
        return {
            name: [
                value(*one) if one else _mapped(cell) for one, cell in zip(own, cells, strict=True)
            ]
            for (name, cells), own in zip(batch.items(), wanted, strict=True)
        }

    def _value(
        self, records: dict[int, Record], pictures: dict[int, Image.Image], name: str, row: int
    ) -> Any:
        position, number = int(self.positions[row]), int(self._numbers[row])
        record = records[position]
        if name in ("image_id", "captions"):
            return copy.copy(getattr(record, name))
        if not (found := record.conversations):
            first = 0 if record.captions else -1
            messages = conversations.for_caption(record.captions, record.extra, first, self._prompt)
        else:
            messages = conversations.for_template(found[number])
        if name == "tools":
            return conversations.tools_of(record.extra, number) if found else None
        if name == "images":
            return [pictures[position]] * conversations.image_count(messages)
        return messages

    def _reference(self, cell: Any) -> tuple[str, int] | None:
        """Its column and row. None for a value that `map` has put there."""
        key = (
            next((key for key in cell if key.startswith(_PREFIX)), "")
            if isinstance(cell, dict)
            else ""
        )
        if key and cell[key][1] != self.mark:
            raise UsageError(
                "This dataset holds rows of another to_huggingface, which it cannot read. Join the "
                "files with `captiondb merge`, and call to_huggingface on that."
            )
        return (key.removeprefix(_PREFIX), cell[key][0]) if key else None


def _mapped(cell: Any) -> Any:
    """What `map` has put in the table. It stores pictures as files, which it does not decode."""
    if isinstance(cell, list):
        return [*map(_mapped, cell)]
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"} and cell["bytes"]:
        return Image.open(io.BytesIO(cell["bytes"]))
    return cell


def _pictures(store: Store, positions: list[int]) -> dict[int, Image.Image]:
    pictures = {}
    for header, image in store.with_images(positions) if positions else ():
        with store.decoding(header):
            pictures[header.position] = Image.fromarray(decode(image))
    return pictures


def _counts(selection: Selection) -> tuple[Any, bool]:
    """Each record's number of rows, and whether any conversation has tools."""
    counts, has_tools = np.ones(selection.count, np.int64), False
    if conversations.may_be_in(selection.store):
        with progress_bar(
            "Counting conversations", selection.count, selection.records()
        ) as records:
            for row, record in enumerate(records):
                numbers = range(len(record.conversations))
                counts[row] = len(numbers) or 1
                has_tools |= any(conversations.tools_of(record.extra, n) for n in numbers)
    return counts, has_tools
