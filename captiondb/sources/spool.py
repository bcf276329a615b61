"""What a long source has to remember, kept on disk so that memory does not grow with it."""

import pickle
import sqlite3
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NoReturn

from captiondb.errors import CaptionDBError
from captiondb.sources.base import POSITION
from captiondb.store.base import ImageId
from captiondb.store.ids import id_key

_IN_MEMORY = 1 << 22
_BLOCK = 1 << 20


class Spool(Sequence[Any]):
    """A list in a temporary file, at 8 bytes of memory a value. It is filled, and then read."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)
        for value in values:
            self.append(value)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, value: Any) -> None:
        """Raises `RecursionError`, and adds nothing, for a value that is nested too deeply."""
        try:
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(value)))
        except OSError as error:
            _no_room(error.strerror)

    def __getitem__(self, number: Any) -> Any:
        self._file.seek(start := self._ends[number])
        return pickle.loads(self._file.read(self._ends[number + 1] - start))

    def __iter__(self) -> Iterator[Any]:
        start = 0
        while start < len(self):  # About a megabyte at a time, and at least one value.
            first = self._ends[start]
            stop = max(bisect_right(self._ends, first + _BLOCK) - 1, start + 1)
            self._file.seek(first)
            block = self._file.read(self._ends[stop] - first)
            for begin, end in pairwise(self._ends[start : stop + 1]):
                yield pickle.loads(block[begin - first : end - first])
            start = stop


class ClaimedIds:
    """The ids of a source so far, and where each is from, in about 2 MB of memory."""

    def __init__(self, source: str) -> None:
        self._source = source
        # With no name, SQLite keeps what outgrows its cache in a temporary file.
        self._table = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._table.close)
        self._table.execute("CREATE TABLE ids (key PRIMARY KEY, place) WITHOUT ROWID")

    def __contains__(self, image_id: ImageId) -> bool:
        return self._place(image_id) is not None

    def _place(self, image_id: ImageId) -> str | None:
        found = self._table.execute("SELECT place FROM ids WHERE key = ?", [id_key(image_id)])
        return next((place.decode(errors="surrogatepass") for (place,) in found), None)

    def claim(self, image_id: ImageId, where: str) -> None:
        """Refuses an id that has been claimed before, and names both places."""
        row = id_key(image_id), where.encode(errors="surrogatepass")
        try:
            self._table.execute("INSERT INTO ids VALUES (?, ?)", row)
        except sqlite3.IntegrityError:
            raise CaptionDBError(
                f"{self._source}: two images have the duplicate id {image_id!r}: "
                f"{self._place(image_id)} and {where}. Give each its own, or choose other ids "
                f"with --id-column ({POSITION} numbers them)."
            ) from None
        except sqlite3.OperationalError as error:
            _no_room(error)


def _no_room(cause: object) -> NoReturn:
    raise CaptionDBError(
        f"A temporary file cannot be written: {cause}. Make room for it, or set TMPDIR to another "
        "folder."
    ) from None
