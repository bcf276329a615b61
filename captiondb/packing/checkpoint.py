"""What a pack has done so far, kept with each commit so that the same command can go on from it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from captiondb.fs.local import file_stamp
from captiondb.fs.path import AnyPath, is_remote_path
from captiondb.fs.transfers import prefetch
from captiondb.images.encoded import Encoded
from captiondb.packing.report import SkipList
from captiondb.packing.settings import PackSettings
from captiondb.sources.base import Item, Skip, Source
from captiondb.store.write.entry import Entry


@dataclass(kw_only=True)
class PackCounts:
    """What a report says of the records, besides their number."""

    captions: int = 0
    uncaptioned: int = 0
    dropped: int = 0  # by the user's transform

    def count(self, result: Entry | Skip | None) -> None:
        if isinstance(result, Entry):
            self.captions += result.caption_count
            self.uncaptioned += result.caption_count == 0
        self.dropped += result is None


@dataclass
class SourcePosition(PackCounts):
    """How far a pack has read. Its fields are the keys of a commit's note."""

    consumed: int = 0  # of the source's items
    chain: str = ""  # a hash of those


class PackCheckpoint:
    """Makes each commit's note, and resumes from the notes if source and settings still match.

    The hashes are of `repr`s, and must stay as they are for a pack of an earlier release to resume.
    """

    def __init__(self, source: Source, settings: PackSettings, skips: SkipList) -> None:
        self.tally, self.skips = SourcePosition(), skips
        self._strict = settings.strict
        self._new_skips: list[Skip] = []
        self._job = {
            "settings": _hash(asdict(settings.image), settings.source.identity),
            "source": _hash(source.format, source.count, source.metadata, file_stamp(source.name)),
        }

    def count(self, stamp: str, result: Entry | Skip | None) -> None:
        tally = self.tally
        tally.consumed, tally.chain = tally.consumed + 1, _hash(tally.chain, stamp)
        tally.count(result)
        if isinstance(result, Skip):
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
        tally, chain = SourcePosition(**notes[-1]["tally"]), ""
        for stamp in prefetch(stamp_of, islice(items, tally.consumed), has_remote_image):
            chain = _hash(chain, stamp)
        if chain != tally.chain:
            return "source"
        self.tally = tally
        for note in notes:
            for skip in note["skips"]:
                self.skips.add(Skip(*skip))
        return None


def has_remote_image(item: Item | Skip) -> bool:
    return isinstance(item, Item) and is_remote_path(item.image)


def stamp_of(item: Item | Skip) -> str:
    """Changes if the item does. A file goes by its size and version, so it need not be read."""
    if isinstance(item, Skip):
        return _hash(item.image_id, item.reason)
    image = item.image
    if isinstance(image, AnyPath):
        image = image.stamp()
    elif isinstance(image, str | os.PathLike):
        image = file_stamp(image)
    elif isinstance(image, Encoded):
        image = image.form, xxh3_128_hexdigest(image.data)
    elif isinstance(image, bytes):
        image = xxh3_128_hexdigest(image)
    elif image is not None:
        image = _pixels(image)
    return _hash(item.image_id, image, item.captions, item.extra)


def _pixels(image: Any) -> Any:
    """What has none goes by its type, as its bytes and its `repr` would hold addresses."""
    with suppress(Exception):  # Encoding it will say what is wrong.
        pixels = np.ascontiguousarray(image)
        if not pixels.dtype.hasobject:
            palette = image.getpalette() if hasattr(image, "getpalette") else None
            return pixels.shape, xxh3_128_hexdigest(pixels.tobytes()), palette
    return type(image).__name__


def _hash(*values: Any) -> str:
    return xxh3_128_hexdigest(ascii(values).encode())
