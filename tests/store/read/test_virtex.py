import os
import pickle

import lmdb
import numpy as np
import pytest

import captiondb
from captiondb import CaptionDataset, CaptionDBError, LmdbReader, Loader, RandomResizedCrop
from tests.support import picture, run_cli

RECORDS = [(10 + i, picture(20 + i, 30, i), [f"caption {i}", "é"]) for i in range(12)]


def write_lmdb(path, values, **options):
    with (
        lmdb.open(str(path), subdir=False, lock=False, **options) as environment,
        environment.begin(write=True) as out,
    ):
        for key, value in values.items() if isinstance(values, dict) else enumerate(values):
            out.put(key if isinstance(key, bytes) else b"%d" % key, value)
    return path


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("core", [b"numpy._core", b"numpy.core"])
def test_every_protocol_and_numpy_version_reads(tmp_path, protocol, core):
    values = [pickle.dumps(record, protocol) for record in RECORDS]
    if core == b"numpy.core":
        values = [numpy_1(value, protocol) for value in values]
    reader = LmdbReader(write_lmdb(tmp_path / "old.lmdb", values), shuffle=False)
    assert len(reader) == 12
    for (image_id, image, captions), record in zip(reader, RECORDS, strict=True):
        assert (image_id, captions) == (record[0], record[2])
        assert image.flags.writeable and np.array_equal(image, record[1])


@pytest.mark.parametrize("lib_version", [0, 1])
def test_both_of_lmdbs_formats_read(tmp_path, lib_version):
    records = [(i, picture(1 + i % 50, 20, i), [f"caption {i}"]) for i in range(600)]
    values = map(pickle.dumps, records)
    path = write_lmdb(tmp_path / "old.lmdb", values, lib_version=lib_version, map_size=1 << 26)
    for item, record in zip(LmdbReader(path), records, strict=True):
        assert item[::2] == record[::2] and np.array_equal(item[1], record[1])


def numpy_1(value, protocol):
    """The same pickle with NumPy 1's module names, and without its optional frame."""
    if protocol < 4:
        return value.replace(b"numpy._core", b"numpy.core")
    value = value[:2] + value[11:]
    for module in (b".multiarray", b".numeric"):
        old, new = (
            bytes([len(core + module)]) + core + module for core in (b"numpy._core", b"numpy.core")
        )
        value = value.replace(old, new)
    return value


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_scalars_and_any_memory_order_read(tmp_path, protocol):
    pixels = picture(5, 7)
    layouts = [np.asfortranarray(pixels), pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0)]
    values = [pickle.dumps((np.int64(-3), image, [np.str_("hé")]), protocol) for image in layouts]
    for image_id, image, captions in LmdbReader(write_lmdb(tmp_path / "old.lmdb", values)):
        assert (image_id, captions) == (-3, ["hé"]) and np.array_equal(image, pixels)


def test_it_trains_like_a_packed_file(tmp_path):
    old = write_lmdb(tmp_path / "old.lmdb", map(pickle.dumps, RECORDS))
    captiondb.pack(RECORDS, new := tmp_path / "new.lmdb")
    # It has no index of ids, so it keeps to positions.
    readers = LmdbReader(old, percentage=50), LmdbReader(new, percentage=50, by="@position")
    datasets = (CaptionDataset(one, crop=RandomResizedCrop(16), flip=0.5) for one in readers)
    batches = [next(iter(Loader(dataset, 6))) for dataset in datasets]
    parts = LmdbReader(old).split([0.5, 0.5]), LmdbReader(new).split([0.5, 0.5], by="@position")
    assert parts[0][1].ids() == parts[1][1].ids()
    assert batches[0]["image"].equal(batches[1]["image"])
    assert batches[0]["caption"] == batches[1]["caption"]


def test_a_pickles_code_is_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = np.array([[["a"] * 3]], object)
    values = [RECORDS[0], (1, MakesAFolder(), []), (2, objects, []), (3, np.zeros((2, 2, 3)), [])]
    path = write_lmdb(tmp_path / "old.lmdb", map(pickle.dumps, values))
    reader = LmdbReader(path, shuffle=False)
    for index, cause in ((1, "mkdir"), (2, "dtype"), (3, "dtype")):
        with pytest.raises(CaptionDBError, match=f"record {index}.*{cause}"):
            reader[index]
    assert not (tmp_path / "ran").exists()
    result = run_cli("verify", path)
    assert result.returncode == 1 and "structure only" in result.stdout
    assert [f"record {i}:" in result.stdout for i in range(4)] == [False, True, True, True]


@pytest.mark.parametrize(
    ("values", "found"),
    [
        ({b"image-0001": b"x", b"num-samples": b"1"}, "2 keys.*image-0001"),
        ({b"0": b"x", b"1": b"y", b"__len__": b"2"}, "__len__"),
        ({}, "empty"),
        ([pickle.dumps({"image": 1})], "dict"),
        ([b"\xff\xd8\xff"], "not a pickle"),
    ],
)
def test_another_lmdb_is_described(tmp_path, values, found):
    with pytest.raises(CaptionDBError, match=f"other.lmdb.*{found}"):
        LmdbReader(write_lmdb(tmp_path / "other.lmdb", values))
