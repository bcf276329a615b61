"""Column files: an epoch of latents against peers, writing, size, a large join, and a new score.

python -m benchmarks.columns --photographs COCO/val2017 --peers .venv-peers/bin/python
"""

import argparse
import io
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from collections import deque
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import cv2
import lmdb
import numpy as np
from loguru import logger
from PIL import Image

from benchmarks.contenders.latents import BATCH, SHAPES, values
from benchmarks.measuring import seconds
from captiondb import CaptionDataset, ColumnWriter, LmdbReader, Loader, RandomResizedCrop, pack
from captiondb.images.encoded import Encoded, ImageFormat
from captiondb.store.write.entry import plain_entry
from captiondb.store.write.outputs import open_output

_ROUNDS = 5
_MASKS = 256
_SIDE = 192  # of a raw picture, which is then about as large as one of COCO's JPEGs


def _dataset(path: Path, count: int, side: int) -> Path:
    """No picture is decoded here, so noise will do."""
    if not path.exists():
        data = np.random.default_rng(0).bytes(3 * side * side)
        image = Encoded(ImageFormat("raw", side, side, (side, side)), data)
        builder = open_output(path, replace=False, settings={})
        for image_id in range(count):
            builder.append(plain_entry(image_id, image, [f"A caption of picture {image_id}."], {}))
        builder.finish()
    return path


def _writing(folder: Path, count: int) -> None:
    """From batches in memory, until the file is on the disk."""
    path, plain = folder / "latents.lmdb", folder / "plain"
    batch = {name: np.stack([values(n)[name] for n in range(BATCH)]) for name in SHAPES}

    def write_columns(mode: str) -> None:
        with ColumnWriter(path, mode) as writer:
            for first in range(0, count, BATCH):
                writer.add_batch(range(first, first + BATCH), **batch)

    def write_plainly(sync: bool) -> None:
        with plain.open("wb", buffering=0) as file:
            for _ in range(0, count, BATCH):
                for array in batch.values():
                    file.write(array.data)
            if sync:
                os.fsync(file.fileno())

    jobs = {
        "a plain write, not synced": lambda: write_plainly(False),
        "a plain write, synced": lambda: write_plainly(True),
        "ColumnWriter, mode a": lambda: write_columns("a"),
        "ColumnWriter": lambda: write_columns("x"),
    }
    times = seconds(jobs, lambda: [one.unlink(missing_ok=True) for one in (path, plain)], _ROUNDS)
    raw = count // BATCH * sum(array.nbytes for array in batch.values())
    for name, taken in times.items():
        ratio = taken / times["a plain write, synced"]
        print(f"Writing {raw / 1e6:,.0f} MB, {name}: {taken:.2f} s, {ratio:.2f}x the synced write")
    print(f"File size: {path.stat().st_size / raw:.3f}x the raw bytes")


def _small_values(folder: Path, count: int) -> None:
    """Embeddings of 1 kB, where the work for each record is all that counts. Both sides sync."""
    path, reader = folder / "small.lmdb", LmdbReader(_dataset(folder / "tiny.lmdb", count, 1))
    batches = np.array_split(np.arange(count), count // 256)
    arrays = np.random.default_rng(0).standard_normal((len(batches[0]), 512)).astype(np.float16)

    def write_columns(mode: str, source: LmdbReader | None = None) -> None:
        with ColumnWriter(path, mode, source=source) as writer:
            for ids in batches:
                writer.add_batch(ids, embedding=arrays[: len(ids)])

    def write_plainly() -> None:
        with lmdb.open(str(path), 1 << 34, subdir=False, lock=False, sync=False) as file:
            for ids in batches:
                with file.begin(write=True) as transaction:
                    for image_id, array in zip(ids.tolist(), arrays, strict=False):
                        transaction.put(b"%d" % image_id, pickle.dumps(array))
            file.sync(True)

    jobs = {
        "lmdb and pickle": write_plainly,
        "add_batch": lambda: write_columns("x"),
        "add_batch, mode a": lambda: write_columns("a"),
        "add_batch with source=": lambda: write_columns("x", reader),
    }
    times = seconds(jobs, lambda: path.unlink(missing_ok=True), _ROUNDS)
    for name, taken in times.items():
        ratio = taken / times["lmdb and pickle"]
        print(f"A 1 kB embedding, {name}: {taken / count * 1e6:.1f} us, {ratio:.2f}x")


def _masks(folder: Path, photographs: Path) -> None:
    """On one thread. A mask has a photograph's size, and follows its outlines in 12 classes."""
    paths, files = sorted(photographs.glob("*.jpg"))[:_MASKS], {}
    for number, path in enumerate(paths):
        blurred = cv2.GaussianBlur(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), (0, 0), 4)
        Image.fromarray(blurred // 22).save(file := io.BytesIO(), "PNG")
        files[number] = file.getvalue()
    for name, images in ("photographs", dict(enumerate(paths))), ("masks", files):
        records = [(number, image, ["A caption."]) for number, image in images.items()]
        pack(records, folder / f"{name}.lmdb", overwrite=True)
    reader = LmdbReader(folder / "photographs.lmdb").join(mask=folder / "masks.lmdb")

    def epoch(include: list[str]) -> None:
        dataset = CaptionDataset(reader, crop=RandomResizedCrop(224), flip=0.5, include=include)
        deque(Loader(dataset, BATCH, num_workers=0), 0)

    def with_opencv() -> None:
        for data in files.values():
            mask = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            cv2.resize(mask, (224, 224), interpolation=cv2.INTER_NEAREST)

    jobs = {"with": lambda: epoch(["mask"]), "without": lambda: epoch([]), "cv2": with_opencv}
    times = {name: taken / len(paths) * 1e3 for name, taken in seconds(jobs, tuple, 9).items()}
    added = times["with"] - times["without"]
    print(
        f"A joined mask adds {added:.2f} ms to a sample; OpenCV decodes and resizes it in "
        f"{times['cv2']:.2f} ms, which is {times['cv2'] / added:.1f}x that"
    )


def _epochs(folder: Path, count: int, peers: str | None) -> None:
    """The tools take turns. The first epoch of each, which starts its workers, is not counted."""
    pythons = {"ours": sys.executable, "npz": sys.executable} | (
        {"litdata": peers} if peers else {}
    )
    speeds: dict[str, list[float]] = {tool: [] for tool in pythons}
    with ExitStack() as stack:
        running = {}
        for tool, python in pythons.items():
            command = [python, "-m", "benchmarks.contenders.latents", tool, folder, str(count)]
            log = stack.enter_context((folder / f"{tool}.log").open("w"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            running[tool] = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        for _ in range(1 + _ROUNDS):
            for tool, process in running.items():
                print(file=process.stdin, flush=True)
                if not (answer := process.stdout.readline()):
                    raise SystemExit(f"{tool} failed:\n{(folder / f'{tool}.log').read_text()}")
                speeds[tool].append(float(answer))
    medians = {tool: statistics.median(found[1:]) for tool, found in speeds.items()}
    for tool, speed in medians.items():
        print(f"An epoch, {tool}: {speed:,.0f} samples/s; ours is {medians['ours'] / speed:.1f}x")


def _joining(folder: Path, count: int) -> None:
    """Values were written in a shuffled order. A join reads no array, so they are small."""
    reader = LmdbReader(_dataset(folder / "many.lmdb", count, 1))
    shuffled = np.random.default_rng(0).permutation(count)
    for name, ranks, per_caption in ("one file", 1, []), ("8 parts, per_caption", 8, ["embedding"]):
        paths = [folder / f"many-{rank}-of-{ranks}.lmdb" for rank in range(ranks)]
        for rank, path in enumerate(paths):
            if not path.exists():
                _write_small_values(path, reader, shuffled[rank::ranks], per_caption)
        join = partial(reader.join, *paths)
        taken = seconds({name: join}, lambda: None)[name]
        tracemalloc.start()
        joined = join()
        held, most = (size / len(joined) for size in tracemalloc.get_traced_memory())
        tracemalloc.stop()
        print(
            f"A join of {count:,}, {name}: {taken:.2f} s; {held:.1f} bytes a record held, "
            f"{most:.0f} at most"
        )


def _write_small_values(
    path: Path, reader: LmdbReader, ids: np.ndarray, per_caption: list[str]
) -> None:
    with ColumnWriter(path, source=reader, per_caption=per_caption) as writer:
        for batch in np.array_split(ids, len(ids) // 1000 + 1):
            arrays = np.zeros((len(batch), 1, 4), np.float16)
            writer.add_batch(batch, score=batch / 2, latent=arrays, embedding=arrays)


_own_reads: list[int] = []


def _traffic(dataset: Path) -> np.ndarray:
    """The bytes that this process has read, mapped of the dataset, and written."""
    maps = Path("/proc/self/smaps").read_text()
    counts = dict(re.findall(r"(\w+): (\d+)", Path("/proc/self/io").read_text()))
    mapped = re.findall(rf"{re.escape(dataset.name)}\n(?:.*\n)*?Rss: +(\d+)", maps)
    _own_reads.append(len(maps))
    return np.array(
        [int(counts["rchar"]) - sum(_own_reads), 1024 * sum(map(int, mapped)), int(counts["wchar"])]
    )


def _scoring(dataset: Path) -> None:
    reader, stamp = LmdbReader(dataset), dataset.stat().st_mtime_ns
    with tempfile.TemporaryDirectory(dir=dataset.parent) as folder:
        next(reader.records())  # It loads the kernels.
        before = _traffic(dataset)
        with ColumnWriter(path := Path(folder, "scores.lmdb")) as writer:
            for record in reader.records():
                writer.add(record.image_id, score=len(record.captions[0]) / 100)
        kept = reader.join(path).filter(lambda record: record.extra["score"] > 0)
        read, mapped, written = (_traffic(dataset) - before) / len(kept)
    print(
        f"Adding a score and filtering by it, in bytes a record: {read:,.0f} read, {mapped:,.0f} "
        f"mapped and {written:,.0f} written; an image has {3 * _SIDE**2:,}. The dataset is "
        f"unchanged: {dataset.stat().st_mtime_ns == stamp}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python that has LitData")
    parser.add_argument("--count", type=int, default=3200, help="samples in an epoch")
    parser.add_argument("--joined", type=int, default=1_000_000, help="records in the large join")
    parser.add_argument("--photographs", type=Path, help="a folder of JPEGs, to time masks")
    parser.add_argument("--work", type=Path, help="keep the files here for the next run")
    options = parser.parse_args()
    logger.disable("captiondb")
    count = options.count // BATCH * BATCH
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.work or Path(scratch)) / f"columns-{count}-{options.joined}"
        folder.mkdir(parents=True, exist_ok=True)
        dataset = _dataset(folder / "images.lmdb", count, _SIDE)
        _writing(folder, count)
        _small_values(folder, max(options.joined // 10, 256))
        if options.photographs:
            _masks(folder, options.photographs)
        _epochs(folder, count, options.peers)
        _joining(folder, options.joined)
        _scoring(dataset)


if __name__ == "__main__":
    main()
