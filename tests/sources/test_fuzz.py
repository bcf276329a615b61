"""A damaged source gives records, skips or a one-line `CaptionDBError`, and nothing else.

CAPTIONDB_FUZZ_ROUNDS sets the number of damaged copies of each file.
"""

import gzip
import io
import json
import os
import random

import pytest

from captiondb import CaptionDBError
from captiondb.sources.detect import open_captions, open_source
from captiondb.store.write.entry import plain_captions, plain_id, to_json
from tests.sources.support import A, B, Read, json_lines, tar_bytes, write, zip_bytes

ROUNDS = int(os.environ.get("CAPTIONDB_FUZZ_ROUNDS", "150"))
TABLE = 'image_id,image,n,caption\n1,a.jpg,0,"é, ""y""\nz"\n2,b.jpg,1,w\n1,a.jpg,2,v\n'
ROWS = [
    {"id": 1, "image": "a.jpg", "caption": ["x"], "split": "train", "extra": {"n": 1}},
    {"id": 2, "image": "../b.jpg", "captions": [{"text": "y"}], "text": "y"},
]
SAMPLE = {"1.jpg": A, "1.txt": "x", "1.json": {"image_id": 4, "captions": ["x"]}, "2.jpg": B}
DOCUMENTS = {
    "coco.json": {
        "info": {"year": 1},
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg", "width": 3}],
        "annotations": [{"image_id": 1, "id": 5, "caption": "x"}, {"image_id": 2, "caption": "y"}],
    },
    "karpathy.json": {
        "images": [{"filepath": ".", "filename": "a.jpg", "sentences": [{"raw": "x"}]}]
    },
    "llava.json": [{"id": "1", "image": "a.jpg", "conversations": [{"from": "gpt", "value": "x"}]}],
    "list.json": ROWS,
    "map.json": {"a.jpg": ["x"], "b.jpg": {"caption": "y"}},
}
FILES = {
    **{name: json.dumps(value).encode() for name, value in DOCUMENTS.items()},
    "t.csv": TABLE.encode(),
    "t16.csv": TABLE.encode("utf-16"),
    "t.csv.gz": gzip.compress(TABLE.encode(), mtime=0),
    "tokens.txt": b"a.jpg#0\tx y\nb.jpg#1\tz\n",
    "bars.csv": b"a.jpg| 0| x y\nb.jpg| 4   z\na.jpg| 1| w\n",
    "t.jsonl": json_lines(*ROWS).encode(),
    "s.tar": tar_bytes(SAMPLE | {"é" * 99 + ".jpg": A}).rstrip(b"\0") + bytes(1536),
    "s.tar.gz": gzip.compress(tar_bytes(SAMPLE), mtime=0),
    "table.zip": zip_bytes({"t.csv": TABLE, "images/a.jpg": A}),
    "sidecars.zip": zip_bytes(SAMPLE),
}
PIECES = [*(bytes([byte]) for byte in b'",\n\r\t|;[]{}:\\/#\0\xff .-'), b"..", b"null", b"9" * 30]
VALUES = [None, True, 0, -1, 1.5, 2**70, float("nan"), "", "..", "/", "\0", "\ud800", "a.jpg", "7"]
VALUES += [
    [],
    {},
    [[]],
    [None],
    [{}],
    ["a", 1],
    {"path": 3},
    {"bytes": "x"},
    {"raw": ["x"], "n": 1},
]


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at = rng.randrange(len(data) + 1)
        other = rng.randrange(len(data) + 1)
        piece = rng.choice((rng.choice(PIECES), rng.randbytes(1), b"", data[other : other + 20]))
        data[at : at + rng.choice((0, len(piece), len(piece), 9, len(data)))] = piece
    return bytes(data)


def reshaped(value, rng):
    """Valid JSON, with some values of the wrong kind and some gone."""
    if rng.random() < 0.07:
        return rng.choice(VALUES)
    if isinstance(value, dict):
        return {key: reshaped(item, rng) for key, item in value.items() if rng.random() > 0.05}
    return [reshaped(item, rng) for item in value] if isinstance(value, list) else value


def outcome(path, content, opener=open_source):
    path.write_bytes(content)
    try:
        read = Read(path, opener)
    except CaptionDBError as error:
        assert str(path.parent) in str(error)
        return "refused"
    for item in read.items:  # The store must take whatever a source gives.
        plain_id(item.image_id), plain_captions(item.captions), to_json("extra", item.extra)
    assert all(skip.where and skip.reason for skip in read.skips)
    return json.dumps([list(read.captions.items()), len(read.skips)])


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "set", {"a.jpg": A, "b.jpg": B})


@pytest.mark.parametrize("name", FILES)
def test_damaged_bytes(root, name):
    rng = random.Random(name)
    assert outcome(root / name, FILES[name]) != "refused"
    assert len({outcome(root / name, damaged(FILES[name], rng)) for _ in range(ROUNDS)}) > 1


@pytest.mark.parametrize("opener", [open_source, open_captions])
@pytest.mark.parametrize("name", [*DOCUMENTS, "s.tar"])
def test_values_of_the_wrong_kind(root, name, opener):
    rng = random.Random(name)

    def content():
        if name == "s.tar":
            return tar_bytes(SAMPLE | {"1.json": json.dumps(reshaped(SAMPLE["1.json"], rng))})
        return json.dumps(reshaped(DOCUMENTS[name], rng)).encode()

    assert len({outcome(root / name, content(), opener) for _ in range(ROUNDS)}) > 1


def test_damaged_parquet(root):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"image": [{"bytes": A[:20], "path": "a.jpg"}], "captions": [["x"]], "image_id": [1]}
    parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), store_schema=False)
    rng, path = random.Random(0), root / "t.parquet"
    assert len({outcome(path, damaged(file.getvalue(), rng)) for _ in range(ROUNDS)}) > 1
