"""Samples as a model sees them, made by the code that makes `CaptionDataset`'s."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from captiondb.columns.flags import ChosenStore
from captiondb.pipeline.plan import plan_batch
from captiondb.pipeline.recipe import Recipe, as_steps, as_views
from captiondb.pipeline.render import Batch, Renderer
from captiondb.runtime.arguments import (
    check_choice,
    check_int,
    check_number,
    check_seed,
    parse_int,
    parse_number,
)
from captiondb.sampling import keys
from captiondb.sampling.population import Ordered, SampledRecords
from captiondb.sampling.selection import Everything, Selection
from captiondb.sampling.subsets import POSITION, Subset, default_key
from captiondb.sampling.wrapping import unwrapped
from captiondb.store.base import DamagedRecord, Store
from captiondb.viewer.cards import Json
from captiondb.viewer.records import data_url, png, read_each
from captiondb.viewer.settings import Settings, parse_flag, parse_steps, read_crop
from captiondb.viewer.snippet import choosing_code

_REMEMBERED = 8  # subsets


class Members(NamedTuple):
    """The records of a subset. Unless a scan has chosen them, they have no digest."""

    selection: Selection
    digest: str | None = None


class Subsets:
    """A store's subsets by key. Each takes a scan, so the latest few are kept."""

    def __init__(self, store: Store) -> None:
        self.store, self._lock = store, threading.Lock()
        # Python can choose among captions only by `pairs()`, so a sample is then a pair.
        pairs = store.calls.pairs if isinstance(store, ChosenStore) else None
        self.whole = Everything(store) if pairs is None else pairs
        self._remembered = lru_cache(_REMEMBERED)(self._scan)

    def members(self, subset: Subset) -> Members:
        with self._lock:
            return self._remembered(subset)

    def _scan(self, subset: Subset) -> Members:
        selection = subset.of(self.whole).selection
        return Members(selection, None if subset.by == POSITION else keys.digest_of(selection))


class EpochPreview:
    """One epoch of a reader and a dataset, whose arguments are `texts`. Raises `BadSettings`."""

    def __init__(self, subsets: Subsets, texts: Mapping[str, str]) -> None:
        settings = Settings(texts)
        cropping, steps = read_crop(settings), dict(settings.read("augment", parse_steps) or [])
        flip, shuffle = settings.read("flip", _chance), settings.read("shuffle", parse_flag)
        seed, self._epoch = settings.read("seed", _seed), settings.read("epoch", _seed)
        chosen = _members(subsets, settings)
        settings.check()
        assert cropping and chosen
        (crop, crop_code), (members, subset_code) = cropping, chosen

        order_code = f"seed={seed}" if shuffle else f"shuffle=False, seed={seed}"
        definitions, calls = choosing_code(subsets.store)
        views = as_views(crop)
        self._recipe = Recipe(
            views, flip, "random", True, 0, ("flipped",), augment=as_steps(list(steps), views)
        )
        self._population = Ordered(members.selection, shuffle, seed, None)
        self._store, self.digest = members.selection.store, members.digest
        self.count, self._dataset = self._population.count, subsets.store
        names = {"CaptionDataset", "LmdbReader", *(type(one).__name__ for one in (crop, *steps))}
        arguments = ["reader", f"crop={crop_code}", f"flip={flip}"]
        arguments += [f"augment=[{', '.join(steps.values())}]"] if steps else []
        self.code = (
            f"from captiondb import {', '.join(sorted(names))}\n\n{definitions}"
            f"reader = LmdbReader({subsets.store.name!r}, {order_code}){calls}{subset_code}\n"
            f"dataset = CaptionDataset({', '.join(arguments)})\n"
            f"dataset.set_epoch({self._epoch})"
        )

    def samples(self, start: int, stop: int) -> list[Json]:
        """`dataset[start]` and on. Pictures are PNGs, so every pixel is the model's."""
        indices = range(self.count)[start:stop]
        positions = self._draws(indices).positions.tolist()
        samples = read_each(self._store, self._rendered, indices, positions)
        if isinstance(self._dataset, ChosenStore):  # A pair's link leads to its record.
            _, below = unwrapped(self._store, np.array(positions, np.int64))
            positions = self._dataset.outer_positions(below).tolist()
        return [
            {"index": index, "position": position}
            | ({"damaged": sample.reason} if isinstance(sample, DamagedRecord) else sample)
            for index, position, sample in zip(indices, positions, samples, strict=True)
        ]

    def _draws(self, indices: Sequence[int]) -> SampledRecords:
        return self._population.draw_in_order(np.array(indices, np.int64), self._epoch)

    def _rendered(self, indices: Sequence[int]) -> list[Json]:
        plan = plan_batch(self._recipe, self._population, self._draws(indices), [self._epoch])
        images = Batch(plan, Renderer()).render_all().images()["image"]
        columns = (plan.fields[name] for name in ("image_id", "caption", "flipped"))
        return [
            {
                "id": str(image_id),
                "caption": [caption],
                "flipped": bool(flipped),
                "size": planes.bits.shape[1:],
                "picture": data_url("png", png(planes.bits.transpose(1, 2, 0))),
            }
            for planes, image_id, caption, flipped in zip(
                images if isinstance(images, list) else images.rows(), *columns, strict=True
            )
        ]


def _members(subsets: Subsets, settings: Settings) -> tuple[Members, str] | None:
    """The subset and the call that makes it, or None if a field is wrong."""
    whole, seed = subsets.whole, settings.read("subset_seed", _seed)
    percentage = settings.read("percentage", _percentage)
    fields = [keys.ID, *whole.store.info()["extra_fields"]]
    parsers: dict[str, Callable[[str, str], Any]] = {
        "count": partial(_count, most=whole.count),
        "captions": _count,
        "by": partial(_choice, [*fields, POSITION]),
        "stratify": partial(_choice, fields),
    }
    given = settings.given(parsers)
    if percentage not in (None, 100):
        if settings.text("count"):
            settings.blame("count", "count takes the place of percentage. Clear one of the two")
        with settings.blaming("percentage"):
            Subset(percentage).size_in(whole)
    elif not given:
        return Members(whole), ""

    if not settings.are_valid("percentage", "count"):  # The keys can still be tried.
        percentage, given["count"] = 100, None
    count, captions = given.get("count"), given.get("captions")
    subset = Subset(None if count else percentage, count, seed or 0, captions=captions)
    grouping = {name: key for name, key in given.items() if name in ("by", "stratify")}
    if grouping:  # Only a scan shows what is wrong with these.
        settings.accepted(lambda **by: subsets.members(replace(subset, **by)), {}, grouping)
    settings.check()  # before a scan that would be of no use
    subset = replace(subset, **grouping) if given else replace(subset, by=default_key(whole.store))
    with settings.blaming("percentage"):
        return subsets.members(subset), f".{subset}"
    return None


def _choice(choices: list[str], name: str, text: str) -> str:
    check_choice(name, text, choices)
    return text


def _seed(name: str, text: str) -> int:
    return check_seed(name, parse_int(name, text))


def _count(name: str, text: str, most: int | None = None) -> int:
    return check_int(name, parse_int(name, text), 1, most)


def _chance(name: str, text: str) -> float:
    check_number(name, chance := parse_number(name, text), 0, 1)
    return chance


def _percentage(name: str, text: str) -> float:
    check_number(name, percentage := parse_number(name, text), 0, 100)
    return percentage
