"""What a long source has to remember, kept on disk so that memory does not grow with it."""

import pickle
import sqlite3
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NoReturn, TypeVar

from captiondb.errors import CaptionDBError
from captiondb.sources.base import POSITION, Skip
from captiondb.store.base import ImageId
from captiondb.store.ids import id_key

Value = TypeVar("Value")

_IN_MEMORY = 1 << 22


def batched(values: Iterable[Value], size: int) -> Iterator[list[Value]]:
    rest = iter(values)
    while batch := list(islice(rest, size)):
        yield batch


class Spool(Sequence[Any]):
    """A list in a temporary file, which is filled a page at a time and then read.

    A row that cannot be pickled comes back as a `Skip`.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self._starts = array("q", [0]), array("q", [0])  # of each page
        self._cached: tuple[int, Sequence[Any]] = (-1, ())

    def __len__(self) -> int:
        return self._starts[-1]

    def add(self, page: Sequence[Any]) -> None:
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(_pickled(page)))
        except OSError as error:
            _no_room(error.strerror)
        self._starts.append(len(self) + len(page))

    def _page(self, number: int) -> Sequence[Any]:
        if number != self._cached[0]:
            self._file.seek(start := self._offsets[number])
            self._cached = number, pickle.loads(self._file.read(self._offsets[number + 1] - start))
        return self._cached[1]

    def pages(self) -> Iterator[Sequence[Any]]:
        return filter(None, map(self._page, range(len(self._starts) - 1)))

    def __getitem__(self, number: Any) -> Any:
        page = bisect_right(self._starts, number) - 1
        return self._page(page)[number - self._starts[page]]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.pages())


def _pickled(rows: Sequence[Any]) -> bytes:
    with suppress(Exception):  # Users' objects fail in many ways.
        return pickle.dumps(rows)
    if len(rows) > 1:
        return pickle.dumps([pickle.loads(_pickled([row]))[0] for row in rows])
    reason = "its fields are nested too deeply, or its values are damaged"
    return pickle.dumps([Skip(None, rows[0][0], reason)])


class ClaimedIds:
    """The ids of a source so far, and where each is from, in about 2 MB of memory."""

    def __init__(self, source: str) -> None:
        self._source = source
        # With no name, SQLite keeps what outgrows its cache in a temporary file.
        self._table = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._table.close)
        self._table.execute("CREATE TABLE ids (key PRIMARY KEY, place) WITHOUT ROWID")

    def claim(self, image_id: ImageId, where: str) -> None:
        """Refuses an id that has been claimed before, and names both places."""
        row = id_key(image_id), where.encode(errors="surrogatepass")
        try:
            self._table.execute("INSERT INTO ids VALUES (?, ?)", row)
        except sqlite3.IntegrityError:
            (place,) = self._table.execute(
                "SELECT place FROM ids WHERE key = ?", row[:1]
            ).fetchone()
            first = place.decode(errors="surrogatepass")
            raise CaptionDBError(
                f"{self._source}: two images have the duplicate id {image_id!r}: "
                f"{first} and {where}. Give each its own, or choose other ids "
                f"with --id-column ({POSITION} numbers them)."
            ) from None
        except sqlite3.OperationalError as error:
            _no_room(error)


def _no_room(cause: object) -> NoReturn:
    raise CaptionDBError(
        f"A temporary file cannot be written: {cause}. Make room for it, or set TMPDIR to another "
        "folder."
    ) from None
