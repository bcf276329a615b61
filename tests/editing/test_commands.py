"""`subset`, `merge` and `edit`, run in this process."""

import json
import pickle
import shutil

import numpy as np
import pytest

from captiondb import CaptionDBError, LmdbReader, pack, verify
from captiondb.editing.copying import Target, building, copy_into
from captiondb.sampling.selection import Listed
from captiondb.store.read.opening import open_store
from tests.store.read.test_virtex import write_lmdb
from tests.support import make_records, picture


def fingerprint_of(records):
    return pack(records, "expected.lmdb", overwrite=True).fingerprint


def captions_in(path):
    return {record.image_id: record.captions for record in LmdbReader(path).records()}


@pytest.mark.parametrize("choice", [("--percentage", 25), ("--count", 10)])
def test_subset_freezes_the_readers_own_selection(cli, small_file, choice):
    keys = LmdbReader(small_file, percentage=25, subset_seed=4).get_keys()
    result = cli("subset", small_file, "-o", "a.lmdb", *choice, "--subset-seed", 4)
    assert result["fingerprint"] == fingerprint_of([make_records(40)[int(key)] for key in keys])
    assert verify("a.lmdb").ok


@pytest.mark.parametrize(
    "content",
    [
        b"107\n102\n107\n",
        b"[107, 102]",
        b'\xef\xbb\xbfimage_id\r\n"107"\r\n\r\n 102.0 ',
        "107\r\n102".encode("utf-16"),
    ],
)
def test_subset_takes_a_file_of_ids_however_it_was_saved(cli, small_file, tmp_path, content):
    (tmp_path / "ids.txt").write_bytes(content)
    cli("subset", small_file, "-o", "a.lmdb", "--ids", "ids.txt")
    assert list(captions_in("a.lmdb")) == [107, 102]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ids", "ids.txt"], "'7'"),
        (["--count", 41], "more than the 40"),
        ([], "one of"),
        (["--count", 1, "--percentage", 5], "one of"),
    ],
)
def test_a_wrong_subset_writes_nothing(cli, small_file, tmp_path, flags, message):
    (tmp_path / "ids.txt").write_text("100\n7\n")
    with pytest.raises((CaptionDBError, ValueError), match=message):
        cli("subset", small_file, "-o", "a.lmdb", *flags)
    assert not list(tmp_path.glob("a.lmdb*"))


def test_merge_joins_files_and_a_clash_needs_settling(cli, tmp_path):
    a, b, c = (
        make_records(3),
        make_records(2, 200),
        [(101, *make_records(1, 7)[0][1:]), *make_records(1, 300)],
    )
    for name, records in zip("abc", (a, b, c), strict=True):
        pack(records, name)
    assert cli("merge", "a", "b", "-o", "ab")["fingerprint"] == fingerprint_of(a + b)
    with pytest.raises(CaptionDBError, match=r"a and c both have image_id 101.*--on-clash"):
        cli("merge", "a", "b", "c", "-o", "abc")
    assert not list(tmp_path.glob("abc*"))
    for choice, expected in (("first", [*a, c[1]]), ("last", [a[0], c[0], a[2], c[1]])):
        result = cli("merge", "a", "c", "-o", choice, "--on-clash", choice)
        assert (result["fingerprint"], result["clashes"]) == (fingerprint_of(expected), 1)


@pytest.mark.parametrize("start", [0, 150])
def test_clashes_are_settled_all_through_a_long_merge(cli, start):
    image = make_records(1)[0][1]
    a = [(i, image, [f"a {i}"]) for i in range(300)]
    b = [(i, image, [f"b {i}"]) for i in range(start, start + 300)]
    pack(a, "a"), pack(b, "b")
    for choice, expected in (("first", a + b[300 - start :]), ("last", a[:start] + b)):
        result = cli("merge", "a", "b", "-o", choice, "--on-clash", choice)
        assert (result["fingerprint"], result["clashes"]) == (fingerprint_of(expected), 300 - start)
    cli("merge", "a", "b", "-o", "all", "--on-clash", "renumber")
    found = [(r.image_id, r.extra["source_id"], r.captions) for r in LmdbReader("all").records()]
    assert found == [(n, image_id, captions) for n, (image_id, _, captions) in enumerate(a + b)]


def test_a_copy_never_holds_an_id_twice(small_file, tmp_path):
    store = open_store(small_file)
    target = Target(str(tmp_path / "copy.lmdb"))
    with pytest.raises(CaptionDBError, match="image_id twice"), building(target, [store]) as sink:
        copy_into(sink, Listed(store, np.array([3, 5, 3])))
    assert not list(tmp_path.glob("copy.lmdb*"))


def test_renumbering_joins_text_ids_and_virtexs_files(cli, tmp_path):
    pack([("cat", *make_records(1)[0][1:])], "a")
    write_lmdb(tmp_path / "old", [pickle.dumps((5, picture(), ["old"]))])
    with pytest.raises(CaptionDBError, match="renumber"):
        cli("merge", "a", "old", "-o", "both")
    cli("merge", "a", "old", "-o", "both", "--on-clash", "renumber")
    reader = LmdbReader("both", shuffle=False)
    assert [(r.image_id, r.extra["source_id"]) for r in reader.records()] == [(0, "cat"), (1, 5)]
    assert np.array_equal(reader[1][1], picture())


NEW = {
    "results.json": json.dumps(
        [{"image_id": i, "caption": c} for i, c in ((101, "x"), (101, "y"), (7, "z"))]
    ),
    "coco.json": json.dumps(
        {
            "images": [{"id": i, "file_name": f"{i}.jpg"} for i in (100, 101, 7)],
            "annotations": [
                {"image_id": i, "caption": c} for i, c in ((101, "x"), (101, "y"), (7, "z"))
            ],
        }
    ),
    "table.csv": "image_id;caption\r\n101;x\r\n7;z\r\n101;y\r\n",
    "lines.jsonl": '{"id": "101", "captions": ["x", "y"]}\n{"id": "7", "captions": ["z"]}\n',
}


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("append", [False, True])
def test_edit_takes_any_annotation_format_and_reports_unknown_ids(
    cli, small_file, tmp_path, name, append, logs
):
    shutil.copy(small_file, "a.lmdb")
    (tmp_path / name).write_text(NEW[name])
    expected = captions_in(small_file)
    expected[101] = [*expected[101] * append, "x", "y"]
    result = cli("edit", "a.lmdb", "--captions", name, "--in-place", *["--append"] * append)
    assert (result["updated"], list(map(int, result["unknown_ids"]))) == (1, [7])
    assert "1 unknown id" in logs[-1]
    assert captions_in("a.lmdb") == expected


def test_edit_matches_cocos_file_names_and_keeps_caption_fields_in_step(cli, coco_file, tmp_path):
    reader = LmdbReader(coco_file, shuffle=False)  # `-o` works beside a reader.
    old = reader.record(0)
    (tmp_path / "new.tsv").write_text(
        f"filepath\ttitle\n/data/train2017/{old.extra['file_name']}\tnew\n"
    )
    cli("edit", coco_file, "--captions", "new.tsv", "--append", "-o", "a.lmdb")
    new = LmdbReader("a.lmdb", shuffle=False).record(0)
    assert new.captions == [*old.captions, "new"] and reader.record(0) == old
    assert new.extra == old.extra | {"captions": [*old.extra["captions"], {}]}
    assert verify("a.lmdb").ok


@pytest.mark.parametrize("flags", [[], ["--in-place", "-o", "b.lmdb"]])
def test_an_edit_must_be_told_where_it_goes(cli, small_file, tmp_path, flags):
    shutil.copy(small_file, "a.lmdb")
    (tmp_path / "new.csv").write_text("id,caption\n101,x\n")
    with pytest.raises(ValueError, match=r"either -o NEW, .* or --in-place"):
        cli("edit", "a.lmdb", "--captions", "new.csv", *flags)
    assert (tmp_path / "a.lmdb").read_bytes() == small_file.read_bytes()


def test_an_edit_that_matches_nothing_is_an_error(cli, small_file, tmp_path):
    shutil.copy(small_file, "a.lmdb")
    (tmp_path / "new.csv").write_text("id,caption\n1,x\n")
    with pytest.raises(CaptionDBError, match="no caption for any id"):
        cli("edit", "a.lmdb", "--captions", "new.csv", "--in-place")
    assert (tmp_path / "a.lmdb").read_bytes() == small_file.read_bytes()


def test_a_longer_path_never_takes_another_images_place(cli, tmp_path):
    pack([(f"{i}.jpg", *make_records(1)[0][1:]) for i in (1, 2, 3)], "a.lmdb")
    rows = ["train/1.jpg,a", "val/1.jpg,b", "other/2.jpg,c", "2.jpg,mine", "moved/3.jpg,d"]
    (tmp_path / "new.csv").write_text("\n".join(["image,caption", *rows]))
    assert len(cli("edit", "a.lmdb", "--captions", "new.csv", "--in-place")["unknown_ids"]) == 3
    assert list(captions_in("a.lmdb").values()) == [make_records(1)[0][2], ["mine"], ["d"]]
