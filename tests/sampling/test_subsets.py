"""Subsets and splits by key: the manual's rules, and what follows from them."""

import math
import random
from collections import Counter
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from captiondb import CaptionDataset, LmdbReader, Loader, RandomResizedCrop
from captiondb.sampling.subsets import Split, Subset
from tests.sampling.support import (
    MANUAL,
    Table,
    key_hash,
    reader_of,
    selection_of,
    split_by_the_manual,
    subset_by_the_manual,
)
from tests.support import labelled
from tests.training.support import plain

SEEDS = st.integers(-(2**63), 2**63 - 1)
FRACTIONS = st.sampled_from([[0.5, 0.5], [0.75, 0.25], [0.4, 0, 0.3, 0.3]])


@st.composite
def tables(draw):
    """A large class beside small ones is what breaks simpler ways to keep shares."""
    sizes = [draw(st.integers(1, 40)), *draw(st.lists(st.integers(1, 6), max_size=6))]
    labels = [label for label, size in enumerate(sizes) for _ in range(size)]
    rng = random.Random(draw(st.integers(0, 999)))
    rows = [
        {"id": image_id, "label": label, "video": f"{label}/{rng.randrange(9)}"}
        | {"place": rng.randrange(12)}
        for image_id, label in zip(rng.sample(range(-50, 999), len(labels)), labels, strict=True)
    ]
    return rng.sample(rows, len(rows))


def subset_of(rows, count, seed, by="id", stratify=None):
    subset = Subset(None, count, seed, "image_id" if by == "id" else by, stratify)
    return [record.image_id for record in subset.of(selection_of(rows)).selection.records()]


def split_of(rows, fractions, seed, by="id", stratify=None):
    by = "image_id" if by == "id" else by
    parts = Split(selection_of(rows), fractions, seed, by, stratify).parts()
    return [[rows[row]["id"] for row in part.rows] for part in parts]


def fills_every_part(parts, fractions):
    return all(part or not fraction for part, fraction in zip(parts, fractions, strict=True))


def classes(rows, ids=None):
    return Counter(row["label"] for row in rows if ids is None or row["id"] in ids)


@settings(max_examples=80)
@given(tables(), SEEDS, st.sampled_from(["id", "video", "place"]), st.booleans(), st.data())
def test_the_manual_alone_rebuilds_any_subset_and_split(rows, seed, by, stratified, data):
    least, options = (len(classes(rows)), (by, "label")) if stratified else (1, (by, None))
    count, fractions = data.draw(st.integers(least, len(rows))), data.draw(FRACTIONS)
    expected = subset_by_the_manual(rows[::-1], count, seed, *options)
    if count / 2 <= len(expected) <= count * 2:
        assert subset_of(rows, count, seed, *options) == expected
    else:
        with pytest.raises(ValueError, match=f"count={len(expected)} "):
            subset_of(rows, count, seed, *options)
    parts = split_by_the_manual(rows[::-1], fractions, seed, *options)
    if len(rows) >= 4 * least and fills_every_part(parts, fractions):
        assert split_of(rows, fractions, seed, *options) == parts
    elif len(rows) >= 4 * least:
        with pytest.raises(ValueError, match="leaves a part empty"):
            split_of(rows, fractions, seed, *options)


@settings(max_examples=25)
@given(tables(), SEEDS)
def test_stratified_subsets_nest_and_every_class_is_within_a_record_of_its_share(rows, seed):
    totals, smaller = classes(rows), []
    for count in range(len(totals), len(rows) + 1):
        ids = subset_of(rows, count, seed, stratify="label")
        assert len(ids) == count and ids[: len(smaller)] == smaller
        found, smaller = classes(rows, ids), ids
        for label, total in totals.items():
            assert abs(found[label] - Fraction(count * total, len(rows))) < 1


@settings(max_examples=20)
@given(tables(), SEEDS, st.sampled_from([None, "label"]))
def test_groups_stay_whole_and_nest_and_the_size_is_the_nearest(rows, seed, stratify):
    video_of, counts = {row["id"]: row["video"] for row in rows}, range(7, len(rows) + 1)
    subsets = [subset_of(rows, count, seed, "video", stratify) for count in counts]
    for count, ids in zip(counts, subsets, strict=True):
        videos = {video_of[image_id] for image_id in ids}
        assert sorted(ids) == sorted(one for one, video in video_of.items() if video in videos)
        assert ids == subsets[-1][: len(ids)]
        assert abs(len(ids) - count) == min(abs(len(other) - count) for other in subsets)


@settings(max_examples=40)
@given(tables(), SEEDS, FRACTIONS, st.sampled_from(["id", "video"]))
def test_a_records_part_depends_on_its_key_alone(rows, seed, fractions, by):
    assume(fills_every_part(split_by_the_manual(rows[::2], fractions, seed, by), fractions))
    parts, kept = split_of(rows, fractions, seed, by), {row["id"] for row in rows[::2]}
    assert sorted(one for part in parts for one in part) == sorted(row["id"] for row in rows)
    assert split_of(rows[::2], fractions, seed, by) == [
        [one for one in part if one in kept] for part in parts
    ]


@settings(max_examples=40)
@given(tables(), SEEDS, FRACTIONS)
def test_a_stratified_split_shares_out_each_class_exactly(rows, seed, fractions):
    totals = classes(rows)
    assume(len(rows) >= 4 * len(totals))
    parts = split_of(rows, fractions, seed, stratify="label")
    for fraction, part in zip(fractions, parts, strict=True):
        for label, total in totals.items():
            share = Fraction(str(fraction)) * total
            assert math.floor(share) <= classes(rows, part)[label] <= math.ceil(share)


def test_seeds_and_purposes_are_independent_and_small_classes_are_not_all_rounded_one_way():
    rows = [{"id": number, "label": number % 200} for number in range(3000)]
    first, second = (set(subset_of(rows, 1500, seed)) for seed in (0, 1))
    half = set(split_of(rows, [0.5, 0.5], 0)[0])
    assert all(abs(len(first & other) - 750) < 60 for other in (second, half, set(range(1500))))
    assert abs(len(split_of(rows, [0.9, 0.1], 0, stratify="label")[1]) - 300) < 25


@pytest.mark.parametrize("stratify", [None, "label"])
def test_a_missing_record_changes_a_subset_and_a_split_at_their_edges_only(stratify):
    rows = [{"id": number, "label": int(number**0.5) // 2} for number in range(2000)]
    subset = set(subset_of(rows, 200, 0, stratify=stratify))
    validation = set(split_of(rows, [0.8, 0.2], 0, stratify=stratify)[1])
    for lost in sorted(subset)[::20]:
        rest = rows[:lost] + rows[lost + 1 :]
        assert len(subset - {lost} - set(subset_of(rest, 200, 0, stratify=stratify))) <= 1
        moved = validation ^ set(split_of(rest, [0.8, 0.2], 0, stratify=stratify)[1])
        assert len(moved - {lost}) <= (stratify is not None)


def test_published_subsets_never_change(reader):
    views = [
        reader,
        reader.subset(25, seed=1),
        reader.subset(25, seed=-1, by="video"),
        reader.subset(25, stratify="label"),
        reader.subset(50, by="video", stratify="label"),
        reader.split([0.8, 0.2], by="video")[1],
        reader.split([0.8, 0.2], stratify="label")[1],
    ]
    assert (
        reader.subset(count=5).ids()
        == MANUAL["subset_ids"](range(100, 160), 5, 0)
        == [101, 129, 131, 111, 122]
    )
    assert [view.digest() for view in views] == [
        "f9d2c9a190ae32cb",
        "486d9c2accca7e0c",
        "d5b0ce62437b7c9c",
        "8462690ee6adbe6c",
        "ce08ec2dded57527",
        "490b4c433232e2e5",
        "aa9d2843cd623122",
    ]
    assert [view.digest() for view in views] == [MANUAL["digest"](view.ids()) for view in views]


def test_order_codec_sharding_and_the_ids_type_change_nothing(reader, tmp_path):
    def chosen(reader):
        views = [
            reader.subset(30),
            reader.subset(30, by="video", stratify="label", captions=1),
            *reader.split([0.5, 0.5], by="video"),
            *reader.split([0.5, 0.5], stratify="label"),
        ]
        return [
            (view.digest(), [(str(record.image_id), len(record.captions)) for record in records])
            for view, records in zip(views, (view.records() for view in views), strict=True)
        ]

    def epoch(reader):
        return plain(Loader(CaptionDataset(reader.subset(30), crop=RandomResizedCrop(8)), 7))

    backwards = labelled()[::-1]
    shards = reader_of(backwards, tmp_path / "shards", shard_size=60_000)
    text = [(str(image_id), *rest) for image_id, *rest in backwards]
    assert shards.info["shards"] > 1
    assert chosen(shards) == chosen(reader_of(text, tmp_path / "raw.lmdb", codec="raw"))
    assert chosen(shards) == chosen(reader) and epoch(shards) == epoch(reader)


def test_a_subset_of_a_view_counts_that_views_records(reader):
    train = reader.split([0.75, 0.25], by="image_id")[0]
    assert train.subset(10).ids() == MANUAL["subset_ids"](train.ids(), int(len(train) / 10), 0)
    assert reader.subset(50).subset(50).ids() == reader.subset(25).ids()
    assert Counter(reader.repeat(3).subset(10).ids()) == dict.fromkeys(reader.subset(10).ids(), 3)
    assert reader.subset(20, by=lambda record: record.extra["video"]).ids() == (
        reader.subset(20, by="video").ids()
    )


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({}, ValueError, "a percentage, a count or"),
        ({"percentage": 5, "count": 5}, ValueError, "not both"),
        ({"percentage": 1}, ValueError, "leaves none of the 60"),
        ({"percentage": 101}, ValueError, "from 0 to 100"),
        ({"count": 0}, ValueError, "at least 1"),
        ({"count": 61}, ValueError, "count=61 is more than the 60 records .*labelled.lmdb"),
        ({"count": 0.5}, TypeError, "count must be an integer"),
        ({"captions": 0}, ValueError, "captions must be at least 1"),
        ({"count": 5, "by": "@position", "stratify": "label"}, ValueError, "cannot go by"),
        ({"count": 5, "by": ["video"]}, TypeError, "by must be"),
        ({"count": 5, "by": "vidoe"}, ValueError, r"no extra field 'vidoe' \(found: .*video"),
        ({"count": 5, "by": "captions"}, ValueError, "cannot be used for image_id 100"),
        ({"count": 5, "by": lambda record: 1 / 0}, ZeroDivisionError, "image_id 100"),
        ({"count": 2, "stratify": "label"}, ValueError, "leave a class empty.* 3 classes"),
    ],
)
def test_a_wrong_subset_is_refused_with_the_cause(reader, arguments, kind, message):
    with pytest.raises(kind, match=message):
        reader.subset(**arguments)


@pytest.mark.parametrize("extra", [{}, *({"label": one} for one in (None, "", math.nan, []))])
def test_a_record_without_a_class_is_named(tmp_path, extra):
    records = labelled(3)
    reader = reader_of([*records[:2], (*records[2][:3], extra)], tmp_path / "a.lmdb")
    for call in reader.subset, lambda size, **keys: reader.split([0.5, 0.5], **keys):
        with pytest.raises(ValueError, match=r"a\.lmdb: image_id 102 has .* stratify='label'"):
            call(100, stratify="label")


def test_classes_that_are_left_out_or_mixed_in_a_group_are_reported(reader, logs):
    reader.subset(50, by="video", stratify="label")
    assert logs == []
    reader.subset(
        count=3, stratify=lambda record: {100: "rare", 101: "odd"}.get(record.image_id, 0)
    )
    reader.subset(50, by="video", stratify="weight")
    assert "no record of" in logs[0] and ("'rare'" in logs[0] or "'odd'" in logs[0])
    assert "several classes" in logs[1]
    with pytest.raises(ValueError, match="A part of 1 record would leave a class empty"):
        reader.split([0.98, 0.02], stratify="label")


def test_percentage_and_a_plain_split_go_by_id_and_survive_a_repack(labelled_file, tmp_path):
    rows = [{"id": record[0]} for record in labelled()]
    repacked = reader_of(labelled()[::-1], tmp_path / "backwards.lmdb").lmdb_path
    for path in labelled_file, repacked:
        tenth = LmdbReader(path, percentage=10, subset_seed=3)
        assert tenth.ids() == MANUAL["subset_ids"](range(100, 160), 6, 3)
        parts = LmdbReader(path).split([0.8, 0.2], seed=3)
        assert [part.ids() for part in parts] == split_by_the_manual(rows, [0.8, 0.2], 3)


def test_a_split_by_counts_is_exact_by_the_rank_of_the_hash(reader):
    ranked = sorted(range(100, 160), key=lambda image_id: key_hash("split", 2, image_id))
    parts = reader.split([49, 0, 10, 1], seed=2)
    assert [part.ids() for part in parts] == [ranked[:49], [], ranked[49:59], ranked[59:]]


@pytest.mark.parametrize("by", [None, "image_id", "@position"])
def test_an_empty_part_is_refused(reader, by):
    with pytest.raises(ValueError, match="leaves a part empty, with 60 records"):
        reader.split([0.9999, 0.0001], by=by)


def test_a_split_that_chance_leaves_empty_names_the_counts_that_work(reader):
    with pytest.raises(ValueError, match=r"split\(\[9, 1\]\)"):
        for seed in range(20):
            reader[:10].split([0.9, 0.1], seed=seed)


def test_a_plain_split_of_a_part_divides_that_part():
    rows = [{"id": number} for number in range(3000)]
    with mock.patch("captiondb.reader.open_store", return_value=Table(rows)):
        train, _ = LmdbReader("table").split([0.75, 0.25])
    train, validation = train.filter(lambda record: True).split([0.5, 0.5])
    expected = split_by_the_manual(rows, [0.1875, 0.1875, 0.375, 0.25], 0)
    assert [part.ids() for part in (*train.split([0.5, 0.5]), validation)] == expected[:3]


def test_a_split_that_an_earlier_one_would_skew_is_refused(reader, tmp_path):
    half, _ = reader.split([0.5, 0.5], by="image_id")
    half.split([0.5, 0.5], by="image_id", seed=1)
    half.split([0.5, 0.5], stratify="label")
    reader.subset(50).split([0.5, 0.5], by="image_id")
    saved = reader_of(half, tmp_path / "half.lmdb")
    for part, by in (half, "image_id"), (saved, None):
        with pytest.raises(ValueError, match=r"earlier split with seed=0.*another seed"):
            part.split([0.3, 0.7], by=by)


def test_a_size_that_whole_groups_take_far_from_the_request_is_refused(reader):
    with pytest.raises(ValueError, match=r"11 records and not 3\. Ask for count=11"):
        reader.subset(count=3, by="label")
    assert len(reader.subset(count=11, by="label")) == 11


def test_a_percentage_of_any_numeric_type_gives_the_same_subset(reader):
    for percentage in 10.0, np.uint8(10), np.float16(10), Fraction(10):
        assert repr(reader.subset(percentage)) == repr(reader.subset(10))
