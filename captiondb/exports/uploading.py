"""An export to a URL. Files go up as they are finished, and the one that is opened first, last."""

import re
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from captiondb.errors import CaptionDBError
from captiondb.exports.destination import Destination, files_in
from captiondb.fs.path import UNFINISHED, AnyPath
from captiondb.fs.transfers import IN_FLIGHT, unlink_all
from captiondb.runtime.threads import Threads

_WAITING_BYTES = 256 << 20  # of files that are finished and not yet uploaded, beyond the newest


class AtUrl(Destination):
    def __init__(self, target: AnyPath) -> None:
        target.check_writable()
        self._target = self._folder = target
        self.name, self.leaf = str(target), target.name
        self._workshop = Path()
        self._pool = Threads(IN_FLIGHT)
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._sent: list[AnyPath] = []

    def name_of(self, leaf: str, *, beside: bool) -> str:
        return str((self._target.parent if beside else self._target) / leaf)

    @contextmanager
    def file(self) -> Iterator[Path]:
        self._target.check_file_name("train.parquet")
        self._require_free()
        with self._uploading(self._target.parent, marked=False) as workshop:
            yield workshop / self.leaf

    @contextmanager
    def folder(self) -> Iterator[Path]:
        self._require_free()
        with self._uploading(self._target, marked=True) as workshop:
            yield workshop

    @contextmanager
    def series(self, names: re.Pattern[str]) -> Iterator[Path]:
        folder = self._target.parent
        for name in folder.file_sizes():
            if names.fullmatch(name) or name == self._mark:
                raise self._taken(folder / name)
        with self._uploading(folder, marked=True) as workshop:
            yield workshop

    def done(self, path: Path) -> None:
        size = path.stat().st_size
        while self._waiting and (
            len(self._waiting) >= 2 * IN_FLIGHT
            or sum(waiting for _, waiting in self._waiting) > _WAITING_BYTES
        ):
            self._waiting.popleft()[0].result()
        # Asking after every picture would double the requests, in a folder that was empty.
        look_first = path.parent == self._workshop
        self._waiting.append((self._pool.submit(self._send, path, look_first), size))
        self.size += size

    @property
    def _mark(self) -> str:
        return f".{xxh3_64_hexdigest(self.leaf.encode(errors='replace'))}{UNFINISHED}"

    def _require_free(self) -> None:
        if self._target.exists():
            raise self._taken(self.name)

    def _send(self, path: Path, look_first: bool) -> None:
        target = self._folder / path.relative_to(self._workshop).as_posix()
        if look_first and target.is_file():
            raise self._taken(target)
        self._sent.append(target)  # An upload that fails may still have arrived.
        target.publish(path)

    @contextmanager
    def _uploading(self, folder: AnyPath, *, marked: bool) -> Iterator[Path]:
        """The mark stays if an export is killed, or cannot clear up."""
        mark = folder / self._mark
        with tempfile.TemporaryDirectory(prefix="captiondb-") as scratch:
            self._folder, self._workshop = folder, Path(scratch)
            if marked:
                mark.write_bytes(b"An export to this folder has not finished.\n")
            try:
                yield self._workshop
                while self._waiting:
                    self._waiting.popleft()[0].result()
                for path in list(files_in(self._workshop)):
                    self.size += path.stat().st_size
                    self._send(path, True)
            except BaseException:
                self._pool.stop()
                with suppress(CaptionDBError):
                    unlink_all(reversed(self._sent))
                    if marked:
                        mark.unlink()
                raise
            self._pool.stop()
            if marked:
                mark.unlink()
