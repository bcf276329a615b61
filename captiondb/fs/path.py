"""`AnyPath`, the one type for a file or folder wherever it lies, and the rules for file names."""

import errno
import lzma
import os
import re
import shutil
import struct
import tarfile
import threading
import unicodedata
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from captiondb.errors import CaptionDBError
from captiondb.fs.retries import Denied, Unreachable
from captiondb.runtime.threads import map_in_order

Task = TypeVar("Task")
Result = TypeVar("Result")

PathLike = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

# What the standard library's readers raise for a damaged file.
READ_ERRORS = (
    *(OSError, EOFError, ValueError, OverflowError, MemoryError, RuntimeError, LookupError),
    *(struct.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError),
)
IN_FLIGHT = 32  # requests for small files
PARTIAL = ".captiondb-partial"  # ends the name of whatever is not finished
UNFINISHED = ".captiondb-unfinished"  # ends the name of a file that marks an upload under way
_TRANSIENT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE, errno.ETIMEDOUT)
_SEPARATORS = re.compile(r"[/\\]")
_CHUNK = 1 << 22


class FileTooLarge(Exception):
    """A file has at least `size` bytes, which is over the limit that it was read with."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


class NotRegularFile(Exception):
    """A folder, a pipe or a device was given for a file. Reading it might never end."""


class AnyPath(ABC):
    """A file or folder on a disk, at a URL or in a zip, in pathlib's words.

    It hashes, pickles, and works from any thread and after a fork. `str` shows no secret. A missing
    file raises `FileNotFoundError`; other failures raise `OSError` on a disk and `Unreachable` at a
    URL. Whatever is written appears whole, or the file stays as it was.
    """

    # Its name

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)

    @abstractmethod
    def __truediv__(self, relative: str) -> "AnyPath":
        """`relative` is a name, or several with slashes between them."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> "AnyPath":
        """A root, a bucket or a host is its own parent."""

    @property
    def full_name(self) -> str:
        """As `str`, but with a URL's secrets: for opening it again, and never for a message."""
        return str(self)

    def absolute(self) -> "AnyPath":
        """Without `..`, and independent of the working directory. Links stay."""
        return self

    def resolve(self) -> "AnyPath":
        """As `absolute`, with links followed."""
        return self

    def with_ending(self, ending: str) -> "AnyPath":
        """The file beside this one whose name has `ending` added. A bucket has it inside."""
        path = self.resolve() if self.name in ("", "..") else self
        if path.parent == path:
            return path / ending.lstrip(".")
        return path.parent / (path.name + ending)

    # Where it lies

    @property
    def local(self) -> Path | None:
        """The file on a disk, for whoever must map or lock it. None at a URL or in a zip."""
        return None

    @property
    def is_remote(self) -> bool:
        """Whether reading it waits for a server."""
        return False

    @property
    def archive(self) -> "AnyPath | None":
        """The zip that holds it."""
        return None

    def cached(self) -> "AnyPath":
        """For files that should not change: it and all paths made from it ask a server once."""
        return self

    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], at_once: int = IN_FLIGHT
    ) -> Generator[Result, None, None]:
        """Like `map`, for tasks that read here. At a URL, `at_once` of them wait for the server."""
        return map_in_order(function, tasks, at_once if self.is_remote else 0, 2 * at_once - 1)

    # What is there

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_visible_file(self) -> bool:
        """As `is_file`, but False where the credentials may not ask, as beside their folder."""
        with suppress(Denied):
            return self.is_file()
        return False

    @abstractmethod
    def size(self) -> int:
        """It downloads a file whose server gives no length."""

    def stated_size(self) -> int | None:
        """As `size`, or None where that would cost a download."""
        return self.size()

    @abstractmethod
    def stamp(self) -> object:
        """Plain values that change when the file does, found without reading it."""

    # Folders

    @abstractmethod
    def listdir(self) -> dict[str, bool]:
        """Whether each entry is a folder, by name. A folder that is not there has no entries."""

    def can_list(self) -> bool:
        """False where a server will not say what is in it, and `listdir` raises `CannotList`."""
        return True

    def file_sizes(self) -> dict[str, int | None]:
        """As `listdir`, with each file's size, and None for each folder."""
        entries = self.listdir().items()
        return {name: None if is_folder else (self / name).size() for name, is_folder in entries}

    def walk(self) -> Iterator[str]:
        """The relative path of each file below, but junk, in an order that the names alone fix."""
        return self._walk("", ())

    def _walk(self, prefix: str, above: tuple["AnyPath", ...]) -> Iterator[str]:
        if self.local:
            if (real := self.resolve()) in above:  # a link to a folder that holds it
                return
            above = (*above, real)
            if not os.access(str(real), os.R_OK | os.X_OK):
                raise CaptionDBError(f"{self} cannot be read. Change its permissions, or move it.")
        entries = self.listdir()
        self._refuse_unfinished(entries)
        names = sorted(filterfalse(is_junk, entries))
        if not all(map(str.isascii, names)):
            names.sort(key=composed)
        self.prefetch_listings([self / name for name in names if entries[name]])
        for name in names:
            if entries[name]:
                yield from (self / name)._walk(f"{prefix}{name}/", above)
            else:
                yield prefix + name

    def prefetch_listings(self, folders: list["AnyPath"]) -> None:  # noqa: B027
        """These folders, which were made from this path, are about to be listed."""

    def check_finished(self) -> None:
        """Refuses a folder into which an export is being uploaded."""
        if self.can_list():
            self._refuse_unfinished(self.listdir())

    def _refuse_unfinished(self, entries: dict[str, bool]) -> None:
        if any(name.endswith(UNFINISHED) for name in entries):
            raise CaptionDBError(
                f"{self} holds an export that has not finished. Wait for it, or remove it and "
                "export again."
            )

    # Reading

    @abstractmethod
    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        """A file that can seek."""

    def opener(self, largest: int, stop: threading.Event) -> Callable[[], IO[bytes]]:
        """For a file that will be read whole: one at a URL is downloaded now, until `stop` is set.

        One of over `largest` bytes is left to be read in ranges, if its server gives them.
        """
        return partial(self.open, "rb")

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def read_limited(self, limit: int) -> bytes:
        """All of a file from outside. Raises `FileTooLarge`, if possible before reading any."""
        check_limit(self.size(), limit)
        with self.open("rb") as file:
            return read_limited(file, limit)

    def copy_to(self, target: Path) -> None:
        with self.open("rb") as source, target.open("wb") as file:
            shutil.copyfileobj(source, file)

    # Writing

    def check_writable(self) -> None:  # noqa: B027
        """Refuses, before any work is done, a kind of storage that can only be read."""

    def check_file_name(self, example: str) -> None:
        """As `check_writable`, and refuses a URL that can only name a folder."""
        self.check_writable()

    @abstractmethod
    def publish(self, source: Path) -> None:
        """Move a finished local file here. For a disk, it must be on the same file system."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[IO[bytes]]:
        """A temporary file, which is published here if the block succeeds, and else removed."""

    def write_bytes(self, data: bytes) -> None:
        with self.writing() as file:
            file.write(data)

    @abstractmethod
    def unlink(self) -> None:
        """Remove one file, if it is there."""


def check_limit(size: int, limit: int) -> None:
    if size > limit:
        raise FileTooLarge(size)


def read_limited(file: IO[bytes], limit: int) -> bytes:
    """Raises `FileTooLarge` as soon as it is past the limit: a header may understate a size."""
    chunks, size = [], 0
    while chunk := file.read(_CHUNK):
        chunks.append(chunk)
        check_limit(size := size + len(chunk), limit)
    return b"".join(chunks)


def cause_of(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:200]


def stop_if_transient(error: BaseException, path: object) -> None:
    """Raises `Unreachable` for a failure of the machine, which says nothing about the file."""
    for cause in filter(None, (error, error.__context__)):  # zipfile hides it behind its own.
        if isinstance(cause, MemoryError) or getattr(cause, "errno", None) in _TRANSIENT:
            raise Unreachable(
                f"{path} cannot be read just now: {cause_of(cause)}. Check the disk, the memory "
                "and `ulimit -n`, and run it again."
            ) from None


@contextmanager
def reading(path: AnyPath) -> Iterator[None]:
    """Turns a failure to read into an error that names the file."""
    try:
        yield
    except READ_ERRORS as error:
        stop_if_transient(error, path)
        cure = "Check the path" if getattr(error, "errno", None) else "Copy or download it again"
        raise CaptionDBError(f"{path} cannot be read: {cause_of(error)}. {cure}.") from None


def split_name(name: str) -> tuple[str, ...]:
    """The steps of a path, as POSIX or Windows spells it."""
    return tuple(part for part in _SEPARATORS.split(name) if part not in ("", "."))


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and most other software does not."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def is_junk(name: str) -> bool:
    """What file managers and tools leave behind, such as `.DS_Store` and `._x.jpg`."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
