import os
import random
from collections import Counter

import numpy as np
import pytest
import torch
from loguru import logger
from torch.utils.data import DataLoader

import captiondb
from captiondb import CaptionDataset, LmdbReader, Resize
from tests.support import picture


def dataset_of(folder, captions, **options):
    path = folder / "captions.lmdb"
    captiondb.pack(
        [(i, picture(8, 8), texts) for i, texts in enumerate(captions)], path, overwrite=True
    )
    return CaptionDataset(LmdbReader(path, shuffle=False), crop=Resize(4), **options)


def over_epochs(dataset, count):
    for epoch in range(count):
        dataset.set_epoch(epoch)
        yield dataset[0]


def test_a_flip_swaps_whole_words_and_keeps_their_case(tmp_path):
    text = "Left of the bright RIGHT-hand leftover, upright; turn right. élefté left_x"
    swapped = "Right of the bright LEFT-hand leftover, upright; turn left. élefté left_x"
    assert dataset_of(tmp_path, [[text]], flip=1)[0]["caption"] == swapped
    assert dataset_of(tmp_path, [[text]], flip=1, caption="all")[0]["caption"] == [swapped]
    assert dataset_of(tmp_path, [[text]], flip=1, swap_left_right=False)[0]["caption"] == text
    assert dataset_of(tmp_path, [[text]], flip=0)[0]["caption"] == text


def test_the_caption_is_swapped_exactly_when_the_picture_is(tmp_path):
    upright = dataset_of(tmp_path, [["left"]])[0]["image"]
    samples = list(over_epochs(dataset_of(tmp_path, [["left"]], flip=0.25), 400))
    for sample in samples:
        assert sample["image"].equal(upright if sample["caption"] == "left" else upright.flip(2))
    assert 70 < sum(sample["caption"] == "right" for sample in samples) < 130


def test_every_caption_is_drawn_about_equally_or_else_the_first(tmp_path):
    drawn = Counter(s["caption"] for s in over_epochs(dataset_of(tmp_path, [list("abcde")]), 500))
    assert set(drawn) == set("abcde") and min(drawn.values()) > 70
    first = dataset_of(tmp_path, [list("abcde")], caption="first")
    assert {sample["caption"] for sample in over_epochs(first, 20)} == {"a"}


def test_dropout_empties_its_share_and_changes_nothing_else(tmp_path):
    kept = [s["caption"] for s in over_epochs(dataset_of(tmp_path, [list("abc")]), 400)]
    dataset = dataset_of(tmp_path, [list("abc")], caption_dropout=0.25)
    dropped = [sample["caption"] for sample in over_epochs(dataset, 400)]
    assert 70 < dropped.count("") < 130
    assert all(after in ("", before) for before, after in zip(kept, dropped, strict=True))


@pytest.mark.parametrize("workers", [0, 2])
def test_records_without_a_caption_give_an_empty_one_and_one_warning(tmp_path, workers):
    dataset = dataset_of(tmp_path, [[], ["a"], [], []])
    sink = logger.add(tmp_path / "log", buffering=1)
    for _ in range(2):
        batches = DataLoader(dataset, batch_size=4, num_workers=workers)
        assert [batch["caption"] for batch in batches] == [["", "a", "", ""]]
    logger.remove(sink)
    assert (tmp_path / "log").read_text().count("no caption") == 1


def test_all_captions_collate_to_a_list_of_lists(tmp_path):
    captions = [list("abcde"), list("abcdef"), []]
    dataset = dataset_of(tmp_path, captions, caption="all")
    for loader in (
        DataLoader(dataset, 3, collate_fn=dataset.collate),
        captiondb.Loader(dataset, 3),
    ):
        assert [batch["caption"] for batch in loader] == [captions]


def test_each_view_has_its_own_chance_of_a_flip_and_the_caption_follows_the_first(tmp_path):
    upright = dataset_of(tmp_path, [["left"]])
    views = {"image": Resize(4), "other": Resize(4)}
    sample = CaptionDataset(upright.reader, crop=views, flip={"other": 1})[0]
    assert sample["image"].equal(upright[0]["image"]) and sample["caption"] == "left"
    assert sample["other"].equal(upright[0]["image"].flip(2))
    with pytest.raises(ValueError, match="image, other, not 'third'"):
        CaptionDataset(upright.reader, crop=views, flip={"third": 1})


def test_caption_transform_comes_after_the_swap_and_before_dropout(tmp_path):
    options = {"flip": 1, "caption_transform": lambda text, rng: f"left: {text}"}
    dataset = dataset_of(tmp_path, [["left"]], caption_dropout=0.5, **options)
    assert {sample["caption"] for sample in over_epochs(dataset, 30)} == {"left: right", ""}
    dataset = dataset_of(tmp_path, [["a", "b"]], caption="all", **options)
    assert dataset[0]["caption"] == ["left: a", "left: b"]


def test_caption_transform_has_random_numbers_of_the_samples_own_and_needs_no_process(tmp_path):
    def transform(text, rng):
        return f"{rng.random()} {os.getpid()}"

    dataset = dataset_of(tmp_path, [["a"]] * 6, caption_transform=transform)
    loader = captiondb.Loader(dataset, 4, num_workers=2)
    texts = [text for _ in range(2) for batch in loader for text in batch["caption"]]
    dataset.set_epoch(1)
    assert len(set(texts)) == 12 and texts[6:] == [dataset[i]["caption"] for i in range(6)]


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_a_caption_transform_that_draws_from_a_global_generator_is_refused(tmp_path, draw):
    with pytest.raises(ValueError, match="Draw from its second argument"):
        dataset_of(tmp_path, [["a"]], caption_transform=lambda text, rng: f"{text} {draw()}")


def test_a_caption_transform_may_know_only_its_own_captions(tmp_path):
    dataset = dataset_of(tmp_path, [["a"]], caption_transform=lambda text, rng: {"a": "b"}[text])
    assert dataset[0]["caption"] == "b"


def test_a_caption_transform_that_returns_no_text_is_named_with_the_record(tmp_path):
    with pytest.raises(TypeError, match=r"caption_transform must return a str.*image_id 0"):
        dataset_of(tmp_path, [["a"]], caption_transform=lambda text, rng: None)[0]
