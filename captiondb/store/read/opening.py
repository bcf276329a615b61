"""Opening a path or a URL as the kind of store that it holds."""

import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from captiondb.errors import CaptionDBError
from captiondb.fs.clients import Status
from captiondb.fs.local import LocalPath
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.ranges import ByteRange, RangeData, fetch
from captiondb.fs.remote import RemotePath
from captiondb.fs.resolve import as_path
from captiondb.fs.retries import NoRanges, RequestRefused, Unreachable
from captiondb.fs.urls import local_path
from captiondb.runtime.messages import count_text, logger
from captiondb.store import format as fmt
from captiondb.store.base import NotADataset, Store, UnreadableDataset, changed_since
from captiondb.store.format import TABLES
from captiondb.store.manifest import MANIFEST, SHARD_NAME, Manifest, Shard, read_manifest
from captiondb.store.read.backends import FileBackend, FolderBackend, RemoteBackend
from captiondb.store.read.cache import Cache
from captiondb.store.read.cache_quota import CacheSettings
from captiondb.store.read.handle import Busy, Handle, check_is_lmdb, cut_short, does_not_exist
from captiondb.store.read.packed import PackedStore
from captiondb.store.read.virtex import VirtexStore
from captiondb.store.tree import MAIN, FileTree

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
            backend = FolderBackend(manifest, folder)
            return PackedStore(name, str(folder.resolve()), manifest, backend)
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
    return PackedStore(str(folder), str(folder), manifest, backend)


def _open_remote_file(file: RemotePath, cache: CacheSettings | None) -> Store:
    if file.parent == file or str(file).endswith("/"):
        raise FileNotFoundError
    try:
        remote = _RemoteFile.describe(file)
        if manifest := remote.manifest:
            backend = RemoteBackend(manifest, Cache(cache, manifest), file, remote.check)
            return PackedStore(str(file), str(file), manifest, backend)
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
    tree = handle.tree
    manifest = _manifest_of(name, tree, handle.size)
    if manifest is not None:
        handle.watch.fingerprint = manifest.fingerprint
        return PackedStore(name, str(Path(name).resolve()), manifest, FileBackend(manifest, handle))
    keys, entries = tree.first_keys(6), tree.tables[MAIN].entries
    if keys is None:
        raise CaptionDBError(
            f"{name} is damaged (its keys cannot be read). Copy or download it again."
        )
    if keys[:1] == [b"0"] and tree.find(MAIN, b"%d" % (entries - 1))[0]:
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


def _manifest_of(name: str, tree: FileTree, size: int) -> Manifest | None:
    """A single file as a dataset of one shard. None for an LMDB file that is not captiondb's."""
    if tree.commit is None:
        raise CaptionDBError(
            f"{name} is cut short or damaged (its first two pages cannot be read). Copy or "
            "download it again."
        )
    if size < tree.extent:
        raise cut_short(name, size, tree.extent)
    roots = tree.roots()
    if roots is None:
        names = set(tree.first_keys(len(TABLES) + 1) or ()) & set(TABLES)
        if len(names) < len(TABLES) - 1:  # One name may be damaged.
            return None
        raise UnreadableDataset.broken(name, "its tables cannot be read")
    fields = tree.header()
    if fields is None:
        raise UnreadableDataset.broken(name, "its header fails its checksum")
    header, page_size = fmt.finished_header(name, fields), tree.layout.page_size
    return Manifest(
        version=header.version,
        count=header.count,
        fingerprint=header.fingerprint,
        id_type=header.id_type,
        settings=header.settings,
        extra_fields=header.extra_fields,
        shards=[Shard("", header.count, size, header.fingerprint, page_size, tuple(roots))],  # type: ignore[arg-type]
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


class _RemoteFile:
    """A single file at a URL. `manifest` is None for an LMDB file that is not captiondb's."""

    def __init__(self, file: RemotePath) -> None:
        self._file, self._name = file, str(file)
        start = _fetched(file, 0, _FIRST_READ)
        check_is_lmdb(self._name, start.data[:32])
        # If the file changes while it is described, the first read will tell.
        self._statuses, blocks = {start.status}, {0: start.data}

        def read(offset: int, length: int) -> bytes:
            for first, data in blocks.items():
                if first <= offset and offset + length <= first + len(data):
                    return data[offset - first : offset - first + length]
            blocks[offset] = _fetched(file, offset, length).data
            return blocks[offset]

        tree = FileTree(read)
        size = start.status.size if start.status and start.status.size is not None else tree.extent
        self.manifest = _manifest_of(self._name, tree, size)
        if self.manifest:  # The cache holds hints too, so it goes by the layout as well.
            key = f"{size} {self.manifest.fingerprint} {tree.roots()}".encode()
            self.manifest.checksum = xxh3_128_hexdigest(key + start.data)

    @staticmethod
    def describe(file: RemotePath) -> "_RemoteFile":
        with suppress(UnreadableDataset):  # It may have been corrupted on its way.
            return _RemoteFile(file)
        return _RemoteFile(file)

    def check(self, status: Status | None) -> None:
        """Mirrors of one file may differ in their tags, and the same file may be uploaded again."""
        if status not in self._statuses:
            now = _RemoteFile.describe(self._file)
            if not (now.manifest and self.manifest and now.manifest.shards == self.manifest.shards):
                raise changed_since(self._name)
            self._statuses.add(status)


def _fetched(file: RemotePath, offset: int, length: int) -> RangeData:
    return fetch([ByteRange(file.address, offset, offset + length)], with_status=True)[0]
