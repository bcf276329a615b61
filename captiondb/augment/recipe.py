"""The settings that decide what a sample holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from captiondb.augment.crops import AspectBuckets, Crop, Whole
from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_choice, check_number

INCLUDABLE = ("extra", "flipped", "original_size", "crop_top_left", "target_size")
_RESERVED = ("image_id", "caption", "source", "valid", "input_ids", "attention_mask", *INCLUDABLE)


@dataclass(frozen=True)
class Recipe:
    """Checked settings, which with a record and its random key decide a sample.

    A new field needs a default, for released pickles, and stays out of `describe` while it has that
    value, for released checkpoints.
    """

    views: dict[str, Crop]  # The first is the one that the caption and `include` describe.
    flip: float
    caption: str
    swap_left_right: bool
    caption_dropout: float
    include: tuple[str, ...]

    def __post_init__(self) -> None:
        check_choice("caption", self.caption, ("random", "first", "all"))
        for name in self.include:
            check_choice("include", name, INCLUDABLE)
        for name in ("flip", "caption_dropout"):
            object.__setattr__(self, name, check_number(name, getattr(self, name), 0, 1))
        if len({(crop.resolution, crop.step) for crop in self._bucket_views()}) > 1:
            raise UsageError("views with AspectBuckets must all have one resolution and step")

    def _bucket_views(self) -> list[AspectBuckets]:
        return [crop for crop in self.views.values() if isinstance(crop, AspectBuckets)]

    @property
    def buckets(self) -> AspectBuckets | None:
        return next(iter(self._bucket_views()), None)

    def describe(self) -> dict[str, Any]:
        """What a checkpoint has to agree with. `include` changes no sample, so it is left out."""
        return {
            "crop": ", ".join(f"{name}: {crop!r}" for name, crop in self.views.items()),
            "flip": self.flip,
            "caption": self.caption,
            "swap_left_right": self.swap_left_right,
            "caption_dropout": self.caption_dropout,
        }


def as_views(crop: Any) -> dict[str, Crop]:
    views = dict(crop) if isinstance(crop, Mapping) else {"image": crop}
    if not views:
        raise UsageError("crop must name at least one view")
    for name, view in views.items():
        if not isinstance(name, str) or name in _RESERVED:
            raise UsageError(f"{name!r} cannot name a view: samples use it, or it is no str")
        if not isinstance(view, Crop | None):
            raise TypeError(
                f"crop must be one of captiondb's own, such as RandomResizedCrop, not a "
                f"{type(view).__module__}.{type(view).__name__}. Others go in transform=."
            )
    return {name: view or Whole() for name, view in views.items()}


def as_names(include: str | Iterable[str]) -> tuple[str, ...]:
    return (include,) if isinstance(include, str) else tuple(include)
