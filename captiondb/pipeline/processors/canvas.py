"""Draws images by their layouts, straight into the arrays that a processor would return."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.columns.format import DTYPES, Array
from captiondb.errors import BadImage
from captiondb.images.encoded import Blobs, Pixels
from captiondb.images.operations import program
from captiondb.images.operations.cells import Levels, cut
from captiondb.images.region import Formats, Regions, Statuses
from captiondb.images.resize import mirrored, resized_planes, roughness
from captiondb.pipeline.processors.layout import (
    PIXELS,
    Family,
    Layout,
    Outputs,
    Picture,
    batch_shape,
)

# Sharp text overshoots and is clipped in each resize, so one resize cannot stand for two. Under
# this roughness, which 96% of COCO's photographs are, a shortcut kept 52 dB, and 48 dB for text.
_ROUGH = 55


class ProcessorCanvas:
    """What the processor gives for the images, once they are flipped and their programs have run.

    Args:
        family: The processor's.
        layouts: Each image's.
        formats: Each image's.
        flipped: Which images to flip.
        steps: Their programs, if they have any.
        levels: The family's own, in another type than float32.
        allocate: Gives so many bytes for the output of this name.
    """

    def __init__(
        self,
        family: Family,
        layouts: Sequence[Layout],
        formats: Formats,
        flipped: NDArray[np.bool_],
        steps: program.Program | None,
        levels: Levels | None,
        allocate: Callable[[str, int], Pixels],
    ) -> None:
        self._family, self._layouts, self._formats = family, layouts, formats
        self._flipped, self._steps = flipped, steps
        self._levels = levels or Levels(family.levels.view(np.int32), "float32")
        self.memory = 3 * int(formats.sizes.prod(axis=1).sum())
        self._outputs: Outputs = {}
        self._slots: dict[str, list[NDArray[Any]]] = {}  # each image's part, flat, with its padding
        for name, first in layouts[0].outputs.items():
            each = [layout.outputs[name] for layout in layouts]
            if isinstance(first, list):
                self._outputs[name] = [list(row) for (row,) in each]
                continue
            kind = self._levels.type if name == PIXELS else first.dtype.name
            shape = batch_shape([one.shape for one in each])
            values = allocate(name, math.prod(shape) * DTYPES[kind].itemsize).view(DTYPES[kind])
            self._outputs[name] = Array(values.reshape(shape), kind)
            self.memory += values.nbytes
            edges = accumulate((len(one) * math.prod(shape[1:]) for one in each), initial=0)
            self._slots[name] = [values[start:stop] for start, stop in pairwise(edges)]

    def draw(self, start: int, images: Blobs) -> Statuses:
        return [self._draw(number, data) for number, data in enumerate(images.views(), start)]

    def outputs(self) -> Outputs:
        """For the batch. Each is an `Array` or a list."""
        return self._outputs

    def outputs_of(self, number: int) -> Outputs:
        """For a batch of one image, in the same memory."""
        outputs: Outputs = {}
        for name, whole in self._outputs.items():
            if isinstance(whole, list):
                outputs[name] = whole[number : number + 1]
            else:
                outputs[name] = Array(self._unpadded(name, number), whole.type)
        return outputs

    def _unpadded(self, name: str, number: int) -> NDArray[Any]:
        like = self._layouts[number].outputs[name]
        return self._slots[name][number][: like.size].reshape(like.shape)

    def _draw(self, number: int, data: memoryview) -> BadImage | None:
        rest, cell = self._slots[PIXELS][number], self._family.cell
        try:
            for picture, planes in self._pictures(number, data):
                if picture.grid != (0, 0):
                    planes = _centred(planes, self._family.covering(picture.grid))
                    rest = rest[cut(planes, cell, self._levels, self._family.lines, rest) :]
        except BadImage as fault:
            return fault
        rest[:] = 0
        for name in self._slots.keys() - {PIXELS}:
            own = self._unpadded(name, number)
            own[...] = self._layouts[number].outputs[name]
            self._slots[name][number][own.size :] = 0
        return None

    def _pictures(self, number: int, data: memoryview) -> Iterator[tuple[Picture, Pixels]]:
        """The image is decoded once: as its first picture, if nothing else needs all of it."""
        (pictures, _, shortcut), family = self._layouts[number], self._family
        if self._steps is None and not shortcut and all(one.follows for one in pictures[1:]):
            first, *pictures = pictures
            image = planes = self._decoded(number, data, first)
            yield first, planes
        else:
            size = tuple(self._formats.sizes[number].tolist())
            image = planes = self._decoded(number, data, family.resized(size, size, (0, 0)))
            if shortcut and roughness(image) < _ROUGH:
                pictures = shortcut
        for picture in pictures:
            source = planes if picture.follows else image
            planes = resized_planes(source, picture.window, picture.size, family.interpolation)
            yield picture, planes

    def _decoded(self, number: int, data: memoryview, picture: Picture) -> Pixels:
        own, window = slice(number, number + 1), picture.window
        formats, targets = Formats.of(self._formats.each[own]), np.array([picture.size])
        if self._flipped[number]:  # A crop in the middle is not always the middle of its mirror.
            window = mirrored(window, formats.each[0].width, picture.size[1])
        regions = Regions(
            formats,
            window[None],
            targets,
            self._flipped[own],
            interpolation=self._family.interpolation,
            exact=True,
        )
        planes = np.empty((3, *picture.size), np.uint8)
        (fault,) = regions.render(0, Blobs.of([data]), planes.reshape(-1))
        if fault is not None:
            raise fault
        if self._steps is not None:
            program.run(self._steps[own], planes.reshape(-1), targets, regions.ends)
        return planes


def _centred(planes: Pixels, size: tuple[int, int]) -> Pixels:
    if planes.shape[1:] == size:
        return planes
    margins = np.subtract((3, *size), planes.shape)
    return np.pad(planes, np.transpose([margins // 2, margins - margins // 2]))
