"""Fine-tune SmolVLM on a subset of COCO, caption other images, and write COCO's results file.

    captiondb pack datasets/coco --split train -o train.lmdb
    captiondb pack datasets/coco --split val -o val.lmdb
    python examples/finetune_smolvlm.py train.lmdb val.lmdb --percentage 1

It needs transformers, and uses a GPU if there is one. pycocotools reads the results with `loadRes`.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from captiondb import ChatDataset, LmdbReader, Loader

PROMPT = "Describe this image in one sentence."


def train(model: Any, loader: Loader, epochs: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * len(loader))
    model.train()
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
                loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f} in {len(losses)} steps")


def caption(model: Any, processor: Any, loader: Loader) -> list[dict[str, Any]]:
    results = []
    model.eval()
    for batch in loader:
        ids = batch.pop("image_id").tolist()
        tokens = model.generate(**batch, max_new_tokens=32, do_sample=False)
        answers = tokens[:, batch["input_ids"].shape[1] :]
        texts = processor.batch_decode(answers, skip_special_tokens=True)
        for image_id, text in zip(ids, texts, strict=True):
            results.append({"image_id": image_id, "caption": text.strip()})
    return sorted(results, key=lambda result: result["image_id"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--percentage", type=float, default=1, help="Of the training images.")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--max-tokens", type=int, default=2048, help="In a batch.")
    parser.add_argument("--results", type=Path, default=Path("captions_results.json"))
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = AutoProcessor.from_pretrained(arguments.model)
    # One tile holds most of a COCO image's detail, and takes a tenth of the tokens.
    processor.image_processor.do_image_splitting = False
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=torch.float32)
    model.to(device)

    subset = LmdbReader(arguments.train).subset(arguments.percentage)
    dataset = ChatDataset(subset, processor, prompt=PROMPT)
    loader = Loader(dataset, max_tokens=arguments.max_tokens, device=device)
    train(model, loader, arguments.epochs, arguments.learning_rate)

    reader = LmdbReader(arguments.val)
    dataset = ChatDataset(reader, processor, prompt=PROMPT, generate=True, include=["image_id"])
    loader = Loader(dataset, max_tokens=arguments.max_tokens, device=device)
    results = caption(model, processor, loader)
    arguments.results.write_text(json.dumps(results))
    print(f"{arguments.results} has {len(results)} captions")


if __name__ == "__main__":
    main()
