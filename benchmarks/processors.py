"""Images per second and memory with `image_processor=`, against calling the processor on files.

python -m benchmarks.processors COCO_ROOT LARGE_PHOTOS
"""

import gc
import random
import statistics
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from loguru import logger
from PIL import Image
from torch.utils.data import DataLoader

import captiondb
from benchmarks import workloads
from benchmarks.workloads import WORKERS, Row

_BATCH, _CONTRASTIVE = 8, {"NaFlex": 64, "CLIP": 64}  # Such models train on larger batches.
# The published settings, and how many images the peer reads in a turn.
MODELS = {
    "Qwen2-VL": (partial(transformers.Qwen2VLImageProcessor, max_pixels=12_845_056), 192),
    "NaFlex": (transformers.Siglip2ImageProcessor, 512),
    "SmolVLM": (
        partial(
            transformers.SmolVLMImageProcessor,
            size={"longest_edge": 2048},
            max_image_size={"longest_edge": 512},
        ),
        32,
    ),
    "InternVL": (
        partial(transformers.GotOcr2ImageProcessor, size=448, crop_to_patches=True),
        96,
    ),
    "LLaVA-NeXT": (partial(transformers.LlavaNextImageProcessor, size=336, crop_size=336), 192),
    "CLIP": (transformers.CLIPImageProcessor, 512),
}
_OURS = "Loader", "bfloat16", "DataLoader"
_TURN = {"original": 1, "png": 1 / 2, "large": 1 / 4}  # of that many


def _sources(name: str, arguments: Any) -> tuple[list[Row], Path]:
    """The files, and the same bytes packed."""
    folder = workloads.prepared("large" if name == "large" else "original", arguments)
    rows = workloads.rows(folder)
    if name == "png":
        (folder / "png").mkdir(exist_ok=True)
        pairs = [(row, folder / "png" / f"{row[0]}.png") for row in rows[:256]]
        for (_, jpeg, _), png in pairs:
            if not png.exists():
                Image.open(jpeg).save(png, compress_level=3)
        rows = [(number, png, captions) for (number, _, captions), png in pairs]
    path = folder / f"{name}.processors.lmdb"
    if not path.exists():
        captiondb.pack([(n, file.read_bytes(), captions) for n, file, captions in rows], path)
    return rows, path


def _from_files(processor: Any, rows: list[Row]) -> dict[str, Any]:
    images = [[Image.open(path).convert("RGB")] for _, path, _ in rows]
    captions = [random.choice(own) for _, _, own in rows]
    return {**processor(images, return_tensors="pt"), "caption": captions}


def _megabytes() -> float:
    """Of this process and its workers, with pages that they share counted once."""
    own = psutil.Process()
    return sum(one.memory_full_info().pss for one in (own, *own.children())) / 1e6


def _speed(loader: Iterable[Any]) -> float:
    started = time.perf_counter()
    count = sum(len(batch["caption"]) for batch in loader)
    return count / (time.perf_counter() - started)


def measure(model: str, workload: str, arguments: Any) -> None:
    (rows, path), (build, count) = _sources(workload, arguments), MODELS[model]
    processor, size = build(), _CONTRASTIVE.get(model, _BATCH)
    count = max(round(count * _TURN[workload] / size / WORKERS), 1) * size * WORKERS
    # A `Loader` goes through the same images eight times over, so that its turn is as long.
    reader = captiondb.LmdbReader(path).select(list(range(count)) * 8)
    dataset = captiondb.CaptionDataset(reader, image_processor=processor)
    stock = {"num_workers": WORKERS, "persistent_workers": True, "shuffle": True}
    files = partial(_from_files, processor)
    loaders = {
        "Files": DataLoader(rows[:count], size, collate_fn=files, **stock),
        "Loader": captiondb.Loader(dataset, size, num_workers=WORKERS),
        "bfloat16": captiondb.Loader(dataset, size, num_workers=WORKERS, dtype=torch.bfloat16),
        "DataLoader": DataLoader(torch.utils.data.Subset(dataset, range(count)), size, **stock),
    }
    loaders = {title: loaders[title] for title in ("Files", *arguments.loaders)}
    memory = {}
    for title, loader in loaders.items():  # This turn also warms each up.
        gc.collect()
        before = _megabytes()
        memory[title] = max(_megabytes() for _, n in zip(loader, range(8), strict=False)) - before
    turns = [
        {title: _speed(one) for title, one in loaders.items()} for _ in range(arguments.rounds)
    ]
    for title in loaders:
        speed = statistics.median(turn[title] for turn in turns)
        ratio = statistics.median(turn[title] / turn["Files"] for turn in turns)
        figures = f"{speed:8,.1f} images/s {ratio:6.2f}x {memory[title]:7,.0f} MB"
        print(f"{model:12}{workload:10}{title:18}{figures}", flush=True)


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--workloads", nargs="+", choices=_TURN, default=list(_TURN))
    parser.add_argument("--loaders", nargs="+", choices=_OURS, default=_OURS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logger.disable("captiondb")
    for workload in arguments.workloads:
        for model in arguments.models:
            measure(model, workload, arguments)


if __name__ == "__main__":
    main()
