"""What a pack says of its choices and of its captions, and `--dry-run`."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

from captiondb import LmdbReader, pack
from captiondb.errors import CaptionDBError, UsageError
from tests.sources.support import A, json_lines, tar_bytes, warned, write
from tests.support import picture, run_cli

GOOD = ["A red kite.", "Two dogs, 3 cats.", "[Untitled] by a tram"]
COCO = {
    "images": [{"id": 7, "file_name": "0.jpg"}],
    "annotations": [{"id": 1, "image_id": 7, "caption": "x"}],
}

tomllib = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")


def sidecars(root, captions):
    files = {f"p{number}.txt": text for number, text in enumerate(captions)}
    return write(root / "set", files | {f"p{number}.jpg": A for number in range(3)})


@pytest.mark.parametrize(
    ("captions", "words"),
    [
        (["1 0.51 0.48", "2 0.5 0.4\n0 0.1 0.2", "7"], "are numbers"),
        (["p0", "IMG_0001", "images/3.png"], "are file names"),
        (['{"n": 1}', '{"text": "c"}', '["d"]'], "list or JSON"),
        (["What is it?", "<image> Name it.", "Describe the dog."], "questions"),
        (["What is shown", "Tell me about it", "Explain the scene"], "questions"),
        (["### Human: Hi", "<|im_start|>user Hi", "[INST] Hi [/INST] A dog"], "questions"),
        (["[A kite, A tram]", '{"A kite","A tram"}', 'c("A kite", "A tram")'], "list or JSON"),
        (["b'A kite'", '```json\n{"text": "c"}\n```', "['A tram', nan]"], "list or JSON"),
    ],
)
def test_captions_that_defy_common_sense_are_refused_unless_named(tmp_path, logs, captions, words):
    source = sidecars(tmp_path, captions)
    with pytest.raises(CaptionDBError, match=rf"{words}.*--caption-column \.txt.*--no-captions"):
        pack(source, tmp_path / "a.lmdb")
    assert list(tmp_path.iterdir()) == [source]
    assert pack(source, tmp_path / "a.lmdb", caption_column=".txt").captions == len(captions)
    assert pack(source, tmp_path / "b.lmdb", no_captions=True).captions == 0
    assert sum(words in line for line in logs) == 1


def test_one_caption_for_all_is_fine_in_caption_files_but_not_in_a_doubtful_column(tmp_path, logs):
    assert pack(sidecars(tmp_path, ["A photo of sks dog."] * 3), tmp_path / "a.lmdb").captions == 3
    assert not warned(logs, "the same")
    write(tmp_path, {"t.csv": "image,text\n" + "".join(f"set/p{n}.jpg,CC BY\n" for n in range(3))})
    with pytest.raises(CaptionDBError, match="nearly all the same"):
        pack(tmp_path / "t.csv", tmp_path / "b.lmdb")
    write(tmp_path, {"t.csv": (tmp_path / "t.csv").read_text().replace("text", "caption")})
    assert pack(tmp_path / "t.csv", tmp_path / "b.lmdb").captions == 3
    assert warned(logs, "the same")


@pytest.mark.parametrize(
    ("captions", "words"),
    [(["What is it?", "A red kite."], "questions"), (["a", "very", "red", "kite"], "single words")],
)
def test_the_captions_of_a_record_are_judged_together(tmp_path, logs, captions, words):
    pack([(1, A, captions)], tmp_path / "a.lmdb")
    assert warned(logs, words)


def test_good_captions_get_no_warning_and_several_lines_get_a_hint(tmp_path, logs):
    pack(sidecars(tmp_path, GOOD), tmp_path / "a.lmdb")
    assert not warned(logs, "--")
    pack(sidecars(tmp_path, [f"{text}\nAnother." for text in GOOD]), tmp_path / "b.lmdb")
    assert warned(logs, "--caption-lines")


@pytest.mark.parametrize(
    "name", ["captions.pkl", "notes.xml", "p0.license", "captions.npy", "a.zip"]
)
def test_pictures_are_not_packed_bare_beside_a_file_that_may_hold_captions(tmp_path, logs, name):
    source = write(sidecars(tmp_path, []), {name: b"\x80\x04", "README.md": "", "train.py": ""})
    with pytest.raises(CaptionDBError, match=rf"may hold them: {name}\. .*--no-captions"):
        pack(source, tmp_path / "a.lmdb")
    assert pack(source, tmp_path / "a.lmdb", no_captions=True).count == 3
    assert not warned(logs, "no caption")


def test_nor_are_they_beside_such_a_member_of_a_tar(tmp_path):
    source = write(tmp_path, {"s.tar": tar_bytes({"1.jpg": A, "1.pickle": b"\x80\x04"})}) / "s.tar"
    with pytest.raises(CaptionDBError, match=r"\.pickle.*--no-captions"):
        pack(source, tmp_path / "a.lmdb")
    assert pack(source, tmp_path / "a.lmdb", no_captions=True).count == 1


def test_captions_for_a_few_pictures_get_a_warning(tmp_path, logs):
    assert pack(sidecars(tmp_path, GOOD[:1]), tmp_path / "a.lmdb").captions == 1
    assert warned(logs, "missing for most images")


def test_captions_that_stop_after_the_first_records_are_missed_too(tmp_path, logs, monkeypatch):
    monkeypatch.setattr("captiondb.packing.review.PREVIEWED", 2)
    pack([(i, A, GOOD[i : i + 1]) for i in range(8)], tmp_path / "a.lmdb")
    assert warned(logs, "missing for most images")


@pytest.fixture
def dataset(tmp_path):
    rows = [{"file": f"{i}.jpg", "text": text} for i, text in enumerate(GOOD)]
    files = {"val.jsonl": json_lines(*rows), "train.jsonl": json_lines(*rows), "old.xml": "<a/>"}
    return write(tmp_path / "set", files | {"0.jpg": A, "1.jpg": A})


def test_a_pack_begins_with_what_it_chose_and_what_it_passed_over(dataset, tmp_path, logs):
    pack(dataset, tmp_path / "a.lmdb", split="val")
    columns = "image column 'file', caption column 'text', split 'val'"
    assert logs[:3] == [
        f"Detected jsonl: {dataset}/val.jsonl ({columns})",
        "Not read: old.xml, train.jsonl.",
        f"Sample: {dataset}/0.jpg has 'A red kite.'.",
    ]


def test_a_dry_run_says_the_same_with_counts_and_writes_nothing(dataset, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    done = run_cli("pack", dataset, "--split", "val", "--dry-run", "-o", tmp_path / "out/a.lmdb")
    assert all(part in done.stderr for part in ("'text'", "old.xml", "A red kite.", "2.jpg"))
    assert "found 2 images with 2 captions, and would skip 1" in done.stdout
    assert (done.returncode, sorted(tmp_path.rglob("*"))) == (0, before)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"t.csv": "Foto,légende caption\n0.jpg,A kite\n"}, {"image-column": "Foto"}),
        ({"t.txt": "0.jpg#0\tA kite\n"}, {"format": "tsv", "caption-column": "2"}),
        ({"0.en.txt": "A kite"}, {"format": "sidecars", "caption-column": ".en.txt"}),
        ({"texts/0.txt": "A kite"}, {"caption-column": ".txt"}),
        ({"s.tar": tar_bytes({"1.jpg": A, "1.json": {"text": "x"}})}, {"caption-column": "text"}),
        ({"t.json": {"val": [{"image_id": 0, "text": "x"}]}}, {"id-column": "image_id"}),
        ({"metadata.jsonl": json_lines({"file_name": "0.jpg", "text": "x"})}, {"format": "folder"}),
        ({"t.json": [{"id": n, "image": "0.jpg", "text": "x"} for n in "ab"]}, {"format": "json"}),
        ({"t.json": COCO}, {"format": "coco", "caption-column": "caption"}),
        ({}, {"format": "sidecars"}),
    ],
)
def test_a_dry_run_prints_a_config_that_packs_the_same(tmp_path, files, expected):
    source = write(tmp_path / "set", files | {"0.jpg": A})
    text = str(pack(source, dry_run=True, max_nesting=9))
    assert tomllib.loads(text).items() >= (expected | {"max-nesting": 9}).items()
    config = write(tmp_path, {"a.toml": text}) / "a.toml"
    told, detected = (
        pack(source, tmp_path / "a.lmdb", config=config),
        pack(source, tmp_path / "b.lmdb"),
    )
    assert told.fingerprint == detected.fingerprint


def test_the_config_of_a_pack_without_captions_names_none(tmp_path):
    report = pack(
        write(tmp_path, {"t.json": COCO, "0.jpg": A}) / "t.json", dry_run=True, no_captions=True
    )
    settings = tomllib.loads(report.config)
    assert settings["no-captions"] and "caption-column" not in settings


def test_a_dry_run_stops_after_the_first_rows_and_alone_needs_no_output(tmp_path):
    write(tmp_path, {"t.csv": "".join(f"{i}.jpg,A {i}\n" for i in range(1500)), "7.jpg": A})
    report = pack(tmp_path, dry_run=True)
    assert (report.count, report.skipped) == (1, 999)
    with pytest.raises(UsageError, match="-o"):
        pack(tmp_path)


def test_a_ppm_picture_is_packed_without_loss(tmp_path):
    Image.fromarray(picture()).save(file := io.BytesIO(), "PPM")
    write(tmp_path, {"s.tar": tar_bytes({"1.ppm": file.getvalue(), "1.txt": "x"})})
    pack(tmp_path / "s.tar", tmp_path / "a.lmdb")
    np.testing.assert_equal(LmdbReader(tmp_path / "a.lmdb")[0], ("1", picture(), ["x"]))


def test_a_source_whose_only_record_is_skipped_is_refused_with_the_reason(tmp_path):
    source = write(tmp_path / "set", {"a.jpg": b"no picture", "a.txt": "A red kite."})
    with pytest.raises(CaptionDBError, match=r"every record was skipped.*a\.jpg.*not an image"):
        pack(source, tmp_path / "a.lmdb")
