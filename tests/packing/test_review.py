"""What a pack says of its choices and of its captions, and `--dry-run`."""

import io

import numpy as np
import pytest
from PIL import Image

from captiondb import LmdbReader, pack
from captiondb.errors import CaptionDBError, UsageError
from tests.sources.support import A, json_lines, tar_bytes, warned, write
from tests.support import picture, run_cli

GOOD = ["A red kite.", "Two dogs, 3 cats.", "[Untitled] by a tram"]


def sidecars(root, captions):
    files = {f"p{number}.txt": text for number, text in enumerate(captions)}
    return write(root / "set", files | {f"p{number}.jpg": A for number in range(3)})


@pytest.mark.parametrize(
    ("captions", "words"),
    [
        (["A photo."] * 3, "nearly all the same"),
        (["1 0.51 0.48", "2 0.5 0.4\n0 0.1 0.2", "7"], "are numbers"),
        (["p0", "IMG_0001", "images/3.png"], "are file names"),
        (["['a' 'b']", '{"text": "c"}', '["d"]'], "list or JSON"),
        (["What is it?", "<image> Name it.", "Describe the dog."], "questions"),
        (["What is shown", "Tell me about it", "Explain the scene"], "questions"),
        (["### Human: Hi", "<|im_start|>user Hi", "[INST] Hi [/INST] A dog"], "questions"),
        (["[A kite, A tram]", '{"A kite","A tram"}', 'c("A kite", "A tram")'], "list or JSON"),
        (["b'A kite'", '```json\n{"text": "c"}\n```', "['A tram', nan]"], "list or JSON"),
        (GOOD[:1], "missing for most images"),
    ],
)
def test_captions_that_defy_common_sense_are_packed_with_a_warning(tmp_path, logs, captions, words):
    assert pack(sidecars(tmp_path, captions), tmp_path / "a.lmdb").captions == len(captions)
    assert sum(words in line and "--caption-column" in line for line in logs) == 1


@pytest.mark.parametrize(
    ("captions", "words"),
    [(["What is it?", "A red kite."], "questions"), (["a", "very", "red", "kite"], "single words")],
)
def test_the_captions_of_a_record_are_judged_together(tmp_path, logs, captions, words):
    pack([(1, A, captions)], tmp_path / "a.lmdb")
    assert warned(logs, words, "--caption-column")


def test_good_captions_get_no_warning_and_several_lines_get_a_hint(tmp_path, logs):
    pack(sidecars(tmp_path, GOOD), tmp_path / "a.lmdb")
    assert not warned(logs, "--")
    pack(sidecars(tmp_path, [f"{text}\nAnother." for text in GOOD]), tmp_path / "b.lmdb")
    assert warned(logs, "--caption-lines")


def test_missing_captions_name_the_files_that_were_not_read(tmp_path, logs):
    pack(write(sidecars(tmp_path, []), {"captions.pkl": b"\x80\x04"}), tmp_path / "a.lmdb")
    assert warned(logs, "missing for most images", "captions.pkl")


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


def test_a_dry_run_stops_after_the_first_rows_and_alone_needs_no_output(tmp_path):
    write(tmp_path, {"t.csv": "".join(f"{i}.jpg,x\n" for i in range(1500)), "7.jpg": A})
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
