"""Setting some extra fields, from Python and from a table."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from captiondb import CaptionDBError, LmdbReader, LmdbWriter, verify

ROWS = [
    {"image_id": 101, "label": "tabby cat, old", "score": 0.5},
    {"image_id": 7, "label": "dog", "score": 1.5},
    {"image_id": 103, "label": None, "score": 2.5},
]
TABLES = {
    "plain.csv": b'image_id,label,score\n101,"tabby cat, old",0.5\n7,dog,1.5\n103,,2.5\n',
    "excel.csv": b"\xef\xbb\xbfID;label;score\r\n101;tabby cat, old;0.5\r\n"
    b"7;dog;1.5\r\n103;;2.5\r\n;;\r\n",
    "pandas.csv": b',image_id,label,score\n0,101.0,"tabby cat, old",0.5\n'
    b"1,7.0,dog,1.5\n2,103.0,,2.5\n",
    "wide.tsv": "label\tid\tscore\ntabby cat, old\t101\t0.5\ndog\t7\t1.5\n\t103\t2.5".encode(
        "utf-16"
    ),
    "list.json": json.dumps(ROWS).encode(),
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "map.json": json.dumps(
        {row["image_id"]: {"label": row["label"], "score": row["score"]} for row in ROWS}
    ).encode(),
}


@pytest.fixture
def before(cli, labelled_file):
    """The records of a.lmdb, by id."""
    shutil.copy(labelled_file, "a.lmdb")
    return records_in("a.lmdb")


def records_in(path):
    return {record.image_id: record for record in LmdbReader(path).records()}


def with_fields(records, fields):
    return {
        key: replace(one, extra=one.extra | fields.get(key, {})) for key, one in records.items()
    }


def test_update_sets_fields_and_keeps_the_others(before, logs):
    with LmdbWriter("a.lmdb", "a") as writer:
        writer.update(101, fields={"label": "z", "score": None})
        writer.update(102, captions=["new"], fields={"score": 1})
        writer.update(103, fields={})
        with pytest.raises(ValueError, match="both set and remove the field 'label'"):
            writer.update(104, extra={"label": 1}, remove=["label"])
        with pytest.raises(TypeError, match="fields must be a dict"):
            writer.update(104, fields=["label"])
    expected = with_fields(before, {101: {"label": "z", "score": None}, 102: {"score": 1}})
    expected[102].captions = ["new"]
    del expected[102].extra["captions"]
    assert records_in("a.lmdb") == expected and logs == []


def test_update_erases_only_the_fields_that_it_is_told_to_remove(before):
    with LmdbWriter("a.lmdb", "a") as writer:
        writer.update(100, extra={"score": 1})
        writer.update(101, extra={})
        writer.update(102, remove="label")
        writer.update(103, extra={"score": 2}, remove=["label", "video", "absent"])
    expected = with_fields(before, {100: {"score": 1}, 103: {"score": 2}})
    del expected[102].extra["label"], expected[103].extra["label"], expected[103].extra["video"]
    assert records_in("a.lmdb") == expected


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("output", [["--in-place"], ["-o", "b.lmdb"]])
def test_a_table_sets_fields_however_it_was_saved(cli, before, name, output):
    Path(name).write_bytes(TABLES[name])
    result = cli("edit", "a.lmdb", "--fields", name, *output)
    assert (result["updated"], list(map(int, result["unknown_ids"]))) == (2, [7])
    new = {101: {"label": "tabby cat, old", "score": 0.5}, 103: {"score": 2.5}}
    assert records_in(result["output"]) == with_fields(before, new)
    assert verify(result["output"]).ok


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_readers_own_dataframe_comes_back_with_a_new_column(cli, before, suffix, logs):
    pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    frame = LmdbReader("a.lmdb").to_dataframe()
    getattr(frame.assign(mask=[f"{i}.png" for i in before]), f"to_{suffix}")(f"t.{suffix}")
    cli("edit", "a.lmdb", "--fields", f"t.{suffix}", "--in-place")
    assert records_in("a.lmdb") == with_fields(before, {i: {"mask": f"{i}.png"} for i in before})
    assert "ignored columns" in logs[-1] and "'width'" in logs[-1]


def test_rows_without_ids_are_matched_by_file_name(cli, coco_file):
    old = LmdbReader(coco_file, shuffle=False).record(1)
    Path("t.csv").write_text(f"path,caption\ntrain2017/{old.extra['file_name']},a field\n")
    cli("edit", coco_file, "--fields", "t.csv", "-o", "b.lmdb")
    new = LmdbReader("b.lmdb").by_id(old.image_id)
    assert new == replace(old, extra=old.extra | {"caption": "a field"})


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("id,label\n101,a\n102,b\n101,c\n", [], "line 2 and .*line 4 give 101 different values"),
        ("name,label\nx,a\n", [], "no id column .*--id-column"),
        ("id,label\n1,a\n", [], "no field for any id"),
        ("id,label\n", [], "no fields to set"),
        ("101,a\n102,b\n", [], "no id column"),
        ('{"images": [{"id": 101, "file_name": "a.jpg"}], "annotations": []}', [], "is no table"),
        ("id,label\n101,a\n", ["--captions", "t.txt"], "one of --captions and --fields"),
        ("id,label\n101,a\n", ["--append"], "go with --captions"),
    ],
)
def test_a_wrong_table_changes_nothing(cli, before, table, flags, message):
    Path("t.txt").write_text(table)
    with pytest.raises((CaptionDBError, ValueError), match=message):
        cli("edit", "a.lmdb", "--fields", "t.txt", "--in-place", *flags)
    assert records_in("a.lmdb") == before
