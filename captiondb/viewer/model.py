"""Samples as a model sees them, made by the code that makes `CaptionDataset`'s."""

import inspect
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from captiondb.augment import crops
from captiondb.augment.recipe import Recipe, as_views
from captiondb.augment.samples import Samples
from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_choice, check_int, check_seed, parse_int, parse_number
from captiondb.sampling import keys
from captiondb.sampling.population import Ordered
from captiondb.sampling.selection import Everything, Selection, percentage_of
from captiondb.sampling.subsets import Subset
from captiondb.store.base import DamagedRecord, Store
from captiondb.viewer.cards import Json
from captiondb.viewer.records import data_url, png, read_each

_LARGEST_SIDE = 2048
_REMEMBERED = 8  # subsets


class Members(NamedTuple):
    """The records of a subset. One that goes by position has no digest, which would take a scan."""

    selection: Selection
    digest: str | None = None


class Subsets:
    """A store's subsets by key. Each takes a scan, so the latest few are kept."""

    def __init__(self, store: Store) -> None:
        self.store, self._lock = store, threading.Lock()
        self._remembered = lru_cache(_REMEMBERED)(self._scan)

    def members(self, subset: Subset) -> Members:
        with self._lock:
            return self._remembered(subset)

    def _scan(self, subset: Subset) -> Members:
        selection = subset.of(Everything(self.store)).selection
        return Members(selection, keys.digest_of(selection))


class EpochPreview:
    """One epoch of a reader and a dataset. `settings` holds their arguments, as text."""

    def __init__(self, subsets: Subsets, settings: Mapping[str, str]) -> None:
        store = subsets.store
        seed, subset_seed, self._epoch = (
            check_seed(name, parse_int(name, settings.get(name, "")))
            for name in ("seed", "subset_seed", "epoch")
        )
        percentage, flip = (
            parse_number(name, settings.get(name, "")) for name in ("percentage", "flip")
        )
        check_choice("shuffle", settings.get("shuffle"), ("true", "false"))
        shuffle = settings["shuffle"] == "true"
        crop, crop_code = _crop(settings)
        self._recipe = Recipe(as_views(crop), flip, "random", True, 0, ("flipped",))
        opening = f"LmdbReader({store.name!r}, shuffle={shuffle}, seed={seed}"
        if subset := _subset(settings, percentage, subset_seed):
            members, reader_code = subsets.members(subset), f"{opening}).{subset}"
        else:
            members = Members(percentage_of(store, percentage, subset_seed))
            reader_code = f"{opening}, percentage={percentage}, subset_seed={subset_seed})"
        self._population = Ordered(members.selection, shuffle, seed, None)
        self._store, self.count, self.digest = (
            members.selection.store,
            self._population.count,
            members.digest,
        )
        names = ", ".join(sorted(["CaptionDataset", "LmdbReader", type(crop).__name__]))
        self.code = (
            f"from captiondb import {names}\n\n"
            f"reader = {reader_code}\n"
            f"dataset = CaptionDataset(reader, crop={crop_code}, flip={flip})\n"
            f"dataset.set_epoch({self._epoch})"
        )

    def samples(self, start: int, stop: int) -> list[Json]:
        """`dataset[start]` and on. Pictures are PNGs, so every pixel is the model's."""
        indices = range(self.count)[start:stop]
        draws = self._population.draw(np.array(indices, np.int64), self._epoch)
        positions = draws.positions.tolist()
        samples = read_each(self._store, self._rendered, indices, positions)
        return [
            {"index": index, "position": position}
            | ({"damaged": sample.reason} if isinstance(sample, DamagedRecord) else sample)
            for index, position, sample in zip(indices, positions, samples, strict=True)
        ]

    def _rendered(self, indices: Sequence[int]) -> list[Json]:
        draws = self._population.draw(np.array(indices, np.int64), self._epoch)
        samples = Samples(self._recipe, self._population, draws, self._epoch)
        samples.render_all()
        columns = (samples.fields[name] for name in ("image_id", "caption", "flipped"))
        return [
            {
                "id": str(image_id),
                "caption": [caption],
                "flipped": bool(flipped),
                "size": planes.shape[1:],
                "picture": data_url("png", png(planes.transpose(1, 2, 0))),
            }
            for planes, image_id, caption, flipped in zip(
                samples.images["image"], *columns, strict=True
            )
        ]


def _subset(settings: Mapping[str, str], percentage: float, seed: int) -> Subset | None:
    """None unless a setting is given that only `reader.subset` has."""
    given: dict[str, Any] = {
        name: settings[name] for name in ("by", "stratify") if settings.get(name)
    }
    given |= {
        name: parse_int(name, settings[name])
        for name in ("count", "captions")
        if settings.get(name)
    }
    return Subset(None if "count" in given else percentage, seed=seed, **given) if given else None


def crop_options() -> dict[str, list[str]]:
    """The names of each crop's arguments, by which the page shows the fields that apply."""
    kinds = crops.public_crops()
    return {name: list(inspect.signature(kind).parameters) for name, kind in kinds.items()}


def _crop(settings: Mapping[str, str]) -> tuple[crops.Crop, str]:
    """The crop, and the Python that makes it."""
    name = settings.get("crop", "")
    check_choice("crop", name, kinds := crops.public_crops())
    takes = crop_options()[name]
    sides = [_side("size", side) for side in re.split("[x,]", settings.get("size", ""))]
    size = sides[0] if len(sides) == 1 else tuple(sides)
    if "size" not in takes and len(sides) > 1:
        raise UsageError(f"size must be one number for {name}, not {size}")
    options: dict[str, Any] = {}
    if "scale" in takes and (scale := settings.get("scale")):
        options["scale"] = tuple(parse_number("scale", part) for part in scale.split(","))
        if len(options["scale"]) != 2:
            raise UsageError(f"scale must be two numbers, such as 0.2,1, not {scale!r}")
    if "resize" in takes and (resize := settings.get("resize")):
        options["resize"] = _side("resize", resize)
    keywords = "".join(f", {keyword}={value}" for keyword, value in options.items())
    make: Callable[..., crops.Crop] = kinds[name]
    return make(size, **options), f"{name}({size}{keywords})"


def _side(name: str, text: str) -> int:
    return check_int(name, parse_int(name, text), 1, _LARGEST_SIDE)
