"""Real tokenizers. Hugging Face's are downloaded by name; OpenCLIP's comes with its package."""

import threading
from itertools import pairwise

import pytest
import torch
from torch.utils.data import DataLoader

import captiondb
from captiondb import CaptionDataset, LmdbReader, Loader, Resize
from tests.support import picture

CAPTIONS = ["A cat!", "Wow !!! look ! a dog", "", "a very " * 60 + "long caption"]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "tokens.lmdb"
    captiondb.pack([(i, picture(8, 8), [text]) for i, text in enumerate(CAPTIONS)], path)
    return LmdbReader(path, shuffle=False)


def hugging_face(name, **options):
    transformers = pytest.importorskip("transformers")
    try:
        return transformers.AutoTokenizer.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def batch_of(reader, **options):
    dataset = CaptionDataset(reader, crop=Resize(4), **options)
    (batch,) = Loader(dataset, 4, num_workers=2)
    (stock,) = DataLoader(dataset, 4, collate_fn=dataset.collate)
    for name in ("input_ids", "attention_mask"):
        torch.testing.assert_close(batch[name], stock[name])
    return batch


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small"]
)
@pytest.mark.integration
def test_hugging_face_tokenizers_give_what_they_give_alone(reader, name):
    tokenizer = hugging_face(name)
    batch = batch_of(reader, tokenizer=tokenizer, max_length=16)
    expected = tokenizer(CAPTIONS, padding="max_length", truncation=True, max_length=16)
    assert batch["input_ids"].tolist() == expected["input_ids"]
    assert batch["attention_mask"].tolist() == expected["attention_mask"]
    assert batch["input_ids"][3, -1] in (tokenizer.sep_token_id, tokenizer.eos_token_id)


@pytest.mark.integration
def test_gpt2_pads_with_its_end_token_on_its_own_side(reader):
    tokenizer = hugging_face("openai-community/gpt2", padding_side="left")
    batch = batch_of(reader, tokenizer=tokenizer, max_length=12)
    tokenizer.pad_token = tokenizer.eos_token
    expected = tokenizer(CAPTIONS, padding="max_length", truncation=True, max_length=12)
    assert batch["input_ids"].tolist() == expected["input_ids"]
    assert batch["attention_mask"].tolist() == expected["attention_mask"]


@pytest.mark.parametrize("length", [None, 10, 100])
@pytest.mark.integration
def test_openclips_tokenizer_is_masked_up_to_its_end_token(reader, length):
    tokenizer = pytest.importorskip("open_clip").get_tokenizer("ViT-B-32")
    batch = batch_of(reader, tokenizer=tokenizer, max_length=length)
    expected = tokenizer(CAPTIONS, context_length=length or 77)
    assert batch["input_ids"].equal(expected)
    ends = expected.argmax(dim=1, keepdim=True)  # as CLIP itself finds the end token
    assert batch["attention_mask"].equal((torch.arange(expected.shape[1]) <= ends).long())


def spell(text):
    return [*text.encode(), 999]


def test_a_plain_function_is_padded_and_keeps_its_end_token(reader):
    batch = batch_of(reader, tokenizer=spell, max_length=8, pad_id=-1)
    assert batch["input_ids"][0].tolist() == [*b"A cat!", 999, -1]
    assert batch["attention_mask"][0].tolist() == [1] * 7 + [0]
    assert batch["input_ids"][3].tolist() == [*b"a very ", 999]


def test_the_tokenizer_runs_after_process(reader):
    options = {"tokenizer": spell, "max_length": 3, "pad_id": 0}
    batch = batch_of(reader, process=lambda sample, rng: sample | {"caption": "x"}, **options)
    assert batch["input_ids"].tolist() == [[ord("x"), 999, 0]] * 4


def test_all_captions_are_tokenized_as_a_tensor_for_each_record(reader):
    batch = batch_of(reader, caption="all", tokenizer=spell, max_length=8, pad_id=0)
    assert [ids.shape for ids in batch["input_ids"]] == [(1, 8)] * 4


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"tokenizer": spell, "max_length": 8}, "pad_id"),
        ({"tokenizer": spell, "pad_id": 0}, "max_length"),
        ({"max_length": 8}, "tokenizer"),
    ],
)
def test_what_is_missing_is_named(reader, options, cure):
    with pytest.raises(ValueError, match=cure):
        CaptionDataset(reader, **options)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("hooks", [{}, {"process": lambda sample, rng: sample}])
@pytest.mark.integration
def test_padding_to_the_longest_is_hugging_faces(reader, side, hooks):
    tokenizer = hugging_face("google-bert/bert-base-uncased", padding_side=side)
    batch = batch_of(reader, tokenizer=tokenizer, padding="longest", **hooks)
    expected = tokenizer(CAPTIONS, padding="longest")
    assert batch["input_ids"].tolist() == expected["input_ids"]
    assert batch["attention_mask"].tolist() == expected["attention_mask"]


class Overriding(CaptionDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize("kind", [CaptionDataset, Overriding])
@pytest.mark.parametrize("hooks", [{}, {"process": lambda sample, rng: sample}])
def test_each_batch_is_as_long_as_its_longest_caption(reader, kind, hooks):
    options = {"tokenizer": spell, "pad_id": -1, "padding": "longest"} | hooks
    dataset = kind(reader, crop=Resize(4), max_length=30, **options)
    first = [[*b"A cat!", 999] + [-1] * 14, [*CAPTIONS[1].encode(), 999]]
    second = [[999] + [-1] * 29, [*CAPTIONS[3].encode()[:29], 999]]
    by_hand = [dataset.collate([dataset[i], dataset[i + 1]]) for i in (0, 2)]
    for batches in (list(Loader(dataset, 2, num_workers=0)), list(DataLoader(dataset, 2)), by_hand):
        assert [batch["input_ids"].tolist() for batch in batches] == [first, second]
        assert all(b["attention_mask"].equal((b["input_ids"] >= 0).long()) for b in batches)
    assert len(kind(reader, **options)[3]["input_ids"]) == len(CAPTIONS[3]) + 1


@pytest.mark.integration
def test_past_a_limit_of_512_the_default_is_the_longest(reader):
    tokenizer = hugging_face("openai-community/gpt2")
    longest = max(map(len, tokenizer(CAPTIONS)["input_ids"]))
    for options, length in [
        ({}, longest),
        ({"padding": "max_length"}, 1024),
        ({"max_length": 600}, 600),
        ({"tokenizer": hugging_face("google-bert/bert-base-uncased")}, 512),
    ]:
        assert (
            batch_of(reader, **{"tokenizer": tokenizer} | options)["input_ids"].shape[1] == length
        )


@pytest.mark.integration
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_loops_own_calls_of_the_tokenizer_cut_no_caption(reader, is_wrapped):
    tokenizer = hugging_face("google-bert/bert-base-uncased")
    expected = len(tokenizer(CAPTIONS[3])["input_ids"])
    given = (lambda text: tokenizer(text)["input_ids"]) if is_wrapped else tokenizer
    dataset = CaptionDataset(reader[3:], crop=Resize(4), tokenizer=given, max_length=200, pad_id=0)
    lengths = set()
    for batch in Loader(dataset, 4, steps=400, num_workers=2):
        lengths |= set(batch["attention_mask"].sum(1).tolist())
        for _ in range(3):
            tokenizer(CAPTIONS, truncation=True, max_length=4)
    assert lengths == {expected}


def test_a_plain_function_runs_on_the_loops_own_thread(reader):
    threads = set()

    def noting(text):
        threads.add(threading.current_thread())
        return spell(text)

    batch_of(reader, tokenizer=noting, max_length=8, pad_id=0)
    assert threads == {threading.current_thread()}


@pytest.mark.integration
def test_each_loop_sees_what_was_changed_in_the_tokenizer_before_it(reader):
    tokenizer = hugging_face("google-bert/bert-base-uncased")
    loader, results = Loader(CaptionDataset(reader, tokenizer=tokenizer, padding="longest"), 1), []
    for change in (
        lambda: None,
        lambda: tokenizer.add_special_tokens({"additional_special_tokens": ["at"]}),
        lambda: setattr(tokenizer, "split_special_tokens", True),
        lambda: tokenizer.add_tokens(["A cat"]),
    ):
        change()
        results.append(next(iter(loader))["input_ids"][0].tolist())
        assert results[-1] == tokenizer(CAPTIONS[0])["input_ids"]
    assert all(one != other for one, other in pairwise(results))
