"""A progressive or arithmetic-coded JPEG is stored as a baseline one, with the same pixels."""

import io
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from captiondb.images.decode import decode
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from tests.support import image_bytes, picture, pillow_pixels


def jpegtran(data, *options):
    if not shutil.which("jpegtran"):
        pytest.skip("jpegtran is not installed")
    return subprocess.run(
        ["jpegtran", *options], input=data, capture_output=True, check=True
    ).stdout


def check_recoded(data):
    image = encode(data, ImageSettings())
    assert image.format.tiles
    assert "progressive" not in Image.open(io.BytesIO(image.file)).info
    assert np.array_equal(decode(image), pillow_pixels(data))
    assert np.array_equal(pillow_pixels(bytes(image.file)), pillow_pixels(data))
    return image


@pytest.mark.parametrize("size", [(1, 1), (17, 9), (24, 40), (101, 123)])
@pytest.mark.parametrize("sampling", [0, 1, 2, "grey"])
@pytest.mark.parametrize(
    "options", [{}, {"quality": 97}, {"quality": 2}, {"restart_marker_blocks": 3}]
)
def test_a_progressive_jpeg_gets_tiles_and_keeps_its_pixels(size, sampling, options):
    noise = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    for pixels in (picture(*size), noise, np.zeros_like(noise)):
        if sampling == "grey":
            check_recoded(image_bytes(pixels[..., 0], progressive=True, **options))
        else:
            check_recoded(image_bytes(pixels, progressive=True, subsampling=sampling, **options))


def test_its_metadata_is_kept_and_copy_keeps_its_bytes():
    data = image_bytes(picture(), orientation=6, progressive=True, comment="A note.")
    image = check_recoded(data)
    assert Image.open(io.BytesIO(image.file)).info["comment"] == b"A note."
    copied = encode(data, ImageSettings("copy"))
    assert copied.data == data
    assert encode(copied, ImageSettings()) == image
    assert encode(data, ImageSettings(short_edge_size=1000)) == image


def test_one_whose_last_scan_is_missing_stays_as_it_is():
    data = image_bytes(picture(), progressive=True)
    data = data[: data.rindex(b"\xff\xc4")] + b"\xff\xd9"
    image = encode(data, ImageSettings())
    assert image.data == data
    assert np.array_equal(decode(image), pillow_pixels(data))


@pytest.mark.parametrize(
    "scans",
    [
        "0; 1; 2;",
        "0; 1 2;",
        "0: 0 0 0 2; 1 2: 0 0 0 0; 0: 0 0 2 1; 0: 0 0 1 0; 0: 1 63 0 0; 1: 1 63 0 0; 2: 1 63 0 0;",
    ],
)
def test_other_orders_of_scans_give_the_same_picture(tmp_path, scans):
    (tmp_path / "scans").write_text(scans)
    for coding in [], ["-arithmetic"]:
        check_recoded(jpegtran(image_bytes(picture(50, 71)), "-scans", tmp_path / "scans", *coding))


@pytest.mark.parametrize("options", ["", "-progressive", "-restart 2B", "-progressive -restart 1"])
def test_an_arithmetic_jpeg_gets_tiles_and_keeps_its_pixels(options):
    noise = np.random.default_rng(0).integers(256, size=(45, 70, 3), dtype=np.uint8)
    sources = [image_bytes(noise, quality=100, subsampling=0), image_bytes(noise[..., 0])]
    sources += [image_bytes(picture(*size), subsampling=1) for size in ((1, 1), (101, 123))]
    for source in sources:
        check_recoded(jpegtran(source, "-arithmetic", *options.split()))


def test_arithmetic_photographs_keep_their_pixels(data):
    for number, path in enumerate(sorted((data / "coco/val2017").iterdir())[:6]):
        source = jpegtran(path.read_bytes(), "-arithmetic", *["-progressive"] * (number % 2))
        image = encode(source, ImageSettings(exif=False))
        assert image.format.tiles
        assert np.array_equal(decode(image), Image.open(path).convert("RGB"))
