"""What every kind of stored dataset offers."""

import errno
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Sized
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from captiondb.errors import BadImage, CaptionDBError
from captiondb.images.encoded import Blobs, Bytes, Encoded, ImageFormat, Pixels
from captiondb.runtime.environment import without_collections
from captiondb.runtime.messages import with_late_progress
from captiondb.runtime.threads import map_in_order
from captiondb.store import conversations, pickles
from captiondb.store.ids import IdIndex, IdTable, scanned_id_table

ImageId = int | str
Keys = TypeVar("Keys", bound=Sequence[Any])
Value = TypeVar("Value")

_PREFETCHED = 256  # records that are fetched together

BAD_RECORD = "its id and captions fail their checksum"
BAD_IMAGE = "its image fails its checksum"
BAD_EXTRA = "its extra fields fail their checksum"
_OF_COLUMNS = {
    BAD_RECORD: "its id and its list of arrays fail their checksum",
    BAD_IMAGE: "its arrays fail their checksum",
    BAD_EXTRA: "its JSON values fail their checksum",
}


@dataclass(slots=True)
class Record:
    """A record without its image.

    Attributes:
        image_id: An int or a str, which no other record of the dataset has.
        captions: All of them, in their order.
        width: Of the stored image, once it is upright.
        height: Likewise.
        original_size: `(height, width)` before any resize.
        extra: The other fields, as JSON values.
    """

    image_id: ImageId
    captions: list[str]
    width: int
    height: int
    original_size: tuple[int, int]
    extra: dict[str, Any]

    @property
    def conversations(self) -> list[list[dict[str, Any]]]:
        """Each conversation about the picture, as transformers writes messages.

        Their answers are the captions. A record that has only captions has none.
        """
        return conversations.of(self.captions, self.extra)


class Location(msgspec.Struct, frozen=True, gc=False):
    """Where a record's image and extra fields are, in the store that holds them.

    Offsets and lengths are the index's hints, and 0 where it has none. The digests are the
    XXH3-64 that the record gives for them.
    """

    position: int
    image_offset: int = 0
    image_length: int = 0
    extra_offset: int = 0
    extra_length: int = 0
    image_digest: int | None = None  # None in a store that keeps no digests
    extra_digest: int = 0  # 0 if there are no extra fields
    image: Bytes | None = None  # the bytes themselves, if they came with the record
    extra: Bytes | None = None


class RecordHeader(msgspec.Struct, frozen=True, gc=False):
    """The small part of a record, which is enough to plan a sample."""

    position: int
    image_id: ImageId
    captions: list[str]
    format: ImageFormat
    location: Location
    inner: "RecordHeader | None" = (
        None  # in a store that wraps another: the record as that one gave it
    )
    caption_numbers: Sequence[int] | None = None  # which of `inner`'s these are, unless all


def record_of(header: RecordHeader, extra: dict[str, Any]) -> Record:
    format = header.format
    return Record(
        header.image_id, header.captions, format.width, format.height, format.original_size, extra
    )


def raw_header(
    position: int, image_id: ImageId, captions: list[str], pixels: Pixels
) -> RecordHeader:
    """Of a record that comes with its pixels."""
    size = pixels.shape[0], pixels.shape[1]
    location = Location(position, image=pixels.reshape(-1).data.toreadonly())
    return RecordHeader(position, image_id, captions, ImageFormat("raw", *size, size), location)


def changed_since(name: str) -> CaptionDBError:
    return CaptionDBError(f"{name} has changed since this reader was made. Make a new reader.")


class DiskFault(CaptionDBError):
    """The disk cannot give some bytes of a file. It may still give the others."""


def read_failure(name: str, error: OSError) -> CaptionDBError:
    if error.errno == errno.ESTALE:
        return CaptionDBError(
            f"{name} was replaced or removed from another machine while it was open. Make a new "
            "reader. On a network disk, give a new dataset a new name."
        )
    cure = "its permissions" if isinstance(error, PermissionError) else "the disk"
    kind = DiskFault if error.errno == errno.EIO else CaptionDBError
    return kind(f"{name} cannot be read: {error.strerror}. Check {cure}.")


class DamagedRecord(CaptionDBError):
    """One record cannot be read. The others may be valid."""

    reason = ""


class LostShard(CaptionDBError):
    """No record at `positions` can be read. Never skip them: the dataset may be a new one."""

    reason, positions = "", range(0)


def each_or_damage(
    read: Callable[[Keys], Sequence[Value]], keys: Keys
) -> list[Value | DamagedRecord]:
    """A batch read in which damage costs only its own record. Halving finds it in few reads."""
    try:
        return list(read(keys)) if keys else []
    except DamagedRecord as error:
        if len(keys) == 1:
            return [error]
    halves: Any = keys[: len(keys) // 2], keys[len(keys) // 2 :]
    return each_or_damage(read, halves[0]) + each_or_damage(read, halves[1])


class NotADataset(CaptionDBError):
    """The file or folder is something else."""


class UnreadableDataset(CaptionDBError):
    """The dataset is captiondb's own, but cannot be used as it is."""

    @staticmethod
    def broken(name: str, reason: str) -> "UnreadableDataset":
        return UnreadableDataset(f"{name} is damaged: {reason}. Copy or pack it again.")

    @staticmethod
    def newer(name: str, version: int, known: int) -> "UnreadableDataset":
        return UnreadableDataset(
            f"{name} has format version {version}, and this captiondb reads up to {known}. "
            "Upgrade captiondb."
        )


class UnknownId(CaptionDBError, KeyError):
    """No record has this id. It is a `KeyError`, with a message that prints as it is."""

    def __init__(self, name: str, image_id: ImageId | None = None) -> None:
        # With one argument it is a message, as when PyTorch rebuilds a worker's error.
        super().__init__(name if image_id is None else f"{name} has no image_id {image_id!r}.")


class HasRuns(Protocol):
    """Positions that are worked out as they are needed, as a selection's are."""

    count: int

    def runs(self, size: int) -> Iterator[list[int]]: ...


Positions = Sequence[int] | NDArray[np.int64] | HasRuns


def _runs(positions: Positions, size: int) -> Iterator[list[int]]:
    if not isinstance(positions, Sequence | np.ndarray):
        return positions.runs(size)
    runs = (positions[start : start + size] for start in range(0, len(positions), size))
    return (run.tolist() if isinstance(run, np.ndarray) else list(run) for run in runs)


class Store(ABC):
    """Records at positions `0` to `count - 1`. Any thread, and any forked child, may read them.

    A read gives the right value or raises `CaptionDBError`. The file is released with the last
    reference to the store.
    """

    name: str  # as the user gave it, for messages
    path: str  # absolute, or a URL without its secrets
    count: int
    fingerprint: str
    reopen: "Callable[[], Store]"  # pickles
    is_remote = False  # If so, each call may wait for the network: use those that take several.
    scan_size = 1024  # records that a scan reads together, if it reads no images
    lookup_cost = 0  # records that a scan reads in the time of one `position_of`
    read_whole = False  # A reader sets this if its epochs take in most of the records.
    has_id_index = True  # If not, listing its ids reads every image.
    holds_columns = False  # If so, its records are those of `columns.format`, and have no images.
    field_counts: Mapping[str, Mapping[str, int]] = {}  # as a header's `extra_fields`

    # What a store does. Each read takes any number of records.

    @abstractmethod
    def headers(
        self, positions: Sequence[int], *, images: bool = True, extras: bool = False
    ) -> list[RecordHeader]:
        """The records without their images and extra fields. The flags say if those come next."""

    def images(
        self, headers: Sequence[RecordHeader], into: NDArray[np.uint8] | None = None
    ) -> Blobs:
        """The images' bytes end to end, at the start of `into` if they fit there."""
        return Blobs.of([header.location.image or b"" for header in headers], into)

    def extras(self, headers: Sequence[RecordHeader]) -> list[dict[str, Any]]:
        return [{} for _ in headers]

    @abstractmethod
    def info(self) -> dict[str, Any]:
        """Facts about the whole, as JSON."""

    # What a store may do more quickly than these defaults.

    def prefetch(self, positions: Sequence[int], *, extras: bool = False) -> None:  # noqa: B027
        """These are about to be read one by one, with their images. The last two calls count."""

    def read_slices(
        self, headers: Sequence[RecordHeader], spans: NDArray[np.int64], out: NDArray[np.uint8]
    ) -> list[int]:
        """Copy a part of each image's bytes, given as `(start, length, place in out)`.

        It goes by hints alone, and may skip a part or give wrong bytes. So it returns the XXH3-64
        of each part as it now is in `out`, or 0 where it has skipped one.
        """
        return [0] * len(headers)

    def record_payloads(self, positions: Sequence[int]) -> list[bytes] | None:
        """The records' pickles. None unless all are valid, at hand, and as `headers` gives them."""
        return None

    def sizes(self) -> NDArray[np.uint32]:
        """Every image's height and width."""
        formats = (header.format for header in self.many_headers(range(self.count)))
        return np.array([(format.height, format.width) for format in formats], np.uint32).reshape(
            -1, 2
        )

    def id_table(self) -> IdTable:
        """Every id's key with its position, in no fixed order."""
        return scanned_id_table(self.ids(), self.id_type or "int")

    def position_of(self, image_id: ImageId) -> int | None:
        """Of the first record with this id. A store without an id table scans, once."""
        return self._id_index.position_of(image_id)

    # The rest is written in terms of those.

    def header(self, position: int) -> RecordHeader:
        return self.headers([position], images=False)[0]

    def image(self, header: RecordHeader) -> Encoded:
        return Encoded(
            header.format, header.location.image or self.images([header])[0].toreadonly()
        )

    def extra(self, header: RecordHeader) -> dict[str, Any]:
        return self.extras([header])[0]

    def record(self, position: int) -> Record:
        return self.records([position])[0]

    def records(self, positions: Sequence[int], *, captions: bool = True) -> list[Record]:
        """Without `captions`, a store may leave those out."""
        with without_collections():
            headers = self.headers(positions, images=False, extras=True)
            return list(map(record_of, headers, self.extras(headers)))

    def with_images(self, positions: Sequence[int]) -> list[tuple[RecordHeader, Encoded]]:
        headers = self.headers(positions)
        pairs = zip(headers, self.images(headers).views(), strict=True)
        return [(header, Encoded(header.format, data)) for header, data in pairs]

    def read_full(
        self, positions: Sequence[int]
    ) -> list[tuple[RecordHeader, Encoded, dict[str, Any]]]:
        """Each record with its image and its extra fields."""
        headers = self.headers(positions, extras=True)
        parts = zip(headers, self.images(headers).views(), self.extras(headers), strict=True)
        return [(header, Encoded(header.format, data), extra) for header, data, extra in parts]

    def finder(self, lookups: int) -> Callable[[ImageId], int | None]:
        """`position_of`, or for so many calls that a scan of the ids is quicker, its result."""
        is_few = lookups * self.lookup_cost < self.count
        return self.position_of if is_few else IdIndex(self.ids()).position_of

    def records_in(self, size: int) -> int:
        """How many whole records take about so many bytes. It is at least one."""
        return max(size * self.count // max(int(self.info()["size"]), 1), 1)

    def scan(
        self,
        read: Callable[[list[int]], Value],
        positions: Positions | None = None,
        *,
        size: int | None = None,
        threads: int = 0,
        ahead: int | None = None,
    ) -> Generator[Value, None, None]:
        """What `read` gives for each run of `size` positions, in order. By default, of them all.

        With `threads`, at most `ahead` runs are read early, by default two for each thread, so
        memory stays bounded. Closing the scan stops the threads.
        """
        positions = range(self.count) if positions is None else positions
        total = len(positions) if isinstance(positions, Sized) else positions.count
        runs = with_late_progress(_runs(positions, size or self.scan_size), total)
        return map_in_order(read, runs, threads, 2 * threads if ahead is None else ahead)

    def prefetched(self, positions: Positions) -> Generator[int, None, None]:
        """A scan for reading one by one. From a URL, a run is fetched while the last is read."""

        def fetch(run: list[int]) -> list[int]:
            self.prefetch(run, extras=True)
            return run

        runs = self.scan(fetch, positions, size=_PREFETCHED, threads=int(self.is_remote), ahead=1)
        with closing(runs):
            for run in runs:
                yield from run

    def many_headers(self, positions: Positions) -> Iterator[RecordHeader]:
        """Of any number of records, whose images are not wanted."""
        for headers in self.scan(partial(self.headers, images=False), positions):
            yield from headers

    def captions(self, positions: Sequence[int]) -> list[tuple[ImageId, list[str]]]:
        """The ids and captions of neighbours."""
        return [(header.image_id, header.captions) for header in self.many_headers(positions)]

    def ids_at(self, positions: Sequence[int]) -> list[ImageId]:
        if payloads := self.record_payloads(positions):
            with suppress(pickles.InvalidRecord):
                return pickles.load_ids(payloads)
        return [header.image_id for header in self.many_headers(positions)]

    def ids(self) -> Iterator[list[ImageId]]:
        """All of them, in order, a run at a time."""
        return self.scan(self.ids_at)

    @cached_property
    def id_type(self) -> str | None:
        """None if it is empty."""
        return self.info().get("id_type") or (
            type(self.header(0).image_id).__name__ if self.count else None
        )

    @cached_property
    def _id_index(self) -> IdIndex:
        return IdIndex(self.ids())

    def damaged(
        self, position: int, reason: str | BadImage, image_id: ImageId | None = None
    ) -> DamagedRecord:
        if self.holds_columns:
            reason = _OF_COLUMNS.get(str(reason), reason)
        which = f"record {position}" + ("" if image_id is None else f" (image_id {image_id!r})")
        error = DamagedRecord(
            f"{self.name}: {which} is damaged: {reason}. Copy or pack the file again; "
            "`captiondb verify` lists every damaged record."
        )
        error.reason = str(reason)
        return error

    @contextmanager
    def decoding(self, header: RecordHeader) -> Iterator[None]:
        """An image that does not decode is a damaged record."""
        try:
            yield
        except BadImage as error:
            raise self.damaged(header.position, error, header.image_id) from None

    def __reduce__(self) -> tuple[Any, ...]:
        """A store pickles as its address and fingerprint."""
        in_new_worker = get_spawning_popen() is not None
        return _reopen, (self.reopen, self.path, self.fingerprint, self.count, in_new_worker)


def by_store(
    stores: Sequence[Store], values: Sequence[Any], read: Callable[[Store, Any], list[Any]]
) -> list[Any]:
    """Have each store read its own values together. The results are in the values' order."""
    if stores.count(stores[0]) == len(stores):
        return read(stores[0], values)
    own = defaultdict(list)
    for store, value in zip(stores, values, strict=True):
        own[store].append(value)
    results = {store: iter(read(store, part)) for store, part in own.items()}
    return [next(results[store]) for store in stores]


def _reopen(
    reopen: Callable[[], Store], path: str, fingerprint: str, count: int, in_new_worker: bool
) -> Store:
    try:
        store = reopen()
        if store.fingerprint != fingerprint:
            raise changed_since(path)
    except CaptionDBError as error:
        if not in_new_worker:
            raise
        store = _Unavailable(path, fingerprint, count, str(error))
        store.reopen = reopen
    return store


class _Unavailable(Store):
    """Keeps an error until the first read. A worker that dies as it starts cannot report why."""

    def __init__(self, path: str, fingerprint: str, count: int, message: str) -> None:
        self.name = self.path = path
        self.fingerprint, self.count, self._message = fingerprint, count, message

    def _fail(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise CaptionDBError(self._message)

    headers = images = extras = info = _fail
