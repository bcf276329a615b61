"""From a stored image to a resized window of it, decoding no more than the window needs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import BadImage
from captiondb.images import tiles
from captiondb.images.decode import decode_jpeg, decode_stored
from captiondb.images.encoded import ORIENTATIONS, Encoded, Form, Pixels, upright
from captiondb.images.resize import HIGH, LOW, START, STEP, Window, resize

# The decoder shrinks by averaging blocks, which blurs a little more than the filter would. It is
# used only while the filter still has this much shrinking left to do.
_LEAST_STEP = 1.0
_LEAST_SIDE = 64  # Below it, the decoder's scale cannot be asked for by size.
_TURNS = np.array([ORIENTATIONS[1], *ORIENTATIONS.values()])


class Regions:
    """One window in each of several images. The geometry is worked out for all at once."""

    def __init__(
        self,
        forms: Sequence[Form],
        windows: Window,
        flips: Sequence[bool],
        *,
        bicubic: bool,
        exact: bool,
    ) -> None:
        """`windows` are in upright pixels. With `exact`, the decoder never shrinks an image."""
        self._flips, self._bicubic = flips, bicubic
        facts = np.array([(f.height, f.width, f.orientation, f.codec == "jpeg") for f in forms])
        sizes, turns = facts[:, :2], _TURNS[facts[:, 2]]
        transposed = turns[:, 2:]
        mirrored = np.where(transposed, turns[:, 1::-1], turns[:, :2])
        spans = windows[..., LOW : HIGH + 1].astype(np.int64)

        shrinks = np.ones(len(forms), np.int64) if exact else _shrinks(windows, facts[:, 3])
        boxes = np.where(mirrored[..., None], sizes[..., None] - spans[..., ::-1], spans)
        boxes = np.where(transposed[..., None], boxes[:, ::-1], boxes)
        self._boxes, self._shrinks = boxes.reshape(-1, 4).tolist(), shrinks.tolist()

        # A shrunken image ends in a part pixel, which a mirror puts first.
        overhang = mirrored * (-sizes % shrinks[:, None])
        windows = windows.copy()
        windows[..., : START + 1] += overhang[..., None]
        windows /= shrinks[:, None, None]
        windows[..., LOW], windows[..., HIGH] = (
            np.floor(windows[..., LOW]),
            np.ceil(windows[..., HIGH]),
        )
        self._windows = windows

    def render(self, number: int, image: Encoded, out: Pixels) -> None:
        """Fill `out` (3 x height x width). The pixels are the same with tiles and without."""
        form, shrink = image.form, self._shrinks[number]
        top = left = 0
        if form.tiles:
            part, top, left, height, width = tiles.cut(image, self._boxes[number], shrink)
            pixels = decode_jpeg(part, height, width, shrink)
            top, left = top // shrink, left // shrink
        else:
            pixels = decode_stored(image, shrink)
        if form.orientation != 1:
            top, left = _upright_corner(form, shrink, top, left, pixels)
            pixels = upright(pixels, form.orientation)
        try:
            resize(
                pixels, top, left, self._windows[number], self._flips[number], self._bicubic, out
            )
        except ValueError:
            raise BadImage(
                f"it does not have the {form.width} x {form.height} pixels noted"
            ) from None


def _shrinks(windows: Window, is_jpeg: NDArray[np.int64]) -> NDArray[np.int64]:
    room = windows[..., STEP].min(axis=1) / _LEAST_STEP
    large = (windows[..., HIGH] - windows[..., LOW]).min(axis=1) >= _LEAST_SIDE
    doublings = np.searchsorted([2, 4, 8], room, side="right")
    return np.asarray(1 << doublings * is_jpeg * large)


def _upright_corner(
    form: Form, shrink: int, top: int, left: int, pixels: Pixels
) -> tuple[int, int]:
    mirror_y, mirror_x, transposed = ORIENTATIONS[form.orientation]
    height, width = (-(-side // shrink) for side in form.stored_size)
    if mirror_y:
        top = height - top - pixels.shape[0]
    if mirror_x:
        left = width - left - pixels.shape[1]
    return (left, top) if transposed else (top, left)
