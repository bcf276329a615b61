"""Train a tiny CLIP on the demo's shapes, on a CPU.

    captiondb demo demo/coco
    captiondb pack demo/coco --split train -o train.lmdb
    captiondb pack demo/coco --split val -o val.lmdb
    python examples/train_clip.py train.lmdb val.lmdb --checkpoint clip.pt

Stop it at any time: the same command goes on from the last checkpoint. For two ranks, put
`torchrun --nproc-per-node 2` in place of `python`.
"""

import argparse
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from captiondb import CaptionDataset, LmdbReader, Loader, RandomResizedCrop, Resize

SIZE, WORDS, VOCABULARY, WIDTH = 32, 12, 1024, 64
BATCH_SIZE = 50  # over all ranks
SAVE_EVERY = 25  # steps


class Clip(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in (3, 16), (16, 32), (32, WIDTH):
            layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
        # Two columns, so that the model can tell left from right.
        pool = [nn.AdaptiveMaxPool2d((1, 2)), nn.Flatten(), nn.Linear(2 * WIDTH, WIDTH)]
        self.vision = nn.Sequential(*layers, *pool)
        self.words = nn.Embedding(VOCABULARY, 16)
        self.text = nn.Sequential(
            nn.Flatten(), nn.Linear(WORDS * 16, 128), nn.ReLU(), nn.Linear(128, WIDTH)
        )

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        images, texts = self.vision(batch["image"]), self.text(self.words(batch["input_ids"]))
        return functional.normalize(images), functional.normalize(texts)


def tokenize(caption: str) -> list[int]:
    """Hashed words, which need no vocabulary file. 0 is left for padding."""
    words = caption.lower().rstrip(".").split()
    return [1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in words]


def make_loader(reader: LmdbReader, steps: int | None = None, **augmentation: Any) -> Loader:
    dataset = CaptionDataset(reader, tokenizer=tokenize, max_length=WORDS, pad_id=0, **augmentation)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return Loader(dataset, BATCH_SIZE // ranks, steps=steps, mean=0.5, std=0.25)


def gathered(rows: Tensor) -> Tensor:
    """Every rank's rows. This rank's own keep their gradient."""
    if not dist.is_initialized():
        return rows
    parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, rows.detach())
    parts[dist.get_rank()] = rows
    return torch.cat(parts)


def embed(model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The whole step's images and texts, less the padding that keeps ranks' batches equal."""
    images, texts = model(batch)
    valid = gathered(batch.get("valid", torch.ones(len(images), dtype=torch.bool)))
    return gathered(images)[valid], gathered(texts)[valid]


def contrastive_loss(images: Tensor, texts: Tensor) -> Tensor:
    logits, pairs = 10 * images @ texts.T, torch.arange(len(images))
    return (functional.cross_entropy(logits, pairs) + functional.cross_entropy(logits.T, pairs)) / 2


class Score(NamedTuple):
    loss: float
    accuracy: float  # how often an image ranks its own caption first among all of validation's
    images: int

    def __str__(self) -> str:
        return f"validation loss {self.loss:.3f}  accuracy {self.accuracy:.1%} of {self.images}"


class Training:
    """With `steps`, a pass over the loader is that many full batches, and not an epoch."""

    def __init__(
        self, train: LmdbReader, validation: LmdbReader, steps: int | None = None, seed: int = 0
    ) -> None:
        # A flip swaps "left" and "right" in the caption too, so the caption stays true.
        self.loader = make_loader(
            train, steps, crop=RandomResizedCrop(SIZE, scale=(0.8, 1)), flip=0.5
        )
        self.validation = make_loader(validation, crop=Resize(SIZE), caption="first")
        torch.manual_seed(seed)
        self.clip = Clip()
        self.model: nn.Module = self.clip
        if dist.is_initialized():
            self.model = nn.parallel.DistributedDataParallel(self.clip)
        self.optimizer = torch.optim.AdamW(self.clip.parameters(), 3e-3)
        self.step = 0

    def steps(self, until: int) -> Iterator[float]:
        """Train up to that step, and give each loss."""
        while self.step < until:
            for batch in self.loader:
                self.model.train()
                loss = contrastive_loss(*embed(self.model, batch))
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                self.step += 1
                yield loss.item()
                if self.step == until:
                    return

    @torch.no_grad()
    def score(self) -> Score:
        self.model.eval()
        pairs = [embed(self.model, batch) for batch in self.validation]
        images, texts = (torch.cat(side) for side in zip(*pairs, strict=True))
        found = (images @ texts.T).argmax(1) == torch.arange(len(images))
        return Score(
            contrastive_loss(images, texts).item(), found.float().mean().item(), len(found)
        )

    def _parts(self) -> dict[str, Any]:
        return {"model": self.clip, "optimizer": self.optimizer, "loader": self.loader}

    def save(self, path: Path) -> None:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        partial = path.with_name(path.name + ".partial")  # A kill must not spoil the last one.
        torch.save(state | {"step": self.step}, partial)
        partial.replace(path)

    def load(self, path: Path) -> None:
        state = torch.load(path, weights_only=True)
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.step = state["step"]


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("train", type=Path, help="the packed training split")
    parser.add_argument("validation", type=Path, help="the packed validation split")
    parser.add_argument("--steps", type=int, default=200, help="train up to this step")
    return parser


def main() -> None:
    parser = make_parser("Train a tiny CLIP on the demo's shapes.")
    parser.add_argument("--checkpoint", type=Path, help="save here, and resume if it exists")
    options = parser.parse_args()
    torch.set_num_threads(1)  # The model is too small to gain from more.
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    leads = not dist.is_initialized() or dist.get_rank() == 0

    training = Training(LmdbReader(options.train), LmdbReader(options.validation, shuffle=False))
    if options.checkpoint and options.checkpoint.exists():
        training.load(options.checkpoint)

    def report(note: str) -> None:
        score = training.score()  # Every rank takes part.
        if leads:
            print(f"step {training.step:4}  {note:10}  {score}", flush=True)

    report("resumed" if training.step else "untrained")
    for loss in training.steps(options.steps):
        if training.step % SAVE_EVERY == 0 or training.step == options.steps:
            if options.checkpoint and leads:  # The loader's state is the same on every rank.
                training.save(options.checkpoint)
            report(f"loss {loss:.3f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
