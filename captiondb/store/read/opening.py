"""Opening a path or a URL as the kind of store that it holds."""

import tempfile
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import lmdb
from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.ranges import NoRanges
from captiondb.fs.remote import RemotePath
from captiondb.fs.resolve import as_path
from captiondb.fs.retries import RequestRefused, Unreachable
from captiondb.fs.urls import local_path
from captiondb.runtime.text import count_text
from captiondb.store.base import NotADataset, Store, UnreadableDataset
from captiondb.store.format import TABLES
from captiondb.store.manifest import MANIFEST, SHARD_NAME, read_manifest
from captiondb.store.read.backends import LocalBackend, RemoteBackend
from captiondb.store.read.cache import Cache
from captiondb.store.read.cache_quota import CacheSettings
from captiondb.store.read.file import FileStore
from captiondb.store.read.handle import Busy, Handle, does_not_exist
from captiondb.store.read.remote_file import SingleFile
from captiondb.store.read.sharded import ShardedStore
from captiondb.store.read.virtex import VirtexStore


def open_store(
    path: PathLike, storage_options: StorageOptions = None, cache: CacheSettings | None = None
) -> Store:
    """Without `cache`, as suits a single pass, nothing from a URL is kept."""
    location = as_path(path, storage_options)
    if isinstance(location, RemotePath):
        store = _open_remote(location, cache)
        store.reopen = partial(open_store, location.full_name, location.address.options, cache)
    else:
        store = _open_local(local_path(path))
        store.reopen = partial(open_store, store.path)
    return store


def _open_local(name: str) -> Store:
    folder = LocalPath(name)
    if name and folder.is_dir():
        with suppress(FileNotFoundError):
            manifest = read_manifest(folder)
            return ShardedStore(
                name, str(folder.resolve()), manifest, LocalBackend(manifest, folder)
            )
        _check_unfinished(folder)
    return _open_file(name)


def _check_unfinished(folder: AnyPath) -> None:
    names = folder.file_sizes()
    if MANIFEST not in names and any(map(SHARD_NAME.fullmatch, names)):
        raise CaptionDBError(
            f"{folder} is unfinished: it has shards and no {MANIFEST}. Run its pack again, or "
            "finish copying it."
        )


def _open_remote(path: RemotePath, cache: CacheSettings | None) -> Store:
    """Its name says which to try first, a file or a folder."""
    ways, refusals = [_open_remote_shards, _open_remote_file], []
    for way in reversed(ways) if path.name.endswith((".lmdb", ".mdb")) else ways:
        try:
            return way(path, cache)
        except (FileNotFoundError, IsADirectoryError):
            pass
        except (RequestRefused, NotADataset) as error:
            refusals.append(error)
    with suppress(Unreachable):
        _check_unfinished(path)
    raise refusals[0] if refusals else does_not_exist(str(path))


def _open_remote_shards(folder: RemotePath, cache: CacheSettings | None) -> Store:
    manifest = read_manifest(folder)
    shelf = RemoteBackend(manifest, Cache(cache, manifest), folder)
    return ShardedStore(str(folder), str(folder), manifest, shelf)


def _open_remote_file(file: RemotePath, cache: CacheSettings | None) -> Store:
    if file.parent == file or str(file).endswith("/"):
        raise FileNotFoundError
    try:
        single = SingleFile.describe(file)
        if manifest := single.manifest:
            shelf = RemoteBackend(manifest, Cache(cache, manifest), file, single.check)
            return ShardedStore(str(file), str(file), manifest, shelf)
        reason = "it has no index of byte ranges"
    except NoRanges:
        reason = "its server does not serve byte ranges"
    logger.warning("Downloading all of {}, since {}.", file, reason)
    with tempfile.TemporaryDirectory(prefix="captiondb-") as folder:  # An open file outlives it.
        file.copy_to(copy := Path(folder, "dataset"))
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


def is_dataset(path: PathLike, storage_options: StorageOptions = None) -> bool:
    """Whether the file is known to be captiondb's or VirTex's, usable or not."""
    try:
        open_store(path, storage_options)
    except (Busy, Unreachable):
        raise
    except CaptionDBError as error:
        return isinstance(error, UnreadableDataset)
    return True
