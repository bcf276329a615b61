"""A file or folder at a URL: as the server has it now, or as it was when first asked for."""

import re
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from html import unescape
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import unquote, urljoin, urlsplit

from captiondb.errors import CaptionDBError
from captiondb.fs import urls
from captiondb.fs.clients import GCS, PART_BYTES, S3, Address, Status, connect
from captiondb.fs.http import write_at
from captiondb.fs.path import PARTIAL, AnyPath, check_limit
from captiondb.fs.ranges import fetch_whole, open_ranges
from captiondb.fs.retries import CannotList, Denied
from captiondb.fs.transfers import (
    Download,
    PinnedFile,
    changed,
    known_to_exist,
    upload,
)

# Where an upload appears whole or not at all. Elsewhere it goes under another name first.
_ATOMIC = (*S3, *GCS, "az", "abfs", "abfss", "hf", "oss", "memory")
_UNSIZED = Status(None, "")  # of a file that a web server's index names
_LONGEST_INDEX = 1 << 30
# Any other page may link to only some of the files, and the rest would pass for missing.
_INDEX = re.compile(rb"<title>\s*(index of|directory listing (for|of)) ", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^>]*?href=(?:"([^"]*)"|'([^']*)')""", re.IGNORECASE)


class RemotePath(AnyPath):
    """Each question is a request, so it sees what has been written since it was made."""

    def __init__(self, address: Address) -> None:
        self.address = address

    def __str__(self) -> str:
        return str(self.address)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> str:
        return self.address.url

    def __truediv__(self, relative: str) -> "RemotePath":
        return RemotePath(self.address / relative)

    @property
    def name(self) -> str:
        return self.address.name

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.address.parent)

    @property
    def full_name(self) -> str:
        return self.address.url

    @property
    def is_remote(self) -> bool:
        return True

    @property
    def is_web(self) -> bool:
        return urls.is_web(self.address.url)

    def cached(self) -> "CachedRemotePath":
        base, rest = urls.split(self.address.url)
        start, mark, path = base.partition("://")
        url = start + mark + path.rstrip("/") + rest
        return CachedRemotePath(Address(url, self.address.options))

    def status(self) -> Status | None:
        """None unless it is a file."""
        if not self.is_web:
            return self.address.status()
        with suppress(FileNotFoundError):
            return PinnedFile(self.address).status
        return None

    def is_file(self) -> bool:
        return self.status() is not None

    def is_dir(self) -> bool:
        """An object store has no empty folders."""
        return bool(self.entries())

    def size(self) -> int:
        return self.cached().size()

    def stated_size(self) -> int | None:
        return status.size if (status := self.status()) else None

    def stamp(self) -> Status | None:
        return self.status()

    def entries(self) -> dict[str, Status | None]:
        """The status of each file in this folder, and None for each folder."""
        return (_web_index(self.address) or {}) if self.is_web else self.address.entries()

    def listdir(self) -> dict[str, bool]:
        return {name: status is None for name, status in self.entries().items()}

    def file_sizes(self) -> dict[str, int | None]:
        return {name: one and (one.size or 0) for name, one in self.entries().items()}

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return self.cached().open(mode)

    def read_bytes(self) -> bytes:
        return fetch_whole(self.address).data

    def copy_to(self, target: Path) -> None:
        with target.open("wb") as file:
            if self.is_web:  # The mirrors of one file may differ in their tags.
                fetch_whole(self.address, sink=partial(write_at, file))
            else:
                PinnedFile(self.address).copy_to(partial(write_at, file))

    def check_writable(self) -> None:
        if self.is_web:
            raise CaptionDBError(
                f"{self} cannot be written: a web server only serves files. Write to a folder or "
                "to an object store, such as s3://."
            )

    def check_file_name(self, example: str) -> None:
        self.check_writable()
        if not self.name or self.parent == self or str(self).endswith("/"):
            raise CaptionDBError(
                f"{self} is no file's name. Give one in a bucket or folder, such as {example}."
            )

    def publish(self, source: Path) -> None:
        self._put(source, source.stat().st_size)
        source.unlink()

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryDirectory(prefix="captiondb-") as folder:
            with (staged := Path(folder, "upload")).open("xb") as file:
                yield file
            self.publish(staged)

    def write_bytes(self, data: bytes) -> None:
        self._put(data, len(data))

    def _put(self, source: Path | bytes, size: int) -> None:
        url = self.address.url

        def whole(system: Any, path: str) -> None:
            atomic = urls.protocol_of(url) in _ATOMIC
            if not atomic:
                system.makedirs(system._parent(path), exist_ok=True)
            first = path if atomic else f"{path}.{uuid.uuid4().hex}{PARTIAL}"
            upload(system, url, first, source)
            if (arrived := connect(url, self.address.options)[0].size(first)) != size:
                raise OSError(f"{arrived:,} of {size:,} bytes arrived")
            if not atomic:
                system.mv(first, path)

        self.check_writable()
        try:
            self.address.call(whole, "written", "parts" if size >= 2 * PART_BYTES else "upload")
        except FileNotFoundError:
            raise CaptionDBError(
                f"{self} cannot be written: its bucket or folder does not exist. Make that first."
            ) from None

    def unlink(self) -> None:
        self.check_writable()
        with suppress(FileNotFoundError):
            self.address.call(lambda system, path: system.rm_file(path), "removed")


def _web_index(folder: Address) -> dict[str, Status | None] | None:
    """The entries of a folder, or None unless its web server makes an index of them."""
    try:
        answer = fetch_whole(folder / "", _LONGEST_INDEX)
    except FileNotFoundError:
        return None
    page, path = answer.data, answer.url_path.rstrip("/") + "/"
    if not _INDEX.search(page[:4096]) or len(page) >= _LONGEST_INDEX:
        return None
    entries = {}
    for quoted in _LINK.findall(page.decode(errors="replace")):
        link = urlsplit(urljoin(path, unescape("".join(quoted))))
        above, _, name = link.path.rstrip("/").rpartition("/")
        if name and not link.netloc and unquote(above) + "/" == unquote(path):
            entries[unquote(name)] = None if link.path.endswith("/") else _UNSIZED
    return entries


@dataclass
class _SharedCache:
    """What the paths that were made from one `CachedRemotePath` have learnt."""

    listings: dict[str, dict[str, Status | None] | str] = field(default_factory=dict)
    # The last download from a server without ranges: an annotation file is pinned several times.
    copy: tuple[str, Download] | None = None


class CachedRemotePath(RemotePath):
    """A folder is listed once, a web server's too, and a file is read as it was first seen.

    One that changes or goes away raises `Unreachable`. A file pickles as its URL and status,
    without its neighbours.
    """

    def __init__(self, address: Address, cache: _SharedCache | None = None) -> None:
        super().__init__(address)
        self._cache = cache or _SharedCache()
        # Not `cached_property`: before Python 3.12, all threads would wait for each request.
        self._pinned: PinnedFile | None = None
        self._status: Status | Literal[False] | None = False
        self._was_listed = False  # before it was pickled

    def __str__(self) -> str:
        return self._shown

    def __reduce__(self) -> tuple[Any, ...]:
        status = self._status if self._in_listing() in (False, _UNSIZED) else self.status()
        state = {"_status": status, "_pinned": self._pinned, "_was_listed": self._is_listed()}
        return CachedRemotePath, (self.address,), state

    def __truediv__(self, relative: str) -> "CachedRemotePath":
        return CachedRemotePath(self.address / relative, self._cache)

    def with_spellings(self, spellings: Callable[[str], list[str]]) -> list["CachedRemotePath"]:
        """With each spelling of its path, which is neither its login nor its query."""
        base, rest = urls.split(self.address.url)
        path = urls.shown(base).partition("://")[2]
        path = path if base.endswith(path) else ""
        start, options = base.removesuffix(path), self.address.options
        return [
            CachedRemotePath(Address(start + s + rest, options), self._cache)
            for s in spellings(path)
        ]

    @cached_property
    def _shown(self) -> str:
        return unquote(str(self.address)) if self.is_web else str(self.address)

    @property
    def _key(self) -> str:
        return self._shown if self.is_web else self.address.url

    @property
    def parent(self) -> "CachedRemotePath":
        above, (base, rest) = self.address.parent, urls.split(self.address.url)
        protocol = base.partition("://")[0]
        if above == self.address and (protocol == "memory" or rest.startswith("::")):  # no bucket
            above = Address(f"{protocol}://{rest}", above.options)
        return CachedRemotePath(above, self._cache)

    def cached(self) -> "CachedRemotePath":
        return self

    def prefetch_listings(self, folders: list[AnyPath]) -> None:
        list(self.map(lambda folder: folder.can_list(), folders))

    def entries(self) -> dict[str, Status | None]:
        """None stands for a folder. Raises `CannotList`."""
        if self._key not in self._cache.listings:
            self._cache.listings[self._key] = self._list()
        if isinstance(found := self._cache.listings[self._key], str):
            raise CannotList(found)
        return found

    def _list(self) -> dict[str, Status | None] | str:
        if self._in_listing() is None and not self._has_entry():
            return {}
        if not self.is_web:
            try:
                return self.address.entries()
            except Denied as error:
                return str(error)
        others = "that of an annotation file or a pattern such as 'shard-{000..012}.tar'"
        try:
            index = _web_index(self.address)
        except Denied as error:  # Servers answer so for a folder that they do not list, too.
            refusal = str(error).replace(str(self.address / ""), str(self), 1)
            return f"{refusal} If the URL is a folder's, give {others}."
        if index is not None:
            return index
        problem = f"{self} is no file, nor a folder that its server lists"
        return f"{problem}. Check the URL, or give {others}."

    def can_list(self) -> bool:
        with suppress(CannotList):
            self.entries()
            return True
        return False

    def _siblings(self) -> dict[str, Status | None] | None:
        found = self._cache.listings.get(self.parent._key)
        return found if isinstance(found, dict) and self.parent != self else None

    def _has_entry(self) -> bool:
        return self.name in (self._siblings() or ())

    def _in_listing(self) -> Status | Literal[False] | None:
        """As its folder's listing has it: None if it is no file, and False if none is at hand."""
        siblings = self._siblings()
        return False if siblings is None else siblings.get(self.name)

    def _is_listed(self) -> bool:
        return self._was_listed or bool(self._in_listing())

    def status(self) -> Status | None:
        """None unless it is a file. Where a listing tells, it costs no request."""
        if self._status is False:
            listed = self._in_listing()
            if listed is False or (listed and listed.size is None):
                try:
                    self._pinned = self._pinned or PinnedFile(self.address)
                    listed = self._pinned.status
                except FileNotFoundError:
                    self._went_away()
                    listed = None
            self._status = listed
        return self._status

    def _went_away(self) -> None:
        if self._is_listed() or self._status:
            raise changed(self.address) from None
        self._status = None

    def is_file(self) -> bool:
        return bool(self._in_listing() or self.status())

    def is_dir(self) -> bool:
        """What cannot be listed may be a folder, if it is no file."""
        if self._siblings() is not None:
            return self._has_entry() and not self._in_listing()
        with suppress(Denied):
            if self.is_file():
                return False
        return not self.can_list() or bool(self.entries())

    def read_limited(self, limit: int) -> bytes:
        """It takes one request, and a web server needs none before it to state the size."""
        size = None
        if not self.is_web or self._in_listing() is None:
            if not self.is_file():
                raise FileNotFoundError(2, "missing file")
            size = self.stated_size()
            check_limit(size or 0, limit)
        try:
            whole = fetch_whole(self.address, limit + 1)
        except FileNotFoundError:
            self._went_away()
            raise
        sent = whole.status.size if whole.status else None
        if None not in (size, sent) and size != sent:
            raise changed(self.address)
        if self.is_web:
            self._status = whole.status
        data = whole.data
        check_limit(sent or len(data), limit)
        return data

    def download(self) -> Download:
        """A local copy, which is kept until the next file is downloaded."""
        last = self._cache.copy
        if last is None or last[0] != self._key:
            last = self._cache.copy = None  # Its room is needed.
            last = self._cache.copy = self._key, self.pinned().download()
        return last[1]

    def pinned(self) -> PinnedFile:
        """The one version of the file that this path reads."""
        if not self.is_file():
            raise FileNotFoundError(2, "missing file")
        with known_to_exist(self.address):
            self._pinned = self._pinned or PinnedFile(self.address)
        return self._pinned

    def size(self) -> int:
        size = (self.status() or Status(0, "")).size
        return self.download().size if size is None else size

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        file = self.pinned()

        def read(start: int, end: int) -> bytes:
            return (file if file.serves(start, end) else self.download()).read(start, end)

        size = file.status.size
        return open_ranges(read, self.download().size if size is None else size)

    def opener(self, largest: int, stop: threading.Event) -> Callable[[], IO[bytes]]:
        file = self.pinned()
        if file.serves_ranges and self.size() > largest:
            return super().opener(largest, stop)
        copy = file.download(stop)
        return partial(open_ranges, copy.read, copy.size)
