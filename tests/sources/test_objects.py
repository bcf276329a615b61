"""Sources that are Python objects or packed files."""

import pickle

import lmdb
import numpy as np
import pytest

import captiondb
from captiondb.store.read.opening import open_store
from tests.sources.support import A, B, C, Read, hashed, refusal, write, zip_bytes
from tests.support import picture, pillow_image, run_python


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    return pytest.importorskip("datasets")


def test_dicts_with_other_keys_are_a_table_that_is_read_as_it_goes():
    def rows():
        yield {"jpg": A, "txt": "x", "__key__": "a", "score": 1}
        yield {"jpg": B, "txt": "y", "__key__": "b", "score": 2}

    read = Read(rows())
    assert read.records == {"a": (A, ["x"]), "b": (B, ["y"])}
    assert read.extras == {"a": {"score": 1}, "b": {"score": 2}}
    assert "(found: image, en, fr)" in refusal([{"image": A, "en": "a dog", "fr": "un chien"}])


def test_a_torch_dataset_of_pairs_has_ids_that_go_by_its_pixels():
    import torch

    class Pairs(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return pillow_image((A, B)[index]), [f"caption {index}"]

    read = Read(Pairs())
    backwards = Read([Pairs()[1], Pairs()[0]])
    assert list(read.captions.values()) == [["caption 0"], ["caption 1"]]
    assert backwards.captions == read.captions and list(read.captions) != [0, 1]
    assert Read(Pairs(), id_column="@position").captions == {0: ["caption 0"], 1: ["caption 1"]}
    assert read.items[1].image.tobytes() == pillow_image(B).tobytes()


def test_a_hugging_face_dataset_gives_the_bytes_that_it_stores(datasets, tmp_path):
    write(tmp_path, {"b.jpg": B})
    images = [{"bytes": A, "path": "a.jpg"}, {"bytes": None, "path": str(tmp_path / "b.jpg")}]
    dataset = datasets.Dataset.from_dict({"image": images, "text": ["x", "y"], "label": [3, 4]})
    dataset = dataset.cast_column("image", datasets.Image())
    expected = {"a.jpg": (A, ["x"]), "b.jpg": (B, ["y"])}
    for source in (dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset()):
        read = Read(source)
        assert (read.records, read.extras["b.jpg"]) == (expected, {"label": 4})

    splits = datasets.DatasetDict(train=dataset, validation=dataset.select([1]))
    assert "has the splits train, validation. Choose with --split" in refusal(splits)
    assert Read(splits, split="val").records == {"b.jpg": (B, ["y"])}

    shouting = dataset.with_transform(
        lambda rows: rows | {"text": [t.upper() for t in rows["text"]]}
    )
    assert list(Read(shouting).captions.values()) == [["X"], ["Y"]]


def test_what_save_to_disk_writes(datasets, tmp_path):
    dataset = datasets.Dataset.from_dict(
        {"image": [{"bytes": A}, {"bytes": B}], "text": ["x", "y"]}
    )
    dataset = dataset.cast_column("image", datasets.Image())
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([1]))
    splits.save_to_disk(tmp_path / "set", num_shards={"train": 2, "test": 1})
    expected = {hashed(A): (A, ["x"]), hashed(B): (B, ["y"])}
    assert Read(tmp_path / "set", split="train").records == expected
    assert Read(tmp_path / "set/test").records == {hashed(B): (B, ["y"])}

    # Saving again leaves the second shard of `train` behind, and all of `test`.
    datasets.DatasetDict(train=dataset.select([0])).save_to_disk(tmp_path / "set")
    assert Read(tmp_path / "set").records == {hashed(A): (A, ["x"])}


def test_a_class_label_gives_its_name_as_a_split_or_a_caption(datasets, tmp_path):
    columns = {"image": [A, B], "text": ["x", "y"], "split": [1, 0], "label": [0, 1]}
    dataset = datasets.Dataset.from_dict(columns)
    dataset = dataset.cast_column("split", datasets.ClassLabel(names=["test", "train"]))
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
    dataset.to_parquet(tmp_path / "t.parquet")
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path / "t.parquet"):
        assert Read(source, split="train").extras == {hashed(A): {"split": "train", "label": 0}}
        assert Read(source, split="test", caption_column="label").captions == {hashed(B): ["dog"]}


def test_a_streamed_zip_gives_its_members(datasets, tmp_path):
    write(tmp_path, {"z.zip": zip_bytes({"0.jpg": A, "1.jpg": B})})
    paths = [{"bytes": None, "path": f"zip://{n}.jpg::{tmp_path}/z.zip"} for n in range(3)]
    dataset = datasets.Dataset.from_dict({"image": paths, "text": ["x", "y", "z"]})
    read = Read(dataset.cast_column("image", datasets.Image()).to_iterable_dataset())
    assert (read.records, len(read.skips)) == ({"0.jpg": (A, ["x"]), "1.jpg": (B, ["y"])}, 1)


def test_a_dataframe(tmp_path):
    pandas = pytest.importorskip("pandas")
    write(tmp_path, {"a.jpg": A, "b.jpg": B})
    frame = pandas.DataFrame(
        {
            "path": [tmp_path / "a.jpg", tmp_path / "b.jpg", tmp_path / "a.jpg"],
            "caption": ["x", None, "NA"],
            "seen": pandas.to_datetime(["2020-01-02", None, "2020-01-02"]),
            "score": pandas.array([1, None, 1], "Int64"),
        }
    )
    read = Read(frame)
    assert read.records == {"a.jpg": (A, ["x", "NA"]), "b.jpg": (B, [])}
    assert read.extras == {
        "a.jpg": {"seen": "2020-01-02T00:00:00", "score": 1},
        "b.jpg": {"seen": None, "score": None},
    }

    captions = [np.array(["x", "y"], object), np.array([], object)]
    frame = pandas.DataFrame({"image_id": [7, 8], "image": [A, B], "captions": captions})
    assert Read(frame.set_index("image_id")).records == {7: (A, ["x", "y"]), 8: (B, [])}


def test_a_virtex_file_is_packed_with_its_pixels_and_a_damaged_record_is_listed(tmp_path):
    records = [(10 + i, picture(16, 24, i), [f"caption {i}"]) for i in range(3)]
    with lmdb.open(str(tmp_path / "old"), subdir=False) as old, old.begin(write=True) as writing:
        for number, value in enumerate([*map(pickle.dumps, records), b"junk"]):
            writing.put(b"%d" % number, value)
    report = captiondb.pack(tmp_path / "old", tmp_path / "new.lmdb")
    assert (report.format, report.count, report.skipped) == ("virtex", 3, 1)
    reader = captiondb.LmdbReader(tmp_path / "new.lmdb", shuffle=False)
    np.testing.assert_equal([reader[i] for i in range(3)], records)


def test_a_packed_file_keeps_its_metadata_extras_and_fingerprint(tmp_path):
    with captiondb.LmdbWriter(tmp_path / "a.lmdb", metadata={"licence": "CC"}) as writer:
        for number, image in enumerate((A, B, C)):
            writer.add(f"00{number}", image, ["x"], {"split": "val" if number else "train"})
    report = captiondb.pack(tmp_path / "a.lmdb", tmp_path / "b.lmdb")
    copy = open_store(tmp_path / "b.lmdb")
    assert (report.format, copy.info()["metadata"]) == ("captiondb", {"licence": "CC"})
    assert copy.fingerprint == open_store(tmp_path / "a.lmdb").fingerprint
    assert Read(tmp_path / "a.lmdb", split="train").extras == {"000": {"split": "train"}}


def test_loading_the_sources_loads_no_large_library():
    heavy = "{'torch', 'pandas', 'pyarrow', 'datasets'}"
    code = f"import sys, captiondb.packing.pack; print(sorted({heavy} & set(sys.modules)))"
    assert run_python("-c", code).stdout == "[]\n"
