"""Damage is refused with a reason, harmless oddities are kept, and limits are ours alone."""

import io
import random
import struct
import sys
import warnings
import zlib

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile

from captiondb.errors import BadImage
from captiondb.images.decode import decode
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from tests.support import ROOT, image_bytes, picture, pillow_pixels, run_python

PIXELS = picture(40, 56)
RGB = Image.fromarray(PIXELS)
JPEGS = {
    "baseline": image_bytes(PIXELS),
    "restarts": image_bytes(PIXELS, restart_marker_rows=1),
    "progressive": image_bytes(PIXELS, progressive=True),
    "CMYK": image_bytes(RGB.convert("CMYK")),
}
FILES = JPEGS | {
    **{name: image_bytes(PIXELS, name) for name in ("PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF")},
    "lossless WebP": image_bytes(PIXELS, "WEBP", lossless=True),
    "LZW TIFF": image_bytes(PIXELS, "TIFF", compression="tiff_lzw"),
    "JPEG TIFF": image_bytes(PIXELS, "TIFF", compression="jpeg"),
}


@pytest.fixture(params=[False, True], ids=["default", "LOAD_TRUNCATED_IMAGES"])
def any_pillow_setting(request, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)
    yield
    assert ImageFile.LOAD_TRUNCATED_IMAGES is request.param


def stored(data, **settings):
    return decode(encode(data, ImageSettings(**settings)))


def is_refused(data):
    try:
        encode(data, ImageSettings())
    except BadImage:
        return True
    return False


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def scan_start(data):
    at = data.index(b"\xff\xda") + 2
    return at + int.from_bytes(data[at : at + 2], "big")


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def grey_png(side, compressed):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", compressed) + png_chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", FILES)
def test_a_file_cut_anywhere_is_refused_unless_its_picture_is_whole(kind, any_pillow_setting):
    data = FILES[kind]
    for length in [*range(40, len(data) - 40, 29), *range(len(data) - 40, len(data))]:
        try:
            pixels = stored(data[:length])
        except BadImage as error:
            assert "truncated" in str(error) or "damaged" in str(error)
        else:
            assert length > 0.9 * len(data)
            assert np.array_equal(pixels, pillow_pixels(data)), length


@pytest.mark.parametrize("kind", JPEGS)
def test_a_cut_jpeg_is_refused_although_it_ends_as_a_whole_one_does(kind, any_pillow_setting):
    data = JPEGS[kind]
    with pytest.raises(BadImage, match="JPEG"):
        stored(data[:-60] + b"\xff\xd9")


def test_a_cut_jpeg_is_refused_although_its_thumbnail_is_whole():
    data = JPEGS["progressive"]
    with pytest.raises(BadImage, match="truncated"):
        stored(data[:2] + segment(0xE1, b"Exif\0\0" + JPEGS["baseline"]) + data[2:-60])


def test_any_changed_byte_of_a_pngs_picture_is_refused(any_pillow_setting):
    data = FILES["PNG"]
    for at in range(8, len(data) - 12, 37):
        assert is_refused(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]), at


def test_a_stream_that_its_decoder_rejects_is_refused(any_pillow_setting):
    gif, tiff = FILES["GIF"], FILES["LZW TIFF"]
    for data in (
        grey_png(4, b"\x78\x9c" + b"\xff" * 20),
        gif[:1000] + b"\xff" * 40 + gif[1040:],
        tiff[:100] + b"\xff" * 40 + tiff[140:],
    ):
        with pytest.raises(BadImage, match=r"damaged|truncated"):
            stored(data)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty file"),
        (b"\xef\xbb\xbf <html>", "HTML"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic" + bytes(40), "HEIC"),
        (b"\0\0\0\x18ftypmsf1\0\0\0\0msf1hevc" + bytes(40), "HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif" + bytes(40), "damaged AVIF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "not an image.*%!PS"),
        (FILES["PNG"][:20], "truncated or damaged PNG"),
        (b"\xff\xd8", "truncated"),
    ],
)
def test_the_reason_says_what_was_found(data, reason):
    with pytest.raises(BadImage, match=reason):
        stored(data)


def test_a_path_that_cannot_be_read_is_refused(tmp_path):
    with pytest.raises(BadImage, match="missing file"):
        stored(tmp_path / "absent.jpg")
    with pytest.raises(BadImage, match="unreadable file"):
        stored(tmp_path)


def after_soi(extra):
    return lambda data: data[:2] + extra + data[2:]


def before(marker, extra):
    return lambda data: data.replace(marker, extra + marker, 1)


ODDITIES = {
    "stray bytes in the header": before(b"\xff\xdb", b"stray bytes"),
    "stray bytes before the scan": before(b"\xff\xda", b"\0\0\0"),
    "fill bytes": before(b"\xff\xd9", b"\xff\xff\xff"),
    "stray bytes at the end": before(b"\xff\xd9", b"\x12\x34\x56"),
    "zeros at the end": before(b"\xff\xd9", bytes(300)),
    "a comment at the end": before(b"\xff\xd9", segment(0xFE, b"made by a camera")),
    "trailing data": lambda data: data + b"<html>\xff\xd8\xff\xda" + bytes(range(256)),
    "EXIF that is noise": after_soi(segment(0xE1, b"Exif\0\0" + bytes(range(99)))),
    "EXIF that is cut short": after_soi(segment(0xE1, b"Exif\0\0MM\0*\0\0\0\x08\0\x09\x01")),
    "a broken colour profile": after_soi(segment(0xE2, b"ICC_PROFILE\0\x07\x02noise")),
    "a broken MPF index": after_soi(segment(0xE2, b"MPF\0noise")),
    "an unknown JFIF version": lambda data: data.replace(b"JFIF\0\x01", b"JFIF\0\x02"),
}


@pytest.mark.parametrize("oddity", ODDITIES)
@pytest.mark.parametrize("kind", JPEGS)
def test_a_harmless_oddity_is_kept_without_a_warning(kind, oddity):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pixels = stored(ODDITIES[oddity](JPEGS[kind]))
    assert np.array_equal(pixels, pillow_pixels(JPEGS[kind]))


@pytest.mark.parametrize("kind", ["baseline", "CMYK"])
def test_the_zeroed_scan_header_that_some_phones_write_is_kept(kind):
    data, at = JPEGS[kind], scan_start(JPEGS[kind])
    assert np.array_equal(stored(data[: at - 3] + bytes(3) + data[at:]), pillow_pixels(data))


@pytest.mark.parametrize("kind", JPEGS)
def test_an_odd_header_does_not_hide_damage(kind):
    data = ODDITIES["an unknown JFIF version"](ODDITIES["stray bytes in the header"](JPEGS[kind]))
    assert is_refused(data[:-60] + b"\xff\xd9")


def test_a_harmless_warning_does_not_hide_an_error():
    data, at = JPEGS["baseline"], scan_start(JPEGS["baseline"])
    no_chroma_table = data.replace(b"\xff\xdb\0\x43\x01", b"\xff\xdb\0\x43\x02")
    assert is_refused(no_chroma_table[: at - 3] + bytes(3) + data[at:])

    data = JPEGS["progressive"]
    at = data.rindex(b"\xff\xc4")
    for stray in range(16):
        assert is_refused(data[:at] + bytes(stray) + segment(0xDB, b"\x09") + data[at:])


def test_a_dc_code_that_the_file_does_not_define_is_damage():
    """The tiler adds codes to an optimised table, and must not find them in the file itself."""
    data = image_bytes(np.full((8, 8), 128, np.uint8), optimize=True)
    # Its only codes are 0 for a DC size of 0, and 0 for the end of a block.
    assert data[scan_start(data) :] == bytes([0b00_111111]) + b"\xff\xd9"
    assert is_refused(data[:-3] + bytes([0b10000_1_0_1]) + b"\xff\xd9")


@pytest.mark.parametrize("kind", FILES)
def test_data_after_the_picture_is_harmless_in_every_format(kind):
    assert np.array_equal(stored(FILES[kind] + bytes(100)), pillow_pixels(FILES[kind]))


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_broken_exif_is_harmless_in_other_formats(format):
    data = image_bytes(PIXELS, format, lossless=True, exif=b"Exif\0\0" + bytes(range(99)))
    assert np.array_equal(stored(data), PIXELS)


@pytest.mark.parametrize(("progressive", "share"), [(False, 1), (True, 0.95)])
def test_we_catch_about_as_much_damage_as_a_strict_libjpeg(data, progressive, share):
    rng, ours, theirs = random.Random(0), 0, 0
    for path in sorted((data / "coco/train2017").iterdir()):
        whole = path.read_bytes()
        if progressive:
            whole = image_bytes(pillow_pixels(whole), progressive=True)
        assert not is_refused(whole)
        for fill in (rng.randbytes, bytes, lambda length: b"") * (1 if progressive else 2):
            at, length = rng.randrange(len(whole) // 4, len(whole) - 200), rng.randint(8, 128)
            damaged = whole[:at] + fill(length) + whole[at + length :]
            ours += is_refused(damaged)
            try:
                simplejpeg.decode_jpeg(damaged, min_height=1, min_width=1, strict=True)
            except ValueError:
                theirs += 1
    print(f"caught {ours}, and strict simplejpeg {theirs}")
    assert ours >= share * theirs > 75


@pytest.mark.parametrize("kind", FILES)
def test_the_pixel_limit_is_max_pixels_whatever_pillows_is(kind, monkeypatch):
    expected = pillow_pixels(FILES[kind])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.array_equal(stored(FILES[kind], max_pixels=40 * 56), expected)
    with pytest.raises(BadImage, match=r"56 x 40 is over 2,239 pixels.*--max-pixels"):
        stored(FILES[kind], max_pixels=40 * 56 - 1)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(FILES[kind]))


def test_max_pixels_reaches_beyond_pillows_default_limit():
    """The file is too short for its size, and is read far enough to find that out."""
    side = 16_000
    data = grey_png(side, zlib.compress(bytes(side))[:-9])
    assert side**2 > 2 * Image.MAX_IMAGE_PIXELS
    with pytest.raises(BadImage, match="too large"):
        stored(data)
    with pytest.raises(BadImage, match="truncated PNG"):
        stored(data, max_pixels=side**2)


def resized_jpeg(data, marker, side):
    at = data.index(marker) + 5
    return data[:at] + struct.pack(">HH", side, side) + data[at + 4 :]


REFUSE_ALL = """
import pathlib, re, sys
from captiondb.errors import BadImage
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

before = peak()
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        encode(path, ImageSettings())
    except BadImage as error:
        print(path.name, error)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_small_file_that_claims_a_huge_picture_takes_little_memory(tmp_path):
    huge = struct.pack("<HH", 60_000, 60_000)
    tiff = FILES["TIFF"]
    for tag, side in ((256, 56), (257, 40)):
        tiff = tiff.replace(*(struct.pack("<HHII", tag, 4, 1, n) for n in (side, 60_000)))
    webp, bmp = FILES["lossless WebP"], FILES["BMP"]
    claims = {
        "baseline": resized_jpeg(JPEGS["baseline"], b"\xff\xc0", 60_000),
        "progressive": resized_jpeg(JPEGS["progressive"], b"\xff\xc2", 60_000),
        "png": grey_png(60_000, zlib.compress(bytes(100))),
        "tiff": tiff,
        "bmp": bmp[:18] + struct.pack("<II", 60_000, 60_000) + bmp[26:],
        "webp": webp[:21] + struct.pack("<I", 2**28 - 1) + webp[25:],
        # Its frame asks to be cleared afterwards, for which Pillow fills a buffer as it opens it.
        "gif": b"GIF89a" + huge + b"\0\0\0!\xf9\x04\x08\0\0\0\0,\0\0\0\0" + huge + b"\0\x08\0;",
    }
    under_the_limit = {
        "short-baseline": resized_jpeg(JPEGS["baseline"], b"\xff\xc0", 15_000),
        "short-progressive": resized_jpeg(JPEGS["progressive"], b"\xff\xc2", 15_000),
    }
    for name, content in (claims | under_the_limit).items():
        (tmp_path / name).write_bytes(content)
    result = run_python("-c", REFUSE_ALL, tmp_path, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    *lines, kilobytes = result.stdout.splitlines()
    reasons = dict(line.split(":")[0].split(" ", 1) for line in lines)
    expected = dict.fromkeys(claims, "too large") | dict.fromkeys(under_the_limit, "truncated JPEG")
    assert reasons == expected
    assert int(kilobytes) < 30_000


def test_a_damaged_table_is_caught_after_a_valid_picture_like_it():
    Image.radial_gradient("L").convert("RGB").save(file := io.BytesIO(), "JPEG")
    valid = bytearray(file.getvalue())
    assert encode(valid, ImageSettings()).format.tiles
    valid[valid.index(b"\xff\xc0") + 12] = 3  # The first component names a table that is absent.
    with pytest.raises(BadImage):
        encode(valid, ImageSettings())
