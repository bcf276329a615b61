"""Every kind of image comes out as an independent decoder says it should."""

import io
import struct
import zlib

import cv2
import numpy as np
import png
import pytest
from PIL import Image, PngImagePlugin

import captiondb
from captiondb.images.decode import decode
from captiondb.images.encode import encode
from captiondb.images.settings import CODECS, ImageSettings
from tests.support import image_bytes, picture, pillow_pixels, psnr

PIXELS = picture(40, 56)
RGB = Image.fromarray(PIXELS)
ALPHA = np.linspace(0, 255, 56).astype(np.uint8)[None].repeat(40, axis=0)
RGBA = np.dstack([PIXELS, ALPHA])
# EXIF 2.3, figure 12: how a viewer turns the stored pixels.
TURNS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: np.rot90,
}


def stored(image, **settings):
    encoded = encode(image, ImageSettings(**settings))
    pixels = decode(encoded)
    assert pixels.shape == (encoded.format.height, encoded.format.width, 3)
    assert pixels.dtype == np.uint8 and pixels.flags.writeable and pixels.flags.c_contiguous
    return pixels


def on_white(colours, alpha):
    alpha = alpha[..., None] / 255
    return np.rint(colours * alpha + 255 * (1 - alpha)).astype(np.uint8)


def grey(values):
    return np.dstack([values] * 3).astype(np.uint8)


def pypng_pixels(data):
    width, height, rows, facts = png.Reader(bytes=data).read()
    samples = np.array([list(row) for row in rows]).reshape(height, width, -1)
    depth, alpha = facts["bitdepth"], np.full((height, width), 255)
    if facts["planes"] == 1 and not facts["greyscale"]:
        samples, depth = np.array(facts["palette"])[samples[..., 0]], 8
    elif "transparent" in facts:
        alpha[(samples == facts["transparent"]).all(axis=2)] = 0
    samples = samples >> 8 if depth == 16 else samples * 255 // (2**depth - 1)
    if samples.shape[2] in (2, 4):
        samples, alpha = samples[..., :-1], samples[..., -1]
    return on_white(np.broadcast_to(samples, (height, width, 3)), alpha)


def pypng_bytes(samples, **options):
    file = io.BytesIO()
    height, width = samples.shape[:2]
    png.Writer(width, height, **options).write(file, samples.reshape(height, -1).tolist())
    return file.getvalue()


def kinds():
    deep = PIXELS.astype(np.uint16) << 8 | 77
    opaque = {
        "baseline": image_bytes(PIXELS),
        "progressive": image_bytes(PIXELS, progressive=True),
        "restarts": image_bytes(PIXELS, restart_marker_blocks=3, optimize=True),
        "grey JPEG": image_bytes(RGB.convert("L")),
        "CMYK JPEG": image_bytes(RGB.convert("CMYK")),
        "10x13": image_bytes(PIXELS[:13, :10]),
        "MPO": image_bytes(RGB, "MPO", save_all=True, append_images=[RGB.rotate(90)]),
        "palette PNG": image_bytes(RGB.convert("P"), "PNG"),
        "WebP": image_bytes(PIXELS, "WEBP"),
        "CMYK TIFF": image_bytes(RGB.convert("CMYK"), "TIFF"),
        "JPEG TIFF": image_bytes(PIXELS, "TIFF", compression="jpeg"),
        "GIF": image_bytes(PIXELS, "GIF"),
        "AVIF": image_bytes(PIXELS, "AVIF"),
    }
    found = {name: (data, pillow_pixels(data)) for name, data in opaque.items()}
    for name in ("PNG", "TIFF", "BMP"):
        found[name] = image_bytes(PIXELS, name), PIXELS
    found["LZW TIFF"] = image_bytes(PIXELS, "TIFF", compression="tiff_lzw"), PIXELS
    found["float TIFF"] = image_bytes(PIXELS[..., 0] / 255, "TIFF"), grey(PIXELS[..., 0])
    for name in ("PNG", "TIFF"):
        found[f"16-bit grey {name}"] = image_bytes(deep[..., 0], name), grey(PIXELS[..., 0])
        data = cv2.imencode(f".{name.lower()}", deep[..., ::-1])[1].tobytes()
        found[f"16-bit colour {name}"] = data, PIXELS
    for name in ("PNG", "TIFF", "WEBP"):
        found[f"alpha {name}"] = image_bytes(RGBA, name, lossless=True), on_white(PIXELS, ALPHA)
    data = image_bytes(RGBA, "AVIF")
    decoded = np.asarray(Image.open(io.BytesIO(data)))
    found["alpha AVIF"] = data, on_white(decoded[..., :3], decoded[..., 3])
    palette = RGB.quantize(8)
    expected = np.where(np.asarray(palette)[..., None] == 3, 255, palette.convert("RGB"))
    found["transparent GIF"] = image_bytes(palette, "GIF", transparency=3), expected
    for name in ("PNG", "WEBP", "GIF", "TIFF"):
        frames = {"save_all": True, "append_images": [RGB.rotate(90)], "lossless": True}
        first = palette.convert("RGB")
        found[f"animated {name}"] = image_bytes(first, name, **frames), np.asarray(first)
    return found


KINDS = kinds()


def grey_tiff(data, width, bits, sample_format, photometric):
    """One row, as TIFF 6.0 lays it out. Pillow writes few of these kinds."""
    tags = {256: width, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 1}
    tags |= {279: len(data), 339: sample_format}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    return start + data + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("data", "bits", "sample_format", "photometric"),
    [
        (bytes.fromhex("000400800fff"), 12, 1, 1),
        (struct.pack("<4H", 0, 0x4000, 0x8000, 0xFFFF), 16, 1, 1),
        (struct.pack("<4H", 0xFFFF, 0xBFFF, 0x7FFF, 0), 16, 1, 0),
        (struct.pack("<4h", -9, 0x2000, 0x4000, 0x7FFF), 16, 2, 1),
        (struct.pack("<4I", 0, 1 << 30, 1 << 31, 2**32 - 1), 32, 1, 1),
        (struct.pack("<4i", -9, 1 << 29, 1 << 30, 2**31 - 1), 32, 2, 1),
        (struct.pack("<4i", 0, 0x4000, 0x8000, 0xFFFF), 32, 2, 1),
        (struct.pack("<4i", 0, 64, 128, 255), 32, 2, 1),
        (struct.pack("<4f", 1, 191 / 255, 127 / 255, 0), 32, 3, 0),
    ],
)
def test_deep_grey_runs_from_black_to_white(data, bits, sample_format, photometric):
    file = grey_tiff(data, 4, bits, sample_format, photometric)
    for image in (file, Image.open(io.BytesIO(file))):
        assert stored(image)[0].tolist() == [[level] * 3 for level in (0, 64, 128, 255)]


def test_a_dark_pgm_of_16_bits_stays_dark():
    assert stored(b"P5 2 1 65535\n" + struct.pack(">2H", 0, 255)).max() == 0


def test_the_reference_jpegs_are_what_pillow_decodes(data):
    paths = sorted((data / "images/jpeg").iterdir())
    assert len(paths) == 34
    for path in paths:
        for codec in ("auto", "copy", "raw"):
            assert np.array_equal(stored(path, codec=codec), pillow_pixels(path)), path


def test_pngsuite_is_what_pypng_decodes_on_white(data):
    paths = sorted((data / "images/png").glob("*.png"))
    assert len(paths) == 161
    for path in paths:
        assert np.array_equal(stored(path, exif=False), pypng_pixels(path.read_bytes())), path


def test_the_exif_landscapes_are_upright(data):
    paths = sorted((data / "images/exif").glob("*.jpg"))
    assert len(paths) == 9
    for path in paths:
        pixels = stored(path)
        assert pixels.shape == (1200, 1800, 3)
        assert np.array_equal(pixels, pillow_pixels(path)), path


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_comes_out_right_under_every_codec(kind):
    data, expected = KINDS[kind]
    for codec in CODECS:
        pixels = stored(data, codec=codec)
        if codec in ("jpeg", "webp"):
            assert psnr(pixels, expected) > 20, codec
        else:
            assert np.array_equal(pixels, expected), codec
    assert encode(data, ImageSettings(codec="copy")).data == data


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_shrinks_as_pillow_shrinks_it(kind):
    data, expected = KINDS[kind]
    height, width, _ = expected.shape
    size = (28, 20) if height == 40 else (width, height)
    smaller = Image.fromarray(expected.astype(np.uint8)).resize(size, Image.BILINEAR)
    assert psnr(stored(data, short_edge_size=20, codec="raw"), smaller) > 30
    assert psnr(stored(data, short_edge_size=20), smaller) > 22
    assert encode(data, ImageSettings(short_edge_size=20)).format.original_size == (height, width)


@pytest.mark.parametrize("exif", [True, False])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        ("JPEG", {"restart_marker_rows": 1}),
        ("PNG", {}),
        ("WEBP", {}),
        ("TIFF", {}),
        ("TIFF", {"compression": "tiff_lzw"}),
        ("AVIF", {}),
    ],
)
def test_orientation_is_obeyed_or_ignored_in_every_format_and_codec(format, options, exif):
    plain = pillow_pixels(image_bytes(PIXELS, format, **options))
    for orientation, turn in TURNS.items():
        data = image_bytes(PIXELS, format, orientation, **options)
        expected = turn(plain) if exif else plain
        for codec in CODECS:
            pixels = stored(data, codec=codec, exif=exif)
            assert pixels.shape == expected.shape
            least = 25 if codec in ("jpeg", "webp") else 90
            assert psnr(pixels, expected) > least, (orientation, codec)
        assert np.array_equal(stored(Image.open(io.BytesIO(data)), exif=exif), expected)
        half = Image.fromarray(expected).reduce(2)
        assert psnr(stored(data, short_edge_size=20, exif=exif), half) > 22


@pytest.mark.parametrize("depth", [1, 2, 4, 8, 16])
def test_a_grey_colour_key_is_white_at_every_depth(depth):
    for key in (0, 1, 2**depth - 2):
        samples = np.array([[key, key ^ 1, 0, 1]])
        data = pypng_bytes(samples, greyscale=True, bitdepth=depth, transparent=key)
        assert np.array_equal(stored(data), pypng_pixels(data))
        assert (stored(data)[0, 0] == 255).all()


def test_a_16_bit_colour_key_is_compared_in_all_its_bits():
    key = (0x1234, 0x5678, 0x9ABC)
    samples = np.array([[key, (0x1235, 0x5678, 0x9ABC), (0x3400, 0x7800, 0xBC00)]])
    data = pypng_bytes(samples, greyscale=False, bitdepth=16, transparent=key)
    expected = [[[255, 255, 255], [0x12, 0x56, 0x9A], [0x34, 0x78, 0xBC]]]
    assert stored(data).tolist() == expected
    opened = Image.open(io.BytesIO(data))
    assert stored(opened).tolist() == expected
    assert opened.info["transparency"] == key


def test_a_png_with_megabytes_of_metadata_is_kept():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("History", "edited " * 400_000, zip=True)
    assert np.array_equal(stored(image_bytes(PIXELS, "PNG", pnginfo=notes)), PIXELS)


def test_a_png_orientation_after_the_picture_is_obeyed():
    exif = Image.Exif()
    exif[0x0112] = 6
    body = b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    data = image_bytes(PIXELS, "PNG")
    assert np.array_equal(stored(data[:-12] + chunk + data[-12:]), TURNS[6](PIXELS))


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (PIXELS[..., 0], grey(PIXELS[..., 0])),
        (PIXELS.transpose(2, 0, 1), PIXELS),
        (PIXELS[::-1, ::2], PIXELS[::-1, ::2]),
        (RGBA, on_white(PIXELS, ALPHA)),
        (Image.fromarray(RGBA), on_white(PIXELS, ALPHA)),
        (Image.fromarray(ALPHA > 99), grey((ALPHA > 99) * 255)),
    ],
)
def test_pixels_from_python_are_stored_without_loss(image, expected):
    assert np.array_equal(stored(image), expected)


def test_a_file_is_known_by_its_content_and_not_its_name(tmp_path):
    (tmp_path / "png.jpg").write_bytes(image_bytes(PIXELS, "PNG"))
    (tmp_path / "page.jpg").write_bytes(b"\n<!DOCTYPE html><title>404 Not Found</title>")
    records = [(name, tmp_path / f"{name}.jpg", ["a caption"]) for name in ("png", "page")]
    report = captiondb.pack(records, tmp_path / "out.lmdb")
    assert (report.count, report.skipped) == (1, 1)
    assert "HTML" in (tmp_path / "out.lmdb.skipped.jsonl").read_text()
    assert np.array_equal(captiondb.LmdbReader(tmp_path / "out.lmdb")[0][1], PIXELS)
