"""Copying every valid record out of a damaged dataset."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from captiondb.audit.local_copies import on_disk
from captiondb.audit.recovery import PageSearch
from captiondb.columns.format import copied_entry
from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import shown
from captiondb.packing.settings import USUAL_SHARD_SIZE
from captiondb.runtime.messages import count_text, logger
from captiondb.store.base import DamagedRecord, ImageId, Store
from captiondb.store.format import FileHeader
from captiondb.store.manifest import Manifest
from captiondb.store.read.opening import open_any
from captiondb.store.tree import LocalTree
from captiondb.store.write.entry import Entry
from captiondb.store.write.outputs import open_output


@dataclass
class CheckedFile:
    """A file, and what checking it showed."""

    file: AnyPath
    fingerprint: str | None = None  # that it should have
    opens: bool = False


class Salvage:
    """Writes the valid records to a new dataset, whole or not at all. The old one is only read."""

    def __init__(self, name: str, output: PathLike, storage_options: StorageOptions) -> None:
        path = as_path(output, storage_options)
        if path.exists():
            raise CaptionDBError(f"{shown(output)} already exists. Salvage into a new dataset.")
        self._name, self._unsure = name, 0
        self._into_file = path.name.endswith(".lmdb")
        self._open = partial(open_output, output, replace=False, storage_options=storage_options)

    def from_file(self, part: CheckedFile) -> tuple[int, int]:
        """How many records were copied, and how many there were: 0 if the damage took that."""
        with _contents(part) as contents:
            assert contents
            file_header, metadata = contents.description
            entries = self._entries(contents, set())
            return self._write(
                entries, settings=file_header.settings, metadata=metadata
            ), file_header.count

    def from_shards(self, parts: list[CheckedFile], manifest: Manifest | None) -> int:
        """Into shards again, unless it is named as a file. Returns how many records were copied."""
        if manifest is None:
            with _contents(max(parts, key=attrgetter("opens"))) as contents:
                file_header, metadata = contents.description if contents else (FileHeader(), {})
            details = {"settings": file_header.settings, "metadata": metadata}
        else:
            details = {"settings": manifest.settings, "metadata": manifest.metadata}

        def entries() -> Generator[Entry, None, None]:
            seen: set[ImageId] = set()
            for part in parts:
                with _contents(part) as contents:
                    if contents:  # The shards of one manifest share no id.
                        yield from self._entries(contents, set() if manifest else seen)

        size = (manifest and manifest.shard_size) or USUAL_SHARD_SIZE
        return self._write(entries(), shard_size=None if self._into_file else size, **details)

    def _entries(self, contents: "_Contents", seen: set[ImageId]) -> Generator[Entry, None, None]:
        """Read each record as usual, and search the file's pages for those that fail."""
        store, pages, (file_header, _) = contents
        for position in range(store.count) if store else pages.positions(file_header.count):
            entry = _read(store, position) if store else None
            if entry is None and (found := pages.record(position)):
                # In an edited file, a search may find a record's older version.
                sure = not file_header.edited or pages.is_live(found)
                if sure or not pages.knows_every_live_record():
                    entry = pages.entry(found)
                    self._unsure += bool(entry and not sure)
            if entry and entry.image_id not in seen:
                seen.add(entry.image_id)
                yield entry

    def _write(self, entries: Generator[Entry, None, None], **details: Any) -> int:
        output = self._open(**details)
        try:
            with closing(entries):
                for entry in entries:
                    output.append(entry)
            if not len(output):
                raise CaptionDBError(
                    f"{self._name} holds no valid record that can be found; VirTex's files cannot "
                    "be searched. Pack it again."
                )
            output.finish()
        finally:
            output.discard()
        if self._unsure:
            records = count_text(self._unsure, "record")
            logger.warning("{} had been edited: {} may be as before the edit.", self._name, records)
        return len(output)


class _Contents(NamedTuple):
    """The two ways to a file's records: its store, if it opens, and a search of its pages."""

    store: Store | None
    pages: PageSearch
    description: tuple[FileHeader, Any]


@contextmanager
def _contents(part: CheckedFile) -> Iterator[_Contents | None]:
    """None for a file that is gone, or that its pages show to be another dataset's."""
    with on_disk(part.file) as path:
        if path is None or not path.is_file():
            yield None
            return
        try:
            file = path.open("rb")
        except OSError as error:
            raise CaptionDBError(
                f"{part.file} cannot be read: {error.strerror}. Check its permissions."
            ) from None
        with file:
            store, pages = open_any(path) if part.opens else None, PageSearch(file.fileno())
            if store is None and part.fingerprint and pages.is_other_than(part.fingerprint):
                yield None
            else:
                description = (
                    pages.description() if store is None else _description(store, file.fileno())
                )
                yield _Contents(store, pages, description)


def _description(store: Store, descriptor: int) -> tuple[FileHeader, Any]:
    file_header = FileHeader(**LocalTree(descriptor).header() or {"count": store.count})
    with suppress(CaptionDBError):
        return file_header, store.info()["metadata"]
    return file_header, {}


def _read(store: Store, position: int) -> Entry | None:
    with suppress(DamagedRecord):
        header = store.header(position)
        return copied_entry(
            header.image_id, store.image(header), header.captions, store.extra(header)
        )
    return None
