"""A file that is overwritten in place under its readers, as `cp` does."""

import errno
import os
import pickle
import resource
import shutil
import time
from contextlib import suppress

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDataset, CaptionDBError, LmdbReader
from captiondb.store.base import DamagedRecord
from tests.store.read.test_virtex import write_lmdb
from tests.support import ROOT, run_python

COUNT = 100


def twin(path, shade, **options):
    """Twins have files of one size and layout, so every offset leads to a valid value."""
    records = [(i, np.full((40, 40, 3), shade, np.uint8), [f"{shade}"]) for i in range(COUNT)]
    captiondb.pack(records, path, codec="raw", workers=0, **options)
    return path


READS = {
    "item": lambda reader: reader[5][2],
    "record": lambda reader: reader.record(5).captions,
    "id": lambda reader: reader.by_id(5).captions,
    "scan": lambda reader: next(reader.records()).captions,
    "batch": lambda reader: [CaptionDataset(reader).__getitems__([5, 6])[0]["caption"]],
}


@pytest.fixture(params=["settled", "just written"])
def files(request, tmp_path, monkeypatch):
    """The clock stands an hour after the last change of the first, or at that very moment."""
    train, new = twin(tmp_path / "train.lmdb", 1), twin(tmp_path / "new.lmdb", 2)
    age = 3600 * 10**9 if request.param == "settled" else 0
    monkeypatch.setattr(time, "time_ns", lambda: train.stat().st_ctime_ns + age)
    return train, new


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_live_reader_fails_and_a_new_one_reads_the_new_dataset(files, read):
    train, new = files
    reader = LmdbReader(train, shuffle=False)
    assert read(reader) == ["1"] and train.stat().st_size == new.stat().st_size
    shutil.copyfile(new, train)
    with pytest.raises(CaptionDBError, match=r"train\.lmdb was overwritten") as caught:
        read(reader)
    assert not isinstance(caught.value, DamagedRecord)  # which might be skipped
    later = LmdbReader(train)
    with pytest.raises(CaptionDBError, match="overwritten"):
        read(reader)
    reader.close()
    assert read(later) == read(LmdbReader(train)) == ["2"]


def test_a_copy_that_is_under_way_or_keeps_the_time_is_noticed(files):
    train, new = files
    reader, before = LmdbReader(train), train.stat()
    with train.open("r+b") as file:
        file.write(new.read_bytes()[: before.st_size // 2])
    os.utime(train, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CaptionDBError, match="overwritten"):
        reader[0]


_UNDER_CP = """
import subprocess, sys
from contextlib import suppress
from pathlib import Path
from captiondb import CaptionDBError, LmdbReader
from tests.store.read.test_overwritten import READS

train, *twins = sys.argv[1:]
for number in range(30):
    subprocess.run(["cp", twins[number % 2], train], check=True)
    reader = LmdbReader(train, shuffle=False)
    assert not any(train in maps.read_text() for maps in Path("/proc/self").glob("maps"))
    with subprocess.Popen(["cp", twins[1 - number % 2], train]), suppress(CaptionDBError):
        while True:
            assert all(read(reader) == [f"{1 + number % 2}"] for read in READS.values())
"""


@pytest.mark.parametrize("format", ["captiondb", "virtex"])
def test_reads_that_meet_cp_end_in_an_error_and_never_a_signal(tmp_path, format):
    """A process that had the file mapped would die of SIGBUS as `cp` empties it."""
    twins = [twin(tmp_path / f"{shade}.lmdb", shade) for shade in (1, 2)]
    if format == "virtex":
        for path in twins:
            captiondb.export(path, path.with_suffix(".virtex"), format="virtex")
            path.with_suffix(".virtex").replace(path)
    result = run_python("-c", _UNDER_CP, tmp_path / "train.lmdb", *twins, cwd=ROOT)
    assert result.returncode == 0, result.stderr


def test_a_larger_dataset_opens_in_the_same_process(small_file, tmp_path):
    train = shutil.copy(small_file, tmp_path / "train.lmdb")
    reader = LmdbReader(train)
    shutil.copyfile(twin(tmp_path / "new.lmdb", 2), train)
    assert (len(reader), LmdbReader(train)[0][2]) == (40, ["2"])


def test_touching_linking_and_moving_over_it_leave_a_reader_alone(files):
    train, new = files
    reader = LmdbReader(train)
    for change in (
        train.touch,
        lambda: train.chmod(0o400),
        lambda: os.link(train, train.with_name("link")),
        lambda: new.replace(train),
    ):
        change()
        assert [read(reader) for read in READS.values()] == [["1"]] * len(READS)


@pytest.mark.parametrize("open_files", [0, resource.RLIM_INFINITY])
def test_a_shard_that_is_overwritten_is_an_error(tmp_path, monkeypatch, open_files):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (open_files, open_files))
    ours, other = (
        min(twin(tmp_path / f"{shade}", shade, shard_size="400kB").glob("shard-*"))
        for shade in (1, 2)
    )
    reader = LmdbReader(ours.parent, shuffle=False)
    ours.touch()
    assert [read(reader) for read in READS.values()] == [["1"]] * len(READS)
    shutil.copyfile(other, ours)
    for read in READS.values():
        with pytest.raises(CaptionDBError, match=f"{ours.name} is damaged, or is not the file"):
            read(reader)


def test_virtexs_file_is_watched_too(tmp_path):
    train, new = (
        write_lmdb(tmp_path / name, [pickle.dumps((1, np.zeros((4, 4, 3), np.uint8), [name]))])
        for name in "ab"
    )
    reader = LmdbReader(train)
    shutil.copyfile(new, train)
    with pytest.raises(CaptionDBError, match="overwritten"):
        reader[0]


def test_a_stale_handle_of_nfs_says_what_happened(files, monkeypatch):
    def stale(*arguments):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    reader = LmdbReader(files[0])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", stale)
        with pytest.raises(CaptionDBError, match="replaced or removed from another machine"):
            reader[0]
        reader.close()


def test_a_new_reader_opens_beside_a_stale_one_whose_file_had_the_same_number(files, monkeypatch):
    reader, fstat, old = LmdbReader(files[0]), os.fstat, set()
    for name in os.listdir("/dev/fd"):  # noqa: PTH208
        with suppress(OSError):
            if os.path.samestat(fstat(int(name)), files[0].stat()):
                old.add(int(name))
    assert old and len(reader)
    shutil.copyfile(files[1], files[0])

    def stale_if_old(descriptor):
        if descriptor in old:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return fstat(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", stale_if_old)
        assert LmdbReader(files[0])[0][2] == ["2"]
