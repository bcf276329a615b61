"""Time and memory to read annotations the size of COCO train, against `json.load` plus a dict.

    python benchmarks/annotations.py [--scales 1 10] [--repeats 3] [--with-images]

Each measurement runs in a fresh process. captiondb's includes making every record, with its extra
fields. Memory is the rise in the peak resident size. With --with-images the pictures are there too,
as empty files, and both sides also make each one's path and look for its file.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

IMAGES, CAPTIONS = 118_000, 592_000
WORDS = ["a", "man", "woman", "dog", "table", "street", "on", "with", "sitting", "large", "white"]


def images(count: int) -> Iterator[dict[str, Any]]:
    for number in random.Random(0).sample(range(count), count):
        name = f"{5 * number:012d}.jpg"
        yield {
            "license": 1 + number % 7,
            "file_name": name,
            "coco_url": f"http://images.example.org/train2017/{name}",
            "height": 480,
            "width": 640,
            "date_captured": "2013-11-14 11:18:45",
            "flickr_url": f"http://farm9.example.org/8186/{number:010d}_4e622c8349_z.jpg",
            "id": 5 * number,
        }


def annotations(count: int, image_count: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(1)
    for number in rng.sample(range(count), count):
        caption = " ".join(rng.choices(WORDS, k=10)).capitalize() + "."
        yield {"image_id": 5 * (number % image_count), "id": number, "caption": caption}


def write(root: Path, scale: int, with_images: bool) -> Path:
    path = root / "annotations" / "captions_train2017.json"
    path.parent.mkdir(parents=True)
    (root / "train2017").mkdir()
    with path.open("w") as file:
        file.write('{"info": {"year": 2017}')
        lists = images(IMAGES * scale), annotations(CAPTIONS * scale, IMAGES * scale)
        for name, entries in zip(("images", "annotations"), lists, strict=True):
            file.write(f', "{name}": [' + ",".join(map(json.dumps, entries)) + "]")
        file.write("}")
    for image in images(IMAGES * scale) if with_images else ():
        (root / "train2017" / image["file_name"]).touch()
    return path


def peer(path: Path, with_images: bool) -> Callable[[], int]:
    def parse() -> int:
        with path.open() as file:
            content = json.load(file)
        captions = defaultdict(list)
        for annotation in content["annotations"]:
            captions[annotation["image_id"]].append(annotation["caption"])
        found = content["images"]
        if with_images:
            folder = path.parent.parent / "train2017"
            found = [image for image in found if (folder / image["file_name"]).is_file()]
        return sum(len(captions[image["id"]]) for image in found)

    return parse


def ours(path: Path, with_images: bool) -> Callable[[], int]:
    from captiondb.sources.base import Item, SourceOptions
    from captiondb.sources.detect import open_captions, open_source

    def parse() -> int:
        source = (open_source if with_images else open_captions)(path, SourceOptions())
        return sum(len(item.captions) for item in source.items if isinstance(item, Item))

    return parse


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss starts from the parent's.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure_here(side: str, path: Path, with_images: bool) -> None:
    parse = {"peer": peer, "ours": ours}[side](path, with_images)
    before, started = peak_megabytes(), time.perf_counter()
    captions = parse()
    print(json.dumps([time.perf_counter() - started, peak_megabytes() - before, captions]))


def measure(side: str, path: Path, scale: int, with_images: bool) -> tuple[float, float]:
    command = [sys.executable, __file__, "--measure", side, str(path)]
    command += ["--with-images"] if with_images else []
    output = subprocess.run(command, check=True, capture_output=True).stdout
    seconds, megabytes, captions = json.loads(output)
    if captions != CAPTIONS * scale:
        raise SystemExit(f"{side} read {captions:,} captions of {CAPTIONS * scale:,}")
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--with-images", action="store_true")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with_images = arguments.with_images
    if arguments.measure:
        return measure_here(arguments.measure[0], Path(arguments.measure[1]), with_images)

    print("| Images | json.load + dict | captiondb | Time ratio | Memory ratio |")
    print("|---|---|---|---|---|")
    for scale in arguments.scales:
        with tempfile.TemporaryDirectory() as root:
            path = write(Path(root), scale, with_images)
            runs = [
                [measure(side, path, scale, with_images) for side in ("peer", "ours")]
                for _ in range(arguments.repeats)
            ]
        theirs, own = (min(side) for side in zip(*runs, strict=True))
        cells = [f"{seconds:.2f} s, {megabytes:,.0f} MB" for seconds, megabytes in (theirs, own)]
        ratios = f"{own[0] / theirs[0]:.2f} | {own[1] / theirs[1]:.2f}"
        print(f"| {IMAGES * scale:,} | {' | '.join(cells)} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
