"""Files and folders, on disk, at a URL or inside a zip. Archives are read, never extracted."""

import lzma
import os
import re
import struct
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from captiondb.errors import CaptionDBError
from captiondb.fs import urls
from captiondb.fs.ahead import map_ahead
from captiondb.fs.listed import RemotePlace
from captiondb.fs.remote import Options
from captiondb.fs.zips import Stored, Zip

PICTURES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp tif tiff bmp gif avif heic heif jp2 ppm pgm".split()  # noqa: SIM905
)
# What the standard library's readers raise for a damaged file.
READ_ERRORS = (
    *(OSError, EOFError, ValueError, OverflowError, MemoryError, RuntimeError, LookupError),
    *(struct.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError),
)
UNFINISHED = ".captiondb-unfinished"  # ends the name of a file that marks an upload under way
_UTF8_NAME = 0x800
_SEPARATORS = re.compile(r"[/\\]")


class _Archive:
    def __init__(self, zip: Zip, members: dict[tuple[str, ...], Stored]) -> None:
        self.zip, self.path, self.members = zip, zip.place, members
        self.folders: dict[tuple[str, ...], dict[str, bool]] = {(): {}}
        for parts in members:
            for depth, part in enumerate(parts):
                self.folders.setdefault(parts[:depth], {})[part] = depth + 1 < len(parts)


def _indexed(zip: Zip) -> _Archive:
    with reading(zip.place):
        try:
            directory = zip.directory()
        except READ_ERRORS:
            if not is_remote(zip.place):
                raise
            directory = (zip := zip.again()).directory()
    members = {
        parts: member
        for member in directory
        if (parts := split_name(_member_name(member.info)))
        and not member.info.filename.endswith(("/", "\\"))
    }
    return _Archive(zip, members)


def _member_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so."""
    if not member.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


@dataclass(frozen=True)
class Member:
    """A file or folder in a zip, with the few methods of `Path` that sources use."""

    archive: _Archive
    parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join((str(self.archive.path), *self.parts))

    def __reduce__(self) -> tuple[Any, ...]:
        """A file goes without the rest of the directory."""
        own = {self.parts: self.stored} if self.stored else {}
        return _alone, (self.archive.zip, own, self.parts)

    def __truediv__(self, name: str) -> "Member":
        return Member(self.archive, (*self.parts, name))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else self.archive.path.name

    @property
    def parent(self) -> "Place":
        return Member(self.archive, self.parts[:-1]) if self.parts else self.archive.path.parent

    @property
    def stored(self) -> Stored | None:
        return self.archive.members.get(self.parts)

    def is_dir(self) -> bool:
        return self.parts in self.archive.folders

    def open(self, mode: str) -> IO[bytes]:
        if self.stored is None:
            raise FileNotFoundError(2, "missing file")
        return self.archive.zip.open(self.stored)


def _alone(zip: Zip, own: dict[tuple[str, ...], Stored], parts: tuple[str, ...]) -> Member:
    return Member(_Archive(zip, own), parts)


Place = Path | Member | RemotePlace


def place_of(name: str | Path, storage_options: Options) -> Path | RemotePlace:
    if urls.is_remote(name):
        return RemotePlace.at(str(name), storage_options)
    return Path(urls.local_path(name))


def is_remote(value: object) -> bool:
    """Whether reading it waits for a server."""
    return isinstance(value.archive.path if isinstance(value, Member) else value, RemotePlace)


def is_readable(value: object) -> bool:
    """False only for a path that this process cannot read."""
    try:
        return not isinstance(value, str | os.PathLike) or os.access(value, os.R_OK)
    except ValueError:  # a name with a NUL in it
        return False


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def entered(place: Place) -> Place:
    """A zip as the folder that it holds. Anything else stays as it is."""
    if not isinstance(place, Member) and is_zip(place.name) and place.is_file():
        return Member(_indexed(Zip(place)))
    return place


def size_of(place: Place) -> int:
    if isinstance(place, Path):
        return place.stat().st_size
    if isinstance(place, RemotePlace):
        return place.size()
    return place.stored.info.file_size if place.stored else 0


def listing(folder: Place) -> dict[str, bool]:
    """Whether each entry is a folder, by name. A folder that is not there has no entries."""
    if isinstance(folder, Member):
        return folder.archive.folders.get(folder.parts, {})
    if isinstance(folder, RemotePlace):
        return {name: status is None for name, status in folder.entries().items()}
    try:
        with os.scandir(folder) as entries:
            return {entry.name: _is_folder(entry) for entry in entries}
    except (OSError, ValueError):
        return {}


def refuse_unfinished(folder: Place) -> None:
    if isinstance(folder, RemotePlace) and not folder.can_list():
        return
    _refuse_marked(folder, listing(folder))


def _refuse_marked(folder: Place, entries: dict[str, bool]) -> None:
    if any(name.endswith(UNFINISHED) for name in entries):
        raise CaptionDBError(
            f"{folder} holds an export that has not finished. Wait for it, or remove it and export "
            "again."
        )


def _is_folder(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def walk(folder: Place, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """The relative path of every file below, in an order that depends on the names alone."""
    if isinstance(folder, Path):
        real = os.path.realpath(folder)
        if real in above:  # a link to a folder that holds it
            return
        above = (*above, real)
        if not os.access(real, os.R_OK | os.X_OK):
            raise CaptionDBError(f"{folder} cannot be read. Change its permissions, or move it.")
    entries = listing(folder)
    _refuse_marked(folder, entries)
    if isinstance(folder, RemotePlace):
        inner = [folder / name for name in entries if entries[name] and not is_litter(name)]
        list(map_ahead(RemotePlace.can_list, inner, is_remote))
    for name in sorted(entries, key=lambda name: (composed(name), name)):
        if is_litter(name):
            continue
        if entries[name]:
            yield from walk(folder / name, f"{prefix}{name}/", above)
        else:
            yield prefix + name


def below(folder: Place, relative: str) -> Place:
    if not isinstance(folder, Member):
        return folder / relative
    return Member(folder.archive, (*folder.parts, *relative.split("/")))


def split_name(name: str) -> tuple[str, ...]:
    """The steps of a path, as POSIX or Windows spells it."""
    return tuple(part for part in _SEPARATORS.split(name) if part not in ("", "."))


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and most other software does not."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURES)


def is_litter(name: str) -> bool:
    """What file managers and tools leave behind, such as `.DS_Store` and `._x.jpg`."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def cause_of(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:200]


@contextmanager
def reading(place: Place) -> Iterator[None]:
    """Turns a failure to read into an error that names the file."""
    try:
        yield
    except READ_ERRORS as error:
        cure = "Check the path" if getattr(error, "errno", None) else "Copy or download it again"
        raise CaptionDBError(f"{place} cannot be read: {cause_of(error)}. {cure}.") from None
