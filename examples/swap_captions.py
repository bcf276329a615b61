"""Write new captions with a captioning model, and train with them for half of the samples.

    python examples/swap_captions.py train.lmdb captions.lmdb

The old captions stay in the dataset, and no image is copied. It needs transformers.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tiny_models import SIZE, WIDTH, clip, progress, train_clip
from transformers import BlipConfig, BlipForConditionalGeneration

from captiondb import CaptionDataset, CenterCrop, ColumnWriter, LmdbReader, Loader, Mix

WORDS = ["", "", "", "red", "green", "blue", "circle", "square", "triangle", "beside", "above"]


def make_captioner() -> Any:
    """BLIP, tiny and untrained, so its captions are nonsense."""
    torch.manual_seed(0)
    layers = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "initializer_range": 0.5}
    layers |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "sep_token_id": 2}
    config = BlipConfig(
        text_config=layers | text, vision_config=layers | {"image_size": SIZE, "patch_size": 8}
    )
    return BlipForConditionalGeneration(config).eval()


@torch.no_grad()
def recaption(reader: LmdbReader, path: Path) -> None:
    model = make_captioner()
    with ColumnWriter(path, source=reader) as writer:
        for batch in Loader(CaptionDataset(reader, crop=CenterCrop(SIZE)), 64, mean=0.5, std=0.25):
            rows = model.generate(batch["image"], max_new_tokens=5, do_sample=True).tolist()
            texts = [" ".join(["Seen:", *filter(None, (WORDS[i] for i in row))]) for row in rows]
            writer.add_batch(batch["image_id"], captions=[[text] for text in texts])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on old and new captions, half and half.")
    parser.add_argument("train", type=Path, help="a packed dataset")
    parser.add_argument("captions", type=Path, help="the column file, written unless it exists")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    torch.set_num_threads(1)  # The models are too small to gain from more.
    reader = LmdbReader(options.train)
    if not options.captions.exists():
        recaption(reader, options.captions)

    # A column named `captions` stands in for the records' own.
    mix = Mix([reader, reader.join(options.captions)], [1, 1], epoch_size=len(reader))
    dataset = CaptionDataset(mix, crop=CenterCrop(SIZE))
    seen: Counter[bool] = Counter()

    def batches() -> Iterator[dict[str, Any]]:
        for batch in Loader(dataset, 32, steps=options.steps, mean=0.5, std=0.25):
            seen.update(caption.startswith("Seen:") for caption in batch["caption"])
            yield batch

    print(progress(train_clip(clip(), batches())))
    print(f"{seen[True] / seen.total():.0%} of the samples had a new caption")


if __name__ == "__main__":
    main()
