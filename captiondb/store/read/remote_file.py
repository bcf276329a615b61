"""A single file at a URL, described as a manifest of one shard."""

import json
from contextlib import suppress

from xxhash import xxh3_128

from captiondb.fs.clients import Status
from captiondb.fs.ranges import ByteRange, fetch
from captiondb.fs.remote import RemotePath
from captiondb.store import format as fmt
from captiondb.store import tree
from captiondb.store.base import UnreadableDataset, changed_since
from captiondb.store.manifest import Manifest, Shard
from captiondb.store.read.handle import check_is_lmdb, cut_short

_BLOCK = 8192


class SingleFile:
    """`manifest` is None for an LMDB file that is not captiondb's."""

    def __init__(self, file: RemotePath) -> None:
        self._file, self._name = file, str(file)
        self._blocks: list[tuple[int, bytes]] = []
        self._statuses: set[Status | None] = set()
        check_is_lmdb(self._name, self._read(0, _BLOCK)[:32])
        self.manifest = self._describe()

    @staticmethod
    def describe(file: RemotePath) -> "SingleFile":
        with suppress(UnreadableDataset):  # It may have been spoiled on its way.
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
            [tree.Search(0, page_size, root, fmt.META, key)],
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
