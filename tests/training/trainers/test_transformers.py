"""Hugging Face's Trainer, on a tiny CLIP."""

import math
import os
from functools import partial

import pytest
import torch

from captiondb import CaptionDataset, LmdbReader, Mix, RandomResizedCrop
from tests.training.gloo import on_ranks
from tests.training.trainers.runs import RECORDS, has_each_record_once, make_dataset, seen

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

BATCH_SIZE, STEPS = 8, 5
TOKENS = {"tokenizer": lambda text: [*text.encode(), 127], "max_length": 24, "pad_id": 0}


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


def trainer_of(dataset, folder, **options):
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=BATCH_SIZE // int(os.environ.get("WORLD_SIZE", 1)),
        num_train_epochs=2,
        save_steps=STEPS + 2,
        remove_unused_columns=False,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = Trainer(tiny_clip(), arguments, train_dataset=dataset, data_collator=dataset.collate)
    trainer.steps = []
    return trainer


def train(dataset, folder, resume=False, **options):
    trainer = trainer_of(dataset, folder, **options)
    checkpoint = str(folder / f"checkpoint-{STEPS + 2}") if resume else None
    assert math.isfinite(trainer.train(checkpoint).training_loss)
    return trainer.steps


@pytest.fixture(autouse=True)
def generator_restored():
    with torch.random.fork_rng(devices=[]):
        yield


def pixels_by_id(steps):
    return dict(pair for step in steps for pair in zip(step["ids"], step["pixels"], strict=True))


def test_each_epoch_has_every_record_in_a_new_order_with_new_crops(small_file, tmp_path):
    steps = train(make_dataset(small_file, **TOKENS), tmp_path)
    assert has_each_record_once(steps[:STEPS]) and has_each_record_once(steps[STEPS:])
    first, second = pixels_by_id(steps[:STEPS]), pixels_by_id(steps[STEPS:])
    assert list(first) != list(second)
    assert len({*first.values(), *second.values()}) == 2 * RECORDS


def mixed(path):
    mix = Mix(LmdbReader(path).split([20, 20]), [1, 3], epoch_size=RECORDS)
    return CaptionDataset(mix, crop=RandomResizedCrop(16), **TOKENS)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (partial(make_dataset, **TOKENS), {}),
        (partial(make_dataset, **TOKENS), {"dataloader_num_workers": 1}),
        (partial(make_dataset, shuffle=True, **TOKENS), {}),
        (mixed, {}),
    ],
    ids=["default", "workers", "shuffle=True", "mix"],
)
def test_a_resume_in_mid_epoch_gives_the_rest_with_no_callback(small_file, tmp_path, make, options):
    whole = train(make(small_file), tmp_path, **options)
    assert train(make(small_file), tmp_path, resume=True, **options) == whole[STEPS + 2 :]


def test_neither_an_earlier_set_epoch_nor_an_evaluation_disturbs_the_epochs(small_file, tmp_path):
    whole = train(mixed(small_file), tmp_path)
    (dataset := mixed(small_file)).set_epoch(0)
    assert train(dataset, tmp_path, resume=True) == whole[STEPS + 2 :]
    trainer = trainer_of(dataset := mixed(small_file), tmp_path)
    trainer.prediction_step = lambda *_, **__: (None, None, None)
    trainer.eval_dataset, trainer.args.eval_strategy, trainer.args.eval_steps = dataset, "steps", 2
    trainer.train()
    assert trainer.steps == whole and "eval_runtime" in trainer.state.log_history[0]


def test_two_ranks_with_lasting_workers_see_one_ranks_crops(small_file, tmp_path):
    def job(rank):
        options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        return train(make_dataset(small_file, **TOKENS), tmp_path, save_strategy="no", **options)

    first, second = on_ranks(job)
    alone = train(make_dataset(small_file, **TOKENS), tmp_path)
    for epoch in slice(STEPS), slice(STEPS, None):
        assert pixels_by_id(first[epoch] + second[epoch]) == pixels_by_id(alone[epoch])


def test_predictions_line_up_with_the_readers_ids_after_training_too(small_file, tmp_path):
    trainer = trainer_of(dataset := make_dataset(small_file, **TOKENS), tmp_path)
    trainer.prediction_step = lambda model, inputs, *_, **__: (None, inputs["image_id"], None)
    trainer.train()
    assert trainer.predict(dataset).predictions.tolist() == dataset.reader.ids()
