"""A folder of pictures, each with its caption in a `.txt` or `.caption` file of the same name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, composed
from captiondb.fs.transfers import prefetch
from captiondb.sources import limits, splits
from captiondb.sources.base import Item, Skip, Source, SourceOptions
from captiondb.sources.companions import CAPTION_SUFFIXES, Companions
from captiondb.sources.fields import BadRow
from captiondb.sources.given import Format, Given
from captiondb.sources.names import is_picture

_ABOUT_THE_DATASET = re.compile(
    r"(readme|licen[sc]e|copying|credits|notice|citation|requirements)([-_. ].*)?", re.IGNORECASE
)


def is_about_the_dataset(name: str) -> bool:
    return bool(_ABOUT_THE_DATASET.fullmatch(name.rpartition("/")[2]))


def pair(names: list[str]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Each picture's companions, by suffix, and the files that go with no picture."""
    pictures: dict[str, dict[str, str]] = {name: {} for name in names if is_picture(name)}
    owners = defaultdict(list)
    for name in pictures:
        for key in (composed(name), composed(name).rpartition(".")[0]):  # a.jpg.txt, or a.txt
            owners["=", key].append(name)
            owners["~", key.casefold()].append(name)
    strays = []
    for name in (name for name in names if name not in pictures):
        stem, _, suffix = composed(name).rpartition(".")
        found = owners.get(("=", stem)) or owners.get(("~", stem.casefold()), [])
        free = [picture for picture in found if suffix.lower() not in pictures[picture]]
        for picture in free:
            pictures[picture][suffix.lower()] = name
        if not free:
            strays.append(name)
    return pictures, strays


def _claims(given: Given) -> bool:
    return given.files == [given.folder]


def _read(given: Given) -> Source:
    folder, options, names = given.files[0], given.options, given.contents
    if not _claims(given):
        raise CaptionDBError(f"{given.name} is not a folder. Check --format.")
    if options.split:
        tops = [name.rpartition("/")[0] for name in names]
        names = [
            n for n, top in zip(names, tops, strict=True) if splits.names_split(top, options.split)
        ]
        if not names:
            splits.refuse(
                folder, options.split, sorted({*filter(None, map(splits.split_in, tops))})
            )
    companions = Companions(given.name, options)
    pictures, strays = pair(names)
    suffixes = tuple(f".{suffix}" for suffix in CAPTION_SUFFIXES)
    strays = [n for n in strays if n.lower().endswith(suffixes) and not is_about_the_dataset(n)]
    if not given.with_images:
        for name in strays:
            stem, _, suffix = name.rpartition(".")
            pictures.setdefault(stem, {})[suffix.lower()] = name
        strays = []

    def texts_of(name: str) -> dict[str, bytes | BadRow]:
        files = (item for item in pictures[name].items() if companions.is_text(item[0]))
        return {suffix: _attempt(folder / file, options) for suffix, file in files}

    def items() -> Iterator[Item | Skip]:
        with closing(prefetch(texts_of, pictures, lambda _: folder.is_remote)) as fetched:
            for name, texts in zip(pictures, fetched, strict=True):
                image = folder / name
                readers = {suffix: partial(_outcome, text) for suffix, text in texts.items()}
                try:
                    yield companions.item(str(image), composed(name), image, readers)
                except BadRow as error:
                    yield Skip(composed(name), str(image), str(error))
        for name in strays:
            yield Skip(None, f"{folder}/{name}", "missing file: no picture goes with this caption")
        companions.finish()

    return Source(given.name, "sidecars", items(), len(pictures) + len(strays))


def _attempt(path: AnyPath, options: SourceOptions) -> bytes | BadRow:
    try:
        return limits.read_path(path, options)
    except BadRow as error:
        return error


def _outcome(text: bytes | BadRow) -> bytes:
    if isinstance(text, BadRow):
        raise text
    return text


FORMAT = Format(_claims, _read)
