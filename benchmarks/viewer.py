"""How soon `captiondb view` answers at 100,000 records, from a server that has just started.

python -m benchmarks.viewer
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loguru import logger

import captiondb
from tests.support import image_bytes, picture
from tests.viewer.support import chromium, command, settled

_COUNT, _ROUNDS = 100_000, 5
_PHOTOGRAPHS = 600  # The records after these have tiny pictures, to keep the file small.
_WORDS = (
    "a man woman dog cat table street kitchen plate of on with in next to sitting standing holding "
    "riding red white large small two people bus train field water pizza tennis"
)
_UNTIL_ANSWERED = """new Promise(resolve => {
  const main = document.querySelector("main");
  const full = () => main.querySelector("progress") && main.querySelectorAll("img").length === 60;
  const look = () => (main.ariaBusy === "false" || full()) && resolve();
  new MutationObserver(look).observe(main, { attributes: true, childList: true, subtree: true });
  look();
})"""


def _records(count: int) -> Iterator[tuple[Any, ...]]:
    """Shaped as COCO's are: 640 x 480, five captions of ten words, and extra fields."""
    rng, words = random.Random(0), _WORDS.split()
    large, tiny = (image_bytes(picture(*size), quality=90) for size in ((480, 640), (8, 8)))
    for i in range(count):
        captions = [" ".join(rng.choices(words, k=10)).capitalize() + "." for _ in range(5)]
        if i == count - 1:
            captions[-1] = "A zebra."
        extra = {
            "captions": [{"id": 5 * i + j} for j in range(5)],
            "date_captured": "2013-11-14 17:24:15",
            "file_name": f"{i:012d}.jpg",
            "license": 3,
            **{f"{site}_url": f"http://{site}.example/train2017/{i:012d}.jpg" for site in "ab"},
        }
        yield i, large if i < _PHOTOGRAPHS else tiny, captions, extra


def _visit(browser: Any, path: Path, searches: dict[str, str]) -> Iterator[tuple[str, float]]:
    """A page is timed until all its pictures are there."""
    started = time.perf_counter()
    with command(path) as (_, url):
        yield "Starting, until the URL is printed", time.perf_counter() - started
        with browser.new_page() as page:
            started = time.perf_counter()
            page.goto(url)
            settled(page)
            yield "The first page", time.perf_counter() - started
            for name, text in searches.items():
                page.fill("[type=search]", text)
                started = time.perf_counter()
                page.keyboard.press("Enter")
                page.evaluate(_UNTIL_ANSWERED)
                yield name, time.perf_counter() - started
                settled(page)
                yield f"{name}, until all matches are counted", time.perf_counter() - started
                assert "match" in page.inner_text(".status") and page.locator(".card img").count()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, default="build/viewer.lmdb", help="made if absent")
    path = parser.parse_args().file
    if not path.exists():
        logger.disable("captiondb")
        path.parent.mkdir(parents=True, exist_ok=True)
        captiondb.pack(_records(_COUNT), path)
    visits = [
        {
            "The first search, whose one match is the last record": "zebra",
            "A later search, for two common words": "red bus",
            "A later search, for an id": str(_COUNT // 2),
        },
        {"The first search, for two common words": "red bus"},
    ]
    times = defaultdict(list)
    with chromium() as browser:
        for searches in visits * _ROUNDS:
            for name, taken in _visit(browser, path, searches):
                times[name].append(taken)
    for name, values in times.items():
        print(f"{name}: median {statistics.median(values):.2f} s, slowest {max(values):.2f} s")


if __name__ == "__main__":
    main()
