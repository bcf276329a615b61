"""What tells a stopped pack whether it may go on: digests of its settings and of its source.

They are digests of plain values, and never of a `repr`, so no class's name or address enters them.
"""

import json
import os
import uuid
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, is_dataclass
from functools import cache
from itertools import islice
from typing import Any

from xxhash import xxh3_128, xxh3_128_hexdigest

from captiondb.fs.local import file_stamp
from captiondb.fs.path import AnyPath
from captiondb.fs.transfers import prefetch
from captiondb.images.encoded import Encoded
from captiondb.packing.report import PartReport, Tally
from captiondb.packing.settings import PackSettings
from captiondb.sources.base import Item, Skip
from captiondb.sources.cells import digest_of
from captiondb.sources.spec import Source
from captiondb.store.write.entry import Entry
from captiondb.store.write.resume import Job


def job_of(settings: PackSettings, runner: str, *source: Any) -> Job:
    """Describe a pack by all that its finished parts depend on, besides their own items.

    Args:
        settings: The pack's settings.
        runner: What cuts the source into parts: `"threads"` or `"ray"`.
        *source: Plain facts about the source as a whole.
    """
    chosen = asdict(settings.image), settings.source.description, settings.shard_size, runner
    return {"release": _release(), "settings": _digest(*chosen), "source": _digest(*source)}


@cache
def _release() -> str:
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        return metadata.version("captiondb")
    return ""


class Checkpoint:
    """The `Progress` of a pack on one machine, which reads `items` in order.

    `reopen` gives the source anew, for when it turns out to have changed.
    """

    def __init__(
        self, source: Source, settings: PackSettings, tally: Tally, reopen: Callable[[], Source]
    ) -> None:
        facts = (
            source.spec.format,
            source.count,
            source.spec.tables[0].metadata,
            file_stamp(source.name),
        )
        self.job = job_of(settings, "threads", *facts)
        self.items: Iterator[Item | Skip] = iter(source.items)
        self.passed_over = 0  # items that an earlier run had packed
        self._tally, self._reopen = tally, reopen
        self._part, self._stamps = PartReport(), xxh3_128()

    def count(self, stamp: str, result: Entry | Skip | None) -> None:
        self._part.consumed += 1
        self._part.count(result)
        self._stamps.update(stamp.encode())

    @property
    def pending_skips(self) -> list[Skip]:
        """Those since the last commit, which the tally does not have yet."""
        return self._part.skips

    def end_part(self) -> dict[str, Any]:
        part, self._part = self._part, PartReport()
        part.stamp, self._stamps = self._stamps.hexdigest(), xxh3_128()
        self._tally.add(part)
        return vars(part)

    def resume(self, reports: list[Any]) -> bool:
        parts = list(map(PartReport.from_json, reports))
        packed = sum(part.consumed for part in parts)
        with closing(stamps_of(islice(self.items, packed))) as stamps:
            is_same = all(joined(islice(stamps, part.consumed)) == part.stamp for part in parts)
        if not is_same:
            self.items = iter(self._reopen().items)
            return False
        for part in parts:
            self._tally.add(part)
        self.passed_over = packed
        return True


def stamps_of(items: Iterable[Item | Skip]) -> Generator[str, None, None]:
    return prefetch(stamp_of, items, has_remote_image)


def joined(stamps: Iterable[str]) -> str:
    """Return the stamp of a part, given those of its items."""
    digest = xxh3_128()
    for stamp in stamps:
        digest.update(stamp.encode())
    return digest.hexdigest()


def has_remote_image(item: Item | Skip) -> bool:
    return isinstance(item, Item) and isinstance(item.image, AnyPath) and item.image.is_remote


def stamp_of(item: Item | Skip) -> str:
    """Changes if the item does. A file goes by its size and version, so it need not be read."""
    if isinstance(item, Skip):
        return _digest(item.image_id, item.reason)
    image = item.image
    if isinstance(image, AnyPath):
        image = image.stamp()
    elif isinstance(image, str | os.PathLike):
        image = file_stamp(image)
    elif isinstance(image, Encoded):
        image = image.format, digest_of(image)
    else:
        image = digest_of(image)
    return _digest(item.image_id, image, item.captions, item.extra)


def _digest(*values: Any) -> str:
    """Values that cannot be described have a digest that equals no other."""
    try:
        return xxh3_128_hexdigest(_to_json(values).encode())
    except (TypeError, ValueError, RecursionError):
        return uuid.uuid4().hex


def _plain(value: Any) -> Any:
    """Turn what JSON lacks into what it has."""
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Collection):
        return list(value)
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    raise TypeError


_to_json = json.JSONEncoder(default=_plain).encode
