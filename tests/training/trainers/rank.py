"""One rank of a two-process job: `rank.py TRAINER FILE FOLDER first|second`.

The first launch trains undisturbed, then trains afresh until it is killed. The second resumes, and
then tries a stock DataLoader. Each of these runs leaves a journal in the folder. Imports are slow,
which is why a launch does several things.
"""

import json
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from captiondb import AspectBuckets, Loader
from tests.training.trainers.runs import EPOCHS, make_dataset, seen

BATCH_SIZE, STEPS = 3, 7  # on each rank, and in each epoch
SAVED_AFTER, KILLED_AFTER = STEPS + 3, STEPS + 5


class Run:
    def __init__(self, folder, name):
        self.name, self.steps = name, 0
        self.checkpoint = folder / "checkpoint"
        self.resumes = name == "resumed"
        self._journal = folder / f"{name}.{os.environ['RANK']}.jsonl"

    def note(self, entry):
        with self._journal.open("a") as file:
            print(json.dumps(entry), file=file)

    def trains_on(self, batch, epoch, model):
        if self.name == "killed" and self.steps == KILLED_AFTER:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps += 1
        weights = [parameter.flatten().tolist() for parameter in model.parameters()]
        self.note(seen(batch, epoch=epoch, weights=weights))

    @property
    def saves_now(self):
        return self.name == "killed" and self.steps == SAVED_AFTER

    @contextmanager
    def noting_a_refusal(self):
        try:
            yield
        except (TypeError, ValueError) as error:
            self.note({"error": str(error)})


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1)


def loss_of(model, batch):
    return (model(batch["image"].float().mean((2, 3)) / 255) - 1).square().mean()


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def stock_loader(path, world_size=None, **options):
    dataset = make_dataset(path, **options)
    return DataLoader(
        dataset, batch_sampler=dataset.batch_sampler(BATCH_SIZE, world_size=world_size)
    )


def under_torch(path, run):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    loader = Loader(make_dataset(path), BATCH_SIZE)
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    optimizer = make_optimizer(model)
    if run.resumes:
        saved = torch.load(run.checkpoint)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            run.trains_on(batch, epoch, model)
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            if run.saves_now and dist.get_rank() == 0:
                saved = {"model": model.state_dict(), "loader": loader.state_dict()}
                torch.save(saved, run.checkpoint)


def stock_under_torch(path, folder):
    run, loader = Run(folder, "stock"), stock_loader(path)
    for _ in range(EPOCHS):
        for batch in loader:
            run.note(seen(batch))


def under_lightning(path, run, loader=None, **options):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            run.trains_on(batch, self.current_epoch, self.model)
            return loss_of(self.model, batch)

        def on_train_batch_end(self, *_):
            if run.saves_now:
                self.trainer.save_checkpoint(run.checkpoint)

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                validation.note(seen(batch, epoch=self.current_epoch))

        def configure_optimizers(self):
            return make_optimizer(self)

    validation = Run(run.checkpoint.parent, f"{run.name}-validation")
    loaders = [
        Loader(make_dataset(path), BATCH_SIZE) if loader is None else loader,
        Loader(make_dataset(path, shuffle=False), 8),
    ]
    Run(run.checkpoint.parent, f"{run.name}-group").note(dist.is_initialized())
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(Model(), *loaders, ckpt_path=run.checkpoint if run.resumes else None)


def stock_under_lightning(path, folder):
    under_lightning(path, Run(folder, "stock"), stock_loader(path), use_distributed_sampler=False)
    run = Run(folder, "split-again")
    with run.noting_a_refusal():
        under_lightning(path, run, stock_loader(path))


def under_accelerate(path, run):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), make_model()
    model, optimizer, loader = accelerator.prepare(
        model, make_optimizer(model), Loader(make_dataset(path), BATCH_SIZE)
    )
    accelerator.register_for_checkpointing(loader)
    if run.resumes:
        accelerator.load_state(run.checkpoint)
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            run.trains_on(batch, epoch, model)
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            if run.saves_now:
                accelerator.save_state(run.checkpoint)


def stock_under_accelerate(path, folder):
    from accelerate import Accelerator, DataLoaderConfiguration

    def one_pass(name, loader, **options):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        run = Run(folder, name)
        with run.noting_a_refusal():
            for batch in accelerator.prepare(loader):
                run.note(seen(batch))

    stock_under_torch(path, folder)
    one_pass("split-again", stock_loader(path))
    one_pass("unsplit", stock_loader(path, world_size=1))
    one_pass("buckets", stock_loader(path, world_size=1, crop=AspectBuckets(32, step=8)))
    if dist.get_rank() == 0:  # The other rank would only wait for this one's batches.
        one_pass("dispatched", stock_loader(path), dispatch_batches=True)


TRAINERS = {
    "torch": (under_torch, stock_under_torch),
    "lightning": (under_lightning, stock_under_lightning),
    "accelerate": (under_accelerate, stock_under_accelerate),
}


def main(trainer, path, folder, launch):
    (train, try_stock), folder = TRAINERS[trainer], Path(folder)
    if launch == "first":
        train(path, Run(folder, "undisturbed"))
        train(path, Run(folder, "killed"))
    else:
        train(path, Run(folder, "resumed"))
        try_stock(path, folder)
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
