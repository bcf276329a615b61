"""Opening a path or a URL as the kind of store that it holds."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NoReturn

import lmdb
from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.store.base import NotADataset, Store, UnreadableDataset, changed_since
from captiondb.store.file import FileStore
from captiondb.store.format import TABLES
from captiondb.store.handle import Busy, Handle, does_not_exist
from captiondb.store.locations import Local, Location, PathLike, locate
from captiondb.store.remote.cache import Cache
from captiondb.store.remote.fetching import NoRanges
from captiondb.store.remote.files import Options, Remote
from captiondb.store.remote.retries import Refused, Unreachable
from captiondb.store.remote.room import CacheSettings
from captiondb.store.remote.single import SingleFile
from captiondb.store.remote.urls import local_path
from captiondb.store.shards.manifest import MANIFEST, SHARD_NAME, read_manifest
from captiondb.store.shards.shelves import LocalShelf, RemoteShelf
from captiondb.store.shards.store import ShardedStore
from captiondb.store.virtex import VirtexStore
from captiondb.text import count_text


def open_store(
    path: PathLike, storage_options: Options = None, cache: CacheSettings | None = None
) -> Store:
    """Without `cache`, as suits a single pass, nothing from a URL is kept."""
    location = locate(path, storage_options)
    if isinstance(location, Remote):
        store = _open_remote(location, cache)
        store.reopen = partial(open_store, location.url, location.options, cache)
    else:
        store = _open_local(local_path(path))
        store.reopen = partial(open_store, store.path)
    return store


def _open_local(name: str) -> Store:
    folder = Local(Path(name))
    if name and folder.path.is_dir():
        with suppress(FileNotFoundError):
            manifest = read_manifest(folder)
            return ShardedStore(
                name, str(folder.path.resolve()), manifest, LocalShelf(manifest, folder)
            )
        _check_unfinished(folder)
    return _open_file(name)


def _check_unfinished(folder: Location) -> None:
    names = folder.listing()
    if MANIFEST not in names and any(map(SHARD_NAME.fullmatch, names)):
        raise CaptionDBError(
            f"{folder} is unfinished: it has shards and no {MANIFEST}. Run its pack again, or "
            "finish copying it."
        )


def _open_remote(place: Remote, cache: CacheSettings | None) -> Store:
    """Its name says which to try first, a file or a folder."""
    ways, refusals = [_open_remote_shards, _open_remote_file], []
    for way in reversed(ways) if place.name.endswith((".lmdb", ".mdb")) else ways:
        try:
            return way(place, cache)
        except (FileNotFoundError, IsADirectoryError):
            pass
        except (Refused, NotADataset) as error:
            refusals.append(error)
    with suppress(Unreachable):
        _check_unfinished(place)
    raise refusals[0] if refusals else does_not_exist(str(place))


def _open_remote_shards(folder: Remote, cache: CacheSettings | None) -> Store:
    manifest = read_manifest(folder)
    shelf = RemoteShelf(manifest, Cache(cache, manifest), folder)
    return ShardedStore(str(folder), str(folder), manifest, shelf)


def _open_remote_file(file: Remote, cache: CacheSettings | None) -> Store:
    if file.parent == file or str(file).endswith("/"):
        raise FileNotFoundError
    try:
        single = SingleFile.describe(file)
        if manifest := single.manifest:
            shelf = RemoteShelf(manifest, Cache(cache, manifest), file, single.check)
            return ShardedStore(str(file), str(file), manifest, shelf)
        reason = "it has no index of byte ranges"
    except NoRanges:
        reason = "its server does not serve byte ranges"
    logger.warning("Downloading all of {}, since {}.", file, reason)
    with tempfile.TemporaryDirectory(prefix="captiondb-") as folder:  # An open file outlives it.
        file.download(copy := Path(folder, "dataset"))
        try:
            store = _open_file(str(copy))
        except CaptionDBError as error:
            raise type(error)(str(error).replace(str(copy), str(file))) from None
    store.name = store.path = str(file)
    return store


def _open_file(name: str) -> Store:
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


def is_dataset(path: PathLike, storage_options: Options = None) -> bool:
    """Whether the file is known to be captiondb's or VirTex's, usable or not."""
    try:
        open_store(path, storage_options)
    except (Busy, Unreachable):
        raise
    except CaptionDBError as error:
        return isinstance(error, UnreadableDataset)
    return True


def pickled(store: Store) -> tuple[Any, ...]:
    """A store pickles as its address and fingerprint."""
    in_new_worker = get_spawning_popen() is not None
    return _reopen, (store.reopen, store.path, store.fingerprint, store.count, in_new_worker)


def _reopen(
    reopen: Callable[[], Store], path: str, fingerprint: str, count: int, in_new_worker: bool
) -> Store:
    try:
        store = reopen()
        if store.fingerprint != fingerprint:
            raise changed_since(path)
    except CaptionDBError as error:
        if not in_new_worker:
            raise
        store = _Unavailable(path, fingerprint, count, str(error))
        store.reopen = reopen
    return store


class _Unavailable(Store):
    """Keeps an error until the first read. A worker that dies as it starts cannot report why."""

    def __init__(self, path: str, fingerprint: str, count: int, message: str) -> None:
        self.name = self.path = path
        self.fingerprint, self.count, self._message = fingerprint, count, message

    def _fail(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise CaptionDBError(self._message)

    head = image = extra = info = _fail
