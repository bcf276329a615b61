"""Files and folders at a URL, with the few methods of `Path` that sources use."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any, Literal
from urllib.parse import unquote

from captiondb.fs import http, urls
from captiondb.fs.ranged import open_ranged
from captiondb.fs.remote import Options, Remote, Status
from captiondb.fs.retries import Denied, Unreachable
from captiondb.fs.transfers import Copy, Version, changed, known_to_exist, read_whole

IN_FLIGHT = 32  # requests for small files
_UNSIZED = Status(None, "")  # of a file that a web server's index names


class Unlistable(Unreachable):
    """A folder's files may still be read, by whoever knows their names."""


@dataclass
class _Site:
    """What the places of one source have learnt."""

    listings: dict[str, dict[str, Status | None] | str] = field(default_factory=dict)
    # The last download from a server without ranges: an annotation file is opened several times.
    copy: tuple[str, Copy] | None = None


class RemotePlace:
    """A folder is listed once. A file pickles as its URL and status, without its neighbours."""

    def __init__(self, remote: Remote, site: _Site | None = None) -> None:
        self.remote, self._site = remote, site or _Site()
        # Not `cached_property`: before Python 3.12, all threads would wait for each request.
        self._version: Version | None = None
        self._status: Status | Literal[False] | None = False
        self._was_listed = False  # before it was pickled

    @classmethod
    def at(cls, url: str, options: Options) -> "RemotePlace":
        base, rest = urls.split(url)
        start, mark, path = base.partition("://")
        return cls(Remote(start + mark + path.rstrip("/") + rest, dict(options or {})))

    def __str__(self) -> str:
        return self._shown

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePlace) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        status = self._status if self._listed() in (False, _UNSIZED) else self.status()
        state = {"_status": status, "_version": self._version, "_was_listed": self._is_listed()}
        return RemotePlace, (self.remote,), state

    def __truediv__(self, relative: str) -> "RemotePlace":
        return RemotePlace(self.remote / relative, self._site)

    def respelt(self, spellings: Callable[[str], list[str]]) -> list["RemotePlace"]:
        """With each spelling of its path, which is neither its login nor its query."""
        base, rest = urls.split(self.remote.url)
        path = urls.shown(base).partition("://")[2]
        path = path if base.endswith(path) else ""
        start, options = base.removesuffix(path), self.remote.options
        return [RemotePlace(Remote(start + s + rest, options), self._site) for s in spellings(path)]

    @cached_property
    def _shown(self) -> str:
        return unquote(str(self.remote)) if self.is_web else str(self.remote)

    @property
    def _key(self) -> str:
        return self._shown if self.is_web else self.remote.url

    @property
    def is_web(self) -> bool:
        return urls.is_web(self.remote.url)

    @property
    def name(self) -> str:
        return self.remote.name

    @property
    def parent(self) -> "RemotePlace":
        above, (base, rest) = self.remote.parent, urls.split(self.remote.url)
        protocol = base.partition("://")[0]
        if above == self.remote and (protocol == "memory" or rest.startswith("::")):  # no bucket
            above = Remote(f"{protocol}://{rest}", above.options)
        return RemotePlace(above, self._site)

    def entries(self) -> dict[str, Status | None]:
        """None stands for a folder. Raises `Unlistable`."""
        if self._key not in self._site.listings:
            self._site.listings[self._key] = self._list()
        if isinstance(found := self._site.listings[self._key], str):
            raise Unlistable(found)
        return found

    def _list(self) -> dict[str, Status | None] | str:
        if self._listed() is None and not self._siblings_include_it():
            return {}
        if not self.is_web:
            try:
                return self.remote.entries()
            except Denied as error:
                return str(error)
        others = "that of an annotation file or a pattern such as 'shard-{000..012}.tar'"
        try:
            index = http.index(self.remote)
        except Denied as error:  # Servers answer so for a folder that they do not list, too.
            refusal = str(error).replace(str(self.remote / ""), str(self), 1)
            return f"{refusal} If the URL is a folder's, give {others}."
        if index is not None:
            return {name: None if is_folder else _UNSIZED for name, is_folder in index.items()}
        problem = f"{self} is no file, nor a folder that its server lists"
        return f"{problem}. Check the URL, or give {others}."

    def can_list(self) -> bool:
        with suppress(Unlistable):
            self.entries()
            return True
        return False

    def _siblings(self) -> dict[str, Status | None] | None:
        found = self._site.listings.get(self.parent._key)
        return found if isinstance(found, dict) and self.parent != self else None

    def _siblings_include_it(self) -> bool:
        return self.name in (self._siblings() or ())

    def _listed(self) -> Status | Literal[False] | None:
        """As its folder's listing has it: None if it is no file, and False if none is at hand."""
        siblings = self._siblings()
        return False if siblings is None else siblings.get(self.name)

    def _is_listed(self) -> bool:
        return self._was_listed or bool(self._listed())

    def status(self) -> Status | None:
        """None unless it is a file. Where a listing tells, it costs no request."""
        if self._status is False:
            listed = self._listed()
            if listed is False or (listed and listed.size is None):
                try:
                    self._version = self._version or Version(self.remote)
                    listed = self._version.status
                except FileNotFoundError:
                    self._went_away()
                    listed = None
            self._status = listed
        return self._status

    def _went_away(self) -> None:
        if self._is_listed() or self._status:
            raise changed(self.remote) from None
        self._status = None

    def is_file(self) -> bool:
        return bool(self._listed() or self.status())

    def is_dir(self) -> bool:
        """What cannot be listed may be a folder, if it is no file."""
        if self._siblings() is not None:
            return self._siblings_include_it() and not self._listed()
        with suppress(Denied):
            if self.is_file():
                return False
        return not self.can_list() or bool(self.entries())

    def read(self, most: int) -> bytes:
        """A small file, in one request. Nothing is read of one that is known to be over `most`."""
        if self.is_web and self._listed() is not None:
            try:
                data, answer = http.read(self.remote, most + 1)
            except FileNotFoundError:
                self._went_away()
                raise
            self._status = answer.status
            return data
        if (status := self.status()) is None:
            raise FileNotFoundError(2, "missing file")
        if status.size is None:
            with known_to_exist(self.remote):
                return self.remote.read()
        return read_whole(self.remote, status.size) if status.size <= most else b""

    def download(self) -> Copy:
        last = self._site.copy
        if last is None or last[0] != self._key:
            last = self._site.copy = None  # Its room is needed.
            last = self._site.copy = self._key, self.opened().download()
        return last[1]

    def opened(self) -> Version:
        if not self.is_file():
            raise FileNotFoundError(2, "missing file")
        with known_to_exist(self.remote):
            self._version = self._version or Version(self.remote)
        return self._version

    def size(self) -> int:
        size = (self.status() or Status(0, "")).size
        return self.download().size if size is None else size

    def open(self, mode: str) -> IO[bytes]:
        version = self.opened()

        def fetch(start: int, end: int) -> bytes:
            return (version if version.serves(start, end) else self.download()).read(start, end)

        size = version.status.size
        return open_ranged(fetch, self.download().size if size is None else size)
