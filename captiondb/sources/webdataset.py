"""WebDataset: tars in which the files of a sample share a name and differ in their suffix."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from loguru import logger

from captiondb.fs.path import AnyPath, composed
from captiondb.sources.base import Item, Skip, Source
from captiondb.sources.companions import CAPTION_SUFFIXES, Companions
from captiondb.sources.fields import BadRow
from captiondb.sources.given import Format, Given
from captiondb.sources.names import is_picture
from captiondb.sources.sidecars import is_about_the_dataset
from captiondb.sources.splits import names_split, refuse
from captiondb.sources.tars import Tar, each_tar

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


@dataclass
class _Sample:
    """The names of its files, by suffix."""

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


def _samples(names: list[str], image_suffix: str | None) -> dict[str, _Sample]:
    """In the order of their pictures.

    WebDataset ends a key at the first dot, which tears `photo.v2.jpg` from its name. So a picture
    keeps its whole stem, unless its caption is only to be found under a shorter one.
    """
    pictures = [n for n in names if is_picture(n) or (image_suffix and n.endswith(image_suffix))]
    stems = {_keys(name)[0] for name in pictures}.union(pictures)
    others = sorted(set(names).difference(pictures))
    described = {_keys(name)[0] for name in others}
    described |= {_keys(name)[-1] for name in others if _keys(name)[0] not in stems}

    samples: dict[str, _Sample] = {}
    for name in pictures:
        keys = _keys(name)
        key = next((key for key in keys if key in described), keys[0])
        key = keys[0] if name in described else key
        samples.setdefault(key, _Sample()).pictures[name[len(key) + 1 :]] = name
    for name in others:
        keys = _keys(name)
        key = next((key for key in keys if key in samples), keys[0])
        suffix = name[len(keys[0] if keys[0] in stems else key) + 1 :]
        files = samples.setdefault(key, _Sample()).others
        files[name[len(key) + 1 :] if suffix in files else suffix] = name
    return samples


class Shards:
    """`found` and `id_type` are as for `Companions`."""

    def __init__(self, given: Given, found: Counter[str], id_type: type | None = None) -> None:
        self._given, self._found = given, found
        self._companions = Companions(given.name, given.options, found, id_type)
        told = given.options.image_column
        self._image_suffix = "." + told.removeprefix(".") if told else None

    def items(self) -> Iterator[Item | Skip]:
        yield from self.read()
        self.finish()

    def read(self) -> Iterator[Item | Skip]:
        with closing(each_tar(self._given.files, self._given.options)) as tars:
            for path, tar in tars:
                yield from self._shard(path, tar)

    def finish(self) -> None:
        self._companions.finish()
        if left_out := [pair for pair in self._found.most_common() if pair[0].startswith(".")]:
            kinds = ", ".join(f"{n:,} {suffix}" for suffix, n in left_out[:10])
            logger.warning("Left out members that are neither pictures nor text: {}.", kinds)

    def _shard(self, path: AnyPath, tar: Tar) -> Iterator[Item | Skip]:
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

    def _sample(self, path: AnyPath, tar: Tar, key: str, sample: _Sample) -> Iterator[Item | Skip]:
        wanted = [s for s in sample.pictures if f".{s}".endswith(self._image_suffix or "")]
        # Beside a JPEG, a PNG is more likely its mask.
        wanted.sort(key=lambda suffix: (suffix.count("."), not suffix.lower().startswith("jp")))
        name = sample.pictures[wanted[0]] if wanted else None
        texts = {s: n for s, n in sample.others.items() if self._companions.is_text(s)}
        self._found.update(f".{suffix[:20]}" for suffix in sample.others.keys() - texts.keys())
        if name is None and self._given.with_images:
            has_caption = any(suffix in (*CAPTION_SUFFIXES, "json") for suffix in texts)
            if sample.pictures or (has_caption and not is_about_the_dataset(key)):
                raise BadRow(f"missing file: the sample has no {self._image_suffix or 'picture'}")
            return
        readers = {suffix: partial(tar.read, member) for suffix, member in texts.items()}
        image = tar.read(name) if name and self._given.with_images else name
        yield self._companions.item(f"{path}/{name or key}", composed(key), image, readers)
        for other in sample.pictures.values() if not self._image_suffix else ():
            if other != name:
                reason = "its sample has another picture; choose one with --image-column"
                yield Skip(None, f"{path}/{other}", reason)


def _claims(given: Given) -> bool:
    named = given.files[0].name.lower().endswith(SUFFIXES)
    return named or given.text.first_bytes[257:262] == b"ustar"


def _read(given: Given) -> Source:
    if given.options.split and not names_split(given.name, given.options.split):
        refuse(given.name, given.options.split, ())
    return Source(given.name, "webdataset", Shards(given, Counter()).items())


FORMAT = Format(_claims, _read)
