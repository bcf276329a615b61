"""Public datasets as their owners published them."""

import csv
import json
import tarfile

import numpy as np
import pytest

import captiondb
from captiondb.store.read.opening import open_store
from tests.sources.support import A, write
from tests.support import pillow_pixels


def packed(source, tmp_path, format, counts, **settings):
    """Packs with no other flag, checks the summary, and gives `{id: (pixels, captions)}`."""
    report = captiondb.pack(source, tmp_path / "out.lmdb", **settings)
    assert (report.format, report.count, report.captions, report.skipped) == (format, *counts, 0)
    reader = captiondb.LmdbReader(tmp_path / "out.lmdb", shuffle=False)
    return {image_id: rest for image_id, *rest in (reader[i] for i in range(len(reader)))}


def check(records, image_id, image, captions):
    assert records[image_id][1] == captions
    np.testing.assert_array_equal(records[image_id][0], pillow_pixels(image))


def coco_captions(content, image):
    return [note["caption"] for note in content["annotations"] if note["image_id"] == image["id"]]


@pytest.mark.parametrize("split", ["train", "val"])
def test_coco(data, tmp_path, split):
    records = packed(data / "coco", tmp_path, "coco", (50, 250), split=split)
    content = json.loads((data / f"coco/annotations/captions_{split}2017.json").read_bytes())
    assert list(records) == sorted(image["id"] for image in content["images"])
    for image in content["images"]:
        file = data / f"coco/{split}2017" / image["file_name"]
        check(records, image["id"], file, coco_captions(content, image))


@pytest.mark.parametrize("source", ["flickr30k", "flickr30k/results.csv"])
def test_flickr30k(data, tmp_path, source, logs):
    records = packed(data / source, tmp_path, "csv", (20, 100))
    with (data / "flickr30k/results.csv").open() as file:
        rows = list(csv.reader(file, skipinitialspace=True))[1:]
    for name in {row[0] for row in rows}:
        captions = [row[2] for row in rows if row[0] == name]
        check(records, name, data / "flickr30k/flickr30k_images" / name, captions)
    assert any(line.startswith("Detected csv") and "'comment'" in line for line in logs)


@pytest.mark.parametrize("source", ["webdataset", "webdataset/cc12m-train-0000.tar"])
def test_a_cc12m_shard(data, tmp_path, source):
    records = packed(data / source, tmp_path, "webdataset", (32, 32))
    with tarfile.open(data / "webdataset/cc12m-train-0000.tar") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    store = open_store(tmp_path / "out.lmdb")
    for position, key in enumerate(records):
        check(records, key, files[f"{key}.jpg"], [files[f"{key}.txt"].decode()])
        assert store.record(position).extra == json.loads(files[f"{key}.json"])


def test_a_fine_tuning_folder(data, tmp_path):
    records = packed(data / "sidecars", tmp_path, "sidecars", (8, 8))
    for file in (data / "sidecars").rglob("*.jpg"):
        name = file.relative_to(data / "sidecars").as_posix()
        check(records, name, file, [file.with_suffix(".txt").read_text().rstrip("\n")])


@pytest.mark.parametrize("source", ["llava", "llava/blip_laion_cc_sbu_558k.json"])
def test_llava(data, tmp_path, source):
    records = packed(data / source, tmp_path, "llava", (10, 10))
    for entry in json.loads((data / "llava/blip_laion_cc_sbu_558k.json").read_bytes()):
        answer = entry["conversations"][1]["value"]
        check(records, entry["id"], data / "llava/images" / entry["image"], [answer])


def test_parquet_with_bytes_in_a_list_column(data, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    records = packed(data / "parquet", tmp_path, "parquet", (3, 3))
    rows = parquet.read_table(data / "parquet/demo-dataset-images-bytes.parquet").to_pylist()
    for image_id, row in zip(records, rows, strict=True):
        check(records, image_id, row["image_bytes"][0], [row["text"]])


def test_coco_cn_with_folders_in_its_file_names(data, tmp_path):
    source = data / "captions-only/coco-cn_test.json"
    content = json.loads(source.read_bytes())
    images = write(tmp_path / "coco", {image["file_name"]: A for image in content["images"]})
    records = packed(source, tmp_path, "coco", (1000, 1053), images=images)
    for image in content["images"]:
        assert records[image["id"]][1] == coco_captions(content, image)


def test_flickr30k_cn_a_csv_named_txt_with_an_unquoted_comma(data, tmp_path):
    source = data / "captions-only/flickr30k_cn_test.txt"
    expected = {}
    for line in source.read_text("utf-8").splitlines()[1:]:
        name, _, caption = line.partition(",")
        expected.setdefault(name, []).append(caption)
    images = write(tmp_path / "flickr", dict.fromkeys(expected, A))
    records = packed(source, tmp_path, "csv", (1000, 5000), images=images)
    assert {name: captions for name, (_, captions) in records.items()} == expected
    assert any("," in caption for caption in expected["445802525.jpg"])


def test_a_folder_of_pictures_alone_is_packed_without_captions(data, tmp_path, logs):
    records = packed(data / "images/jpeg", tmp_path, "sidecars", (34, 0))
    assert "Kept 34 images with no caption." in logs
    assert all((data / "images/jpeg" / name).is_file() for name in records)
