"""PNGs and arrays are stored in tiles, which give exactly their pixels."""

import ctypes
import io
import struct

import numpy as np
import pytest
import zstandard
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import captiondb
from captiondb import CaptionDBError, LmdbReader, LmdbWriter
from captiondb.images import lossless
from captiondb.images.decode import decode
from captiondb.images.encode import as_file, encode
from captiondb.images.encoded import TILED_PNG, Encoded, ImageFormat
from captiondb.images.settings import ImageSettings
from tests.images.support import rendered
from tests.support import image_bytes, pillow_pixels


def noisy(height=110, width=200):
    return np.random.default_rng(0).integers(100, 140, (height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("size", [(1, 1), (96, 96), (97, 33), (5, 400), (200, 193)])
def test_any_box_has_the_pictures_own_pixels(size):
    rng = np.random.default_rng(1)
    pixels = rng.integers(256, size=(*size, 3), dtype=np.uint8)
    image = Encoded(ImageFormat(TILED_PNG, *size, size), lossless.tiled(pixels))
    assert np.array_equal(decode(image), pixels)
    for _ in range(30):
        (top, bottom), (left, right) = (sorted(rng.choice(n + 1, 2, replace=False)) for n in size)
        assert np.array_equal(
            rendered(image, top, bottom, left, right), pixels[top:bottom, left:right]
        )


def test_the_manuals_description_is_enough_to_read_a_tile():
    pixels = noisy(20, 110)
    data = lossless.tiled(pixels)
    channels, _, first_end, second_end = struct.unpack_from("<4I", data)
    frame = zstandard.decompress(data[16 + first_end : 16 + second_end])
    planes = np.frombuffer(frame, np.uint8).reshape(3, 20, 32)[..., :14]
    green, red, blue = planes.cumsum(1, np.uint8).cumsum(2, np.uint8)
    assert channels == 3
    assert np.array_equal(np.dstack([red + green, green, blue + green]), pixels[:, 96:])


def test_tiles_decode_through_python_where_the_c_function_is_not_exported():
    out, frame = ctypes.create_string_buffer(5), zstandard.compress(b"tiles")
    call = ctypes.CFUNCTYPE(*[ctypes.c_size_t] * 5)(lossless._python_decompress)
    address = np.frombuffer(frame, np.uint8).ctypes.data
    assert call(ctypes.addressof(out), 4, address, len(frame)) == 0
    assert (call(ctypes.addressof(out), 5, address, len(frame)), out.raw) == (5, b"tiles")


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_an_export_and_a_mask_have_the_pngs_channels_and_the_export_its_texts(tmp_path, mode):
    (texts := PngInfo()).add_text("parameters", "a cat, 20 steps")
    source = Image.fromarray(noisy()).convert(mode)
    captiondb.pack([(1, image_bytes(source, "PNG", pnginfo=texts), ["a"])], tmp_path / "a.lmdb")
    reader = LmdbReader(tmp_path / "a.lmdb")
    assert reader.info["format_version"] == 4
    assert np.array_equal(reader[0][1], source.convert("RGB"))
    assert np.array_equal(reader.join(mask=tmp_path / "a.lmdb").columns(0)["mask"], source)
    captiondb.export(reader, tmp_path / "out", format="folder")
    exported = Image.open(next(tmp_path.glob("out/images/*/*.png")))
    assert exported.info["parameters"] == "a cat, 20 steps"
    assert np.array_equal(exported, source)


def test_what_tiles_cannot_hold_or_would_enlarge_stays_a_png():
    photo = Image.fromarray(noisy())
    (clear := photo.convert("RGBA")).putpixel((199, 109), (1, 2, 3, 254))
    drawing = Image.fromarray(np.tile(noisy(1, 200), (110, 1, 1))[:, np.arange(800) % 200])
    photo.save(frames := io.BytesIO(), "PNG", save_all=True, append_images=[clear.convert("L")])
    for data in (
        *(image_bytes(one, "PNG") for one in (clear, photo.convert("P"), drawing)),
        image_bytes(photo, "PNG", 6),
        image_bytes(photo, "PNG", transparency=(100, 100, 100)),
        frames.getvalue(),
    ):
        assert encode(data, ImageSettings()).data == data
    data = image_bytes(photo, "PNG", 1)
    assert encode(data, ImageSettings("copy")).data == data
    for given in (data, photo, noisy(), encode(data, ImageSettings("copy"))):
        image = encode(given, ImageSettings())
        assert image.format.codec == TILED_PNG
        assert np.array_equal(decode(image), pillow_pixels(data))


@pytest.mark.parametrize("options", [{}, {"shard_size": "1MB"}])
def test_only_a_dataset_with_such_a_picture_is_refused_by_earlier_releases(
    tmp_path, monkeypatch, options
):
    records = [(1, image_bytes(noisy()), ["a"]), (2, noisy(), ["b"])]
    captiondb.pack(records[:1], tmp_path / "old", **options)
    captiondb.pack(records, tmp_path / "new", **options)
    captiondb.pack(records[:1], tmp_path / "edited")
    with LmdbWriter(tmp_path / "edited", "a") as writer:
        writer.update(1, noisy())
    for module in ("format", "manifest"):
        monkeypatch.setattr(f"captiondb.store.{module}.NEWEST_VERSION", 2)
    assert len(LmdbReader(tmp_path / "old")) == 1
    for name in ("new", "edited"):
        with pytest.raises(CaptionDBError, match=r"version 4, .* Upgrade"):
            LmdbReader(tmp_path / name)


def test_a_lossless_webp_gets_tiles_unless_it_holds_more_than_rgb():
    pixels = np.random.default_rng(0).integers(256, size=(100, 128, 3), dtype=np.uint8)
    data = image_bytes(pixels, "WEBP", lossless=True)
    image = encode(data, ImageSettings())
    assert image.format.codec == TILED_PNG
    assert np.array_equal(pillow_pixels(as_file(image).data), pixels)
    assert encode(encode(data, ImageSettings("copy")), ImageSettings()) == image
    with_alpha = image_bytes(np.dstack([pixels, pixels[..., 0]]), "WEBP", lossless=True)
    turned = image_bytes(pixels, "WEBP", 6, lossless=True)
    for other in with_alpha, turned, image_bytes(pixels, "WEBP"):
        assert encode(other, ImageSettings()).data == other
