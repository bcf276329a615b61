import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import captiondb
from captiondb import CaptionDBError, LmdbReader
from captiondb.columns.flags import JoinFlags
from tests.columns.support import CAPTIONS, IDS, embeddings, latent, write, write_columns
from tests.columns.test_join import damage


def mask(image_id):
    return Image.fromarray(np.eye(4, 6, dtype=np.uint8) * image_id)


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    return write(
        tmp_path_factory.mktemp("more") / "more.lmdb",
        ["tokens"],
        mask=mask,
        narrow=lambda i: torch.full((i % 2 + 1, 2), i, dtype=torch.bfloat16),
        tokens=lambda i: [np.arange(n + 1) for n in range(len(CAPTIONS[i]))],
        label=lambda i: "ab"[i % 2],
    )


def test_info_lists_the_columns(cli, more, small_file):
    facts = cli("info", more)
    assert (facts["format_version"], cli("info", small_file)["format_version"]) == (2, 1)
    assert facts["columns"] == {
        "label": "str",
        "mask": "picture",
        "narrow": "bfloat16[*,2]",
        "tokens": "int64[*]",
    }
    assert "narrow (bfloat16[*,2])" in cli("info", more, text=True)


def test_verify_names_a_damaged_array_and_salvages_the_rest(reader, tmp_path):
    path = write_columns(tmp_path / "columns.lmdb")
    damage(path, latent(102).tobytes()[:40])
    found = captiondb.verify(path, salvage=tmp_path / "saved.lmdb")
    assert [one[1:] for one in found.damaged] == [(102, "its arrays fail their checksum")]
    joined = reader.join(tmp_path / "saved.lmdb", missing="drop")
    assert len(joined) == 39
    assert np.array_equal(joined.columns(0)["embedding"], embeddings(joined[0][0]))


def test_parts_merge_into_shards_that_subset_and_delete_take(cli, reader):
    write_columns("0.lmdb", IDS[:21]), write_columns("1.lmdb", IDS[20:])
    cli("merge", "0.lmdb", "1.lmdb", "-o", "all", "--on-clash", "first", "--shard-size", "20kB")
    assert cli("info", "all")["shards"] > 1
    cli("subset", "all", "-o", "some.lmdb", "--percentage", 25, "--by", "image_id")
    joined = reader.subset(25).join("some.lmdb")
    assert np.array_equal(joined.columns(0)["latent"], latent(joined[0][0]))
    assert cli("subset", "all", "-o", "top.lmdb", "--where", "score>0.1365")["count"] == 3
    cli("delete", "all", "--yes")
    assert not Path("all").exists()


def test_only_the_same_columns_merge(cli, column_file, more, small_file):
    for arguments, message in (
        ([more], "hold different columns"),
        ([small_file], "do not merge"),
        ([column_file, "--on-clash", "renumber"], "part it from its dataset"),
    ):
        with pytest.raises(CaptionDBError, match=message):
            cli("merge", column_file, *arguments, "-o", "merged.lmdb")


def test_subset_filters_by_joined_values_and_writes_them(cli, small_file, column_file, more):
    joins = "--join", column_file, "--join", more, "--join", f"control={small_file}"
    tests = "--where", "score >= 0.13", "--where", "label=a"
    result = cli("subset", small_file, *joins, *tests, "--captions", 1, "-o", "best.lmdb")
    assert result["columns"] == "best.columns.lmdb"
    best = LmdbReader("best.lmdb", shuffle=False).join("best.columns.lmdb")
    assert sorted(best.ids()) == IDS[30::2]
    for index, (image_id, image, (caption,)) in enumerate(best):
        assert best.record(index).extra["match"] == [f"of {caption}"]
        found = best.columns(index)
        assert found["embedding"].tolist() == [[image_id, CAPTIONS[image_id].index(caption), 7]]
        assert np.array_equal(found["control"], image)
        assert np.array_equal(found["mask"], mask(image_id))
    assert "--where 'score >= 0.13, label=a'" in cli("info", "best.lmdb", text=True)


@pytest.mark.parametrize(
    ("test", "message"),
    [("score", "a field, a sign"), ("scroe>1", "no extra"), ("score>1", "No rec")],
)
def test_a_wrong_test_is_named(cli, small_file, column_file, test, message):
    with pytest.raises((ValueError, CaptionDBError), match=message):
        cli("stats", small_file, "--join", column_file, "--where", test)


def test_stats_describes_the_joined_values(cli, small_file, more):
    write("some.lmdb", ids=IDS[:11], score=float)
    arguments = "stats", small_file, "--join", "some.lmdb", "--join", more, "--missing", "drop"
    found = cli(*arguments)
    numbers = found["columns"]["score"]["numbers"]
    assert (found["count"], numbers["min"], numbers["median"], numbers["max"]) == (
        11,
        100,
        105,
        110,
    )
    assert sum(one["count"] for one in numbers["histogram"]) == 11
    assert found["columns"]["label"]["commonest"][0] == {"value": "a", "count": 6}
    assert "Column score (float): min 100, median 105" in cli(*arguments, text=True)


def test_a_webdataset_and_a_folder_get_files(cli, small_file, column_file, more):
    joins = "--join", column_file, "--join", more, "--where", "score=0.101"
    cli("export", small_file, *joins, "--format", "webdataset", "-o", "a.tar")
    with tarfile.open("a.tar") as tar:
        files = {m.name.partition(".")[2]: io.BytesIO(tar.extractfile(m).read()) for m in tar}
    assert np.array_equal(np.load(files["latent.npy"]), latent(101))
    assert np.array_equal(np.load(files["embedding.npy"]), embeddings(101))
    assert np.load(files["narrow.npy"]).tolist() == [[101, 101]] * 2
    assert [row.tolist() for row in np.load(files["tokens.npz"]).values()] == [[0], [0, 1]]
    assert np.array_equal(Image.open(files["mask.png"]), mask(101))
    assert json.load(files["json"])["score"] == 0.101
    cli("export", small_file, *joins, "--format", "folder", "-o", "b")
    line = json.loads(Path("b/metadata.jsonl").read_text())
    assert np.array_equal(np.load(Path("b", line["latent_array"])), latent(101))
    assert np.array_equal(Image.open(Path("b", line["mask_file_name"])), mask(101))


def test_parquet_gets_list_and_image_columns(reader, column_file, more, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    captiondb.export(reader.join(column_file, more), tmp_path / "a.parquet", format="parquet")
    rows = parquet.read_table(tmp_path / "a.parquet").to_pylist()
    for image_id, row in zip(IDS, rows, strict=True):
        assert np.array_equal(row["latent"], latent(image_id))
        assert row["narrow"] == [[image_id] * 2] * (image_id % 2 + 1)
        assert row["tokens"] == [list(range(n + 1)) for n in range(len(CAPTIONS[image_id]))]
        assert np.array_equal(Image.open(io.BytesIO(row["mask"]["bytes"])), mask(image_id))


def test_a_format_without_a_place_for_arrays_says_so(joined, tmp_path, logs):
    captiondb.export(joined, tmp_path / "coco", format="coco")
    assert any("no place for embedding, latent" in message for message in logs)


def test_the_viewer_shows_joined_values(small_file, column_file, more):
    pytest.importorskip("starlette")
    from captiondb.viewer.details import details

    store = JoinFlags([str(column_file), str(more)], ["label=b"]).open(str(small_file))
    record = details(store, 1)
    assert (store.count, store.position_of(103), store.position_of(102)) == (20, 1, None)
    assert ("score", "0.103", "0.103") in record["extra"]
    columns = {one["name"]: one for one in record["columns"]}
    assert columns["narrow"]["text"] == "bfloat16[2, 2] from 103 to 103, mean 103"
    assert columns["mask"]["picture"].startswith("data:image/png")


def test_where_keeps_only_the_captions_that_pass_also_in_what_it_wrote(cli, small_file):
    write("each.lmdb", ["n"], n=lambda i: list(range(len(CAPTIONS[i]))), parity=lambda i: i % 2)
    tests = "--where", "n>=1", "--where", "parity=0"
    cli("subset", small_file, "--join", "each.lmdb", *tests, "-o", "first.lmdb")
    cli("subset", "first.lmdb", "--where", "n>=2", "-o", "second.lmdb")
    for path, least in ("first.lmdb", 1), ("second.lmdb", 2):
        pairs = LmdbReader(path).pairs().records()
        assert {(one.image_id, one.extra["n"], *one.captions) for one in pairs} == {
            (i, n, caption) for i in IDS[::2] for n, caption in enumerate(CAPTIONS[i]) if n >= least
        }


def test_where_tests_the_fields_of_each_caption(cli):
    Image.new("RGB", (8, 8)).save("a.png")
    Path("a.csv").write_text("image,caption,score\na.png,poor,1\na.png,good,70\n")
    captiondb.pack("a.csv", "a.lmdb")
    cli("subset", "a.lmdb", "--where", "score>=65", "-o", "best.lmdb")
    assert LmdbReader("best.lmdb").record(0).captions == ["good"]


@pytest.mark.parametrize("format", ["folder", "webdataset", "parquet"])
def test_an_export_packs_again_with_its_columns(reader, column_file, tmp_path, logs, format):
    if format == "parquet":
        pytest.importorskip("pyarrow")
    values = {"mask": mask}
    if format != "parquet":
        values["tokens"] = lambda i: [np.arange(n + 1) for n in range(len(CAPTIONS[i]))]
    joined = reader.join(column_file, write(tmp_path / "more.lmdb", ["tokens"], **values))
    out = tmp_path / {"folder": "out", "webdataset": "out.tar", "parquet": "out.parquet"}[format]
    captiondb.export(joined, out, format=format)
    captiondb.pack(out, tmp_path / "bare.lmdb")
    assert any("--keep-columns" in message for message in logs)
    report = captiondb.pack(out, tmp_path / "again.lmdb", keep_columns=True)
    pairs, again = joined.pairs(), LmdbReader(report.output).join(report.columns).pairs()
    for index in range(len(pairs)):
        assert again.record(index).extra.items() >= pairs.record(index).extra.items()
        due, found = pairs.columns(index), again.columns(index)
        assert found.keys() == due.keys()
        assert all(np.array_equal(found[name], due[name]) for name in due)


def test_rows_that_a_subset_made_its_own_stay_beside_appended_captions(
    cli, small_file, column_file
):
    cli("subset", small_file, "--join", column_file, "--percentage", 100, "-o", "own.lmdb")
    Path("new.csv").write_text("image_id,caption\n100,Another.\n")
    cli("edit", "own.lmdb", "--captions", "new.csv", "--append", "--in-place")
    pairs = LmdbReader("own.lmdb").pairs().records()
    found = [record.extra["match"] for record in pairs if record.image_id == 100]
    assert found == [*(f"of {text}" for text in CAPTIONS[100]), None]


def test_rows_that_a_subset_made_its_own_go_with_their_captions(cli, small_file, column_file):
    cli("subset", small_file, "--join", column_file, "--percentage", 100, "-o", "own.lmdb")
    Path("new.csv").write_text("image_id,caption\n100,Another.\n")
    cli("edit", "own.lmdb", "--captions", "new.csv", "-o", "edited.lmdb")
    with captiondb.LmdbWriter("edited.lmdb", "a") as writer:
        writer.update(101, captions=CAPTIONS[101][::-1])
    for record in LmdbReader("edited.lmdb").pairs().records():
        due = None if record.image_id < 102 else f"of {record.captions[0]}"
        assert (record.extra.get("match"), record.extra["score"]) == (due, record.image_id / 1000)
