"""What the COCO export calls its split, and its annotations alone."""

import json

import pytest

from captiondb import LmdbReader, export, pack
from captiondb.errors import UsageError
from tests.support import make_records, run_cli, write_coco

RECORDS = make_records(3)


def names(folder):
    return sorted(path.name for path in (*folder.iterdir(), *folder.glob("annotations/*")))


@pytest.fixture
def validation(tmp_path):
    write_coco(tmp_path / "coco", RECORDS, "val2017")
    return pack(tmp_path / "coco", tmp_path / "a.lmdb").output


def test_a_validation_split_is_not_called_train(validation, tmp_path):
    export(validation, tmp_path / "out", format="coco")
    assert names(tmp_path / "out") == ["annotations", "captions_val2017.json", "val2017"]
    assert pack(tmp_path / "out", tmp_path / "b.lmdb", split="val").count == 3


@pytest.mark.parametrize(
    ("name", "extra", "flag", "folder"),
    [
        ("a.lmdb", {}, None, "train2017"),
        ("coco_validation.lmdb", {}, None, "val2017"),
        ("a.lmdb", {"split": "test"}, None, "test2017"),
        ("train.lmdb", {}, "val", "val2017"),
        ("train.lmdb", {}, "val2014", "val2014"),
    ],
)
def test_the_name_comes_from_the_flag_a_field_or_the_file(tmp_path, name, extra, flag, folder):
    (tmp_path / "dev").mkdir()
    pack([(*record, extra) for record in RECORDS], tmp_path / "dev" / name)
    export(tmp_path / "dev" / name, tmp_path / "out", format="coco", split=flag)
    assert folder in names(tmp_path / "out")


def test_merged_splits_are_no_validation_split(validation, tmp_path):
    write_coco(tmp_path / "more", make_records(1, first_id=7))
    other = pack(tmp_path / "more", tmp_path / "b.lmdb").output
    assert run_cli("merge", validation, other, "-o", tmp_path / "c.lmdb").returncode == 0
    assert LmdbReader(tmp_path / "c.lmdb").info["metadata"] == {}


def test_the_annotations_alone_are_one_file_that_names_the_first_images(validation, tmp_path):
    done = export(validation, tmp_path / "refs.json", format="coco", annotations_only=True)
    coco = pytest.importorskip("pycocotools.coco").COCO(done.output)
    for image_id, _, captions in RECORDS:
        assert [note["caption"] for note in coco.imgToAnns[image_id]] == captions
        assert (tmp_path / "coco/val2017" / coco.imgs[image_id]["file_name"]).is_file()
    assert done.captions == 6


@pytest.mark.parametrize(("format", "split"), [("coco", "../up"), ("folder", "val")])
def test_a_wrong_split_is_refused(validation, tmp_path, format, split):
    with pytest.raises(UsageError, match="split"):
        export(validation, tmp_path / "out", format=format, split=split)


def test_text_ids_get_a_warning_whose_cure_keeps_the_file_names(tmp_path, logs):
    named = [(f"{image_id}.jpg", image, captions) for image_id, image, captions in RECORDS]
    pack(named, tmp_path / "a.lmdb")
    export(tmp_path / "a.lmdb", tmp_path / "a", format="coco")
    assert sum("has text ids" in message for message in logs) == 1

    merge = ["merge", tmp_path / "a.lmdb", "--on-clash", "renumber", "-o", tmp_path / "b.lmdb"]
    assert run_cli(*merge).returncode == 0
    logs.clear()
    export(tmp_path / "b.lmdb", tmp_path / "b.json", format="coco", annotations_only=True)
    images = json.loads((tmp_path / "b.json").read_text())["images"]
    assert {image["id"]: image["file_name"] for image in images} == {
        0: "100.jpg",
        1: "101.jpg",
        2: "102.jpg",
    }
    assert not logs
