"""`Loader(dataset, max_tokens=N)`."""

from collections import Counter
from itertools import islice

import pytest
import torch
import torch.distributed as dist

import captiondb
from captiondb import CaptionDataset, ChatDataset, LmdbReader, Loader, Mix
from tests.training.chat_models import (
    COMPILED,
    UNKNOWN,
    mixed_lengths,
    model_of,
    new_processor,
    own_cache,  # noqa: F401
    processed,
    processor_of,
    says,
    write,
)
from tests.training.gloo import on_ranks

pytestmark = pytest.mark.integration

COUNT, BUDGET = 120, 700
CHATS = mixed_lengths(COUNT)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    path = tmp_path_factory.mktemp("budget") / "chat.lmdb"
    pictures = write(path, CHATS)
    return LmdbReader(path), pictures


def dataset_of(reader, name="qwen", **options):
    return ChatDataset(reader, processor_of(name), include=["image_id", "valid"], **options)


@pytest.fixture(scope="module")
def dataset(packed):
    return dataset_of(packed[0][:45])


def ids_of(batches):
    return [batch["image_id"][batch["valid"]].tolist() for batch in batches]


def in_step(dataset, ranks, state=None, steps=None, **options):
    """The batches of all ranks in their order, without those that pad, and the state after them."""
    options = {"max_tokens": BUDGET, "world_size": ranks, "num_workers": 0, **options}
    loaders = [Loader(dataset, rank=rank, **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    each = [ids_of(islice(loader, steps)) for loader in loaders]
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    return [ids for step in zip(*each, strict=True) for ids in step if ids], loaders[0].state_dict()


@pytest.mark.parametrize("budget", [BUDGET, 16_384])
def test_batches_keep_to_the_budget_with_little_padding(budget, packed):
    loader = Loader(dataset_of(packed[0]), max_tokens=budget)
    epochs = [list(loader), list(loader)]
    for batches in epochs:
        assert len(batches) == len(loader) < COUNT / 3
        assert sorted(sum(ids_of(batches), [])) == list(range(COUNT))  # noqa: RUF017
        masks = [batch["attention_mask"] for batch in batches]
        assert max(mask.numel() for mask in masks) <= budget
        assert sum(mask.sum() for mask in masks) > 0.95 * sum(mask.numel() for mask in masks)
    if budget == BUDGET:  # Otherwise so few samples leave no choice of neighbours.
        assert {*map(frozenset, ids_of(epochs[0]))} != {*map(frozenset, ids_of(epochs[1]))}
    widths = [batch["input_ids"].shape[1] for batch in epochs[0]]
    assert widths not in (sorted(widths), sorted(widths, reverse=True))


@pytest.mark.parametrize("name", COMPILED + UNKNOWN)
def test_a_sample_that_cannot_fit_is_named_at_the_start(name, packed):
    reader, pictures = packed[0][:6], packed[1][:6]
    batch = processed(processor_of(name), [own[0] for own in CHATS[:6]], pictures)
    longest, number = map(int, batch["attention_mask"].sum(1).max(0))
    dataset = dataset_of(reader, name)
    Loader(dataset, max_tokens=longest)
    with pytest.raises(ValueError, match=f"image_id {number} has a sample of {longest} tokens"):
        Loader(dataset, max_tokens=longest - 1)


def test_max_length_counts_in_the_budget(packed):
    loader = Loader(dataset_of(packed[0][:30], max_length=70), max_tokens=140)
    shapes = [batch["input_ids"].shape for batch in loader]
    assert sum(rows for rows, _ in shapes) == 30
    assert all(width <= 70 and rows * width <= 140 for rows, width in shapes)
    with pytest.raises(ValueError, match=r"no room within max_length=9.*image_id 0"):
        Loader(dataset_of(packed[0][:30], max_length=9), max_tokens=140)


def test_a_record_counts_with_its_longest_caption(tmp_path, packed):
    captions = ["a cat", "a cat " * 30]
    captiondb.pack([(n, packed[1][0], captions) for n in range(9)], tmp_path / "a.lmdb")
    loader = Loader(dataset_of(LmdbReader(tmp_path / "a.lmdb")), max_tokens=350)
    for _ in range(3):
        assert [len(batch["input_ids"]) for batch in loader] == [3, 3, 3]


@pytest.mark.parametrize("ranks", [2, 3, 40])
def test_an_epoch_is_one_list_of_batches_whatever_the_ranks(ranks, dataset):
    alone = in_step(dataset, 1)[0]
    assert in_step(dataset, ranks)[0] == alone
    assert len(Loader(dataset, max_tokens=BUDGET, rank=0, world_size=ranks)) == -(
        -len(alone) // ranks
    )
    if ranks < len(alone):
        assert in_step(dataset, ranks, drop_last=True)[0] == alone[: len(alone) // ranks * ranks]


def test_a_state_resumes_exactly_on_other_ranks(dataset):
    first, second = (ids_of(loader) for loader in [Loader(dataset, max_tokens=BUDGET)] * 2)
    before, state = in_step(dataset, 2, steps=2)
    after, state = in_step(dataset, 3, state)
    assert before + after == first != second == in_step(dataset, 4, state)[0]


@pytest.mark.parametrize("kind", ["view", "weighted", "mix"])
def test_steps_run_on_through_the_epochs_and_resume_on_other_ranks(kind, packed):
    reader = packed[0][:12]
    views = {"view": reader, "weighted": reader.weighted([1] * 12)}
    dataset = dataset_of(views.get(kind) or Mix([reader[:6], reader[6:]], [1, 1]))
    if kind != "view":
        with pytest.raises(ValueError, match="steps=N"):
            Loader(dataset, max_tokens=BUDGET)
    loader = Loader(dataset, max_tokens=BUDGET, steps=24)
    alone = ids_of(loader)
    assert len(loader) == len(alone) == 24
    assert Counter(sum(alone, [])[:24]) == Counter([*range(12)] * 2)  # noqa: RUF017
    options = {"max_tokens": BUDGET, "steps": 24, "num_workers": 0}
    batches, state = [], None
    for ranks, steps in (2, 6), (3, 4):
        loaders = [Loader(dataset, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
        for one in loaders if state else ():
            one.load_state_dict(state)
        batches += [batch for step in islice(zip(*loaders, strict=True), steps) for batch in step]
        state = loaders[0].state_dict()
    assert ids_of(batches) == alone


def test_a_state_is_refused_for_other_batches(dataset, packed):
    state, reader = Loader(dataset, max_tokens=BUDGET).state_dict(), packed[0][:45]
    processor = new_processor("qwen")
    processor.chat_template = "Look." + processor.chat_template
    for loader, difference in [
        (Loader(dataset, max_tokens=BUDGET + 1), "max_tokens was 700"),
        (Loader(dataset, 4), "max_tokens was 700"),
        (Loader(dataset_of(reader, prompt="a"), max_tokens=BUDGET), "prompt was"),
        (Loader(ChatDataset(reader, processor), max_tokens=BUDGET), "lengths was"),
    ]:
        with pytest.raises(ValueError, match=difference):
            loader.load_state_dict(state)


def test_max_tokens_takes_the_place_of_batch_size_for_chats(dataset, packed):
    for options in {}, {"batch_size": 2, "max_tokens": BUDGET}:
        with pytest.raises(TypeError, match="either batch_size"):
            Loader(dataset, **options)
    with pytest.raises(ValueError, match="needs a ChatDataset"):
        Loader(CaptionDataset(packed[0]), max_tokens=BUDGET)
    assert not list(Loader(dataset_of(packed[0][:0]), max_tokens=BUDGET))


def longest(reader, processor, **options):
    with pytest.raises(ValueError, match="has a sample of") as refusal:
        Loader(ChatDataset(reader, processor, **options), max_tokens=1)
    return int(str(refusal.value).split("a sample of ")[1].split()[0])


def test_cached_lengths_are_never_stale(tmp_path, packed, own_cache):  # noqa: F811
    path, processor = tmp_path / "a.lmdb", new_processor("smolvlm")

    def check(answer, prompt="what"):
        chat = [says("user", None, prompt), says("assistant", answer)]
        text = processor.apply_chat_template(chat)
        expected = len(processor(text=text, images=packed[1][0])["input_ids"][0])
        assert expected not in seen
        with LmdbReader(path) as reader:
            assert longest(reader, processor, prompt=prompt) == expected
        seen.add(expected)

    seen = set()
    captiondb.pack([(0, packed[1][0], ["a cat"])], path)
    check("a cat")
    check("a cat", "what is it")
    captiondb.pack([(0, packed[1][0], [text := "a cat sits xyzxyzxyz"])], path, overwrite=True)
    check(text)
    processor.tokenizer.add_tokens(["xyz"])
    check(text)
    processor.image_seq_len = 9
    check(text)
    processor.image_processor.do_image_splitting = False
    check(text)
    processor.chat_template = "Look closely." + processor.chat_template
    check(text)
    for file in (own_cache / "counts").iterdir():
        file.write_bytes(file.read_bytes()[:-4] + b"\x07\0\0\0")
    seen.clear()
    check(text)


def test_lengths_need_no_image_and_the_second_time_no_record(packed, monkeypatch):
    dataset = dataset_of(packed[0][:20])
    store = type(packed[0].__captiondb_selection__().store)
    monkeypatch.setattr(store, "images", None)
    steps = len(Loader(dataset, max_tokens=BUDGET))
    monkeypatch.setattr(store, "headers", None)
    assert len(Loader(dataset, max_tokens=BUDGET)) == steps


def test_a_cache_that_cannot_be_written_costs_only_time(packed, own_cache):  # noqa: F811
    own_cache.write_text("in the way")
    assert len(Loader(dataset_of(packed[0][:5]), max_tokens=BUDGET))


@pytest.mark.parametrize("name", ["smolvlm", "qwen"])
def test_a_model_is_killed_and_resumes_on_other_ranks(name, packed, tmp_path):
    dataset, initial = dataset_of(packed[0][:45], name), model_of(name, processor_of(name))
    checkpoint, unfinished = tmp_path / "last.pt", []

    def train(rank):
        loader, seen = Loader(dataset, max_tokens=BUDGET, num_workers=1), []
        if resumes := checkpoint.exists():
            saved = torch.load(checkpoint)
            initial.load_state_dict(saved["model"])
            loader.load_state_dict(saved["loader"])
        model = torch.nn.parallel.DistributedDataParallel(initial)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for step, batch in enumerate(batches := iter(loader), 1):
            seen += ids_of([batch])
            del batch["image_id"], batch["valid"]
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
            if not resumes and step == 2 and rank == 0:
                torch.save(
                    {"model": initial.state_dict(), "loader": loader.state_dict()}, checkpoint
                )
            if not resumes and step == 3:
                dist.barrier()
                return unfinished.append(batches)  # `on_ranks` kills it in the middle of its loop.
        batch = processed(processor_of(name), [CHATS[0][0]], packed[1][:1])
        return seen, initial(**batch).loss.item()

    expected = in_step(dataset, 1)[0][4:]
    ranks = next(count for count in (3, 4, 5) if len(expected) % count)  # Some must pad.
    assert on_ranks(train) == [None, None]
    seen, losses = zip(*on_ranks(train, ranks), strict=True)
    assert [ids for step in zip(*seen, strict=True) for ids in step if ids] == expected
    before = initial(**processed(processor_of(name), [CHATS[0][0]], packed[1][:1])).loss.item()
    assert len(set(losses)) == 1 and losses[0] < 0.9 * before
