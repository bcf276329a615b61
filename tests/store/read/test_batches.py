"""Batches are read by the index's offsets alone, with xxhash's own function for the checksums."""

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDBError
from captiondb.store.read.opening import open_store
from tests.support import ROOT, run_python

# XXH3 has other steps for up to 16, 128 and 240 bytes, and for each further 1,024.
WIDTHS = [*range(1, 400), 682, 683, 33_335]
PIXELS = [
    np.random.default_rng(width).integers(0, 256, (1, width, 3), np.uint8) for width in WIDTHS
]
RECORDS = [(i, pixels, ["x" * i], {"n": "y" * i}) for i, pixels in enumerate(PIXELS)]


def without_trees(content):
    """With the leaves of records, images and extras unusable, only offsets find their values."""
    data = bytearray(content)
    for start in range(2 * 4096, len(data), 4096):
        first = start + int.from_bytes(data[start + 16 : start + 18], "little")
        is_leaf = data[start : start + 12] == (start // 4096).to_bytes(8, "little") + b"\0\0\2\0"
        if is_leaf and data[first + 6 : first + 9] == b"\x08\0\0":
            data[start : start + 16] = bytes(16)
    return data


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("batches") / "a.lmdb"
    captiondb.pack(RECORDS, path, codec="raw", workers=0)
    path.write_bytes(without_trees(path.read_bytes()))
    assert len(captiondb.verify(path).damaged) == len(RECORDS)
    return path


def check_every_record(path):
    store, count = open_store(path), len(RECORDS)
    for order in (range(count), np.random.default_rng(0).permutation(count).tolist()):
        for position, (header, image, extra) in zip(order, store.read_full(order), strict=True):
            assert (header.image_id, header.captions, extra) == (position, *RECORDS[position][2:])
            assert bytes(image.data) == PIXELS[position].tobytes()


def test_values_of_every_length_pass_their_checksums(path):
    check_every_record(path)


def test_reading_works_if_xxhash_exports_no_function(path):
    program = """
import ctypes, sys
import numba, torch

class Library(ctypes.CDLL):
    def __getattr__(self, name):
        if name.startswith("XXH"):
            raise AttributeError(name)
        return super().__getattr__(name)

ctypes.CDLL = Library
from tests.store.read.test_batches import check_every_record
check_every_record(sys.argv[1])
"""
    result = run_python("-c", program, path, cwd=ROOT)
    assert result.returncode == 0, result.stderr


def test_images_go_into_a_given_buffer_if_it_has_room(path):
    store = open_store(path)
    headers, due = store.headers([7, 300, 8]), b"".join(PIXELS[i].tobytes() for i in (7, 300, 8))
    buffer = np.zeros(sum(header.location.image_length for header in headers), np.uint8)
    assert np.shares_memory(store.images(headers, buffer).data, buffer)
    assert buffer.tobytes().startswith(due)
    buffer[:] = 0
    assert store.images(headers, buffer[:100]).data.tobytes() == due and not buffer[100:].any()


@pytest.mark.parametrize("position", [5, 42, 66, 366])
def test_any_changed_byte_of_a_value_or_its_checksum_is_damage(path, tmp_path, position):
    content, value = path.read_bytes(), PIXELS[position].tobytes()
    start = open_store(path).header(position).location.image_offset
    end = start + len(value)
    assert content[start:end] == value
    for at in [*range(start, end, 17), *range(end, end + 8)]:
        copy = tmp_path / f"{at}.lmdb"
        copy.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(CaptionDBError, match=f"record {position} .*image fails its checksum"):
            open_store(copy).with_images([position - 1, position, position + 1])
        copy.unlink()
