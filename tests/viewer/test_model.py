"""'As the model sees it', against what a model is really given."""

import json
import re
from urllib.parse import urlencode

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDataset, LmdbReader, RandomResizedCrop
from captiondb.pipeline import crops
from captiondb.store.read.opening import open_store
from captiondb.viewer.model import EpochPreview, Subsets
from captiondb.viewer.settings import BadSettings
from tests.support import picture
from tests.viewer.support import ask, fetch, pixels_of

SETTINGS = {
    "crop": "RandomResizedCrop", "size": 32, "flip": 0.5, "seed": 0, "epoch": 0,
    "percentage": 100, "subset_seed": 0, "shuffle": "true",
}  # fmt: skip


@pytest.mark.parametrize(
    ("changes", "crop"),
    [
        ({}, RandomResizedCrop(32)),
        ({"seed": 2**64 - 1, "epoch": 3, "scale": "0.5, 1"}, RandomResizedCrop(32, (0.5, 1))),
        ({"percentage": 12.5, "subset_seed": -4, "size": "24x40"}, RandomResizedCrop((24, 40))),
        ({"crop": "RandomCrop", "resize": 48, "shuffle": "false"}, captiondb.RandomCrop(32, 48)),
        ({"crop": "CenterCrop", "flip": 0, "epoch": -1}, captiondb.CenterCrop(32)),
        ({"crop": "Resize", "flip": 1, "percentage": 10}, captiondb.Resize(32)),
        ({"crop": "AspectBuckets", "size": 192}, captiondb.AspectBuckets(192)),
        ({"size": "(24, 40)", "ratio": "1,2"}, RandomResizedCrop((24, 40), ratio=(1, 2))),
        (
            {"crop": "ResizeAndPad", "size": "24x40", "fill": "9,8,7", "interpolation": "lanczos"},
            captiondb.ResizeAndPad((24, 40), (9, 8, 7), interpolation="lanczos"),
        ),
        (
            {"crop": "AspectBuckets", "step": 8, "center": "true", "max_side": 24, "min_side": 16},
            captiondb.AspectBuckets(32, 8, center=True, min_side=16, max_side=24),
        ),
    ],
)
def test_samples_and_the_code_shown_equal_caption_datasets(demo, demo_file, changes, crop):
    given = SETTINGS | changes
    seeds = {name: given[name] for name in ("seed", "subset_seed")}
    reader = LmdbReader(demo_file, given["shuffle"] == "true", given["percentage"], **seeds)
    dataset = CaptionDataset(reader, crop=crop, flip=given["flip"], include="flipped")
    dataset.set_epoch(given["epoch"])
    epoch = ask(demo, "epoch", **given)
    exec(epoch["code"], names := {})
    shown = ask(demo, "samples", start=2, stop=20, **given)

    assert epoch["count"] == len(reader)
    assert [sample["index"] for sample in shown] == list(range(2, min(20, len(reader))))
    for sample in shown:
        for due in (dataset[sample["index"]], names["dataset"][sample["index"]]):
            assert (sample["id"], sample["caption"]) == (str(due["image_id"]), [due["caption"]])
            assert np.array_equal(pixels_of(sample["picture"]), due["image"].permute(1, 2, 0))
        assert sample["flipped"] == dataset[sample["index"]]["flipped"]


@pytest.mark.parametrize("form", ["{}", "[{}]", "{},"])
def test_steps_give_caption_datasets_pixels_and_so_does_the_code(demo, demo_file, form):
    typed = (
        "ColorJitter(0.4, hue=(-0.1, 0.2), p=0.8), RandomGrayscale(0.3), GaussianBlur(), "
        "RandomSolarize(), RandAugment(ops=['Rotate', 'Equalize']), GaussianBlur()"
    )
    steps = eval(typed, {name: getattr(captiondb, name) for name in re.findall(r"(\w+)\(", typed)})
    own = CaptionDataset(LmdbReader(demo_file), crop=RandomResizedCrop(32), flip=0.5, augment=steps)
    own.set_epoch(0)
    given = SETTINGS | {"augment": form.format(typed)}
    exec(ask(demo, "epoch", **given)["code"], names := {})
    for index, sample in enumerate(ask(demo, "samples", start=0, stop=8, **given)):
        for due in (own[index], names["dataset"][index]):
            assert np.array_equal(pixels_of(sample["picture"]), due["image"].permute(1, 2, 0))


@pytest.mark.parametrize(
    ("changes", "arguments"),
    [
        ({"percentage": 10, "by": "image_id"}, {"percentage": 10}),
        ({"count": 9, "captions": 1, "by": ""}, {"count": 9, "captions": 1}),
        ({"percentage": 20, "by": "video"}, {"percentage": 20, "by": "video"}),
        ({"count": 12, "stratify": "label"}, {"count": 12, "stratify": "label"}),
    ],
)
def test_a_subset_by_key_shows_the_readers_samples_and_digest(
    serve, labelled_file, changes, arguments
):
    given = SETTINGS | {"subset_seed": 3} | changes
    subset = LmdbReader(labelled_file).subset(seed=3, **arguments)
    url = serve(labelled_file)
    epoch, shown = ask(url, "epoch", **given), ask(url, "samples", start=0, stop=24, **given)
    exec(epoch["code"], names := {})
    assert (epoch["count"], epoch["digest"]) == (len(subset), subset.digest())
    for dataset in CaptionDataset(subset, crop=RandomResizedCrop(32), flip=0.5), names["dataset"]:
        dataset.set_epoch(0)
        for sample, due in zip(shown, dataset, strict=True):
            assert (sample["id"], sample["caption"]) == (str(due["image_id"]), [due["caption"]])
            assert np.array_equal(pixels_of(sample["picture"]), due["image"].permute(1, 2, 0))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("size=0", "size must be at least 1"),
        ("size=99999", "size must be at most"),
        ("size=1x2x3", "such as 224x320, not '1x2x3'"),
        ("crop=Whole", "crop must be one of"),
        ("crop=AspectBuckets&size=64x64", "one number"),
        ("scale=1", "scale must be two numbers"),
        ("size=224x", "such as 224x320, not '224x'"),
        ("scale=20,100", "share of the area, from 0 to 1"),
        ("scale=1,0.2", "smaller number first: 0.2,1"),
        ("scale=a,1", "each end of scale must be a number"),
        ("ratio=0,1", "ratio must be above 0"),
        ("crop=CenterCrop&resize=8", "resize must be at least 32"),
        ("crop=ResizeAndPad&fill=1,2", "fill must be a number or"),
        ("crop=AspectBuckets&size=128&min_side=512", "min_side must be at most"),
        ("interpolation=cubic", "interpolation must be one of"),
        ("augment=ColorJitter(", "steps with commas between"),
        ("augment=ColorJitter", "its name and brackets"),
        ("augment=Blur()", "a step must be one of ColorJitter, "),
        ("augment=ColorJitter(hue=2)", "ColorJitter: hue must be from 0 to 0.5"),
        ("augment=ColorJitter(hu=2)", "ColorJitter: got an unexpected keyword argument 'hu'"),
        ("augment=ColorJitter(p=1,p=0)", "twice"),
        ("augment=ColorJitter(abs(1))", "plain values"),
        ("percentage=50&count=3", "Clear one of the two"),
        ("flip=nan", "flip must be from 0 to 1"),
        ("percentage=0.1", "leaves none"),
        ("count=1000", "count must be at most 130"),
        ("by=vidoe", "by must be one of image_id, "),
        ("captions=one", "captions must be a whole number"),
        ("seed=1.5", "seed must be a whole number"),
        (f"epoch={2**64}", "epoch must be at most"),
        ("shuffle=maybe", "shuffle must be one of"),
    ],
)
def test_a_bad_setting_is_named(demo, query, message):
    changes = dict(pair.split("=", 1) for pair in query.split("&"))
    status, _, body = fetch(f"{demo}api/epoch?{urlencode(SETTINGS | changes)}")
    [(name, problem)] = json.loads(body)["problems"].items()
    assert (status, name) == (400, [*changes][-1]) and message in problem


@pytest.mark.parametrize(
    ("query", "wrong"),
    [
        ("by=some&stratify=label&percentage=50", "by"),
        ("by=video&stratify=some&percentage=50", "stratify"),
        ("by=some&stratify=some&captions=1", "by stratify"),
        ("by=some&captions=1&flip=2", "by flip"),
        ("by=some&percentage=x", "by percentage"),
        ("by=nope&count=999&subset_seed=x", "by count subset_seed"),
        ("stratify=video&count=2&captions=1", "stratify"),
        ("by=label&count=1&stratify=label", "by stratify"),
        ("crop=AspectBuckets&size=128&step=256", "step"),
        ("crop=AspectBuckets&size=32&step=x&max_side=16", "step"),
        ("crop=AspectBuckets&size=32&interpolation=x", "interpolation size"),
        ("crop=AspectBuckets&size=x&step=16&max_side=8", "max_side size"),
        ("crop=AspectBuckets&size=8x8&min_side=512&interpolation=x", "interpolation size"),
        ("crop=ResizeAndPad&size=x&fill=300", "fill size"),
        ("crop=CenterCrop&size=x&resize=8", "size"),
        ("crop=Nope&scale=9&size=0", "crop scale size"),
    ],
)
def test_every_wrong_value_is_marked_at_once_and_no_other(grouped, query, wrong):
    changes = dict(pair.split("=", 1) for pair in query.split("&"))
    with pytest.raises(BadSettings) as raised:
        EpochPreview(grouped, {name: str(value) for name, value in (SETTINGS | changes).items()})
    assert sorted(raised.value.problems) == wrong.split()


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    extras = [{"label": i % 2, "video": i // 2} | ({"some": i} if i else {}) for i in range(12)]
    path = tmp_path_factory.mktemp("grouped") / "a.lmdb"
    captiondb.pack([(i, picture(8, 8), ["x"], extra) for i, extra in enumerate(extras)], path)
    return Subsets(open_store(path))


def test_a_bug_is_not_shown_as_a_bad_setting(demo, monkeypatch, logs):
    monkeypatch.setattr(EpochPreview, "__init__", lambda *arguments: int("a bug"))
    status, _, body = fetch(f"{demo}api/epoch")
    assert status == 500 and body.decode().startswith("The viewer failed: ValueError")
    assert any("a bug" in message for message in logs)


def test_a_new_crop_is_offered_and_shown(demo, monkeypatch):
    class Squash(crops.Resize):
        pass

    public = {name for name in captiondb.__all__ if hasattr(crops, name)}
    assert ask(demo, "dataset")["crops"].keys() == public
    monkeypatch.setattr(crops, "Squash", Squash, raising=False)
    assert "Squash" in ask(demo, "dataset")["crops"]
    [sample] = ask(demo, "samples", start=0, stop=1, **SETTINGS | {"crop": "Squash"})
    assert pixels_of(sample["picture"]).shape == (32, 32, 3)
