"""One kernel, which runs each image's list of operations and then normalises it.

An image takes all of them in turn while it is in the CPU's cache. To add an operation, give it a
code here and a branch in `_apply`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.images.encoded import Pixels
from captiondb.images.operations import colour, spatial
from captiondb.images.operations.planes import FACTOR_ONE, Planes, copy
from captiondb.runtime.native import INT, array, helper, kernel, leaf
from captiondb.runtime.simd import VECTOR

# Images x instructions x 4. An instruction is one of the codes below, and up to three arguments.
Program = NDArray[np.float64]
INSTRUCTION = 4

NOTHING, AUTOCONTRAST, EQUALIZE = 0, 1, 2
BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS = 3, 4, 5, 6  # by a factor
HUE = 7  # by a fraction of a turn
SOLARIZE = 8  # from a level up
POSTERIZE = 9  # to so many bits
BLUR = 10  # with a sigma
SHEAR_X, SHEAR_Y = 11, 12  # by a slope
TRANSLATE_X, TRANSLATE_Y = 13, 14  # by a fraction of the side
ROTATE = 15  # by an angle's cosine and sine
FILL_ROWS, FILL_COLUMNS = 16, 17  # outside a start and a stop, with a colour as 0xBBGGRR

_NO_LEVELS, _NO_RESULT = np.empty((3, 0), np.int32), np.empty(0, np.uint8)


def instructions(codes: Any, *arguments: Any) -> Program:
    """A program from its columns, which broadcast to images x instructions."""
    columns = codes, *arguments
    program = np.zeros((*np.broadcast(*columns).shape, INSTRUCTION))
    for number, column in enumerate(columns):
        program[..., number] = column
    return program


def joined(programs: Sequence[Program], images: int) -> Program:
    """One after another, for each image."""
    return np.concatenate([np.empty((images, 0, INSTRUCTION)), *programs], axis=1)


def run(
    program: Program,
    pixels: Pixels,
    sizes: NDArray[np.int64],
    ends: NDArray[np.int64],
    levels: NDArray[Any] | None = None,
    result: Pixels = _NO_RESULT,
) -> None:
    """Change the images (3 x height x width) that end at `ends` in flat `pixels`.

    `levels` is 3 x 256 integers of 2 or 4 bytes. With it, each pixel's entry is then put at the
    pixel's own index in `result`, seen as that type.
    """
    if levels is None:
        _run(program, pixels, sizes, ends, _NO_LEVELS, 0, result)
    else:
        _run(program, pixels, sizes, ends, levels.astype(np.int32), levels.itemsize, result)


def compile_program() -> None:
    """Make the kernel ready, so that workers do not each have to."""
    sizes = np.empty((0, 2), np.int64)
    run(np.empty((0, 0, INSTRUCTION)), _NO_RESULT, sizes, sizes.ravel())


@leaf
def _matrix(
    code: int, first: float, second: float, height: int, width: int
) -> tuple[float, float, float, float, float, float]:
    if code == ROTATE:  # counterclockwise, about the centre
        cosine, sine, x, y = first, -second, width / 2, height / 2
        return cosine, sine, cosine * -x + sine * -y + x, -sine, cosine, sine * x + cosine * -y + y
    right = -float(int(first * width)) if code == TRANSLATE_X else 0.0
    down = -float(int(first * height)) if code == TRANSLATE_Y else 0.0
    return 1.0, first * (code == SHEAR_X), right, first * (code == SHEAR_Y), 1.0, down


@helper
def _apply(image: Planes, code: int, first: float, second: float, third: float) -> None:
    data, plane = image.data, image.height * image.pitch
    factor = int(first * FACTOR_ONE + 0.5)
    if BRIGHTNESS <= code <= CONTRAST:
        colour.scale_about(data, plane, colour.mean_grey(image) if code == CONTRAST else 0, factor)
    elif code == SATURATION:
        colour.saturate(data, plane, factor)
    elif code == HUE:
        colour.turn_hue(data, plane, int((first + 1) * colour.TURN + 0.5) % colour.TURN)
    elif code == SOLARIZE:
        colour.solarize(data, plane, int(first))
    elif code == POSTERIZE:
        colour.posterize(data, plane, int(first))
    elif AUTOCONTRAST <= code <= EQUALIZE:
        colour.spread_levels(image, code == EQUALIZE)
    elif code == SHARPNESS:
        spatial.sharpen(image, factor)
    elif code == BLUR and first > 0:
        spatial.blur(image, first)
    elif SHEAR_X <= code <= ROTATE:
        spatial.warp(image, _matrix(code, first, second, image.height, image.width))
    elif FILL_ROWS <= code <= FILL_COLUMNS:
        spatial.fill_margins(image, code == FILL_ROWS, first, second, int(third))


@leaf
def _look_up(result: Any, levels: Any, pixels: Pixels, start: int, plane: int) -> None:
    for channel in range(3):
        for at in range(start + channel * plane, start + (channel + 1) * plane):
            result[np.uint64(at)] = levels[channel, pixels[np.uint64(at)]]


@kernel(
    array("float64", 3),
    array("uint8", writable=True),
    array("int64", 2),
    array("int64"),
    array("int32", 2),
    INT,
    array("uint8", writable=True),
    on_demand=True,
)
def _run(
    program: Program,
    pixels: Pixels,
    sizes: NDArray[np.int64],
    ends: NDArray[np.int64],
    levels: NDArray[np.int32],
    item_size: int,
    result: Pixels,
) -> None:
    if not len(program) == len(sizes) == len(ends) or program.shape[2] != INSTRUCTION:
        raise ValueError("the program does not fit the images")
    if len(result) < item_size * len(pixels) or (item_size and levels.shape != (3, 256)):
        raise ValueError("the levels or the result do not fit the images")
    for i in range(len(program)):
        height, width = sizes[i, 0], sizes[i, 1]
        start, pitch = ends[i] - 3 * height * width, -(-width // VECTOR) * VECTOR
        if min(height, width) < 1 or start < 0 or ends[i] > len(pixels):
            raise ValueError("an image lies outside the pixels")
        # Rows that are not whole vectors are worked on in a copy where they are.
        rows = 3 * height if pitch != width and program.shape[1] else 0
        data = np.empty(rows * pitch, np.uint8) if rows else pixels[start : ends[i]]
        for row in range(rows):
            copy(data, row * pitch, pixels, start + row * width, width)
        for step in program[i]:
            _apply(Planes(data, height, width, pitch), int(step[0]), step[1], step[2], step[3])
        for row in range(rows):
            copy(pixels, start + row * width, data, row * pitch, width)
        if item_size == 2:
            _look_up(result.view(np.int16), levels, pixels, start, height * width)
        elif item_size == 4:
            _look_up(result.view(np.int32), levels, pixels, start, height * width)
