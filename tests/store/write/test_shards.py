import json
import signal

import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader, LmdbWriter
from tests.support import make_records, run_cli, run_python


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def fingerprint(path):
    return LmdbReader(path).info["fingerprint"]


def listed(folder):
    shards = json.loads((folder / "manifest.json").read_text())["shards"]
    return {"manifest.json", *(shard["name"] for shard in shards)}


def result_of(*arguments, **options):
    done = run_cli(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Failing(list):
    """A source that can be read again, and that fails once at an index."""

    at = None

    def __iter__(self):
        for index, record in enumerate(list.__iter__(self)):
            if index == self.at:
                self.at = None
                raise RuntimeError("the source failed")
            yield record


def test_a_shard_that_was_damaged_while_its_pack_was_stopped_is_written_again(tmp_path):
    source, folder = Failing(make_records(60)), tmp_path / "d"
    source.at = 50
    with pytest.raises(RuntimeError, match="the source failed"):
        captiondb.pack(source, folder, shard_size="120kB", workers=0)
    first = min(folder.glob("shard-*"))
    first.write_bytes(bytes(first.stat().st_size))
    assert captiondb.pack(source, folder, shard_size="120kB").resumed == 0
    assert captiondb.verify(folder).ok


@pytest.mark.parametrize("manifest", ["lost", "older"])
def test_adding_columns_removes_no_shard_that_the_manifest_has_lost(tmp_path, manifest):
    def add(image_id):
        with captiondb.ColumnWriter(tmp_path, "a", shard_size="1MB") as writer:
            writer.add(image_id, score=1)
        return contents(tmp_path)

    older, before = add(0), add(1)
    (tmp_path / "manifest.json").unlink()
    if manifest == "older":
        (tmp_path / "manifest.json").write_bytes(older["manifest.json"])
    assert add(2).keys() > before.keys()


def test_shards_inside_their_source_are_packed_again_and_a_users_files_stay(tmp_path):
    for image_id, data, captions in make_records(3):
        (tmp_path / f"{image_id}.jpg").write_bytes(data)
        (tmp_path / f"{image_id}.txt").write_text(captions[0])
    for output, size in (("d", "1MB"), ("d", "1MB"), ("a.lmdb", None)):
        name = "d/skipped.jsonl" if size else "a.lmdb.captiondb-partial/mine/notes.md"
        (mine := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        mine.write_text("")
        assert (
            captiondb.pack(tmp_path, tmp_path / output, shard_size=size, overwrite=True).count == 3
        )
        assert mine.exists()


def test_real_photographs_fill_their_shards_without_passing_the_size(data, coco_file, tmp_path):
    report = captiondb.pack(data / "coco", tmp_path / "d", split="train", shard_size="2MB")
    sizes = [path.stat().st_size for path in sorted((tmp_path / "d").glob("*.lmdb"))]
    assert all(1_500_000 < size <= 2_000_000 for size in sizes[:-1])
    assert (report.size, report.fingerprint) == (sum(sizes), fingerprint(coco_file))
    assert set(contents(tmp_path / "d")) == listed(tmp_path / "d")


def test_packing_again_reshards_without_decoding(single, sharded, tmp_path, monkeypatch):
    for name in ("decode", "probe"):
        monkeypatch.setattr(f"captiondb.images.encode.{name}", None)
    captiondb.pack(sharded, tmp_path / "joined.lmdb")
    captiondb.pack(single, tmp_path / "split", shard_size="100kB")
    before = listed(sharded)
    captiondb.pack(sharded, sharded, shard_size="300kB", overwrite=True)
    assert len(listed(sharded)) < len(before) < len(listed(tmp_path / "split"))
    assert set(contents(sharded)) == listed(sharded)
    for path in (tmp_path / "joined.lmdb", tmp_path / "split", sharded):
        assert fingerprint(path) == fingerprint(single)


@pytest.mark.parametrize(
    ("last", "message"), [(105, "duplicate image_id 105"), ("a", "of type str")]
)
@pytest.mark.parametrize("shard_size", [1, "1GB"])
def test_ids_are_checked_across_shards(tmp_path, last, message, shard_size):
    records = make_records(20)
    with pytest.raises(CaptionDBError, match=message):
        captiondb.pack(
            iter([*records, (last, *records[0][1:])]), tmp_path / "d", shard_size=shard_size
        )
    assert not (tmp_path / "d").exists()


def test_a_failed_pack_leaves_the_earlier_dataset_as_it_was(sharded):
    before, source = contents(sharded), Failing(make_records(200, 1000))
    source.at = 150
    with pytest.raises(RuntimeError):
        captiondb.pack(iter(source), sharded, shard_size="100kB", overwrite=True)
    assert contents(sharded) == before


@pytest.mark.parametrize(("size", "goes_on"), [("100kB", True), ("120kB", False)])
def test_a_stopped_pack_goes_on_from_its_finished_shards(records, single, tmp_path, size, goes_on):
    source = Failing([*records[:5], (1, b"no image", ["x"]), *records[5:]])
    source.at = 150
    with pytest.raises(RuntimeError):
        captiondb.pack(source, tmp_path / "d", shard_size="100kB")
    with pytest.raises(CaptionDBError, match="is unfinished"):
        LmdbReader(tmp_path / "d")
    report = captiondb.pack(source, tmp_path / "d", shard_size=size)
    assert (report.resumed > 80, report.skipped) == (goes_on, 1)
    assert report.fingerprint == fingerprint(tmp_path / "d") == fingerprint(single)
    assert set(contents(tmp_path / "d")) == listed(tmp_path / "d")
    assert json.loads((tmp_path / "d.skipped.jsonl").read_text())["image_id"] == 1


def test_a_killed_pack_leaves_the_earlier_dataset_readable_and_goes_on(single, sharded):
    program = """
import os, signal, sys
import captiondb
from tests.support import make_records
class Source(list):
    def __iter__(self):
        yield from self[:150]
        os.kill(os.getpid(), signal.SIGKILL)
captiondb.pack(Source(make_records(200, 1000)), sys.argv[1], shard_size="100kB", overwrite=True)
"""
    assert run_python("-c", program, sharded).returncode == -signal.SIGKILL
    assert list(LmdbReader(sharded).records()) == list(LmdbReader(single).records())
    report = captiondb.pack(make_records(200, 1000), sharded, shard_size="100kB", overwrite=True)
    assert report.resumed > 50
    assert [record.image_id for record in LmdbReader(sharded).records()] == [*range(1000, 1200)]
    assert set(contents(sharded)) == listed(sharded)


def test_nothing_but_a_sharded_dataset_is_replaced(records, single, sharded, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "manifest.json").write_text("{}")
    for output, settings, message in [
        (sharded, {"shard_size": "1MB"}, "already exists.*--overwrite"),
        (sharded, {"overwrite": True}, "is a folder.*--shard-size"),
        (single, {"shard_size": "1MB", "overwrite": True}, "is a file"),
        (tmp_path / "app", {"shard_size": "1MB", "overwrite": True}, "holds other files"),
    ]:
        with pytest.raises(CaptionDBError, match=message):
            captiondb.pack(records[:3], output, **settings)
    assert len(LmdbReader(sharded)) == len(LmdbReader(single)) == 200
    assert contents(tmp_path / "app") == {"manifest.json": b"{}"}


def test_two_packs_cannot_write_one_folder(records, tmp_path):
    def source():
        yield records[0]
        with pytest.raises(CaptionDBError, match="being written by another pack"):
            captiondb.pack(records, tmp_path / "d", shard_size="1MB")
        yield records[1]

    assert captiondb.pack(source(), tmp_path / "d", shard_size="1MB").count == 2


@pytest.mark.parametrize("size", ["big", 0, "-1MB", True])
def test_a_wrong_shard_size_is_refused(records, tmp_path, size):
    with pytest.raises((ValueError, TypeError), match="shard_size must be"):
        captiondb.pack(records, tmp_path / "d", shard_size=size)


def test_shards_are_never_edited_in_place(sharded):
    before = contents(sharded)
    for path in (sharded, next(sharded.glob("*.lmdb"))):
        with pytest.raises(CaptionDBError, match=r"never edited in place.*edit -o"):
            LmdbWriter(path, "a")
    assert contents(sharded) == before


def test_edit_writes_new_shards_equal_to_the_file_edited_in_place(single, sharded, tmp_path):
    (tmp_path / "one.lmdb").write_bytes(single.read_bytes())
    (tmp_path / "new.csv").write_text("image_id,caption\n101,a\n299,b\n101,c\n5,d\n")
    flags = "--captions", tmp_path / "new.csv", "--append"
    expected = result_of("edit", tmp_path / "one.lmdb", *flags, "--in-place")
    result = result_of("edit", sharded, *flags, "-o", tmp_path / "new")
    assert result | {"output": ""} == expected | {"output": ""}
    assert LmdbReader(tmp_path / "new").by_id(101).captions[-2:] == ["a", "c"]
    assert LmdbReader(tmp_path / "new").info["shard_size"] == 150_000
    assert fingerprint(tmp_path / "new") == fingerprint(tmp_path / "one.lmdb")


def test_subset_and_merge_read_and_write_shards(records, single, sharded, tmp_path):
    (tmp_path / "ids.json").write_text(json.dumps([record[0] for record in records[:120]]))
    result_of("subset", sharded, "--ids", tmp_path / "ids.json", "-o", tmp_path / "a.lmdb")
    rest = "--exclude", tmp_path / "ids.json", "-o", tmp_path / "b", "--shard-size", "100kB"
    assert result_of("subset", sharded, *rest)["count"] == 80
    parts = tmp_path / "a.lmdb", tmp_path / "b", sharded
    merged = result_of(
        "merge", *parts, "--on-clash", "last", "-o", tmp_path / "c", "--shard-size", "1MB"
    )
    assert (merged["clashes"], merged["fingerprint"]) == (200, fingerprint(single))


def test_delete_asks_first_and_removes_only_what_the_manifest_lists(single, sharded):
    others = {"notes.txt": b"mine", f"shard-00099-{'0' * 32}.lmdb": b"not listed"}
    for name, data in others.items():
        (sharded / name).write_bytes(data)
    before = contents(sharded)
    for answer in ("", "n\n"):
        refused = run_cli("delete", sharded, input=answer)
        assert (refused.returncode, contents(sharded)) == (1, before)
        assert "200 records" in refused.stderr
    assert "has no manifest.json" in run_cli("delete", single, "--yes").stderr
    assert single.exists()
    assert result_of("delete", sharded, input="y\n")["count"] == 200
    assert contents(sharded) == others


def test_shards_that_lost_their_manifest_are_kept_and_can_be_merged(
    single, sharded, tmp_path, logs
):
    (sharded / "manifest.json").unlink()
    strays = sorted(sharded.iterdir())
    captiondb.pack(make_records(3, 900), sharded, shard_size="1MB")
    assert any("shards that no manifest lists" in message for message in logs)
    merged = result_of("merge", *strays, "-o", tmp_path / "back.lmdb")
    assert merged["fingerprint"] == fingerprint(single)
