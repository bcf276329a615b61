"""Network disks whose locks are refused, or hold on one machine only."""

import errno
import fcntl
import os
import shutil
import socket

import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader, LmdbWriter
from captiondb.fs import leases, locks
from captiondb.store.read.cache_quota import CacheQuota
from tests.support import make_records


def mount(monkeypatch, folder, kind, options):
    device = folder.stat().st_dev
    line = f"9 1 {os.major(device)}:{os.minor(device)} / /d rw shared:1 - {kind} a:/d {options}\n"
    (folder / "mountinfo").write_text(line)
    monkeypatch.setattr(locks, "_MOUNTS", folder / "mountinfo")


@pytest.fixture(params=["refused", "local"])
def move_to(request, monkeypatch, tmp_path_factory):
    """Takes the test to the machine of this name. No machine sees another's locks."""

    def flock(descriptor, operation):
        if request.param == "refused":
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if request.param == "local":
        mount(monkeypatch, tmp_path_factory.mktemp("proc"), "lustre", "rw,localflock")
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(leases, "_RENEWED_EVERY", 0.01)
    return lambda name: monkeypatch.setattr(socket, "gethostname", lambda: name)


@pytest.mark.parametrize("shard_size", [None, "1MB"])
def test_a_second_machine_cannot_join_in_a_pack(move_to, tmp_path, shard_size):
    def records():
        yield from make_records(3)
        move_to("second")
        with pytest.raises(CaptionDBError, match="being written by a process on first"):
            captiondb.pack(make_records(1, 7), tmp_path / "out", shard_size=shard_size)

    move_to("first")
    captiondb.pack(records(), tmp_path / "out", shard_size=shard_size, workers=0)
    assert sorted(item[0] for item in LmdbReader(tmp_path / "out")) == [100, 101, 102]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_edit_keeps_out_other_editors_and_fails_a_reader(move_to, small_file, tmp_path, logs):
    path = shutil.copy(small_file, tmp_path / "a.lmdb")
    move_to("first")
    with LmdbWriter(path, "a") as writer:
        writer.remove(100)
        with pytest.raises(CaptionDBError, match="being written by a process on first"):
            move_to("second")
            descriptor = os.open(path, os.O_RDWR)
            try:
                locks.lease_if_needed(descriptor, path, "a.lmdb")
            finally:
                os.close(descriptor)
    assert len(LmdbReader(path)) == 39 and "locks do not reach other machines" in logs[0]


def test_a_dead_writers_lease_is_taken_over(move_to, tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "_WATCHED_FOR", 0.02)
    (tmp_path / "lease").write_text("gone 0123 7")
    lease = leases.Lease(tmp_path / "lease", alone_here=True)
    assert (tmp_path / "lease").read_text().startswith(socket.gethostname())
    lease.release()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "options", "for_files", "for_folders"),
    [
        ("ext4", "rw", True, True),
        ("lustre", "rw,flock", True, True),
        ("nfs4", "rw,local_lock=none", True, False),
        ("nfs", "rw,nolock,local_lock=all", False, False),
    ],
)
def test_mounts_say_how_far_locks_reach(
    tmp_path, monkeypatch, kind, options, for_files, for_folders
):
    mount(monkeypatch, tmp_path, kind, options)
    for path, expected in ((tmp_path / "mountinfo", for_files), (tmp_path, for_folders)):
        descriptor = os.open(path, os.O_RDONLY)
        assert locks.locks_reach_all(descriptor) == expected
        os.close(descriptor)


def test_a_shared_cache_counts_what_other_machines_have_added(move_to, tmp_path, monkeypatch):
    monkeypatch.setattr("captiondb.store.read.cache_quota._RECOUNT_AFTER", 0)
    quota = CacheQuota(tmp_path, 1_000_000)
    os.close(quota.enter("0" * 32))
    (other := tmp_path / f"{'1' * 32}.cache").mkdir()
    (other / "0").write_bytes(bytes(900_000))  # Its count was lost in a race.
    os.utime(other, (0, 0))
    with (tmp_path / f"{'0' * 32}.cache/0").open("wb") as file:
        quota.grow(file.fileno(), 0, 500_000)
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 1_000_000
