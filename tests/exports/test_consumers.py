"""Each format is read by the library that it is for."""

import json
import pickle
import pickletools
from pathlib import Path

import lmdb
import numpy as np
import pytest

import captiondb
from captiondb import export
from tests.conversations import CONVERSATIONS, conversations_in, write_chats
from tests.support import image_bytes, make_records, picture, pillow_pixels


def coco_api(root):
    return pytest.importorskip("pycocotools.coco").COCO(
        root / "annotations" / "captions_train2017.json"
    )


def samples(pattern):
    webdataset = pytest.importorskip("webdataset")
    return webdataset.WebDataset(pattern, shardshuffle=False)


def test_pycocotools_finds_the_real_annotations_and_files(data, coco_file, tmp_path):
    export(coco_file, tmp_path / "out", format="coco")
    ours = coco_api(tmp_path / "out")
    theirs = json.loads((data / "coco/annotations/captions_train2017.json").read_text())
    assert len(ours.anns) == 250
    assert ours.imgs == {image["id"]: image for image in theirs["images"]}
    assert ours.anns == {note["id"]: note for note in theirs["annotations"]}
    for name in ("info", "licenses"):
        assert ours.dataset[name] == theirs[name]
    for image in ours.imgs.values():
        name = Path("train2017", image["file_name"])
        assert (tmp_path / "out" / name).read_bytes() == (data / "coco" / name).read_bytes()


def test_pycocotools_reads_awkward_records(awkward, awkward_file, tmp_path):
    export(awkward_file, tmp_path / "out", format="coco")
    coco = coco_api(tmp_path / "out")
    assert len(coco.imgs) == len(awkward)
    for image_id, file, captions, _ in awkward:
        image = coco.imgs[image_id]
        assert (tmp_path / "out/train2017" / image["file_name"]).read_bytes() == file
        assert (image["height"], image["width"], 3) == pillow_pixels(file).shape
        assert [note["caption"] for note in coco.loadAnns(coco.getAnnIds([image_id]))] == captions
    assert len(coco.loadRes([{"image_id": "cat", "caption": "a guess"}]).anns) == 1


def test_new_annotation_ids_avoid_those_that_captions_came_with(tmp_path):
    image = image_bytes(picture())
    records = [(1, image, ["a", "b"], None), (2, image, ["c"], {"captions": [{"id": 2}]})]
    captiondb.pack(records, tmp_path / "in.lmdb")
    export(tmp_path / "in.lmdb", tmp_path / "out", format="coco")
    captions = {key: note["caption"] for key, note in coco_api(tmp_path / "out").anns.items()}
    assert captions[2] == "c" and sorted(captions.values()) == ["a", "b", "c"]


def assert_rows_match(rows, records):
    assert len(rows) == len(records)
    for row, (image_id, file, captions, *_) in zip(rows, records, strict=True):
        assert (row["image_id"], row["captions"]) == (image_id, captions)
        assert np.array_equal(row["image"].convert("RGB"), pillow_pixels(file))


def test_datasets_reads_the_folder_as_one_split(awkward, awkward_file, tmp_path, load_dataset):
    export(awkward_file, tmp_path / "out", format="folder")
    splits = load_dataset("imagefolder", data_dir=str(tmp_path / "out"))
    assert list(splits) == ["train"]
    assert_rows_match(splits["train"], awkward)
    for row, (_, _, captions, extra) in zip(splits["train"], awkward, strict=True):
        assert row["text"] == (captions[0] if captions else "")
        assert {"url": row["url"], "score": row["score"]} | json.loads(row["extra"]) == extra


def test_datasets_sees_images_in_the_parquet_file(awkward, awkward_file, tmp_path, load_dataset):
    export(awkward_file, tmp_path / "out.parquet", format="parquet")
    rows = load_dataset("parquet", data_files=str(tmp_path / "out.parquet"), split="train")
    assert_rows_match(rows, awkward)


def test_pyarrow_reads_the_same_bytes_and_fields(awkward, awkward_file, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    export(awkward_file, tmp_path / "out.parquet", format="parquet")
    assert awkward == [
        (row["image_id"], row["image"]["bytes"], row["captions"], json.loads(row["extra"]))
        for row in parquet.read_table(tmp_path / "out.parquet").to_pylist()
    ]


def test_webdataset_reads_the_same_bytes_and_fields(awkward, awkward_file, tmp_path):
    result = export(awkward_file, tmp_path / "out", format="webdataset", max_count=10)
    assert result.output == str(tmp_path / "out/awkward-{000000..000002}.tar")
    found = list(samples(result.output))
    assert len({sample["__key__"].lower() for sample in found}) == len(awkward)
    for sample, (image_id, file, captions, extra) in zip(found, awkward, strict=True):
        fields = json.loads(sample.pop("json"))
        assert (fields.pop("image_id"), fields.pop("captions")) == (image_id, captions)
        inner = fields.pop("extra", {})
        assert fields | inner == extra
        assert sample.pop("txt").decode() == (captions[0] if captions else "")
        assert [value for key, value in sample.items() if not key.startswith("__")] == [file]


def test_webdataset_decodes_the_pictures(small_file, tmp_path):
    result = export(small_file, tmp_path / "one.tar", format="webdataset")
    decoded = samples(result.output).decode("rgb8").to_tuple("jpg", "txt")
    for (pixels, text), (_, file, captions) in zip(decoded, make_records(40), strict=True):
        assert np.array_equal(pixels, pillow_pixels(file)) and text == captions[0]


@pytest.mark.parametrize(
    ("formats", "suffix"),
    [
        (["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"], "jpg"),
        (["JPEG"] * 6 + ["PNG"], "jpg"),
        (["PNG", "WEBP"], "png"),
        (["AVIF"], "jpg"),
    ],
)
def test_both_libraries_read_a_webdataset_of_mixed_formats(formats, suffix, tmp_path, load_dataset):
    files = [image_bytes(picture(seed=seed), name) for seed, name in enumerate(formats)]
    joined = [image_bytes(picture(seed=9), ("PNG", "JPEG")[i % 2]) for i in range(len(files))]
    for name, own in ("a.lmdb", files), ("b.lmdb", joined):
        captiondb.pack([(i, file, ["a"]) for i, file in enumerate(own)], tmp_path / name)
    reader = captiondb.LmdbReader(tmp_path / "a.lmdb").join(control=tmp_path / "b.lmdb")
    result = export(reader, tmp_path / "out", format="webdataset", max_count=6)
    rows = load_dataset("webdataset", data_files=str(tmp_path / "out/*.tar"), split="train")
    for found in rows, samples(result.output).decode("pil"):
        for sample, *due in zip(found, files, joined, strict=True):
            for key, file in zip((suffix, "control.png"), due, strict=True):
                assert np.array_equal(sample[key].convert("RGB"), pillow_pixels(file))
    again = captiondb.pack(result.output, tmp_path / "again.lmdb")
    for (_, pixels, _), (_, due, _) in zip(captiondb.LmdbReader(again.output), reader, strict=True):
        assert np.array_equal(pixels, due)


def test_shards_keep_to_their_count(small_file, tmp_path):
    export(small_file, tmp_path / "s-%03d.tar", format="webdataset", max_count=16)
    counts = {path.name: len(list(samples(str(path)))) for path in tmp_path.iterdir()}
    assert counts == {"s-000.tar": 16, "s-001.tar": 16, "s-002.tar": 8}


def test_shards_keep_to_their_size_and_fill_it(small_file, tmp_path):
    result = export(small_file, tmp_path / "out", format="webdataset", max_size=30_000)
    sizes = [path.stat().st_size for path in sorted((tmp_path / "out").iterdir())]
    assert max(sizes) <= 30_000 and min(sizes[:-1]) > 24_000 and sum(sizes) == result.size
    assert len(list(samples(result.output))) == 40


def test_a_sample_over_the_size_gets_a_shard_of_its_own(small_file, tmp_path):
    export(small_file, tmp_path / "out", format="webdataset", max_size=1)
    assert len(list((tmp_path / "out").iterdir())) == 40


def test_plain_lmdb_and_pickle_read_the_virtex_file(awkward, awkward_file, tmp_path, logs):
    path = tmp_path / "out.lmdb"
    export(awkward_file, path, format="virtex")
    assert list(tmp_path.iterdir()) == [path]
    assert any("no place for the extra fields: url" in message for message in logs)
    with lmdb.open(str(path), subdir=False, readonly=True, lock=False) as environment:
        assert environment.stat()["entries"] == len(awkward)
        with environment.begin() as transaction:
            values = [transaction.get(b"%d" % number) for number in range(len(awkward))]
    for value, (image_id, file, captions, _) in zip(values, awkward, strict=True):
        found_id, pixels, found_captions = pickle.loads(value)
        assert (found_id, found_captions) == (image_id, captions)
        assert np.array_equal(pixels, pillow_pixels(file)) and pixels.flags.writeable
    names = [name for opcode, name, _ in pickletools.genops(values[0]) if opcode.name == "GLOBAL"]
    assert names == ["numpy.core.multiarray _reconstruct", "numpy ndarray", "numpy dtype"]


def test_hugging_face_loads_messages_and_they_pack_again(load_dataset, tmp_path):
    first = captiondb.pack(write_chats(tmp_path / "in"), tmp_path / "a.lmdb")
    export(first.output, tmp_path / "out", format="messages")
    dataset = load_dataset("json", data_files=str(tmp_path / "out/messages.jsonl"))["train"]
    assert dataset[0]["messages"] == CONVERSATIONS["a.jpg"][0]
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in dataset, tmp_path / "rows.parquet":
        captiondb.pack(source, tmp_path / "b.lmdb", images=tmp_path / "out", overwrite=True)
        assert conversations_in(captiondb.LmdbReader(tmp_path / "b.lmdb")) == CONVERSATIONS
