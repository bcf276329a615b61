"""Real faults in real files."""

import errno
import json
import os
import pickle
import shutil

import lmdb
import numpy as np
import pytest

import captiondb
from captiondb import CaptionDataset, CaptionDBError, LmdbReader, LmdbWriter, Loader, Resize
from captiondb.store import format as fmt
from tests.support import make_records, pillow_pixels, run_cli

RECORDS = make_records(40)


@pytest.fixture
def path(small_file, tmp_path):
    return shutil.copy(small_file, tmp_path / "a.lmdb")


def flip_byte_in(path, content):
    data = bytearray(path.read_bytes())
    start = data.index(content)
    while start >= 0:  # LMDB may have left earlier copies of a page.
        data[start + len(content) // 2] ^= 1
        start = data.find(content, start)
    path.write_bytes(data)


def change(path, table, key, function):
    """Rewrite one value through LMDB itself. A result of None deletes it."""
    with lmdb.open(str(path), subdir=False, lock=False, max_dbs=5) as environment:
        with environment.begin(environment.open_db(table), write=True) as transaction:
            value = function(transaction.get(key))
            transaction.delete(key) if value is None else transaction.put(key, value)
        os.truncate(path, (environment.info()["last_pgno"] + 1) * environment.stat()["psize"])


def change_header(path, **fields):
    def edited(value):
        return fmt.add_checksum(
            b"meta", b"header", json.dumps(json.loads(value[:-8]) | fields).encode()
        )

    change(path, b"meta", b"header", edited)


def batches(path):
    dataset = CaptionDataset(LmdbReader(path, shuffle=False), crop=Resize(8), caption="all")
    return Loader(dataset, 8, num_workers=2)


def test_a_file_cut_at_any_length_is_refused_as_it_opens(path):
    for size in sorted({*range(0, path.stat().st_size, 2039), 17, 24, 4096, 8192}, reverse=True):
        os.truncate(path, size)
        with pytest.raises(CaptionDBError, match="cut short" if size > 20 else "a.lmdb"):
            LmdbReader(path)


def test_a_file_cut_while_it_is_open_is_an_error_and_no_crash(path):
    reader, loader = LmdbReader(path, shuffle=False), batches(path)
    os.truncate(path, 8192)
    for read in (lambda: reader[39], lambda: list(loader), lambda: LmdbReader(path)):
        with pytest.raises(CaptionDBError, match="cut short"):
            read()


def test_a_file_that_is_being_edited_says_so(path):
    with LmdbWriter(path, "a"), pytest.raises(CaptionDBError, match="being written"):
        LmdbReader(path)


def test_an_unfinished_file_says_so(tmp_path):
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        writer.add(*RECORDS[0])
        writer.flush()
        (partial,) = (
            one for one in tmp_path.rglob("*") if one.is_file() and one.stat().st_size > 4096
        )
        shutil.copy(partial, tmp_path / "copy.lmdb")
    with pytest.raises(CaptionDBError, match="unfinished"):
        LmdbReader(tmp_path / "copy.lmdb")


def test_a_newer_format_says_to_upgrade(path):
    change_header(path, version=99, unheard_of=True)
    with pytest.raises(CaptionDBError, match=r"version 99.*Upgrade"):
        LmdbReader(path)


def test_damaged_records_raise_and_are_all_named_while_the_rest_read(path):
    flip_byte_in(path, RECORDS[3][1][-100:])
    flip_byte_in(path, b"picture 120, caption 0")
    reader = LmdbReader(path, shuffle=False)
    for index, (image_id, data, captions) in enumerate(RECORDS):
        if index in (3, 20):
            with pytest.raises(CaptionDBError, match=rf"a\.lmdb: record {index}\b"):
                reader[index]
        else:
            assert reader[index][::2] == (image_id, captions)
            assert np.array_equal(reader[index][1], pillow_pixels(data))
    with pytest.raises(CaptionDBError, match="image_id 103"):
        list(batches(path))

    found = captiondb.verify(path)
    assert not found and [damage[:2] for damage in found.damaged] == [(3, 103), (20, 120)]
    result = run_cli("verify", path)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert (
        "record 3 (image_id 103)" in result.stdout and "record 20 (image_id 120)" in result.stdout
    )


@pytest.mark.parametrize("table", [b"records", b"images"])
def test_a_valid_value_under_another_key_is_damage(path, table):
    values = []
    change(path, table, fmt.position_key(1), lambda value: values.append(value) or value)
    change(path, table, fmt.position_key(2), lambda value: values[0])
    change(path, b"meta", fmt.chunk_key(0), lambda value: None)  # No hint finds the old copy.
    with pytest.raises(CaptionDBError, match="record 2"):
        LmdbReader(path, shuffle=False)[2]


def test_a_bad_sector_is_a_damaged_record(path, monkeypatch):
    flip_byte_in(path, RECORDS[3][1][-100:])  # Kernels do not go through `os.pread`.
    bad, pread = path.read_bytes().index(RECORDS[3][1][-200:-100]), os.pread

    def failing(descriptor, length, offset):
        if 0 < offset <= bad < offset + length:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return pread(descriptor, length, offset)

    monkeypatch.setattr(os, "pread", failing)
    reason = f"the disk answered '{os.strerror(errno.EIO)}'"
    assert (3, 103, reason) in captiondb.verify(path).damaged
    with pytest.raises(CaptionDBError, match=f"record 3 is damaged: {reason}"):
        list(batches(path))


def test_a_record_with_a_right_checksum_still_cannot_run_code(path, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    key = fmt.position_key(0)
    change(
        path,
        b"records",
        key,
        lambda _: fmt.add_checksum(b"records", key, pickle.dumps(MakesAFolder())),
    )
    change(path, b"meta", fmt.chunk_key(0), lambda value: None)
    with pytest.raises(CaptionDBError, match="mkdir"):
        list(batches(path))
    assert not (tmp_path / "ran").exists()


def test_a_lost_part_of_a_large_index_costs_no_record(tmp_path):
    pixels, path = np.zeros((1, 1, 3), np.uint8), tmp_path / "a.lmdb"
    captiondb.pack([(i, pixels, ["a cat"], {"n": i}) for i in range(20_000)], path, codec="raw")
    change(path, b"meta", fmt.chunk_key(1), lambda value: bytes(len(value)))
    reader = LmdbReader(path)
    assert [record.extra["n"] for record in reader[:200].records()] == [*range(200)]
    assert reader.record(70).extra == {"n": 70}


def test_a_compacted_copy_reads_although_every_offset_is_stale(path, tmp_path):
    with lmdb.open(str(path), subdir=False, lock=False, readonly=True) as environment:
        environment.copy(str(tmp_path / "compact.lmdb"), compact=True)
    for ours, theirs in zip(batches(path), batches(tmp_path / "compact.lmdb"), strict=True):
        assert ours["image"].equal(theirs["image"]) and ours["caption"] == theirs["caption"]
    assert captiondb.verify(tmp_path / "compact.lmdb").ok


def test_a_wrong_fingerprint_is_a_problem(path):
    change_header(path, fingerprint="0" * 32)
    assert "fingerprint" in captiondb.verify(path).problems[0]


@pytest.mark.parametrize(
    ("content", "found"),
    [
        (b"", "empty"),
        (b'{"images": []}', "JSON"),
        (RECORDS[0][1], "JPEG"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"hello" * 2000, "hello"),
        (None, "folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_is_described(tmp_path, content, found):
    path = tmp_path / "x.lmdb"
    with pytest.raises(CaptionDBError, match="does not exist"):
        LmdbReader(path)
    path.mkdir() if content is None else path.write_bytes(content)
    with pytest.raises(CaptionDBError, match=f"x.lmdb.*{found}"):
        LmdbReader(path)
    assert list(tmp_path.iterdir()) == [path]
