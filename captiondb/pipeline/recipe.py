"""The settings that decide what a sample holds."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from captiondb.errors import UsageError
from captiondb.pipeline.crops import AspectBuckets, Crop, Whole
from captiondb.pipeline.processors import ImageProcessor
from captiondb.pipeline.steps import PixelStep
from captiondb.runtime.arguments import check_choice, check_number

INCLUDABLE = ("extra", "flipped", "original_size", "crop_top_left", "target_size", "caption_index")
_RESERVED = ("image_id", "caption", "source", "valid", "input_ids", "attention_mask", *INCLUDABLE)


@dataclass(frozen=True)
class ColumnRules:
    """How the included columns follow a sample. They stay out of checkpoints."""

    masks: Mapping[str, bool] = field(default_factory=dict)  # whether a picture holds class ids
    dropped: Mapping[str, Any] = field(default_factory=dict)  # the row of a dropped caption
    invariant: tuple[str, ...] = ()
    unsigned: frozenset[str] = frozenset()  # the columns of numbers that are too large for int64


@dataclass(frozen=True)
class Recipe:
    """Checked settings, which with a record and its random key decide a sample.

    A new field stays out of `describe` while it has its default, so that released checkpoints fit.
    """

    views: dict[str, Crop]  # The first is the one that the caption and `include` describe.
    flip: float | Mapping[str, float]  # A view that a mapping leaves out is never flipped.
    caption: str
    swap_left_right: bool
    caption_dropout: float
    include: tuple[str, ...]
    caption_transform: Callable[[str, np.random.Generator], str] | None = None
    augment: Mapping[str, tuple[PixelStep, ...]] | None = None  # for the views that have any
    image: bool = True  # If not, the views' boxes and flips are chosen, and no pixel is read.
    columns: ColumnRules = ColumnRules()
    image_processor: ImageProcessor | None = None  # It is given the one view, which is `Whole`.

    def __post_init__(self) -> None:
        check_choice("caption", self.caption, ("random", "first", "all"))
        if self.caption == "all" and "caption_index" in self.include:
            raise UsageError("caption='all' chooses no caption, so there is no caption_index")
        if self.augment and not self.image:
            raise UsageError("augment changes the image, which image=False leaves out")
        if self.image_processor is not None:
            self._check_processor_has_the_image()
        dropout = check_number("caption_dropout", self.caption_dropout, 0, 1)
        object.__setattr__(self, "caption_dropout", dropout)
        object.__setattr__(self, "flip", self._checked_flip())
        if len({crop.layout for crop in self._bucket_views()}) > 1:
            raise UsageError(
                "views with AspectBuckets must all have one resolution, step and limits"
            )

    def _check_processor_has_the_image(self) -> None:
        if not self.image:
            raise UsageError("image_processor needs the image, which image=False leaves out")
        if list(self.views) != ["image"] or type(self.views["image"]) is not Whole:
            raise UsageError("image_processor resizes and crops by its own settings: drop crop")
        for name in {"crop_top_left", "target_size"}.intersection(self.include):
            raise UsageError(
                f"{name} describes a crop, and image_processor has none: drop it from include"
            )

    def _checked_flip(self) -> float | dict[str, float]:
        if not isinstance(self.flip, Mapping):
            return check_number("flip", self.flip, 0, 1)
        for name in self.flip:
            check_choice("a view in flip", name, self.views)
        return {name: check_number("flip", self.flip.get(name, 0), 0, 1) for name in self.views}

    def flip_of(self, view: str) -> float:
        return self.flip[view] if isinstance(self.flip, Mapping) else self.flip

    def steps_of(self, view: str) -> tuple[PixelStep, ...]:
        return (self.augment or {}).get(view, ())

    @property
    def has_program(self) -> bool:
        """Whether any pixel is changed after it is resized."""
        return bool(self.augment) or any(crop.fill for crop in self.views.values())

    def arguments(self) -> dict[str, Any]:
        """As `CaptionDataset` takes them, for its repr. Those left at their defaults are None."""
        crops = {name: None if type(crop) is Whole else crop for name, crop in self.views.items()}
        steps = {name: list(own) for name, own in (self.augment or {}).items()}
        one_view = list(crops) == ["image"]
        return {
            "image": None if self.image else False,
            "crop": crops["image"] if one_view else crops,
            "image_processor": self.image_processor,
            "flip": self.flip or None,
            "augment": steps.get("image") if one_view else steps or None,
            "caption": None if self.caption == "random" else self.caption,
            "swap_left_right": None if self.swap_left_right else False,
            "caption_dropout": self.caption_dropout or None,
            "include": list(self.include) or None,
            "masks": self.columns.masks or None,
            "dropped": dict.fromkeys(self.columns.dropped, ...) or None,
            "invariant": list(self.columns.invariant) or None,
        }

    def _bucket_views(self) -> list[AspectBuckets]:
        return [crop for crop in self.views.values() if isinstance(crop, AspectBuckets)]

    @property
    def buckets(self) -> AspectBuckets | None:
        return next(iter(self._bucket_views()), None)

    def describe(self) -> dict[str, Any]:
        """What a checkpoint has to agree with. `include` changes no sample, so it is left out."""
        steps = ", ".join(
            f"{name}: [{', '.join(step.describe() for step in own)}]"
            for name, own in (self.augment or {}).items()
        )
        later = {
            "augment": steps,
            "image_processor": self.image_processor and self.image_processor.describe(),
        }
        return {
            "crop": ", ".join(f"{name}: {crop.describe()}" for name, crop in self.views.items()),
            "flip": self.flip,
            "caption": self.caption,
            "swap_left_right": self.swap_left_right,
            "caption_dropout": self.caption_dropout,
        } | {name: text for name, text in later.items() if text}


def as_views(crop: Any) -> dict[str, Crop]:
    views = dict(crop) if isinstance(crop, Mapping) else {"image": crop}
    if not views:
        raise UsageError("crop must name at least one view")
    for name, view in views.items():
        if not isinstance(name, str) or name in _RESERVED:
            raise UsageError(f"{name!r} cannot name a view: samples use it, or it is no str")
        if not isinstance(view, Crop | None):
            raise _misplaced(view, "crop must be one of captiondb's own, such as RandomResizedCrop")
    return {name: view or Whole() for name, view in views.items()}


def as_steps(augment: Any, views: Collection[str]) -> dict[str, tuple[PixelStep, ...]] | None:
    given = augment if isinstance(augment, Mapping) else dict.fromkeys(views, _listed(augment))
    for name in given:
        check_choice("a view in augment", name, views)
    return {name: steps for name in views if (steps := _listed(given.get(name)))} or None


def _listed(steps: Any) -> tuple[PixelStep, ...]:
    if isinstance(steps, set | frozenset):
        raise TypeError("augment's steps run in order, which a set does not have: give a list")
    listed = () if steps is None else tuple(steps) if isinstance(steps, Iterable) else (steps,)
    for step in listed:
        if not isinstance(step, PixelStep):
            raise _misplaced(step, "augment takes captiondb's own steps, such as ColorJitter")
    return listed


def _misplaced(value: Any, rule: str) -> TypeError:
    if isinstance(value, type):
        return TypeError(f"{rule}, not a class. Call it, as in {value.__name__}(...).")
    if isinstance(value, Crop | PixelStep):
        argument = "crop" if isinstance(value, Crop) else "augment"
        return TypeError(f"{rule}, not a {type(value).__name__}. That goes in {argument}=.")
    kind = f"{type(value).__module__}.{type(value).__name__}"
    return TypeError(f"{rule}, not a {kind}. Others go in transform=.")


def as_names(include: str | Iterable[str]) -> tuple[str, ...]:
    return (include,) if isinstance(include, str) else tuple(include)
