"""Every kind of frame, at every sample precision, is packed right or refused with the reason."""

import numpy as np
import pytest
from PIL import Image

import captiondb
from captiondb.errors import BadImage
from captiondb.images.decode import decode, decode_stored
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from tests.images.support import cjpeg, rendered
from tests.support import image_bytes, picture, psnr

PIXELS = picture(403, 611)


@pytest.mark.integration
@pytest.mark.parametrize("options", [*map(str, range(1, 8)), "1 -restart 2"])
@pytest.mark.parametrize("grey", [False, True])
def test_a_lossless_jpeg_keeps_its_pixels_at_any_scale(options, grey):
    original = Image.fromarray(PIXELS).convert("L" if grey else "RGB")
    image = encode(cjpeg(original, f"-lossless {options}"), ImageSettings())
    original = original.convert("RGB")
    assert np.array_equal(decode(image), original)
    for shrink in (2, 4, 8):
        assert np.array_equal(decode_stored(image, shrink), original.reduce(shrink))
    small = rendered(image, 0, 403, 0, 611, (32, 32))
    assert psnr(small, original.resize((32, 32), Image.BILINEAR)) > 40


@pytest.mark.integration
def test_a_lossless_jpeg_goes_through_packing_training_and_the_audits(tmp_path):
    source, path = cjpeg(PIXELS, "-lossless 1"), tmp_path / "data.lmdb"
    captiondb.pack([(1, source, ["one"]), (2, source, ["two"])], path)
    reader = captiondb.LmdbReader(path)
    crop = captiondb.CaptionDataset(reader, crop=captiondb.Resize(32))[0]["image"]
    assert psnr(crop.permute(1, 2, 0), Image.fromarray(PIXELS).resize((32, 32))) > 35
    assert not captiondb.verify(path).problems


@pytest.mark.integration
@pytest.mark.parametrize("grey", [False, True])
def test_a_damaged_lossless_jpeg_is_refused(grey):
    source = cjpeg(PIXELS[..., 0] if grey else PIXELS, "-lossless 1")
    with pytest.raises(BadImage, match="damaged"):
        encode(source[:5000] + source[9000:], ImageSettings())


@pytest.mark.integration
@pytest.mark.parametrize(
    ("precision", "options"),
    [
        *((12, kind) for kind in ("", "-progressive", "-arithmetic")),
        *((bits, "-lossless 1") for bits in range(2, 17) if bits != 8),
    ],
)
def test_other_precisions_are_refused_by_name(precision, options):
    with pytest.raises(BadImage, match=f"{precision}-bit samples.*convert"):
        encode(cjpeg(picture(), f"-precision {precision} {options}"), ImageSettings())


@pytest.mark.parametrize(
    ("frame", "reason"),
    [*((n, "hierarchical") for n in (5, 6, 7, 13, 14, 15)), (11, "lossless JPEG with arithmetic")],
)
def test_frames_that_libjpeg_does_not_read_are_refused_by_name(frame, reason):
    source = image_bytes(picture()).replace(b"\xff\xc0", bytes([0xFF, 0xC0 + frame]))
    with pytest.raises(BadImage, match=f"{reason}.*convert"):
        encode(source, ImageSettings())


def test_a_baseline_scan_under_a_lossless_frame_is_refused():
    with pytest.raises(BadImage, match="damaged"):
        encode(image_bytes(PIXELS).replace(b"\xff\xc0", b"\xff\xc3"), ImageSettings())
