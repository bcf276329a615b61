"""What a pack has done so far, kept with each commit so that the same command can go on from it."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from captiondb.images.encoded import Encoded
from captiondb.packing.report import SkipList
from captiondb.packing.settings import Settings
from captiondb.sources.base import Item, Skip, Source
from captiondb.store.entry import Entry


@dataclass
class Tally:
    consumed: int = 0  # of the source's items
    chain: str = ""  # a hash of those
    captions: int = 0
    uncaptioned: int = 0
    dropped: int = 0  # by the user's transform


class Progress:
    def __init__(self, source: Source, settings: Settings, skips: SkipList) -> None:
        self.tally, self.skips = Tally(), skips
        self._strict = settings.strict
        self._new_skips: list[Skip] = []
        self._job = {
            "settings": _hash(asdict(settings.image), settings.source),
            "source": _hash(source.format, source.count, source.metadata, _status(source.name)),
        }

    def count(self, stamp: str, result: Entry | Skip | None) -> None:
        tally = self.tally
        tally.consumed, tally.chain = tally.consumed + 1, _hash(tally.chain, stamp)
        if isinstance(result, Entry):
            tally.captions += result.caption_count
            tally.uncaptioned += result.caption_count == 0
        elif result is None:
            tally.dropped += 1
        else:
            self.skips.add(result)
            self._new_skips.append(result)

    def note(self) -> dict[str, Any]:
        """For the commit that holds all that has been counted."""
        skips, self._new_skips = self._new_skips, []
        return {"job": self._job, "tally": asdict(self.tally), "skips": skips}

    def resume(self, notes: list[Any], items: Iterator[Item | Skip]) -> str | None:
        """Pass over the items that an earlier run packed, or say what has changed since."""
        for part, value in self._job.items():
            if notes[-1]["job"][part] != value:
                return part
        if self._strict and any(note["skips"] for note in notes):
            return "settings"
        tally, chain = Tally(**notes[-1]["tally"]), ""
        for item in islice(items, tally.consumed):
            chain = _hash(chain, stamp_of(item))
        if chain != tally.chain:
            return "source"
        self.tally = tally
        for note in notes:
            for skip in note["skips"]:
                self.skips.add(Skip(*skip))
        return None


def stamp_of(item: Item | Skip) -> str:
    """Changes if the item does. A file goes by its size and time, so that it need not be read."""
    if isinstance(item, Skip):
        return _hash(item.image_id, item.reason)
    image = item.image
    if isinstance(image, str | os.PathLike):
        image = _status(image)
    elif isinstance(image, Encoded):
        image = image.form, xxh3_128_hexdigest(image.data)
    elif isinstance(image, bytes):
        image = xxh3_128_hexdigest(image)
    else:
        with suppress(Exception):  # Encoding it will say what is wrong.
            pixels = np.ascontiguousarray(image)
            palette = image.getpalette() if hasattr(image, "getpalette") else None
            image = pixels.shape, xxh3_128(pixels.tobytes()).hexdigest(), palette
    return _hash(item.image_id, image, item.captions, item.extra)


def _status(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return status.st_size, status.st_mtime_ns
    return None


def _hash(*values: Any) -> str:
    return xxh3_128_hexdigest(ascii(values).encode())
