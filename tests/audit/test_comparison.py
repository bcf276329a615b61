import json
from collections import Counter

import pytest

from captiondb.audit.comparison import compare
from captiondb.cli import app
from tests.audit.datasets import damaged, packed
from tests.support import image_bytes, labelled, picture

IMAGE = image_bytes(picture(8, 8))


def with_values(path, values):
    """`values` has each id's field "x"."""
    return packed(path, [(i, IMAGE, ["a"], {"x": value}) for i, value in values.items()])


def test_shares_absent_classes_and_ids_outside_the_whole(tmp_path):
    whole = with_values(tmp_path / "whole", dict(enumerate([17, 17.0, "17", "b", "c", None])))
    part = with_values(tmp_path / "part", {"0": 17, "3": "b", "8": "b", "9": "new"})
    found = compare(part, whole, ["x"])
    counts = [(c["value"], c["count"], c["whole_count"]) for c in found["keys"]["x"]["classes"]]
    assert counts == [("17", 1, 3), (None, 0, 1), ("b", 2, 1), ("c", 0, 1), ("new", 1, 0)]
    assert (found["outside"], found["keys"]["x"]["absent"]) == (2, 2)
    assert found["keys"]["x"]["distance"] == pytest.approx((2 / 4 - 1 / 6) + 1 / 4)


def test_a_measurement_is_compared_in_tenths_of_the_whole(tmp_path):
    whole = with_values(tmp_path / "whole", {i: i / 4 for i in range(40)})
    part = with_values(tmp_path / "part", {0: -1, 4: 1.0, 7: 1.75, 39: 9.75, 20: None})
    classes = compare(part, whole, ["x"])["keys"]["x"]["classes"]
    assert [one["value"] for one in classes] == [*(f"from {n}.0" for n in range(10)), None]
    assert [one["whole_count"] for one in classes] == [4] * 10 + [0]
    assert [one["count"] for one in classes] == [1, 2, 0, 0, 0, 0, 0, 0, 0, 1, 1]


def test_a_damaged_record_is_left_out_and_a_wrong_key_is_named(tmp_path):
    store = damaged(tmp_path / "a", labelled(4), b"picture 100, caption 0")
    classes = compare(store, store, ["image_id"])["keys"]["image_id"]["classes"]
    assert [one["value"] for one in classes] == ["101", "102", "103"]
    with pytest.raises(ValueError, match=r"no extra field 'lable'.*label"):
        compare(store, store, ["lable"])
    with pytest.raises(ValueError, match="--by captions cannot be used for image_id 101"):
        compare(store, store, ["captions"])


def test_the_command_sets_a_subset_beside_the_whole(tmp_path, labelled_file, capsys):
    def stats(*flags):
        app(["stats", str(tmp_path / "part"), *flags], standalone_mode=False)
        return capsys.readouterr().out

    records = [(*labelled(1)[0][:3], {"label": "\x1b[2J"}), *labelled(12)[1:]]
    packed(tmp_path / "part", records)
    flags = "--against", str(labelled_file), "--by", "label", "--by", "video"
    found, text = json.loads(stats(*flags, "--json")), stats(*flags)
    assert (found["count"], found["comparison"]["whole"]["count"]) == (12, 60)
    classes = found["comparison"]["keys"]["label"]["classes"]
    for column, source in ("count", records), ("whole_count", labelled()):
        expected = Counter(extra["label"] for *_, extra in source)
        assert Counter({one["value"]: one[column] for one in classes}) == expected
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "Captions per image 2 2" in lines and r"'\x1b[2J' 1 (8.3%) 0 (0.0%)" in lines
    with pytest.raises(ValueError, match="--against"):
        stats("--by", "label")
