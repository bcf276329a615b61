"""`subset` by key, and the record that it keeps of itself."""

import json

import pytest

from captiondb import LmdbReader, LmdbWriter, pack
from captiondb.cli import app
from tests.sampling.support import MANUAL
from tests.support import labelled


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("--percentage 25", {"percentage": 25}),
        ("--count 7", {"count": 7}),
        ("--percentage 25 --by image_id", {"percentage": 25}),
        ("--percentage 25 --by @position", {"percentage": 25, "by": "@position"}),
        ("--count 9 --by @position --captions 1", {"count": 9, "by": "@position", "captions": 1}),
        ("--count 20 --by video --seed 3", {"count": 20, "by": "video", "seed": 3}),
        ("--count 9 --stratify label", {"count": 9, "stratify": "label"}),
        ("--percentage 50 --captions 1", {"percentage": 50, "captions": 1}),
        ("--captions 2", {"captions": 2}),
    ],
)
def test_the_command_writes_what_the_reader_chooses(cli, labelled_file, logs, flags, arguments):
    view = LmdbReader(labelled_file).subset(**arguments)
    result = cli("subset", labelled_file, "-o", "a.lmdb", *flags.split())
    assert list(LmdbReader("a.lmdb").records()) == list(view.records())
    assert result["digest"] == cli("info", "a.lmdb")["digest"] == MANUAL["digest"](view.ids())
    assert logs == []


def test_a_list_keeps_its_order_and_the_captions_that_any_subset_would(
    cli, labelled_file, tmp_path
):
    (tmp_path / "ids.txt").write_text("107\n102\n")
    cli("subset", labelled_file, "-o", "a.lmdb", "--ids", "ids.txt", "--captions", 1)
    expected = LmdbReader(labelled_file).subset(captions=1).select_ids([107, 102])
    assert list(LmdbReader("a.lmdb").records()) == list(expected.records())
    with pytest.raises(ValueError, match="not a list"):
        cli("subset", labelled_file, "-o", "b.lmdb", "--ids", "ids.txt", "--by", "video")


def test_a_subset_records_what_it_went_by(cli, labelled_file):
    cli("subset", labelled_file, "-o", "some.lmdb", "--count", 6)
    [step] = cli("info", "some.lmdb")["metadata"]["captiondb.subsets"]
    assert step["flags"] == {"count": 6, "by": "image_id", "seed": 0}


def info_text(capsys, *arguments):
    app(["info", *arguments], standalone_mode=False)
    return capsys.readouterr().out


@pytest.mark.parametrize("sharding", [[], ["--shard-size", "30kB"]])
def test_info_tells_how_a_subset_was_made_and_from_what(cli, capsys, sharding):
    whole = pack(labelled(), "whole.lmdb")
    cli("subset", "whole.lmdb", "-o", "half", "--percentage", 50, "--stratify", "label", *sharding)
    made = cli("subset", "half", "-o", "few", "--count", 5, "--by", "image_id", *sharding)
    first, second = cli("info", "few")["metadata"]["captiondb.subsets"]
    assert first == {
        "source": "whole.lmdb",
        "source_count": 60,
        "source_fingerprint": whole.fingerprint,
        "flags": {"percentage": 50, "stratify": "label", "seed": 0},
        "count": 30,
        "digest": LmdbReader("half").digest(),
    }
    assert (second["source"], second["digest"]) == ("half", made["digest"])
    text = info_text(capsys, "few")
    assert f"digest:         {made['digest']}\n" in text
    assert "5 of the 30 records of 'half'" in text and "--count 5 --by 'image_id' --seed 0" in text
    assert "digest" not in info_text(capsys, "few", "--no-digest") + json.dumps(
        cli("info", "whole.lmdb")
    )
    assert cli("info", "whole.lmdb", "--digest")["digest"] == MANUAL["digest"](range(100, 160))


def test_info_never_shows_a_stale_digest(cli, capsys, labelled_file):
    cli("subset", labelled_file, "-o", "a.lmdb", "--count", 5, "--by", "image_id")
    gone, *rest = LmdbReader("a.lmdb").ids()
    with LmdbWriter("a.lmdb", "a") as writer:
        writer.remove(gone)
    assert f"{MANUAL['digest'](rest)} (its ids have changed" in info_text(capsys, "a.lmdb")


def test_merged_subsets_keep_their_common_metadata(cli, coco_file, tmp_path):
    (tmp_path / "ids.txt").write_text(str(LmdbReader(coco_file).ids()[0]))
    cli("subset", coco_file, "-o", "a.lmdb", "--ids", "ids.txt")
    cli("subset", coco_file, "-o", "b.lmdb", "--exclude", "ids.txt")
    cli("merge", "a.lmdb", "b.lmdb", "-o", "both.lmdb")
    assert cli("info", "both.lmdb")["metadata"] == cli("info", coco_file)["metadata"] != {}


def test_packing_part_of_a_subset_does_not_claim_to_be_that_subset(cli, labelled_file):
    cli("subset", labelled_file, "-o", "half.lmdb", "--percentage", 50, "--by", "image_id")
    pack("half.lmdb", "same.lmdb")
    pack(LmdbReader("half.lmdb").subset(count=5), "few.lmdb")
    assert cli("info", "same.lmdb")["metadata"]["captiondb.subsets"][0]["count"] == 30
    assert "captiondb.subsets" not in cli("info", "few.lmdb")["metadata"]
