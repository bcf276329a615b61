import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from tests.images.support import rendered
from tests.support import picture, psnr

SIDES = st.integers(1, 140)


def ours(pixels, height, width, name, flip=False):
    image, (rows, columns, _) = encode(pixels, ImageSettings("raw")), pixels.shape
    return rendered(image, 0, rows, 0, columns, (height, width), flip, name)


@settings(max_examples=400)
@given(
    SIDES, SIDES, SIDES, SIDES, st.sampled_from(["bilinear", "bicubic", "lanczos"]), st.booleans()
)
def test_any_size_is_within_rounding_of_pillow(rows, columns, height, width, name, flip):
    pixels = np.random.default_rng(rows).integers(0, 256, (rows, columns, 3), np.uint8)
    expected = Image.fromarray(pixels)
    for size in ((width, rows), (width, height)):  # Left to itself, Pillow may swap the passes.
        expected = expected.resize(size, Image.Resampling[name.upper()])
    expected = np.asarray(expected, int)[:, :: -1 if flip else 1]
    assert abs(ours(pixels, height, width, name, flip) - expected).max() <= 2


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(64, 448), (512, 512)])
def test_photographs_reach_65_db_against_pillows_width_first_and_45_in_any_order(data, size, name):
    for path in sorted((data / "coco/val2017").iterdir())[:8]:
        image, method = Image.open(path).convert("RGB"), Image.Resampling[name.upper()]
        result = ours(np.asarray(image), *size, name)
        for first, least in (((size[1], image.height), 65), ((image.width, size[0]), 45)):
            assert psnr(result, image.resize(first, method).resize(size[::-1], method)) > least


def test_flat_colours_stay_flat_however_far_they_shrink():
    pixels = np.full((40, 9000, 3), (0, 131, 255), np.uint8)
    assert (ours(pixels, 7, 3, "lanczos") == (0, 131, 255)).all()


def test_the_same_size_is_a_copy():
    pixels = picture(45, 70)
    assert np.array_equal(ours(pixels, 45, 70, "lanczos"), pixels)
