import pickle
import shutil

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDBError, ColumnWriter, LmdbReader
from captiondb.store.base import Store
from captiondb.store.ids import id_key
from captiondb.store.read.opening import open_any
from tests.columns.support import CAPTIONS, IDS, RECORDS, embeddings, latent, write, write_columns


def damage(path, part):
    data = bytearray(path.read_bytes())
    assert part in data
    path.write_bytes(data.replace(part, part[:-1] + bytes([part[-1] ^ 1])))


def test_arrays_are_columns_and_json_is_extra(reader, joined):
    assert reader.columns(0) == {}
    for index in range(len(reader)):
        image_id, image, captions = joined[index]
        assert (image_id, captions) == (reader[index][0], CAPTIONS[image_id])
        assert np.array_equal(image, reader[index][1])
        found = joined.columns(index)
        assert found.keys() == {"latent", "embedding"}
        assert np.array_equal(found["latent"], latent(image_id))
        assert np.array_equal(found["embedding"], embeddings(image_id))
        assert joined.record(index).extra["score"] == image_id / 1000
    assert joined.filter(lambda record: record.extra["score"] > 0.1365).ids() == IDS[-3:]
    assert joined.by_id(105).extra["score"] == 0.105
    assert joined.info["columns"]["latent"] == "float16[4,6,5]"
    assert ".lmdb')" in repr(joined)


def test_a_dataframe_has_the_json_columns(joined):
    pytest.importorskip("pandas")
    assert joined.to_dataframe()["score"].tolist() == [image_id / 1000 for image_id in IDS]


def test_a_missing_value_is_an_error_unless_it_is_dropped_or_not_selected(reader, tmp_path):
    path = write(tmp_path / "some.lmdb", ids=[*IDS[2:], 999], score=float)
    with pytest.raises(CaptionDBError, match=r"missing score for 2 records .* 100, 101\. .*drop"):
        reader.join(path)
    assert reader.join(path, missing="drop").ids() == IDS[2:]
    assert reader.select_ids([105, 103]).join(path).ids() == [105, 103]
    assert set(reader.weighted(range(40)).join(path, missing="drop").ids()) == set(IDS[2:])
    with pytest.raises(CaptionDBError, match="check that it is of this dataset"):
        reader.join(write(tmp_path / "none.lmdb", ids=[1], score=float), missing="drop")


def test_records_of_one_file_may_have_different_columns(reader, tmp_path):
    with ColumnWriter(path := tmp_path / "uneven.lmdb") as writer:
        for image_id in IDS:
            writer.add(image_id, score=1, **({"latent": latent(image_id)} if image_id % 2 else {}))
    with pytest.raises(CaptionDBError, match="missing latent for 20 records"):
        reader.join(path)
    assert reader.join(path, missing="drop").ids() == IDS[1::2]


def test_ids_of_the_wrong_type_are_named(reader, tmp_path):
    path = write(tmp_path / "text.lmdb", ids=map(str, IDS), score=float)
    with pytest.raises(CaptionDBError, match=r"text\.lmdb has text for ids, .* has numbers"):
        reader.join(path)


def test_a_name_used_twice_is_an_error(reader, labelled_file, column_file, small_file, tmp_path):
    other = write(tmp_path / "other.lmdb", score=float)
    patch = write(tmp_path / "patch.lmdb", ids=IDS[:3], score=float)
    label = write(tmp_path / "label.lmdb", label=str)
    for join in (
        lambda: reader.join(column_file, other),
        lambda: reader.join(column_file, patch),
        lambda: reader.join(other, other),
    ):
        with pytest.raises(CaptionDBError, match="both have a column named 'score'"):
            join()
    for join in (
        lambda: reader.join(column_file).join(other),
        lambda: reader.join(other, score=small_file),
        lambda: LmdbReader(labelled_file).join(label, missing="drop"),
    ):
        with pytest.raises(CaptionDBError, match="is used twice"):
            join()


def test_parts_that_share_a_few_ids_join_the_same_in_any_order(reader, tmp_path, logs):
    first = write(tmp_path / "0.lmdb", ids=IDS[:21], score=float, latent=latent)
    second = write(tmp_path / "1.lmdb", ids=IDS[20:], score=float, latent=latent)
    empty = write(tmp_path / "empty.lmdb", ids=[])
    assert [one.extra["score"] for one in reader.join(first, empty, second).records()] == IDS
    assert logs == []
    other = write(tmp_path / "2.lmdb", ids=IDS[20:], score=lambda i: -i, latent=latent)
    assert list(reader.join(first, other).records()) == list(reader.join(other, first).records())
    assert "score for 1 duplicate id, such as 120, with different values" in logs[0]


@pytest.mark.parametrize("value", [np.ones((2, 3)), [0.5, 0.5]])
def test_a_per_caption_column_of_the_wrong_length_is_refused_at_the_join(reader, tmp_path, value):
    path = write(tmp_path / "two.lmdb", ["rows"], rows=lambda image_id: value)
    with pytest.raises(CaptionDBError, match="'rows' has 2 rows for image_id 100, which has 1 cap"):
        reader.join(path)
    assert len(reader.filter(lambda record: len(record.captions) == 2).join(path)) == 13


@pytest.mark.parametrize("row", [np.ones(3), 0.5])
def test_rows_that_a_large_join_does_not_count_are_counted_when_read(
    small_file, tmp_path, monkeypatch, row
):
    def rows(wrong):
        return lambda image_id: [row] * (len(CAPTIONS[image_id]) + (image_id == wrong))

    monkeypatch.setattr("captiondb.columns.joins.CHECKED", 10)
    monkeypatch.setattr("captiondb.columns.joins.CHECKED_RUN", 1)
    reader = LmdbReader(small_file, shuffle=False)
    with pytest.raises(CaptionDBError, match="rows for image_id 139"):
        reader.join(write(tmp_path / "last.lmdb", ["rows"], rows=rows(139)))
    joined = reader.join(write(tmp_path / "second.lmdb", ["rows"], rows=rows(101)))
    message = r"second\.lmdb: .* 3 rows for image_id 101, which has 2 captions"
    with pytest.raises(CaptionDBError, match=message):
        joined.record(1), joined.columns(1)
    with pytest.raises(CaptionDBError, match=message):
        captiondb.CaptionDataset(joined, image=False, include=["rows"])[1]


def test_joined_captions_stand_in_for_the_records_own(labelled_file, column_file, tmp_path):
    reader = LmdbReader(labelled_file, shuffle=False)[:40]
    path = write(tmp_path / "new.lmdb", captions=lambda image_id: [f"new {image_id}", "another"])
    joined = reader.join(path)
    assert joined[3][2] == joined.record(3).captions == ["new 103", "another"]
    assert joined.record(3).extra.keys() == {"video", "label", "weight"}
    assert [joined.pairs()[i][2] for i in range(3)] == [["new 100"], ["another"], ["new 101"]]
    with pytest.raises(ValueError, match="join them first"):
        reader.pairs().join(path)
    with pytest.raises(CaptionDBError, match="made from other captions than image_id 100"):
        reader.join(column_file).join(path)


def test_a_view_of_fewer_captions_has_only_their_rows(joined):
    for view in (joined.pairs(), joined.subset(captions=2)):
        for index in range(len(view)):
            record = view.record(index)
            numbers = [CAPTIONS[record.image_id].index(caption) for caption in record.captions]
            assert view.columns(index)["embedding"][:, 1].tolist() == numbers
            due = [f"of {caption}" for caption in record.captions]
            assert record.extra["match"] == (due[0] if "pairs" in repr(view) else due)


def test_each_kind_of_file_is_refused_in_the_others_place(reader, column_file, small_file):
    with pytest.raises(CaptionDBError, match=r"join\(control="):
        reader.join(small_file)
    with pytest.raises(ValueError, match="without a keyword"):
        reader.join(control=column_file)
    with pytest.raises(TypeError, match="each as an argument"):
        reader.join([column_file])


def test_a_pickled_join_opens_again_and_notices_other_columns(reader, tmp_path):
    path = write_columns(tmp_path / "columns.lmdb")
    pickled = pickle.dumps(reader.pairs().join(path))
    copy = pickle.loads(pickled)
    assert np.array_equal(copy.columns(5)["latent"], latent(copy[5][0]))
    write_columns(path, IDS[1:], "w")
    with pytest.raises(CaptionDBError, match="has changed"):
        pickle.loads(pickled)


def test_a_damaged_array_is_an_error_that_spares_the_other_records(small_file, tmp_path):
    path = write_columns(tmp_path / "columns.lmdb")
    damage(path, latent(102).tobytes()[:40])
    joined = LmdbReader(small_file, shuffle=False).join(path)
    with pytest.raises(CaptionDBError, match=r"columns\.lmdb: record .*image_id 102.* damaged"):
        joined.columns(2)
    assert np.array_equal(joined.columns(3)["latent"], latent(103))


@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.parametrize("shard_size", [None, "300kB"])
def test_the_id_tables_give_what_a_scan_gives_without_one(tmp_path, monkeypatch, kind, shard_size):
    ids = [kind(number * 7919 % 1009 - 500) for number in range(1000)]
    with ColumnWriter(tmp_path / "many", shard_size=shard_size) as writer:
        writer.add_batch(ids, n=range(1000))
    monkeypatch.setattr(Store, "id_table", None)
    keys, positions = open_any(tmp_path / "many").id_table()
    in_order = keys[np.argsort(positions)]
    found = (in_order.astype(">u8") if kind is int else in_order).tobytes()
    assert found == b"".join(map(id_key, ids))


def test_a_damaged_id_table_costs_no_record(reader, tmp_path):
    path = write(tmp_path / "scores.lmdb", score=float)
    damage(path, id_key(107) + (7).to_bytes(8, "big"))
    assert [one.extra["score"] for one in reader.join(path, missing="drop").records()] == IDS


def test_text_ids_and_virtex_files_join(tmp_path, small_file, column_file):
    captiondb.pack([(f"{i}.jpg", *rest) for i, *rest in RECORDS], tmp_path / "text.lmdb")
    path = write(tmp_path / "names.lmdb", ids=[f"{i}.jpg" for i in IDS[::-1]], name=str)
    records = LmdbReader(tmp_path / "text.lmdb").join(path).records()
    assert [one.extra["name"] for one in records] == [f"{i}.jpg" for i in IDS]
    captiondb.export(small_file, tmp_path / "old.lmdb", format="virtex")
    records = LmdbReader(tmp_path / "old.lmdb").join(column_file).records()
    assert [one.extra["score"] for one in records] == [image_id / 1000 for image_id in IDS]


def test_adding_a_score_reads_no_image_and_leaves_the_dataset_as_it_was(small_file, tmp_path):
    shutil.copy(small_file, tmp_path)
    path = tmp_path / small_file.name
    for _, image, _ in RECORDS:
        damage(path, image[-60:-2])
    before, reader = path.read_bytes(), LmdbReader(path)
    joined = reader.join(write(tmp_path / "scores.lmdb", ids=reader.ids(), score=float))
    assert [one.extra["score"] for one in joined.records()] == IDS
    assert path.read_bytes() == before
    with pytest.raises(CaptionDBError, match="damaged"):
        joined[0]
