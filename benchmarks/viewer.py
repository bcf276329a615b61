"""How soon `captiondb view` answers, from a server that has just started.

python -m benchmarks.viewer

It times a first search at 100,000 records, and later ones at a million. The files take 1.1 GB.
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
from captiondb.store.read.opening import open_store
from captiondb.store.write.entry import plain_entry
from captiondb.store.write.outputs import open_output
from tests.support import image_bytes, picture
from tests.viewer.support import chromium, command, settled

_TARGET = 0.3  # seconds, until a search's first page shows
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
_FIRST = {
    "first search, whose one match is the last record": "zebra",
    "first search, for two common words": "red bus",
}
_LATER = {
    "later search, for two common words": "white dog",
    "later search, for a phrase": '"man riding"',
    "later search, for a word in most records": "a",
    "later search, whose one match is the last record": "giraffe",
    "later search, for an id": "54321",
}


def _made(folder: Path, count: int) -> Path:
    """Shaped as COCO's are: 640 x 480, five captions of ten words, and extra fields.

    Two pictures are packed and their bytes repeated, since packing a million takes minutes.
    """
    if (path := folder / f"viewer-{count}.lmdb").exists():
        return path
    pictures = [image_bytes(picture(480, 640), quality=90), picture(8, 8)]
    two = folder / "viewer-pictures.lmdb"
    captiondb.pack([(i, one, ["a"]) for i, one in enumerate(pictures)], two, overwrite=True)
    store, rng, words = open_store(two), random.Random(0), _WORDS.split()
    large, tiny = (image for _, image in store.with_images([0, 1]))
    builder = open_output(path, replace=False, settings=store.info()["settings"], metadata={})
    for i in range(count):
        captions = [" ".join(rng.choices(words, k=10)).capitalize() + "." for _ in range(5)]
        if i == count - 1:
            captions[-1] = "A zebra and a giraffe."
        extra = {"file_name": f"{i:012d}.jpg", "license": 3}
        builder.append(plain_entry(i, large if i < _PHOTOGRAPHS else tiny, captions, extra))
    builder.finish()
    return path


def _visit(browser: Any, path: Path, searches: dict[str, str]) -> Iterator[tuple[str, float]]:
    """A page is timed until all its pictures are there."""
    started = time.perf_counter()
    with command(path) as (_, url):
        yield "starting, until the URL is printed", time.perf_counter() - started
        with browser.new_page() as page:
            started = time.perf_counter()
            page.goto(url)
            settled(page)
            yield "the first page", time.perf_counter() - started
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
    parser.add_argument("--folder", type=Path, default="build", help="Files are made if absent.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    logger.disable("captiondb")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    visits = [(100_000, {name: text}) for name, text in _FIRST.items()]
    visits.append((1_000_000, dict([*_FIRST.items()][:1]) | _LATER))
    paths = {count: _made(arguments.folder, count) for count, _ in visits}
    times = defaultdict(list)
    with chromium() as browser:
        for count, searches in visits * arguments.rounds:
            for name, taken in _visit(browser, paths[count], searches):
                times[f"{count:,} records, {name}"].append(taken)
    print(f"The target is {_TARGET} s: for a first search at 100,000, and later ones at a million.")
    for name, values in times.items():
        print(f"{name}: median {statistics.median(values):.2f} s, slowest {max(values):.2f} s")


if __name__ == "__main__":
    main()
