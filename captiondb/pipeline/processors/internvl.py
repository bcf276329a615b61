"""InternVL, whose image processor is GOT-OCR2's: the grid of tiles nearest the image's shape."""

from typing import Any

import numpy as np

from captiondb.images.operations.cells import Cell
from captiondb.pipeline.processors.layout import Family, Layout, Size, pixels, sides


class InternVL(Family):
    """Several tiles are followed by the whole image as one."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.cell = Cell(*sides(settings.size))
        tiled = settings.crop_to_patches
        self._limits = (settings.min_patches, settings.max_patches) if tiled else (1, 1)

    def layout(self, size: Size) -> Layout:
        columns, rows = self.rules.get_optimal_tiled_canvas(size, self.cell.size, *self._limits)
        grids = dict.fromkeys([(rows, columns), (1, 1)])
        tiles = sum(down * across for down, across in grids)
        outputs = pixels(tiles, 3, *self.cell.size) | {"num_patches": np.array([tiles])}
        return Layout([self.resized(size, self.covering(grid), grid) for grid in grids], outputs)
