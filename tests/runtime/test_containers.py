"""Containers and other machines that lack something."""

import errno
import multiprocessing.heap
import os
import runpy
import sys
import tempfile
from types import SimpleNamespace

import lmdb
import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader
from captiondb.fs.staging import write_failure
from captiondb.packing.settings import make_settings
from captiondb.runtime import environment, shared_memory
from captiondb.runtime.environment import memory_limit


@pytest.mark.parametrize("libc", ["with memfd", "without memfd"])
def test_a_reader_shares_its_epoch_without_dev_shm(small_file, monkeypatch, libc):
    monkeypatch.setattr(multiprocessing.heap.Arena, "_dir_candidates", ["/no/shm"])
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in uv's builds of Python
    if libc == "without memfd":
        monkeypatch.setattr(shared_memory, "ctypes", SimpleNamespace(CDLL=lambda name: None))
    else:
        monkeypatch.setattr(tempfile, "tempdir", "/no/tmp")
    shared_memory._pages.start_anew()
    reader, (receiving, sending) = LmdbReader(small_file), os.pipe()
    if not (child := os.fork()):
        os.read(receiving, 1)
        os._exit(reader.shuffle_seed)
    reader.set_epoch(7)
    os.write(sending, b".")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize(
    ("membership", "files", "limit", "threads"),
    [
        ("0::/", {"memory.max": "max"}, None, 32),
        ("0::/job/step", {"job/memory.max": 2 << 30, "job/step/memory.max": "max"}, 2 << 30, 4),
        ("4:memory:/pod", {"memory/memory.limit_in_bytes": 1 << 28}, 1 << 28, 1),
    ],
)
def test_a_memory_limit_bounds_the_threads_of_a_pack(
    tmp_path, monkeypatch, membership, files, limit, threads
):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(environment, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(environment, "CGROUPS", tmp_path)
    monkeypatch.setattr(environment, "allowed_cores", lambda: 64)
    assert (memory_limit(), make_settings().threads) == (limit, threads)
    assert make_settings(workers=50).threads == 50


@pytest.mark.parametrize(
    ("name", "error", "cause"),
    [
        ("a.lmdb", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "the disk is full"),
        ("s3://b/a", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "TMPDIR"),
        ("a.lmdb", lmdb.Error(f"mdb_txn_commit: {os.strerror(errno.EDQUOT)}"), "quota"),
        ("a.lmdb", lmdb.Error(f"mdb_txn_commit: {os.strerror(errno.EIO)}"), "the disk is full"),
    ],
)
def test_a_full_disk_is_not_blamed_on_permissions(name, error, cause):
    message = str(write_failure(name, error))
    assert cause in message and "permissions" not in message


@pytest.mark.parametrize("shard_size", [None, "1MB"])
def test_a_disk_that_is_full_from_the_start_is_told_by_the_outputs_name(
    small_file, tmp_path, monkeypatch, shard_size
):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("captiondb.store.tree.empty_file", full)
    with pytest.raises(CaptionDBError) as caught:
        captiondb.pack(small_file, tmp_path / "out", shard_size=shard_size)
    assert str(caught.value).startswith(f"{tmp_path}/out could not be written: the disk is full")


def test_windows_is_told_what_is_supported(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match="Linux and macOS, and on Windows only inside WSL 2"):
        runpy.run_path(captiondb.__file__)
