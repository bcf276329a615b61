"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: an image near its own size, as a run of patches."""

from typing import Any

import numpy as np

from captiondb.images.operations.cells import Cell
from captiondb.pipeline.processors.layout import Family, Layout, Size, pixels


class Qwen(Family):
    """Patches that the model merges lie together, and each is repeated as the frames of a video."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        side = settings.patch_size
        self.cell = Cell(side, side, settings.merge_size, settings.temporal_patch_size)
        self._limits = (
            getattr(settings, "min_pixels", None) or settings.size["shortest_edge"],
            getattr(settings, "max_pixels", None) or settings.size["longest_edge"],
        )

    def layout(self, size: Size) -> Layout:
        scaled = self.rules.smart_resize(*size, self.cell.height * self.cell.group, *self._limits)
        rows, columns = self.grid_of(scaled)
        outputs = pixels(rows * columns, self.cell.values)
        outputs["image_grid_thw"] = np.array([[1, rows, columns]])
        return Layout([self.resized(size, scaled, (rows, columns))], outputs)
