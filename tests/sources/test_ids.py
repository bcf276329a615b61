"""An id names a picture: not a row, and not a place in the source."""

import base64
import io

import pytest

import captiondb
from tests.sources.support import A, B, C, Read, hashed, jpeg, json_lines, refusal, write

APART = [(A, "a"), (B, "b"), (A, "c"), (C, "d"), (B, "e"), (B, "f")]
JOINED = [(A, ["a", "c"]), (B, ["b", "e", "f"]), (C, ["d"])]


def parquet_bytes(rows):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def source_of(kind, root, pairs):
    rows = [{"image": data, "caption": text} for data, text in pairs]
    if kind == "parquet":
        return write(
            root, {"0.parquet": parquet_bytes(rows[:2]), "1.parquet": parquet_bytes(rows[2:])}
        )
    if kind == "base64":
        rows = [row | {"image": base64.b64encode(row["image"]).decode()} for row in rows]
        return write(root, {"t.jsonl": json_lines(*rows)})
    return {
        "dicts": rows,
        "streamed dicts": iter(rows),
        "pairs": pairs,
        "streamed pairs": iter(pairs),
    }[kind]


KINDS = ["parquet", "base64", "dicts", "streamed dicts", "pairs", "streamed pairs"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_rows_of_one_picture_are_one_record_wherever_they_lie(tmp_path, kind):
    read = Read(source_of(kind, tmp_path, APART))
    assert list(read.records.items()) == [(hashed(data), (data, own)) for data, own in JOINED]


@pytest.mark.parametrize(
    ("columns", "ids"),
    [
        (lambda row, n: {"image_id": n}, [1, 2, 3]),
        (lambda row, n: {"file_name": f"{n}.jpg"}, ["1.jpg", "2.jpg", "3.jpg"]),
        (lambda row, n: {"id": row}, [hashed(A), hashed(B), hashed(C)]),
    ],
    ids=["ids", "names", "numbers of rows"],
)
def test_so_they_are_beside_ids_or_names(tmp_path, columns, ids):
    rows = [
        {"image": data, "caption": text} | columns(row, [A, B, C].index(data) + 1)
        for row, (data, text) in enumerate(APART)
    ]
    read = Read(write(tmp_path, {"t.parquet": parquet_bytes(rows)}))
    assert read.records == dict(zip(ids, JOINED, strict=True))


@pytest.mark.parametrize("kind", KINDS[:4])
def test_positions_number_the_runs_of_neighbours(tmp_path, kind):
    read = Read(source_of(kind, tmp_path, APART), id_column="@position")
    assert read.captions == dict(enumerate([["a"], ["b"], ["c"], ["d"], ["e", "f"]]))


def test_a_split_and_a_subset_survive_a_repack_in_another_order(tmp_path):
    pairs = [(jpeg(number), f"A picture of thing {number}.") for number in range(30)]
    parts = []
    for name, source in (("a", pairs), ("b", pairs[::-1])):
        reader = captiondb.LmdbReader(captiondb.pack(source, tmp_path / f"{name}.lmdb").output)
        views = *reader.split([0.5, 0.5]), reader.subset(count=10)
        parts.append([{record.captions[0] for record in view.records()} for view in views])
    assert parts[0] == parts[1]


def test_a_source_that_changes_between_its_two_passes_is_refused():
    class Turning:
        passes = 0

        def __len__(self):
            return 3

        def __getitem__(self, index):
            self.passes += index == 2
            return [A, B, C][(index + self.passes // 2) % 3], "x"

    assert "changed while the source was being read" in refusal(Turning())


def test_a_column_of_objects_is_no_id(tmp_path):
    rows = [{"_id": {"$oid": "65a1"}, "filepath": "a.jpg", "caption": "x"}]
    write(tmp_path, {"a.jpg": A, "samples.json": {"samples": rows}})
    assert Read(tmp_path).captions == {"a.jpg": ["x"]}
    assert "_id.$oid" in refusal(tmp_path, id_column="_id")
    assert Read(tmp_path, id_column="_id.$oid").captions == {"65a1": ["x"]}
