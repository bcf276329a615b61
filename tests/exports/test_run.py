"""What holds for every export: its source, its place, its failures and its command."""

import errno
import json
import os
import sys
import tarfile
import tracemalloc

import lmdb
import pytest

import captiondb
from captiondb import CaptionDBError, export
from captiondb.exports import FORMATS, folder, parquet, virtex
from captiondb.fs.staging import staged
from tests.support import image_bytes, make_records, picture, run_cli, run_python


@pytest.fixture(params=FORMATS)
def format(request):
    if request.param == "parquet":
        pytest.importorskip("pyarrow")
    return request.param


def content(root):
    return {
        str(path.relative_to(root)): path.read_bytes() if path.is_file() else None
        for path in root.rglob("*")
    }


def ids_in(tar):
    with tarfile.open(tar) as file:
        members = [member for member in file if member.name.endswith(".json")]
        return [json.load(file.extractfile(member))["image_id"] for member in members]


def meanwhile(monkeypatch, action):
    """Have `action` run once, after an export has checked its output and begun."""
    waiting = [action]

    def begin(*arguments, **keywords):
        stage = staged(*arguments, **keywords)
        while waiting:
            waiting.pop()()
        return stage

    monkeypatch.setattr("captiondb.exports.destination.staged", begin)


def test_a_reader_gives_its_selection_before_the_shuffle(small_file, tmp_path):
    export(
        captiondb.LmdbReader(small_file, percentage=25, seed=3),
        tmp_path / "out.tar",
        format="webdataset",
    )
    unshuffled = captiondb.LmdbReader(small_file, shuffle=False, percentage=25)
    assert ids_in(tmp_path / "out.tar") == [unshuffled[i][0] for i in range(10)]


def test_a_record_selected_twice_is_exported_once(small_file, tmp_path, logs):
    reader = captiondb.LmdbReader(small_file)
    reader.set_keys([b"7", b"2", b"7"])
    assert export(reader, tmp_path / "out.tar", format="webdataset").count == 2
    assert ids_in(tmp_path / "out.tar") == [107, 102]
    assert any("1 repeat" in message for message in logs)


def test_the_result_counts_what_was_written(format, tmp_path):
    captiondb.pack(make_records(3), tmp_path / "in.lmdb", codec="raw")
    result = export(tmp_path / "in.lmdb", tmp_path / "new/out", format=format)
    assert (result.count, result.captions) == (3, 6)
    assert result.converted == (0 if format == "virtex" else 3)
    assert result.size == sum(len(data or b"") for data in content(tmp_path / "new").values())


@pytest.mark.parametrize("format", ["coco", "folder"])
def test_no_id_leaves_the_output_or_shares_a_name(format, awkward, awkward_file, tmp_path):
    export(awkward_file, tmp_path / "a/b/out", format=format)
    files = [name for name, data in content(tmp_path).items() if data is not None]
    assert all(name.startswith("a/b/out/") and name.isascii() for name in files)
    assert len({name.lower().rpartition(".")[0] for name in files}) == len(awkward) + 1


def test_nothing_that_exists_is_overwritten(format, small_file, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/.hidden").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "file")
    before = content(tmp_path)
    for output in (*tmp_path.iterdir(), small_file):
        with pytest.raises(CaptionDBError, match=f"{output.name} already exists"):
            export(small_file, output, format=format)
    assert content(tmp_path) == before


def test_what_appears_meanwhile_is_not_overwritten(format, small_file, tmp_path, monkeypatch):
    meanwhile(monkeypatch, lambda: (tmp_path / "out").write_text("mine"))
    with pytest.raises(CaptionDBError, match="already exists"):
        export(small_file, tmp_path / "out", format=format)
    assert content(tmp_path) == {"out": b"mine"}


def test_shards_are_taken_back_if_one_cannot_be_placed(small_file, tmp_path, monkeypatch):
    meanwhile(monkeypatch, lambda: (tmp_path / "s-1.tar").write_text("mine"))
    with pytest.raises(CaptionDBError, match=r"s-1\.tar already exists"):
        export(small_file, tmp_path / "s-%d.tar", format="webdataset", max_count=10)
    assert content(tmp_path) == {"s-1.tar": b"mine"}


def test_shards_go_beside_other_files_but_not_beside_older_shards(small_file, tmp_path):
    (tmp_path / "val-000009.tar").write_text("mine")
    export(small_file, tmp_path / "train-%06d.tar", format="webdataset")
    with pytest.raises(CaptionDBError, match=r"val-000009\.tar already exists"):
        export(small_file, tmp_path / "val-%06d.tar", format="webdataset")
    assert sorted(content(tmp_path)) == ["train-000000.tar", "val-000009.tar"]


def test_an_empty_current_folder_is_filled_in_place(small_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(small_file, ".", format="coco")
    assert sorted(os.listdir()) == ["annotations", "train2017"]  # noqa: PTH208


def test_a_damaged_record_is_named_and_leaves_nothing(format, small_file, tmp_path):
    whole, image = small_file.read_bytes(), make_records(40)[30][1]
    (tmp_path / "in.lmdb").write_bytes(whole.replace(image[-50:], bytes(50)))
    with pytest.raises(CaptionDBError, match=r"record 30 \(image_id 130\) is damaged"):
        export(tmp_path / "in.lmdb", tmp_path / "out", format=format)
    assert list(content(tmp_path)) == ["in.lmdb"]


def test_a_full_disk_is_reported_and_leaves_nothing(small_file, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CaptionDBError, match=r"out\.tar could not be written: the disk is full"):
        export(small_file, tmp_path / "out.tar", format="webdataset")
    assert content(tmp_path) == {}


def test_two_exports_do_not_share_an_output(small_file, tmp_path, monkeypatch):
    def second():
        with pytest.raises(CaptionDBError, match="another export"):
            export(small_file, tmp_path / "out.tar", format="webdataset")

    meanwhile(monkeypatch, second)
    export(small_file, tmp_path / "out.tar", format="webdataset")
    assert ids_in(tmp_path / "out.tar") == list(range(100, 140))


KILLED = """
import os, sys
from captiondb import export
from captiondb.exports.destination import Destination

Destination.done = lambda destination, file: "130" in file.name and os._exit(9)
export(*sys.argv[1:], format="coco")
"""


def test_a_killed_export_leaves_no_output_and_the_next_clears_up(small_file, tmp_path):
    assert run_python("-c", KILLED, small_file, tmp_path / "out").returncode == 9
    assert [path.name[0] for path in tmp_path.iterdir()] == ["."]
    export(small_file, tmp_path / "out", format="folder")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "images",
        "metadata.jsonl",
    ]


@pytest.fixture(scope="module")
def big_file(tmp_path_factory):
    path, image = tmp_path_factory.mktemp("big") / "big.lmdb", image_bytes(picture(180, 200), "BMP")
    captiondb.pack(((number, image, ["a caption"]) for number in range(300)), path)
    return path


def test_memory_does_not_grow_with_the_file(format, big_file, small_file, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_BYTES", 1 << 20)
    monkeypatch.setattr(virtex, "COMMIT_BYTES", 1 << 20)
    monkeypatch.setattr(folder, "PER_FOLDER", 128)
    export(small_file, tmp_path / "first", format=format)  # which does the imports
    tracemalloc.start()
    try:
        result = export(big_file, tmp_path / "out", format=format)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < result.size / 3
    assert captiondb.pack(tmp_path / "out", tmp_path / "back.lmdb", codec="raw").count == 300


def test_a_virtex_file_with_a_repeated_id_is_refused(small_file, tmp_path):
    path = tmp_path / "in.lmdb"
    export(small_file, path, format="virtex")
    with lmdb.open(str(path), subdir=False, lock=False) as file, file.begin(write=True) as change:
        change.put(b"40", change.get(b"0"))
    with pytest.raises(CaptionDBError, match="image_id 100 repeats"):
        export(path, tmp_path / "out", format="coco")


@pytest.mark.parametrize("format", ["folder", "parquet"])
def test_text_that_arrow_cannot_hold_is_refused(format, tmp_path):
    pytest.importorskip("pyarrow")
    captiondb.pack([(5, picture(), ["half an emoji \ud83d"])], tmp_path / "in.lmdb")
    with pytest.raises(CaptionDBError, match="image_id 5 has text that is not valid Unicode"):
        export(tmp_path / "in.lmdb", tmp_path / "out", format=format)
    export(tmp_path / "in.lmdb", tmp_path / "out", format="webdataset")
    captiondb.pack(tmp_path / "out", tmp_path / "back.lmdb")
    assert captiondb.LmdbReader(tmp_path / "back.lmdb")[0][2] == ["half an emoji \ud83d"]


def test_without_pyarrow_the_error_gives_the_command(small_file, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(CaptionDBError, match=r'pip install "\.\[parquet\]"'):
        export(small_file, tmp_path / "out", format="parquet")


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("out", {"format": "zip"}, "format must be one of coco"),
        ("out", {"format": "coco", "max_count": 5}, "coco has none"),
        ("out", {"format": "webdataset", "max_size": 0}, "at least 1"),
        ("out.tar", {"format": "webdataset", "max_count": 5}, "names one tar"),
        ("out-%06d.tar.gz", {"format": "webdataset"}, "plain tars"),
        ("out.tar.gz", {"format": "webdataset"}, "plain tars"),
    ],
)
def test_wrong_arguments_are_refused(output, options, message, small_file, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(small_file, tmp_path / output, **options)
    assert content(tmp_path) == {}


def test_a_source_of_another_kind_is_refused(tmp_path):
    with pytest.raises(TypeError, match="a path or an LmdbReader"):
        export(make_records(1), tmp_path / "out", format="coco")


def test_the_command_prints_json_and_never_imports_torch(small_file, tmp_path):
    arguments = ["export", small_file, "--format", "webdataset", "-o", tmp_path / "s-%06d.tar"]
    result = run_python(
        "-X", "importtime", "-m", "captiondb", *arguments, "--max-size", "0.1MB", "--json"
    )
    assert result.returncode == 0, result.stderr[-1000:]
    assert "torch" not in result.stderr
    facts = json.loads(result.stdout)
    assert (facts["count"], facts["output"]) == (40, str(tmp_path / "s-{000000..000001}.tar"))
    assert 90_000 < (tmp_path / "s-000000.tar").stat().st_size <= 100_000

    again = run_cli(*arguments)
    assert (again.returncode, again.stdout, again.stderr.count("\n")) == (1, "", 1)
    assert "already exists" in again.stderr
