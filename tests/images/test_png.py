"""PNGs whose chunks are all valid, and whose picture ends early."""

import io
import struct
import zlib

import png
import pytest

from captiondb.errors import BadImage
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
