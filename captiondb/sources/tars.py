"""The members of a tar file, with any damage to it made known."""

import tarfile
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

from captiondb.fs.path import READ_ERRORS, AnyPath, cause_of, is_junk, split_name
from captiondb.runtime.threads import map_in_order
from captiondb.sources import limits
from captiondb.sources.base import SourceOptions
from captiondb.sources.fields import BadRow
from captiondb.sources.names import is_picture

_SMALL = 1 << 16
_MOST_KEPT = 1 << 28
_LARGEST_DOWNLOAD = 1 << 31
_LONGEST_HEADER = 1 << 20
_EXTENDED = b"xgXLK"  # the kinds of header whose content tarfile reads into memory


class _Header(tarfile.TarInfo):
    """tarfile's own comments offer this method to subclasses."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.type in _EXTENDED and self.size > _LONGEST_HEADER):
            raise tarfile.ReadError("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


class Tar:
    """`members` is every file before the first damage, by name. `damage` says what that was."""

    def __init__(self, options: SourceOptions) -> None:
        self.members: dict[str, tarfile.TarInfo] = {}
        self.repeated: list[str] = []  # names whose earlier member a later one replaces
        self.damage: str | None = None
        self._options = options
        self._kept: dict[str, bytes] = {}

    def index(self, archive: tarfile.TarFile, file: IO[bytes]) -> None:
        self._archive, kept = archive, 0
        while member := archive.next():
            if archive.offset <= member.offset or member.size < 0:
                raise tarfile.ReadError("a header has an impossible size")
            steps = split_name(member.name)
            if member.isdir() or not steps or any(is_junk(s) and s != ".." for s in steps):
                continue
            name = "/".join(steps)
            if name in self.members:
                self.repeated.append(name)
            self.members[name] = member
            self._kept.pop(name, None)
            # Going back in a compressed tar starts it over, so the texts are taken in passing.
            small = member.isreg() and member.size <= min(_SMALL, self._options.max_file_size)
            if archive.fileobj is not file and small and not is_picture(name) and kept < _MOST_KEPT:
                self._kept[name] = self.read(name)
                kept += member.size
        # tarfile takes a damaged or missing header for the end of the archive.
        stream: Any = archive.fileobj
        stream.seek(archive.offset)
        end = stream.read(2 * tarfile.BLOCKSIZE)
        if len(end) < tarfile.BLOCKSIZE or any(end):
            raise tarfile.ReadError("it is cut short, or a header is damaged")
        while chunk := stream.read(_SMALL):  # A compressed file's checksum comes last.
            if chunk.strip(b"\0"):
                raise tarfile.ReadError("there is more after its end mark")

    def read(self, name: str) -> bytes:
        if name in self._kept:
            return self._kept[name]
        member = self.members[name]
        try:
            limits.check_size(member.size, self._options)
            if (file := self._archive.extractfile(member)) is None:
                raise BadRow(f"{name} is not a regular file")
            return limits.read_within(file, self._options)
        except READ_ERRORS as error:
            raise BadRow(f"{name} is truncated or damaged: {cause_of(error)}") from None


def each_tar(
    files: list[AnyPath], options: SourceOptions
) -> Generator[tuple[AnyPath, Tar], None, None]:
    """A tar at a URL is downloaded while the one before it is read."""
    stop = threading.Event()

    def opener(path: AnyPath) -> Callable[[], IO[bytes]]:
        """A tar is passed over twice, so ranges are only for one too large to keep."""
        return path.opener(_LARGEST_DOWNLOAD, stop)

    threads = int(files[0].is_remote)
    with closing(map_in_order(opener, files, threads, threads)) as openers:
        try:
            for path in files:
                with _opened(next(openers), options) as tar:
                    if not (tar.damage and path.is_remote):
                        yield path, tar
                        continue
                # It may have been spoiled on its way.
                with _opened(opener(path), options) as tar:
                    yield path, tar
        finally:
            stop.set()


@contextmanager
def _opened(opener: Callable[[], IO[bytes]], options: SourceOptions) -> Iterator[Tar]:
    tar = Tar(options)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(opener())
            archive = stack.enter_context(tarfile.open(fileobj=file, tarinfo=_Header))
            tar.index(archive, file)
        except (*READ_ERRORS, BadRow) as error:
            tar.damage = cause_of(error) if tar.members else "it is not a tar file, or is damaged"
        yield tar
