"""Network disks whose locks are refused, or hold on one machine only."""

import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

import captiondb
from captiondb import CaptionDBError, ColumnWriter, LmdbReader, LmdbWriter
from captiondb.fs import locks
from captiondb.store.read.cache_quota import CacheQuota
from tests.support import make_records


def mount(monkeypatch, folder, kind, options):
    device = folder.stat().st_dev
    line = f"9 1 {os.major(device)}:{os.minor(device)} / /d rw shared:1 - {kind} a:/d {options}\n"
    (folder / "mountinfo").write_text(line)
    monkeypatch.setattr(locks, "MOUNTS", folder / "mountinfo")


@pytest.fixture(params=["refused", "local"])
def move_to(request, monkeypatch, tmp_path_factory):
    """Takes the test to the machine of this name. No machine sees another's locks."""

    def flock(descriptor, operation):
        if request.param == "refused":
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if request.param == "local":
        mount(monkeypatch, tmp_path_factory.mktemp("proc"), "lustre", "rw,localflock")
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    return lambda name: monkeypatch.setattr(socket, "gethostname", lambda: name)


@contextmanager
def refused_on_a_second_machine(move_to):
    move_to("second")
    with pytest.raises(CaptionDBError, match=r"being written by a process on first\."):
        yield
    move_to("first")


@pytest.mark.parametrize("shard_size", [None, "1MB"])
def test_a_second_machine_cannot_join_in_a_pack(move_to, tmp_path, shard_size):
    def records():
        yield from make_records(3)
        with refused_on_a_second_machine(move_to):
            captiondb.pack(make_records(1, 7), tmp_path / "out", shard_size=shard_size)

    move_to("first")
    captiondb.pack(records(), tmp_path / "out", shard_size=shard_size, workers=0)
    assert sorted(item[0] for item in LmdbReader(tmp_path / "out")) == [100, 101, 102]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_edit_keeps_out_other_editors_and_warns_of_readers(move_to, small_file, tmp_path, logs):
    path = shutil.copy(small_file, tmp_path / "a.lmdb")
    move_to("first")
    with LmdbWriter(path, "a") as writer:
        writer.remove(100)
        with refused_on_a_second_machine(move_to):
            locks.WriteLock(path, "a.lmdb")
    assert len(LmdbReader(path)) == 39 and "locks do not reach other machines" in logs[0]


def edit(source, output):
    with LmdbWriter(shutil.copy(source, output), "a") as writer:
        writer.remove(100)


def add_columns(source, output):
    with ColumnWriter(output, "a", shard_size="1MB") as writer:
        writer.add(100, score=1)


def export_damaged(source, output):
    image = make_records(40)[30][1]
    output.write_bytes(source.read_bytes().replace(image[-50:], bytes(50)))
    with pytest.raises(CaptionDBError, match="damaged"):
        captiondb.export(output, output.with_name("never"), format="coco")


WRITERS = {
    "export of a file": lambda *paths: captiondb.export(*paths, format="virtex"),
    "export of a folder": lambda *paths: captiondb.export(*paths, format="coco"),
    "export that fails": export_damaged,
    "pack": captiondb.pack,
    "shards": lambda *paths: captiondb.pack(*paths, shard_size="100kB"),
    "edit": edit,
    "columns": add_columns,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_no_writer_leaves_its_lease_or_its_thread_behind(move_to, small_file, tmp_path, writer):
    threads = set(threading.enumerate())
    WRITERS[writer](small_file, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert not list(tmp_path.rglob(".*"))
    assert not [one for one in set(threading.enumerate()) - threads if "lease" in one.name]


HOLDER = """
import fcntl, pathlib, socket, sys
from captiondb.fs import locks

def refuse(*arguments):
    raise OSError(38, "no locks")

fcntl.flock, socket.gethostname, locks.LEASE_SECONDS = refuse, lambda: "first", 2.0
lock = locks.WriteLock(pathlib.Path(sys.argv[1]), "a")
print(flush=True)
sys.stdin.read()
print(lock.is_held)
lock.release()
"""


@pytest.fixture
def holder(tmp_path):
    """A process on the machine `first`, which has the lease of the file `a`."""
    (tmp_path / "a").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path / "a"], **pipes) as process:
        assert process.stdout.readline() == "\n"
        yield process
        process.kill()


@pytest.mark.parametrize("machine", ["first", "second"])
def test_a_dead_writers_lease_is_taken_over(holder, move_to, tmp_path, machine):
    holder.kill()
    holder.wait()
    assert len(list(tmp_path.iterdir())) == 2
    move_to(machine)
    lock = locks.WriteLock(tmp_path / "a", "a")
    assert lock.is_held
    lock.release()
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_suspended_writer_finds_its_lease_lost_and_leaves_the_new_one(holder, move_to, tmp_path):
    holder.send_signal(signal.SIGSTOP)
    move_to("second")
    lock = locks.WriteLock(tmp_path / "a", "a")
    holder.send_signal(signal.SIGCONT)
    assert holder.communicate("")[0] == "False\n" and lock.is_held
    lock.release()


def test_a_lease_holds_although_its_machines_clock_is_behind(
    holder, move_to, tmp_path, monkeypatch
):
    monkeypatch.setattr("time.time", lambda: 1e10)
    with refused_on_a_second_machine(move_to):
        locks.WriteLock(tmp_path / "a", "a")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_neither_has_nor_ends_the_lease(move_to, tmp_path):
    lock = locks.WriteLock(tmp_path / "a", "a", os.O_CREAT)
    if not (child := os.fork()):
        with suppress(BaseException):
            was_held = lock.is_held
            lock.release()
            os._exit(was_held)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and lock.is_held
    lock.release()


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("ext4", "rw", True),
        ("lustre", "rw,flock", True),
        ("nfs4", "rw,local_lock=none", True),
        ("nfs", "rw,nolock,local_lock=all", False),
    ],
)
def test_mounts_say_how_far_locks_reach(tmp_path, monkeypatch, kind, options, expected):
    mount(monkeypatch, tmp_path, kind, options)
    lock = locks.WriteLock(tmp_path / "mountinfo", "a")
    lock.release()
    assert lock.reaches_all == expected


def test_a_shared_cache_counts_what_other_machines_have_added(move_to, tmp_path, monkeypatch):
    monkeypatch.setattr("captiondb.store.read.cache_quota.RECOUNT_AFTER", 0)
    quota = CacheQuota(tmp_path, 1_000_000)
    os.close(quota.enter("0" * 32))
    (other := tmp_path / f"{'1' * 32}.cache").mkdir()
    (other / "0").write_bytes(bytes(900_000))  # Its count was lost in a race.
    os.utime(other, (0, 0))
    with (tmp_path / f"{'0' * 32}.cache/0").open("wb") as file:
        quota.grow(file.fileno(), 0, 500_000)
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 1_000_000
