import json
from pathlib import Path

import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader, LmdbWriter
from captiondb.cli import app
from captiondb.fs.resolve import as_path
from tests.services import KEY, SECRET
from tests.support import ROOT, make_records, run_cli, run_python


def ids_in(path):
    return [record.image_id for record in LmdbReader(path).records()]


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("shard_size", [None, "100kB"])
def test_a_pack_to_a_url_equals_a_local_one_and_stores_no_secret(
    s3, small_file, shard_size, logs, monkeypatch
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-right-one")
    options = {"storage_options": {"key": KEY, "secret": SECRET}, "shard_size": shard_size}
    records = [*make_records(40), (7, b"no image", ["x"])]
    report = captiondb.pack(records, f"{s3.url}/a/d", **options)
    assert (
        LmdbReader(s3.folder / "a/d").info["fingerprint"]
        == LmdbReader(small_file).info["fingerprint"]
    )
    assert (report.output, report.skipped_list) == (f"{s3.url}/a/d", f"{s3.url}/a/d.skipped.jsonl")
    assert json.loads((s3.folder / "a/d.skipped.jsonl").read_text())["image_id"] == 7
    assert not any(
        SECRET.encode() in (s3.folder / name).read_bytes() for name in files_in(s3.folder)
    )
    assert SECRET not in repr([logs, report])
    with pytest.raises(CaptionDBError, match="already exists"):
        captiondb.pack(records, f"{s3.url}/a/d", **options)


@pytest.mark.parametrize("shard_size", [None, "100kB"])
def test_an_interrupted_upload_leaves_the_earlier_dataset_readable(
    s3, shard_size, monkeypatch, tmp_path
):
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "0.5")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    url, new = f"{s3.url}/d", make_records(120, 500)
    captiondb.pack(make_records(40), url, shard_size=shard_size)
    last = "shard-00003" if shard_size else "/d"
    s3.meter.fault = lambda method, path, number: 503 if method == "PUT" and last in path else None
    with pytest.raises(CaptionDBError, match="cannot be written"):
        captiondb.pack(new, url, shard_size=shard_size, overwrite=True)
    assert [item[0] for item in LmdbReader(url, shuffle=False)] == [*range(100, 140)]

    s3.meter.fault, s3.meter.log = lambda *request: None, []
    report = captiondb.pack(new, url, shard_size=shard_size, overwrite=True)
    assert ids_in(url) == [*range(500, 620)]
    if shard_size:
        uploads = [path for method, path, _ in s3.meter.log if method == "PUT"]
        assert report.resumed > 0
        assert ("shard-00003" in uploads[0], uploads[-1].endswith("manifest.json")) == (True, True)
        assert len(files_in(s3.folder)) == LmdbReader(url).info["shards"] + 1


def test_only_a_dataset_is_replaced_at_a_url(s3):
    (s3.folder / "notes").mkdir()
    (s3.folder / "notes" / "a.txt").write_text("mine")
    for name, size, message in [
        ("notes/a.txt", None, "is not a readable dataset"),
        ("notes", None, "is a folder"),
        ("notes/a.txt", "1MB", "is a file"),
        ("notes", "1MB", "holds other files"),
    ]:
        with pytest.raises(CaptionDBError, match=message):
            captiondb.pack(make_records(2), f"{s3.url}/{name}", shard_size=size, overwrite=True)
    assert files_in(s3.folder) == {"notes/a.txt"}


def test_a_writer_writes_to_a_url_and_never_edits_there(s3):
    with LmdbWriter(f"{s3.url}/w.lmdb") as writer:
        writer.add(*make_records(1)[0])
        assert not files_in(s3.folder)
    assert ids_in(s3.folder / "w.lmdb") == [100]
    with pytest.raises(CaptionDBError, match="at a URL, so it is never edited in place"):
        LmdbWriter(f"{s3.url}/w.lmdb", "a")


def test_the_commands_work_from_url_to_url(s3, packed, tmp_path):
    (s3.folder / "one.lmdb").write_bytes((packed / "one.lmdb").read_bytes())
    (tmp_path / "new.csv").write_text("image_id,caption\n3,new\n")
    one, part, edited = (f"{s3.url}/{name}" for name in ("one.lmdb", "part", "edited"))
    for command in [
        ("subset", one, "--percentage", 50, "-o", part, "--shard-size", "1MB"),
        ("merge", part, one, "--on-clash", "first", "-o", f"{s3.url}/all.lmdb"),
        ("edit", f"{s3.url}/all.lmdb", "--captions", tmp_path / "new.csv", "-o", edited),
        ("delete", part, "--yes"),
    ]:
        done = run_cli(*command)
        assert done.returncode == 0, done.stderr
    half = [record.image_id for record in LmdbReader(packed / "one.lmdb", percentage=50).records()]
    assert ids_in(edited) == half + sorted(set(range(400)) - set(half))
    assert LmdbReader(edited).by_id(3).captions == ["new"]
    assert files_in(s3.folder) == {"one.lmdb", "all.lmdb", "edited"}


def test_storage_that_is_slow_to_show_the_new_manifest_loses_no_shard(s3):
    def stale(method, path, number):
        written = any(sent == "PUT" and name == path for sent, name, _ in s3.meter.log)
        return 404 if written and method == "GET" and path.endswith("manifest.json") else None

    s3.meter.fault = stale
    captiondb.pack(make_records(60), f"{s3.url}/d", shard_size="100kB")
    assert ids_in(s3.folder / "d") == [*range(100, 160)]


def test_a_part_that_fails_does_not_restart_a_large_upload(s3, tmp_path):
    (tmp_path / "large").write_bytes(bytes(110 << 20))
    faults = iter([None, 503])
    s3.meter.fault = lambda method, path, number: next(faults, None) if method == "PUT" else None
    as_path(f"{s3.url}/large").publish(tmp_path / "large")
    assert (s3.folder / "large").stat().st_size == 110 << 20
    assert [method for method, _, _ in s3.meter.log].count("POST") == 2  # one start, one end


def test_lists_of_ids_are_written_to_a_url_and_read_from_it(s3):
    records = make_records(4)
    captiondb.pack([*records, (7, records[1][1], ["a copy"])], data := f"{s3.url}/d.lmdb")
    before, listed = (s3.folder / "d.lmdb").read_bytes(), f"{s3.url}/lists/drop.json"
    for _ in range(2):  # The second replaces the first.
        app(["duplicates", data, "-o", listed], standalone_mode=False)
    assert json.loads((s3.folder / "lists/drop.json").read_text()) == [7]

    for flag, kept in ("--exclude", [100, 101, 102, 103]), ("--ids", [7]):
        output = f"{s3.url}/{flag[2:]}.lmdb"
        app(["subset", data, flag, listed, "-o", output], standalone_mode=False)
        assert ids_in(output) == kept

    for output, cause in (data, "never overwritten"), (s3.url, "no file's name"):
        with pytest.raises(CaptionDBError, match=cause):
            app(["duplicates", data, "-o", output], standalone_mode=False)
    assert (s3.folder / "d.lmdb").read_bytes() == before
    with pytest.raises(CaptionDBError, match=r"s3://bucket/none\.txt is not a file"):
        app(["subset", data, "--ids", f"{s3.url}/none.txt", "-o", "x"], standalone_mode=False)


def test_credentials_for_one_folder_are_enough_for_its_shards(s3):
    def is_allowed(path):
        return path.rstrip("/") == "/bucket" or path.startswith("/bucket/team/")

    s3.meter.fault = lambda method, path, number: None if is_allowed(path) else 403
    captiondb.pack(make_records(40), url := f"{s3.url}/team/", shard_size="100kB")
    assert ids_in(url) == [*range(100, 140)]
    records = [*make_records(3), (7, b"no image", ["x"])]
    report = captiondb.pack(records, url, shard_size="100kB", overwrite=True)
    assert (ids_in(url), report.skipped_list) == ([100, 101, 102], f"{url}skipped.jsonl")
    assert json.loads((s3.folder / "team/skipped.jsonl").read_text())["image_id"] == 7
    captiondb.pack(records[:2], url, shard_size="100kB", overwrite=True)
    assert not (s3.folder / "team/skipped.jsonl").exists()


def test_a_writer_that_may_not_remove_still_finishes(s3, logs):
    s3.meter.fault = lambda method, path, number: 403 if method == "DELETE" else None
    captiondb.pack(make_records(40), f"{s3.url}/d", shard_size="100kB")
    assert ids_in(f"{s3.url}/d") == [*range(100, 140)]
    assert not any("so far" in message for message in logs)


def test_a_manifest_that_may_not_be_read_is_no_unfinished_dataset(s3):
    captiondb.pack(make_records(3), s3.folder / "d", shard_size="1MB")
    s3.meter.fault = lambda method, path, number: 403 if "manifest" in path else None
    with pytest.raises(CaptionDBError, match="Check the credentials"):
        LmdbReader(f"{s3.url}/d")


@pytest.mark.parametrize("name", ["a.lmdb", "a.tar", "folder"])
def test_a_web_source_that_is_refused_says_so(s3, tmp_path, name):
    s3.meter.fault = lambda *request: 403
    with pytest.raises(CaptionDBError, match=f"{name} cannot be read: .*403.*the credentials"):
        captiondb.pack(f"{s3.meter.endpoint}/{name}", tmp_path / "a.lmdb")


def test_one_shard_is_never_overwritten_by_a_file(s3):
    captiondb.pack(make_records(40), s3.folder / "d", shard_size="100kB")
    shard = min((s3.folder / "d").glob("shard-*"))
    for output in (shard, f"{s3.url}/d/{shard.name}"):
        with pytest.raises(CaptionDBError, match="part of a sharded dataset"):
            captiondb.pack(make_records(2), output, overwrite=True)
    assert ids_in(s3.folder / "d") == [*range(100, 140)]


def test_a_killed_packs_scratch_is_cleared_and_a_running_ones_is_not(s3, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    killed = """
import itertools, os, captiondb
from tests.support import make_records
records = itertools.chain(make_records(200), map(os._exit, [9]))
captiondb.pack(records, "s3://bucket/killed", shard_size="1GB", workers=0)
"""
    assert run_python("-c", killed, cwd=ROOT).returncode == 9 and files_in(scratch)

    def records():
        yield from make_records(200)
        captiondb.pack(make_records(2), f"{s3.url}/inner", shard_size="1GB")

    captiondb.pack(records(), f"{s3.url}/outer", shard_size="1GB", workers=0)
    assert len(ids_in(f"{s3.url}/outer")) == 200 and not files_in(scratch)


def test_a_url_never_becomes_a_local_folder(s3, small_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="s3://bucket/d was given with one slash"):
        captiondb.pack(small_file, Path(s3.url, "d"))
    with pytest.raises(ValueError, match="cache must be a folder on this machine"):
        LmdbReader(small_file, cache_dir=f"{s3.url}/cache")
    assert not Path("s3:").exists()
