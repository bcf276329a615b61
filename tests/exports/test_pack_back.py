"""An export packs back, with no flags, to the records that it was made from."""

import io

import numpy as np
import pytest
from PIL import Image

import captiondb
from captiondb import export
from captiondb.exports import FORMATS
from tests.support import image_bytes, picture, pillow_pixels


@pytest.fixture(params=FORMATS)
def format(request):
    if request.param == "parquet":
        pytest.importorskip("pyarrow")
    return request.param


def packed_back(source, format, folder):
    """By id: pixels, captions and extra fields."""
    export(source, folder / "out", format=format)
    report = captiondb.pack(folder / "out", folder / "back.lmdb")
    assert (report.skipped, report.unlisted_files) == (0, 0)
    reader = captiondb.LmdbReader(folder / "back.lmdb", shuffle=False)
    return {reader[i][0]: (*reader[i][1:], reader.record(i).extra) for i in range(len(reader))}


def test_awkward_records_come_back(format, awkward, awkward_file, tmp_path):
    found = packed_back(awkward_file, format, tmp_path)
    ids = [record[0] for record in awkward]
    assert list(found) == (sorted(ids) if format == "coco" else ids)
    for image_id, file, captions, extra in awkward:
        pixels, found_captions, found_extra = found[image_id]
        assert np.array_equal(pixels, pillow_pixels(file)) and found_captions == captions
        if format == "coco":  # It has to give a file its name, and a caption its id.
            for name in {"file_name", "captions"} - extra.keys():
                found_extra.pop(name, None)
        assert found_extra == ({} if format == "virtex" else extra)


def test_real_coco_comes_back_with_its_fingerprint(format, data, coco_file, tmp_path):
    found = packed_back(coco_file, format, tmp_path)
    source = captiondb.SimpleCocoCaptionsReader(data / "coco", "train")
    assert list(found) == [image_id for image_id, _ in source.id_filename]
    for image_id, path in source.id_filename[::10]:
        assert np.array_equal(found[image_id][0], pillow_pixels(path))
    again = captiondb.pack(data / "coco", tmp_path / "again.lmdb", split="train")
    back = captiondb.pack(tmp_path / "out", tmp_path / "back2.lmdb")
    assert back.captions == 250
    assert (back.fingerprint == again.fingerprint) == (format != "virtex")


@pytest.mark.parametrize("ids", [[-(2**63), -5, 0, 5, 2**63 - 1], ["1", "2", "3"]])
def test_ids_keep_their_type(format, ids, tmp_path):
    captiondb.pack([(i, picture(8, 8), ["a caption"]) for i in ids], tmp_path / "in.lmdb")
    assert list(packed_back(tmp_path / "in.lmdb", format, tmp_path)) == ids


def test_captions_that_are_json_stay_text(format, tmp_path):
    captions = [['["a","b"]'], ['{"caption": "x"}', "[]"], ['[{"role":"user","content":"x"}]']]
    with captiondb.LmdbWriter(tmp_path / "in.lmdb") as writer:
        for number, own in enumerate(captions):
            writer.add(number, picture(8, 8), own)
    found = packed_back(tmp_path / "in.lmdb", format, tmp_path)
    assert [own for _, own, _ in found.values()] == captions


def test_raw_pixels_come_back(format, tmp_path):
    captiondb.pack([(1, picture(), ["a caption"])], tmp_path / "in.lmdb", codec="raw")
    assert np.array_equal(packed_back(tmp_path / "in.lmdb", format, tmp_path)[1][0], picture())


def test_a_virtex_file_is_a_source_too(format, tmp_path):
    captiondb.pack([(1, picture(), ["a caption"])], tmp_path / "in.lmdb")
    export(tmp_path / "in.lmdb", tmp_path / "virtex.lmdb", format="virtex")
    pixels, captions, _ = packed_back(tmp_path / "virtex.lmdb", format, tmp_path)[1]
    assert np.array_equal(pixels, picture()) and captions == ["a caption"]


def test_an_ignored_orientation_stays_ignored(format, tmp_path):
    names = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")
    records = [(name, image_bytes(picture(), name, 6), ["a caption"]) for name in names]
    captiondb.pack(records, tmp_path / "in.lmdb", exif=False)
    found = packed_back(tmp_path / "in.lmdb", format, tmp_path)
    for name in names:
        assert np.array_equal(found[name][0], pillow_pixels(image_bytes(picture(), name))), name


def exif_block(endian, kind=3):
    def number(value, size):
        return value.to_bytes(size, endian)

    turn = number(0x0112, 2) + number(kind, 2) + number(1, 4)
    turn += number(6, 2) + bytes(2) if kind == 3 else number(6, 4)
    make = number(0x010F, 2) + number(2, 2) + number(4, 4) + b"Cam\0"
    start = (b"MM" if endian == "big" else b"II") + number(42, 2) + number(8, 4)
    return b"Exif\0\0" + start + number(2, 2) + make + turn + bytes(4)


@pytest.mark.parametrize(
    ("tag", "make"),
    [
        ({"exif": exif_block("big")}, "Cam"),
        ({"exif": exif_block("little")}, "Cam"),
        ({"exif": exif_block("big", kind=4)}, None),
        ({"xmp": b'<rdf:Description tiff:Orientation="6"/>'}, None),
    ],
)
def test_a_jpeg_loses_an_ignored_orientation_and_keeps_its_picture_data(tag, make, tmp_path):
    file = image_bytes(picture(), **tag)
    assert pillow_pixels(file).shape == (64, 48, 3)
    captiondb.pack([(1, file, ["a caption"])], tmp_path / "in.lmdb", exif=False)
    assert export(tmp_path / "in.lmdb", tmp_path / "out", format="coco").converted == 0
    written = next((tmp_path / "out/train2017").iterdir()).read_bytes()
    assert np.array_equal(pillow_pixels(written), pillow_pixels(image_bytes(picture())))
    assert written.endswith(file[file.index(b"\xff\xda") :])
    assert Image.open(io.BytesIO(written)).getexif().get(0x010F) == make
