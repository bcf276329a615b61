"""The decoder's pixels equal libjpeg-turbo's. Each test proves that the decoder did the work."""

import hashlib
import itertools
import os

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st

from captiondb.images import decode
from captiondb.images.encode import encode
from captiondb.images.jpeg import markers
from captiondb.images.resize import FILTERS
from captiondb.images.settings import ImageSettings
from tests.images.support import cjpeg, rendered
from tests.support import ROOT, image_bytes, picture, pillow_pixels, run_python

SHRINKS = 1, 2, 4, 8


def ours(image, shrink):
    """None if the decoder declines the image."""
    data = np.frombuffer(image.data, np.uint8)
    pixels = decode._decode_tiled(data, image.format.tiles, *image.format.stored_size, shrink)
    return pixels if len(pixels) else None


def turbos(source, shrink):
    """None if simplejpeg cannot be asked for that scale, which it chooses by size."""
    size = np.array(simplejpeg.decode_jpeg_header(source)[:2])
    smaller, wanted, larger = (-(-size * (8 // shrink + step) // 8) for step in (-1, 0, 1))
    if (smaller == wanted).all() or (larger == wanted).all():
        return pillow_pixels(source) if shrink == 1 else None
    height, width = wanted
    return simplejpeg.decode_jpeg(source, min_height=height, min_width=width, strict=False)


def assert_exact(source):
    image = encode(source, ImageSettings(exif=False))
    for shrink in SHRINKS:
        if (expected := turbos(source, shrink)) is not None:
            assert np.array_equal(ours(image, shrink), expected), shrink


def noise(height, width):
    """Black and white at random, which gives the largest coefficients and the longest codes."""
    return np.random.default_rng(0).integers(0, 2, (height, width, 3), np.uint8) * 255


def test_every_photograph_is_exact_at_every_scale(data):
    paths = [path for path in data.rglob("*.jpg") if path.parent.name != "jpeg"]
    sources = [path.read_bytes() for path in paths]
    common = [source for source in sources if encode(source, ImageSettings()).format.tiles]
    assert len(common) > 130
    for source in common:
        assert_exact(source)


@pytest.mark.parametrize("sampling", [0, 1, 2, "grey"])
def test_every_quality_is_exact(sampling):
    for quality, pixels in itertools.product(range(1, 101), (picture(75, 83), noise(67, 70))):
        options = {"quality": quality, "optimize": quality % 2 == 0}
        if sampling == "grey":
            assert_exact(image_bytes(pixels[..., 0], **options))
        else:
            assert_exact(image_bytes(pixels, subsampling=sampling, **options))


@pytest.mark.parametrize("sampling", [0, 1, 2])
def test_every_small_size_is_exact(sampling):
    whole = noise(35, 35) // 2 + picture(35, 35) // 2
    for height, width in itertools.product([*range(1, 19), 31, 32, 33], range(1, 36)):
        assert_exact(image_bytes(whole[:height, :width], subsampling=sampling))


@settings(max_examples=60)
@given(st.integers(0, 2), st.lists(st.integers(1, 255), min_size=128, max_size=128))
def test_any_quantization_tables_are_exact(sampling, steps):
    tables = [steps[:64], steps[64:]]
    assert_exact(image_bytes(picture(70, 90), subsampling=sampling, qtables=tables))


@pytest.mark.integration
@pytest.mark.parametrize("sampling", ["1x1", "2x1", "2x2"])
@pytest.mark.parametrize(
    "options",
    [
        *("-quality 1", "-quality 3,100", "-quality 100 -optimize", "-qslots 1,0,1"),
        *("-restart 1", "-restart 3B -optimize", "-grayscale", "-smooth 60", "-dct float"),
    ],
)
def test_what_cjpeg_writes_is_exact(sampling, options):
    for pixels in (picture(131, 77), noise(66, 129)):
        assert_exact(cjpeg(pixels, f"-sample {sampling} {options}"))


@pytest.mark.integration
@pytest.mark.parametrize(
    "options",
    [
        *(f"-sample {s}" for s in ("1x2", "3x1", "1x3", "4x1", "1x4", "4x2", "2x4", "3x2", "2x3")),
        *("-sample 2x2,2x1,1x1", "-sample 1x1,2x2,2x2", "-sample 2x1,2x1,2x1", "-rgb"),
        *("-progressive -sample 4x1", "-arithmetic -sample 4x1", "-arithmetic -rgb"),
    ],
)
def test_rare_kinds_go_through_libjpeg(options):
    source = cjpeg(picture(131, 177), options)
    image, expected = encode(source, ImageSettings()), pillow_pixels(source)
    assert not image.format.tiles or ours(image, 1) is None
    assert np.array_equal(decode.decode(image), expected)
    assert np.array_equal(rendered(image, 17, 99, 33, 150), expected[17:99, 33:150])


def test_coefficients_near_overflow_are_left_to_libjpeg():
    source = image_bytes(noise(70, 70), quality=100)
    for table in markers.read_header(source).bodies(markers.DQT):
        source = source.replace(table, table[:1] + bytes([200]) * 64)
    image = encode(source, ImageSettings())
    assert ours(image, 1) is None
    assert np.array_equal(decode.decode(image), simplejpeg.decode_jpeg(source))


def digest_of_crops():
    digest = hashlib.sha256()
    for sampling, pixels in itertools.product(range(3), (picture(300, 411), noise(290, 300))):
        source = image_bytes(pixels, subsampling=sampling, quality=95)
        assert_exact(source)
        for size, name in itertools.product((20, 41, 80, 224, 333), FILTERS):
            image = encode(source, ImageSettings())
            digest.update(rendered(image, 3, 281, 9, 298, (size, size), True, name).tobytes())
    return digest.hexdigest()


@pytest.mark.integration
def test_a_cpu_without_avx2_gives_the_same_pixels():
    code = f"from {__name__} import digest_of_crops; print(digest_of_crops())"
    result = run_python("-c", code, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, cwd=ROOT)
    assert result.stdout.strip() == digest_of_crops(), result.stderr[-3000:]
