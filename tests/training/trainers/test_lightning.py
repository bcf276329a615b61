"""Lightning in one process."""

import pytest
import torch
from torch.utils.data import DataLoader

from captiondb import CaptionDataset, CenterCrop, LmdbReader, Loader, Mix
from tests.manual.pages import examples
from tests.support import ROOT
from tests.training.trainers.runs import (
    EPOCHS,
    has_each_record_once,
    make_dataset,
    seen,
    undisturbed,
)

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:'set_vital' is deprecated")

BATCH_SIZE, STEPS = 4, 10


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.steps, self.validations = [], []

    def training_step(self, batch):
        self.steps.append(seen(batch))
        return (self.weight - batch["image"].float().mean()).square()

    def on_validation_start(self):
        self.validations.append([])

    def validation_step(self, batch):
        self.validations[-1].append(seen(batch))

    def predict_step(self, batch):
        return seen(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Saver(lightning.Callback):
    """Saves in each hook in which ModelCheckpoint does, as `<hook>-<steps done>`."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, trainer, hook):
        trainer.save_checkpoint(self.folder / f"{hook}-{trainer.global_step}")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, _):
        self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch")


def make_trainer(**options):
    return lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options if "max_steps" in options else {"max_epochs": EPOCHS, **options},
    )


def fit(train, validation=None, save_in=None, resume=None, model=None, **options):
    model = model or Model()
    trainer = make_trainer(callbacks=save_in and [Saver(save_in)], **options)
    trainer.fit(model, train, validation, ckpt_path=resume)
    return model


def train_loader(path):
    return Loader(make_dataset(path), BATCH_SIZE)


def validation_loader(path):
    return Loader(make_dataset(path, shuffle=False, crop=CenterCrop(16), flip=0), 8)


@pytest.fixture(scope="module")
def expected(small_file):
    return undisturbed(make_dataset(small_file), BATCH_SIZE)


@pytest.mark.parametrize("validates", [True, False], ids=["validation", "no validation"])
def test_a_resume_gives_the_rest_from_mid_epoch_and_from_each_hook_at_an_epochs_edge(
    small_file, tmp_path, expected, validates
):
    def run(**options):
        validation = validation_loader(small_file) if validates else None
        return fit(train_loader(small_file), validation, **options).steps

    assert run(save_in=tmp_path) == expected
    places = [("batch", 13), ("batch", 20), ("epoch", 10), ("epoch", 20)]
    for hook, done in places + [("validation", 20)] * validates:
        assert run(resume=tmp_path / f"{hook}-{done}") == expected[done:], (hook, done)


def test_with_max_steps_a_checkpoint_after_a_batch_resumes_there(small_file, tmp_path, expected):
    def run(**options):
        return fit(train_loader(small_file), max_steps=EPOCHS * STEPS, **options).steps

    assert run(save_in=tmp_path) == expected
    for done in 13, 20:
        assert run(resume=tmp_path / f"batch-{done}") == expected[done:]


def test_a_checkpoint_from_a_validation_in_mid_epoch_resumes_there(small_file, tmp_path, expected):
    def run(**options):
        loaders = train_loader(small_file), validation_loader(small_file)
        return fit(*loaders, val_check_interval=4, **options).steps

    assert run(save_in=tmp_path) == expected
    assert run(resume=tmp_path / "validation-14") == expected[14:]


def test_the_sanity_check_does_not_shorten_validation(small_file):
    sanity, *validations = fit(train_loader(small_file), validation_loader(small_file)).validations
    assert len(sanity) == 2
    assert has_each_record_once(validations[0])
    assert validations == [validations[0]] * EPOCHS


def test_validate_and_predict_see_every_record(small_file):
    model, loader = Model(), validation_loader(small_file)
    make_trainer().validate(model, loader, verbose=False)
    assert has_each_record_once(model.validations[0])
    assert make_trainer().predict(model, loader) == model.validations[0]


def test_an_epoch_cut_short_by_limit_train_batches_is_followed_by_a_new_one(small_file, expected):
    steps = fit(train_loader(small_file), limit_train_batches=3).steps
    assert steps == [step for number, step in enumerate(expected) if number % STEPS < 3]


def test_the_manuals_callback_keeps_the_place_despite_estimated_stepping_batches(
    small_file, tmp_path, expected
):
    (code,) = (one.code for one in examples(ROOT / "docs/trainers.md") if "LoaderState" in one.code)
    exec(code.partition("\nloader =")[0], names := {})

    class Estimating(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == EPOCHS * STEPS
            return super().configure_optimizers()

    def run(resume=None):
        loader, model = train_loader(small_file), Estimating()
        callbacks = [names["LoaderState"](loader), *([] if resume else [Saver(tmp_path)])]
        make_trainer(callbacks=callbacks).fit(model, loader, ckpt_path=resume)
        return model.steps

    assert run() == expected
    for hook, done in [("batch", 13), ("batch", 20), ("epoch", 20)]:
        assert run(tmp_path / f"{hook}-{done}") == expected[done:], (hook, done)


def test_the_deepspeed_strategy_finds_a_loaders_batch_size(small_file):
    pytest.importorskip("deepspeed")
    model, strategy = Model(), lightning.pytorch.strategies.DeepSpeedStrategy()
    model.trainer = make_trainer()
    model.trainer._data_connector.attach_data(model, train_loader(small_file))
    strategy.connect(model)
    assert strategy._auto_select_batch_size() == BATCH_SIZE  # It trains only on a GPU.


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_plain_dataloader_reaches_all_of_a_mix(small_file, workers):
    reader = LmdbReader(small_file)
    dataset = CaptionDataset(Mix([reader[:20], reader[20:]], [1, 3]), crop=CenterCrop(8))
    torch.manual_seed(0)
    steps = fit(DataLoader(dataset, 20, shuffle=True, **workers), max_epochs=10).steps
    assert {image_id for step in steps for image_id in step["ids"]} == set(reader.ids())


def test_an_epoch_that_a_hook_sets_after_the_workers_start_loses_no_record(small_file, expected):
    dataset = make_dataset(small_file)

    class Setting(Model):
        def on_train_epoch_start(self):
            dataset.set_epoch(self.current_epoch)

    steps = fit(DataLoader(dataset, BATCH_SIZE, num_workers=2), model=Setting()).steps
    assert has_each_record_once(steps[:STEPS]) and steps[STEPS:] == expected[STEPS:]


def test_predictions_from_a_plain_dataloader_are_in_the_readers_order(small_file):
    dataset = make_dataset(small_file)
    steps = make_trainer().predict(Model(), DataLoader(dataset, 8))
    assert [image_id for step in steps for image_id in step["ids"]] == dataset.reader.ids()


def sampled(path, workers, kind=DataLoader):
    dataset = make_dataset(path)
    return kind(dataset, batch_sampler=dataset.batch_sampler(BATCH_SIZE), num_workers=workers)


def test_a_stock_dataloader_with_the_batch_sampler_resumes_at_an_epochs_edge(
    small_file, tmp_path, expected
):
    assert fit(sampled(small_file, 0), save_in=tmp_path).steps == expected
    assert fit(sampled(small_file, 0), resume=tmp_path / "epoch-20").steps == expected[20:]


def test_workers_that_began_before_the_epoch_was_set_are_refused(small_file, tmp_path, expected):
    assert fit(sampled(small_file, 2), save_in=tmp_path).steps == expected
    with pytest.raises(ValueError, match=r"set_epoch\(2\) came after.*Use a Loader"):
        fit(sampled(small_file, 2), resume=tmp_path / "epoch-20")


def test_a_stateful_dataloader_with_workers_resumes_twice_in_one_epoch(
    small_file, tmp_path, expected
):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def run(**options):
        return fit(sampled(small_file, 2, kind), save_in=tmp_path, max_epochs=1, **options).steps

    assert run() == expected[:STEPS]
    assert run(resume=tmp_path / "batch-1") == expected[1:STEPS]
    assert run(resume=tmp_path / "batch-8") == expected[8:STEPS]
