"""Caption files of any suffix, beside their pictures or in a parallel folder."""

import gzip

import pytest

from tests.sources.support import A, B, C, Read, refusal, tar_bytes, warned, write

RECORDS = [(A, ["x"]), (B, ["y"])]


@pytest.mark.parametrize(
    "suffix", [".tags", ".wd14", ".CAP", ".en.txt", "_caption.txt", ".jpg.cap"]
)
def test_a_usual_kind_of_text_beside_the_pictures_is_their_captions(tmp_path, suffix, logs):
    files = {"a.jpg": A, f"a{suffix}": "x", "b.jpg": B, f"b{suffix}": "y"}
    write(tmp_path, files | {"a.xml": "<box/>", "a.npy": bytes(range(32))})
    assert list(Read(tmp_path).records.values()) == RECORDS
    assert warned(logs, "Not read", "a.xml")


@pytest.mark.parametrize(
    "suffixes", [(".blip", ".wd14"), (".en.txt", ".fr.txt"), ("_q.txt", "_r.txt")]
)
def test_two_kinds_are_refused_and_a_flag_takes_one_or_both(tmp_path, suffixes):
    write(tmp_path, {"a.jpg": A, f"a{suffixes[0]}": "x", f"a{suffixes[1]}": "y"})
    assert "--caption-column" in refusal(tmp_path)
    assert Read(tmp_path, caption_column=suffixes[1]).captions == {"a.jpg": ["y"]}
    assert Read(tmp_path, caption_column=",".join(suffixes)).captions == {"a.jpg": ["x", "y"]}


def test_a_caption_whose_picture_is_missing_goes_to_no_shorter_name(tmp_path):
    files = {
        f"{name}.{suffix}": A if suffix == "jpg" else name
        for name in "ab"
        for suffix in ("jpg", "txt")
    }
    read = Read(write(tmp_path, files | {"cat.jpg": C, "cat_black.txt": "lost"}))
    assert read.captions["cat.jpg"] == [] and read.skips[0].where.endswith("cat_black.txt")


@pytest.mark.parametrize(
    ("picture", "text"),
    [
        ("images/{kind}/1.jpg", "text/{kind}/1.txt"),
        ("{kind}/images/1.jpg", "{kind}/captions/1.txt"),
        ("CUB/images/{kind}/1.jpg", "cvpr/text_c10/{kind}/1.txt"),
        ("jpg/{kind}.jpg", "text_c10/class_{kind}/{kind}.txt"),
        ("{kind}.jpg", "captions/{kind}.jpg.txt"),
        ("images/{kind}_folder/{kind}.jpg", "captions/{kind}.caption"),
    ],
)
def test_a_parallel_folder(tmp_path, picture, text):
    for kind, (image, (caption,)) in zip(("cats", "dogs"), RECORDS, strict=True):
        write(tmp_path, {picture.format(kind=kind): image, text.format(kind=kind): caption})
    read = Read(tmp_path)
    assert (list(read.records.values()), read.skips) == (RECORDS, [])


def test_a_namesake_in_another_class_is_not_taken(tmp_path):
    files = {"images/cats/1.jpg": A, "images/dogs/2.jpg": B}
    read = Read(write(tmp_path, files | {"text/dogs/1.txt": "lost", "text/dogs/2.txt": "y"}))
    assert list(read.records.values()) == [(A, []), (B, ["y"])]


def test_two_parallel_folders_are_refused_and_a_flag_names_one(tmp_path):
    write(tmp_path, {"images/a.jpg": A, "en/a.txt": "x", "fr/a.txt": "y"})
    assert "(found: en, fr). Name one with --caption-column" in refusal(tmp_path)
    read = Read(tmp_path, caption_column="fr")
    assert (read.captions, read.skips) == ({"images/a.jpg": ["y"]}, [])


def test_a_folder_of_captions_may_be_given_with_its_images(tmp_path):
    write(tmp_path, {"images/a.jpg": A, "masks/a.jpg": B, "text/a.txt": "x"})
    for source in (tmp_path, tmp_path / "text"):
        assert Read(source, images=tmp_path / "images").records == {"a.jpg": (A, ["x"])}


def test_a_table_comes_before_a_parallel_folder_of_labels(tmp_path, logs):
    write(tmp_path, {"images/a.jpg": A, "labels/a.txt": "0 0.5 0.5", "t.csv": "a.jpg,x\n"})
    assert Read(tmp_path).captions == {"a.jpg": ["x"]}
    assert warned(logs, "Not read: labels/a.txt")


def test_each_line_can_be_a_caption(tmp_path):
    files = {"a.jpg": A, "a.txt": "x\r\n\r\ny, z\n"}
    write(tmp_path, {"s.tar": tar_bytes(files), "t.json": {"set/a.jpg": "x\n\ny, z"}})
    for source in (write(tmp_path / "set", files), tmp_path / "s.tar", tmp_path / "t.json"):
        assert list(Read(source, caption_lines=True).captions.values()) == [["x", "y, z"]]


def test_cubs_list_of_pictures_is_no_table_of_captions(tmp_path):
    write(tmp_path, {"images/1.x/a.jpg": A, "images.txt": "1 1.x/a.jpg\n", "text/1.x/a.txt": "x"})
    read = Read(tmp_path)
    assert (read.captions, read.skips) == ({"images/1.x/a.jpg": ["x"]}, [])


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt.gz": gzip.compress(b"x")},
        {"a.json": {"prompt": "What is it?", "response": "x"}},
        {"a.json": {"title": "IMG_1", "blip_caption": "x"}},
    ],
)
def test_gzipped_and_json_sidecars(tmp_path, files):
    assert Read(write(tmp_path, files | {"a.jpg": A})).captions == {"a.jpg": ["x"]}


def test_a_parallel_folder_may_hold_json(tmp_path):
    files = {"meta/a.json": {"caption": "x"}, "meta/b.json": {"caption": "y"}}
    read = Read(write(tmp_path, files | {"images/a.jpg": A, "images/b.jpg": B}))
    assert list(read.records.values()) == [(A, ["x"]), (B, ["y"])]
