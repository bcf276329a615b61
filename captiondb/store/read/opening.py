"""Opening a path or a URL as the kind of store that it holds."""

import json
import tempfile
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import lmdb
from xxhash import xxh3_128

from captiondb.errors import CaptionDBError
from captiondb.fs.clients import Status
from captiondb.fs.local import LocalPath
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.ranges import ByteRange, NoRanges, fetch
from captiondb.fs.remote import RemotePath
from captiondb.fs.resolve import as_path
from captiondb.fs.retries import RequestRefused, Unreachable
from captiondb.fs.urls import local_path
from captiondb.runtime.log import logger
from captiondb.runtime.text import count_text
from captiondb.store import format as fmt
from captiondb.store import tree
from captiondb.store.base import NotADataset, Store, UnreadableDataset, changed_since
from captiondb.store.format import TABLES
from captiondb.store.manifest import MANIFEST, SHARD_NAME, Manifest, Shard, read_manifest
from captiondb.store.read.backends import LocalBackend, RemoteBackend
from captiondb.store.read.cache import Cache
from captiondb.store.read.cache_quota import CacheSettings
from captiondb.store.read.file import FileStore
from captiondb.store.read.handle import Busy, Handle, check_is_lmdb, cut_short, does_not_exist
from captiondb.store.read.sharded import ShardedStore
from captiondb.store.read.virtex import VirtexStore

_FIRST_READ = 8192


def open_store(
    path: PathLike, storage_options: StorageOptions = None, cache: CacheSettings | None = None
) -> Store:
    """A dataset of images. Without `cache`, as suits a single pass, nothing from a URL is kept."""
    store = open_any(path, storage_options, cache)
    if not store.holds_columns:
        return store
    name = store.name
    del store  # A traceback would keep the file open.
    raise CaptionDBError(
        f"{name} is a column file, which has no images of its own. Open its dataset, and join it "
        "to that with reader.join(...) or --join."
    )


def open_any(
    path: PathLike, storage_options: StorageOptions = None, cache: CacheSettings | None = None
) -> Store:
    """A dataset or a column file."""
    location = as_path(path, storage_options)
    if isinstance(location, RemotePath):
        store = _open_remote(location, cache)
        store.reopen = partial(open_any, location.full_name, location.address.options, cache)
    else:
        store = _open_local(local_path(path))
        store.reopen = partial(open_any, store.path)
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
    backend = RemoteBackend(manifest, Cache(cache, manifest), folder)
    return ShardedStore(str(folder), str(folder), manifest, backend)


def _open_remote_file(file: RemotePath, cache: CacheSettings | None) -> Store:
    if file.parent == file or str(file).endswith("/"):
        raise FileNotFoundError
    try:
        single = SingleFile.describe(file)
        if manifest := single.manifest:
            backend = RemoteBackend(manifest, Cache(cache, manifest), file, single.check)
            return ShardedStore(str(file), str(file), manifest, backend)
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
        open_any(path, storage_options)
    except (Busy, Unreachable):
        raise
    except CaptionDBError as error:
        return isinstance(error, UnreadableDataset)
    return True


class SingleFile:
    """`manifest` is None for an LMDB file that is not captiondb's."""

    def __init__(self, file: RemotePath) -> None:
        self._file, self._name = file, str(file)
        self._blocks: list[tuple[int, bytes]] = []
        self._statuses: set[Status | None] = set()
        check_is_lmdb(self._name, self._read(0, _FIRST_READ)[:32])
        self.manifest = self._describe()

    @staticmethod
    def describe(file: RemotePath) -> "SingleFile":
        with suppress(UnreadableDataset):  # It may have been corrupted on its way.
            return SingleFile(file)
        return SingleFile(file)

    def _read(self, offset: int, length: int) -> bytes:
        for start, data in self._blocks:
            if start <= offset and offset + length <= start + len(data):
                return data[offset - start : offset - start + length]
        (piece,) = fetch([ByteRange(self._file.address, offset, offset + length)], with_status=True)
        self._blocks.append((offset, piece.data))
        if not self._statuses:  # If it changes while it is described, the first read will tell.
            self._statuses.add(piece.status)
        return piece.data

    def _describe(self) -> Manifest | None:
        status = next(iter(self._statuses))
        needed = tree.extent(self._read)
        size = status.size if status and status.size is not None else needed
        if size < needed:
            raise cut_short(self._name, size, needed)
        if not (found := tree.roots(self._read)):
            return None
        page_size, roots = found
        header = fmt.finished_header(self._name, self._json(page_size, roots[0], fmt.HEADER_KEY))
        # The cache holds hints too, so it goes by the layout as well as the content.
        key = xxh3_128(f"{size} {header.fingerprint} {roots}".encode())
        key.update(self._blocks[0][1])
        return Manifest(
            version=header.version,
            count=header.count,
            fingerprint=header.fingerprint,
            id_type=header.id_type,
            settings=header.settings,
            extra_fields=header.extra_fields,
            metadata=self._json(page_size, roots[0], fmt.METADATA_KEY),
            shards=[Shard("", header.count, size, header.fingerprint, page_size, tuple(roots))],  # type: ignore[arg-type]
            checksum=key.hexdigest(),
        )

    def _json(self, page_size: int, root: int, key: bytes) -> object:
        ((offset, length),) = tree.find(
            [tree.KeySearch(0, page_size, root, fmt.META, key)],
            lambda pages: [self._read(number * page_size, page_size) for _, number in pages],
        )
        payload = fmt.checked_payload(
            fmt.META, key, self._read(offset, length) if offset and length else None
        )
        if payload is None:
            raise UnreadableDataset.broken(self._name, f"its {key.decode()} fails its checksum")
        return json.loads(bytes(payload))

    def check(self, status: Status | None) -> None:
        """Mirrors of one file may differ in their tags, and the same file may be uploaded again."""
        if status not in self._statuses:
            now = SingleFile.describe(self._file)
            if not (now.manifest and self.manifest and now.manifest.shards == self.manifest.shards):
                raise changed_since(self._name)
            self._statuses.add(status)
