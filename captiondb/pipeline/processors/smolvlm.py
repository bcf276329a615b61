"""SmolVLM and Idefics3: the tiles of an enlarged image, and then all of it as one tile."""

from typing import Any

import numpy as np

from captiondb.images.operations.cells import Cell
from captiondb.pipeline.processors.layout import (
    Family,
    Layout,
    Picture,
    Size,
    Unsupported,
    constant,
    pixels,
)


class SmolVLM(Family):
    """Each resize starts from the one before. One from the image would come out sharper."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        if not settings.do_pad:
            raise Unsupported("do_pad")
        side = settings.max_image_size["longest_edge"]
        self.cell = Cell(side, side)
        self._long_edge, self._splits = settings.size["longest_edge"], settings.do_image_splitting
        self._tells_grid = getattr(settings, "return_row_col_info", False)

    def layout(self, size: Size) -> Layout:
        scaled = self.rules.get_resize_output_image_size(constant(0, 3, *size), self._long_edge)
        grid = self._grid(scaled) if self._splits else (1, 1)
        pictures, shortcut = [self.resized(size, scaled, (0, 0))], []
        if grid == (1, 1):
            grid = 0, 0
        else:
            pictures.append(self.resized(scaled, self.covering(grid), grid, follows=True))
            shortcut.append(self.resized(size, self.covering(grid), grid))
        pictures.append(self._thumbnail(pictures[-1].size))
        # An image that is enlarged this much loses nothing more in the next resize, and the
        # thumbnail is the same from a smaller enlargement. In a tiny one, the edges would tell.
        is_enlarged = min(size) >= 64 and (np.divide(scaled, size) >= 2).all()
        between = max(size[0] * 3 // 2, self.cell.height), max(size[1] * 3 // 2, self.cell.width)
        shortcut += [self.resized(size, between, (0, 0)), self._thumbnail(between)]
        tiles = grid[0] * grid[1] + 1
        outputs = pixels(1, tiles, 3, *self.cell.size)
        outputs["pixel_attention_mask"] = constant(np.int64(1), 1, tiles, *self.cell.size)
        if self._tells_grid:
            outputs |= {"rows": [[grid[0]]], "cols": [[grid[1]]]}
        return Layout(pictures, outputs, shortcut if is_enlarged else ())

    def _thumbnail(self, previous: Size) -> Picture:
        return self.resized(previous, self.cell.size, (1, 1), follows=True)

    def _grid(self, size: Size) -> Size:
        """The long side grows to whole tiles, the other in proportion, and then that one too."""
        (height, width), side = size, self.cell.height
        tiles, ratio = -(-max(size) // side), width / height
        if width >= height:
            return -(-int(tiles * side / ratio) // side), tiles
        return tiles, -(-int(tiles * side * ratio) // side)
