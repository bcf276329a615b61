import json

import pytest

from captiondb.audit.duplicates import check_replaceable, write_list
from captiondb.cli import app
from captiondb.errors import CaptionDBError
from captiondb.store.read.opening import open_store
from tests.audit.datasets import damaged, halved, packed
from tests.support import image_bytes, picture, run_cli, run_python

A, B, C = (image_bytes(picture(160, 200, seed)) for seed in range(3))


@pytest.fixture
def folder(tmp_path):
    packed(tmp_path / "train.lmdb", {"a": A, "b": B, "a, 小": halved(A), "c": C, "7": A})
    packed(tmp_path / "val.lmdb", {1: halved(B)})
    return tmp_path


def run_here(*arguments):
    """Quicker than a process. A failure raises."""
    assert not app(list(arguments), standalone_mode=False)


def failure(result):
    """The line that a failed command ends with."""
    assert result.returncode and "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_stats_reads_well_and_keeps_escape_codes_off_the_terminal(tmp_path):
    grey = picture(10, 20) * 0 + 51
    packed(tmp_path / "a.lmdb", [(1, grey, ["\x1b[2J", "a b"]), (2, grey[:5], ["\x1b[2J"])])
    text = run_cli("stats", "a.lmdb", "--pixels", cwd=tmp_path).stdout
    assert "pixel mean: (0.2000, 0.2000, 0.2000)" in text and "repeated:   1 (33.3%)" in text
    assert "Height: min 5, median 7.5, mean 7.5, max 10" in text
    assert r"2  '\x1b[2J'" in text and "\x1b" not in text


@pytest.mark.parametrize(("command", "key"), [("stats", "codecs"), ("duplicates", "groups")])
def test_json_is_all_that_is_printed_and_torch_is_not_imported(small_file, command, key):
    result = run_python("-X", "importtime", "-m", "captiondb", command, small_file, "--json")
    assert json.loads(result.stdout)[key] == {"codecs": {"jpeg": 40}, "groups": []}[key]
    assert "torch" not in {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_a_length_without_a_tokenizer_is_refused(small_file):
    with pytest.raises(ValueError, match="--tokenizer"):
        run_here("stats", str(small_file), "--max-length", "77")


def test_check_fails_on_a_leak_and_still_prints_it(folder):
    result = run_cli("duplicates", "train.lmdb", "val.lmdb", "--check", "--json", cwd=folder)
    assert json.loads(result.stdout) == {
        "groups": [[{"file": "train.lmdb", "image_id": "b"}, {"file": "val.lmdb", "image_id": 1}]]
    }
    assert "train.lmdb has 1 picture found in val.lmdb" in failure(result)


@pytest.mark.parametrize(
    ("files", "printed", "kept"),
    [
        (["train.lmdb"], "'a', 'a, 小', '7'  (keep 'a', which comes first)", ["a", "b", "c"]),
        (["train.lmdb", "val.lmdb"], "train.lmdb: 'b' | val.lmdb: 1", ["a", "a, 小", "c", "7"]),
        (["val.lmdb"], "No duplicates.", [1]),
    ],
)
def test_subset_drops_the_listed_ids(folder, monkeypatch, capsys, files, printed, kept):
    monkeypatch.chdir(folder)
    run_here("duplicates", *files, "-o", "drop.json")
    assert capsys.readouterr().out.splitlines()[0] == printed
    run_here("subset", files[0], "--exclude", "drop.json", "-o", "new.lmdb")
    run_here("duplicates", "new.lmdb", *files[1:], "--check")
    store = open_store(folder / "new.lmdb")
    assert [header.image_id for header in store.headers(range(store.count))] == kept


@pytest.mark.parametrize(
    ("flags", "kept", "dropped"),
    [
        ([], {"image_id": 2, "reason": "has a caption"}, [1]),
        (["--keep", "first"], {"image_id": 1, "reason": "comes first"}, [2]),
    ],
)
def test_the_rule_decides_which_copy_stays(tmp_path, monkeypatch, capsys, flags, kept, dropped):
    monkeypatch.chdir(tmp_path)
    packed(tmp_path / "a.lmdb", [(1, halved(A), []), (2, A, ["a"])])
    run_here("duplicates", "a.lmdb", "-o", "drop.json", "--json", *flags)
    assert json.loads(capsys.readouterr().out)["kept"] == [kept]
    assert json.loads((tmp_path / "drop.json").read_text()) == dropped


def test_a_rule_that_is_unknown_or_cannot_apply_is_refused(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match="--keep must be one of best, first, not 'last'"):
        run_here("duplicates", "train.lmdb", "--keep", "last")
    with pytest.raises(ValueError, match="--keep chooses among the copies in one dataset"):
        run_here("duplicates", "train.lmdb", "val.lmdb", "--keep", "first")


def test_damage_is_a_warning_and_fails_the_check(tmp_path):
    damaged(tmp_path / "a.lmdb", {1: A, 2: B}, B[-200:])
    result = run_cli("duplicates", "a.lmdb", "--check", cwd=tmp_path)
    assert "record 1 (its image fails its checksum)" in result.stderr
    assert "a.lmdb has 1 damaged record" in failure(result)


def test_the_list_never_replaces_a_dataset(folder):
    before = (folder / "val.lmdb").read_bytes()
    with pytest.raises(CaptionDBError, match=r"val\.lmdb already exists"):
        run_here("duplicates", str(folder / "train.lmdb"), "-o", str(folder / "val.lmdb"))
    assert (folder / "val.lmdb").read_bytes() == before


@pytest.mark.parametrize(
    "content", [b"1\n2\n", b'[{"caption": "a"}]', b"[1, 2.5]", b"[true]", b"{}", b"[a]", b"[\xff]"]
)
def test_the_list_replaces_no_other_kind_of_file(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(CaptionDBError, match="never overwritten"):
        write_list(tmp_path / "a.json", [1])
    assert (tmp_path / "a.json").read_bytes() == content


def test_the_list_replaces_an_earlier_one_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "lists/drop.json"
    for image_ids in ["[", "a\nb", "\ud83d"], [], [2**63 - 1], [1]:
        write_list(path, image_ids)
        assert json.loads(path.read_text()) == image_ids
    assert list(path.parent.iterdir()) == [path]


def test_a_place_that_cannot_hold_the_list_is_refused_beforehand(folder):
    for path in folder, folder / "val.lmdb/drop.json":
        with pytest.raises(CaptionDBError, match="Choose another"):
            check_replaceable(path)
