import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import captiondb
from captiondb import CaptionDBError, LmdbReader
from captiondb.cli import app
from captiondb.packing import prepare
from tests.columns.support import RECORDS, latent
from tests.support import image_bytes, make_records, picture, run_python, write_coco

FEW = RECORDS[:6]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mask(image_id):
    return np.eye(40, 48, dtype=np.uint8) * (image_id % 256)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def write_tar(records=FEW, **changed):
    with tarfile.open("a.tar", "w") as tar:
        for image_id, image, captions in records:
            files = {
                "jpg": image,
                "txt": captions[0].encode(),
                "latent.npy": changed.get(f"of_{image_id}") or saved(np.save, latent(image_id)),
                "npz": saved(np.savez, pooled=np.arange(3) + image_id, score=image_id / 2),
                "mask.png": image_bytes(mask(image_id), "PNG"),
            }
            for suffix, data in files.items():
                member = tarfile.TarInfo(f"{image_id}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return "a.tar"


def columns_of(report, **options):
    joined = LmdbReader(report.output, shuffle=False).join(report.columns, **options)
    return {joined.record(i).image_id: joined.columns(i) for i in range(len(joined))}


@pytest.mark.parametrize(
    ("output", "options", "beside"),
    [("a.lmdb", {}, "a.columns.lmdb"), ("a", {"shard_size": "1MB"}, "a.columns")],
)
def test_a_webdatasets_arrays_and_masks_are_kept_exactly(output, options, beside):
    lossy = {"codec": "jpeg", "short_edge_size": 16}
    report = captiondb.pack(write_tar(), output, keep_columns=True, **lossy, **options)
    assert (report.columns, report.skipped, beside in str(report)) == (beside, 0, True)
    found = columns_of(report)
    for image_id, _, _ in FEW:
        own = found[str(image_id)]
        assert own["latent"].dtype == np.float16
        assert np.array_equal(own["latent"], latent(image_id))
        assert np.array_equal(own["mask"], mask(image_id))
        assert own["pooled"].tolist() == [image_id, image_id + 1, image_id + 2]
    assert LmdbReader(output).join(beside).by_id("101").extra["score"] == 50.5


def test_without_the_option_pack_says_what_it_left_out(logs):
    report = captiondb.pack(write_tar(), "a.lmdb")
    assert (report.columns, Path("a.columns.lmdb").exists()) == (None, False)
    assert any("6 .latent.npy" in line and "--keep-columns" in line for line in logs)
    assert "--keep-columns" in Path(report.skipped_list).read_text()
    assert report.fingerprint == captiondb.pack("a.tar", "b.lmdb", keep_columns=True).fingerprint


def test_a_damaged_or_pickled_array_costs_its_record_alone():
    pickled = saved(np.save, np.array([{}]))
    tar = write_tar(of_101=saved(np.save, latent(101))[:-9], of_102=pickled)
    report = captiondb.pack(tar, "a.lmdb", keep_columns=True)
    assert list(columns_of(report)) == ["100", "103", "104", "105"]
    skips = map(json.loads, Path(report.skipped_list).read_text().splitlines())
    assert ["its latent cannot be kept" in skip["reason"] for skip in skips] == [True, True]


def test_a_pack_that_stops_leaves_no_columns_and_resumes_with_all(monkeypatch):
    tar, stamp_of = write_tar(make_records(30)), prepare.stamp_of
    options = {"keep_columns": True, "shard_size": "30kB", "workers": 0}

    def failing(item):
        if item.image_id == "125":
            raise KeyboardInterrupt
        return stamp_of(item)

    with monkeypatch.context() as patch:
        patch.setattr(prepare, "stamp_of", failing)
        with pytest.raises(KeyboardInterrupt):
            captiondb.pack(tar, "a", **options)
    assert not Path("a.columns").exists()
    report = captiondb.pack(tar, "a", **options)
    assert (report.resumed > 0, len(columns_of(report))) == (True, 30)


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_list_and_image_columns_of_a_table_are_kept(suffix):
    arrow = pytest.importorskip("pyarrow")
    from pyarrow import feather, parquet

    ids, images, captions = zip(*FEW, strict=True)
    lists = arrow.list_(arrow.list_(arrow.float32()))
    table = arrow.table(
        {
            "id": ids,
            "image": [{"bytes": image, "path": None} for image in images],
            "caption": [texts[0] for texts in captions],
            "embedding": arrow.array([[[i, 0.5], [1, 2]] for i in ids], lists),
            "mask": [{"bytes": image_bytes(mask(i), "PNG"), "path": None} for i in ids],
            "tags": [["a"]] * len(ids),
        }
    )
    (parquet.write_table if suffix == "parquet" else feather.write_feather)(table, f"a.{suffix}")
    report = captiondb.pack(f"a.{suffix}", "a.lmdb", keep_columns=True)
    assert LmdbReader("a.lmdb").record(0).extra == {"tags": ["a"]}
    for image_id, own in columns_of(report).items():
        assert own["embedding"].dtype == np.float32
        assert own["embedding"].tolist() == [[image_id, 0.5], [1, 2]]
        assert np.array_equal(own["mask"], mask(image_id))


def write_masks(folder, name, records=FEW):
    Path(folder).mkdir(parents=True)
    for image_id, _, _ in records:
        Image.fromarray(mask(image_id)).save(Path(folder, name.format(image_id)))


def write_images():
    Path("data/images").mkdir(parents=True)
    for image_id, image, _ in FEW:
        Path(f"data/images/{image_id}.jpg").write_bytes(image)


def test_a_folder_of_masks_is_matched_by_name(capsys):
    write_coco(Path("coco"), FEW)
    write_masks("stuff", "{:012d}.png", FEW[1:])
    app(["pack", "coco", "-o", "a.lmdb", "--masks", "stuff", "--json"], standalone_mode=False)
    report = captiondb.Report(**json.loads(capsys.readouterr().out))
    found = columns_of(report, missing="drop")
    assert [own["mask"][0, 0] for own in found.values()] == [101, 102, 103, 104, 105]
    with pytest.raises(CaptionDBError, match="Check --masks"):
        captiondb.pack("coco", "b.lmdb", masks="nothing")


def test_masks_and_arrays_among_caption_files_are_no_records(logs):
    write_images()
    write_masks("data/masks", "{}_mask.png")
    for image_id, _, captions in FEW:
        Path(f"data/images/{image_id}.txt").write_text(captions[0])
        np.savez(f"data/images/{image_id}.npz", latents=latent(image_id))
    captiondb.pack("data", "plain.lmdb")
    assert any("masks is not kept" in line for line in logs)
    report = captiondb.pack("data", "a.lmdb", keep_columns=True)
    assert report.count == 6
    for (image_id, _, _), own in zip(FEW, columns_of(report).values(), strict=True):
        assert np.array_equal(own["mask"], mask(image_id))
        assert np.array_equal(own["latents"], latent(image_id))


def test_a_second_column_of_paths_is_kept():
    write_images()
    write_masks("data/edges", "{}-e.png")
    rows = [f"images/{i}.jpg,A picture of {i}.,edges/{i}-e.png" for i, _, _ in FEW]
    Path("data/a.csv").write_text("\n".join(["image,text,conditioning_image", *rows]))
    found = columns_of(captiondb.pack("data/a.csv", "a.lmdb", keep_columns=True))
    assert [own["conditioning_image"][0, 0, 0] for own in found.values()] == list(range(100, 106))


def test_python_records_keep_their_arrays_and_nothing_to_keep_is_said(logs):
    records = [(*record, {"latent": latent(record[0]), "n": 1}) for record in FEW]
    found = columns_of(captiondb.pack(iter(records), "a.lmdb", keep_columns=True))
    assert np.array_equal(found[103]["latent"], latent(103))
    assert captiondb.pack(FEW, "b.lmdb", keep_columns=True).columns is None
    assert "no arrays or second pictures" in logs[-1]
    assert not list(Path().glob("b.columns*"))
    with pytest.raises(ValueError, match="neither with --ray nor with a transform"):
        captiondb.pack(FEW, "c.lmdb", keep_columns=True, transform=dict)


def test_a_joined_reader_packs_with_its_json_and_says_that_arrays_stay(joined, logs):
    captiondb.pack(joined, "a.lmdb")
    assert LmdbReader("a.lmdb").by_id(105).extra["score"] == 0.105
    assert any("left out (embedding, latent)" in line for line in logs)


def test_a_column_file_that_cannot_be_written_leaves_the_old_dataset(small_file, tmp_path):
    (tmp_path / "in").mkdir(), (tmp_path / "masks").mkdir()
    (tmp_path / "in/a.jpg").write_bytes(image_bytes(picture()))
    (tmp_path / "in/a.txt").write_text("A small picture.")
    (tmp_path / "masks/a.png").write_bytes(image_bytes(picture(600, 800), "PNG"))
    (output := tmp_path / "a.lmdb").write_bytes(small_file.read_bytes())
    program = (
        "import resource, captiondb; resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, -1))\n"
        "captiondb.pack('in', 'a.lmdb', masks='masks', overwrite=True)"
    )
    assert "a.columns.lmdb could not be written" in run_python("-c", program, cwd=tmp_path).stderr
    assert output.read_bytes() == small_file.read_bytes()
    assert (
        captiondb.pack(tmp_path / "in", output, masks=tmp_path / "masks", overwrite=True).count == 1
    )
