"""How images are to be stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_choice, check_flag, check_int

CODECS = ("auto", "copy", "jpeg", "png", "webp", "raw")


@dataclass(frozen=True)
class ImageSettings:
    """The options of `pack` and the writer that concern pictures, already checked."""

    codec: str = "auto"
    quality: int = 90
    short_edge_size: int | None = None
    exif: bool = True
    max_pixels: int = 250_000_000  # Phone cameras reach 200 million.

    def __post_init__(self) -> None:
        check_choice("codec", self.codec, CODECS)
        check_flag("exif", self.exif)
        numbers = {"quality": 100, "max_pixels": None}
        if self.short_edge_size is not None:
            numbers["short_edge_size"] = None
            if self.codec == "copy":
                raise UsageError("codec 'copy' cannot resize: drop it or short_edge_size")
        for name, most in numbers.items():
            object.__setattr__(self, name, check_int(name, getattr(self, name), 1, most))


def is_lossy(settings: Mapping[str, Any]) -> bool:
    """Whether the settings in a dataset's header change the values of pixels."""
    return settings.get("codec") in ("jpeg", "webp") or bool(settings.get("short_edge_size"))
