"""Copying every sound record out of a damaged file."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from captiondb.errors import CaptionDBError
from captiondb.images.encoded import Encoded
from captiondb.store import format as fmt
from captiondb.store import pickles
from captiondb.store.builder import Builder
from captiondb.store.entry import Entry, plain_entry
from captiondb.store.format import EXTRAS, IMAGES, META, RECORDS
from captiondb.store.opening import PathLike, open_store
from captiondb.store.pages import Value, sound_values


@dataclass
class Salvaged:
    count: int
    expected: int | None  # None if the damage took the header


def salvage(path: str, output: PathLike, count: int | None, damaged: set[int]) -> Salvaged:
    """`damaged` are the positions that verifying failed; `count` is None if the file did not open.

    The others are read as usual. For these, the file is searched page by page.
    """
    store = None if count is None else open_store(path)
    with Path(path).open("rb") as file:
        pages = _Pages(file.fileno(), None if count is None else damaged)
        header, metadata = pages.header(), pages.metadata()
        if store is not None:
            with suppress(CaptionDBError):
                header = store.info()
                metadata = header["metadata"]
        builder = Builder(
            output, replace=False, settings=header.get("settings", {}), metadata=metadata
        )
        try:
            expected = header.get("count") if count is None else count
            for position in pages.positions(expected) if count is None else range(count):
                if store is None or position in damaged:
                    entry = pages.entry(position)
                else:
                    head = store.head(position)
                    entry = plain_entry(
                        head.image_id, store.image(head), head.captions, store.extra(head)
                    )
                if entry and builder.position_of(entry.image_id) is None:
                    builder.append(entry)
            if not len(builder):
                raise CaptionDBError(f"{path} holds no sound record to salvage. Pack it again.")
            builder.finish()
        finally:
            builder.discard()
    return Salvaged(len(builder), expected)


class _Pages:
    """What a search of the pages finds for some positions, or for all."""

    def __init__(self, descriptor: int, wanted: set[int] | None) -> None:
        self._descriptor = descriptor
        self._values: dict[tuple[bytes, bytes], dict[int, Value]] = defaultdict(dict)  # by digest
        keys = None if wanted is None else set(map(fmt.position_key, wanted))
        for value, payload in sound_values(descriptor) if keys != set() else ():
            if keys is None or value.key in keys or value.table == META:
                self._values[value.table, value.key][xxh3_64_intdigest(payload)] = value

    def _payloads(self, table: bytes, key: bytes, digest: int | None = None) -> list[bytes]:
        versions = self._values.get((table, key), {})
        chosen = (value for found, value in versions.items() if digest in (None, found))
        return [bytes(value.read(self._descriptor) or b"") for value in chosen]

    def header(self) -> dict[str, Any]:
        """Each commit leaves one. The count is known only if those of the finished file agree."""
        headers = [json.loads(payload) for payload in self._payloads(META, fmt.HEADER_KEY)]
        counts = {header["count"] for header in headers if header["complete"]}
        settings = headers[0]["settings"] if headers else {}
        return {"settings": settings, "count": counts.pop() if len(counts) == 1 else None}

    def metadata(self) -> Any:
        return json.loads((self._payloads(META, fmt.METADATA_KEY) or [b"{}"])[0])

    def positions(self, count: int | None) -> Iterator[int]:
        found = sorted(
            int.from_bytes(key, "big") for table, key in self._values if table == RECORDS
        )
        return (position for position in found if count is None or position < count)

    def entry(self, position: int) -> Entry | None:
        """None unless exactly one version of the record is found, with its image and fields."""
        key = fmt.position_key(position)
        with suppress(ValueError):
            (record,) = self._payloads(RECORDS, key)
            image_id, captions, form, image_digest, extra_digest = pickles.load(record)
            (image,) = self._payloads(IMAGES, key, image_digest)
            (extra,) = self._payloads(EXTRAS, key, extra_digest) if extra_digest else (b"{}",)
            return plain_entry(image_id, Encoded(form, image), captions, fmt.load_extra(extra))
        return None
