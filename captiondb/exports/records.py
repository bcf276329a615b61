"""The records of an export, read ahead on threads and in bounded memory."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, Generic, TypeVar

from captiondb.errors import CaptionDBError
from captiondb.exports.pictures import Picture, picture_file
from captiondb.images.decode import decode
from captiondb.images.encoded import Encoded, Form, Pixels
from captiondb.runtime.text import progress_bar
from captiondb.runtime.threads import map_in_order, usable_cores
from captiondb.sampling.order import Indices
from captiondb.sources.packed import RUN, prefetched
from captiondb.store.base import ImageId, Store

Image = TypeVar("Image")

_MOST_THREADS = 8
_LONGEST_HINT = 60
# Hugging Face makes a split of the files that have such a word in their names.
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])", re.IGNORECASE
)


@dataclass(frozen=True)
class Row(Generic[Image]):
    number: int  # in the export, from 0
    image_id: ImageId
    captions: list[str]
    extra: dict[str, Any]
    form: Form
    image: Image

    @property
    def stem(self) -> str:
        """A short name without dots or slashes, unique even where case is ignored."""
        if isinstance(self.image_id, int) and self.image_id >= 0:
            return f"{self.image_id:012d}"
        words = re.findall("[A-Za-z0-9_]+", PurePosixPath(str(self.image_id)).stem)
        hint = "-".join(words)[:_LONGEST_HINT]
        return f"{self.number:09d}" + (f"-{hint}" if hint and not _SPLIT_WORD.search(hint) else "")


class Records:
    """Counts what it hands out. Closing it stops its threads."""

    def __init__(self, store: Store, positions: range | Indices) -> None:
        self.store, self._positions = store, positions
        self.info = store.info()
        self.captions = self.converted = 0
        self._running = ExitStack()

    def __len__(self) -> int:
        return len(self._positions)

    def close(self) -> None:
        self._running.close()

    def extras(self) -> Iterator[dict[str, Any]]:
        """A first pass, for a format whose layout depends on every record's fields."""
        records = chain.from_iterable(map(self.store.records, self._runs()))
        return (record.extra for record in self._shown(records, "Scanning"))

    def files(self) -> Iterator[Row[Picture]]:
        for row in self._rows(picture_file):
            self.converted += row.image.converted
            yield row

    def arrays(self) -> Iterator[Row[Pixels]]:
        return self._rows(decode)

    def require_unicode(self, row: Row[Picture]) -> None:
        """Arrow refuses a whole table for half a surrogate pair, as a cut-off emoji leaves."""
        try:
            "".join([str(row.image_id), *row.captions]).encode()
        except UnicodeError:
            raise CaptionDBError(
                f"{self.store.name}: image_id {row.image_id!r} has text that is not valid Unicode, "
                "which this format's readers refuse. Mend it, or export as webdataset or coco."
            ) from None

    def _runs(self) -> Iterator[list[int]]:
        for start in range(0, len(self), RUN):
            yield list(map(int, self._positions[start : start + RUN]))

    def _rows(self, convert: Callable[[Encoded], Image]) -> Iterator[Row[Image]]:
        threads = min(usable_cores(), _MOST_THREADS)
        positions = self._running.enter_context(closing(prefetched(self.store, self._runs())))
        rows = map_in_order(partial(self._row, convert), enumerate(positions), threads, 2 * threads)
        seen: set[ImageId] = set()
        for row in self._shown(self._running.enter_context(closing(rows)), "Exporting"):
            if self.info["format"] == "virtex":
                self._check_id(row.image_id, seen)
            self.captions += len(row.captions)
            yield row

    def _row(self, convert: Callable[[Encoded], Image], task: tuple[int, int]) -> Row[Image]:
        number, position = task
        head = self.store.head(position)
        with self.store.decoding(head):
            image = convert(self.store.image(head))
        extra = self.store.extra(head)
        return Row(number, head.image_id, head.captions, extra, head.form, image)

    def _check_id(self, image_id: ImageId, seen: set[ImageId]) -> None:
        """Nothing makes the ids of VirTex's files unique, or of one type."""
        if image_id in seen or type(image_id) is not type(next(iter(seen), image_id)):
            raise CaptionDBError(
                f"{self.store.name}: image_id {image_id!r} repeats, or is of another type than the "
                "ids before it. Pack the file with --id-column @position, and export that."
            )
        seen.add(image_id)

    def _shown(self, values: Iterable[Any], label: str) -> Iterable[Any]:
        bar: Iterable[Any] = self._running.enter_context(progress_bar(label, len(self), values))
        return bar
