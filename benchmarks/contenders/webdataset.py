"""WebDataset: tar shards, shuffled by shard and through a buffer, batched in the workers."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import webdataset

from benchmarks.contenders.files import transform
from benchmarks.workloads import BATCH, WORKERS, Job, rows

_SHARDS = 10


def _sample(augment: Any, sample: dict[str, Any]) -> tuple[Any, str]:
    return augment(sample["jpg"]), random.choice(sample["json"])


def build(folder: Path, job: Job) -> Any:
    shards = folder / "webdataset"
    if not shards.exists():
        records, new = rows(folder), folder / "webdataset.new"
        new.mkdir(exist_ok=True)
        with webdataset.ShardWriter(str(new / "%03d.tar"), len(records) // _SHARDS) as writer:
            for image_id, path, captions in records:
                writer.write({"__key__": str(image_id), "jpg": path.read_bytes(), "json": captions})
        new.rename(shards)
    dataset = webdataset.WebDataset(sorted(map(str, shards.iterdir())), shardshuffle=_SHARDS)
    sample = partial(_sample, transform(job.recipe))
    dataset = dataset.shuffle(1000).decode("pil").map(sample).batched(BATCH)
    return webdataset.WebLoader(
        dataset, batch_size=None, num_workers=WORKERS, persistent_workers=True
    )
