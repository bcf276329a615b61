"""`ChatDataset` beside what transformers makes of the same conversations."""

import copy
import json
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, default_collate

import captiondb
from captiondb import ChatDataset, LmdbReader, Loader, Mix
from tests.support import picture, pillow_pixels
from tests.training.chat_models import (
    COMPILED,
    END,
    TEMPLATE,
    UNKNOWN,
    learnt,
    model_of,
    new_processor,
    own_cache,  # noqa: F401
    processed,
    processor_of,
    says,
    write,
)

pytestmark = pytest.mark.integration

CALL = {"type": "function", "function": {"name": "zoom", "arguments": {"times": 2}}}
PLAIN = [says("user", None, "what is it"), says("assistant", "a red cat")]
LONG = [
    says("system", "be brief"),
    says("user", "what is\n", None, "\non the mat"),
    says("assistant", "a dog"),
    says("user", "a dog"),
    says("assistant", "a dog"),
    says("user", "wirklich?"),
    says("assistant", "ja, \N{DOG} 12"),
]
TOOLS = [
    says("user", None, "what is it"),
    says("assistant", tool_calls=[CALL]),
    says("tool", "a mat"),
    says("assistant", "the mat"),
]
LATE = [says("user", "hello"), says("assistant", "it is"), says("user", None), *PLAIN[1:]]
TWICE = [*PLAIN, says("user", None, "is it"), says("assistant", "it is")]
CHATS = [PLAIN, LONG, TOOLS, LATE, PLAIN]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "chat.lmdb"
    pictures = write(path, [[one] for one in [*CHATS, TWICE]])
    return LmdbReader(path, shuffle=False), pictures


@pytest.fixture
def reader(packed):
    return packed[0][: len(CHATS)]


def assert_alike(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        found = ours[name]
        assert (type(found), found.shape, found.dtype) == (
            torch.Tensor,
            expected.shape,
            expected.dtype,
        )
        if expected.is_floating_point():
            peak = expected.max() - expected.min()
            assert (found - expected).square().mean() <= peak**2 / 10**4.5, name
        else:
            assert torch.equal(found, expected), name


@pytest.mark.parametrize("name", COMPILED + UNKNOWN)
def test_a_batch_is_the_processors_own_under_every_loader(name, packed, reader):
    from transformers import default_data_collator

    processor = processor_of(name)
    dataset = ChatDataset(reader, processor)
    expected = processed(processor, CHATS, packed[1][:5])
    assert dataset.__captiondb_feed__().runs_user_code == (name in UNKNOWN)
    as_the_trainer = DataLoader(
        dataset, 5, collate_fn=lambda rows: default_data_collator([*map(dict, rows)])
    )
    for loader in Loader(dataset, 5, num_workers=2), DataLoader(dataset, 5), as_the_trainer:
        (batch,) = loader
        assert_alike(batch, expected)


@pytest.mark.parametrize("name", COMPILED + UNKNOWN)
def test_to_generate_a_batch_ends_before_the_last_answer(name, packed, reader):
    processor = processor_of(name)
    expected = processed(processor, [one[:-1] for one in CHATS], packed[1][:5], generate=True)
    dataset = ChatDataset(reader, processor, generate=True)
    for loader in Loader(dataset, 5, num_workers=0), DataLoader(dataset, 5):
        (batch,) = loader
        assert_alike(batch, expected)


@pytest.mark.parametrize("name", ["smolvlm", "qwen", "pixtral"])
def test_a_conversation_may_show_its_picture_twice(name, packed):
    dataset = ChatDataset(packed[0][4:], processor_of(name))
    expected = processed(processor_of(name), [PLAIN, TWICE], packed[1][4:])
    assert_alike(*Loader(dataset, 2, num_workers=0), expected)
    assert_alike(default_collate([dataset[0], dataset[1]]), expected)


def test_a_processor_that_changes_the_pictures_itself_is_called(packed, reader):
    qwen = processor_of("qwen")

    class Mirroring(type(qwen)):
        def __call__(self, images, **options):
            return super().__call__(
                [[image.rotate(180) for image in own] for own in images], **options
            )

    processor = Mirroring(qwen.image_processor, qwen.tokenizer, qwen.video_processor, TEMPLATE)
    turned = [pixels[::-1, ::-1] for pixels in packed[1][:5]]
    assert_alike(
        *Loader(ChatDataset(reader, processor), 5, num_workers=0), processed(qwen, CHATS, turned)
    )


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_dataloaders_workers_give_the_same(context, packed, reader):
    dataset = ChatDataset(reader, processor_of("qwen"))
    (batch,) = DataLoader(dataset, 5, num_workers=1, multiprocessing_context=context)
    assert_alike(batch, processed(processor_of("qwen"), CHATS, packed[1][:5]))


def test_smolvlms_own_processor_on_photographs(data, tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        processor = transformers.AutoProcessor.from_pretrained(
            "HuggingFaceTB/SmolVLM-256M-Instruct"
        )
    except OSError as error:
        pytest.skip(f"SmolVLM's processor cannot be downloaded: {error}")
    files = sorted((data / "coco/train2017").iterdir())[:2]
    with captiondb.LmdbWriter(tmp_path / "a.lmdb") as writer:
        for number, messages in enumerate([LONG, PLAIN, TOOLS]):
            writer.add(number, files[number % 2], conversations=[messages])
    dataset = ChatDataset(LmdbReader(tmp_path / "a.lmdb", shuffle=False), processor)
    batch, with_a_call = Loader(dataset, 2, num_workers=1)
    assert not dataset.__captiondb_feed__().runs_user_code
    answers = [learnt(processor, row) for row in [*batch.pop("labels"), *with_a_call["labels"]]]
    expected = [["a dog", "a dog", "ja, \N{DOG} 12"], ["a red cat"], ["the mat"]]
    assert answers == [[f" {text}<end_of_utterance>" for text in own] for own in expected]
    texts = processor.apply_chat_template([LONG, PLAIN])
    images = [[Image.fromarray(pillow_pixels(file))] for file in files]
    assert_alike(
        batch, dict(processor(text=texts, images=images, padding=True, return_tensors="pt"))
    )


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("gemma3", LONG[:5], ["a dog<end_of_turn>"] * 2),
        ("llava_next", LONG[1:5], [" a dog<|im_end|>"] * 2),
        # It writes an empty thought before the last answer only, and starts one to generate.
        ("qwen3_5_think", LONG[:5], ["a dog<|im_end|>", "\n</think>\n\na dog<|im_end|>"]),
        (
            "qwen3_vl",
            TOOLS,
            [f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>{END}", f"the mat{END}"],
        ),
    ],
)
def test_the_answers_are_found_in_published_templates(template, messages, expected, tmp_path):
    if not (trl := find_spec("trl")):
        pytest.skip("trl is not installed")
    text = (Path(trl.origin).parent / "chat_templates" / f"{template}.jinja").read_text()
    processor = new_processor("llava")
    processor.tokenizer.add_special_tokens({"extra_special_tokens": ["<end_of_turn>"]})
    for theirs in "<start_of_image>", "<|image_pad|>":
        text = text.replace(theirs, "<image>")
    processor.chat_template = text.replace("<\\s>", END).replace("</s>", END)
    write(tmp_path / "a.lmdb", [[messages]])
    sample = ChatDataset(LmdbReader(tmp_path / "a.lmdb"), processor)[0]
    assert learnt(processor, sample["labels"]) == expected


def test_a_conversations_tools_reach_the_template(tmp_path):
    tools = [{"type": "function", "function": {"name": "zoom", "description": "Look closer."}}]
    Image.fromarray(pixels := picture()).save(tmp_path / "a.png")
    row = {"images": ["a.png"], "messages": TOOLS, "tools": tools}
    (tmp_path / "chat.jsonl").write_text(json.dumps(row))
    captiondb.pack(tmp_path / "chat.jsonl", tmp_path / "a.lmdb")
    dataset = ChatDataset(LmdbReader(tmp_path / "a.lmdb"), processor_of("qwen"))
    assert_alike(
        *Loader(dataset, 1), processed(processor_of("qwen"), [TOOLS], [pixels], tools=tools)
    )


def test_an_answer_of_no_weight_and_an_open_question_are_not_learnt(tmp_path):
    messages = [PLAIN[0], PLAIN[1] | {"weight": 0}, *LONG[3:6]]
    write(tmp_path / "a.lmdb", [[messages]])
    reader, processor = LmdbReader(tmp_path / "a.lmdb"), processor_of("llava")
    assert learnt(processor, ChatDataset(reader, processor)[0]["labels"]) == [f"a dog{END}"]
    asked = processor.decode(ChatDataset(reader, processor, generate=True)[0]["input_ids"])
    assert asked.endswith(f"wirklich?{END}\n<|im_start|>assistant\n")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 1, "loss": False}])
def test_an_unlearnt_answer_takes_no_labels_from_one_that_it_repeats(mark, tmp_path):
    write(tmp_path / "a.lmdb", [[[*PLAIN, says("user", "is it"), PLAIN[1] | mark]], [PLAIN]])
    reader, processor = LmdbReader(tmp_path / "a.lmdb", shuffle=False), processor_of("qwen")
    found, alone = (ChatDataset(reader, processor)[number]["labels"] for number in range(2))
    assert learnt(processor, found) == [f"a red cat{END}"]
    assert found.tolist()[-1] == -100 != alone.tolist()[-2]
    pairs = ChatDataset(reader[:1].pairs(), processor)
    assert [learnt(processor, pairs[n]["labels"]) for n in range(2)] == [[f"a red cat{END}"], []]


def test_max_length_keeps_some_of_an_answer_that_is_learnt(tmp_path):
    messages = [PLAIN[0], PLAIN[1] | {"weight": 0}, LONG[3], says("assistant", "a dog " * 30)]
    write(tmp_path / "a.lmdb", [[messages]])
    reader, processor = LmdbReader(tmp_path / "a.lmdb"), processor_of("qwen")
    most = len(ChatDataset(reader, processor)[0]["input_ids"]) - 20
    (answer,) = learnt(processor, ChatDataset(reader, processor, max_length=most)[0]["labels"])
    assert answer.startswith("a dog a dog")


def test_captions_answer_their_own_prompt_or_the_datasets(tmp_path):
    processor = processor_of("llava")
    with captiondb.LmdbWriter(tmp_path / "a.lmdb") as writer:
        notes = [{"prompt": "<image>\nis it red"}, {}]
        writer.add(0, picture(), ["it is", "a cat"], extra={"captions": notes})
    dataset, seen = ChatDataset(LmdbReader(tmp_path / "a.lmdb"), processor, prompt="what"), set()
    for epoch in range(12):
        dataset.set_epoch(epoch)
        seen.add(tuple(dataset[0]["input_ids"].tolist()))
    pairs = ("is it red", "it is"), ("what", "a cat")
    chats = [
        [says("user", None, question), says("assistant", answer)] for question, answer in pairs
    ]
    assert seen == {
        tuple(processed(processor, [c], [picture()])["input_ids"][0].tolist()) for c in chats
    }


@pytest.mark.parametrize("name", ["gemma", "qwen", "pixtral"])
def test_max_length_drops_the_last_turns_and_then_cuts_the_first_answer(name, packed):
    processor, reader, pixels = processor_of(name), packed[0][1:2], packed[1][1:2]
    whole, two, one = (processed(processor, [LONG[:turns]], pixels) for turns in (7, 5, 3))
    most, middle, least = (batch["input_ids"].shape[1] for batch in (whole, two, one))

    def within(length, **options):
        (batch,) = DataLoader(ChatDataset(reader, processor, max_length=length, **options))
        return batch

    for length, expected in (most, whole), (most - 1, two), (middle, two), (middle - 1, one):
        assert_alike(within(length), expected)
    cut = within(least - 3)
    assert torch.equal(cut["input_ids"], one["input_ids"][:, :-3])
    assert learnt(processor, cut["labels"][0]) == ["a"]
    with pytest.raises(ValueError, match=r"no room within max_length.*image_id 1"):
        within(least - 4)
    asked = processed(processor, [LONG[:-1]], pixels, generate=True)
    assert_alike(within(most, generate=True), asked)
    with pytest.raises(ValueError, match=r"without changing its question.*image_id 1"):
        within(middle, generate=True)


def test_answers_get_an_end_token_if_the_template_writes_none(packed):
    processor = new_processor("llava")
    chats, reader, pixels = [PLAIN, LONG], packed[0][:2], packed[1][:2]
    expected = [learnt(processor, one) for one in processed(processor, chats, pixels)["labels"]]
    processor.chat_template = processor.chat_template.replace(END, "")
    (batch,) = Loader(ChatDataset(reader, processor), 2)
    assert [learnt(processor, one) for one in batch["labels"]] == expected
    asked = processed(processor, [one[:-1] for one in chats], pixels, generate=True)
    assert_alike(*Loader(ChatDataset(reader, processor, generate=True), 2), asked)
    processor.tokenizer.eos_token = None
    with pytest.raises(ValueError, match="writes no end token"):
        ChatDataset(reader, processor)


def test_a_record_with_no_caption_has_a_question_and_no_labels(tmp_path):
    captiondb.pack([(0, picture(), []), (1, picture(), ["a cat"])], tmp_path / "a.lmdb")
    reader, processor = LmdbReader(tmp_path / "a.lmdb"), processor_of("llava")
    answers = [learnt(processor, one["labels"]) for one in ChatDataset(reader, processor)]
    assert answers == [[], [f"a cat{END}"]]
    ((without, beside),) = (
        b["input_ids"] for b in Loader(ChatDataset(reader, processor, generate=True), 2)
    )
    assert torch.equal(without, beside)


def test_subclasses_of_the_reader_and_of_the_dataset_are_followed(tmp_path):
    class Turned(LmdbReader):
        def __getitem__(self, index):
            image_id, pixels, captions = super().__getitem__(index)
            return image_id, pixels.swapaxes(0, 1), captions

    class Numbered(ChatDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"number": int(index)}

    (pixels,), processor = write(tmp_path / "a.lmdb", [[LONG, PLAIN]]), processor_of("qwen")
    dataset = Numbered(Turned(tmp_path / "a.lmdb", shuffle=False), processor)
    expected = processed(processor, [LONG, PLAIN], [pixels.swapaxes(0, 1)] * 2)
    assert_alike(*Loader(dataset, 2, num_workers=1), expected | {"number": torch.arange(2)})
    assert [len(batch["labels"]) for batch in Loader(dataset, max_tokens=999)] == [1, 1]


def answers_of(dataset, **options):
    processor = processor_of("llava")
    rows = [row for batch in Loader(dataset, 4, **options) for row in batch["labels"]]
    return Counter(text.removesuffix(END) for row in rows for text in learnt(processor, row))


def test_each_conversation_is_an_item_of_a_view_and_of_a_mix(tmp_path):
    chats = [[[PLAIN[0], says("assistant", f"{n} {k}")] for k in range(n + 1)] for n in range(3)]
    write(tmp_path / "a.lmdb", chats)
    reader, processor = LmdbReader(tmp_path / "a.lmdb"), processor_of("llava")
    every, last = Counter(f"{n} {k}" for n in range(3) for k in range(n + 1)), reader.select([2])
    of_last = Counter(["2 0", "2 1", "2 2"])
    for view, expected in [
        (reader, every),
        (reader.pairs(), every),
        (reader.repeat(2), every + every),
        (last, of_last),
        (reader.weighted([0, 0, 1], epoch_size=6), of_last + of_last),
        (Mix([last, reader[:2]], [1, 1]), every),
        (Mix([last, reader], [1, 0], epoch_size=6), of_last + of_last),
    ]:
        dataset = ChatDataset(view, processor)
        assert len(dataset) == expected.total() and answers_of(dataset) == expected
    dataset = ChatDataset(reader, processor, include=["image_id"])
    assert [sample["image_id"] for sample in dataset] == [0, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("name", ["llava", "pixtral"])
def test_samples_that_pad_a_step_have_no_labels(name, reader):
    dataset = ChatDataset(reader, processor_of(name), include=["valid", "image_id", "extra"])
    steps = [
        batch
        for rank in range(2)
        for batch in Loader(dataset, 4, rank=rank, world_size=2, num_workers=0)
    ]
    valid, ids = (torch.cat([batch[key] for batch in steps]) for key in ("valid", "image_id"))
    assert ids[valid].tolist() == [0, 1, 2, 3, 4] and len(ids) == 6
    assert torch.equal(torch.cat([(batch["labels"] != -100).any(1) for batch in steps]), valid)
    assert steps[0]["extra"] == [reader.record(number).extra for number in range(3)]
    bare = next(iter(Loader(ChatDataset(reader, processor_of(name)), 4, rank=0, world_size=2)))
    assert bare.keys() == steps[0].keys() - {"valid", "image_id", "extra"}


@pytest.mark.parametrize("size", [{"batch_size": 1}, {"max_tokens": 999}])
def test_a_batch_that_is_all_padding_has_a_loss(size, packed):
    processor = processor_of("llava")
    dataset = ChatDataset(packed[0][:1], processor, include=["valid"])
    (batch,) = Loader(dataset, **size, rank=1, world_size=2)
    assert batch.pop("valid").tolist() == [False]
    assert_alike(batch, processed(processor, [PLAIN], packed[1][:1]))


@pytest.mark.parametrize("name", ["qwen", "pixtral"])
def test_dtype_applies_to_the_pixels_alone(name, reader):
    dataset = ChatDataset(reader, processor_of(name))
    (plain,), (narrow,) = (Loader(dataset, 5, dtype=kind) for kind in (None, torch.bfloat16))
    assert_alike(narrow, plain | {"pixel_values": plain["pixel_values"].bfloat16()})


@pytest.mark.parametrize("name", ["smolvlm", "qwen"])
def test_the_trainer_needs_no_glue(name, packed, reader, tmp_path):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    processor = processor_of(name)
    model, dataset = model_of(name, processor), ChatDataset(reader, processor)
    before = model(**processed(processor, CHATS, packed[1][:5])).loss.item()
    arguments = TrainingArguments(
        tmp_path, max_steps=5, learning_rate=0.01, use_cpu=True, save_strategy="no"
    )
    trainer = Trainer(model, arguments, train_dataset=dataset, processing_class=processor)
    assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(before, 1e-3)
    trainer.train()
    assert trainer.evaluate(dataset)["eval_loss"] < 0.9 * before


def test_the_users_own_calls_of_the_processor_change_nothing(packed, reader):
    processor = new_processor("qwen")
    dataset = ChatDataset(reader, processor)
    processor.tokenizer.padding_side = "left"
    processor.tokenizer(["a cat"], padding="max_length", truncation=True, max_length=3)
    assert_alike(*Loader(dataset, 5), processed(processor_of("qwen"), CHATS, packed[1][:5]))
    processor.tokenizer.add_tokens(["a red"])
    with pytest.raises(ValueError, match="was changed after this dataset was made"):
        dataset[0]


def test_wrong_arguments_and_texts_are_refused_with_a_cure(reader, tmp_path):
    processor = processor_of("llava")
    with pytest.raises(TypeError, match="AutoProcessor"):
        ChatDataset(reader, processor.tokenizer)
    with pytest.raises(ValueError, match="include"):
        ChatDataset(reader, processor, include=["caption"])
    other = copy.copy(processor)
    other.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        ChatDataset(reader, other)
    captiondb.pack([(7, np.zeros((9, 9, 3), np.uint8), ["an <image> tag"])], tmp_path / "a.lmdb")
    with pytest.raises(ValueError, match=r"'<image>' 2 times.*image_id 7"):
        ChatDataset(LmdbReader(tmp_path / "a.lmdb"), processor)[0]
