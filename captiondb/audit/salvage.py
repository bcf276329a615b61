"""Copying every valid record out of a damaged dataset."""

import json
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from captiondb.audit.local_copies import on_disk
from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import shown
from captiondb.images.encoded import Encoded
from captiondb.packing.settings import USUAL_SHARD_SIZE
from captiondb.runtime.log import logger
from captiondb.runtime.text import count_text
from captiondb.store import format as fmt
from captiondb.store import pickles
from captiondb.store.base import DamagedRecord, ImageId, Store
from captiondb.store.format import EXTRAS, IMAGES, META, RECORDS, Header
from captiondb.store.manifest import Manifest
from captiondb.store.read.file import FileStore
from captiondb.store.read.opening import open_any
from captiondb.store.read.pages import RecoveredValue, live_records, valid_values
from captiondb.store.write.entry import Entry, plain_entry
from captiondb.store.write.outputs import open_output


@dataclass
class CheckedFile:
    """A file, and what checking it showed."""

    file: AnyPath
    fingerprint: str | None = None  # that it should have
    opens: bool = False
    crashing: set[int] = field(default_factory=set)  # positions in it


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
            header, metadata = contents.description
            entries = self._entries(contents, set())
            return self._write(entries, settings=header.settings, metadata=metadata), header.count

    def from_shards(self, parts: list[CheckedFile], manifest: Manifest | None) -> int:
        """Into shards again, unless it is named as a file. Returns how many records were copied."""
        if manifest is None:
            with _contents(max(parts, key=attrgetter("opens"))) as contents:
                header, metadata = contents.description if contents else (Header(), {})
            details = {"settings": header.settings, "metadata": metadata}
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
        """Read each record as usual, unless that crashes; search the file's pages for the rest."""
        part, store, pages, (header, _) = contents
        for position in range(store.count) if store else pages.positions(header.count):
            entry = _read(store, position) if store and position not in part.crashing else None
            if entry is None and (found := pages.record(position)):
                # In an edited file, a search may find a record's older version.
                sure = not header.edited or pages.is_live(found)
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

    part: CheckedFile
    store: Store | None
    pages: "_PageSearch"
    description: tuple[Header, Any]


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
            store, pages = open_any(path) if part.opens else None, _PageSearch(file.fileno())
            if store is None and part.fingerprint and pages.is_other_than(part.fingerprint):
                yield None
            else:
                description = pages.description() if store is None else _description(store)
                yield _Contents(part, store, pages, description)


def _description(store: Store) -> tuple[Header, Any]:
    header = store.header if isinstance(store, FileStore) else Header(count=store.count)
    with suppress(CaptionDBError):
        return header, store.info()["metadata"]
    return header, {}


def _read(store: Store, position: int) -> Entry | None:
    with suppress(DamagedRecord):
        head = store.head(position)
        return plain_entry(head.image_id, store.image(head), head.captions, store.extra(head))
    return None


class _PageSearch:
    """What a search of the pages finds. It is made on first need."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @cached_property
    def _values(self) -> dict[tuple[bytes, bytes], dict[int, RecoveredValue]]:
        """By table and key, and then by digest."""
        values: dict[tuple[bytes, bytes], dict[int, RecoveredValue]] = defaultdict(dict)
        for value, payload in valid_values(self._descriptor):
            versions, digest = values[value.table, value.key], xxh3_64_intdigest(payload)
            if digest not in versions or not self.is_live(versions[digest]):
                versions[digest] = value
        return values

    def _payloads(self, table: bytes, key: bytes, digest: int | None = None) -> list[bytes]:
        versions = self._values.get((table, key), {})
        return [
            v.read(self._descriptor) for found, v in versions.items() if digest in (None, found)
        ]

    def description(self) -> tuple[Header, Any]:
        """Each commit leaves a header. The count is known if those of the finished file agree."""
        found = [json.loads(payload) for payload in self._payloads(META, fmt.HEADER_KEY)]
        if any(fields["version"] > fmt.NEWEST_VERSION for fields in found):
            raise CaptionDBError("This file is of a newer format. Upgrade captiondb.")
        counts = {fields["count"] for fields in found if fields["complete"]}
        header = Header(
            count=counts.pop() if len(counts) == 1 else 0,
            edited=any(fields["edited"] for fields in found),
            settings=found[0]["settings"] if found else {},
        )
        return header, json.loads((self._payloads(META, fmt.METADATA_KEY) or [b"{}"])[0])

    def is_other_than(self, fingerprint: str) -> bool:
        headers = map(json.loads, self._payloads(META, fmt.HEADER_KEY))
        found = {fields["fingerprint"] for fields in headers if fields["complete"]}
        return bool(found) and fingerprint not in found

    def positions(self, count: int) -> list[int]:
        found = (int.from_bytes(key, "big") for table, key in self._values if table == RECORDS)
        return sorted(position for position in found if not count or position < count)

    @cached_property
    def _live(self) -> tuple[set[int], bool]:
        return live_records(self._descriptor)

    def is_live(self, record: RecoveredValue) -> bool:
        return record.offset in self._live[0]

    def knows_every_live_record(self) -> bool:
        return self._live[1]

    def record(self, position: int) -> RecoveredValue | None:
        """The version in the last commit's tree, or else the last in the file."""
        versions = self._values.get((RECORDS, fmt.position_key(position)), {}).values()
        return max(versions, key=lambda value: (self.is_live(value), value.offset), default=None)

    def entry(self, record: RecoveredValue) -> Entry | None:
        """None unless the record's own image and fields are found too."""
        with suppress(ValueError):
            image_id, captions, form, image_digest, extra_digest = pickles.load(
                record.read(self._descriptor)
            )
            (image,) = self._payloads(IMAGES, record.key, image_digest)
            (extra,) = (
                self._payloads(EXTRAS, record.key, extra_digest) if extra_digest else (b"{}",)
            )
            return plain_entry(image_id, Encoded(form, image), captions, fmt.load_extra(extra))
        return None
