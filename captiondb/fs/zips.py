"""A zip's bytes, on disk or at a URL. A member is read by itself, from any thread or process."""

import os
import struct
import threading
import weakref
import zipfile
from bisect import bisect_right
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from captiondb.fs.listed import RemotePlace
from captiondb.fs.ranged import LARGEST_BLOCK, Fetch, open_ranged
from captiondb.fs.retries import Unreachable

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of a name and of other fields
_ENCRYPTED = 0x41


class Stored(NamedTuple):
    info: zipfile.ZipInfo
    end: int  # where the next member, or the directory, starts


class Zip:
    def __init__(self, place: Path | RemotePlace) -> None:
        self.place = place
        self._again: Zip | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.place, Path):
            return Zip, (self.place.absolute(),)
        if not self.place.opened().ranged:
            raise Unreachable(
                f"{self.place} cannot be shared out, as its server serves no ranges. Download it, "
                "or copy it to an object store."
            )
        return Zip, (self.place,)

    @cached_property
    def _bytes(self) -> tuple[Fetch, int]:
        if isinstance(self.place, Path):
            descriptor = os.open(self.place, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            size = os.fstat(descriptor).st_size
            return lambda start, end: os.pread(descriptor, end - start, start), size
        if (version := self.place.opened()).ranged:
            return version.read, version.status.size or 0
        copy = self.place.download()
        return copy.read, copy.size

    def again(self) -> "Zip":
        """The same zip by another transfer. Without ranges, that is one more download in all."""
        if isinstance(self.place, Path) or self.place.opened().ranged:
            return self
        with self._lock:
            if self._again is None:
                copy, self._again = self.place.opened().download(), Zip(self.place)
                self._again._bytes = copy.read, copy.size
            return self._again

    def directory(self) -> list[Stored]:
        with zipfile.ZipFile(open_ranged(*self._bytes)) as archive:
            members = archive.infolist()
            starts = [*sorted(one.header_offset for one in members), archive.start_dir]
        last = len(starts) - 1
        return [
            Stored(one, starts[min(bisect_right(starts, one.header_offset, hi=last), last)])
            for one in members
        ]

    def open(self, member: Stored) -> IO[bytes]:
        """`ZipFile.open` would need the whole directory, and several requests."""
        try:
            (fetch, size), (info, end) = self._bytes, member
        except OSError as error:  # A worker on another machine may not see it.
            raise Unreachable(
                f"{self.place} cannot be read: {error.strerror}. Check the path."
            ) from None
        if info.flag_bits & _ENCRYPTED:
            raise zipfile.BadZipFile("it is encrypted")
        if not 0 <= info.header_offset <= end <= size:
            raise zipfile.BadZipFile("it lies outside the zip")
        file = open_ranged(fetch, end, LARGEST_BLOCK)
        file.seek(info.header_offset)
        mark, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        if mark != b"PK\x03\x04":
            raise zipfile.BadZipFile("its header is damaged")
        file.seek(sum(lengths), os.SEEK_CUR)
        return cast("IO[bytes]", zipfile.ZipExtFile(cast("Any", file), "r", info, None, True))
