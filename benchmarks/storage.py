"""Shards and object storage: against LitData from an S3 server, and against a single local file.

python -m benchmarks.storage COCO_ROOT LARGE_PHOTOS --peers PYTHON
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import captiondb
from benchmarks import workloads
from benchmarks.contenders.ours import packed
from benchmarks.latency import Delayed
from benchmarks.measuring import seconds
from benchmarks.workloads import BATCH, SIZE, WORKERS, WORKLOADS
from captiondb.fs.local import LocalPath
from captiondb.store.manifest import MANIFEST, Manifest, Shard
from tests import hub
from tests.services import Meter, S3Server, Scripted, aws_environment, file_answer

BLOCK = 16
SHARD_SIZE, SMALL_SHARD_SIZE = "64MB", "500kB"  # The first is that of LitData's chunks.


def sharded(folder: Path, size: str) -> Path:
    if not (folder / size / MANIFEST).exists():
        captiondb.pack(packed(folder, False), folder / size, shard_size=size)
    return folder / size


def loader_of(path: str | Path, batch_size: int = BATCH, **options: object) -> captiondb.Loader:
    reader = captiondb.LmdbReader(path, **options)
    dataset = captiondb.CaptionDataset(reader, crop=captiondb.RandomResizedCrop(SIZE), flip=0.5)
    return captiondb.Loader(dataset, batch_size, num_workers=WORKERS)


def epoch_of(loader: captiondb.Loader) -> Callable[[], int]:
    return lambda: sum(1 for _ in loader)


def first_epochs(folder: Path, url: str, count: int, arguments: argparse.Namespace) -> None:
    cache = arguments.work / "cache"
    build = [arguments.peers, "-m", "benchmarks.contenders", "litdata", "build", folder]
    subprocess.run([*build, folder.name], input=b"", check=True, capture_output=True)
    ours = f"{url}/{SHARD_SIZE}", cache
    tools = {
        "LitData": (arguments.peers, "litdata", f"{url}/litdata", cache),
        "captiondb": (sys.executable, "ours", *ours, "1"),
        f"captiondb, blocks of {BLOCK}": (sys.executable, "ours", *ours, str(BLOCK)),
    }
    results = {title: [] for title in tools}
    for _ in range(arguments.rounds + 1):  # In the first, the server works out its ETags.
        for title, (python, *rest) in tools.items():
            shutil.rmtree(cache, ignore_errors=True)
            os.sync()
            command = [python, "-m", "benchmarks.contenders.streaming", *rest]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.stdout.split()[:1] != [str(count)]:
                raise SystemExit(f"{title} did not give {count} images: {done.stdout}{done.stderr}")
            results[title].append([float(value) for value in done.stdout.split()[1:]])
    peer = np.array(results["LitData"][1:])
    for title, values in results.items():
        (first, whole), ratios = np.median(values[1:], 0), np.median(peer / values[1:], 0)
        print(
            f"  {title:26}first batch {first:.2f} s ({ratios[0]:.2f}x), "
            f"first epoch {count / whole:,.0f} images/s ({ratios[1]:.2f}x)",
            flush=True,
        )


def against_a_file(folder: Path, url: str, count: int, arguments: argparse.Namespace) -> None:
    shutil.rmtree(cache := arguments.work / "cache", ignore_errors=True)
    loaders = {"One local file": loader_of(packed(folder, False))}
    for size in (SHARD_SIZE, SMALL_SHARD_SIZE):
        loader = loader_of(sharded(folder, size))
        loaders[f"{loader.dataset.reader.info['shards']:,} local shards"] = loader
    loaders["S3, cached"] = loader_of(f"{url}/{SHARD_SIZE}", cache_dir=cache)
    jobs = {title: epoch_of(loader) for title, loader in loaders.items()}
    rounds = [seconds(jobs, lambda: None, 1) for _ in range(3 * arguments.rounds + 1)][1:]
    for title in jobs:
        speed = count / statistics.median(times[title] for times in rounds)
        ratio = statistics.median(times["One local file"] / times[title] for times in rounds)
        print(f"  {title:26}{speed:,.0f} images/s ({ratio:.2f}x)", flush=True)


def costs(folder: Path, url: str, count: int, server: S3Server) -> None:
    """Of an epoch without a cache. The server's time is not counted."""
    for block in (1, 16, 64):
        options = {"shuffle_block": block, "cache_limit": 0}
        spent = {}
        for place in (folder, url):
            loader = loader_of(f"{place}/{SHARD_SIZE}", **options)
            started = time.process_time()
            epoch_of(loader)()
            spent[place] = (time.process_time() - started) / count * 1e6
        meter = Meter(server.port)
        loader = loader_of(
            f"{url}/{SHARD_SIZE}", storage_options={"endpoint_url": meter.endpoint}, **options
        )
        epoch_of(loader)()
        meter.stop()
        size = loader.dataset.reader.info["size"]
        print(
            f"  Blocks of {block:<3}, for each image: {len(meter.log) / count:.2f} requests, "
            f"{meter.bytes_sent / size:.2f} of its {size / count / 1000:.0f} kB, "
            f"{spent[url]:,.0f} us of CPU ({spent[folder]:,.0f} from a disk)",
            flush=True,
        )


def fetched(folder: Path, url: str, server: S3Server) -> None:
    """For 1% of the records, without a cache. A second epoch has the index in memory."""
    meter, sizes = (
        Meter(server.port),
        {row[0]: row[1].stat().st_size for row in workloads.rows(folder)},
    )
    with (
        Scripted(lambda request: file_answer(request, folder / request.path[1:])) as web,
        hub.serving({"main": folder}) as stand_in,
    ):
        for title, place, options, logs in (
            ("S3", url, {"endpoint_url": meter.endpoint}, [meter.log]),
            ("HTTP", web.endpoint, {}, [web.log]),
            ("hf://", stand_in.url, stand_in.options, [stand_in.server.log, stand_in.cdn.log]),
        ):
            settings = {"percentage": 1, "by": "@position", "cache_limit": 0}
            settings["storage_options"] = options
            loader, ratios = loader_of(f"{place}/{SHARD_SIZE}", **settings), []
            for _ in range(2):
                used = sum(sizes[one] for batch in loader for one in batch["image_id"].tolist())
                ratios.append(sum(entry[-1] for log in logs for entry in log) / used)
                for log in logs:
                    log.clear()
            print(
                f"  1% from {title:6} fetches {ratios[1]:.2f}x its JPEGs' {used / 1e6:.1f} MB, and "
                f"{ratios[0]:.2f}x with the manifest and the index",
                flush=True,
            )
    meter.stop()


def packing(folder: Path, count: int, output: Path) -> None:
    started = time.process_time()
    settings = {"images": folder / "images", "short_edge_size": 256, "overwrite": True}
    captiondb.pack(folder / "captions.json", output, shard_size=SHARD_SIZE, **settings)
    spent = (time.process_time() - started) / count * 1e3
    print(f"  Packing at short edge 256: {spent:.1f} ms of CPU for each image", flush=True)


def billion(folder: Path) -> None:
    """A manifest of 100,000 shards. All are one real shard of 10,000 records, linked as needed."""
    shutil.rmtree(folder, ignore_errors=True)
    pixels = np.zeros((8, 8, 3), np.uint8)
    captiondb.pack(((i, pixels, ["a caption"]) for i in range(10_000)), folder, shard_size="1GB")
    real = captiondb.LmdbReader(folder)._selection.store.manifest.shards[0]
    manifest = Manifest(id_type="int", shard_size=10**9)
    for number in range(100_000):
        name = f"shard-{number:05d}-{number:032x}.lmdb"
        (folder / name).symlink_to(real.name)
        manifest.add(
            Shard(name, real.count, real.size, real.fingerprint, real.page_size, real.roots), {}
        )
    LocalPath(folder / MANIFEST).write_bytes(manifest.to_json())
    state = loader_of(folder, 256).state_dict() | {"epoch": 3, "consumed": 777_777_777}

    def resume() -> None:
        loader = loader_of(folder, 256)
        loader.load_state_dict(state)
        next(iter(loader))

    times = seconds({"open": lambda: captiondb.LmdbReader(folder), "resume": resume}, lambda: None)
    size = (folder / MANIFEST).stat().st_size / 1e6
    print(
        f"{manifest.count:,} records, in a manifest of {size:.0f} MB: opening {times['open']:.2f} "
        f"s; opening, resuming and a first batch {times['resume']:.2f} s"
    )


def main() -> None:
    parts = ["first", "local", "costs", "fetched", "packing", "billion"]
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--peers", help="The Python that has LitData, for the first epochs.")
    parser.add_argument(
        "--workloads", nargs="+", choices=["original", "256"], default=["original", "256"]
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--latency", type=float, default=30, help="Of a first epoch, in ms.")
    arguments = parser.parse_args()
    if "first" in arguments.parts and not arguments.peers:
        parser.error("the part 'first' needs --peers")
    arguments.work = arguments.work.resolve()

    folders = {name: workloads.prepared(name, arguments) for name in arguments.workloads}
    for name, folder in folders.items():
        sharded(folder, SHARD_SIZE)
        server, count = S3Server(arguments.work), WORKLOADS[name].count  # A workload is a bucket.
        print(WORKLOADS[name].title)
        server.start()
        try:
            if "first" in arguments.parts:
                distant = Delayed(server.port, arguments.latency / 1000)
                os.environ.update(aws_environment(distant.endpoint))
                first_epochs(folder, f"s3://{name}", count, arguments)
            os.environ.update(aws_environment(server.endpoint))
            if "local" in arguments.parts:
                against_a_file(folder, f"s3://{name}", count, arguments)
            if "costs" in arguments.parts:
                costs(folder, f"s3://{name}", count, server)
            if "fetched" in arguments.parts:
                fetched(folder, f"s3://{name}", server)
            if "packing" in arguments.parts and name == "original":
                packing(folder, count, arguments.work / "shrunk")
        finally:
            server.stop()
    if "billion" in arguments.parts:
        billion(arguments.work / "billion")


if __name__ == "__main__":
    main()
