import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from captiondb.images.encode import encode
from captiondb.images.jpeg import tiles
from captiondb.images.settings import ImageSettings
from tests.images.support import rendered
from tests.support import image_bytes, picture, pillow_pixels

SAMPLINGS = ["444", "422", "420", "440", "411", "Gray"]


def jpeg(pixels, sampling, orientation=1, quality=90):
    """Pillow cannot write every sampling, so the EXIF block is put in afterwards."""
    data = simplejpeg.encode_jpeg(pixels, quality, colorsubsampling=sampling)
    exif = Image.Exif()
    exif[0x0112] = orientation
    block = exif.tobytes()
    return data[:2] + b"\xff\xe1" + (len(block) + 2).to_bytes(2, "big") + block + data[2:]


def span(draw, size, least=1):
    low = draw(st.integers(0, size - least))
    return low, draw(st.integers(low + least, size))


@pytest.fixture(autouse=True, scope="module")
def narrowest_tiles():
    """Small test images would otherwise get one tile a row."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "INDEX_SHARE", 100)
        yield


@settings(max_examples=600)
@given(
    st.data(),
    st.integers(1, 150),
    st.integers(1, 150),
    st.sampled_from(SAMPLINGS),
    st.integers(1, 8),
)
def test_a_tiled_crop_equals_the_same_box_of_pillows_decode(drawn, height, width, sampling, turn):
    quality = drawn.draw(st.sampled_from([20, 90, 100]))
    source = jpeg(picture(height, width, height), sampling, turn, quality)
    image, whole = encode(source, ImageSettings()), pillow_pixels(source)
    assert image.format.tiles
    for _ in range(3):
        (top, bottom), (left, right) = (span(drawn.draw, size) for size in whole.shape[:2])
        assert np.array_equal(
            rendered(image, top, bottom, left, right), whole[top:bottom, left:right]
        )


@settings(max_examples=150)
@given(st.data(), st.sampled_from([0, 1, 2]), st.booleans(), st.integers(0, 9))
def test_optimised_tables_and_restart_markers_tile_exactly_too(drawn, sampling, optimise, interval):
    options = {"subsampling": sampling, "optimize": optimise, "restart_marker_blocks": interval}
    ramp = (
        np.linspace(0, 235, 130)[None, :, None] + picture(70, 130) // 16
    )  # Its DC steps are small.
    source = image_bytes(ramp.astype(np.uint8), **options)
    image, whole = encode(source, ImageSettings()), pillow_pixels(source)
    assert image.format.tiles
    assert np.array_equal(pillow_pixels(bytes(image.file)), whole)
    (top, bottom), (left, right) = span(drawn.draw, 70), span(drawn.draw, 130)
    assert np.array_equal(rendered(image, top, bottom, left, right), whole[top:bottom, left:right])


@settings(max_examples=250)
@given(st.data(), st.sampled_from(SAMPLINGS), st.integers(1, 8), st.sampled_from([5, 9, 17, 40]))
def test_tiles_never_change_a_resized_crop_at_any_decoder_scale(drawn, sampling, turn, size):
    height, width = drawn.draw(st.tuples(st.integers(130, 200), st.integers(130, 200)))
    source = jpeg(picture(height, width), sampling, turn)
    tiled, plain = encode(source, ImageSettings()), encode(source, ImageSettings("copy"))
    box = (*span(drawn.draw, tiled.format.height, 64), *span(drawn.draw, tiled.format.width, 64))
    assert np.array_equal(rendered(tiled, *box, (size, size)), rendered(plain, *box, (size, size)))


def test_every_reference_jpeg_crops_exactly(data):
    rng, tiled = np.random.default_rng(0), 0
    paths = [*(data / "images/jpeg").iterdir(), *(data / "images/exif").glob("*.jpg")]
    assert len(paths) == 34 + 9
    for path in paths:
        image, whole = encode(path, ImageSettings()), pillow_pixels(path)
        tiled += bool(image.format.tiles)
        for _ in range(8):
            (top, bottom), (left, right) = (
                sorted(rng.choice(n + 1, 2, False)) for n in whole.shape[:2]
            )
            box = whole[top:bottom, left:right]
            assert np.array_equal(rendered(image, top, bottom, left, right), box), path.name
    assert tiled >= 35  # The rest are progressive, CMYK, in several scans, or a PNG.


def test_a_crop_reads_nothing_of_the_rows_below_it():
    source = jpeg(picture(200, 200), "420")
    image = encode(source, ImageSettings())
    half = source[: len(source) // 2].ljust(len(source), b"\0")
    blanked = image._replace(data=half + image.data[len(source) :])
    assert np.array_equal(rendered(blanked, 5, 60, 9, 190), pillow_pixels(source)[5:60, 9:190])


def test_tiling_keeps_the_source_file_as_it_is(data):
    for path in (data / "coco/val2017").iterdir():
        assert encode(path, ImageSettings()).file == path.read_bytes()
