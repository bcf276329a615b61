"""`verify` and `--salvage`, on shards and at URLs."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from captiondb import CaptionDBError, LmdbReader, pack, verify
from tests.services import KEY, SECRET
from tests.store.read.test_damage import flip_byte_in
from tests.support import make_records, run_cli, run_python
from tests.websites import site  # noqa: F401

# ruff: noqa: F811


def shards_of(folder):
    """Each shard's path and its records' positions, which are their ids too."""
    found, start = [], 0
    for shard in json.loads((folder / "manifest.json").read_text())["shards"]:
        found.append((folder / shard["name"], range(start, start := start + shard["count"])))
    return found


def salvaged_ids(source, photos):
    records = list(LmdbReader(source, shuffle=False).records())
    assert all((one.captions, one.extra) == photos[one.image_id][2:] for one in records)
    return [record.image_id for record in records]


@pytest.fixture
def folder(packed, tmp_path):
    return shutil.copytree(packed / "shards", tmp_path / "shards")


def test_a_valid_dataset_is_downloaded_once_and_one_file_at_a_time(s3, url, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    held = []
    s3.meter.fault = lambda *request: held.append(sum(len(n) for _, _, n in os.walk(scratch)))
    found = verify(url, storage_options={"key": KEY, "secret": SECRET})
    assert (found.ok, found.count, found.path) == (True, 400, url)
    target = s3.folder / url.rpartition("/")[2]
    size = sum(path.stat().st_size for path in [target, *target.glob("*")] if path.is_file())
    assert size <= s3.meter.bytes_sent < 1.01 * size
    assert max(held) <= 1 and not list(scratch.iterdir()) and not (tmp_path / "cache").exists()


@pytest.mark.parametrize("at_url", [False, True])
def test_every_fault_is_named_and_the_rest_is_salvaged(s3, packed, photos, at_url, tmp_path):
    shards = shards_of(shutil.copytree(packed / "shards", s3.folder / "a"))
    (gone, _), (cut, _), (foreign, _), (one, _), (other, _), (flipped, within), *_ = shards
    gone.unlink()
    os.truncate(cut, cut.stat().st_size // 2)
    shutil.move(pack(make_records(3, 1000), tmp_path / "foreign.lmdb").output, foreign)
    data = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(data)
    flip_byte_in(flipped, b"photo %d" % within[2])
    root = s3.url if at_url else s3.folder

    found = verify(f"{root}/a", salvage=f"{root}/b")
    assert [(d.position, d.image_id) for d in found.damaged] == [(within[2], within[2])]
    causes = ["is missing", "cut short", "not this dataset's", other.name, one.name]
    for problem, (path, positions), cause in zip(found.problems, shards[:5], causes, strict=True):
        assert problem.startswith(f"{path.name} (records {positions[0]} to {positions[-1]})")
        assert cause in problem
    ids = salvaged_ids(f"{root}/b", photos)
    from_cut = [i for i in ids if i in shards[1][1]]
    assert ids == from_cut + [i for i in range(shards[3][1][0], 400) if i != within[2]]
    assert found.salvaged == len(ids) and found.count == 400
    assert len(from_cut) > len(shards[1][1]) / 4 and verify(f"{root}/b").ok
    with pytest.raises(CaptionDBError, match="already exists"):
        verify(f"{root}/a", salvage=f"{root}/b")


def test_a_cut_shard_of_another_dataset_adds_nothing(folder, photos, tmp_path):
    path, positions = shards_of(folder)[-1]
    shutil.move(pack(make_records(30, 1000), tmp_path / "foreign.lmdb").output, path)
    os.truncate(path, path.stat().st_size - 1)
    verify(folder, salvage=tmp_path / "b")
    assert salvaged_ids(tmp_path / "b", photos) == list(range(positions[0]))


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 200)])
def test_shards_are_salvaged_without_their_manifest(folder, packed, harm, tmp_path):
    harm(folder / "manifest.json")
    with pytest.raises(CaptionDBError, match="manifest"):
        verify(folder)
    found = verify(folder, salvage=tmp_path / "b")
    assert not found.ok and "manifest" in found.problems[0]
    expected = LmdbReader(packed / "one.lmdb").info["fingerprint"]
    assert LmdbReader(tmp_path / "b").info["fingerprint"] == expected


def test_a_file_at_a_url_is_checked_and_salvaged_without_showing_its_login(
    site, packed, photos, tmp_path
):
    flip_byte_in(Path(shutil.copy(packed / "one.lmdb", site.folder)), b"photo 399")
    url = site.url.replace("://", "://me:hunter2@") + "/one.lmdb?sig=hunter3"
    result = run_cli("verify", url, "--salvage", tmp_path / "b.lmdb")
    assert result.returncode == 1 and "record 399 (image_id 399)" in result.stdout
    assert "hunter" not in result.stdout + result.stderr
    assert salvaged_ids(tmp_path / "b.lmdb", photos) == list(range(399))


@pytest.mark.parametrize("fault", ["garbled", "short", 503])
def test_a_spoilt_download_is_not_called_damage(s3, packed, fault):
    last, faults = shards_of(shutil.copytree(packed / "shards", s3.folder / "a"))[-1][0], [fault]
    s3.meter.fault = lambda method, path, _: (
        faults.pop() if faults and method == "GET" and path.endswith(last.name) else None
    )
    assert verify(f"{s3.url}/a").ok and not faults


def test_a_shard_that_is_refused_is_not_called_missing(s3, packed):
    first = shards_of(shutil.copytree(packed / "shards", s3.folder / "a"))[0][0]
    s3.meter.fault = lambda method, path, _: 403 if path.endswith(first.name) else None
    with pytest.raises(CaptionDBError, match="credentials"):
        verify(f"{s3.url}/a")
    with pytest.raises(CaptionDBError, match="does not exist"):
        verify(f"{s3.url}/b")


def test_many_shards_take_few_descriptors(tmp_path):
    pack(make_records(120), tmp_path / "a", shard_size=1)
    assert len(shards_of(tmp_path / "a")) == 120
    program = """
import resource, sys, captiondb
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
assert captiondb.verify(sys.argv[1]).ok
"""
    result = run_python("-c", program, tmp_path / "a")
    assert result.returncode == 0, result.stderr
