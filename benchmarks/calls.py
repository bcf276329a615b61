"""Every public call and command beside the obvious alternative, on small and large inputs.

python -m benchmarks.calls COCO_ROOT LARGE_PHOTOS [--inputs NAME...] [--calls PATTERN]

The alternative is Hugging Face's `datasets`, with the same bytes in its Arrow files, or whichever
of pandas, Pillow and torchvision one would reach for.
"""

import contextlib
import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import warnings
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import imagehash
import lmdb
import numpy as np
import pandas
import torch
import webdataset
from loguru import logger
from PIL import Image
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchvision.transforms import v2

import captiondb
from benchmarks import workloads
from benchmarks.measuring import seconds
from benchmarks.workloads import WORKERS
from captiondb import CaptionDataset, ColumnWriter, LmdbReader, LmdbWriter, Loader, Mix
from captiondb.cli import app
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from captiondb.store.write.entry import plain_entry
from captiondb.store.write.outputs import open_output

_THUMBNAIL, _LEAST_PIXELS, _CLASSES, _LOOKUPS = 64, 10_000_000, 10, 1000
_FILES = 10_000  # the most pictures that a call decodes, if it can be given a part
_QUICK = 0.5  # seconds, below which a call is timed several times

INPUTS = {"thousand": 1000, "million": 1_000_000, "photographs": 64}


class Call(NamedTuple):
    """`scale` is what the alternative's time is multiplied by, if it is given only a part."""

    ours: Callable[[], object]
    alternative: str
    theirs: Callable[[], object]
    scale: float = 1


class Input:
    """The same records as files and a table, as a packed file, and as Arrow."""

    def __init__(self, name: str, arguments: Any) -> None:
        self.count = arguments.records if name == "million" else INPUTS[name]
        self.folder = arguments.work.resolve() / f"calls-{name}-{self.count}"
        self.file, self.arrow = self.folder / "records.lmdb", self.folder / "arrow"
        self.out, self.part = self.folder / "out", min(self.count, _FILES)
        self.is_large = name == "photographs"
        if not self.arrow.exists():
            self._write(arguments)

    def _write(self, arguments: Any) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / "images").mkdir(parents=True)
        photos = [path for folder in arguments.large for path in sorted(folder.glob("*.jpg"))]
        photos = [path for path in photos if np.prod(Image.open(path).size) >= _LEAST_PIXELS]
        pictures = [path.read_bytes() for path in photos] if self.is_large else _cut(photos)
        pictures = list(islice(pictures, self.part))
        texts = [captions for _, captions in workloads.coco_photos(arguments.coco)]
        random = np.random.default_rng(0)
        frame = pandas.DataFrame({"image_id": random.permutation(self.count) * 7})
        frame["captions"] = list(islice(cycle(texts), self.count))
        frame["label"] = random.integers(_CLASSES, size=self.count)
        fields = {"score": random.random(self.count).round(4), "tag": "t" + frame.label.map(str)}
        scores = frame[["image_id"]].assign(**fields)
        scores.to_csv(self.folder / "scores.csv", index=False)
        new = frame[["image_id"]].assign(caption=frame.captions.str[0])
        new.to_csv(self.folder / "captions.csv", index=False)
        listed = frame[: self.part].assign(image=[f"images/{n}.jpg" for n in range(self.part)])
        listed.to_json(self.folder / "records.jsonl", orient="records", lines=True)
        for name, data in zip(listed.image, cycle(pictures)):
            (self.folder / name).write_bytes(data)

        settings = ImageSettings()
        sink = open_output(self.file, replace=False, settings=vars(settings))
        images = cycle([encode(data, settings) for data in pictures])
        rows = zip(*(frame[name].tolist() for name in frame), strict=True)
        while run := list(islice(rows, 4096)):
            sink.extend([plain_entry(i, next(images), c, {"label": n}) for i, c, n in run])
        sink.finish()
        with ColumnWriter(self.folder / "scores.lmdb") as writer:
            writer.add_batch(scores.image_id.tolist(), score=scores.score.tolist())
        frame["image"] = list(islice(cycle(pictures), self.count))
        table = datasets.Dataset.from_pandas(frame).cast_column("image", datasets.Image())
        table.cast_column("label", datasets.ClassLabel(_CLASSES)).save_to_disk(self.arrow)

    def clear(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()

    @cached_property
    def reader(self) -> LmdbReader:
        return LmdbReader(self.file)

    @cached_property
    def table(self) -> Any:
        return datasets.load_from_disk(self.arrow)

    @cached_property
    def texts(self) -> Any:
        return self.table.remove_columns("image")


def _cut(photos: list[Path]) -> Any:
    """Thumbnails that all differ: random squares of the photographs."""
    random, opened = np.random.default_rng(0), [Image.open(path).reduce(4) for path in photos]
    for photo in cycle(opened):
        left, top = (random.integers(side - 2 * _THUMBNAIL) for side in photo.size)
        square = photo.crop((left, top, left + 2 * _THUMBNAIL, top + 2 * _THUMBNAIL))
        square.reduce(2).save(file := io.BytesIO(), "JPEG", quality=90)
        yield file.getvalue()


def _command(*arguments: object) -> Callable[[], object]:
    """In this process. What starting one costs is timed once, with `info`."""
    return partial(app, list(map(str, arguments)), standalone_mode=False)


def _python(*arguments: object) -> Callable[[], object]:
    command = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def _each(iterable: Any) -> None:
    deque(iterable, 0)


def _records(given: Input) -> dict[str, Call]:
    """The calls that read no image."""
    reader, table, texts, count = given.reader, given.table, given.texts, given.count
    rows = np.random.default_rng(0).integers(count, size=_LOOKUPS).tolist()
    ids = list(dict.fromkeys(reader.record(row).image_id for row in rows))
    wanted, scores = set(ids), given.folder / "scores.csv"
    joined = reader.join(given.folder / "scores.lmdb")

    def all_ids() -> list[int]:
        return texts.with_format("numpy")["image_id"][:].tolist()

    def by_id() -> None:
        row_of = {image_id: row for row, image_id in enumerate(all_ids())}
        _each(texts[row_of[image_id]] for image_id in ids)

    def merged() -> Any:
        return texts.to_pandas().merge(pandas.read_csv(scores), on="image_id")

    def is_low(record: captiondb.Record) -> bool:
        return record.extra["label"] < 5

    return {
        "LmdbReader(path)": Call(
            lambda: LmdbReader(given.file),
            "load_from_disk",
            lambda: datasets.load_from_disk(given.arrow),
        ),
        "record(i)": Call(
            lambda: _each(map(reader.record, rows)),
            "ds[i]",
            lambda: _each(texts[row] for row in rows),
        ),
        "by_id": Call(lambda: _each(map(reader.by_id, ids)), "a dict of ids", by_id),
        "records()": Call(
            lambda: _each(reader.records()), "ds.iter(1000)", lambda: _each(texts.iter(1000))
        ),
        "ids()": Call(reader.ids, "a column", all_ids),
        "digest()": Call(
            reader.digest,
            "SHA-256 of sorted ids",
            lambda: hashlib.sha256(str(sorted(all_ids())).encode()),
        ),
        "to_dataframe()": Call(reader.to_dataframe, "to_pandas", texts.to_pandas),
        "filter": Call(
            lambda: reader.filter(is_low),
            "ds.filter",
            lambda: texts.filter(lambda row: row["label"] < 5),
        ),
        "select": Call(lambda: reader.select(rows), "ds.select", lambda: table.select(rows)),
        "select_ids": Call(
            lambda: reader.select_ids(ids),
            "ds.filter",
            lambda: texts.filter(wanted.__contains__, input_columns="image_id"),
        ),
        "subset": Call(
            lambda: reader.subset(10),
            "shuffle and select",
            lambda: table.shuffle(0).select(range(count // 10)),
        ),
        "subset(stratify=)": Call(
            lambda: reader.subset(10, stratify="label"),
            "train_test_split",
            lambda: table.train_test_split(0.1, stratify_by_column="label"),
        ),
        "split": Call(
            lambda: reader.split([0.9, 0.1]),
            "train_test_split",
            lambda: table.train_test_split(0.1),
        ),
        "top": Call(
            lambda: reader.top("label", 10),
            "sort and select",
            lambda: table.sort("label", reverse=True).select(range(count // 10)),
        ),
        "weighted": Call(
            lambda: reader.weighted("label")[0],
            "WeightedRandomSampler",
            lambda: next(iter(WeightedRandomSampler(texts["label"][:], count))),
        ),
        "pairs()": Call(reader.pairs, "explode", lambda: texts.to_pandas().explode("captions")),
        "join": Call(lambda: reader.join(given.folder / "scores.lmdb"), "pandas' merge", merged),
        "top of a joined score": Call(
            lambda: joined.top("score", 10),
            "merge and nlargest",
            lambda: merged().nlargest(count // 10, "score"),
        ),
        "ColumnWriter.add_batch": Call(
            partial(_write_columns, given), "lmdb and pickle", partial(_write_pickles, given)
        ),
        "captiondb info, in a new process": Call(
            _python("-m", "captiondb", "info", given.file),
            "load_from_disk",
            _python("-c", f"import datasets; datasets.load_from_disk({str(given.arrow)!r})"),
        ),
        "captiondb stats": Call(_command("stats", given.file), "pandas", partial(_stats, texts)),
    }


def _embeddings(given: Input) -> Any:
    values = np.random.default_rng(0).random((250, 256), np.float32)
    return ((list(range(start, start + 250)), values) for start in range(0, given.part, 250))


def _write_columns(given: Input) -> None:
    with ColumnWriter(given.out / "columns.lmdb") as writer:
        for ids, values in _embeddings(given):
            writer.add_batch(ids, embedding=values)


def _write_pickles(given: Input) -> None:
    with lmdb.open(str(given.out / "plain"), map_size=1 << 34) as file, file.begin(write=True) as t:
        for ids, values in _embeddings(given):
            for image_id, value in zip(ids, values, strict=True):
                t.put(b"%d" % image_id, value.dumps())


def _stats(texts: Any) -> None:
    captions = texts.to_pandas().captions.explode()
    words = captions.str.lower().str.split()
    words.str.len().describe(), words.explode().value_counts(), captions.value_counts()


def _pictures(given: Input) -> dict[str, Call]:
    """The calls that read images."""
    reader, table = given.reader[: given.part], given.table.select(range(given.part))
    rows = np.random.default_rng(0).integers(given.count, size=min(given.count, _LOOKUPS)).tolist()
    out, scale = given.out, given.count / given.part
    size, batch = (224, 8) if given.is_large else (_THUMBNAIL, 64)
    cropping = partial(CaptionDataset, crop=captiondb.RandomResizedCrop(size), flip=0.5)
    dataset, mix = cropping(reader), cropping(Mix([reader[::2], reader[1::2]], [1, 1]))
    steps = v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    stored = table.cast_column("image", datasets.Image(decode=False))

    def cropped(rows: Any) -> Any:
        images = [steps(image.convert("RGB")) for image in rows["image"]]
        return {"image": images, "caption": [captions[0] for captions in rows["captions"]]}

    def epoch(dataset: Any) -> Callable[[], None]:
        return lambda: _each(DataLoader(dataset, batch, shuffle=True, num_workers=WORKERS))

    def packed() -> None:
        rows = datasets.Dataset.from_json(str(given.folder / "records.jsonl"), keep_in_memory=True)

        def checked(row: Any) -> Any:
            Image.open(path := given.folder / row["image"]).load()
            return {"image": path.read_bytes()}

        rows.map(checked, num_proc=WORKERS).save_to_disk(out / "arrow")

    def added() -> None:
        with LmdbWriter(out / "added.lmdb") as writer:
            for line in (given.folder / "records.jsonl").open():
                row = json.loads(line)
                writer.add(row["image_id"], given.folder / row["image"], row["captions"])

    def as_tars() -> None:
        with webdataset.ShardWriter(f"{out}/%03d.tar", verbose=0) as writer:
            for row in stored:
                image = row.pop("image")["bytes"]
                writer.write({"__key__": str(row["image_id"]), "jpg": image, "json": row})

    def as_files() -> None:
        listed = []
        for row in stored:
            (out / f"{row['image_id']}.jpg").write_bytes(row.pop("image")["bytes"])
            listed.append(row)
        (out / "captions.json").write_text(json.dumps(listed))

    def export(format: str) -> Callable[[], object]:
        return partial(captiondb.export, reader, out / "exported", format=format)

    theirs = epoch(table.with_transform(cropped))
    halves = [table.shard(2, number) for number in (0, 1)]
    return {
        "reader[i]": Call(
            lambda: _each(given.reader[row] for row in rows),
            "ds[i]",
            lambda: _each(np.asarray(given.table[row]["image"]) for row in rows),
        ),
        "Loader": Call(lambda: _each(Loader(dataset, batch)), "torchvision", theirs),
        "DataLoader": Call(epoch(dataset), "torchvision", theirs),
        "Mix": Call(
            lambda: _each(Loader(mix, batch)),
            "interleave_datasets",
            epoch(datasets.interleave_datasets(halves).with_transform(cropped)),
        ),
        "to_huggingface": Call(
            lambda: _each(captiondb.to_huggingface(reader)), "ds", lambda: _each(table)
        ),
        "pack": Call(
            lambda: captiondb.pack(given.folder / "records.jsonl", out / "packed.lmdb"),
            "decode, and save_to_disk",
            packed,
        ),
        "LmdbWriter.add": Call(added, "the same", packed),
        "export to parquet": Call(
            export("parquet"), "to_parquet", lambda: table.to_parquet(out / "rows.parquet")
        ),
        "export to webdataset": Call(export("webdataset"), "ShardWriter", as_tars),
        "export to folder": Call(export("folder"), "a loop", as_files),
        "export to coco": Call(export("coco"), "a loop", as_files),
        "verify": Call(
            lambda: captiondb.verify(given.file),
            "decode each",
            lambda: _each(DataLoader(table, 64, num_workers=WORKERS, collate_fn=len)),
            scale,
        ),
        "captiondb duplicates": Call(
            _command("duplicates", given.file),
            "imagehash, with no search",
            lambda: _each(DataLoader(table, 64, num_workers=WORKERS, collate_fn=_hashes)),
            scale,
        ),
    }


def _hashes(rows: list[Any]) -> list[str]:
    return [str(imagehash.phash(row["image"])) for row in rows]


def _edits(given: Input) -> dict[str, Call]:
    """The commands that write a dataset from another. `datasets` does not sync what it saves."""
    table, out, new = given.table, given.out, ("-o", given.out / "new.lmdb")

    def with_columns(name: str) -> None:
        ids = given.texts.select_columns("image_id").to_pandas()
        columns = ids.merge(pandas.read_csv(given.folder / name), "left").drop(columns="image_id")
        more = datasets.Dataset.from_pandas(columns)
        datasets.concatenate_datasets([table, more], axis=1).save_to_disk(out / "arrow")

    def edit(flag: str, name: str) -> Call:
        ours = _command("edit", given.file, flag, given.folder / name, *new)
        return Call(ours, "merge, and save_to_disk", partial(with_columns, name))

    return {
        "captiondb subset": Call(
            _command("subset", given.file, "--percentage", 10, *new),
            "select, and save_to_disk",
            lambda: table.shuffle(0).select(range(given.count // 10)).save_to_disk(out / "arrow"),
        ),
        "captiondb merge": Call(
            _command("merge", given.file, given.file, "--on-clash", "renumber", *new),
            "concatenate, and save_to_disk",
            lambda: datasets.concatenate_datasets([table, table]).save_to_disk(out / "arrow"),
        ),
        "captiondb edit --fields": edit("--fields", "scores.csv"),
        "captiondb edit --captions": edit("--captions", "captions.csv"),
    }


def _measure(call: Call, given: Input) -> tuple[float, float]:
    jobs = {"ours": call.ours, "theirs": call.theirs}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        times = seconds(jobs, given.clear, 1)
        quick = {name: job for name, job in jobs.items() if times[name] < _QUICK}
        times |= seconds(quick, given.clear)
    return times["ours"], times["theirs"] * call.scale


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--records", type=int, default=INPUTS["million"], help="Of `million`.")
    parser.add_argument("--calls", default="", help="A regular expression for their names.")
    arguments = parser.parse_args()
    logger.disable("captiondb")
    warnings.simplefilter("ignore")
    datasets.disable_caching()
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    for name in arguments.inputs:
        given = Input(name, arguments)
        calls = ({} if given.is_large else _records(given)) | _pictures(given) | _edits(given)
        print(f"\n{given.count:,} {'photographs' if given.is_large else 'thumbnails'}")
        for title, call in calls.items():
            if re.search(arguments.calls, title):
                ours, theirs = _measure(call, given)
                against = f"{theirs:9.4f} s {theirs / ours:8.2f}x  {call.alternative}"
                print(f"{title:34}{ours:9.4f} s {against}", flush=True)
        shutil.rmtree(given.out, ignore_errors=True)


if __name__ == "__main__":
    main()
