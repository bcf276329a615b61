import gzip
import json
import os
import tracemalloc
from contextlib import contextmanager

import pytest

from captiondb.sources.base import SourceOptions
from captiondb.sources.detect import open_source
from tests.sources.support import A, Read, json_lines, refusal, tar_bytes, write, zip_bytes


@contextmanager
def memory_below(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()


def as_coco(caption, **fields):
    image = {"id": 1, "file_name": "a.jpg", **fields}
    return {"images": [image], "annotations": [{"image_id": 1, "caption": caption}]}


def sources(root, caption, **fields):
    """One record, in each kind of source."""
    row = {"image": "a.jpg", "caption": caption, **fields}
    files = {"a.jpg": A, "coco.json": as_coco(caption, **fields), "rows.jsonl": json_lines(row)}
    write(root, files | {"s.tar": tar_bytes({"a.jpg": A, "a.txt": caption, "a.json": fields})})
    return [root / "coco.json", root / "rows.jsonl", root / "s.tar", [(1, A, [caption], fields)]]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("caption", "fields", "flag", "enough"),
    [
        ("x" * 100_001, {}, "max_caption_length", 100_001),
        ("x", {"f": nested(64)}, "max_nesting", 65),
    ],
    ids=["caption", "nesting"],
)
def test_a_record_past_a_limit_is_listed_with_the_flag_that_admits_it(
    tmp_path, caption, fields, flag, enough
):
    for source in sources(tmp_path, caption, **fields):
        read = Read(source)
        assert (read.items, len(read.skips)) == ([], 1)
        assert f"--{flag.replace('_', '-')}" in read.skips[0].reason
        assert list(Read(source, **{flag: enough}).records.values()) == [(A, [caption])]


def test_the_limit_on_a_files_size_is_exact(tmp_path):
    for source in sources(tmp_path, "x"):
        assert "--max-file-size" in Read(source, max_file_size=len(A) - 1).skips[0].reason
        assert not Read(source, max_file_size=len(A)).skips


def test_a_file_that_is_too_large_or_endless_is_not_read(tmp_path):
    write(tmp_path, {"t.csv": "huge.jpg,x\npipe.jpg,y\n", "huge.jpg": A})
    os.truncate(tmp_path / "huge.jpg", 2_000_000_000)
    os.mkfifo(tmp_path / "pipe.jpg")
    assert [skip.image_id for skip in Read(tmp_path).skips] == ["huge.jpg", "pipe.jpg"]


def test_what_unpacks_past_a_limit_takes_little_memory(tmp_path):
    blank = b" " * 30_000_000
    files = {"s.tar.gz": tar_bytes({"a.jpg": blank}, "w:gz"), "s.zip": zip_bytes({"a.jpg": blank})}
    write(tmp_path, files | {"t.json.gz": gzip.compress(b"[" + blank + b"]", 1)})
    with memory_below(8):
        for name in files:
            assert "--max-file-size" in Read(tmp_path / name, max_file_size=10**7).skips[0].reason
        assert "--max-annotation-size" in refusal(tmp_path / "t.json.gz", max_annotation_size=10**7)


def test_an_endless_line_and_endless_nesting_are_refused(tmp_path):
    write(tmp_path, {"t.csv.gz": gzip.compress(b"a.jpg," + b"x" * 17_000_000, 1)})
    assert "--max-caption-length" in refusal(tmp_path / "t.csv.gz")
    assert "nested too deeply" in refusal(write(tmp_path, {"t.json": "[" * 10**6}) / "t.json")


def test_a_tables_other_fields_do_not_stay_in_memory(tmp_path):
    rows = ({"image": f"{i % 500}.jpg", "caption": "x", "notes": "n" * 10_000} for i in range(3000))
    path = write(tmp_path, {"t.jsonl": json_lines(*rows)}) / "t.jsonl"
    with memory_below(12):
        assert sum(len(item.captions) for item in open_source(path, SourceOptions()).items) == 3000
