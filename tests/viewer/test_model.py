"""'As the model sees it', against what a model is really given."""

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDataset, LmdbReader, RandomResizedCrop
from captiondb.augment import crops
from captiondb.viewer.model import EpochPreview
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
        ("size=1x2x3", "size must be a number or"),
        ("crop=Whole", "crop must be one of"),
        ("crop=AspectBuckets&size=64x64", "one number"),
        ("scale=1", "scale must be two numbers"),
        ("flip=nan", "flip must be from 0 to 1"),
        ("percentage=0.1", "leaves none"),
        ("count=1000", "count=1000 is more than"),
        ("by=vidoe", "no extra field 'vidoe'"),
        ("captions=one", "captions must be a whole number"),
        ("seed=1.5", "seed must be a whole number"),
        (f"epoch={2**64}", "epoch must be at most"),
        ("shuffle=maybe", "shuffle must be one of"),
    ],
)
def test_a_bad_setting_is_named(demo, query, message):
    usual = "&".join(f"{name}={value}" for name, value in SETTINGS.items())
    status, _, body = fetch(f"{demo}api/epoch?{usual}&{query}")
    assert status == 400 and message in body.decode()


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
