"""WebDataset: tar shards, shuffled by shard and through a buffer, batched in the workers."""

import random
from pathlib import Path
from typing import Any

import webdataset

from benchmarks.contenders.files import AUGMENT
from benchmarks.workloads import BATCH, WORKERS, rows

_SHARDS = 10


def _sample(sample: dict[str, Any]) -> tuple[Any, str]:
    return AUGMENT(sample["jpg"]), random.choice(sample["json"])


def build(folder: Path, raw: bool) -> Any:
    shards = folder / "webdataset"
    if not shards.exists():
        records, new = rows(folder), folder / "webdataset.new"
        new.mkdir(exist_ok=True)
        with webdataset.ShardWriter(str(new / "%03d.tar"), len(records) // _SHARDS) as writer:
            for image_id, path, captions in records:
                writer.write({"__key__": str(image_id), "jpg": path.read_bytes(), "json": captions})
        new.rename(shards)
    dataset = webdataset.WebDataset(sorted(map(str, shards.iterdir())), shardshuffle=_SHARDS)
    dataset = dataset.shuffle(1000).decode("pil").map(_sample).batched(BATCH)
    return webdataset.WebLoader(
        dataset, batch_size=None, num_workers=WORKERS, persistent_workers=True
    )
