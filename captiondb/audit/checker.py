"""The process in which `verify` reads files, and its parent's side. They talk in lines of JSON.

LMDB trusts its own tree pages, so damage there could crash the caller.
"""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import lmdb
from lmdb.verify import VerifyError
from lmdb.verify import verify as verify_pages

from captiondb.errors import CaptionDBError
from captiondb.store import tree
from captiondb.store.base import DamagedRecord, Head, Store
from captiondb.store.format import EXTRAS, IDS, IMAGES, RECORDS, position_key, record_digest
from captiondb.store.ids import id_key
from captiondb.store.read.file import FileStore
from captiondb.store.read.opening import open_any

CRASH = "reading it crashes LMDB"

# The child takes this process's import path, and not the current folder, before it imports a thing.
_CHECKER = """
import sys
sys.path[:] = sys.argv[1:]
from captiondb.audit.checker import main
main()
"""
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class UnreadableFile(CaptionDBError):
    """The file as a whole cannot be read."""


class CheckerProcess:
    """Close it. `name` is the dataset's."""

    def __init__(self, name: str) -> None:
        self._name, self._running = name, ExitStack()
        self._child: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        self._child = None
        with suppress(BrokenPipeError):
            self._running.close()

    def describe(self, path: str) -> dict[str, Any]:
        self._ask(path, None)
        if isinstance(answer := self._answer(), str):
            raise UnreadableFile(f"{path} is damaged: {answer}. Copy or pack it again.")
        return answer

    def records(self, path: str, count: int) -> Iterator[dict[str, Any]]:
        """For each, its digest or else its id and what is wrong. Take them all."""
        asked = False
        for position in range(count):
            if not asked:
                self._ask(path, position)
            answer = self._answer()
            asked = not isinstance(answer, str)
            yield {"image_id": None, "reason": answer} if isinstance(answer, str) else answer

    def _ask(self, path: str, start: int | None) -> None:
        if self._child is None:
            self._errors = self._running.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            command, pipe = [sys.executable, "-c", _CHECKER, *sys.path], subprocess.PIPE
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._errors)
            self._running.enter_context(self._child)
            self._running.callback(self._child.kill)
        assert self._child.stdin
        with suppress(BrokenPipeError):  # Its answer will say why.
            self._child.stdin.write(json.dumps([path, start]).encode() + b"\n")
            self._child.stdin.flush()

    def _answer(self) -> dict[str, Any] | str:
        """Text if it crashed."""
        assert self._child and self._child.stdout
        if (line := self._child.stdout.readline()).endswith(b"\n"):
            message: dict[str, Any] = json.loads(line)
            if "error" in message:
                raise UnreadableFile(message["error"])
            return message
        if -(status := self._child.wait()) not in _FAULTS:
            self._errors.seek(0)
            cause = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CaptionDBError(
                f"{self._name} could not be checked: the checking process ended with status "
                f"{status} ({cause}). Run it again."
            )
        self.close()
        return f"{CRASH} (status {status})"


class _FileChecker:
    """Runs in the child. A record passes only if the index, the tree and its id lead to it."""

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
        record, row = store.find_payload(RECORDS, key), store.row(head.position)
        if (
            record is None
            or store.find_payload(IMAGES, key, image_digest) is None
            or (extra_digest and store.find_payload(EXTRAS, key, extra_digest) is None)
        ):
            raise store.damaged(head.position, "LMDB's tree does not lead to it")
        if row is None or (row.height, row.width) != (head.form.height, head.form.width):
            raise store.damaged(head.position, "its line in the index is damaged")
        if store.find_payload(IDS, id_key(head.image_id)) != key:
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
    store = open_any(path)
    checker = _FileChecker(store)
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
