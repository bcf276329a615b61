import copy
import json
import multiprocessing
import pickle
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import captiondb
from captiondb import CaptionDataset, CaptionDBError, LmdbReader, SimpleCocoCaptionsReader
from tests.support import make_records, picture, pillow_pixels, run_python, write_coco

IDS = list(range(100, 140))


def ids(reader):
    return [reader.record(index).image_id for index in range(len(reader))]


def loaded_ids(loader):
    return [item[0] for batch in loader for item in batch]


def test_packed_coco_has_the_sources_pixels_and_captions(data, coco_file):
    source = json.loads((data / "coco/annotations/captions_train2017.json").read_text())
    images = sorted(source["images"], key=lambda image: image["id"])
    reader, plain = LmdbReader(coco_file, shuffle=False), SimpleCocoCaptionsReader(data / "coco")
    assert len(reader) == len(plain) == len(images) == 50
    for index, entry in enumerate(images):
        path = data / "coco/train2017" / entry["file_name"]
        captions = [a["caption"] for a in source["annotations"] if a["image_id"] == entry["id"]]
        assert plain.id_filename[index] == (entry["id"], str(path))
        assert list(plain[index]) == ["image_id", "image", "captions"]
        for image_id, image, texts in (reader[index], plain[index].values()):
            assert (image_id, texts) == (entry["id"], captions)
            assert image.flags.writeable and np.array_equal(image, pillow_pixels(path))
        record = reader.record(index)
        assert (
            (record.height, record.width)
            == record.original_size
            == (entry["height"], entry["width"])
        )
        assert record.extra["coco_url"] == entry["coco_url"]


def test_the_plain_reader_reads_2014_and_names_a_missing_file(tmp_path):
    write_coco(tmp_path, [(7, None, ["gone"]), *make_records(1)], "val2014")
    reader = SimpleCocoCaptionsReader(tmp_path, "val")
    assert reader[1]["image_id"] == 100
    with pytest.raises(CaptionDBError, match=r"000000000007\.jpg.*missing"):
        reader[0]


def test_the_shuffle_is_real_and_follows_both_seeds(small_file):
    reader = LmdbReader(small_file, shuffle=True)
    first = ids(reader)
    assert sorted(first) == IDS != first
    assert first == ids(LmdbReader(small_file, True)) == [item[0] for item in reader]
    reader.set_shuffle_seed(1)
    assert reader.shuffle_seed == 1
    assert (
        len({tuple(first), tuple(ids(reader)), tuple(ids(LmdbReader(small_file, True, seed=1)))})
        == 3
    )
    assert ids(LmdbReader(small_file, shuffle=False)) == IDS


def test_subsets_are_nested_and_depend_on_the_subset_seed_alone(small_file):
    keys = LmdbReader(small_file, percentage=50).get_keys()
    random.seed(5)
    other = LmdbReader(small_file, percentage=26, seed=9)
    other.set_epoch(3)
    assert other.get_keys() == keys[:10]
    assert sorted(ids(other)) == sorted(100 + int(key) for key in keys[:10])
    assert LmdbReader(small_file, percentage=50, subset_seed=1).get_keys() != keys


@pytest.mark.parametrize("percentage", [150, 0, -1, 1, float("nan")])
def test_a_percentage_out_of_range_or_that_leaves_nothing_is_refused(small_file, percentage):
    with pytest.raises(ValueError, match="percentage"):
        LmdbReader(small_file, percentage=percentage)


def test_set_keys_takes_any_of_the_files_keys(small_file):
    reader = LmdbReader(small_file, shuffle=False, percentage=10)
    reader.set_keys([b"39", b"0", b"17", b"17"])
    assert ids(reader) == [139, 100, 117, 117]
    for wrong in ([b"40"], [b"-1"], [b"x"], [], [3], b"12"):
        with pytest.raises((ValueError, TypeError)):
            reader.set_keys(wrong)
    assert reader.get_keys() == [b"39", b"0", b"17", b"17"]


def test_indices_count_from_the_end_and_stop_there(small_file):
    reader = LmdbReader(small_file, shuffle=False)
    assert reader[-1][0] == reader[np.int64(39)][0] == 139
    for index in (40, -41):
        with pytest.raises(IndexError):
            reader[index]


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))]
)
def test_a_copy_leaves_its_parent_working_and_has_its_own_epoch(small_file, duplicate):
    reader = LmdbReader(small_file, percentage=50)
    reader.set_epoch(4)
    before, twin = ids(reader), duplicate(reader)
    assert ids(twin) == before
    twin.set_epoch(5)
    assert ids(twin) != before
    twin.close()
    assert ids(reader) == before
    with pytest.raises(CaptionDBError, match="closed"):
        twin[0]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_persistent_workers_follow_the_epoch_and_notice_set_keys(small_file, method):
    reader, other = LmdbReader(small_file), LmdbReader(small_file, shuffle=False)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}
    loader = DataLoader(reader, 8, collate_fn=list, **options)
    for epoch in range(3):
        reader.set_epoch(epoch)
        assert loaded_ids(loader) == ids(reader)
    assert ids(other) == IDS
    reader.set_keys([b"1", b"2"])
    with pytest.raises(CaptionDBError, match="set_keys"):
        list(loader)


def train_as_a_rank(reader, connection):
    loader = DataLoader(reader, 40, collate_fn=list, num_workers=1, persistent_workers=True)
    list(loader)
    reader.set_epoch(7)
    connection.send(loaded_ids(loader))


def test_a_rank_that_inherited_the_reader_has_its_own_epoch(small_file):
    reader, (ours, theirs) = LmdbReader(small_file), multiprocessing.Pipe()
    rank = multiprocessing.get_context("fork").Process(
        target=train_as_a_rank, args=(reader, theirs)
    )
    rank.start()
    seen = ours.recv()
    rank.join()
    assert reader.shuffle_seed == 0
    reader.set_epoch(7)
    assert seen == ids(reader)


def test_a_child_forked_while_threads_read_can_read_and_close(small_file):
    reader, stop = LmdbReader(small_file, shuffle=False), threading.Event()

    def keep_reading():
        while not stop.is_set():
            reader.record(0)

    def child():
        assert reader[3][0] == LmdbReader(small_file, shuffle=False)[3][0] == 103
        reader.close()

    thread = threading.Thread(target=keep_reading)
    thread.start()
    try:
        for _ in range(10):
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(30)
            assert process.exitcode == 0
    finally:
        stop.set()
        thread.join()


def test_many_readers_cost_no_file_descriptors(small_file):
    first, before = LmdbReader(small_file), len(list(Path("/dev/fd").iterdir()))
    readers = [LmdbReader(small_file) for _ in range(1100)]
    assert len(list(Path("/dev/fd").iterdir())) <= before + 6
    assert ids(readers[-1]) == ids(first)


def test_a_replaced_file_is_still_read_whole_and_its_pickles_are_refused(tmp_path):
    path = tmp_path / "a.lmdb"
    captiondb.pack(make_records(3), path)
    reader = LmdbReader(path, shuffle=False)
    captiondb.pack(make_records(3, first_id=7), path, overwrite=True)
    assert ids(reader) == [100, 101, 102]
    assert ids(LmdbReader(path, shuffle=False)) == [7, 8, 9]
    with pytest.raises(CaptionDBError, match="has changed"):
        pickle.loads(pickle.dumps(reader))
    with pytest.raises(CaptionDBError, match="has changed"):
        list(DataLoader(reader, num_workers=1, multiprocessing_context="spawn"))


def test_a_pickle_survives_a_change_of_folder(small_file, tmp_path, monkeypatch):
    monkeypatch.chdir(small_file.parent)
    reader = LmdbReader(small_file.name)
    monkeypatch.chdir(tmp_path)
    assert ids(pickle.loads(pickle.dumps(reader))) == ids(reader)


READ_UNPRIVILEGED = """
import os, sys, captiondb
reader = captiondb.LmdbReader(sys.argv[2])  # Everything is imported while it can be.
reader[0]
os.chdir(sys.argv[1])
if os.getuid() == 0:
    os.setuid(65534)
assert not os.access(".", os.W_OK)
print(captiondb.LmdbReader("a.lmdb", shuffle=False)[5][0])
"""


def test_a_read_only_folder_is_enough(small_file, tmp_path):
    shutil.copy(small_file, tmp_path / "a.lmdb")
    (tmp_path / "a.lmdb").chmod(0o444)
    tmp_path.chmod(0o555)
    result = run_python("-c", READ_UNPRIVILEGED, tmp_path, small_file)
    tmp_path.chmod(0o755)
    assert result.stdout == "105\n", result.stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "a.lmdb"]


def test_training_does_not_bypass_a_subclasss_getitem(small_file):
    class Shouting(LmdbReader):
        def __getitem__(self, index):
            image_id, image, captions = super().__getitem__(index)
            return image_id, 255 - image, [text.upper() for text in captions]

    reader = Shouting(small_file, percentage=50)
    assert next(iter(DataLoader(reader, 9)))[2] == [reader[index][2] for index in range(9)]
    dataset = CaptionDataset(reader, caption="first")
    for index in range(len(reader)):
        (image_id, image, captions), sample = reader[index], dataset[index]
        assert (sample["image_id"], sample["caption"]) == (image_id, captions[0])
        assert np.array_equal(sample["image"].permute(1, 2, 0), image)
    twice = CaptionDataset(reader.repeat(2), crop=captiondb.RandomResizedCrop(16))
    (batch,) = captiondb.Loader(twice, 40, num_workers=0)
    assert len({image.numpy().tobytes() for image in batch["image"]}) == 40


def test_a_repr_shows_the_settings_and_the_calls_that_made_a_view(small_file):
    reader = LmdbReader(small_file, percentage=50, seed=3, subset_seed=4, shuffle_block=2)
    assert repr(reader) == (
        f"<LmdbReader {str(small_file)!r}: 20 records, shuffle=None, seed=3, percentage=50, "
        "subset_seed=4, shuffle_block=2>"
    )
    view = reader.split([0.5, 0.5], by="image_id")[1].subset(50, seed=2, captions=1).pairs()[1:]
    assert repr(view).endswith(
        "view=split([0.5, 0.5], seed=0, by='image_id')[1].subset(50, seed=2, captions=1)"
        ".pairs()[1:]>"
    )


def test_setting_percentage_is_refused(small_file):
    view = LmdbReader(small_file)[:20]
    with pytest.raises(AttributeError, match=r"reader\.subset\(10\)"):
        view.percentage = 10
    assert (view.percentage, len(view)) == (100, 20)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataloader_needs_no_collate_fn(data, coco_file, workers):
    source = SimpleCocoCaptionsReader(data / "coco")
    found = []
    for image_ids, images, captions in DataLoader(LmdbReader(coco_file), 4, num_workers=workers):
        assert isinstance(images, list) == (len({image.shape for image in images}) > 1)
        found += zip(image_ids.tolist(), images, captions, strict=True)
    for (image_id, image, captions), (own, path) in zip(found, source.id_filename, strict=True):
        assert image_id == own and np.array_equal(image, pillow_pixels(path))
        assert captions == source._captions[own] and type(captions) is list


def test_images_of_one_size_are_stacked_and_text_ids_stay_a_list(tmp_path):
    records = [(f"id {n}", picture(seed=n), [f"{n} a", f"{n} b"]) for n in range(3)]
    captiondb.pack(records, tmp_path / "a.lmdb")
    ((image_ids, images, captions),) = DataLoader(LmdbReader(tmp_path / "a.lmdb"), 3)
    assert [image_ids, captions] == [[record[part] for record in records] for part in (0, 2)]
    assert np.array_equal(images.numpy(), [record[1] for record in records])
