"""Sidecar folders, and finding the dataset in a folder."""

import os

import pytest

from captiondb.sources.detect import open_captions
from tests.sources.support import A, B, C, Read, json_lines, refusal, tar_bytes, write


def test_sidecars_as_people_save_them(tmp_path):
    files = {
        "b/v1.2.JPG": B,
        "b/v1.2.caption": "two\r\nlines\r\n".encode("utf-16"),
        "cafe\u0301.jpg": A,
        "caf\u00e9.TXT": "café",
        "cafe\u0301.json": {"score": 0.5},
        "c.png": C,
        "c.png.txt": "\ufeffNA\n  \n",
        "empty.jpg": A,
        "empty.txt": "\n",
        "lost.txt": "its picture is gone",
        "README.txt": "Pictures such as c.png, with captions.",
        ".DS_Store": b"\0",
        "._c.png": b"\0",
    }
    read = Read(write(tmp_path, files))
    assert list(read.records.items()) == [
        ("b/v1.2.JPG", (B, ["two\nlines"])),
        ("c.png", (C, ["NA"])),
        ("café.jpg", (A, ["café"])),
        ("empty.jpg", (A, [])),
    ]
    assert read.extras["café.jpg"] == {"score": 0.5}
    assert [skip.where for skip in read.skips] == [f"{tmp_path}/lost.txt"]


def test_a_caption_suffix_can_be_named(tmp_path):
    write(tmp_path, {"a.jpg": A, "a.txt": "tags", "a.long": "A sentence."})
    read = Read(tmp_path, caption_column="long")
    assert (read.captions, read.extras) == ({"a.jpg": ["A sentence."]}, {"a.jpg": {"txt": "tags"}})
    assert "--caption-column" in refusal(tmp_path, caption_column="short")


def test_order_does_not_follow_the_directory_and_a_looping_link_ends(tmp_path):
    write(tmp_path, {f"{name}.jpg": A for name in ("m", "z/a", "a", "b")})
    (tmp_path / "z/back").symlink_to(tmp_path)
    assert list(Read(tmp_path).records) == ["a.jpg", "b.jpg", "m.jpg", "z/a.jpg"]


def test_an_image_folder_with_splits_and_a_table_in_each_subfolder(tmp_path):
    files = {"train/cats/1.jpg": A, "train/dogs/1.jpg": B, "validation/1.jpg": C}
    files["train/cats/metadata.jsonl"] = json_lines({"file_name": "1.jpg", "text": "cat"})
    files["train/dogs/metadata.csv"] = "file_name,text\n1.jpg,dog\n"
    files["validation/metadata.csv"] = "file_name,text\n1.jpg,cow\n"
    write(tmp_path, files)
    assert "has the splits train, validation. Choose with --split" in refusal(tmp_path)
    assert Read(tmp_path, split="train").records == {
        "train/cats/1.jpg": (A, ["cat"]),
        "train/dogs/1.jpg": (B, ["dog"]),
    }
    assert Read(tmp_path, split="val").records == {"1.jpg": (C, ["cow"])}


def test_flickr8k_as_it_is_distributed(tmp_path):
    files = {
        "Flicker8k_Dataset/a.jpg": A,
        "Flickr8k_text/Flickr8k.token.txt": "a.jpg#0\tDogs run .\n",
        "Flickr8k_text/Flickr8k.lemma.token.txt": "a.jpg#0\tDog run .\n",
        "Flickr8k_text/Flickr_8k.trainImages.txt": "a.jpg\n",
        "Flickr8k_text/Flickr_8k.testImages.txt": "b.jpg\n",
        "Flickr8k_text/ExpertAnnotations.txt": "a.jpg\tb.jpg#2\t1\t1\t2\n",
    }
    assert Read(write(tmp_path, files)).records == {"a.jpg": (A, ["Dogs run ."])}


def test_two_annotation_files_are_refused_by_name(tmp_path):
    write(tmp_path, {"a.jpg": A, "blip.csv": "a.jpg,x\n", "human.json": {"a.jpg": "y"}})
    assert "(found: blip.csv, human.json). Give one of them" in refusal(tmp_path)
    assert Read(tmp_path, format="map").captions == {"a.jpg": ["y"]}


def test_sidecars_beside_a_table_are_ambiguous_and_beside_settings_are_not(tmp_path):
    write(tmp_path, {"a.jpg": A, "a.txt": "x", "settings.json": {"preview": "sample.png"}})
    assert Read(tmp_path).captions == {"a.jpg": ["x"]}
    write(tmp_path, {"labels.csv": "image,text\na.jpg,dog\n"})
    assert "both in labels.csv and beside its pictures" in refusal(tmp_path)
    assert Read(tmp_path, format="sidecars").captions == {"a.jpg": ["x"]}


def test_a_table_that_cannot_be_read_is_not_passed_over_for_bare_pictures(tmp_path):
    write(tmp_path, {"a.jpg": A, "t.csv": "file,en,fr\na.jpg,A dog,Un chien\n"})
    assert "--caption-column" in refusal(tmp_path)


@pytest.mark.parametrize("as_tar", [True, False])
def test_img2datasets_output_is_read_and_its_tables_of_urls_are_not(tmp_path, as_tar):
    sample = {"0001.jpg": A, "0001.txt": "x", "0001.json": {"url": "http://example.org/a.jpg"}}
    files = {"00000.tar": tar_bytes(sample)} if as_tar else {f"0/{n}": sample[n] for n in sample}
    read = Read(write(tmp_path, files | {"00000.parquet": b"PAR1", "00000_stats.json": {"n": 1}}))
    assert list(read.records.values()) == [(A, ["x"])]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("<!DOCTYPE html><title>Not found</title>", "a web page"),
        (A, "Give its folder"),
        (bytes(range(256)), "no format that captiondb reads"),
        ("", "nothing to pack"),
        ("image,caption\n", "nothing to pack"),
    ],
)
def test_a_file_that_is_no_dataset_is_told_what_it_is(tmp_path, content, words):
    assert words in refusal(write(tmp_path, {"captions.csv": content}) / "captions.csv")


def test_wrong_paths_and_flags_are_refused(tmp_path):
    assert "nothing to pack" in refusal(tmp_path)
    assert "does not exist" in refusal(tmp_path / "gone")
    path = write(tmp_path, {"a.jpg": A, "t.csv": "a.jpg,x\n"}) / "t.csv"
    assert "Drop --split" in refusal(path, split="train")
    assert "--images" in refusal(path, images=tmp_path / "gone")
    with pytest.raises(ValueError, match="format must be one of"):
        Read(path, format="xml")
    os.mkfifo(tmp_path / "pipe")
    assert "a pipe" in refusal(tmp_path / "pipe")


COCO = {
    "images": [{"id": 7, "file_name": "a.jpg"}],
    "annotations": [{"image_id": 7, "caption": "x"}],
}


@pytest.mark.parametrize(
    ("name", "content", "image_id", "image"),
    [
        ("new.csv", "image_id,caption\n7,x\n", 7, None),
        ("new.csv", "id,text\n007,x\n", "007", None),
        ("new.tsv", "7\tx\n", 7, None),
        ("new.csv", "image,caption\nset\\a.jpg,x\n", "set/a.jpg", "set\\a.jpg"),
        ("results.json", [{"image_id": 7, "caption": "x"}], 7, None),
        ("coco.json", COCO, 7, "a.jpg"),
        ("map.json", {"a.jpg": ["x"]}, "a.jpg", "a.jpg"),
        ("new.tar", tar_bytes({"k.txt": "x"}), "k", None),
    ],
)
def test_captions_are_read_with_no_image_present(tmp_path, name, content, image_id, image):
    read = Read(write(tmp_path, {name: content}) / name, opener=open_captions)
    assert [(item.image_id, item.image, item.captions) for item in read.items] == [
        (image_id, image, ["x"])
    ]
    assert not read.skips


@pytest.mark.parametrize("column", ["image", "file_name", "path"])
def test_each_table_names_the_pictures_in_its_own_folder(tmp_path, column):
    files = {"1.jpg": A, "metadata.csv": f"{column},prompt\n1.jpg,x\n", "more/1.jpg": B}
    write(tmp_path, files | {"more/metadata.csv": f"{column},text\n1.jpg,y\n"})
    assert Read(tmp_path).records == {"1.jpg": (A, ["x"]), "more/1.jpg": (B, ["y"])}


def test_kohyas_repeats_are_a_field(tmp_path, logs):
    files = {"1_ohwx/a.jpg": A, "1_ohwx/a.txt": "x", "20_ohwx man/b.jpg": B}
    read = Read(write(tmp_path / "kohya", files))
    assert list(read.extras.values()) == [{"repeats": 1}, {"repeats": 20}]
    assert any('weighted("repeats")' in line for line in logs)
    read = Read(write(tmp_path / "years", {"2020_summer/a.jpg": A, "001_cats/b.jpg": B}))
    assert list(read.extras.values()) == [{}, {}]


@pytest.mark.parametrize("mask", ["a-masklabel.png", "a_mask.png", "a.mask.png", "masks/a.png"])
def test_a_mask_is_no_record(tmp_path, mask):
    files = {"a.jpg": A, "a.txt": "x", mask: B, "face_mask.jpg": C}
    read = Read(write(tmp_path / "set", files))
    assert list(read.records.values()) == [(A, ["x"]), (C, [])]
    assert read.source.unlisted == [f"{tmp_path}/set/{mask}"]
    read = Read(write(tmp_path, {"s.tar": tar_bytes(files)}) / "s.tar")
    assert (list(read.records.values()), len(read.skips)) == ([(A, ["x"]), (C, [])], 1)


def test_a_kind_of_caption_file_may_first_appear_late(tmp_path):
    files = {f"{number:04d}.jpg": A for number in range(1300)}
    assert Read(write(tmp_path, files | {"1299.tags": "x"})).captions["1299.jpg"] == ["x"]
