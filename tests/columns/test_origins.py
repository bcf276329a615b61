"""A value is served only with the record, and the caption, that it was made from."""

import numpy as np
import pytest
import torch

import captiondb
from captiondb import CaptionDataset, CaptionDBError, ColumnWriter, LmdbReader, LmdbWriter, Loader
from captiondb.store.read.opening import open_any
from tests.columns.support import CAPTIONS, IDS, RECORDS, embeddings, write, write_columns
from tests.support import image_bytes, picture


def rewritten(path, captions):
    captiondb.pack([(i, image, captions(own)) for i, image, own in RECORDS], path)
    return LmdbReader(path)


@pytest.mark.parametrize("change", [lambda own: own[::-1], lambda own: [*own[:-1], "Another."]])
def test_rows_are_refused_beside_other_captions_and_latents_are_not(
    reader, column_file, tmp_path, change
):
    edited = rewritten(tmp_path / "edited.lmdb", change)
    with pytest.raises(CaptionDBError, match="made from other captions"):
        edited.join(column_file)
    new = write(tmp_path / "new.lmdb", captions=lambda i: change(CAPTIONS[i]))
    with pytest.raises(CaptionDBError, match="made from other captions"):
        reader.join(new, column_file)
    with ColumnWriter(path := tmp_path / "scores.lmdb", source=reader) as writer:
        writer.add_batch(IDS, score=IDS)
    assert [one.extra["score"] for one in edited.join(path).records()] == IDS


@pytest.mark.parametrize("name", ["embedding", "match"])
def test_a_stale_row_that_the_join_did_not_see_is_refused_when_it_is_read(
    column_file, tmp_path, monkeypatch, name
):
    monkeypatch.setattr("captiondb.columns.joins.CHECKED", 1)
    monkeypatch.setattr("captiondb.columns.joins.CHECKED_RUN", 1)
    joined = rewritten(tmp_path / "edited.lmdb", lambda own: own[::-1]).join(column_file)
    with pytest.raises(CaptionDBError, match="made from other captions"):
        list(Loader(CaptionDataset(joined, image=False, include=[name]), 8))


def test_rows_may_be_of_joined_captions_or_of_their_own_files(reader, tmp_path):
    new = reader.join(write(tmp_path / "new.lmdb", captions=lambda i: [f"a{i}", f"b{i}"]))
    with ColumnWriter(path := tmp_path / "rows.lmdb", source=new, per_caption="rows") as writer:
        for record in new.records():
            writer.add(record.image_id, rows=[caption.upper() for caption in record.captions])
    assert new.join(path).record(1).extra["rows"] == ["A101", "B101"]
    with pytest.raises(CaptionDBError, match="join both in one call"):
        reader.join(path)
    path = tmp_path / "both.lmdb"
    for values in ({"captions": ["x", "y", "z", "w"]}, {"rows": [1, 2, 3, 4]}):
        with ColumnWriter(path, "a", source=reader, per_caption="rows") as writer:
            writer.add(100, **values)
    assert reader[:1].join(path).record(0).extra["rows"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("size", "caption"),
    [(lambda n: (20 + n, 40), str), (lambda n: (32, 32), str), (lambda n: (32, 32), lambda n: "a")],
    ids=["sizes differ", "one size", "one size and caption"],
)
def test_a_file_is_refused_beside_a_renumbered_copy_but_not_a_resized_one(
    cli, size, caption, tmp_path
):
    for name, first in ("a.lmdb", 0), ("b.lmdb", 6):
        images = {n: image_bytes(picture(*size(first + n), first + n)) for n in range(6)}
        captiondb.pack([(n, image, [caption(first + n)]) for n, image in images.items()], name)
    with ColumnWriter("scores.lmdb", source=LmdbReader("b.lmdb")) as writer:
        writer.add_batch(range(6), score=range(6))
    cli("merge", "a.lmdb", "b.lmdb", "-o", "both.lmdb", "--on-clash", "renumber")
    with pytest.raises(CaptionDBError, match=r"scores\.lmdb was made from other records"):
        LmdbReader("both.lmdb").join("scores.lmdb", missing="drop")
    if caption(0) != caption(1):
        captiondb.pack("both.lmdb", "resized.lmdb", short_edge_size=16)
        with pytest.raises(CaptionDBError, match="was made from other records"):
            LmdbReader("resized.lmdb").join("scores.lmdb", missing="drop")
    captiondb.pack("b.lmdb", "small.lmdb", short_edge_size=16)
    for _ in range(2):
        with LmdbReader("small.lmdb") as small:
            assert [one.extra["score"] for one in small.join("scores.lmdb").records()] == [
                *range(6)
            ]
        with LmdbWriter("small.lmdb", "a") as writer:
            writer.update(3, captions=["Written again."])


@pytest.mark.parametrize("checked", [10, 1], ids=["by the join", "when it is read"])
def test_a_replaced_picture_is_refused_but_not_another_quality(tmp_path, monkeypatch, checked):
    monkeypatch.setattr("captiondb.columns.joins.CHECKED", checked)
    monkeypatch.setattr("captiondb.columns.joins.CHECKED_RUN", 1)
    path, copy, scores = (tmp_path / f"{name}.lmdb" for name in ("a", "b", "scores"))
    captiondb.pack([(n, picture(32, 32, n), ["A"]) for n in range(6)], path, codec="jpeg")
    with LmdbReader(path) as reader, ColumnWriter(scores, source=reader) as writer:
        writer.add_batch(range(6), score=range(6))
    del writer  # Its source keeps the file open.
    captiondb.pack(path, copy, codec="jpeg", quality=50)
    assert [one.extra["score"] for one in LmdbReader(copy).join(scores).records()] == [*range(6)]
    with LmdbWriter(path, "a") as writer:
        writer.update(3, image=picture(32, 32, 9))
    with pytest.raises(CaptionDBError, match="image_id 3 is another picture"):
        list(LmdbReader(path).join(scores).records())


def test_a_resumed_job_cannot_leave_a_new_column_out_of_the_ids_that_it_skips(reader, tmp_path):
    path = tmp_path / "columns.lmdb"

    def job(ids, *names):
        with ColumnWriter(path, "a", source=reader) as writer:
            for image_id in ids:
                if image_id not in writer:
                    writer.add(image_id, **dict.fromkeys(names, image_id))

    job(IDS[:5], "score")
    with pytest.raises(CaptionDBError, match="has no column 'rank' yet"):
        job(IDS, "score", "rank")
    job(IDS, "score")
    assert [one.extra["score"] for one in reader.join(path).records()] == IDS


def test_a_source_is_needed_for_rows_and_checks_them_at_once(reader, tmp_path):
    path = tmp_path / "rows.lmdb"
    with pytest.raises(ValueError, match="needs source=reader"):
        ColumnWriter(path, per_caption="rows")
    with pytest.raises(TypeError, match="must be the LmdbReader"):
        ColumnWriter(path, source=CaptionDataset(reader))
    with ColumnWriter(path, source=reader, per_caption="rows") as writer:
        with pytest.raises(ValueError, match="2 rows for image_id 100, which has 1 caption"):
            writer.add(100, rows=[1, 2])
        with pytest.raises(KeyError, match="has no image_id 7"):
            writer.add(7, rows=[1])
    with pytest.raises(ValueError, match="was begun with source="):
        ColumnWriter(path, "a")


def test_mode_a_replaces_values_and_keeps_the_other_columns(reader, tmp_path):
    path = write_columns(tmp_path / "columns.lmdb")
    with ColumnWriter(path, "a", source=reader) as writer:
        writer.add_batch(IDS, score=[-1] * 40, more=np.ones((40, 2), np.int8))
        with pytest.raises(CaptionDBError, match="duplicate image_id 100"):
            writer.add_batch(IDS, third=IDS)
    with ColumnWriter(path, "a", source=reader) as writer:
        writer.add(101, latent=np.zeros(3, np.uint8))
    joined = reader.join(path)
    assert {one.extra["score"] for one in joined.records()} == {-1}
    assert {name: one.tolist() for name, one in joined.columns(1).items()} == {
        "embedding": embeddings(101).tolist(),
        "latent": [0, 0, 0],
        "more": [1, 1],
    }
    assert open_any(path).field_counts["latent"] == {"float16[4,6,5]": 39, "uint8[3]": 1}
    assert captiondb.verify(path).ok


def test_shards_refuse_to_replace_a_value(reader, tmp_path, logs):
    path = write_columns(tmp_path / "shards", shard_size="1MB")
    with ColumnWriter(path, "a", source=reader) as writer:
        for values in ({"score": [5.0]}, {"other": [5]}):
            with pytest.raises(CaptionDBError, match="shards never change"):
                writer.add_batch([100], **values)
        assert 100 in writer
    assert "nothing was added, as the ids were `in` it, with the columns embedding" in logs[-1]


def test_a_job_that_is_run_again_after_an_edit_redoes_only_what_is_stale(tmp_path):
    path = write_columns(tmp_path / "columns.lmdb")
    edited = rewritten(tmp_path / "edited.lmdb", lambda own: own[::-1])
    with ColumnWriter(path, "a", source=edited) as writer:
        stale = [image_id for image_id in IDS if image_id not in writer]
        assert stale == [image_id for image_id in IDS if len(CAPTIONS[image_id]) > 1]
        for image_id in stale:
            writer.add(image_id, embedding=embeddings(image_id)[::-1])
    with pytest.raises(CaptionDBError, match="'match' was made from other captions"):
        edited.join(path)
    with ColumnWriter(path, "a", source=edited) as writer:
        for image_id in stale:
            writer.add(image_id, match=CAPTIONS[image_id][::-1])
    assert all(
        one.extra["match"] == one.captions for one in edited.select_ids(stale).join(path).records()
    )


def write_pairs(path, pairs, **ranks):
    dataset = CaptionDataset(pairs, image=False, include=["caption_index"])
    with ColumnWriter(path, source=pairs, per_caption=["length", "row"]) as writer:
        for batch in Loader(dataset, 7, **ranks):
            ids, numbers = batch["image_id"], batch["caption_index"]
            values = {"length": torch.tensor(list(map(len, batch["caption"])))}
            values["row"] = torch.stack([ids, numbers], 1)
            with pytest.raises(ValueError, match=r"caption_index=batch\['caption_index'\]"):
                writer.add_batch(ids, **values)
            with pytest.raises(ValueError, match="other is no per_caption column"):
                writer.add_batch(ids, caption_index=numbers, other=numbers, **values)
            writer.add_batch(ids, caption_index=numbers, **values)
    return path


def check_pairs(joined):
    pairs = joined.pairs()
    for index, record in enumerate(pairs.records()):
        (caption,), image_id = record.captions, record.image_id
        assert record.extra["length"] == len(caption)
        assert pairs.columns(index)["row"].tolist() == [
            [image_id, CAPTIONS[image_id].index(caption)]
        ]


def test_shuffled_batches_of_pairs_become_rows(reader, tmp_path):
    path = write_pairs(tmp_path / "rows.lmdb", reader.pairs())
    check_pairs(reader.join(path))
    assert reader.join(path).record(2).extra["length"] == list(map(len, CAPTIONS[102]))
    assert captiondb.verify(path).ok


def test_rows_for_some_captions_join_the_view_that_shows_those(reader, tmp_path):
    fewer = reader.subset(captions=1)
    path = write_pairs(tmp_path / "rows.lmdb", fewer.pairs())
    check_pairs(fewer.join(path))
    with pytest.raises(CaptionDBError, match=r"has no row of .* for caption"):
        reader.join(path)


def test_ranks_that_shared_out_the_pairs_merge_their_parts(cli, reader):
    parts = [write_pairs(f"{n}.lmdb", reader.pairs(), rank=n, world_size=2) for n in range(2)]
    with pytest.raises(CaptionDBError, match="merge --on-clash first"):
        reader.join(*parts)
    cli("merge", *parts, "-o", "whole.lmdb", "--on-clash", "first")
    check_pairs(reader.join("whole.lmdb"))
