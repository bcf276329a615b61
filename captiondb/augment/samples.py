"""A batch of samples: planned at once from the records' small parts, then drawn image by image."""

from collections.abc import Callable
from typing import Any

import numpy as np

from captiondb import order
from captiondb.augment import captions
from captiondb.augment.crops import Crop
from captiondb.augment.recipe import Recipe
from captiondb.errors import BadImage
from captiondb.images.encoded import Pixels
from captiondb.images.region import Regions
from captiondb.images.resize import START, STEP
from captiondb.order import Indices, Keys
from captiondb.selection import Draws, Population
from captiondb.store.base import Head

Allocator = Callable[[tuple[int, ...]], Pixels]


def allocate(shape: tuple[int, ...]) -> Pixels:
    return np.empty(shape, np.uint8)


class _View:
    def __init__(
        self,
        crop: Crop,
        flip: float,
        heads: list[Head],
        sizes: Indices,
        keys: Keys,
        allocator: Allocator,
    ) -> None:
        self.sizes, self.targets, self.windows = (
            sizes,
            crop.targets(sizes),
            crop.windows(sizes, keys),
        )
        self.flipped = order.uniform(keys, "flip", 1)[:, 0] < flip
        self.regions = Regions(
            [head.form for head in heads],
            self.windows,
            self.flipped.tolist(),
            bicubic=crop.interpolation == "bicubic",
            exact=crop.exact,
        )
        self.pixels: Pixels | list[Pixels]
        if (self.targets == self.targets[0]).all():
            self.pixels = allocator((len(heads), 3, *self.targets[0].tolist()))
        else:
            self.pixels = [allocate((3, *target)) for target in self.targets.tolist()]

    def corners(self) -> Indices:
        """Where each crop starts in the image as resized and flipped, which is what SDXL takes."""
        starts, steps = self.windows[..., START], self.windows[..., STEP]
        corners = starts / steps
        mirrored = (self.sizes - starts) / steps - self.targets
        corners[self.flipped, 1] = mirrored[self.flipped, 1]
        return np.rint(corners).astype(np.int64)


class Samples:
    """`fields` holds a column for everything but the pixels, which `render` puts in `images`.

    `randomness` is the epoch, or else a random key for each sample.
    """

    def __init__(
        self,
        recipe: Recipe,
        population: Population,
        draws: Draws,
        randomness: int | Keys,
        allocator: Allocator = allocate,
    ) -> None:
        self._stores = [population.stores[source] for source in draws.sources.tolist()]
        self.heads = heads = _read_heads(population, draws)
        ids = [head.image_id for head in heads]
        if isinstance(randomness, int):
            start = order.key("sample", population.seed, randomness)
            randomness = order.keys(start, order.words(ids), draws.repeats)
        self.keys = randomness

        sizes = np.array([(head.form.height, head.form.width) for head in heads])
        self._views = [
            _View(crop, recipe.flip, heads, sizes, self.view_keys(number), allocator)
            for number, crop in enumerate(recipe.views.values())
        ]
        self.images = {
            name: view.pixels for name, view in zip(recipe.views, self._views, strict=True)
        }
        self.fields: dict[str, Any] = {
            "image_id": [str(image_id) for image_id in ids] if population.mixed_id_types else ids,
            "caption": self._captions(recipe),
        }
        if population.is_mix:
            self.fields["source"] = draws.sources
        for name in recipe.include:
            self.fields[name] = self._included(name)

    def __len__(self) -> int:
        return len(self.heads)

    def view_keys(self, number: int) -> Keys:
        return order.keys(self.keys, np.array([number]))

    def _captions(self, recipe: Recipe) -> list[str | list[str]]:
        numbers = order.uniform(self.keys, "caption", 2).tolist()
        swaps = (self._views[0].flipped & recipe.swap_left_right).tolist()
        return [
            captions.choose(
                head.captions, recipe.caption, pick, drop < recipe.caption_dropout, swap
            )
            for head, (pick, drop), swap in zip(self.heads, numbers, swaps, strict=True)
        ]

    def _included(self, name: str) -> Any:
        view = self._views[0]
        if name == "extra":
            pairs = zip(self._stores, self.heads, strict=True)
            return [store.extra(head.position) for store, head in pairs]
        if name == "original_size":
            return np.array([head.form.original_size for head in self.heads], np.int64)
        if name == "crop_top_left":
            return view.corners()
        return view.flipped if name == "flipped" else view.targets

    def render(self, start: int, stop: int) -> None:
        """Read, decode and resize some of the images. Threads may work on different ones."""
        for number in range(start, min(stop, len(self))):
            store, head = self._stores[number], self.heads[number]
            image = store.image(head)
            try:
                for view in self._views:
                    view.regions.render(number, image, view.pixels[number])
            except BadImage as error:
                raise store.damaged(head.position, error, head.image_id) from None


def _read_heads(population: Population, draws: Draws) -> list[Head]:
    prefetch = len(draws.positions) > 1
    heads = {
        source: iter(store.heads(positions.tolist(), prefetch=prefetch))
        for source, store in enumerate(population.stores)
        if len(positions := draws.positions[draws.sources == source])
    }
    return [next(heads[source]) for source in draws.sources.tolist()]
