import json
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import captiondb
from captiondb import CaptionDBError
from captiondb.audit.statistics import distribution, statistics
from captiondb.store.read.opening import open_store
from tests.audit.datasets import damaged, packed, virtex
from tests.pipeline.test_tokens import hugging_face
from tests.support import image_bytes, make_records, picture, pillow_pixels


def check_spread(spread, values, tolerance=1e-9):
    expected = [function(values) for function in (np.min, np.median, np.mean, np.max)]
    found = [spread[name] for name in ("min", "median", "mean", "max")]
    assert found == pytest.approx(expected, abs=tolerance)
    assert sum(each["count"] for each in spread["histogram"]) == len(values)


def check_pixels(found, images):
    values = np.concatenate([pillow_pixels(image).reshape(-1, 3) for image in images]).T
    for name, function in ("mean", np.mean), ("std", np.std):
        assert found[name] == pytest.approx([function(one / 255) for one in values], rel=1e-12)


def test_cocos_figures_are_those_of_its_annotations_and_pillows_pixels(coco_file, data):
    content = json.loads((data / "coco/annotations/captions_train2017.json").read_text())
    texts, images = [note["caption"] for note in content["annotations"]], content["images"]
    found = statistics(open_store(coco_file), pixels=True)
    assert (found["count"], found["captions"]["count"], found["codecs"]) == (50, 250, {"jpeg": 50})
    check_spread(found["captions_per_image"], [5] * 50)
    check_spread(found["caption_characters"], [len(text) for text in texts])
    check_spread(found["caption_words"], [len(text.split()) for text in texts])
    for side in "width", "height":
        check_spread(found[side], [image[side] for image in images])
    check_spread(found["aspect_ratio"], [i["width"] / i["height"] for i in images], 0.0005)
    check_pixels(found["pixels"], [data / "coco/train2017" / i["file_name"] for i in images])


@given(st.lists(st.integers(0, 30) | st.integers(0, 10**7), min_size=1), st.integers(1, 300))
def test_a_histograms_bins_are_few_adjacent_and_hold_their_values(values, times):
    values += values[:1] * times
    spread = distribution(Counter(values))
    check_spread(spread, values, 1e-6)
    bins = spread["histogram"]
    assert len(bins) <= 12
    assert [each["low"] for each in bins] == [min(values), *(b["high"] + 1 for b in bins[:-1])]
    for each in bins:
        assert each["count"] == sum(each["low"] <= value <= each["high"] for value in values)


def test_one_huge_value_does_not_flatten_the_histogram():
    bins = distribution(Counter([*range(10)] * 100 + [10**6]))["histogram"]
    assert [each["count"] for each in bins] == [100] * 9 + [101]


def test_empty_and_repeated_captions_are_counted_across_the_whole_file(tmp_path):
    captions = [[f"caption {i}"] for i in range(2500)]
    captions[:4] = [["", " \n", "猫"], [], ["twice", "twice", "Twice"], ["half \ud83d"]]
    captions[1100], captions[1200], captions[2499] = ["猫", ""], ["late"] * 3, ["猫", "late"]
    dot = image_bytes(picture(1, 1), "BMP")
    with captiondb.LmdbWriter(tmp_path / "a.lmdb") as writer:
        for number, texts in enumerate(captions):
            writer.add(number, dot, texts)
    found = statistics(open_store(tmp_path / "a.lmdb"))
    assert found["uncaptioned"] == 1
    assert found["captions"] == {
        "count": sum(map(len, captions)),
        "empty": 3,
        "repeated": 6,
        "repeated_within_image": 3,
        "most_repeated": [
            {"caption": "late", "count": 4},
            {"caption": "猫", "count": 3},
            {"caption": "twice", "count": 2},
        ],
    }


def test_sizes_are_upright_and_every_codec_is_counted(tmp_path):
    wide = picture(20, 50)
    images = [image_bytes(wide, orientation=6), image_bytes(wide[..., 0]), image_bytes(wide, "PNG")]
    found = statistics(packed(tmp_path / "a.lmdb", dict(enumerate(images))), pixels=True)
    assert found["codecs"] == {"jpeg": 2, "png-tiles": 1}
    check_spread(found["aspect_ratio"], [0.4, 2.5, 2.5])
    check_pixels(found["pixels"], images)


def test_a_virtex_file_gives_the_same_figures(small_file, tmp_path):
    old = statistics(virtex(tmp_path / "old.lmdb", make_records(40)), pixels=True)
    new = statistics(open_store(small_file), pixels=True)
    assert old == new | {"file": old["file"], "codecs": {"raw": 40}}


def test_an_empty_dataset_has_no_figures(tmp_path):
    captiondb.LmdbWriter(tmp_path / "a.lmdb").close()
    found = statistics(open_store(tmp_path / "a.lmdb"), pixels=True)
    assert (found["count"], found["width"], found["pixels"]) == (0, None, None)


def test_damaged_records_are_listed_and_left_out(tmp_path):
    records, done = make_records(9), []
    store = damaged(tmp_path / "a.lmdb", records, records[2][1][-200:], b"picture 106, caption 0")
    assert [each["position"] for each in statistics(store)["damaged"]] == [6]
    found = statistics(store, pixels=True, progress=done.append)
    assert [(each["position"], each["image_id"]) for each in found["damaged"]] == [
        (2, 102),
        (6, None),
    ]
    valid = [record for record in records if record[0] not in (102, 106)]
    assert found["count"] == sum(done) == 9
    assert found["captions"]["count"] == sum(len(record[2]) for record in valid)
    check_pixels(found["pixels"], [record[1] for record in valid])


@pytest.fixture(scope="module")
def cats(tmp_path_factory):
    """Captions of 0 to 9 words, and one of 600. Each word is one token."""
    texts = [" ".join(["cat"] * count) for count in [*range(10), 600]]
    path = tmp_path_factory.mktemp("cats") / "cats.lmdb"
    with captiondb.LmdbWriter(path) as writer:
        writer.add(1, picture(8, 8), texts)
    return open_store(path)


@pytest.mark.integration
def test_special_tokens_count_towards_the_cut(cats, tmp_path):
    name = "google-bert/bert-base-uncased"
    hugging_face(name).save_pretrained(tmp_path)
    tokens = statistics(cats, tokenizer=name, max_length=8)["tokens"]
    assert (tokens["cut"], tokens["cut_share"]) == (4, 4 / 11)  # [CLS] and [SEP] leave six.
    check_spread(tokens["lengths"], [*range(2, 12), 602])
    tokens = statistics(cats, tokenizer=str(tmp_path))["tokens"]
    assert (tokens["max_length"], tokens["cut"]) == (512, 1)


@pytest.mark.integration
def test_a_tokenizer_with_no_length_asks_for_one(cats, tmp_path):
    hugging_face("google-bert/bert-base-uncased", model_max_length=10**30).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Give --max-length"):
        statistics(cats, tokenizer=str(tmp_path))


@pytest.mark.parametrize(
    ("config", "cause"),
    [(None, "is not a folder"), ("{", "cannot be loaded"), ('{"model_type": "bert"}', "")],
)
@pytest.mark.integration
def test_a_folder_with_no_tokenizer_is_a_one_line_error(cats, tmp_path, config, cause):
    pytest.importorskip("transformers")
    folder = tmp_path / "model"
    if config:
        folder.mkdir()
        (folder / "config.json").write_text(config)
    with pytest.raises(CaptionDBError, match=rf"\AThe tokenizer {folder} {cause}.*wrote\.\Z"):
        statistics(cats, tokenizer=str(folder), max_length=8)


def test_a_missing_library_gives_the_install_command(cats, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(CaptionDBError, match=r"transformers is needed.*pip install"):
        statistics(cats, tokenizer="any")
