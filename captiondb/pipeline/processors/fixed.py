"""One picture of a fixed size, as CLIP, SigLIP, BLIP, PaliGemma and Gemma 3 take."""

from typing import Any

import numpy as np

from captiondb.images.operations.cells import Cell
from captiondb.pipeline.processors.layout import Family, Layout, Size, Unsupported, pixels, sides


class FixedSize(Family):
    """The image is squashed, or scaled by its short edge, and may then be cropped in the middle."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        size = {name: side for name, side in dict(settings.size).items() if side}
        self._short_edge = size["shortest_edge"] if list(size) == ["shortest_edge"] else None
        self._least = (self._short_edge,) * 2 if self._short_edge else sides(size)
        crops = getattr(settings, "do_center_crop", False)
        self.cell = Cell(*sides(settings.crop_size if crops else size))
        if np.greater(self.cell.size, self._least).any():
            raise Unsupported("crop_size")
        for name in ("do_pad", "do_pan_and_scan"):
            if getattr(settings, name, False):
                raise Unsupported(name)
        self._counts_crops = hasattr(settings, "do_pan_and_scan")

    def layout(self, size: Size) -> Layout:
        scaled = self._least
        if self._short_edge:
            scaled = tuple(self._short_edge * side // min(size) for side in size)
        outputs = pixels(1, 3, *self.cell.size)
        if self._counts_crops:
            outputs["num_crops"] = np.array([0])
        return Layout([self.cropped(size, scaled)], outputs)
