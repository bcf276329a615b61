"""Opening a path as the kind of store that it holds."""

import os
from itertools import islice
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn

import lmdb

from captiondb.errors import CaptionDBError
from captiondb.store.base import Store
from captiondb.store.file import FileStore, UnreadableDataset
from captiondb.store.format import TABLES
from captiondb.store.handle import Busy, Handle
from captiondb.store.virtex import VirtexStore
from captiondb.text import count_text

PathLike = str | os.PathLike[str]


def open_store(path: PathLike) -> Store:
    name = os.fsdecode(path)
    handle = Handle(name)
    try:
        with handle.begin() as transaction:
            keys = [bytes(key) for key in islice(transaction.cursor().iternext(values=False), 6)]
    except lmdb.Error as error:
        raise CaptionDBError(f"{name} is damaged ({error}). Copy or download it again.") from None
    entries = handle.environment.stat()["entries"]
    if len(set(keys) & set(TABLES)) >= len(TABLES) - 1:  # One name may be damaged.
        return FileStore(name, handle)
    if keys and keys[0] == b"0":
        with handle.begin() as transaction:
            if transaction.cursor().set_key(b"%d" % (entries - 1)):
                return VirtexStore(name, handle)
    found = "is empty"
    if keys:
        found = (
            f"has {count_text(entries, 'key')}, starting {', '.join(repr(k[:40]) for k in keys)}"
        )
    raise CaptionDBError(
        f"{name} is an LMDB file, but not captiondb's or VirTex's: it {found}. "
        "Read it with its own tool and give the records to captiondb.pack."
    )


def is_dataset(path: PathLike) -> bool:
    """Whether the file is known to be captiondb's or VirTex's, usable or not."""
    try:
        open_store(path)
    except Busy:
        raise
    except CaptionDBError as error:
        return isinstance(error, UnreadableDataset)
    return True


def pickled(store: Store) -> tuple[Any, ...]:
    """A store pickles as its path and fingerprint."""
    in_new_worker = get_spawning_popen() is not None
    return _reopen, (store.path, store.fingerprint, store.count, in_new_worker)


def _reopen(path: str, fingerprint: str, count: int, in_new_worker: bool) -> Store:
    try:
        store = open_store(path)
        if store.fingerprint != fingerprint:
            raise CaptionDBError(
                f"{path} has changed since this reader was made. Make a new reader."
            )
    except CaptionDBError as error:
        if not in_new_worker:
            raise
        return _Unavailable(path, fingerprint, count, str(error))
    return store


class _Unavailable(Store):
    """Keeps an error until the first read. A worker that dies as it starts cannot report why."""

    def __init__(self, path: str, fingerprint: str, count: int, message: str) -> None:
        self.name = self.path = path
        self.fingerprint, self.count, self._message = fingerprint, count, message

    def _fail(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise CaptionDBError(self._message)

    head = image = extra = info = _fail
