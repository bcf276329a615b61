import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import captiondb
from captiondb import CaptionDataset, CaptionDBError, LmdbReader, Loader, RandomResizedCrop
from tests.support import make_records, pillow_pixels
from tests.test_reader import IDS, ids
from tests.training.support import samples

VIEWS = {
    "slice": lambda reader: reader[10:20],
    "select": lambda reader: reader.select([5, -1, 5]),
    "filter": lambda reader: reader.filter(lambda record: len(record.captions) == 2),
    "repeat": lambda reader: reader.repeat(3),
    "split": lambda reader: reader.split([0.75, 0.25])[1],
    "nested": lambda reader: reader.repeat(2)[::3].filter(lambda record: record.width > 50)[2:],
}


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("part", [slice(10, 20), slice(None, None, -3), slice(-5, 99), slice(7, 7)])
def test_a_slice_or_selection_takes_what_the_indices_name_at_that_moment(small_file, shuffle, part):
    reader = LmdbReader(small_file, shuffle)
    reader.set_epoch(3)
    before = ids(reader)
    views = [
        reader[part],
        reader.select(range(40)[part]),
        reader.select(torch.arange(40).numpy()[part]),
    ]
    reader.set_epoch(4)
    assert all(ids(view) == before[part] for view in views)


def test_select_takes_a_mask_and_refuses_what_is_no_index(small_file):
    reader = LmdbReader(small_file, shuffle=False)
    assert ids(reader.select(np.arange(40) % 10 == 0)) == IDS[::10]
    for wrong, kind in (([40], IndexError), ([1.5], TypeError), ([True], TypeError)):
        with pytest.raises(kind):
            reader.select(wrong)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_keeps_its_members_pickles_and_trains(small_file, name):
    reader = LmdbReader(small_file)
    view = VIEWS[name](reader)
    members, orders = sorted(ids(view)), set()
    reader.close()
    loader = Loader(CaptionDataset(pickle.loads(pickle.dumps(view)), crop=RandomResizedCrop(16)), 8)
    for epoch in range(6):
        view.set_epoch(epoch)
        seen = samples(loader)
        assert [sample[0] for sample in seen] == ids(view) and sorted(ids(view)) == members
        assert len(set(seen)) == len(seen)  # A record that repeats gets another crop.
        orders.add(tuple(ids(view)))
    assert len(orders) > 1


def test_views_and_look_ups_read_no_image(small_file, tmp_path):
    content = small_file.read_bytes()
    for _, image, _ in make_records(40):  # Reading one is then an error.
        assert image[-64:] in content
        content = content.replace(image[-64:], bytes(64))
    (tmp_path / "a.lmdb").write_bytes(content)
    reader = LmdbReader(tmp_path / "a.lmdb")
    assert all(list(make(reader).records()) for make in VIEWS.values())
    assert reader.by_id(107).captions == make_records(8)[7][2]


def test_filter_repeat_and_records_use_the_order_before_the_shuffle(small_file):
    reader = LmdbReader(small_file, seed=3)
    reader.set_epoch(5)
    assert [record.image_id for record in reader.records()] == IDS
    assert [record.image_id for record in VIEWS["filter"](reader).records()] == IDS[1::3]
    assert reader.repeat(2).get_keys() == 2 * reader.get_keys()


def test_a_split_by_position_is_disjoint_complete_and_keyed_by_its_own_seed(small_file):
    def parts(fractions, seed=0, **options):
        reader = LmdbReader(small_file, **options)
        reader.set_epoch(options.get("seed", 0))
        return [part.get_keys() for part in reader.split(fractions, seed=seed, by="@position")]

    thirds = parts([1 / 3] * 3)
    assert list(map(len, thirds)) == [13, 14, 13]
    assert sorted(int(key) for part in thirds for key in part) == list(range(40))
    assert parts([0.9, 0.1]) == parts([36, 4], shuffle=False) != parts([0.9, 0.1], seed=1)
    other = LmdbReader(small_file, seed=8).split([0.9, 0.1], by="@position")
    assert [part.get_keys() for part in other] == parts([36, 4])
    for wrong in ([0.5, 0.4], [1.5, -0.5], []):
        with pytest.raises(ValueError, match="fraction"):
            parts(wrong)


def test_by_id_finds_only_the_readers_own_records(small_file):
    reader = LmdbReader(small_file, shuffle=False)
    assert reader.by_id(np.int64(105)) == reader.record(5)
    assert np.array_equal(
        reader[:9].by_id(105, image=True)[1], pillow_pixels(make_records(6)[5][1])
    )
    for view, image_id in ((reader, 5), (reader, "105"), (reader[:5], 105)):
        with pytest.raises(KeyError, match=repr(image_id)) as caught:
            view.by_id(image_id)
        assert isinstance(caught.value, CaptionDBError)


def test_records_info_and_the_dataframe_hold_what_was_packed(tmp_path):
    pytest.importorskip("pandas")
    extras = [{"score": 0.5, "width": "wide"}, None, {"score": float("inf")}]
    records = [
        (f"id {i}", *record[1:], extra)
        for i, (record, extra) in enumerate(zip(make_records(3), extras, strict=True))
    ]
    report = captiondb.pack(records, tmp_path / "a.lmdb")
    reader = LmdbReader(tmp_path / "a.lmdb")
    assert (reader.info["count"], reader.info["fingerprint"]) == (3, report.fingerprint)
    assert [record.extra for record in reader.records()] == [extra or {} for extra in extras]
    assert reader.by_id("id 2").extra == extras[2]
    frame = reader.to_dataframe()
    assert frame["captions"].tolist() == [record[2] for record in records]
    assert frame["width"].tolist() == [48, 56, 64] and frame["extra.width"][0] == "wide"
    assert frame["score"].isna().tolist() == [False, True, False]


def test_a_mask_from_the_dataframe_selects_those_records_of_a_shuffled_reader(small_file):
    pytest.importorskip("pandas")
    reader = LmdbReader(small_file)
    assert sorted(ids(reader.select(reader.to_dataframe()["image_id"] >= 135))) == IDS[35:]


def test_a_view_of_an_unshuffled_reader_shuffles_from_epoch_0_once_told_to(small_file):
    view = LmdbReader(small_file, shuffle=False)[:30]
    view.shuffle = True
    assert sorted(ids(view)) == IDS[:30] != ids(view)


def test_repeated_records_cannot_leak_across_a_split(small_file):
    twice = LmdbReader(small_file).repeat(2)
    for sizes in [0.5, 0.5], [41, 39]:
        first, second = (set(part.ids()) for part in twice.split(sizes))
        assert sorted([*first, *second]) == IDS
    with pytest.raises(ValueError, match="split first"):
        twice.split([0.5, 0.5], by="@position")


def test_slices_and_select_count_the_rows_in_every_epoch(small_file):
    reader = LmdbReader(small_file)
    for epoch in range(3):
        reader.set_epoch(epoch)
        assert reader[5:9].ids() == IDS[5:9] and reader.select([7, -1]).ids() == [107, 139]
        assert reader.select_ids(IDS[::-1])[:15].ids() == IDS[::-1][:15]


@pytest.fixture
def frame(labelled_file):
    pytest.importorskip("pandas")
    return LmdbReader(labelled_file).to_dataframe()


def test_a_frames_rows_masks_and_weights_mean_its_records_however_it_is_sorted(reader, frame):
    reader.set_epoch(2)
    best, mixed = frame.nlargest(15, "weight"), frame.sort_values("label")
    assert reader.select(best.index).ids() == best["image_id"].tolist()
    assert reader.select(mixed["weight"] == 3).ids() == list(range(103, 160, 4))
    assert reader.weighted(mixed["weight"]).ids() == [n for n in range(100, 160) if n % 4]
    drawn = [item[0] for item in reader.weighted(mixed["weight"], epoch_size=90)]
    assert Counter(drawn) == {n: n % 4 for n in range(100, 160) if n % 4}


@pytest.mark.parametrize(
    "chosen",
    [
        lambda frame: frame[frame["weight"] > 0]["label"] == "a",
        lambda frame: frame.set_index("image_id")["label"] == "a",
        lambda frame: frame["image_id"] - 100,
        lambda frame: frame.set_index("image_id").index,
    ],
    ids=["a mask of some rows", "a mask by id", "a column of ids", "an index of ids"],
)
def test_what_cannot_be_matched_with_the_rows_is_refused(reader, frame, chosen):
    with pytest.raises(ValueError, match="select_ids"):
        reader.select(chosen(frame))


def test_another_views_frame_is_refused_though_it_has_as_many_rows(reader, frame):
    ranked = frame.sort_values("weight")
    with pytest.raises(ValueError, match="this reader's to_dataframe"):
        reader.select_ids(ranked["image_id"]).select(ranked["weight"] > 2)


def test_a_frames_rows_are_refused_where_select_counts_otherwise(labelled_file, reader, frame):
    for view in LmdbReader(labelled_file, shuffle=True), reader.weighted([1] * 60):
        with pytest.raises(ValueError, match="select_ids"):
            view.select(frame.index[:5])
