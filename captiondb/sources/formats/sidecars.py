"""Pictures with a caption file each: beside the picture, or in a parallel folder."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import composed
from captiondb.runtime.messages import logger
from captiondb.sources import limits, names, splits
from captiondb.sources.base import UNDECODED, BadRow, Row, Skip, SourceOptions
from captiondb.sources.cells import ImageCell, is_array_file, is_whole_number, with_files
from captiondb.sources.finder import images_folder
from captiondb.sources.names import CAPTION_SUFFIXES, LESSER_SUFFIXES, Pairing, Sidecars, folded
from captiondb.sources.roles import SAMPLE, Roles, choose_roles
from captiondb.sources.spec import InputFiles, InputFormat, SourceSpec, Table
from captiondb.sources.text import decode, loads

_FIELD_SUFFIXES = ("json", "cls", "id", "index", "url")
_PROBED, _COLOUR_TYPE_AT = 3, 25
_ELSEWHERE = "\0"  # stands for the source's folder, beside the folders of --images
_REPEATS = re.compile(r"(?:^|/)([1-9][0-9]{0,2})_[^/]*/")  # kohya's folders, such as `20_ohwx`


def is_caption(suffix: str, options: SourceOptions) -> bool:
    """Whether such a file beside a picture may hold its captions, by its suffix or by a flag."""
    told = [
        name.strip().lower().lstrip("._-") for name in (options.caption_column or "").split(",")
    ]
    return suffix in told or suffix.rpartition(".")[2] in (*CAPTION_SUFFIXES, "json", *told)


def is_read(suffix: str, options: SourceOptions) -> bool:
    kind = suffix.lower().rpartition(".")[2]
    is_text = kind in LESSER_SUFFIXES or is_caption(suffix.lower(), options)
    return kind in _FIELD_SUFFIXES or (is_text and not options.no_captions)


def sample_cells(
    key: str,
    image: Any,
    files: Mapping[str, str],
    read: Callable[[str], bytes],
    encoding: str | None,
) -> dict[str, Any]:
    """The row of a picture and its texts, in a folder or in a tar. Raises `BadRow`.

    Args:
        key: Its id, unless one of the files gives another.
        image: The picture, or its path.
        files: The texts' names, by suffix.
        read: Gives a file's bytes.
        encoding: What --encoding says.
    """
    cells: dict[str, Any] = {}
    for suffix, name in sorted(files.items()):
        value = _value(name, suffix.lower(), read(name), encoding)
        if isinstance(value, dict):
            cells = value | cells if cells else value
            if clashing := {field: one for field, one in value.items() if cells[field] is not one}:
                cells[suffix] = clashing
        else:
            cells[f".{suffix.lower()}"] = value
    return cells | {SAMPLE: ImageCell(key, image)}


def _value(name: str, suffix: str, data: bytes, encoding: str | None) -> Any:
    try:
        text = decode(data, encoding)
        if suffix.endswith("json"):
            return loads(text)
    except UnicodeError as error:
        raise BadRow(f"{name} cannot be decoded, as {error}", UNDECODED) from None
    except RecursionError:
        raise BadRow(f"its .{suffix} is nested too deeply") from None
    except ValueError as error:
        raise BadRow(f"its .{suffix} is not valid JSON: {error}") from None
    end = text.find("\n", len(text.rstrip()))  # Blank lines go; the last line stays whole.
    text = text if end < 0 else text[:end]
    return int(text) if suffix == "cls" and is_whole_number(text) else text


class SidecarFolder:
    """A folder's pictures and their caption files. It refuses where two folders may be meant."""

    def __init__(self, spec: SourceSpec, pairing: Pairing) -> None:
        assert spec.folder
        self.options = spec.options
        self.root = self.folder = spec.folder  # of the pictures, and of their sidecars
        self.sidecars, self.loose = pairing.sidecars, pairing.loose
        self._take_pictures(pairing.pictures)
        self.parallel: str | None = None
        if 2 * self._count() <= len(self.pictures) and not self.options.no_captions:
            self._look_in_other_folders()

    def _take_pictures(self, pictures: list[str]) -> None:
        """A mask is no record, unless it has a caption of its own."""
        masks = names.masks_among(pictures)
        self.masks = {mask: owner for mask, owner in masks.items() if mask not in self.sidecars}
        twins = names.png_twins(pictures)
        if twins and all(map(self._is_one_channel, islice(twins, _PROBED))):
            self.masks |= {
                twin: owner
                for twin, owner in twins.items()
                if self.sidecars.get(twin, {}).items() <= self.sidecars.get(owner, {}).items()
            }
        self.pictures = [name for name in pictures if name not in self.masks]

    def _is_one_channel(self, name: str) -> bool:
        """Whether a PNG is grey or has a palette, by the colour type in its header."""
        with suppress(OSError), (self.root / name).open("rb") as file:
            start = file.read(_COLOUR_TYPE_AT + 1)
            return start.startswith(b"\x89PNG") and start[_COLOUR_TYPE_AT:] in (b"\0", b"\3")
        return False

    def _count(self) -> int:
        suffixes = {suffix for own in self.sidecars.values() for suffix in own}
        captions = {suffix for suffix in suffixes if is_caption(suffix, self.options)}
        return sum(not captions.isdisjoint(own) for own in self.sidecars.values())

    def _look_in_other_folders(self) -> None:
        options, top = self.options, ""
        texts = [one for one in self.loose if is_caption(one.rpartition(".")[2].lower(), options)]
        if texts and not self._count() and (root := images_folder(options)):
            self.root, self.sidecars = root, {}
            self._take_pictures(list(filter(names.is_picture, root.walk())))
            top = "" if all("/" in name for name in texts) else f"{_ELSEWHERE}/"
        found = names.parallel_folders(self.pictures, (top + name for name in texts))
        # The files of a folder that is passed over have not lost their pictures.
        paired = {f for own in found.values() for files in own.values() for f in files.values()}
        if (told := folded(options.caption_column or "").strip("/")) in found:
            found, self.options = {told: found[told]}, replace(options, caption_column=None)
        else:
            found = {name: own for name, own in found.items() if 2 * len(own) > self._most(found)}
        taken = Counter(picture for own in found.values() for picture in own)
        if any(count > 1 for count in taken.values()):
            raise CaptionDBError(
                f"{self.folder} has several folders that may hold the captions (found: "
                f"{', '.join(sorted(found)[:20])}). Name one with --caption-column."
            )
        if len(taken) <= self._count():
            return
        self.sidecars = {picture: dict(own) for picture, own in self.sidecars.items()}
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


class _SidecarRows:
    """The rows of a folder's pictures."""

    def __init__(self, files: SidecarFolder) -> None:
        self._files, self._options = files, files.options
        suffixes = {suffix for own in files.sidecars.values() for suffix in own}
        self.suffixes = {suffix for suffix in suffixes if is_read(suffix, files.options)}
        self.labels: dict[str, str] = {}  # the pictures' splits, by their paths or by lists
        folders = {name.rpartition("/")[0] for name in files.pictures}
        self.has_repeats = bool(folders) and all(_REPEATS.search(f"{one}/") for one in folders)
        self.masks: dict[str, dict[str, str]] = {}  # that lie beside each picture
        for mask, owner in files.masks.items() if files.options.keeps_columns else ():
            ending = names.MASK_ENDING.search(names.bare(mask))
            if mask.rpartition("/")[0] == owner.rpartition("/")[0]:
                self.masks.setdefault(owner, {})[f"{ending[1] if ending else 'mask'}.png"] = mask

    def __call__(self, pictures: Iterable[str], strays: Iterable[str] = ()) -> Iterator[Row | Skip]:
        folder = self._files.folder
        with closing(folder.map(self._row, pictures)) as rows:
            yield from rows
        for name in strays:
            yield Skip(None, f"{folder}/{name}", "missing file: no picture goes with this caption")

    def _row(self, name: str) -> Row | Skip:
        files, image = self._files, self._files.root / name
        own = files.sidecars.get(name, {})
        texts = {suffix: file for suffix, file in own.items() if suffix in self.suffixes}
        try:
            cells = sample_cells(composed(name), image, texts, self._read, self._options.encoding)
        except BadRow as error:
            return error.skip(str(image), composed(name))
        if self.labels:
            cells[splits.SPLIT_CELL] = self.labels[name]
        if self.has_repeats and (repeats := _REPEATS.search(name)):
            cells.setdefault("repeats", int(repeats[1]))
        if self._options.keeps_columns:
            kept = {s: files.folder / file for s, file in own.items() if is_array_file(s)}
            kept |= {s: files.root / mask for s, mask in self.masks.get(name, {}).items()}
            cells = with_files(cells, kept)
        return str(image), cells

    def _read(self, name: str) -> bytes:
        data = limits.read_path(self._files.folder / name, self._options)
        return limits.gunzipped(data, self._options) if name.endswith(".gz") else data


def _open(inputs: InputFiles) -> list[Table]:
    spec = inputs.spec
    if spec.listing is None:
        raise CaptionDBError(f"{inputs.name} is not a folder. Check --format.")
    files = SidecarFolder(spec, spec.listing)
    pictures, sidecars, options = files.pictures, files.sidecars, files.options
    suffixes = () if options.no_captions else tuple(f".{suffix}" for suffix in CAPTION_SUFFIXES)
    strays = [n for n in files.loose if n.lower().endswith(suffixes)]
    strays = [name for name in strays if not names.is_about_the_dataset(name)]
    if not spec.with_images:
        for name in strays:
            stem, _, suffix = name.rpartition(".")
            pictures += [] if stem in sidecars else [stem]
            sidecars.setdefault(stem, {})[suffix.lower()] = name
        strays = []
    rows = _SidecarRows(files)
    used = {file for own in sidecars.values() for s, file in own.items() if s in rows.suffixes}
    spec.unread = [name for name in spec.unread if name not in used]

    folders = Counter(name.rpartition("/")[0] for name in pictures)
    labels = splits.by_paths(pictures.copy, folders, spec.lists, options)
    rows.labels = dict(zip(pictures, labels, strict=False))
    is_divided = len(set(labels)) > 1
    if is_divided:  # The files of other splits are then not even read.
        split_filter = spec.split_filter()
        wanted = split_filter.select(Counter(labels))
        split_filter.finish()
        pictures = [name for name in pictures if rows.labels[name] in wanted]
        if set(labels) - wanted:
            kept = {name.rpartition("/")[0] for name in pictures}
            strays = [name for name in strays if name.rpartition("/")[0] in kept]

    # Each kind of file is among the first rows, however late it comes.
    examples = {suffix: name for name in pictures for suffix in sidecars.get(name, ())}
    sample = rows(chain(dict.fromkeys(examples.values()), pictures))
    roles = choose_roles(spec.name, sample, options, with_images=spec.with_images) or Roles(SAMPLE)
    table = inputs.table(
        "sidecars", partial(rows, pictures, strays), count=len(pictures) + len(strays)
    )
    table.roles = replace(roles, guessed=roles.guessed and not spec.options.caption_column)
    table.filtered = is_divided and options.split is not None
    table.note = f"files in {files.parallel}" if files.parallel else ""
    kept_masks = {mask for own in rows.masks.values() for mask in own.values()}
    table.left_out = [mask for mask in files.masks if mask not in kept_masks]
    if rows.has_repeats:
        logger.info(
            "The folders' numbers are kept as the field 'repeats'. To repeat the pictures as kohya "
            'does, train on reader.weighted("repeats").'
        )
    return [table]


FORMAT = InputFormat(("sidecars",), _open, claims=lambda inputs: inputs.spec.listing is not None)
