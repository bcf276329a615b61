import errno
import fcntl
import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader
from captiondb.store.read.cache_quota import CacheQuota
from tests.remote_datasets import COUNT, FILE, SHARDS, epoch_of, on_shards
from tests.support import ROOT, make_records

RANK = """
import sys
from captiondb import LmdbReader
from tests.remote_datasets import loader_of
url, rank = sys.argv[1:]
for batch in loader_of(LmdbReader(url), rank=int(rank), world_size=2):
    print(*batch["image_id"][batch["valid"]].tolist(), flush=True)
"""


def start_rank(url, rank):
    command = [sys.executable, "-c", RANK, url, str(rank)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def held_in(folder):
    return sum(max(path.stat().st_size, path.stat().st_blocks * 512) for path in files_in(folder))


def test_with_room_for_everything_the_second_epoch_downloads_nothing(s3, url, packed):
    size = LmdbReader(url).info["size"]
    epoch_of(LmdbReader(url, cache_limit=size))
    assert s3.meter.bytes_sent < 1.5 * size
    reader = LmdbReader(url, cache_limit=size)
    s3.meter.log.clear()
    assert epoch_of(reader, 1) == epoch_of(LmdbReader(packed / "one.lmdb"), 1)
    assert [item[0] for item in reader] == [item[0] for item in LmdbReader(packed / "one.lmdb")]
    assert s3.meter.log == []


@pytest.mark.parametrize(
    ("url", "share", "block"),
    [(FILE, 0, None), (SHARDS, 0.3, None), (FILE, 0.3, 24), (SHARDS, 0, 24)],
    indirect=["url"],
)
def test_with_less_room_two_machines_transfer_little_more_than_the_dataset(
    s3, url, tmp_path, share, block
):
    size = LmdbReader(url).info["size"]
    limit, sent = int(share * size), []
    for epoch in range(2 if share else 1):
        s3.meter.log.clear()
        ids = []
        for rank in range(2):
            reader = LmdbReader(
                url, shuffle_block=block, cache_dir=tmp_path / str(rank), cache_limit=limit
            )
            ids += [
                i for batch in epoch_of(reader, epoch, rank=rank, world_size=2) for i in batch[0]
            ]
            assert held_in(tmp_path / str(rank)) <= limit
        assert sorted(ids) == [*range(COUNT)]
        sent.append(s3.meter.bytes_sent)
    assert sent[0] < 1.2 * size
    assert not share or sent[1] < 0.9 * sent[0]


@on_shards
def test_a_subset_downloads_only_its_own_records(s3, url):
    reader = LmdbReader(url, percentage=70)
    epoch_of(reader, batch_size=4)
    assert s3.meter.bytes_sent < 0.8 * reader.info["size"]


def test_a_dataset_that_is_read_whole_comes_in_runs(s3, photos):
    records = [(i, *photos[i % COUNT][1:]) for i in range(3 * COUNT)]
    captiondb.pack(records, local := s3.folder / "one.lmdb")
    reader = LmdbReader(f"{s3.url}/one.lmdb")
    assert epoch_of(reader, batch_size=4) == epoch_of(LmdbReader(local), batch_size=4)
    assert len(s3.meter.log) < len(records)
    assert s3.meter.bytes_sent < 1.3 * reader.info["size"]


def test_ranks_share_one_cache_even_if_one_is_killed(s3, packed):
    url = f"{s3.url}/d"
    captiondb.pack(packed / "one.lmdb", url, shard_size="1MB")
    with start_rank(url, 0) as killed, start_rank(url, 1) as survivor:
        killed.stdout.readline()
        killed.kill()
        with start_rank(url, 0) as again:
            ids = (again.stdout.read() + survivor.stdout.read()).split()
    assert sorted(map(int, ids)) == [*range(COUNT)]
    reader = LmdbReader(url)
    s3.meter.log.clear()
    assert epoch_of(reader, 3) == epoch_of(LmdbReader(packed / "one.lmdb"), 3)
    assert s3.meter.log == []


@pytest.mark.parametrize(
    ("url", "harm"), [(FILE, "flip"), (SHARDS, "cut"), (SHARDS, "remove")], indirect=["url"]
)
def test_a_harmed_cache_only_costs_downloads(url, packed, tmp_path, harm):
    reader, rng = LmdbReader(url, percentage=30), np.random.default_rng(0)
    expected = epoch_of(reader)
    for path in files_in(tmp_path / "cache"):
        data = np.fromfile(path, np.uint8)
        data[rng.integers(0, len(data), 20)] ^= 1
        data[rng.integers(0, min(len(data), 5000), 200)] ^= 64
        path.write_bytes(data[: len(data) // 2] if harm == "cut" else data)
        if harm == "remove":
            path.unlink()
    assert epoch_of(reader) == expected == epoch_of(LmdbReader(url, percentage=30))
    assert expected == epoch_of(LmdbReader(packed / "one.lmdb", percentage=30))


@pytest.mark.parametrize("shard_size", [None, "100kB"])
def test_a_replaced_dataset_is_never_served_from_the_cache(s3, shard_size):
    old = make_records(60)
    new = [(image_id, data, [text.upper() for text in texts]) for image_id, data, texts in old]
    for records in (old, new):
        captiondb.pack(records, f"{s3.url}/d", shard_size=shard_size, overwrite=True)
        assert [item[2] for item in LmdbReader(f"{s3.url}/d", False)] == [r[2] for r in records]


@on_shards
def test_a_closed_dataset_makes_way_and_an_open_one_and_other_files_stay(
    s3, url, tmp_path, request
):
    gc.disable()  # A reader must let go when its last user does, after a remote error too.
    request.addfinalizer(gc.enable)
    cache, other = tmp_path / "cache", f"{s3.url}/other"
    captiondb.pack(LmdbReader(url)[:300], other, shard_size="2MB")
    limit = LmdbReader(url).info["size"]
    (cache / "mine").mkdir()
    (cache / "mine" / "notes").write_text("keep")

    def downloads_again(reader):
        epoch_of(reader)
        s3.meter.log.clear()
        epoch_of(reader, 1)
        assert held_in(cache) <= limit + 4096
        return bool(s3.meter.log)

    with LmdbReader(url, cache_limit=limit) as first:
        assert not downloads_again(first)
        assert downloads_again(LmdbReader(other, shuffle_block=16, cache_limit=limit))
        s3.meter.log.clear()
        epoch_of(first)
        assert s3.meter.log == []
    assert not downloads_again(LmdbReader(other, shuffle_block=16, cache_limit=limit))
    LmdbReader(url, cache_limit="100kB")
    assert held_in(cache) < 100_000
    assert (cache / "mine" / "notes").read_text() == "keep"


@on_shards
def test_a_full_disk_is_one_warning(url, packed, monkeypatch, logs):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwritev", full)
    local = LmdbReader(packed / "one.lmdb", percentage=20)
    assert epoch_of(LmdbReader(url, percentage=20)) == epoch_of(local)
    assert sum("No space left" in message for message in logs) == 1


@on_shards
def test_a_cache_dir_that_cannot_be_is_an_error(url, small_file):
    with pytest.raises(CaptionDBError, match=r"cannot hold a cache.*cache_dir"):
        LmdbReader(url, cache_dir=small_file)
    with pytest.raises(ValueError, match="cache_limit must be a size"):
        LmdbReader(url, cache_limit="lots")


@on_shards
def test_a_cache_that_another_process_keeps_locked_is_waited_for_once(
    url, packed, tmp_path, monkeypatch, logs
):
    reader, waits = LmdbReader(url, percentage=20), []
    original = CacheQuota.grow
    monkeypatch.setattr(CacheQuota, "grow", lambda *given: waits.append(1) or original(*given))
    with (tmp_path / "cache" / "captiondb.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        found = epoch_of(reader, num_workers=0)
    assert found == epoch_of(LmdbReader(packed / "one.lmdb", percentage=20))
    assert (len(waits), sum("keeps it locked" in message for message in logs)) == (1, 1)
