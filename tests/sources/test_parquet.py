import datetime
import sys

import pytest

from tests.sources.support import A, B, C, Read, hashed, refusal, write

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def table(path, /, **columns):
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.table(columns), path, row_group_size=2)
    return path


def test_bytes_with_no_id_go_by_their_hash_and_other_columns_are_kept(tmp_path):
    day = datetime.date(2020, 1, 2)
    path = table(
        tmp_path / "t.parquet", jpg=[A, B], txt=["x", None], day=[day, None], raw=[b"hi"] * 2
    )
    read = Read(path)
    assert read.records == {hashed(A): (A, ["x"]), hashed(B): (B, [])}
    assert read.extras[hashed(A)] == {"day": "2020-01-02", "raw": "aGk="}


def test_hugging_faces_structs_with_a_row_for_each_caption(tmp_path):
    images = [{"bytes": data, "path": "1.jpg"} for data in (A, A, A, B)]
    read = Read(table(tmp_path / "t.parquet", image=images, caption=list("wxyz")))
    assert read.records == {"1.jpg": (A, ["w", "x", "y"]), "1.jpg#1": (B, ["z"])}


def test_paths_are_found_and_their_rows_joined(tmp_path):
    write(tmp_path, {"images/a.jpg": A, "images/b.jpg": B})
    table(tmp_path / "t.parquet", path=["a.jpg", "b.jpg", "a.jpg"], caption=list("xyz"))
    assert Read(tmp_path).records == {"a.jpg": (A, ["x", "z"]), "b.jpg": (B, ["y"])}


def test_the_columns_that_an_export_writes(tmp_path):
    read = Read(
        table(
            tmp_path / "t.parquet",
            image_id=["007", "8"],
            image=[{"bytes": A, "path": "0.jpg"}, {"bytes": B, "path": "1.jpg"}],
            captions=[["IMG_1.jpg", "y"], []],
            extra=['{"captions": [{"n": 1}, {}]}', "{}"],
        )
    )
    assert read.records == {"007": (A, ["IMG_1.jpg", "y"]), "8": (B, [])}
    assert read.extras == {"007": {"captions": [{"n": 1}, {}]}, "8": {}}


def test_the_shards_of_one_split_are_joined(tmp_path):
    for name, data in (("train-00000", A), ("train-00001", B), ("test-00000", C)):
        table(tmp_path / f"data/{name}.parquet", image=[data], text=[name])
    assert "--split" in refusal(tmp_path)
    expected = {hashed(A): (A, ["train-00000"]), hashed(B): (B, ["train-00001"])}
    assert Read(tmp_path, split="train").records == expected


def test_refusals(tmp_path, monkeypatch):
    path = table(tmp_path / "t.parquet", image_id=[1, 1], image=[A, B], caption=list("xy"))
    assert f"{path}, row 1 and {path}, row 2" in refusal(path)
    assert "img2dataset" in refusal(table(path, URL=["https://example.org/1"], TEXT=["x"]))
    path.write_bytes(path.read_bytes()[:-9])
    assert "cannot be read as Parquet" in refusal(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert refusal(path).endswith('pip install ".[parquet]"')
