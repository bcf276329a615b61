import json
import shutil

import pytest
from typer.main import get_command

import captiondb
from captiondb.cli import app
from tests.support import ROOT, make_records, run_cli, run_python, write_coco


def test_demo_pack_info_and_verify_work_together(tmp_path):
    assert run_cli("demo", "coco", "--count", 10, cwd=tmp_path).returncode == 0
    flags = ["--split", "train", "-o", "out/a.lmdb", "-j", 2, "--no-exif", "--short-edge-size", 64]
    report = json.loads(run_cli("pack", "coco", *flags, "--json", cwd=tmp_path).stdout)
    assert (report["count"], report["captions"], report["skipped"]) == (10, 30, 0)

    path = tmp_path / "out/a.lmdb"
    info = json.loads(run_cli("info", path, "--json").stdout)
    assert (info["count"], info["size"]) == (10, path.stat().st_size)
    assert info["fingerprint"] == report["fingerprint"]
    assert (info["settings"]["exif"], info["settings"]["short_edge_size"]) == (False, 64)
    assert info["extra_fields"]["file_name"] == "str"
    result = run_cli("verify", path, "--json")
    assert result.returncode == 0 and json.loads(result.stdout)["ok"]


def test_each_commands_summary_is_one_whole_line():
    lines = run_cli("--help").stdout.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in lines] == list(get_command(app).commands)
    assert [line for line in lines if not line.endswith(".") or line.endswith("...")] == []


@pytest.mark.parametrize("command", ["--help", "info", "pack"])
def test_commands_do_not_import_torch(small_file, tmp_path, command):
    write_coco(tmp_path, make_records(1))
    arguments = {"--help": [], "info": [small_file], "pack": [tmp_path, "-o", tmp_path / "a.lmdb"]}
    result = run_python("-X", "importtime", "-m", "captiondb", command, *arguments[command])
    assert result.returncode == 0 and result.stdout
    modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "torch" not in modules
    assert ("numba" in modules) == (command == "pack")


@pytest.mark.parametrize(
    ("arguments", "named", "status"),
    [
        (["info", "absent.lmdb"], "absent.lmdb", 1),
        (["verify", "notes.txt"], "notes.txt", 1),
        (["pack", "coco", "-o", "notes.txt", "--overwrite"], "notes.txt", 1),
        (["pack", "coco", "-o", "notes.txt/a.lmdb"], "notes.txt", 1),
        (["pack", "coco", "-o", "a.lmdb", "--codec", "gif"], "gif", 2),
        (["pack", "coco"], "--output", 2),
        (["demo", "coco"], "not empty", 1),
    ],
)
def test_a_failure_is_one_line_and_a_status(tmp_path, arguments, named, status):
    write_coco(tmp_path / "coco", make_records(1))
    (tmp_path / "notes.txt").write_text("precious")
    result = run_cli(*arguments, cwd=tmp_path)
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("Detected"))
    assert result.returncode == status and not result.stdout
    assert line.startswith("error: ") and named in line
    assert (tmp_path / "notes.txt").read_text() == "precious"


def test_a_bug_is_not_shown_as_a_usage_error():
    program = (
        "import captiondb, captiondb.cli; captiondb.verify = lambda *_, **__: int('a bug'); "
        "captiondb.cli.main()"
    )
    result = run_python("-c", program, "verify", "any.lmdb")
    assert result.returncode == 1
    assert result.stderr.startswith("Traceback") and "ValueError" in result.stderr


def test_the_script_takes_virtexs_flags(tmp_path):
    write_coco(tmp_path / "coco", make_records(3), "val2017")
    script = ROOT / "scripts/serialize_coco.py"
    short = ["-d", "coco", "-s", "val", "-b", 16, "-j", 2, "-e", 20, "-o", "out/a.lmdb"]
    long = ["--data-root", "coco", "--split", "val", "--batch-size", 4, "--cpu-workers", 0]
    for flags, path, edge in (
        (short, "out/a.lmdb", 20),
        ([*long, "--short-edge-size", 30], "datasets/serialized/coco_val2017.lmdb", 30),
    ):
        assert run_python(script, *flags, cwd=tmp_path).returncode == 0
        assert [min(item[1].shape[:2]) for item in captiondb.LmdbReader(tmp_path / path)] == [
            edge
        ] * 3


def test_the_script_replaces_a_dataset_only_when_told_to(tmp_path, small_file):
    write_coco(tmp_path / "coco", make_records(3), "val2017")
    output = shutil.copy(small_file, tmp_path / "a.lmdb")
    command = ROOT / "scripts/serialize_coco.py", "-d", tmp_path / "coco", "-s", "val", "-o", output
    refused = run_python(*command)
    assert refused.returncode == 1 and "--overwrite" in refused.stderr
    assert output.read_bytes() == small_file.read_bytes()
    assert run_python(*command, "--overwrite").returncode == 0
    assert len(captiondb.LmdbReader(output)) == 3
