"""From a plan to pixels: the images are read into a buffer, and a renderer draws them."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

import captiondb.store.read.batches  # noqa: F401  (compiled now, so that forked workers inherit it)
from captiondb.columns.format import DTYPES, Array
from captiondb.columns.reading import StoredValue, image_nbytes, new_buffer, read_images
from captiondb.errors import BadImage
from captiondb.images.encoded import Blobs, Encoded, Pixels
from captiondb.images.masks import cropped_mask
from captiondb.images.operations import program
from captiondb.images.operations.cells import Levels
from captiondb.images.region import Formats, Regions, Statuses
from captiondb.pipeline.columns import BatchColumn
from captiondb.pipeline.plan import NEAREST, OWN, BatchPlan, ViewPlan
from captiondb.pipeline.processors.canvas import ProcessorCanvas

Allocator = Callable[[int], Pixels]

# A part is what a thread takes at a time. Larger ones cost less Python and more memory.
PART_IMAGES, _PART_BYTES = 64, 28 << 20
_SPARE_BLOCKS = 4


class Canvas(Protocol):
    """The memory of one view of a batch. Threads may draw different images on it at once."""

    memory: int  # about what all its images take to decode, in bytes

    def draw(self, start: int, images: Blobs) -> Statuses:
        """Decode, resize, augment and normalise the images from number `start` on."""

    def result(self) -> Array | list[Array]:
        """One array for all, if they have one shape and type."""


class Renderer:
    """Allocates all of a batch's memory, and draws its views on the CPU.

    Args:
        allocate: Gives the memory that a batch is to end up in.
        levels: If given, the records' own images are normalised as they are drawn.
    """

    def __init__(self, allocate: Allocator = new_buffer, levels: Levels | None = None) -> None:
        self.allocate, self.levels = allocate, levels
        self._pools: dict[str, Allocator] = defaultdict(BufferPool)  # Each serves one size best.

    def staging(self, nbytes: int) -> Pixels:
        """A buffer for encoded images, which is needed only until they are drawn."""
        return new_buffer(nbytes)

    def canvas(self, view: ViewPlan, formats: Formats) -> Canvas:
        if view.interpolation == NEAREST:
            return _MaskCanvas(view, formats)
        levels = self.levels if view.source == OWN else None
        return _ImageCanvas(view, formats, self.allocate, levels, self._pools[OWN])

    def processor_canvas(self, view: ViewPlan, formats: Formats) -> ProcessorCanvas:
        assert view.processor is not None and view.processor.family is not None
        family, steps = view.processor.family, view.program
        return ProcessorCanvas(
            family, view.layouts, formats, view.flipped, steps, self.levels, self._allocate_output
        )

    def _allocate_output(self, name: str, size: int) -> Pixels:
        if not isinstance(self.allocate, BufferPool):
            return self.allocate(size)
        # Sizes differ from batch to batch. Pages that are never touched take no memory.
        return self._pools[name](1 << (size - 1).bit_length())[:size]


class Batch:
    """A plan and its memory. Once each of its `parts` is rendered, it holds the samples."""

    def __init__(self, plan: BatchPlan, renderer: Renderer) -> None:
        self.plan, self._renderer = plan, renderer
        self._canvases: dict[str, Canvas] = {}
        self.processed: ProcessorCanvas | None = None  # in place of the canvas of the one view
        for name, view in plan.views.items():
            formats = plan.images[view.source].formats
            if view.layouts:
                self.processed = renderer.processor_canvas(view, formats)
            else:
                self._canvases[name] = renderer.canvas(view, formats)
        self._values = {name: one.read(renderer.allocate) for name, one in plan.columns.items()}

    def parts(self) -> list[slice]:
        """Runs of samples to render together."""
        count, parts = len(self.plan.headers), 1
        if self.plan.views:
            memory = max(
                (self.processed or self._canvases[name]).memory for name in self.plan.views
            )
            parts = min(max(-(-count // PART_IMAGES), -(-memory // _PART_BYTES)), count)
        edges = (count * part // parts for part in range(parts + 1))
        return [slice(start, stop) for start, stop in pairwise(edges)]

    def render(self, part: slice) -> None:
        """Read each image of a part once, and draw every view of it."""
        for source, images in self.plan.images.items():
            locations = images.locations[part]
            data = read_images(locations, into=self._renderer.staging(image_nbytes(locations)))
            for name, view in self.plan.views.items():
                if view.source == source:
                    canvas = self.processed or self._canvases[name]
                    _raise_damage(canvas.draw(part.start, data), locations)

    def render_all(self) -> "Batch":
        for part in self.parts():
            self.render(part)
        return self

    def images(self) -> dict[str, Array | list[Array]]:
        """The views of the records' own images."""
        views = self.plan.views
        return {name: self._canvases[name].result() for name in views if views[name].source == OWN}

    def columns(self) -> dict[str, BatchColumn]:
        """The joined values and pictures."""
        joined = [name for name, view in self.plan.views.items() if view.source != OWN]
        return self._values | {name: self._canvases[name].result() for name in joined}


def _raise_damage(statuses: Statuses, locations: Sequence[StoredValue]) -> None:
    if any(statuses):
        for fault, (store, header, _) in zip(statuses, locations, strict=True):
            if fault is not None:
                raise store.damaged(header.position, fault, header.image_id)


class _ImageCanvas:
    """The images end to end in one buffer, each as 3 x height x width."""

    def __init__(
        self,
        view: ViewPlan,
        formats: Formats,
        allocate: Allocator,
        levels: Levels | None,
        allocate_levels: Allocator,
    ) -> None:
        self._regions = Regions(
            formats,
            view.windows,
            view.targets,
            view.flipped,
            interpolation=view.interpolation,
            exact=view.exact,
        )
        self.memory, self._targets = self._regions.memory, view.targets
        self._pixels = self._result = allocate(int(self._regions.ends[-1]))
        self._program = view.program
        self._table = None if levels is None else levels.table
        self._type = "uint8" if levels is None else levels.type
        if levels is not None:
            self._result = allocate_levels(len(self._pixels) * levels.table.itemsize)
            if view.program is None:
                self._program = program.joined([], len(view.targets))

    def draw(self, start: int, images: Blobs) -> Statuses:
        statuses = self._regions.render(start, images, self._pixels)
        if self._program is not None:
            own = slice(start, start + len(statuses))
            sizes, ends = self._targets[own], self._regions.ends[own]
            program.run(self._program[own], self._pixels, sizes, ends, self._table, self._result)
        return statuses

    def result(self) -> Array | list[Array]:
        sizes, values = self._targets.tolist(), self._result.view(DTYPES[self._type])
        if sizes.count(sizes[0]) == len(sizes):
            return Array(values.reshape(len(sizes), 3, *sizes[0]), self._type)
        pairs = zip(np.split(values, self._regions.ends[:-1]), sizes, strict=True)
        return [Array(image.reshape(3, *size), self._type) for image, size in pairs]


class _MaskCanvas:
    """A mask keeps its file's channels and depth, which only decoding it shows."""

    def __init__(self, view: ViewPlan, formats: Formats) -> None:
        self._view, self._formats = view, formats.each
        self.memory = 3 * int(formats.sizes.prod(axis=1).sum())
        self._masks: list[Any] = [None] * len(formats.each)

    def draw(self, start: int, images: Blobs) -> Statuses:
        return [self._draw(number, data) for number, data in enumerate(images.views(), start)]

    def _draw(self, number: int, data: memoryview) -> BadImage | None:
        view, mask = self._view, Encoded(self._formats[number], data)
        target, flip = view.targets[number].tolist(), bool(view.flipped[number])
        try:
            self._masks[number] = cropped_mask(mask, view.windows[number], target, flip)
        except BadImage as fault:
            return fault
        return None

    def result(self) -> Array | list[Array]:
        if len({(mask.dtype, mask.shape) for mask in self._masks}) == 1:
            return Array(np.stack(self._masks), self._masks[0].dtype.name)
        return [Array(mask, mask.dtype.name) for mask in self._masks]


class BufferPool:
    """Reuses batches' memory: the kernel zeroes each fresh block, and freeing holds the GIL.

    A block returns only when the last array or tensor that views it is gone, so a batch that the
    user keeps never changes.
    """

    def __init__(self) -> None:
        self._lent: dict[int, tuple[weakref.ref[Pixels], Pixels]] = {}  # by the reference's id
        self._returned: deque[weakref.ref[Pixels]] = deque()

    def __call__(self, size: int) -> Pixels:
        block = self._spare(size)
        # Through a memoryview, so that views of `lent` refer to it and not straight to `block`.
        lent = np.frombuffer(block.data, np.uint8, size)
        # The callback must not be Python code: a Ctrl-C that landed in it would be swallowed.
        reference = weakref.ref(lent, self._returned.append)
        self._lent[id(reference)] = reference, block
        return lent

    def _spare(self, size: int) -> Pixels:
        while True:
            try:
                reference = self._returned.popleft()
            except IndexError:
                return np.empty(size, np.uint8)
            block = self._lent.pop(id(reference))[1]
            if size <= len(block) <= 2 * size and len(self._returned) < _SPARE_BLOCKS:
                return block
