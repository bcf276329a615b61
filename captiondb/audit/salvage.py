"""Copying every sound record out of a damaged file."""

import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from loguru import logger
from xxhash import xxh3_64_intdigest

from captiondb.errors import CaptionDBError
from captiondb.images.encoded import Encoded
from captiondb.store import format as fmt
from captiondb.store import pickles
from captiondb.store.base import DamagedRecord, Store
from captiondb.store.builder import Builder
from captiondb.store.entry import Entry, plain_entry
from captiondb.store.file import FileStore
from captiondb.store.format import EXTRAS, IMAGES, META, RECORDS, Header
from captiondb.store.opening import PathLike, open_store
from captiondb.store.pages import Value, live_records, sound_values
from captiondb.text import count_text


@dataclass
class Salvaged:
    count: int
    expected: int  # 0 if the damage took the header


def salvage(path: str, output: PathLike, opens: bool, crashing: set[int]) -> Salvaged:
    """Read each record as usual, unless that crashes; search the file's pages for the rest."""
    if os.path.lexists(output):
        raise CaptionDBError(f"{os.fsdecode(output)} already exists. Salvage into a new file.")
    with Path(path).open("rb") as file:
        store = open_store(path) if opens else None
        pages = _Pages(file.fileno())
        header, metadata = pages.description() if store is None else _description(store)
        builder = Builder(output, replace=False, settings=header.settings, metadata=metadata)
        unsure = 0
        try:
            for position in range(store.count) if store else pages.positions(header.count):
                entry = _read(store, position) if store and position not in crashing else None
                if entry is None and (found := pages.record(position)):
                    # In an edited file, a search may find a record's older version.
                    sure = not header.edited or pages.is_live(found)
                    if sure or not pages.knows_every_live_record():
                        entry = pages.entry(found)
                        unsure += bool(entry and not sure)
                if entry and builder.position_of(entry.image_id) is None:
                    builder.append(entry)
            if not len(builder):
                raise CaptionDBError(
                    f"{path} holds no sound record that can be found; VirTex's files cannot be "
                    "searched. Pack it again."
                )
            builder.finish()
        finally:
            builder.discard()
    if unsure:
        records = count_text(unsure, "record")
        logger.warning("{} had been edited: {} may be as before the edit.", path, records)
    return Salvaged(len(builder), header.count)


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


class _Pages:
    """What a search of the pages finds. It is made on first need."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @cached_property
    def _values(self) -> dict[tuple[bytes, bytes], dict[int, Value]]:
        """By table and key, and then by digest."""
        values: dict[tuple[bytes, bytes], dict[int, Value]] = defaultdict(dict)
        for value, payload in sound_values(self._descriptor):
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
        if any(fields["version"] > fmt.VERSION for fields in found):
            raise CaptionDBError("This file is of a newer format. Upgrade captiondb.")
        counts = {fields["count"] for fields in found if fields["complete"]}
        header = Header(
            count=counts.pop() if len(counts) == 1 else 0,
            edited=any(fields["edited"] for fields in found),
            settings=found[0]["settings"] if found else {},
        )
        return header, json.loads((self._payloads(META, fmt.METADATA_KEY) or [b"{}"])[0])

    def positions(self, count: int) -> list[int]:
        found = (int.from_bytes(key, "big") for table, key in self._values if table == RECORDS)
        return sorted(position for position in found if not count or position < count)

    @cached_property
    def _live(self) -> tuple[set[int], bool]:
        return live_records(self._descriptor)

    def is_live(self, record: Value) -> bool:
        return record.offset in self._live[0]

    def knows_every_live_record(self) -> bool:
        return self._live[1]

    def record(self, position: int) -> Value | None:
        """The version in the last commit's tree, or else the last in the file."""
        versions = self._values.get((RECORDS, fmt.position_key(position)), {}).values()
        return max(versions, key=lambda value: (self.is_live(value), value.offset), default=None)

    def entry(self, record: Value) -> Entry | None:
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
