"""COCO and the other JSON layouts."""

import gzip
import json

import pytest

from captiondb import CaptionDBError, pack
from tests.sources.support import A, B, C, Read, json_lines, refusal, write, zip_bytes

TWO = {"a.jpg": (A, ["x", "z"]), "b.jpg": (B, ["y"])}
ROWS = [{"image": f"{name}.jpg", "caption": text} for name, text in ("ax", "by", "az")]


@pytest.fixture
def file(tmp_path):
    def make(content, name="data.json"):
        return write(tmp_path, {"a.jpg": A, "b.jpg": B, name: content}) / name

    return make


def coco(image_ids=(2, 1), annotation_ids=(2, 1, 2)):
    names = ("a.jpg", "b.jpg")
    return {
        "images": [{"id": i, "file_name": n} for i, n in zip(image_ids, names, strict=True)],
        "annotations": [
            {"image_id": i, "caption": c} for i, c in zip(annotation_ids, "xyz", strict=True)
        ],
    }


@pytest.mark.parametrize(
    ("format", "name", "content"),
    [
        ("json", "blip.json", ROWS),
        ("json", "wrapped.json", {"version": 1, "data": ROWS}),
        ("json", "pairs.json", [list(row.values()) for row in ROWS]),
        ("json", "val.json", [{"image": n, "caption": c} for n, (_, c) in TWO.items()]),
        ("json", "list.json.gz", gzip.compress(json.dumps(ROWS).encode("utf-16"))),
        ("json", "misnamed.jsonl", json.dumps(ROWS, indent=2)),
        ("jsonl", "rows.jsonl", "\ufeff" + json_lines(*ROWS).replace("\n", "\r\n\r\n")),
        ("jsonl", "misnamed.json", json_lines(*ROWS)),
        ("jsonl", "mixed.jsonl", json_lines(*ROWS[:2], {"image": "a.jpg", "text": "z"})),
        ("map", "map.json", {"a.jpg": ["x", "z"], "b.jpg": "y"}),
        ("map", "repeats.json", '{"a.jpg": "x", "b.jpg": "y", "a.jpg": "z"}'),
        ("map", "kohya.json", {"a.jpg": {"caption": ["x", "z"]}, "b.jpg": {"caption": "y"}}),
    ],
)
def test_each_layout_is_detected_from_its_file_or_its_folder(file, format, name, content):
    path = file(content, name)
    for source, told in ((path, None), (path.parent, None), (path, format)):
        read = Read(source, format=told)
        assert (read.format, read.records, read.skips) == (format, TWO, [])


@pytest.mark.parametrize(
    "content", [{"a": "x"}, {"annotations": [{"image_id": "a", "caption": "x"}]}]
)
def test_names_may_lack_their_suffix(file, content):
    assert Read(file(content)).records == {"a": (A, ["x"])}


@pytest.mark.parametrize(
    ("image_ids", "annotation_ids", "ids"),
    [
        ((2, 1), (2, 1, 2), [1, 2]),
        ((2, 1), ("2", "000000000001", 2), [1, 2]),
        ((2, 1), (2.0, 1.0, 2.0), [1, 2]),
        (("007", "003"), (7, 3, "007"), ["003", "007"]),
        (("7", "07"), ("7", "07", "7"), ["07", "7"]),
        (("k", 1), ("k", 1, "k"), ["1", "k"]),
        ((2**64, 1), (2**64, 1, 2**64), ["1", str(2**64)]),
    ],
)
def test_coco_ids_match_however_they_are_spelled(file, image_ids, annotation_ids, ids):
    read = Read(file(coco(image_ids, annotation_ids)))
    assert list(read.records.items()) == [(ids[0], (B, ["y"])), (ids[1], (A, ["x", "z"]))]
    assert not read.skips


def test_two_coco_images_with_one_id_are_both_named(file):
    assert "id 2: a.jpg and b.jpg" in refusal(file(coco((2, 2))))


def test_every_coco_entry_that_is_dropped_is_listed(file):
    content = coco(annotation_ids=(2, 9, 2))
    content["images"] += [{"id": 5}, content["images"][0]]
    content["annotations"] += [{"image_id": 1, "caption": None}, {"caption": "lost"}, 7]
    read = Read(file(content))
    assert read.records == {1: (B, []), 2: (A, ["x", "z"])}
    assert [(skip.image_id, skip.where.partition(", ")[2]) for skip in read.skips] == [
        (1, "annotation 4"),
        (None, "annotation 5"),
        (None, "annotation 6"),
        (None, "image 3"),
        (9, "annotation 2"),
    ]
    assert read.source.count == 7


def test_a_translation_keeps_its_other_fields_and_may_name_its_caption(file):
    content = coco() | {"info": {"year": 2017}}
    content["images"][1] |= {"height": 16, "license": 3, "extra": '{"id": 4}'}
    for number, note in enumerate(content["annotations"]):
        note |= {"id": number, "ja": f"犬{number}"}
    read = Read(path := file(content))
    notes = [{"id": 1, "ja": "犬1"}]
    assert read.extras[1] == {"file_name": "b.jpg", "license": 3, "id": 4, "captions": notes}
    assert read.source.spec.tables[0].metadata == {"info": {"year": 2017}}
    assert Read(path, caption_column="ja").captions == {1: ["犬1"], 2: ["犬0", "犬2"]}
    assert Read(path, id_column="file_name").records == TWO


@pytest.mark.parametrize("odd", [{"score": float("nan")}, {}])
def test_what_only_pythons_json_writes_is_read(file, odd):
    content = coco()
    content["images"][0] |= odd
    content["annotations"][1]["caption"] = "cut \ud83d"
    assert Read(file(content)).captions == {1: ["cut \ud83d"], 2: ["x", "z"]}


def test_coco_instances_are_refused(file):
    content = coco() | {"annotations": [{"image_id": 1, "bbox": [0, 0, 1, 1]}]}
    assert "not instances_*.json" in refusal(file(content))


def test_cocos_zips_are_read_without_unpacking(tmp_path):
    annotations = {f"annotations/captions_{split}2014.json": coco() for split in ("train", "val")}
    files = {
        "annotations_trainval2014.zip": zip_bytes(annotations),
        "train2014.zip": zip_bytes({"train2014/a.jpg": A, "train2014/b.jpg": B}),
        "val2014.zip": zip_bytes({"val2014/a.jpg": C}),
    }
    write(tmp_path, files)
    expected = {1: (B, ["y"]), 2: (A, ["x", "z"])}
    for source in (tmp_path, tmp_path / "annotations_trainval2014.zip"):
        assert Read(source, split="train").records == expected
    read = Read(tmp_path, split="val")
    assert read.records == {2: (C, ["x", "z"])}
    assert [(skip.image_id, skip.reason) for skip in read.skips] == [(1, "missing file")]
    assert Read(tmp_path, split="val", images=tmp_path / "train2014.zip").records[1] == (B, ["y"])
    assert "has the splits train2014, val2014. Choose with --split" in refusal(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(files)


@pytest.mark.parametrize("own", [{}, {"id": 1}])
def test_one_splits_images_never_stand_in_for_anothers(tmp_path, own):
    content = coco() | {"annotations": [note | own for note in coco()["annotations"]]}
    write(tmp_path, {"annotations/captions_train2017.json": content, "val2017/a.jpg": A})
    with pytest.raises(CaptionDBError, match="--images"):
        pack(tmp_path, tmp_path / "a.lmdb", split="train")


def test_cocos_own_fields_read_as_they_do_beside_any_other(file):
    content = coco(annotation_ids=(2, 2, 2))
    for number, note in enumerate(content["annotations"]):
        note["id"] = 9 - number
    notes = [{"id": 9}, {"id": 8}, {"id": 7}]
    extras = {1: {"file_name": "b.jpg"}, 2: {"file_name": "a.jpg", "captions": notes}}
    for more in ({}, {"source": "web"}):
        content["images"][0] |= more | {"width": 24}
        read = Read(file(content))
        assert list(read.records.items()) == [(1, (B, [])), (2, (A, ["x", "y", "z"]))]
        assert read.extras == extras | {2: extras[2] | more}


def test_karpathys_splits(tmp_path, logs):
    entries = [
        {
            "filepath": folder,
            "filename": "1.jpg",
            "imgid": number,
            "cocoid": 10 + number,
            "split": split,
            "sentences": [{"raw": f"A {split}. ", "tokens": ["a", split], "sentid": number}],
        }
        for number, (folder, split) in enumerate(
            [("train2014", "train"), ("val2014", "restval"), ("test2014", "test")]
        )
    ]
    files = {"train2014/1.jpg": A, "val2014/1.jpg": B, "test2014/1.jpg": C}
    write(tmp_path, files | {"karpathy/dataset_coco.json": {"images": entries, "dataset": "coco"}})
    path = tmp_path / "karpathy/dataset_coco.json"
    read = Read(path, split="train+restval")
    assert read.format == "karpathy"
    assert read.records == {10: (A, ["A train. "]), 11: (B, ["A restval. "])}
    assert read.extras[10]["captions"] == [{"tokens": ["a", "train"], "sentid": 0}]
    assert "Left out the rows of other splits: test 1." in logs
    assert Read(tmp_path, split="test").records == {12: (C, ["A test. "])}
    assert list(Read(path, split="all").records) == [10, 11, 12]
    assert refusal(path).endswith(
        "has the splits train (1), restval (1), test (1). Choose with --split train+restval, or "
        "join them with --split all."
    )
    assert list(Read(path, split="train").records) == [10]
    assert "restval 1, test 1. To train on restval too" in logs[-1]
    assert "no split 'val' (found: train, restval, test)" in refusal(path, split="val")


def test_a_bad_line_is_listed_and_the_rest_are_read(file):
    odd = [{"image": ["a.jpg", "b.jpg"], "caption": "x"}, {"image": "b.jpg", "caption": True}, 3]
    read = Read(file(json_lines(*ROWS, *odd) + '{"image": "b.jpg", "capt', "rows.jsonl"))
    assert read.records == TWO
    assert [skip.where[-1] for skip in read.skips] == list("4567")


def test_the_fields_that_exports_write(file):
    rows = [
        {"file_name": "a.jpg", "image_id": "007", "text": "x", "captions": ["x", ""], "id": 1},
        {"file_name": "b.jpg", "image_id": "8", "text": "", "captions": [], "caption": "old"},
    ]
    rows[0]["extra"] = json.dumps({"captions": [{"n": 1}, {"n": 2}], "text": "own"})
    read = Read(file(json_lines(*rows), "metadata.jsonl").parent)
    assert (read.format, read.records) == ("folder", {"007": (A, ["x", ""]), "8": (B, [])})
    assert read.extras == {
        "007": {"id": 1, "captions": [{"n": 1}, {"n": 2}], "text": "own"},
        "8": {"caption": "old"},
    }


def test_json_that_is_not_valid_is_refused(file):
    for text in (json.dumps(coco())[:-20], "// captions\n" + json.dumps(ROWS), ""):
        assert "is not valid JSON" in refusal(file(text))
