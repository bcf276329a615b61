"""A batch of samples: planned at once from the records' small parts, then drawn image by image."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import captiondb.store.read.batches  # noqa: F401  (compiled now, so that forked workers inherit it)
from captiondb.errors import BadImage
from captiondb.images.encoded import Blobs, Pixels
from captiondb.images.operations import program
from captiondb.images.region import Facts, Regions
from captiondb.images.resize import START, STEP
from captiondb.pipeline.captions import caption_numbers, choose_captions
from captiondb.pipeline.columns import BatchColumn, BatchColumns, included_columns
from captiondb.pipeline.crops import Crop, check_windows
from captiondb.pipeline.recipe import Recipe
from captiondb.pipeline.sides import swap_prompts
from captiondb.pipeline.steps import PixelStep, programs
from captiondb.sampling import order
from captiondb.sampling.joined import Column
from captiondb.sampling.order import Indices, RandomKeys
from captiondb.sampling.population import Draws, Population
from captiondb.store.base import Head, Store

Allocator = Callable[[int], Pixels]

# A part is what a thread takes at a time. Larger ones cost less Python and more memory.
PART_IMAGES, _PART_BYTES = 64, 28 << 20


def allocate(size: int) -> Pixels:
    return np.empty(size, np.uint8)


def _no_buffer(size: int) -> Pixels:
    return allocate(0)


class Levels(NamedTuple):
    """Normalisation as a table, by which a view is given in a wider type than bytes."""

    table: NDArray[Any]  # 3 x 256 integers, which hold the bits of what each level becomes
    allocator: Allocator


class _View:
    """One crop of a batch: its windows, flips and steps, and the buffer that its pixels go to."""

    def __init__(
        self,
        crop: Crop,
        flip: float,
        facts: Facts,
        keys: RandomKeys,
        allocator: Allocator,
        steps: Sequence[PixelStep] = (),
        levels: Levels | None = None,
    ) -> None:
        self.sizes = sizes = facts.sizes
        # The kernels take only these types, and a new crop may well give others.
        self.targets = np.ascontiguousarray(crop.targets(sizes), np.int64)
        self.windows = np.ascontiguousarray(crop.windows(sizes, keys), np.float64)
        check_windows(crop, sizes, self.windows)
        self.flipped = order.uniform(keys, "flip", 1)[:, 0] < flip
        self.regions = Regions(
            facts, self.windows, self.targets, self.flipped,
            interpolation=crop.interpolation, exact=crop.exact,
        )  # fmt: skip
        self.buffer = self._result = allocator(int(self.regions.ends[-1]))
        self._table = None if levels is None else levels.table
        if levels is not None:
            self._result = levels.allocator(len(self.buffer) * levels.table.itemsize)
        parts = ([self._margins(crop.fill)] if crop.fill else []) + programs(steps, keys)
        self._program = program.joined(parts, len(sizes)) if parts or levels else None

    def _margins(self, fill: Sequence[int]) -> program.Program:
        """The resizer repeats the image's edge beyond it, and this paints over that."""
        starts, steps = self.windows[..., START], self.windows[..., STEP]
        edges = np.stack([-starts / steps, (self.sizes - starts) / steps])
        edges[:, self.flipped, 1] = (self.targets - edges[::-1])[:, self.flipped, 1]
        colour = int.from_bytes(bytes(fill), "little")
        return program.instructions([program.FILL_ROWS, program.FILL_COLUMNS], *edges, colour)

    def render(self, start: int, stop: int, images: Blobs) -> None:
        self.regions.render(start, images, self.buffer)
        if self._program is not None:
            sizes, ends = self.targets[start:stop], self.regions.ends[start:stop]
            own = self._program[start:stop]
            program.run(own, self.buffer, sizes, ends, self._table, self._result)

    def pixels(self) -> Pixels | list[Pixels]:
        """One array for all, if they have one size."""
        sizes = self.targets.tolist()
        result = self.buffer if self._table is None else self._result.view(self._table.dtype)
        if sizes.count(sizes[0]) == len(sizes):
            return result.reshape(len(sizes), 3, *sizes[0])
        parts = np.split(result, self.regions.ends[:-1])
        return [part.reshape(3, *size) for part, size in zip(parts, sizes, strict=True)]

    def corners(self) -> Indices:
        """Where each crop starts in the image as resized and flipped, which is what SDXL takes."""
        starts, steps = self.windows[..., START], self.windows[..., STEP]
        corners = starts / steps
        mirrored = (self.sizes - starts) / steps - self.targets
        corners[self.flipped, 1] = mirrored[self.flipped, 1]
        return np.rint(corners).astype(np.int64).clip(0)  # Padding cuts nothing off.


class Samples:
    """A batch being made. Each sample depends on its record and its key, not on its neighbours.

    `fields` holds a column for everything but the joined `columns` and the pixels, which `render`
    puts in `images`.
    `randomness` is the epoch, a list of each sample's epoch, or else a random key for each.
    """

    def __init__(
        self,
        recipe: Recipe,
        population: Population,
        draws: Draws,
        randomness: int | list[int] | RandomKeys,
        allocator: Allocator = allocate,
        levels: Levels | None = None,
    ) -> None:
        self._stores, self._sources = population.stores, draws.sources.tolist()
        self.heads: list[Head] = _by_store(
            self._stores,
            self._sources,
            draws.positions.tolist(),
            lambda store, own: store.heads(own, images=recipe.image),
        )
        ids, forms = [head.image_id for head in self.heads], [head.form for head in self.heads]
        if isinstance(randomness, int | list):
            epochs = order.words(randomness if isinstance(randomness, list) else [randomness])
            start = order.keys(order.key("sample", population.seed), epochs)
            randomness = order.keys(start, order.words(ids), draws.repeats)
        self.keys = randomness

        facts = Facts.of(forms)
        self._views = []
        buffers, levels = (allocator, levels) if recipe.image else (_no_buffer, None)
        for number, (name, crop) in enumerate(recipe.views.items()):
            flip, steps = recipe.flip_of(name), recipe.steps_of(name)
            keys = order.keys(self.keys, number)
            self._views.append(_View(crop, flip, facts, keys, buffers, steps, levels))
        self.images = {
            name: view.pixels()
            for name, view in zip(recipe.views, self._views, strict=True)
            if recipe.image
        }
        flipped = self._views[0].flipped.tolist()
        self.fields: dict[str, Any] = {
            "image_id": [str(image_id) for image_id in ids] if population.mixed_id_types else ids,
            "caption": choose_captions(recipe, self.heads, self.keys, flipped),
        }
        if population.is_mix:
            self.fields["source"] = draws.sources
        self._columns: BatchColumns | None = None
        joined = included_columns(self._stores, recipe.include)
        if joined or "caption_index" in recipe.include:
            self._columns = self._read_columns(recipe, joined.values(), allocator)
        for name in recipe.include:
            if name not in joined:
                self.fields[name] = self._included(name)
        if "extra" in self.fields and recipe.swap_left_right:  # An answer must fit its question.
            pairs = zip(self.fields["extra"], flipped, strict=True)
            self.fields["extra"] = [swap_prompts(extra) if swap else extra for extra, swap in pairs]

    def _read_columns(
        self, recipe: Recipe, joined: Iterable[Column], allocator: Allocator
    ) -> BatchColumns:
        """A joined picture takes the first view's keys, and so its flips."""
        name, crop = next(iter(recipe.views.items()))

        def framing(following: Crop, facts: Facts) -> _View:
            keys = order.keys(self.keys, 0)
            return _View(following, recipe.flip_of(name), facts, keys, allocator)

        chosen = caption_numbers(recipe, self.heads, self.keys)
        columns = BatchColumns(self._stores, self._sources, self.heads, self._views[0], chosen)
        for column in joined:
            columns.read(column, allocator, crop, framing)
        return columns

    def columns(self) -> dict[str, BatchColumn]:
        """The joined ones that are included, once all is rendered."""
        return {} if self._columns is None else self._columns.values()

    def __len__(self) -> int:
        return len(self.heads)

    def _included(self, name: str) -> Any:
        view = self._views[0]
        if name == "extra":
            return _by_store(
                self._stores, self._sources, self.heads, lambda store, own: store.extras(own)
            )
        if name == "caption_index" and self._columns is not None:
            return self._columns.caption_indices()
        if name == "original_size":
            return np.array([head.form.original_size for head in self.heads], np.int64)
        if name == "crop_top_left":
            return view.corners()
        return view.flipped if name == "flipped" else view.targets

    def parts(self) -> list[tuple[int, int]]:
        """Runs of samples to render together."""
        if not (self.images or (self._columns and self._columns.has_pictures)):
            return [(0, len(self))]
        memory = self._views[0].regions.memory
        count = min(max(-(-len(self) // PART_IMAGES), -(-memory // _PART_BYTES)), len(self))
        return list(pairwise(len(self) * part // count for part in range(count + 1)))

    def render(self, start: int, stop: int) -> None:
        """Read, decode, resize and augment some of the images. Threads may take different ones."""
        if self.images:
            self._render_images(start, stop)
        if self._columns is not None:
            self._columns.render(start, stop)

    def _render_images(self, start: int, stop: int) -> None:
        sources, heads = self._sources[start:stop], self.heads[start:stop]
        store = self._stores[sources[0]]
        if len(set(sources)) == 1:
            images = store.images(heads)
        else:
            images = Blobs.of(
                _by_store(
                    self._stores, sources, heads, lambda store, own: store.images(own).views()
                )
            )
        try:
            for view in self._views:
                view.render(start, stop, images)
        except BadImage as error:
            if len(heads) == 1:
                raise store.damaged(heads[0].position, error, heads[0].image_id) from None
            for number in range(start, stop):  # to find out which
                self._render_images(number, number + 1)

    def render_all(self) -> None:
        for start, stop in self.parts():
            self.render(start, stop)


def _by_store(
    stores: list[Store],
    sources: list[int],
    values: list[Any],
    read: Callable[[Store, list[Any]], list[Any]],
) -> list[Any]:
    """Each store reads its own values together. The results are in the values' order."""
    if len(stores) == 1:
        return read(stores[0], values)
    own = defaultdict(list)
    for source, value in zip(sources, values, strict=True):
        own[source].append(value)
    results = {source: iter(read(stores[source], part)) for source, part in own.items()}
    return [next(results[source]) for source in sources]
