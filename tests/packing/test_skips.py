"""A pack that loses many of its records fails, and --max-skipped finishes it."""

import pytest

from captiondb import CaptionDBError, LmdbReader, pack
from captiondb.errors import UsageError
from tests.sources.support import A, json_lines, tar_bytes, write
from tests.support import run_cli


def table(root, present, missing):
    rows = "".join(f"{n}.jpg,A kite from spot {n}\n" for n in range(present + missing))
    return write(root / "set", {"t.csv": rows} | {f"{n}.jpg": A for n in range(present)})


@pytest.mark.parametrize(
    ("present", "missing", "limit", "passes"),
    [
        *[(2, 10, None, True), (2, 11, None, False), (108, 12, None, True), (107, 12, None, False)],
        *[(2, 11, 11, True), (2, 11, "11", True), (20, 1, 0, False)],
        *[(3, 12, "80%", True), (3, 12, "79.5%", False)],
    ],
)
def test_the_limit_is_exact(tmp_path, present, missing, limit, passes):
    arguments = table(tmp_path, present, missing), tmp_path / "a.lmdb"
    if passes:
        assert pack(*arguments, max_skipped=limit).skipped == missing
    else:
        words = rf"{missing} of {present + missing} .*missing file.*--max-skipped {missing}\."
        with pytest.raises(CaptionDBError, match=words):
            pack(*arguments, max_skipped=limit)
    assert (tmp_path / "a.lmdb").exists() == passes


@pytest.mark.parametrize("shard_size", [None, "1MB"])
def test_the_work_is_kept_and_the_flag_finishes_it(tmp_path, shard_size):
    arguments = table(tmp_path, 2, 48), tmp_path / "out"
    with pytest.raises(CaptionDBError, match="48 of 50"):
        pack(*arguments, shard_size=shard_size)
    with pytest.raises(CaptionDBError, match="48 of 50"):
        pack(*arguments, shard_size=shard_size)
    report = pack(*arguments, shard_size=shard_size, max_skipped=48)
    assert (report.resumed, report.skipped, len(LmdbReader(report.output))) == (2, 48, 2)


@pytest.mark.parametrize("bad", [b"", b"<!DOCTYPE html><title>Not found</title>", None])
def test_each_row_counts_though_the_failures_are_all_alike(tmp_path, bad):
    rows = [{"image": A if n < 2 else bad, "caption": f"A kite from spot {n}"} for n in range(50)]
    with pytest.raises(CaptionDBError, match="48 of 49"):
        pack(rows, tmp_path / "a.lmdb")


CHAT = [{"from": "human", "value": "What?"}, {"from": "gpt", "value": "A kite."}]
FAILED = {"image": None, "text": "x", "status": "failed_to_download"}
NO_RECORDS = {
    "text": {
        "t.json": [{"conversations": CHAT}] * 20 + [{"image": "a.jpg", "conversations": CHAT}]
    },
    "failed downloads": {"t.jsonl": json_lines({"image": "a.jpg", "text": "x"}, *[FAILED] * 20)},
    "masks in a tar": {
        "s.tar": tar_bytes({f"{n}.{end}": A for n in range(20) for end in ("jpg", "seg.png")})
    },
}


@pytest.mark.parametrize("kind", NO_RECORDS)
def test_what_never_was_a_record_is_listed_but_does_not_count(tmp_path, kind):
    source = write(tmp_path / "set", NO_RECORDS[kind] | {"a.jpg": A})
    assert pack(source, tmp_path / "a.lmdb").skipped == 20


@pytest.mark.parametrize("limit", [-1, 0.5, True, "many", "%"])
def test_a_wrong_limit_is_a_usage_error(tmp_path, limit):
    with pytest.raises(UsageError, match="max_skipped"):
        pack([], tmp_path / "a.lmdb", max_skipped=limit)


def test_skips_are_reported_once(tmp_path, logs):
    done = run_cli(
        "pack", table(tmp_path, 2, 11), "-o", tmp_path / "a.lmdb", "--max-skipped", "90%"
    )
    assert (done.returncode, (done.stdout + done.stderr).count("Skipped 11")) == (0, 1)
    pack(tmp_path / "set", tmp_path / "b.lmdb", max_skipped=11)
    assert sum("Skipped 11" in line for line in logs) == 1
