"""SigLIP 2 NaFlex: an image in its own proportions, as at most so many patches."""

from typing import Any

import numpy as np

from captiondb.images.operations.cells import Cell
from captiondb.pipeline.processors.layout import Family, Layout, Size, pixels


class NaFlex(Family):
    """Every image is padded to the most patches, and a mask tells which are its own."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.cell = Cell(settings.patch_size, settings.patch_size, channels_last=True)
        self._most = settings.max_num_patches

    def layout(self, size: Size) -> Layout:
        scaled = self.rules.get_image_size_for_max_num_patches(*size, self.cell.height, self._most)
        rows, columns = self.grid_of(scaled)
        outputs = pixels(1, self._most, self.cell.values) | {
            "pixel_attention_mask": (np.arange(self._most)[None] < rows * columns).astype(np.int32),
            "spatial_shapes": np.array([[rows, columns]]),
        }
        return Layout([self.resized(size, scaled, (rows, columns))], outputs)
