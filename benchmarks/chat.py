"""`ChatDataset` against a processor on files, and the padding and start-up time of `max_tokens`.

python -m benchmarks.chat COCO_ROOT LARGE_PHOTOS
"""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from loguru import logger
from PIL import Image
from torch.utils.data import DataLoader

import captiondb
from benchmarks import workloads
from benchmarks.workloads import WORKERS, Row
from captiondb import ChatDataset, LmdbReader, Loader

BATCH, MAX_TOKENS, MANY = 8, 16_384, 100_000
TURN = {"SmolVLM": 32, "Qwen2-VL": 192}  # the conversations that the peer reads in a turn


def processor_of(model: str) -> Any:
    """Qwen's is built from its classes, around SmolVLM's tokenizer and template."""
    smol = transformers.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    if model == "SmolVLM":
        return smol
    smol.tokenizer.image_token = smol.image_token
    images = transformers.Qwen2VLImageProcessor(max_pixels=12_845_056)
    videos = transformers.Qwen2VLVideoProcessor()
    return transformers.Qwen2VLProcessor(images, smol.tokenizer, videos, smol.chat_template)


def conversation(number: int, captions: list[str]) -> list[dict[str, Any]]:
    """One to five answers of one or more captions each: 260 tokens of text on average."""
    rng, messages = random.Random(number), []
    for _ in range(rng.randint(1, 5)):
        answer = " ".join(rng.choices(captions, k=1 + int(rng.expovariate(1 / 5))))
        for role, text in ("user", "What else is in the picture?"), ("assistant", answer):
            messages.append({"role": role, "content": [{"type": "text", "text": text}]})
    messages[0]["content"].insert(0, {"type": "image"})
    return messages


def packed(path: Path, rows: list[Row], each: int) -> LmdbReader:
    """With `each` conversations about each photograph."""
    if not path.exists():
        with captiondb.LmdbWriter(path) as writer:
            for number, file, captions in rows:
                own = [conversation(number * each + n, captions) for n in range(each)]
                writer.add(number, file, conversations=own)
    return LmdbReader(path)


def _from_files(processor: Any, rows: list[Row]) -> Any:
    """As TRL's collator does it, which is less work: it labels the questions too."""
    images = [[Image.open(path).convert("RGB")] for _, path, _ in rows]
    texts = processor.apply_chat_template([conversation(n, own) for n, _, own in rows])
    batch = processor(text=texts, images=images, padding=True, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].where(batch["attention_mask"] == 1, -100)}


def _speed(loader: Iterable[Any]) -> float:
    started = time.perf_counter()
    return sum(len(batch["labels"]) for batch in loader) / (time.perf_counter() - started)


def rate(model: str, rows: list[Row], folder: Path) -> None:
    processor, count = processor_of(model), TURN[model]
    reader = packed(folder / "chat.lmdb", rows[: max(TURN.values())], 1)[:count]
    stock = {"num_workers": WORKERS, "persistent_workers": True, "shuffle": True}
    files = partial(_from_files, processor)
    loaders = {
        "Files": DataLoader(rows[:count], BATCH, collate_fn=files, **stock),
        "Loader": Loader(ChatDataset(reader.repeat(4), processor), BATCH, num_workers=WORKERS),
        "DataLoader": DataLoader(ChatDataset(reader, processor), BATCH, **stock),
    }
    _warm, *turns = [{title: _speed(one) for title, one in loaders.items()} for _ in range(4)]
    for title in loaders:
        speed = statistics.median(turn[title] for turn in turns)
        ratio = statistics.median(turn[title] / turn["Files"] for turn in turns)
        print(f"{model:10}{title:12}{speed:8,.1f} conversations/s {ratio:6.2f}x", flush=True)


def budget(model: str, rows: list[Row], folder: Path) -> None:
    processor = processor_of(model)
    reader = packed(folder / "chats.lmdb", rows[: MANY // 80], 80)
    with tempfile.TemporaryDirectory() as os.environ["CAPTIONDB_CACHE_DIR"]:
        for title in "first", "cached":
            started = time.perf_counter()
            dataset = ChatDataset(reader, processor)
            made = time.perf_counter()
            loader = Loader(dataset, max_tokens=MAX_TOKENS)
            steps, ended = len(loader), time.perf_counter()
            print(
                f"{model:10}{title:8}{len(dataset):,} conversations in {steps:,} batches: "
                f"{made - started:.1f} s for the dataset and {ended - made:.1f} s for the loader",
                flush=True,
            )
    for title, one in (
        ("max_tokens", loader),
        ("batch_size", Loader(dataset, len(dataset) // steps)),
    ):
        masks = [batch["attention_mask"] for batch, _ in zip(one, range(20), strict=False)]
        used, room = np.sum([(mask.sum(), mask.numel()) for mask in masks], axis=0)
        print(f"{model:10}{title:12}{1 - used / room:.1%} padding in 20 batches", flush=True)


def main() -> None:
    parser, parts = workloads.argument_parser(__doc__), {"rate": rate, "budget": budget}
    parser.add_argument("--models", nargs="+", choices=TURN, default=list(TURN))
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    logger.disable("captiondb")
    folder = workloads.prepared("original", arguments)
    for part in arguments.parts:
        for model in arguments.models:
            parts[part](model, workloads.rows(folder), folder)


if __name__ == "__main__":
    main()
