"""`pack --dry-run`: what a pack would make of the first records. Nothing is written."""

import os
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from captiondb.fs.path import AnyPath
from captiondb.fs.transfers import prefetch
from captiondb.packing.checkpoint import has_remote_image
from captiondb.packing.report import Report, described
from captiondb.packing.review import Review, pair_of
from captiondb.runtime.log import logger
from captiondb.runtime.text import count_text
from captiondb.sources.base import PREVIEWED, Item, Skip, Source


@dataclass(frozen=True)
class DryRun(Report):
    """A `Report` of the first records. `count` is of those whose image is there."""

    def __str__(self) -> str:
        return (
            f"Dry run of the first {count_text(self.count + self.skipped, 'record')}: found "
            f"{count_text(self.count, 'image')} with {count_text(self.captions, 'caption')}, and "
            f"would skip {self.skipped:,}. Nothing was written."
        )


def preview(source: Source, started: float) -> DryRun:
    pairs, skips = [], []
    items = Review(source).watch(islice(source.items, PREVIEWED))
    with closing(prefetch(_looked_up, items, has_remote_image)) as results:
        for item in results:
            if isinstance(item, Skip):
                skips.append(item)
            else:
                pairs.append(pair_of(item))
    for reason, count in Counter(skip.reason for skip in skips).most_common(3):
        first = next(skip for skip in skips if skip.reason == reason)
        logger.warning("Would skip {:,}, such as {}.", count, described(first))
    return DryRun(
        output="",
        format=source.format,
        count=len(pairs),
        captions=sum(len(pair.captions) for pair in pairs),
        skipped=len(skips),
        skipped_list=None,
        uncaptioned=sum(not pair.captions for pair in pairs),
        unlisted_files=0,
        dropped=0,
        resumed=0,
        size=0,
        fingerprint="",
        seconds=round(time.perf_counter() - started, 3),
    )


def _looked_up(item: Item | Skip) -> Item | Skip:
    if isinstance(item, Skip):
        return item
    image = Path(item.image) if isinstance(item.image, str | os.PathLike) else item.image
    if image is None or (isinstance(image, Path | AnyPath) and not image.is_file()):
        return Skip(item.image_id, item.where, "missing file")
    return item
