"""A file or folder at a URL."""

import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from captiondb.errors import CaptionDBError
from captiondb.fs import urls
from captiondb.fs.clients import S3, connect
from captiondb.fs.retries import Attempts, Denied

Result = TypeVar("Result")
Options = Mapping[str, Any] | None

# Where an upload appears whole or not at all. Elsewhere it goes under another name first.
_ATOMIC = (*S3, "gs", "gcs", "az", "abfs", "abfss", "hf", "oss", "memory")
_ONE_REQUEST = 50 << 20  # Larger uploads go in parts.
_TAGS = ("ETag", "Etag", "etag", "generation")
_TIMES = ("Last-Modified", "LastModified", "mtime", "last_modified", "updated", "created")


class Status(NamedTuple):
    size: int | None  # None if the server does not say
    version: str  # changes when the file does, as far as the server shows it


def status_of(size: int | None, facts: Mapping[str, Any]) -> Status:
    """From fsspec's `info` or from a response's headers, which then agree."""
    for name in _TAGS:
        if tag := str(facts.get(name) or "").removeprefix("W/").strip('"'):
            return Status(size, tag)
    when = next((facts[name] for name in _TIMES if facts.get(name)), "")
    with suppress(ValueError):
        when = parsedate_to_datetime(when) if isinstance(when, str) else when
    return Status(size, str(when.timestamp() if isinstance(when, datetime) else when))


@dataclass(frozen=True, repr=False)
class Remote:
    """It pickles, and works from any thread and after a fork. `str` and `repr` show no secret.

    Each operation is retried. It raises `FileNotFoundError`, or for other failures `Unreachable`.
    """

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        return urls.shown(self.url)

    def __truediv__(self, name: str) -> "Remote":
        return Remote(urls.joined(self.url, name), self.options)

    @property
    def name(self) -> str:
        name = urls.split(self.url)[0].rstrip("/").rpartition("/")[2]
        return unquote(name) if urls.is_web(self.url) else name

    @property
    def parent(self) -> "Remote":
        """A bucket or host is its own parent."""
        base, rest = urls.split(self.url)
        folder = base.rstrip("/").rpartition("/")[0]
        return Remote(folder + rest, self.options) if "://" in folder else self

    def call(
        self, action: Callable[[Any, str], Result], verb: str = "read", *, in_parts: bool = False
    ) -> Result:
        """`action(file system, path)`, which must be safe to repeat. See `connect`."""
        attempts = Attempts(self.url, verb, self.options)
        while True:
            try:
                return action(*connect(self.url, self.options, in_parts=in_parts))
            except FileNotFoundError as error:
                # fsspec's HTTP client gives this for every failure.
                cause = error.__cause__ if urls.is_web(self.url) else None
                missing = not isinstance(cause, Exception) or getattr(cause, "status", 0) == 404
                failure = error if missing or not isinstance(cause, Exception) else cause
            except Exception as error:
                failure = error
            attempts.failed(failure)

    def status(self) -> Status | None:
        """None unless it is a file."""
        with suppress(FileNotFoundError):
            facts = self.call(lambda system, path: system.info(path))
            return status_of(facts["size"], facts) if facts["type"] != "directory" else None
        return None

    def shows_as_file(self) -> bool:
        """For a name beside a folder, which credentials for that folder may not ask about."""
        with suppress(Denied):
            return self.status() is not None
        return False

    def entries(self) -> dict[str, Status | None]:
        """The status of each file in this folder, and None for each folder. Empty if it is none."""

        def ask(system: Any, path: str) -> dict[str, Status | None]:
            return {
                name.rpartition("/")[2]: (
                    None if one["type"] == "directory" else status_of(one["size"], one)
                )
                for one in system.ls(path, detail=True)
                if (name := one["name"].rstrip("/")) != path.rstrip("/")
            }

        with suppress(FileNotFoundError):
            return self.call(ask, "listed")
        return {}

    def listing(self) -> dict[str, int | None]:
        """As `entries`, with sizes alone."""
        return {name: one and (one.size or 0) for name, one in self.entries().items()}

    def exists(self) -> bool:
        """As a file, or as a folder with something in it."""
        return bool(self.status() or self.listing())

    def read(self) -> bytes:
        return bytes(self.call(lambda system, path: system.cat_file(path)))

    def download(self, target: Path) -> None:
        def whole(system: Any, path: str) -> None:
            size = system.size(path)
            system.get_file(path, os.fspath(target))
            if size not in (None, target.stat().st_size):
                raise OSError(f"it ended after {target.stat().st_size:,} of {size:,} bytes")

        self.call(whole)

    def write(self, data: bytes) -> None:
        """The file appears whole, or stays as it was."""
        self._put(lambda system, path: system.pipe_file(path, data), len(data))

    def take(self, source: Path) -> None:
        """Move a local file here, as `write` does."""
        size = source.stat().st_size
        self._put(lambda system, path: system.put_file(os.fspath(source), path), size)
        source.unlink()

    def check_writable(self) -> None:
        if urls.is_web(self.url):
            raise CaptionDBError(
                f"{self} cannot be written: a web server only serves files. Write to a folder or "
                "to an object store, such as s3://."
            )

    def check_file_name(self, example: str) -> None:
        """Whether a file could be written here."""
        self.check_writable()
        if not self.name or self.parent == self or str(self).endswith("/"):
            raise CaptionDBError(
                f"{self} is no file's name. Give one in a bucket or folder, such as {example}."
            )

    def _put(self, send: Callable[[Any, str], Any], size: int) -> None:
        def whole(system: Any, path: str) -> None:
            atomic = urls.protocol_of(self.url) in _ATOMIC
            if not atomic:
                system.makedirs(system._parent(path), exist_ok=True)
            first = path if atomic else f"{path}.{uuid.uuid4().hex}.captiondb-partial"
            send(system, first)
            if (arrived := system.size(first)) != size:
                raise OSError(f"{arrived:,} of {size:,} bytes arrived")
            if not atomic:
                system.mv(first, path)

        self.check_writable()
        try:
            self.call(whole, "written", in_parts=size > _ONE_REQUEST)
        except FileNotFoundError:
            raise CaptionDBError(
                f"{self} cannot be written: its bucket or folder does not exist. Make that first."
            ) from None

    def remove(self) -> None:
        """One file, if it is there."""
        self.check_writable()
        with suppress(FileNotFoundError):
            self.call(lambda system, path: system.rm_file(path), "removed")
