"""Score each pair with a CLIP model, keep the best 30%, and train on those.

    python examples/filter_by_score.py train.lmdb scores.lmdb

The scores go in a file of their own, so the dataset is never rewritten. It needs transformers.
"""

import argparse
from pathlib import Path

import torch
from tiny_models import SIZE, clip, progress, token_ids, train_clip

from captiondb import CaptionDataset, CenterCrop, ColumnWriter, LmdbReader, Loader


@torch.no_grad()
def score(reader: LmdbReader, path: Path) -> None:
    model = clip().eval()
    dataset = CaptionDataset(reader, crop=CenterCrop(SIZE), caption="first")
    with ColumnWriter(path, source=reader) as writer:
        for batch in Loader(dataset, 64, mean=0.5, std=0.25):
            found = model(token_ids(batch["caption"]), batch["image"])
            similarities = (found.image_embeds * found.text_embeds).sum(1)
            writer.add_batch(batch["image_id"], clip_score=similarities)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on the pairs that CLIP scores best.")
    parser.add_argument("train", type=Path, help="a packed dataset")
    parser.add_argument("scores", type=Path, help="the column file, written unless it exists")
    parser.add_argument("--percentage", type=float, default=30)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    torch.set_num_threads(1)  # The models are too small to gain from more.
    reader = LmdbReader(options.train)
    if not options.scores.exists():
        score(reader, options.scores)

    best = reader.join(options.scores).top("clip_score", options.percentage)
    least = best.record(-1).extra["clip_score"]
    print(f"kept {len(best)} of {len(reader)} pairs, from {least:.4f} up")

    dataset = CaptionDataset(best, crop=CenterCrop(SIZE), caption="first")
    loader = Loader(dataset, 32, steps=options.steps, mean=0.5, std=0.25)
    print(progress(train_clip(clip(seed=1), loader)))


if __name__ == "__main__":
    main()
