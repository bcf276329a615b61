"""Readers and packed files as sources, and `transform`."""

import numpy as np
import pytest

from captiondb import LmdbReader, SimpleCocoCaptionsReader, pack
from captiondb.store.read.opening import open_store
from tests.support import image_bytes, make_records, picture, pillow_pixels, psnr, write_coco


def test_a_reader_packs_its_selection_before_the_shuffle_and_keeps_its_bytes(small_file, tmp_path):
    reader = LmdbReader(small_file, percentage=50)
    reader.set_epoch(7)
    records = [make_records(40)[int(key)] for key in reader.get_keys()]
    assert (
        pack(reader, tmp_path / "a.lmdb").fingerprint
        == pack(records, tmp_path / "b.lmdb").fingerprint
    )


def test_the_plain_coco_reader_packs_its_jpegs_as_they_are(tmp_path):
    write_coco(tmp_path / "coco", make_records(3))
    report = pack(SimpleCocoCaptionsReader(tmp_path / "coco"), tmp_path / "a.lmdb")
    assert report.fingerprint == pack(make_records(3), tmp_path / "b.lmdb").fingerprint


def test_a_file_repacks_over_itself_upright_and_with_its_first_size(tmp_path):
    source, path = image_bytes(picture(120, 200), orientation=6), tmp_path / "a.lmdb"
    pack([(1, source, ["a"], {"x": 1})], path, codec="copy")
    pack(path, path, overwrite=True)
    assert open_store(path).header(0).format.tiles
    assert np.array_equal(LmdbReader(path)[0][1], pillow_pixels(source))
    for settings in ({"short_edge_size": 60}, {"codec": "raw"}):
        pack(path, path, overwrite=True, **settings)
    record, image = LmdbReader(path).record(0), LmdbReader(path)[0][1]
    assert (record.original_size, image.shape) == ((200, 120), (100, 60, 3))
    assert record.extra == {"x": 1, "exif_orientation": 6}
    assert psnr(image, pillow_pixels(source)[::2, ::2]) > 25


@pytest.mark.parametrize("workers", [0, 3])
def test_a_transform_changes_and_drops_records(small_file, tmp_path, workers):
    def transform(record):
        kind = record["image_id"] % 4
        if kind == 1:
            record["image"][0] = 0  # in place
        elif kind == 2:
            return record["image_id"], record["image"][:5], ["cut"]
        record["extra"]["kind"] = kind
        return record if kind < 3 else None

    report = pack(small_file, tmp_path / "a.lmdb", transform=transform, workers=workers)
    assert (report.count, report.dropped, report.skipped) == (30, 10, 0)
    reader, store = LmdbReader(tmp_path / "a.lmdb", shuffle=False), open_store(tmp_path / "a.lmdb")
    kept, blanked, cut = make_records(3)
    assert store.image(store.header(0)).file == kept[1] and reader.record(0).extra == {"kind": 0}
    assert not reader[1][1][0].any() and np.array_equal(
        reader[1][1][1:], pillow_pixels(blanked[1])[1:]
    )
    assert reader[2][2] == ["cut"] and np.array_equal(reader[2][1], pillow_pixels(cut[1])[:5])


@pytest.mark.parametrize(
    ("transform", "kind", "message"),
    [(lambda record: record["absent"], KeyError, "image_id 100"), (bool, TypeError, "must return")],
)
def test_a_faulty_transform_stops_the_pack(small_file, tmp_path, transform, kind, message):
    with pytest.raises(kind, match=message):
        pack(small_file, tmp_path / "a.lmdb", transform=transform)
    assert not list(tmp_path.iterdir())


def test_a_transform_keeps_caption_fields_in_step_and_the_first_size(tmp_path):
    def transform(record):
        return record | {"captions": sorted(record["captions"])[:2], "image": 255 - record["image"]}

    extra = {"captions": [{"id": name} for name in "cab"]}
    pack([(1, picture(40, 60), list("cab"), extra)], tmp_path / "a.lmdb", short_edge_size=20)
    pack(tmp_path / "a.lmdb", tmp_path / "b.lmdb", transform=transform)
    record = LmdbReader(tmp_path / "b.lmdb").record(0)
    assert record.extra == {"captions": [{"id": "a"}, {"id": "b"}]} and record.original_size == (
        40,
        60,
    )
