"""WebDataset: tars in which the files of a sample share a name and differ in their suffix."""

import tarfile
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from loguru import logger

from captiondb.fs.path import (
    READ_ERRORS,
    AnyPath,
    cause_of,
    composed,
    is_junk,
    split_name,
    stop_if_transient,
)
from captiondb.runtime.threads import map_in_order
from captiondb.sources import limits
from captiondb.sources.base import Item, Skip, Source, SourceOptions
from captiondb.sources.finding.names import is_picture
from captiondb.sources.formats.sidecars import CAPTION_SUFFIXES, SidecarReader, is_about_the_dataset
from captiondb.sources.inputs import InputFiles, InputFormat
from captiondb.sources.splits import names_split, refuse
from captiondb.sources.tables.fields import BadRow

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SMALL = 1 << 16
_MOST_KEPT = 1 << 28
_LARGEST_DOWNLOAD = 1 << 31
_LONGEST_HEADER = 1 << 20
_EXTENDED = b"xgXLK"  # the kinds of header whose content tarfile reads into memory


class _TarHeader(tarfile.TarInfo):
    """Refuses an impossible size. tarfile's own comments offer this method to subclasses."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.type in _EXTENDED and self.size > _LONGEST_HEADER):
            raise tarfile.ReadError("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


class _TarIndex:
    """`members` is every file before the first damage, by name. `damage` says what that was."""

    def __init__(self, path: AnyPath, options: SourceOptions) -> None:
        self.members: dict[str, tarfile.TarInfo] = {}
        self.repeated: list[str] = []  # names whose earlier member a later one replaces
        self.damage: str | None = None
        self._path, self._options = path, options
        self._kept: dict[str, bytes] = {}

    def index(self, archive: tarfile.TarFile, file: IO[bytes]) -> None:
        self._archive, kept = archive, 0
        while member := archive.next():
            if archive.offset <= member.offset or member.size < 0:
                raise tarfile.ReadError("a header has an impossible size")
            steps = split_name(member.name)
            if member.isdir() or not steps or any(is_junk(s) and s != ".." for s in steps):
                continue
            name = "/".join(steps)
            if name in self.members:
                self.repeated.append(name)
            self.members[name] = member
            self._kept.pop(name, None)
            # Going back in a compressed tar starts it over, so the texts are taken in passing.
            small = member.isreg() and member.size <= min(_SMALL, self._options.max_file_size)
            if archive.fileobj is not file and small and not is_picture(name) and kept < _MOST_KEPT:
                self._kept[name] = self.read(name)
                kept += member.size
        # tarfile takes a damaged or missing header for the end of the archive.
        stream: Any = archive.fileobj
        stream.seek(archive.offset)
        end = stream.read(2 * tarfile.BLOCKSIZE)
        if len(end) < tarfile.BLOCKSIZE or any(end):
            raise tarfile.ReadError("it is cut short, or a header is damaged")
        while chunk := stream.read(_SMALL):  # A compressed file's checksum comes last.
            if chunk.strip(b"\0"):
                raise tarfile.ReadError("there is more after its end mark")

    def read(self, name: str) -> bytes:
        if name in self._kept:
            return self._kept[name]
        member = self.members[name]
        try:
            limits.check_size(member.size, self._options)
            if (file := self._archive.extractfile(member)) is None:
                raise BadRow(f"{name} is not a regular file")
            return limits.read_within(file, self._options)
        except READ_ERRORS as error:
            stop_if_transient(error, self._path)
            raise BadRow(f"{name} is truncated or damaged: {cause_of(error)}") from None


def _each_tar(
    files: list[AnyPath], options: SourceOptions
) -> Generator[tuple[AnyPath, _TarIndex], None, None]:
    """A tar at a URL is downloaded while the one before it is read."""
    stop = threading.Event()

    def opener(path: AnyPath) -> Callable[[], IO[bytes]]:
        """A tar is passed over twice, so ranges are only for one too large to keep."""
        return path.opener(_LARGEST_DOWNLOAD, stop)

    threads = int(files[0].is_remote)
    with closing(map_in_order(opener, files, threads, threads)) as openers:
        try:
            for path in files:
                with _opened(path, next(openers), options) as tar:
                    if not (tar.damage and path.is_remote):
                        yield path, tar
                        continue
                # It may have been spoiled on its way.
                with _opened(path, opener(path), options) as tar:
                    yield path, tar
        finally:
            stop.set()


@contextmanager
def _opened(
    path: AnyPath, opener: Callable[[], IO[bytes]], options: SourceOptions
) -> Iterator[_TarIndex]:
    tar = _TarIndex(path, options)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(opener())
            archive = stack.enter_context(tarfile.open(fileobj=file, tarinfo=_TarHeader))
            tar.index(archive, file)
        except (*READ_ERRORS, BadRow) as error:
            stop_if_transient(error, path)
            tar.damage = cause_of(error) if tar.members else "it is not a tar file, or is damaged"
        yield tar


@dataclass
class _TarSample:
    """The names of one sample's files, by suffix."""

    pictures: dict[str, str] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)


def _keys(name: str) -> list[str]:
    """What a file's sample may be called, from `a.b.c` down to `a` for `a.b.c.txt`."""
    folder, slash, base = name.rpartition("/")
    parts = base.split(".")
    if len(parts) > 16:
        parts = [".".join(parts[:-15]), *parts[-15:]]
    keys = [folder + slash + ".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]
    return keys or [name]


def _samples(names: list[str], image_suffix: str | None) -> dict[str, _TarSample]:
    """In the order of their pictures.

    WebDataset ends a key at the first dot, which tears `photo.v2.jpg` from its name. So a picture
    keeps its whole stem, unless its caption is only to be found under a shorter one.
    """
    pictures = [n for n in names if is_picture(n) or (image_suffix and n.endswith(image_suffix))]
    stems = {_keys(name)[0] for name in pictures}.union(pictures)
    others = sorted(set(names).difference(pictures))
    described = {_keys(name)[0] for name in others}
    described |= {_keys(name)[-1] for name in others if _keys(name)[0] not in stems}

    samples: dict[str, _TarSample] = {}
    for name in pictures:
        keys = _keys(name)
        key = next((key for key in keys if key in described), keys[0])
        key = keys[0] if name in described else key
        samples.setdefault(key, _TarSample()).pictures[name[len(key) + 1 :]] = name
    for name in others:
        keys = _keys(name)
        key = next((key for key in keys if key in samples), keys[0])
        suffix = name[len(keys[0] if keys[0] in stems else key) + 1 :]
        files = samples.setdefault(key, _TarSample()).others
        files[name[len(key) + 1 :] if suffix in files else suffix] = name
    return samples


class TarShards:
    """The samples of some tars, in order. `found` and `id_type` are as for `SidecarReader`."""

    def __init__(
        self, inputs: InputFiles, found: Counter[str], id_type: type | None = None
    ) -> None:
        self._inputs, self._found = inputs, found
        self._sidecars = SidecarReader(inputs.name, inputs.options, found, id_type)
        told = inputs.options.image_column
        self._image_suffix = "." + told.removeprefix(".") if told else None

    def items(self) -> Iterator[Item | Skip]:
        yield from self.read()
        self.finish()

    def read(self) -> Iterator[Item | Skip]:
        with closing(_each_tar(self._inputs.paths, self._inputs.options)) as tars:
            for path, tar in tars:
                yield from self._shard(path, tar)

    def finish(self) -> None:
        self._sidecars.finish()
        if left_out := [pair for pair in self._found.most_common() if pair[0].startswith(".")]:
            kinds = ", ".join(f"{n:,} {suffix}" for suffix, n in left_out[:10])
            logger.warning("Left out members that are neither pictures nor text: {}.", kinds)

    def _shard(self, path: AnyPath, tar: _TarIndex) -> Iterator[Item | Skip]:
        last = next(reversed(tar.members), None)
        for key, sample in _samples(list(tar.members), self._image_suffix).items():
            names = [*sample.pictures.values(), *sample.others.values()]
            try:
                if tar.damage and last in names:
                    raise BadRow("the tar is damaged here, so this sample may not be whole")
                yield from self._sample(path, tar, key, sample)
            except BadRow as error:
                yield Skip(key, f"{path}/{names[0]}", str(error))
        for name in tar.repeated:
            yield Skip(None, f"{path}/{name}", "a later member of the tar has the same name")
        if tar.damage:
            after = f" after {last}" if last else ""
            yield Skip(None, str(path), f"nothing{after} can be read: {tar.damage}")

    def _sample(
        self, path: AnyPath, tar: _TarIndex, key: str, sample: _TarSample
    ) -> Iterator[Item | Skip]:
        wanted = [s for s in sample.pictures if f".{s}".endswith(self._image_suffix or "")]
        # Beside a JPEG, a PNG is more likely its mask.
        wanted.sort(key=lambda suffix: (suffix.count("."), not suffix.lower().startswith("jp")))
        name = sample.pictures[wanted[0]] if wanted else None
        texts = {s: n for s, n in sample.others.items() if self._sidecars.is_text(s)}
        self._found.update(f".{suffix[:20]}" for suffix in sample.others.keys() - texts.keys())
        if name is None and self._inputs.with_images:
            has_caption = any(suffix in (*CAPTION_SUFFIXES, "json") for suffix in texts)
            if sample.pictures or (has_caption and not is_about_the_dataset(key)):
                raise BadRow(f"missing file: the sample has no {self._image_suffix or 'picture'}")
            return
        readers = {suffix: partial(tar.read, member) for suffix, member in texts.items()}
        image = tar.read(name) if name and self._inputs.with_images else name
        yield self._sidecars.item(f"{path}/{name or key}", composed(key), image, readers)
        for other in sample.pictures.values() if not self._image_suffix else ():
            if other != name:
                reason = "its sample has another picture; choose one with --image-column"
                yield Skip(None, f"{path}/{other}", reason)


def _claims(inputs: InputFiles) -> bool:
    named = inputs.paths[0].name.lower().endswith(_SUFFIXES)
    return named or inputs.text.first_bytes[257:262] == b"ustar"


def _read(inputs: InputFiles) -> Source:
    if inputs.options.split and not names_split(inputs.name, inputs.options.split):
        refuse(inputs.name, inputs.options.split, ())
    return Source(inputs.name, "webdataset", TarShards(inputs, Counter()).items())


FORMAT = InputFormat(("webdataset",), _read, _SUFFIXES, _claims, sharded=True)
