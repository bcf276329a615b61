"""Pictures with a caption file each: beside the picture, or in a parallel folder."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import compress

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, composed
from captiondb.fs.resolve import as_path
from captiondb.fs.zips import unzipped
from captiondb.sources import limits
from captiondb.sources.base import Item, Skip, Source, SourceOptions
from captiondb.sources.finding.names import folded, is_picture
from captiondb.sources.finding.pairing import Pairing, Sidecars, pair, parallel_folders
from captiondb.sources.formats.delimited import is_text
from captiondb.sources.image_splits import select_images
from captiondb.sources.inputs import InputFiles, InputFormat
from captiondb.sources.sidecar_reader import (
    CAPTION_SUFFIXES,
    FIELD_SUFFIXES,
    SidecarReader,
    is_about_the_dataset,
    told_suffixes,
)
from captiondb.sources.tables.fields import BadRow
from captiondb.sources.text_file import TextFile

_ELSEWHERE = "\0"  # stands for the source's folder, beside the folders of --images


class SidecarFolder:
    """A folder's pictures and their caption files. It refuses where two kinds may be meant."""

    def __init__(self, inputs: InputFiles, pairing: Pairing) -> None:
        self.options = inputs.options
        self.root = self.folder = inputs.paths[0]  # of the pictures, and of their sidecars
        self.pictures, self.sidecars, self.loose = pairing.pictures, pairing.sidecars, pairing.loose
        self.parallel: str | None = None
        if 2 * self._count(self.sidecars) <= len(self.pictures):
            self._look_in_other_folders()
        if not self.options.caption_column:
            self._choose_suffix()

    def _is_caption(self, suffix: str) -> bool:
        told = [name.lower().lstrip("_-") for name in told_suffixes(self.options)]
        return suffix.rpartition(".")[2] in (*CAPTION_SUFFIXES, "json", *told) or suffix in told

    def _count(self, sidecars: Sidecars) -> int:
        return sum(any(map(self._is_caption, own)) for own in sidecars.values())

    def _look_in_other_folders(self) -> None:
        options, pictures, top = self.options, self.pictures, ""
        texts = [name for name in self.loose if self._is_caption(name.rpartition(".")[2].lower())]
        if options.images and texts and not self._count(self.sidecars):
            root = unzipped(as_path(options.images, options.storage_options).cached())
            self.root, self.sidecars = root, {}
            pictures = self.pictures = list(filter(is_picture, root.walk()))
            top = "" if all("/" in name for name in texts) else f"{_ELSEWHERE}/"
        found = parallel_folders(pictures, (top + name for name in texts))
        # The files of a folder that is passed over have not lost their pictures.
        paired = {f for own in found.values() for files in own.values() for f in files.values()}
        if (told := folded(options.caption_column or "").strip("/")) in found:
            found, self.options = {told: found[told]}, replace(options, caption_column=None)
        else:
            found = {name: own for name, own in found.items() if 2 * len(own) > self._most(found)}
        taken = Counter(picture for own in found.values() for picture in own)
        if any(count > 1 for count in taken.values()):
            raise self._several("folders", sorted(found))
        if len(taken) <= self._count(self.sidecars):
            return
        for picture, files in (item for own in found.values() for item in own.items()):
            for suffix, file in files.items():
                self.sidecars.setdefault(picture, {}).setdefault(suffix, file.removeprefix(top))
        self.loose = [
            name
            for name in self.loose
            if top + name not in paired
            and not found.keys().isdisjoint(folded(top + name).split("/"))
        ]
        self.parallel = str(self.folder) if top else ", ".join(sorted(found)[:3])

    @staticmethod
    def _most(found: dict[str, Sidecars]) -> int:
        """Folders that share the pictures out among them all count, however small."""
        sizes = [len(own) for own in found.values()]
        return 0 if sum(sizes) == len(set().union(*found.values())) else max(sizes)

    def _choose_suffix(self) -> None:
        """Where there is no `.txt` or `.caption`, one other kind of plain text will do."""
        examples = {suffix: file for own in self.sidecars.values() for suffix, file in own.items()}
        if not examples.keys().isdisjoint(CAPTION_SUFFIXES):
            return
        kinds = [suffix for suffix in examples if suffix.rpartition(".")[2] in CAPTION_SUFFIXES]
        if len({suffix.strip("0123456789_") for suffix in kinds}) > 1:
            raise self._several("kinds of file", sorted(f".{suffix}" for suffix in kinds))
        if kinds or "json" in examples:
            return
        for suffix in sorted(examples.keys() - FIELD_SUFFIXES):
            head = TextFile(self.folder / examples[suffix], self.options).head
            if is_text(head) and not head.startswith(("<", "{")):
                kinds.append(suffix)
        if len(kinds) > 1:
            raise self._several("kinds of file", [f".{suffix}" for suffix in kinds])
        self.options = replace(self.options, caption_column=kinds[0] if kinds else None)

    def _several(self, what: str, names: list[str]) -> CaptionDBError:
        return CaptionDBError(
            f"{self.folder} has several {what} that may hold the captions (found: "
            f"{', '.join(names[:20])}). Name one with --caption-column."
        )


def _claims(inputs: InputFiles) -> bool:
    return inputs.paths == [inputs.folder]


def _read(inputs: InputFiles) -> Source:
    if not _claims(inputs):
        raise CaptionDBError(f"{inputs.name} is not a folder. Check --format.")
    files = SidecarFolder(inputs, pair(inputs.contents))
    folder, options = files.folder, files.options
    pictures, sidecars = files.pictures, files.sidecars
    suffixes = tuple(f".{suffix}" for suffix in CAPTION_SUFFIXES)
    strays = [
        name
        for name in files.loose
        if name.lower().endswith(suffixes) and not is_about_the_dataset(name)
        if folder / name not in inputs.clues.lists
    ]
    if not inputs.with_images:
        for name in strays:
            stem, _, suffix = name.rpartition(".")
            pictures += [] if stem in sidecars else [stem]
            sidecars.setdefault(stem, {})[suffix.lower()] = name
        strays = []
    wanted = select_images(inputs.name, lambda: pictures, options, inputs.clues)
    if wanted is not None:
        pictures, options = list(compress(pictures, wanted)), replace(options, split=None)
        if not all(wanted):
            folders = {name.rpartition("/")[0] for name in pictures}
            strays = [name for name in strays if name.rpartition("/")[0] in folders]
    by_split = wanted is None and not (inputs.clues.named and options.split is None)
    reader = SidecarReader(inputs.name, options, by_split=by_split)

    def texts_of(name: str) -> dict[str, bytes | BadRow]:
        own = (item for item in sidecars.get(name, {}).items() if reader.is_text(item[0]))
        return {suffix: _attempt(folder / file, options) for suffix, file in own}

    def items() -> Iterator[Item | Skip]:
        with closing(folder.map(texts_of, pictures)) as fetched:
            for name, texts in zip(pictures, fetched, strict=True):
                image = files.root / name
                readers = {suffix: partial(_outcome, text) for suffix, text in texts.items()}
                try:
                    if item := reader.item(str(image), composed(name), image, readers):
                        yield item
                except BadRow as error:
                    yield Skip(composed(name), str(image), str(error))
        for name in strays:
            yield Skip(None, f"{folder}/{name}", "missing file: no picture goes with this caption")
        reader.finish()

    kinds = sorted({suffix for own in sidecars.values() for suffix in own})
    read = ", ".join(f".{suffix}" for suffix in kinds if reader.is_text(suffix))
    place = f"in {files.parallel}" if files.parallel else "beside the pictures"
    source = Source(inputs.name, "sidecars", items(), len(pictures) + len(strays))
    source.columns = f"{read} files {place}" if read else "no caption files"
    used = {file for own in sidecars.values() for s, file in own.items() if reader.is_text(s)}
    source.unread = [name for name in inputs.unread if name not in used]
    return source


def _attempt(path: AnyPath, options: SourceOptions) -> bytes | BadRow:
    try:
        data = limits.read_path(path, options)
        return limits.gunzipped(data, options) if str(path).endswith(".gz") else data
    except BadRow as error:
        return error


def _outcome(text: bytes | BadRow) -> bytes:
    if isinstance(text, BadRow):
        raise text
    return text


FORMAT = InputFormat(("sidecars",), _read, claims=_claims)
