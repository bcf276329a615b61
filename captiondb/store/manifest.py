"""The file that makes shards one dataset. docs/format.md describes it."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from xxhash import xxh3_128_hexdigest

from captiondb.fs.path import AnyPath
from captiondb.store.base import ImageId, NotADataset, UnreadableDataset, read_failure
from captiondb.store.format import NEWEST_VERSION, VERSION, FileHeader, changed, count_fields

MANIFEST = "manifest.json"
# The end of a shard's name is a hash of its bytes, so a name never comes to mean other content.
SHARD_NAME = re.compile(r"shard-[0-9.]+-[0-9a-f]{32}\.lmdb")

_FORMAT = "captiondb shards"
_START = re.compile(rb'\s*\{\s*"format":\s*"captiondb shards"(?:,\s*"version":\s*(\d+))?')
_CHECKSUM = b'"checksum": "'
_ID_PREFIX = 40  # characters

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**48)]


class Shard(msgspec.Struct, frozen=True, gc=False):
    """A manifest's entry for one file: enough to check it, and to search it without LMDB."""

    name: str
    count: _Count
    size: _Count
    fingerprint: str
    page_size: Annotated[int, msgspec.Meta(ge=512, le=65536)]
    roots: tuple[_Count, _Count, _Count, _Count, _Count]  # the first page of each of its tables
    ids: tuple[ImageId, ImageId] | None = None  # the least and the greatest, as `id_bound`s

    def may_hold(self, image_id: ImageId) -> bool:
        """The id is of the dataset's type."""
        return not self.ids or self.ids[0] <= id_bound(image_id) <= self.ids[1]  # type: ignore[operator]


def id_bound(image_id: ImageId) -> ImageId:
    return image_id[:_ID_PREFIX] if isinstance(image_id, str) else image_id


class Manifest(msgspec.Struct, kw_only=True):
    """A dataset's shards, in order. Its count and fingerprint equal those of a single file."""

    version: int = VERSION
    count: int = 0
    fingerprint: str = FileHeader.fingerprint
    id_type: str | None = None
    shard_size: int | None = None  # None if this stands for a single file
    settings: dict[str, Any] = {}
    extra_fields: dict[str, dict[str, int]] = {}
    metadata: Any = {}
    shards: list[Shard] = []
    checksum: str = ""  # of its text, once that is read

    def add(self, shard: Shard, extra_fields: dict[str, dict[str, int]]) -> None:
        self.fingerprint = changed(self.fingerprint, {self.count: int(shard.fingerprint, 16)})
        self.count += shard.count
        self.shards.append(shard)
        counts = {(n, kind): kinds[kind] for n, kinds in extra_fields.items() for kind in kinds}
        count_fields(self.extra_fields, counts)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def to_json(self) -> bytes:
        fields = {"format": _FORMAT} | msgspec.structs.asdict(self)
        del fields["shards"], fields["checksum"]
        lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items()]
        shards = ",\n".join(json.dumps(msgspec.structs.asdict(shard)) for shard in self.shards)
        text = ("{" + ",\n".join([*lines, f'"shards": [\n{shards}\n]', ""])).encode()
        return text + _CHECKSUM + xxh3_128_hexdigest(text).encode() + b'"}\n'


def is_shard(file: AnyPath) -> bool:
    return bool(SHARD_NAME.fullmatch(file.name)) and (file.parent / MANIFEST).exists()


def is_manifest(first_bytes: bytes) -> bool:
    return _START.match(first_bytes) is not None


def read_manifest(folder: AnyPath) -> Manifest:
    """Raises `FileNotFoundError` or `NotADirectoryError` if there is none."""
    with suppress(UnreadableDataset):  # It may have been corrupted on its way.
        return _read(folder)
    return _read(folder)


def _read(folder: AnyPath) -> Manifest:
    file = folder / MANIFEST
    try:
        data = file.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise
    except OSError as error:
        raise read_failure(str(file), error) from None
    if not (start := _START.match(data)):
        raise NotADataset(
            f"{folder} is not a packed dataset: its {MANIFEST} is not captiondb's. Give a folder "
            "made by `captiondb pack --shard-size`."
        )
    if int(start[1] or 0) > NEWEST_VERSION:
        raise UnreadableDataset.newer(str(folder), int(start[1]), NEWEST_VERSION)
    with suppress(ValueError, RecursionError, msgspec.MsgspecError):
        manifest = _parse(data)
        if (
            manifest.checksum == xxh3_128_hexdigest(memoryview(data)[: data.rindex(_CHECKSUM)])
            and manifest.count == sum(shard.count for shard in manifest.shards)
            and all(SHARD_NAME.fullmatch(shard.name) for shard in manifest.shards)
        ):
            return manifest
    raise UnreadableDataset(
        f"{file} is damaged, or has been edited. Copy it again, or join the shards with "
        "`captiondb merge`."
    )


def _parse(data: bytes) -> Manifest:
    try:
        return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError:  # It is several times quicker, but refuses NaN and lone surrogates.
        return msgspec.convert(json.loads(data), Manifest)
