import json
import os
import shutil

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader, LmdbWriter, verify
from captiondb.store.read.opening import open_store
from tests.store.read.test_damage import flip_byte_in
from tests.support import ROOT, image_bytes, picture, pillow_pixels, run_cli, run_python

RECORDS = [
    (
        i,
        image_bytes(picture(100, 120, i)),
        [f"caption {i}.", "words " * 80],
        {"n": i, "url": "x" * 400},
    )
    for i in range(60)
]


@pytest.fixture
def path(tmp_path):
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        for record in RECORDS:
            writer.add(*record)
            if record[0] == 31:
                writer.flush()
    return tmp_path / "a.lmdb"


def salvaged_ids(path):
    reader = LmdbReader(path, shuffle=False)
    for (image_id, image, captions), record in zip(reader, reader.records(), strict=True):
        assert (captions, record.extra) == RECORDS[image_id][2:]
        assert np.array_equal(image, pillow_pixels(RECORDS[image_id][1]))
    return [record.image_id for record in reader.records()]


@pytest.mark.integration
def test_changed_bytes_anywhere_give_the_right_record_or_an_error(tmp_path):
    result = run_python("-m", "tests.audit.damage", tmp_path, 150, cwd=ROOT)
    outcomes = json.loads(result.stdout)
    assert not outcomes["failures"], result.stderr
    assert outcomes["error"] > 30 and outcomes["right"] > 30


def test_salvage_copies_all_but_the_damaged_records(path, tmp_path):
    flip_byte_in(path, RECORDS[3][1][-100:])
    flip_byte_in(path, b"caption 20.")
    result = run_cli("verify", path, "--salvage", tmp_path / "b.lmdb")
    assert result.returncode == 1 and "Salvaged 58 records" in result.stdout
    assert salvaged_ids(tmp_path / "b.lmdb") == [i for i in range(60) if i not in (3, 20)]
    assert verify(tmp_path / "b.lmdb").ok


def test_a_file_whose_first_pages_are_gone_is_salvaged_whole(path, tmp_path):
    expected = open_store(path).fingerprint
    with path.open("r+b") as file:
        file.write(bytes(8192))
    with pytest.raises(CaptionDBError):
        verify(path)
    found = verify(path, salvage=tmp_path / "b.lmdb")
    assert not found.ok and found.salvaged == 60
    assert open_store(tmp_path / "b.lmdb").fingerprint == expected


@pytest.mark.parametrize("share", [0.5, 0.8, 0.99])
def test_a_truncated_file_gives_up_what_is_left_of_it(path, tmp_path, share):
    size = int(path.stat().st_size * share)
    os.truncate(path, size)
    left = path.read_bytes()
    whole = [
        i
        for i, data, texts, _ in RECORDS
        if data in left and texts[0].encode() in left and b'{"n":%d,' % i in left
    ]
    found = verify(path, salvage=tmp_path / "b.lmdb")
    assert "cut short" in found.problems[0]
    ids = salvaged_ids(tmp_path / "b.lmdb")
    # The pages that lead to the last few may lie past the cut.
    assert set(ids) <= set(whole) and found.salvaged == len(ids) >= len(whole) - 16


def test_images_are_found_although_the_page_that_lists_them_is_gone(path, tmp_path):
    data = bytearray(path.read_bytes())
    data[:8192] = bytes(8192)
    for start in range(0, len(data), 4096):  # Only the images' leaves have nodes with this flag.
        node = start + int.from_bytes(data[start + 16 : start + 18], "little")
        if data[start + 10] == 2 and data[node + 4 : node + 8] == b"\1\0\x08\0":
            data[start : start + 4096] = bytes(4096)
    path.write_bytes(data)
    verify(path, salvage=tmp_path / "b.lmdb")
    assert salvaged_ids(tmp_path / "b.lmdb") == list(range(60))


def test_salvage_does_not_bring_back_what_an_edit_replaced(path, tmp_path):
    with LmdbWriter(path, "a") as writer:
        writer.update(59, captions=["the new caption"])
    flip_byte_in(path, b"the new caption")
    assert verify(path, salvage=tmp_path / "b.lmdb").salvaged == 59


def test_salvage_overwrites_nothing_and_needs_something_to_copy(path, tmp_path):
    with pytest.raises(CaptionDBError, match="already exists"):
        verify(path, salvage=shutil.copy(path, tmp_path / "b.lmdb"))
    path.write_text("no dataset")
    with pytest.raises(CaptionDBError, match="no valid record"):
        verify(path, salvage=tmp_path / "c.lmdb")


@pytest.mark.parametrize("damage", ["last byte", "first pages"])
def test_an_edited_file_is_salvaged_in_its_new_state_or_with_a_warning(
    path, tmp_path, damage, logs
):
    with LmdbWriter(path, "a") as writer:
        for image_id in range(60):
            writer.update(image_id, captions=["new"])
    data = path.read_bytes()
    path.write_bytes(data[:-1] if damage == "last byte" else bytes(8192) + data[8192:])
    assert verify(path, salvage=tmp_path / "b.lmdb").salvaged >= 55
    captions = {record.captions[0] for record in LmdbReader(tmp_path / "b.lmdb").records()}
    assert captions == {"new"} or any("before the edit" in line for line in logs)


def test_shards_are_salvaged_into_one_file_if_it_is_named_as_one(small_file, tmp_path):
    captiondb.pack(small_file, tmp_path / "shards", shard_size="100kB")
    captiondb.verify(tmp_path / "shards", salvage=tmp_path / "a.lmdb")
    assert (tmp_path / "a.lmdb").is_file()
    assert [r.image_id for r in LmdbReader(tmp_path / "a.lmdb").records()] == [*range(100, 140)]
