"""PNGs whose chunks are all valid, and whose picture ends early."""

import io
import struct
import zlib

import numpy as np
import png
import pytest

from captiondb.errors import BadImage
from captiondb.images.png import top_left
from captiondb.images.probe import probe
from tests.support import picture


def file_of(chunks):
    png.write_chunks(file := io.BytesIO(), chunks)
    return file.getvalue()


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize(("greyscale", "bitdepth"), [(False, 8), (False, 16), (True, 1), (True, 4)])
def test_one_missing_row_is_noticed(interlace, greyscale, bitdepth):
    pixels = picture(13, 11)[..., : 1 if greyscale else 3].astype(int) % 2**bitdepth
    writer = png.Writer(11, 13, greyscale=greyscale, bitdepth=bitdepth, interlace=interlace)
    writer.write(file := io.BytesIO(), pixels.reshape(13, -1).tolist())
    header, (_, data), end = png.Reader(bytes=file.getvalue()).chunks()
    in_pieces = [(b"IDAT", data[at : at + 7]) for at in range(0, len(data), 7)]
    assert (
        probe(file_of([header, *in_pieces, end]), exif=True, max_pixels=1000).pixels.shape[0] == 13
    )
    row = 1 + (pixels[0].size * bitdepth + 7) // 8
    short = file_of([header, (b"IDAT", zlib.compress(zlib.decompress(data)[:-row])), end])
    with pytest.raises(BadImage, match="truncated PNG"):
        probe(short, exif=True, max_pixels=1000)


def test_a_tiny_file_that_claims_a_huge_picture_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.delattr("captiondb.images.probe.load_rgb")
    header = struct.pack(">IIBBBBB", 13_000, 13_000, 8, 6, 0, 0, 0)
    data = file_of([(b"IHDR", header), (b"IDAT", zlib.compress(bytes(52_001))), (b"IEND", b"")])
    with pytest.raises(BadImage, match="truncated PNG"):
        probe(data, exif=True, max_pixels=200_000_000)


@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize("depth", [8, 16])
def test_every_filter_is_undone_as_pypng_does_it(channels, depth):
    rng, colours = np.random.default_rng(0), {2: 4, 3: 2, 4: 6}[channels]
    for width in (1, 2, 3, 4, 5, 6, 21):
        rows = rng.integers(256, size=(20, 1 + width * channels * depth // 8), dtype=np.uint8)
        rows[:, 0] = np.arange(4, 24) % 5
        header = struct.pack(">IIBBBBB", width, 20, depth, colours, 0, 0, 0)
        data = file_of([(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")])
        expected = np.array(list(png.Reader(bytes=data).read()[2])).reshape(20, width, channels)
        assert np.array_equal(top_left(data, (20, width), 20, width), expected)
