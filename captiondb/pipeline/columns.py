"""The joined columns of a batch: arrays as they are stored, and pictures cut as the image is."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import BadImage, CaptionDBError, UsageError
from captiondb.images.encoded import Blobs, Encoded, Pixels
from captiondb.images.masks import mask_values, names_a_mask, nearest
from captiondb.images.region import Facts
from captiondb.images.resize import HIGH, LOW, Window
from captiondb.pipeline.crops import Crop
from captiondb.sampling.column_values import (
    ColumnRecords,
    Located,
    decoding,
    read_arrays,
    read_pictures,
)
from captiondb.sampling.joined import Column, JoinedStore, columns_of
from captiondb.sampling.order import Indices, RandomKeys
from captiondb.store.base import Head, Store
from captiondb.store.columns import CAPTIONS, JSON, PICTURE, Array

FLIPPED = "_flipped"


class JsonValues(NamedTuple):
    """A JSON column's value for each sample."""

    values: list[Any]


BatchColumn = Array | list[Array] | list[list[Array] | Array] | JsonValues


class Framing(Protocol):
    """What a crop shows of each image of a batch."""

    sizes: Indices
    targets: Indices
    windows: Window
    flipped: NDArray[np.bool_]

    def render(self, start: int, stop: int, images: Blobs) -> None: ...

    def pixels(self) -> Pixels | list[Pixels]: ...


class Following(Crop):
    """The windows that `crop` chose in a batch's images, in proportion in other pictures."""

    def __init__(self, crop: Crop, first: Framing) -> None:
        super().__init__(crop.interpolation)
        self.exact, self.fill, self._first = crop.exact, crop.fill, first

    def targets(self, sizes: Indices) -> Indices:
        return self._first.targets

    def windows(self, sizes: Indices, keys: RandomKeys | None = None) -> Window:
        windows = self._first.windows * (sizes / self._first.sizes)[..., None]
        windows[..., LOW] = np.floor(windows[..., LOW] + 1e-9)
        windows[..., HIGH] = np.ceil(windows[..., HIGH] - 1e-9).clip(max=sizes)
        return windows


def included_columns(stores: Sequence[Store], names: Sequence[str]) -> dict[str, Column]:
    """Those of these names that are joined columns, which they must then be of every store."""
    joined, found = list(map(columns_of, stores)), {}
    for name in names:
        if not any(name in columns for columns in joined):
            continue
        if name == CAPTIONS:
            raise UsageError("joined captions are the samples' own: drop them from include")
        alike = [(store, own.get(name)) for store, own in zip(stores, joined, strict=True)]
        found[name] = first = next(column for _, column in alike if column)
        for store, column in alike + [
            (store, own[name + FLIPPED])
            for store, own in zip(stores, joined, strict=True)
            if name + FLIPPED in own
        ]:
            if not column or (column.kind, column.per_caption) != (first.kind, first.per_caption):
                raise CaptionDBError(
                    f"{store.name} lacks {name}, or has it or {name + FLIPPED} as another kind of "
                    "column. Join the same kinds of column to every reader."
                )
    return found


class BatchColumns:
    """Arrays and JSON are read at once. Pictures are drawn by `render`, as images are.

    `caption_numbers` are the chosen captions, or None if samples have them all.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        sources: list[int],
        heads: list[Head],
        first: Framing,
        caption_numbers: list[int] | None,
    ) -> None:
        self._first, self._chosen = first, caption_numbers
        self._flipped: list[bool] = first.flipped.tolist()
        own: dict[int, list[Head]] = defaultdict(list)
        numbers = []
        for source, head in zip(sources, heads, strict=True):
            numbers.append(len(own[source]))
            own[source].append(head)
        records = {source: ColumnRecords(stores[source], part) for source, part in own.items()}
        self._samples = [(records[source], n) for source, n in zip(sources, numbers, strict=True)]
        self._values: dict[str, BatchColumn] = {}
        self._pictures: dict[str, _Pictures | _Masks] = {}

    def caption_indices(self) -> Indices:
        """Each chosen caption's number in its record, before any view left others out."""
        assert self._chosen is not None
        indices = [
            records.caption_numbers[number][chosen] if chosen >= 0 else -1
            for (records, number), chosen in zip(self._samples, self._chosen, strict=True)
        ]
        return np.array(indices, np.int64)

    def read(
        self,
        column: Column,
        allocator: Callable[[int], Pixels],
        crop: Crop,
        framing: Callable[[Crop, Facts], Framing],
    ) -> None:
        name, mirrored = column.name, column.name + FLIPPED
        # A picture is flipped as it is drawn.
        names = [
            mirrored if flipped and column.kind != PICTURE and mirrored in records.columns else name
            for (records, _), flipped in zip(self._samples, self._flipped, strict=True)
        ]
        if column.kind == JSON:
            self._values[name] = JsonValues(self._json(names, column.per_caption))
            return
        pieces = [
            records.pieces(own, number)
            for (records, number), own in zip(self._samples, names, strict=True)
        ]
        if column.per_caption and self._chosen is None:
            self._values[name] = [read_arrays(own) for own in pieces]
            return
        located = self._of_chosen(name, pieces) if column.per_caption else [p for (p,) in pieces]
        if column.kind != PICTURE:
            self._values[name] = read_arrays(located, allocator)
            return
        pairs = zip(self._samples, located, strict=True)
        facts = Facts.of([records.aligned_form(number, one) for (records, number), one in pairs])
        following = Following(crop, self._first)
        if names_a_mask(name):
            self._pictures[name] = _Masks(located, facts, following, self._flipped)
        else:
            self._pictures[name] = _Pictures(located, framing(following, facts))

    def _json(self, names: list[str], per_caption: bool) -> list[Any]:
        read, values = {}, []
        for (records, number), name in zip(self._samples, names, strict=True):
            if (records, name) not in read:
                assert isinstance(records.store, JoinedStore)
                read[records, name] = records.store.json_values([name], records.heads)
            value = read[records, name][number][name]
            values.append(records.of_captions(name, number, value) if per_caption else value)
        chooses = per_caption and self._chosen is not None
        return self._of_chosen(names[0], values) if chooses else values

    def _of_chosen(self, name: str, rows: list[list[Any]]) -> list[Any]:
        assert self._chosen is not None
        if min(self._chosen) < 0:
            records, number = self._samples[self._chosen.index(-1)]
            raise CaptionDBError(
                f"{records.store.name}: image_id {records.heads[number].image_id!r} has no "
                f"caption, and so no row of {name}. Use reader.filter(lambda r: r.captions)."
            )
        return [own[chosen] for own, chosen in zip(rows, self._chosen, strict=True)]

    @property
    def has_pictures(self) -> bool:
        return bool(self._pictures)

    def render(self, start: int, stop: int) -> None:
        for pictures in self._pictures.values():
            pictures.render(start, stop)

    def values(self) -> dict[str, BatchColumn]:
        """Once all is rendered."""
        return self._values | {name: own.values() for name, own in self._pictures.items()}


class _Pictures:
    """Resized with the image's filter."""

    def __init__(self, located: list[Located], framing: Framing) -> None:
        self._located, self._framing = located, framing

    def render(self, start: int, stop: int) -> None:
        try:
            self._framing.render(start, stop, read_pictures(self._located[start:stop]))
        except BadImage:
            for number in range(start, stop):  # to find out which
                with decoding(self._located[number]):
                    one = read_pictures([self._located[number]])
                    self._framing.render(number, number + 1, one)

    def values(self) -> BatchColumn:
        pixels = self._framing.pixels()
        if isinstance(pixels, list):
            return [Array(one, "uint8") for one in pixels]
        return Array(pixels, "uint8")


class _Masks:
    """Resized by taking the nearest value."""

    def __init__(
        self, located: list[Located], facts: Facts, following: Following, flipped: list[bool]
    ) -> None:
        self._located, self._forms, self._flipped = located, facts.forms, flipped
        self._windows = following.windows(facts.sizes)
        self._targets = following.targets(facts.sizes).tolist()
        self._masks: list[Any] = [None] * len(located)

    def render(self, start: int, stop: int) -> None:
        for number, data in enumerate(read_pictures(self._located[start:stop]).views(), start):
            with decoding(self._located[number]):
                values = mask_values(Encoded(self._forms[number], data))
            window, target = self._windows[number], self._targets[number]
            self._masks[number] = nearest(values, window, target, self._flipped[number])

    def values(self) -> BatchColumn:
        if len({(mask.dtype, mask.shape) for mask in self._masks}) == 1:
            return Array(np.stack(self._masks), self._masks[0].dtype.name)
        return [Array(mask, mask.dtype.name) for mask in self._masks]
