"""Windows of stored images, by the path that training takes."""

import shutil
import subprocess

import numpy as np
import pytest

from captiondb.images.encoded import Blobs
from captiondb.images.region import Formats, Regions
from tests.support import image_bytes


def rendered(image, top, bottom, left, right, size=None, flip=False, interpolation="bilinear"):
    height, width = size or (bottom - top, right - left)
    window = [
        [top, bottom, top, (bottom - top) / height],
        [left, right, left, (right - left) / width],
    ]
    regions = Regions(
        Formats.of([image.format]),
        np.array([window], float),
        np.array([[height, width]]),
        np.array([flip]),
        interpolation=interpolation,
        exact=False,
    )
    out = np.empty(3 * height * width, np.uint8)
    (fault,) = regions.render(0, Blobs.of([image.data]), out)
    if fault is not None:
        raise fault
    return out.reshape(3, height, width).transpose(1, 2, 0)


def cjpeg(pixels, options=""):
    """A file from libjpeg-turbo's own encoder, which writes kinds that Pillow cannot."""
    if not shutil.which("cjpeg"):
        pytest.skip("libjpeg-turbo's cjpeg is not on the PATH")
    command = ["cjpeg", *options.split()]
    source = image_bytes(pixels, "PPM")
    return subprocess.run(command, input=source, capture_output=True, check=True).stdout
