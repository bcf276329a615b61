"""`to_huggingface`, and TRL's trainer on it."""

import json
import pickle
from itertools import chain

import numpy as np
import pytest
import torch

from captiondb import ColumnWriter, LmdbReader, LmdbWriter, pack, to_huggingface
from captiondb.errors import CaptionDBError, UsageError
from tests.conversations import CAPTIONS, CONVERSATIONS, IMAGE, PICTURES, TOOLS, says, write_chats
from tests.support import picture, pillow_pixels

pytestmark = pytest.mark.integration
IDS = ["a.jpg", "a.jpg", "b.jpg", "c.jpg"]


@pytest.fixture
def reader(tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):  # TRL would report its use.
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", True)
    return LmdbReader(pack(write_chats(tmp_path / "in"), tmp_path / "chats.lmdb").output)


def exchange(question, answer):
    return [says("user", IMAGE, question), says("assistant", answer)]


def test_each_conversation_is_a_row(reader):
    dataset = pickle.loads(pickle.dumps(to_huggingface(reader)))
    rows = list(dataset)
    assert dataset.column_names == ["image_id", "images", "messages", "captions", "tools"]
    assert [row["messages"] for row in rows] == [*chain(*CONVERSATIONS.values())]
    assert [row["tools"] for row in rows] == [TOOLS, None, None, None]
    for row, image_id, count in zip(rows, IDS, [1, 1, 2, 1], strict=True):
        assert (row["image_id"], row["captions"]) == (image_id, CAPTIONS[image_id])
        assert np.array_equal(row["images"], [pillow_pixels(PICTURES[image_id])] * count)


def test_references_are_never_written_out_or_read_from_another_dataset(reader, tmp_path):
    from datasets import concatenate_datasets

    first, other = to_huggingface(reader[:1]), to_huggingface(reader[::-1])
    with pytest.raises(Exception, match=r"write files with captiondb\.export"):
        first.shuffle(0).to_parquet(tmp_path / "a.parquet")
    both = concatenate_datasets([first, other]).with_transform(
        first.format["format_kwargs"]["transform"]
    )
    assert both[0]["image_id"] == "a.jpg"
    with pytest.raises(UsageError, match="rows of another to_huggingface"):
        both[2]


def test_no_method_gives_references_in_place_of_data(reader, tmp_path):
    dataset = to_huggingface(reader)
    derived = [
        dataset,
        dataset.shuffle(0).take(2),
        dataset.train_test_split(0.5)["test"],
        dataset.filter(lambda row: True).shard(2, 0),
        dataset.map(lambda row: {"n": 1}).add_column("m", range(4)).rename_column("n", "k"),
        pickle.loads(pickle.dumps(dataset.select_columns("captions").repeat(2))),
    ]
    for one in derived:
        for method in one.to_json, one.to_csv:
            with pytest.raises(UsageError, match=r"Write files with captiondb\.export"):
                method(tmp_path / "rows")
        for method in one.to_pandas, one.to_list, one.to_dict:
            with pytest.raises(UsageError, match=f"{method.__name__} would give references"):
                method()
    assert not (tmp_path / "rows").exists()
    own = dataset.map(lambda row: {"name": row["image_id"]}, remove_columns=dataset.column_names)
    assert own.to_dict() == {"name": IDS}


def test_a_users_transform_is_given_the_records(reader):
    sizes = to_huggingface(reader).with_transform(
        lambda rows: {"size": [images[0].size for images in rows["images"]]}
    )
    assert sizes.select([2])[0] == {"size": pillow_pixels(PICTURES["b.jpg"]).shape[1::-1]}
    assert sizes.with_transform(lambda rows: {"name": rows["image_id"]})[:] == {"name": IDS}


def test_views_pairs_and_joins_give_their_own_rows(reader, tmp_path):
    assert list(to_huggingface(reader.select([2, 0, 2]))["image_id"]) == [
        "c.jpg",
        *IDS[:2],
        "c.jpg",
    ]
    assert len(to_huggingface(reader[:0])) == 0
    pairs = to_huggingface(reader.pairs())
    assert pairs.column_names == ["image_id", "images", "messages", "captions"]
    assert pairs[1:3]["messages"] == [exchange("Red?", "No"), exchange("Blue?", "No")]
    with ColumnWriter(tmp_path / "new.lmdb") as writer:
        writer.add("b.jpg", captions=["New.", "Newer."])
    (row,) = to_huggingface(reader.join(tmp_path / "new.lmdb", missing="drop"), prompt="What?")
    assert (row["messages"], row["captions"]) == (exchange("What?", "New."), ["New.", "Newer."])

    view = reader.weighted([0, 1, 0], epoch_size=2)
    with pytest.raises(UsageError, match=r"view\[:\]"):
        to_huggingface(view)
    assert list(to_huggingface(view[:])["image_id"]) == ["b.jpg"] * 2


@pytest.mark.parametrize(
    ("extra", "question"),
    [
        ({"captions": [{"prompt": "Why?\n<image>"}]}, ["Why?", IMAGE]),
        ({"query": "Why?", "captions": [{}]}, [IMAGE, "Why?"]),
        ({"captions": [{"instruction": "Say why"}]}, [IMAGE, "Say why"]),
        ({"question": "Why?", "answer": "Because"}, [IMAGE, "Describe this image."]),
        ({"prompt": "<image>\nSay why"}, [IMAGE, "Say why"]),
        ({"prompt": "a fox, oil on canvas"}, [IMAGE, "Describe this image."]),
    ],
)
def test_a_file_without_conversations_asks_its_prompts(reader, tmp_path, extra, question):
    pack([(1, picture(), ["No"], extra)], tmp_path / "old.lmdb")
    (row,) = to_huggingface(LmdbReader(tmp_path / "old.lmdb"))
    assert row["messages"] == [says("user", *question), says("assistant", "No")]


def test_openais_arguments_reach_a_template_as_a_dict(reader, tmp_path):
    call = {"function": {"name": "zoom", "arguments": json.dumps({"x": 1})}}
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        writer.add(1, picture(), conversations=[says("assistant", tool_calls=[call])])
    (row,) = to_huggingface(reader := LmdbReader(tmp_path / "a.lmdb"))
    assert row["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"x": 1}
    assert reader.record(0).conversations[0][1]["tool_calls"] == [call]


def test_its_own_methods_keep_reading_records(reader):
    dataset = to_huggingface(reader)
    parts = dataset.shuffle(seed=0).train_test_split(0.25, seed=0)
    assert sorted([*parts["train"]["image_id"], *parts["test"]["image_id"]]) == IDS
    assert list(dataset.filter(lambda row: len(row["images"]) == 2)["image_id"]) == ["b.jpg"]
    mapped = dataset.map(
        lambda row: {"messages": [says("user", row["image_id"])], "more": {"n": 1}}
    )
    row = mapped.rename_column("captions", "texts").remove_columns("images")[2]
    assert row["messages"] == [says("user", "b.jpg")]
    assert (row["texts"], row["more"]) == (CAPTIONS["b.jpg"], {"n": 1})


@pytest.mark.parametrize("batched", [False, True])
def test_a_map_that_returns_its_row_keeps_the_pictures(reader, batched):
    rows = to_huggingface(reader).map(lambda row: row, batched=batched)
    assert np.array_equal(rows[2]["images"], [pillow_pixels(PICTURES["b.jpg"])] * 2)


def test_a_given_prompt_goes_before_a_field_that_may_be_a_question(reader, tmp_path):
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        writer.add(1, picture(8, 8), ["A sunset."], extra={"question": "How many boats?"})
    (row,) = to_huggingface(LmdbReader(tmp_path / "a.lmdb"), prompt="Caption it.")
    assert row["messages"] == exchange("Caption it.", "A sunset.")


def test_it_refuses_to_sort_by_what_it_has_not_read(reader):
    with pytest.raises(TypeError, match="sort"):
        to_huggingface(reader[::-1]).sort("image_id")


def test_an_image_is_read_only_when_it_is_asked_for(reader, tmp_path):
    pack([(1, pixels := picture(), ["A"])], path := tmp_path / "raw.lmdb", codec="raw")
    path.write_bytes(path.read_bytes().replace(pixels.tobytes()[:64], bytes(64)))
    dataset = to_huggingface(LmdbReader(path))
    assert dataset.remove_columns("images")[0]["captions"] == ["A"]
    with pytest.raises(CaptionDBError, match="damaged"):
        dataset[0]


def test_the_fingerprint_follows_the_data(reader, tmp_path):
    def fingerprint(reader, **options):
        return to_huggingface(reader, **options)._fingerprint

    pack(reader, path := tmp_path / "copy.lmdb")
    with LmdbReader(path) as copy:
        assert fingerprint(copy) == fingerprint(reader)
    with LmdbWriter(path, "a") as writer:
        writer.update("c.jpg", captions=["New."])
    views = reader, reader[1:], reader[::-1], reader.pairs(), LmdbReader(path)
    assert len({*map(fingerprint, views), fingerprint(reader, prompt="What?")}) == 6


def test_a_subclass_gives_its_own_items(reader):
    class Shouting(LmdbReader):
        def __getitem__(self, index):
            image_id, image, captions = super().__getitem__(index)
            return image_id, image[:4], [caption.upper() for caption in captions]

    row = to_huggingface(Shouting(reader.info["path"]))[0]
    assert (row["messages"][-1], row["images"][0].size) == (says("assistant", "A KITE."), (24, 4))


@pytest.mark.parametrize(("name", "workers"), [("smolvlm", 0), ("qwen", 1)])
def test_trls_trainer_learns_from_it(reader, tmp_path, name, workers):
    from tests.training.chat_models import model_of, new_processor

    trl, processor = pytest.importorskip("trl"), new_processor(name)
    rows = [[says("system", "a cat"), *exchange("what is it", f"{n} dog")] for n in range(4)]
    with LmdbWriter(tmp_path / "train.lmdb") as writer:
        for number, messages in enumerate(rows):
            writer.add(number, picture(seed=number), conversations=[messages])
    settings = trl.SFTConfig(
        str(tmp_path / "run"),
        max_steps=8,
        per_device_train_batch_size=4,
        learning_rate=0.02,
        logging_steps=1,
        dataloader_num_workers=workers,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    dataset = to_huggingface(LmdbReader(tmp_path / "train.lmdb"))
    model = model_of(name, processor)
    trainer = trl.SFTTrainer(model, settings, train_dataset=dataset, processing_class=processor)

    batch = trainer.data_collator([dataset[3]])
    text = processor.apply_chat_template(rows[3])
    expected = processor(
        text=text, images=[picture(seed=3)], add_special_tokens=False, return_tensors="pt"
    )
    assert all(torch.equal(batch[key], expected[key]) for key in ("input_ids", "pixel_values"))
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.7 * losses[0]
