"""Hugging Face's Trainer, on a tiny CLIP."""

import math

import pytest
import torch

from tests.training.trainers.runs import RECORDS, has_each_record_once, make_dataset, seen

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

BATCH_SIZE, STEPS = 8, 5


class SetEpoch(transformers.TrainerCallback):
    """As in the manual."""

    def on_epoch_begin(self, args, state, control, train_dataloader, **_):
        train_dataloader.dataset.set_epoch(int(state.epoch))


class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        self.steps.append(seen(inputs))
        return model(
            pixel_values=inputs["image"] / 255,
            input_ids=inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            return_loss=True,
        ).loss


def tiny_clip():
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    size["num_attention_heads"] = 1
    tokens = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 127}
    config = transformers.CLIPConfig(
        text_config=size | tokens,
        vision_config=size | {"image_size": 16, "patch_size": 8},
        projection_dim=8,
    )
    return transformers.CLIPModel(config)


def train(path, folder, callbacks=None, resume=None):
    dataset = make_dataset(
        path, shuffle=False, tokenizer=lambda text: [*text.encode(), 127], max_length=24, pad_id=0
    )
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=2,
        save_steps=STEPS + 2,
        remove_unused_columns=False,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        tiny_clip(),
        arguments,
        train_dataset=dataset,
        data_collator=dataset.collate,
        callbacks=callbacks,
    )
    trainer.steps = []
    assert math.isfinite(trainer.train(resume).training_loss)
    return trainer.steps


@pytest.fixture(autouse=True)
def generator_restored():
    with torch.random.fork_rng(devices=[]):
        yield


def pixels_by_id(steps):
    return dict(pair for step in steps for pair in zip(step["ids"], step["pixels"], strict=True))


@pytest.mark.parametrize("callbacks", [None, [SetEpoch]], ids=["as it comes", "with the callback"])
def test_each_epoch_has_every_record_in_a_new_order_with_new_crops(small_file, tmp_path, callbacks):
    steps = train(small_file, tmp_path, callbacks)
    assert has_each_record_once(steps[:STEPS]) and has_each_record_once(steps[STEPS:])
    first, second = pixels_by_id(steps[:STEPS]), pixels_by_id(steps[STEPS:])
    assert list(first) != list(second)
    assert len({*first.values(), *second.values()}) == 2 * RECORDS


def test_with_the_manuals_callback_a_resume_in_mid_epoch_gives_the_rest(small_file, tmp_path):
    whole = train(small_file, tmp_path, [SetEpoch])
    checkpoint = str(tmp_path / f"checkpoint-{STEPS + 2}")
    assert train(small_file, tmp_path, [SetEpoch], checkpoint) == whole[STEPS + 2 :]
