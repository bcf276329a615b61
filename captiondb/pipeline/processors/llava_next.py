"""LLaVA-NeXT: the whole image as one tile, and then its tiles in the best of a few grids."""

from typing import Any

import numpy as np

from captiondb.images.operations.cells import Cell
from captiondb.pipeline.processors.layout import (
    Family,
    Layout,
    Size,
    Unsupported,
    constant,
    pixels,
    sides,
)


class LlavaNext(Family):
    """In its grid the image keeps its proportions."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.cell = Cell(*sides(settings.crop_size))
        self._resolutions = settings.image_grid_pinpoints
        if {side for side in dict(settings.size).values() if side} != {self.cell.height}:
            raise Unsupported("size")
        if (np.array(self._resolutions) % self.cell.size).any():
            raise Unsupported("image_grid_pinpoints")

    def layout(self, size: Size) -> Layout:
        best = self.rules.select_best_resolution(size, self._resolutions)
        scaled = self.rules.get_patch_output_size(constant(0, 3, *size), best, "channels_first")
        grid = self.grid_of(best)
        outputs = pixels(1, 1 + grid[0] * grid[1], 3, *self.cell.size)
        pictures = [self.resized(size, self.cell.size, (1, 1)), self.resized(size, scaled, grid)]
        return Layout(pictures, outputs | {"image_sizes": np.array([size])})
