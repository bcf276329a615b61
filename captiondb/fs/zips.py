"""Files in a zip, on a disk or at a URL. A zip is read where it lies, and never extracted."""

import errno
import os
import struct
import threading
import weakref
import zipfile
from abc import ABC, abstractmethod
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, NoReturn, cast

from captiondb.fs.local import LocalPath
from captiondb.fs.path import READ_ERRORS, AnyPath, read_limited, reading, split_name
from captiondb.fs.ranges import LARGEST_BLOCK, ReadRange, open_ranges
from captiondb.fs.remote import CachedRemotePath, RemotePath
from captiondb.fs.retries import Unreachable

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of a name and of other fields
_ENCRYPTED = 0x41
_UTF8_NAME = 0x800


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def unzipped(path: AnyPath) -> AnyPath:
    """A zip as the folder that it holds. Anything else stays as it is, a zip in a zip too."""
    if path.archive or not (is_zip(path.name) and path.is_file()):
        return path
    reader = _RemoteZip(path.cached()) if isinstance(path, RemotePath) else _LocalZip(str(path))
    return ZipPath(_indexed(reader))


class _ZipEntry(NamedTuple):
    """Where a member lies in its zip."""

    info: zipfile.ZipInfo
    end: int  # where the next member, or the directory, starts


class _ZipReader(ABC):
    """A zip's bytes. A member is read by itself, from any thread or process."""

    path: AnyPath

    @abstractmethod
    def _connect(self) -> tuple[ReadRange, int]:
        """A way to read it, and its size."""

    @cached_property
    def _bytes(self) -> tuple[ReadRange, int]:
        return self._connect()

    def again(self) -> "_ZipReader | None":
        """The same zip by another transfer, if its bytes may have been spoiled on their way."""
        return None

    def directory(self) -> list[_ZipEntry]:
        with zipfile.ZipFile(open_ranges(*self._bytes)) as archive:
            members = archive.infolist()
            starts = [*sorted(one.header_offset for one in members), archive.start_dir]
        last = len(starts) - 1
        return [
            _ZipEntry(one, starts[min(bisect_right(starts, one.header_offset, hi=last), last)])
            for one in members
        ]

    def open(self, member: _ZipEntry) -> IO[bytes]:
        """`ZipFile.open` would need the whole directory, and several requests."""
        try:
            (read_range, size), (info, end) = self._bytes, member
        except OSError as error:  # A worker on another machine may not see it.
            raise Unreachable(
                f"{self.path} cannot be read: {error.strerror}. Check the path."
            ) from None
        if info.flag_bits & _ENCRYPTED:
            raise zipfile.BadZipFile("it is encrypted")
        if not 0 <= info.header_offset <= end <= size:
            raise zipfile.BadZipFile("it lies outside the zip")
        file = open_ranges(read_range, end, LARGEST_BLOCK)
        file.seek(info.header_offset)
        mark, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        if mark != b"PK\x03\x04":
            raise zipfile.BadZipFile("its header is damaged")
        file.seek(sum(lengths), os.SEEK_CUR)
        return cast("IO[bytes]", zipfile.ZipExtFile(cast("Any", file), "r", info, None, True))


class _LocalZip(_ZipReader):
    """It holds one descriptor, and pickles as its absolute path."""

    path: LocalPath

    def __init__(self, name: str) -> None:
        self.path = LocalPath(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _LocalZip, (str(self.path.local.absolute()),)

    def _connect(self) -> tuple[ReadRange, int]:
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        size = os.fstat(descriptor).st_size
        return lambda start, end: os.pread(descriptor, end - start, start), size


class _RemoteZip(_ZipReader):
    """It is read in ranges. From a server without them it is downloaded, at most twice."""

    path: CachedRemotePath

    def __init__(self, path: CachedRemotePath) -> None:
        self.path = path
        self._again: _RemoteZip | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.path.pinned().serves_ranges:
            raise Unreachable(
                f"{self.path} cannot be shared out, as its server serves no ranges. Download it, "
                "or copy it to an object store."
            )
        return _RemoteZip, (self.path,)

    def _connect(self) -> tuple[ReadRange, int]:
        if (file := self.path.pinned()).serves_ranges:
            return file.read, file.status.size or 0
        copy = self.path.download()
        return copy.read, copy.size

    def again(self) -> "_RemoteZip":
        if self.path.pinned().serves_ranges:
            return self
        with self._lock:
            if self._again is None:
                copy, self._again = self.path.pinned().download(), _RemoteZip(self.path)
                self._again._bytes = copy.read, copy.size
            return self._again


class _ZipIndex:
    """A zip's members by their steps, and the folders that those imply."""

    def __init__(self, reader: _ZipReader, members: dict[tuple[str, ...], _ZipEntry]) -> None:
        self.reader, self.members = reader, members
        self.folders: dict[tuple[str, ...], dict[str, bool]] = {(): {}}
        for parts in members:
            for depth, part in enumerate(parts):
                self.folders.setdefault(parts[:depth], {})[part] = depth + 1 < len(parts)


def _indexed(reader: _ZipReader) -> _ZipIndex:
    with reading(reader.path):
        try:
            directory = reader.directory()
        except READ_ERRORS:
            again = reader.again()
            if again is None:
                raise
            reader, directory = again, again.directory()
    members = {
        parts: member
        for member in directory
        if (parts := split_name(_member_name(member.info)))
        and not member.info.filename.endswith(("/", "\\"))
    }
    return _ZipIndex(reader, members)


def _member_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so."""
    if not member.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


@dataclass(frozen=True, repr=False)
class ZipPath(AnyPath):
    """A file or folder in a zip. It cannot be written, and pickles without the other members."""

    _index: _ZipIndex
    _parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join((str(self.archive), *self._parts))

    def __reduce__(self) -> tuple[Any, ...]:
        own = {self._parts: self._entry} if self._entry else {}
        return _alone, (self._index.reader, own, self._parts)

    def __truediv__(self, relative: str) -> "ZipPath":
        return ZipPath(self._index, (*self._parts, *relative.split("/")))

    @property
    def name(self) -> str:
        return self._parts[-1] if self._parts else self.archive.name

    @property
    def parent(self) -> AnyPath:
        return ZipPath(self._index, self._parts[:-1]) if self._parts else self.archive.parent

    @property
    def archive(self) -> AnyPath:
        return self._index.reader.path

    @property
    def is_remote(self) -> bool:
        return self.archive.is_remote

    @property
    def _entry(self) -> _ZipEntry | None:
        return self._index.members.get(self._parts)

    def is_file(self) -> bool:
        return self._entry is not None

    def is_dir(self) -> bool:
        return self._parts in self._index.folders

    def size(self) -> int:
        return self._entry.info.file_size if self._entry else 0

    def stamp(self) -> tuple[int, int] | None:
        return self._entry and (self._entry.info.file_size, self._entry.info.CRC)

    def listdir(self) -> dict[str, bool]:
        return self._index.folders.get(self._parts, {})

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        if self._entry is None:
            raise FileNotFoundError(errno.ENOENT, "missing file")
        return self._index.reader.open(self._entry)

    def read_limited(self, limit: int) -> bytes:
        try:
            return super().read_limited(limit)
        except READ_ERRORS:
            again = self._index.reader.again() if self._entry else None
            if not (self._entry and again):
                raise
            with again.open(self._entry) as file:
                return read_limited(file, limit)

    def check_writable(self) -> NoReturn:
        raise OSError(errno.EROFS, "a zip is never written", str(self))

    def publish(self, source: Path) -> NoReturn:
        self.check_writable()

    def writing(self) -> NoReturn:
        self.check_writable()

    def unlink(self) -> NoReturn:
        self.check_writable()


def _alone(
    reader: _ZipReader, own: dict[tuple[str, ...], _ZipEntry], parts: tuple[str, ...]
) -> ZipPath:
    return ZipPath(_ZipIndex(reader, own), parts)
