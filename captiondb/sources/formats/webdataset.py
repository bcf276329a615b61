"""WebDataset: tars in which the files of a sample share a name and differ in their suffix."""

import tarfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from captiondb.fs.path import (
    READ_ERRORS,
    AnyPath,
    cause_of,
    composed,
    is_junk,
    split_name,
    stop_if_transient,
)
from captiondb.sources import limits, splits
from captiondb.sources.base import NO_RECORD, REMARK, BadRow, Row, Skip, SourceOptions
from captiondb.sources.cells import is_array_file, with_files
from captiondb.sources.formats.sidecars import is_read, sample_cells
from captiondb.sources.names import (
    CAPTION_SUFFIXES,
    is_about_the_dataset,
    is_picture,
    masks_among,
)
from captiondb.sources.spec import InputFiles, InputFormat, Table
from captiondb.sources.splits import SplitLists

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SMALL = 1 << 16
_MOST_KEPT = 1 << 28
_LARGEST_DOWNLOAD = 1 << 31
_LONGEST_HEADER = 1 << 20
_ARRAYS = " --keep-columns keeps arrays."
_REPEATED = (
    "{} of the samples had the key of an earlier one in the same tar. Their ids end in #2, #3 and "
    "so on. See --id-column."
)
_EXTENDED = b"xgXLK"  # the kinds of header whose content tarfile reads into memory


class _TarHeader(tarfile.TarInfo):
    """Refuses an impossible size. tarfile's own comments offer this method to subclasses."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.type in _EXTENDED and self.size > _LONGEST_HEADER):
            raise tarfile.ReadError("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


class _TarIndex:
    """`members` is every file before the first damage, by name. `damage` says what that was.

    A name may come several times, and is without any `.gz`.
    """

    def __init__(self, path: AnyPath, options: SourceOptions) -> None:
        self.members: dict[str, list[tarfile.TarInfo]] = defaultdict(list)
        self.last: str | None = None
        self.numbers: dict[tarfile.TarInfo, int] = {}  # in the order of the tar
        self.damage: str | None = None
        self._path, self._options = path, options
        self._kept: dict[tarfile.TarInfo, bytes] = {}

    def index(self, archive: tarfile.TarFile, file: IO[bytes]) -> None:
        self._archive, kept = archive, 0
        while member := archive.next():
            if archive.offset <= member.offset or member.size < 0:
                raise tarfile.ReadError("a header has an impossible size")
            steps = split_name(member.name)
            if member.isdir() or not steps or any(is_junk(s) and s != ".." for s in steps):
                continue
            self.last = name = "/".join(steps).removesuffix(".gz")
            self.members[name].append(member)
            self.numbers[member] = len(self.numbers)
            # Going back in a compressed tar starts it over, so the texts are taken in passing.
            small = member.isreg() and member.size <= min(_SMALL, self._options.max_file_size)
            if archive.fileobj is not file and small and not is_picture(name) and kept < _MOST_KEPT:
                self._kept[member] = self._stored(member)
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

    def _stored(self, member: tarfile.TarInfo) -> bytes:
        limits.check_size(member.size, self._options)
        if member.isreg() and not member.issparse():  # `extractfile` takes ten times as long.
            stream: Any = self._archive.fileobj
            stream.seek(member.offset_data)
            if len(data := bytes(stream.read(member.size))) < member.size:
                raise tarfile.ReadError("unexpected end of data")
            return data
        if (file := self._archive.extractfile(member)) is None:
            raise BadRow(f"{member.name} is not a regular file")
        return limits.read_within(file, self._options)

    def read(self, members: Mapping[str, tarfile.TarInfo], name: str) -> bytes:
        member = members[name]
        try:
            data = self._kept[member] if member in self._kept else self._stored(member)
            return limits.gunzipped(data, self._options) if member.name.endswith(".gz") else data
        except READ_ERRORS as error:
            stop_if_transient(error, self._path)
            raise BadRow(f"{member.name} is truncated or damaged: {cause_of(error)}") from None

    def versions(self, names: list[str]) -> list[dict[str, tarfile.TarInfo]]:
        """The members of each sample that has these names. There is one, unless a key repeats."""
        lists = [self.members[name] for name in names]
        if len(set(map(len, lists))) == 1:
            return [dict(zip(names, some, strict=True)) for some in zip(*lists, strict=True)]
        if not any(len(self.members[name]) > 1 for name in names if is_picture(name)):
            return [{name: self.members[name][-1] for name in names}]  # `tar -r` has updated it.
        versions: list[dict[str, tarfile.TarInfo]] = []
        before = -2
        every = [(self.numbers[one], name, one) for name in names for one in self.members[name]]
        for number, name, member in sorted(every):
            if number != before + 1 or name in versions[-1]:
                versions.append({})
            versions[-1][name], before = member, number
        return versions


def _each_tar(
    files: list[AnyPath], options: SourceOptions
) -> Generator[tuple[AnyPath, _TarIndex], None, None]:
    """A tar at a URL is downloaded while the one before it is read."""
    stop = threading.Event()

    def opener(path: AnyPath) -> Callable[[], IO[bytes]]:
        """A tar is passed over twice, so ranges are only for one too large to keep."""
        return path.opener(_LARGEST_DOWNLOAD, stop)

    with closing(files[0].map(opener, files, at_once=1)) as openers:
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

    def only(self, names: Container[str]) -> "_TarSample":
        kinds = self.pictures, self.others
        return _TarSample(*({s: n for s, n in files.items() if n in names} for files in kinds))


def _keys(name: str) -> list[str]:
    """What a file's sample may be called, from `a.b.c` down to `a` for `a.b.c.txt`."""
    folder, slash, base = name.rpartition("/")
    parts = base.split(".")
    if len(parts) == 2:
        return [folder + slash + parts[0]]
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


@dataclass(frozen=True)
class _TarRows:
    """The samples of some tars, in order."""

    paths: list[AnyPath]
    options: SourceOptions
    with_images: bool
    lists: SplitLists | None  # None if the tars' own names tell their splits

    def __call__(self) -> Iterator[Row | Skip]:
        with closing(_each_tar(self.paths, self.options)) as tars:
            for path, tar in tars:
                yield from self._shard(path, tar)

    @property
    def _image_suffix(self) -> str | None:
        told = self.options.image_column
        return "." + told.removeprefix(".") if told else None

    def _shard(self, path: AnyPath, tar: _TarIndex) -> Iterator[Row | Skip]:
        samples = _samples(list(tar.members), self._image_suffix)
        folders = Counter(key.rpartition("/")[0] for key in samples)
        found = (
            ()
            if self.lists is None
            else splits.by_paths(samples.keys, folders, self.lists, self.options)
        )
        labels = dict(zip(samples, found, strict=False))
        masks = masks_among(list(filter(is_picture, tar.members)))
        replaced, turns = [], []
        for key, sample in samples.items():
            names = [*sample.pictures.values(), *sample.others.values()]
            versions = tar.versions(names)
            turns += [(key, sample.only(members), members) for members in versions]
            replaced += [n for n in names if len(tar.members[n]) > len(versions) == 1]
        if len(turns) > len(samples):
            turns.sort(key=lambda turn: min(map(tar.numbers.__getitem__, turn[2].values())))
        seen: Counter[str] = Counter()
        for key, sample, members in turns:
            seen[key] += 1
            if seen[key] > 1:
                yield Skip(None, "", _REPEATED, REMARK)
            image_id = composed(key) + (f"#{seen[key]}" if seen[key] > 1 else "")
            try:
                if tar.damage and tar.last in members:
                    raise BadRow("the tar is damaged here, so this sample may not be whole")
                if members.keys() <= masks.keys() and not self._image_suffix:
                    raise BadRow(f"it is the mask of {masks[next(iter(members))]}", NO_RECORD)
                read = partial(tar.read, members)
                yield from self._sample(path, image_id, sample, read, labels.get(key))
            except BadRow as error:
                yield error.skip(f"{path}/{next(iter(members))}", key)
        for name in replaced:
            reason = "a later member of the tar has the same name"
            yield Skip(None, f"{path}/{name}", reason, NO_RECORD)
        if tar.damage:
            after = f" after {tar.last}" if tar.last else ""
            yield Skip(None, str(path), f"nothing{after} can be read: {tar.damage}")

    def _sample(
        self,
        path: AnyPath,
        key: str,
        sample: _TarSample,
        read: Callable[[str], bytes],
        label: str | None,
    ) -> Iterator[Row | Skip]:
        options, told = self.options, self._image_suffix
        wanted = [suffix for suffix in sample.pictures if f".{suffix}".endswith(told or "")]
        # Beside a JPEG, a PNG is more likely its mask.
        wanted.sort(key=lambda suffix: (suffix.count("."), not suffix.lower().startswith("jp")))
        name = sample.pictures[wanted[0]] if wanted else None
        texts = {suffix: one for suffix, one in sample.others.items() if is_read(suffix, options)}
        kept = {}
        if options.keeps_columns:
            kept = {s: n for s, n in sample.others.items() if is_array_file(s)}
            kept |= {s: n for s, n in sample.pictures.items() if n != name}
        for suffix in sample.others:
            if suffix not in texts and suffix not in kept:
                is_array = is_array_file(suffix)
                remark = f"Left out {{}} .{suffix[:20]} members." + _ARRAYS * is_array
                yield Skip(None, "" if is_array or not name else f".{suffix}", remark, REMARK)
        if name is None and self.with_images:
            has_caption = any(suffix in (*CAPTION_SUFFIXES, "json") for suffix in texts)
            if sample.pictures or (has_caption and not is_about_the_dataset(key)):
                raise BadRow(f"missing file: the sample has no {told or 'picture'}")
            return
        image = read(name) if name and self.with_images else name
        cells = sample_cells(key, image, texts, read, options.encoding)
        cells[splits.SPLIT_CELL] = label
        yield f"{path}/{name or key}", with_files(cells, {s: read(n) for s, n in kept.items()})
        for other in sample.pictures.values() if not (told or kept) else ():
            if other != name:
                reason = "its sample has another picture; see --image-column and --keep-columns"
                yield Skip(None, f"{path}/{other}", reason, NO_RECORD)


def _claims(inputs: InputFiles) -> bool:
    named = inputs.paths[0].name.lower().endswith(_SUFFIXES)
    return named or inputs.text.first_bytes[257:262] == b"ustar"


def _open(inputs: InputFiles) -> list[Table]:
    rows = _TarRows(
        inputs.paths,
        inputs.options,
        inputs.spec.with_images,
        None if inputs.split else inputs.spec.lists,
    )
    return [inputs.table("webdataset", rows)]


FORMAT = InputFormat(("webdataset",), _open, _SUFFIXES, _claims, sharded=True)
