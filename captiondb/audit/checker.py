"""The process in which `verify` reads files. It answers in lines of JSON.

LMDB trusts its own tree pages, so damage there could crash the caller.
"""

import json
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import lmdb
from lmdb.verify import VerifyError
from lmdb.verify import verify as verify_pages

from captiondb.errors import CaptionDBError
from captiondb.store import tree
from captiondb.store.base import DamagedRecord, Head, Store
from captiondb.store.format import EXTRAS, IDS, IMAGES, RECORDS, id_key, position_key, record_digest
from captiondb.store.read.file import FileStore
from captiondb.store.read.opening import open_store


class _Checker:
    def __init__(self, store: Store) -> None:
        self._store = store

    def check_file(self) -> dict[str, Any]:
        store, problems = self._store, []
        try:
            store.info()
        except CaptionDBError:
            problems.append("its metadata fails its checksum")
        with suppress(VerifyError, MemoryError):  # It knows only this machine's kind of file.
            problems += [f"LMDB's own pages: {found}" for found in verify_pages(store.path)[:1]]
        return {
            "layout": tree.roots_of(Path(store.path)),
            "count": store.count,
            "fingerprint": store.fingerprint,
            "checksums": isinstance(store, FileStore),
            "problems": problems,
        }

    def check_record(self, position: int) -> dict[str, Any]:
        head = None
        try:
            head = self._store.head(position)
            self._store.image(head)
            return {"digest": self._digest(head)}
        except DamagedRecord as error:
            image_id = head.image_id if head else self._ids.get(position)
            return {"image_id": image_id, "reason": error.reason}

    def _digest(self, head: Head) -> int:
        store = self._store
        if not isinstance(store, FileStore):
            return 0
        # Reads go by the index's hints. Edits, and copies with stale hints, go through the tree.
        key, (_, _, image_digest, extra_digest) = position_key(head.position), head.locator
        store.extra(head)
        record, row = store.sealed(RECORDS, key), store.row(head.position)
        if (
            record is None
            or store.sealed(IMAGES, key, image_digest) is None
            or (extra_digest and store.sealed(EXTRAS, key, extra_digest) is None)
        ):
            raise store.damaged(head.position, "LMDB's tree does not lead to it")
        if row is None or (row.height, row.width) != (head.form.height, head.form.width):
            raise store.damaged(head.position, "its line in the index is damaged")
        if store.sealed(IDS, id_key(head.image_id)) != key:
            raise store.damaged(head.position, "its entry in the id index is damaged")
        return record_digest(record)

    @cached_property
    def _ids(self) -> dict[int, int]:
        with suppress(lmdb.Error):
            if isinstance(self._store, FileStore):
                return self._store.indexed_ids()
        return {}


def _say(message: dict[str, Any]) -> None:
    print(json.dumps(message), flush=True)


def _answer(path: str, start: int | None) -> None:
    """On the file, or on each record from `start`."""
    store = open_store(path)
    checker = _Checker(store)
    if start is None:
        _say(checker.check_file())
        return
    for position in range(start, store.count):
        _say(checker.check_record(position))


def main() -> None:
    for line in sys.stdin:
        try:
            _answer(*json.loads(line))
        except CaptionDBError as error:
            _say({"error": str(error)})
