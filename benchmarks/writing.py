"""Packing, editing and copying, each against its peer.

python -m benchmarks.writing COCO_ROOT LARGE_PHOTOS
"""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
from loguru import logger
from PIL import Image

import captiondb
from benchmarks import workloads
from benchmarks.contenders import ours, virtex
from benchmarks.measuring import seconds
from benchmarks.workloads import WORKERS
from captiondb.editing.copying import Target
from captiondb.editing.edit import recaption
from captiondb.editing.merge import merge
from captiondb.editing.subset import SubsetFlags, subset
from captiondb.sources.base import SourceOptions


def _copy(source: Path, target: Path) -> None:
    """Synced, as every file of ours is."""
    shutil.copyfile(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())


def _size_and_pixels(folder: Path, packed: Path) -> None:
    rows = workloads.rows(folder)
    with captiondb.LmdbReader(packed, shuffle=False) as reader:
        same = all(
            np.array_equal(reader[i][1], Image.open(path).convert("RGB"))
            for i, (_, path, _) in enumerate(rows[:200])
        )
    ratio = packed.stat().st_size / sum(path.stat().st_size for _, path, _ in rows)
    print(f"File against its source: {ratio:.3f}x the size; identical pixels: {same}")


def main() -> None:
    logger.disable("captiondb")
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--workload", choices=workloads.WORKLOADS, default="original")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    folder = workloads.prepared(arguments.workload, arguments)
    packed, rows = ours.packed(folder, raw=False), workloads.rows(folder)
    out, edited, new = folder / "out.lmdb", folder / "edited.lmdb", folder / "new.json"
    halves = [str(folder / f"half{number}.lmdb") for number in range(2)]
    with captiondb.LmdbReader(packed) as reader:
        for half, path in zip(reader.split([0.5, 0.5]), halves, strict=True):
            captiondb.pack(half, path, overwrite=True)
    shutil.copyfile(packed, edited)
    _size_and_pixels(folder, packed)
    rounds = count()

    def before() -> None:
        out.unlink(missing_ok=True)
        content, number = json.loads((folder / "captions.json").read_text()), next(rounds)
        for annotation in content["annotations"]:
            annotation["caption"] += f" {number}"
        new.write_text(json.dumps(content))

    def update() -> None:
        with captiondb.LmdbWriter(edited, "a") as writer:
            for image_id, _, captions in rows:
                writer.update(image_id, captions=captions)

    pack, copy = "captiondb pack", "copying the file"
    times = seconds(
        {
            pack: lambda: captiondb.pack(
                folder / "captions.json", out, images=folder / "images", workers=WORKERS
            ),
            "packing VirTex's way": lambda: virtex.write(folder, out),
            "scanning all captions": lambda: [
                r.captions for r in captiondb.LmdbReader(packed).records()
            ],
            "replacing all, by LmdbWriter": update,
            "replacing all, by edit": lambda: recaption(
                str(edited), str(new), SourceOptions(), append=False, target=None
            ),
            copy: lambda: _copy(packed, out),
            "subset of all, shuffled": lambda: subset(
                str(packed), Target(str(out)), SubsetFlags(count=len(rows))
            ),
            "merge of two halves": lambda: merge(halves, Target(str(out)), on_clash="error"),
        },
        before,
        rounds=arguments.rounds,
    )
    print(f"{'':30} seconds  pack's time over it  over the copy's time")
    for name, taken in times.items():
        print(f"{name:30}{taken:8.3f}{times[pack] / taken:20.2f}x{taken / times[copy]:21.2f}x")
    for path in (out, edited, new, *map(Path, halves)):
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
