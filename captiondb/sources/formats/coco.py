"""COCO Captions: a root folder with splits, or one captions file. Records are sorted by id.

A file that has just COCO's own fields is decoded into a few long arrays, at the speed of a plain
JSON parser. Any other becomes a table with a row for each image.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.path import AnyPath
from captiondb.fs.zips import is_zip, unzipped
from captiondb.sources import cells, records, splits
from captiondb.sources.base import ALL, NO_RECORD, POSITION, BadRow, Item, Row, Skip, SourceOptions
from captiondb.sources.finder import Folders, FoundFiles, ImageFinder, is_there
from captiondb.sources.nested import reach, shared_steps
from captiondb.sources.roles import MissingColumn, Roles, choose_roles, is_known
from captiondb.sources.rows import ParsedRow, parse_row
from captiondb.sources.spec import InputFiles, Source, SourceSpec, Table
from captiondb.sources.splits import SplitFilter, SplitLists
from captiondb.sources.spool import batched
from captiondb.sources.text import children_of, first_of, parsing, value_of, values_of
from captiondb.store.base import ImageId

VERBATIM = "verbatim"  # marks an exported caption that is meant to be empty, or to look like a list

_YEARS = ("", "2017", "2014")
_CAPTIONS_FILE = re.compile(r"captions_(.+)\.json(\.gz)?")
_USUAL_NESTING = 3  # the fields, their list of captions, and each caption's fields
_NUMBER = re.compile(r"\s*([0-9]{1,40})(\.0)?\s*")
# Among captions with NULs between them, one that is empty, a list or an object.
_ODD = re.compile(r"""\0\s*(\0|[\[{]\s*["'\[\]{])""")
_BATCH = 64  # images
_NO_ID = -(2**63)  # of an annotation, as many programs write none

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class _CocoImage(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """An entry of `images` as COCO writes it."""

    id: _Int64
    file_name: str
    height: int = 0
    width: int = 0
    license: int | None = None
    date_captured: int | str | None = None
    coco_url: str | None = None
    flickr_url: str | None = None


class _CocoCaption(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """An entry of `annotations` as COCO writes it."""

    image_id: _Int64
    caption: str
    id: _Int64 = _NO_ID


def root_files(root: AnyPath) -> dict[str, AnyPath]:
    """The captions files of a COCO root, by split, from its folder or else from COCO's zips."""
    if not root.can_list():
        usual = (f"{split}{year}" for split in ("train", "val") for year in _YEARS[1:])
        asked = {name: root / f"annotations/captions_{name}.json" for name in usual}
        return {name: file for name, file in asked.items() if is_there(file) is True}
    tops = [root] + [
        unzipped(root / name)
        for name in sorted(root.listdir())
        if is_zip(name) and name.startswith(("annotations_", "captions_"))
        if not (root / "annotations").is_dir()
    ]
    found: dict[str, AnyPath] = {}
    for top in tops:
        for name in sorted((top / "annotations").listdir()):
            if match := _CAPTIONS_FILE.fullmatch(name):
                found.setdefault(match[1], top / "annotations" / name)
    return found


def choose_files(root: AnyPath, found: dict[str, AnyPath], split: str | None) -> SplitLists:
    """A part of `split` is `train` or `val`, or has its year too, as `train2014`."""
    if split == ALL or (split is None and len(found) == 1):
        return {file: name.lower() for name, file in found.items()}
    chosen: SplitLists = {}
    for part in re.split("[+,]", split or ""):
        names = (stem + year for stem in (part, splits.canonical(part)) for year in _YEARS)
        if (name := next((name for name in names if name in found), None)) is None:
            splits.refuse(root, split, found)
        chosen[found[name]] = name.lower()
    return chosen


def read_split(root: Path, split: str) -> Iterator[Item | Skip]:
    """A root whose images are files on disk: every item's image is a `LocalPath`."""
    if not (found := root_files(folder := LocalPath(root))):
        raise CaptionDBError(
            f"{root} has no annotations/captions_*.json. Give the folder into which COCO's "
            "annotations and images were unzipped."
        )
    for file, label in choose_files(folder, found, split).items():
        spec = SourceSpec(str(file), SourceOptions(split=ALL), files={file: label})
        spec.tables = [table_of(InputFiles(spec, [file], label))]
        for item in records.as_they_are(spec).items:
            if isinstance(item, Item) and item.image.archive:
                raise CaptionDBError(
                    f"{item.image.archive} is a zip. Unzip it, or pack it with `captiondb pack`."
                )
            yield item


def is_coco(inputs: InputFiles) -> bool:
    document = inputs.document
    if not isinstance(document, dict) or "images" not in document:
        return False
    if shared_steps(inputs.options.image_column, inputs.options.caption_column):
        return False  # The flags name a list of rows.
    if "annotations" in document:
        return True
    first = first_of(document["images"])  # COCO's test sets have images and no annotations.
    known = {name for name in first if is_known(name, inputs.options)}
    return known == {"id", "file_name"} and not inputs.options.caption_column


def table_of(inputs: InputFiles) -> Table:
    document = inputs.document if isinstance(inputs.document, dict) else {}
    with parsing(inputs.text):
        images, annotations = document.get("images"), document.get("annotations", [])
        table = _usual_table(inputs, images, annotations)
        table = table or _any_table(inputs, children_of(images), children_of(annotations) or [])
        metadata = {name: value_of(document.get(name)) for name in ("info", "licenses")}
    table.metadata = {name: value for name, value in metadata.items() if value is not None}
    return table


def _columns(raw: Any, kind: Any, *names: str) -> list[Any]:
    """An array of each field. Raises `ValueError` or `TypeError` unless all are of that kind."""
    entries = msgspec.json.decode(raw, type=list[kind])
    types = (np.int64 if name.endswith("id") else object for name in names)
    return [
        np.fromiter(map(attrgetter(n), entries), t, len(entries))
        for n, t in zip(names, types, strict=True)
    ]


def _usual_table(inputs: InputFiles, images: Any, annotations: Any) -> Table | None:
    options = inputs.options
    roles = Roles("file_name", () if options.no_captions else ("caption",), "id")
    told = {"image": options.image_column, "caption": options.caption_column}
    told["id"] = None if options.id_column == POSITION else options.id_column
    is_alone = len(inputs.spec.files) == 1 and inputs.part is None
    if not is_alone or any(
        name not in (None, roles.columns.get(role)) for role, name in told.items()
    ):
        return None
    with suppress(ValueError, TypeError, IndexError):
        ids, names = _columns(images, _CocoImage, "id", "file_name")
        owners, captions, own_ids = _columns(annotations, _CocoCaption, "image_id", "caption", "id")
        order = np.argsort(ids)
        ids, names = ids[order], names[order].tolist()
        places = np.searchsorted(ids, owners)
        is_whole = (ids[places] == owners).all() and np.diff(ids).all()
        texts = ("\0".join(["", *some, ""]) for some in batched(captions, 4096))
        is_short = max(map(len, captions), default=0) <= options.max_caption_length
        is_plain = is_short and options.max_nesting >= _USUAL_NESTING and not cells.is_url(names[0])
        if is_whole and is_plain and not any(map(_ODD.search, texts)):
            entries = np.fromiter(children_of(images), object)[order].tolist()
            # A stable argsort, several times quicker than NumPy's own.
            order = np.sort(places << 32 | np.arange(len(places))) & 0xFFFFFFFF
            starts = np.searchsorted(places[order], np.arange(len(ids) + 1))
            own = _by_image(captions[order], own_ids[order], starts)
            read = partial(_read_usual, entries, names, own)
            return inputs.table("coco", tuple, roles=roles, read=read)
    return None


def _by_image(captions: Any, ids: Any, starts: Any) -> Iterator[tuple[list[str], list[Any]]]:
    """Each image's captions and their fields, which lie between two of the `starts`."""
    for first in range(0, len(starts), _BATCH):
        bounds = starts[first : first + _BATCH + 1]
        batch = slice(bounds[0], bounds[-1])
        texts = captions[batch].tolist()
        notes = [{} if one == _NO_ID else {"id": one} for one in ids[batch].tolist()]
        captions[batch] = None  # They are freed while they are still in the cache.
        for start, stop in pairwise((bounds - bounds[0]).tolist()):
            yield texts[start:stop], notes[start:stop]


def _read_usual(
    entries: list[Any],
    names: list[str],
    annotations: Iterator[tuple[list[str], list[Any]]],
    spec: SourceSpec,
    split_filter: SplitFilter,
) -> Source:
    """An image's entry is decoded only in its turn."""
    options, table, folders = spec.options, spec.tables[0], Folders()
    image_of: Any = names.__getitem__
    paths: Callable[[], Iterable[str]] = names.copy
    counts = Counter(name.rpartition("/")[0] for name in (() if table.split else names))
    if spec.with_images:
        finder = ImageFinder(table.base, options, names, folders)
        files = FoundFiles(map(finder.find_all, batched(names, _BATCH)), folders, finder.home)
        finder.require_folder()
        finder.close()
        image_of, paths, counts = files.image, files.paths, files.folders()
    labels: Any = [] if table.split else splits.by_paths(paths, counts, spec.lists, options)
    labels = labels or [table.split] * len(names)
    wanted = split_filter.select(Counter(labels))
    split_filter.finish()

    def items() -> Iterator[Item | Skip]:
        for number, (extra, own) in enumerate(zip(values_of(entries), annotations, strict=True)):
            if labels[number] in wanted:
                image_id, image, (captions, notes) = extra["id"], image_of(number), own
                for name in ("id", "height", "width"):  # The record has its own.
                    extra.pop(name, None)
                if any(notes):
                    extra["captions"] = notes
                yield Item(image_id, image, captions, extra, str(image))

    count = sum(map(wanted.__contains__, labels))
    return Source(spec, items(), count, folders.unlisted(), within_limits=True)


def _any_table(inputs: InputFiles, images: Any, annotations: Any) -> Table:
    name, options = inputs.name, inputs.options
    if not (isinstance(images, list) and isinstance(annotations, list)):
        raise CaptionDBError(
            f"{name} is not a COCO captions file: it has no list of 'images' or of 'annotations'. "
            "Give one like captions_train2017.json."
        )
    of_images = partial(_entries, f"{name}, image", images)
    of_captions = partial(
        _entries, f"{name}, annotation", [] if options.no_captions else annotations
    )
    # Beside links, an id may be all that names the file, since COCO names its files after ids.
    kept = "file_name" if inputs.spec.with_images else None
    sample = (
        (at, {k: v for k, v in row.items() if k == kept or not cells.is_url(v)})
        for at, row in of_images()
    )
    plain = replace(options, caption_column=None, id_column=None, no_captions=True)
    pictured = choose_roles(name, sample, plain, has_schema=not options.image_column) or Roles()
    try:
        plain = replace(options, image_column="image_id", id_column=None)
        if any(VERBATIM in entry for _, entry in islice(of_captions(), 1000)):
            plain = replace(plain, caption_column=options.caption_column or "caption")
        told = choose_roles(name, of_captions(), plain, with_images=False) or Roles()
    except MissingColumn as error:
        raise CaptionDBError(
            f"{error} Of COCO's own files, give captions_*.json, not instances_*.json or "
            "person_keypoints_*.json."
        ) from None
    image_id = options.id_column if options.id_column not in (None, POSITION) else "id"
    guessed = told.guessed and told.captions != ("caption",)
    roles = Roles(
        pictured.image, told.captions, image_id, guessed=guessed, other_texts=told.other_texts
    )
    rows = partial(
        _joined_rows,
        _parsed(of_images(), pictured, "id"),
        _parsed(of_captions(), replace(told, image=None), "image_id"),
        roles,
    )
    return inputs.table("coco", rows, roles=roles, count=len(images))


def _entries(name: str, entries: list[Any]) -> Iterator[Row]:
    for number, entry in enumerate(values_of(entries), 1):
        yield f"{name} {number}", entry if isinstance(entry, dict) else {}


def _parsed(rows: Iterator[Row], roles: Roles, key: str) -> Iterator[tuple[Any, ...] | Skip]:
    """Each entry with its `ParsedRow` and its split. `key` holds the id of its image."""
    roles = replace(roles, image_id=key, id_may_be_per_row=False)
    for where, entry in rows:
        try:
            if entry.get(VERBATIM) is True and isinstance(text := entry.get("caption"), str):
                entry = {name: value for name, value in entry.items() if name != VERBATIM}
                entry["caption"] = cells.Captions([text], [{}])
            row = parse_row((where, entry), roles)
            if row.image_id is None:
                raise BadRow(f"it has no {key!r}")
            yield entry, row, roles.splits.label(entry)
        except BadRow as error:
            yield error.skip(where)


def _joined_rows(
    images: Iterator[Any], annotations: Iterator[Any], roles: Roles
) -> Iterator[Row | Skip]:
    """A row for each image, with its annotations."""
    found = []
    for image in images:
        if isinstance(image, Skip):
            yield image
        else:
            found.append(image)
    # An annotation may say `"042"` where its image says `42`, or the other way round.
    keys = {row.image_id for _, row, _ in found}
    numbers = Counter(map(_number, keys))
    spellings = {_number(key): key for key in keys if numbers[_number(key)] == 1}
    own: dict[ImageId, list[tuple[ParsedRow, str | None]]] = defaultdict(list)
    for annotation in annotations:
        if isinstance(annotation, Skip):
            yield annotation
        elif not (row := annotation[1]).captions:
            yield Skip(row.image_id, row.where, "it has no caption", NO_RECORD)
        else:
            key = (
                row.image_id
                if row.image_id in keys
                else spellings.get(_number(row.image_id), row.image_id)
            )
            own[key].append(annotation[1:])

    rows: list[tuple[str, dict[Any, Any]]] = []
    for entry, image, label in found:
        notes = own.pop(image.image_id, [])
        extra = {name: one for name, one in entry.items() if name not in ("id", "height", "width")}
        texts = [text for row, _ in notes for text in row.captions]
        captions = cells.Captions(texts, [row.fields | n for row, _ in notes for n in row.notes])
        image_id = image.image_id if roles.image_id == "id" else reach(entry, str(roles.image_id))
        if cells.is_no_id(image_id):
            raise CaptionDBError(f"{image.where} has no {roles.image_id!r}. Check --id-column.")
        label = label or next(filter(None, (split for _, split in notes)), None)
        row = dict.fromkeys(roles.captions[:1], captions) | {roles.image: image.picture}
        row |= {roles.image_id: image_id, "extra": cells.merge_extra(extra)}
        rows.append((image.where, row | {splits.SPLIT_CELL: label}))
    are_numbers = all(type(cells.id_of(row[roles.image_id])) is int for _, row in rows)
    yield from sorted(rows, key=lambda row: (int if are_numbers else str)(row[1][roles.image_id]))
    for key, notes in own.items():
        yield Skip(key, notes[0][0].where, "it has captions, but no entry in 'images'")


def _number(image_id: ImageId) -> ImageId:
    match = _NUMBER.fullmatch(image_id) if isinstance(image_id, str) else None
    return int(match[1]) if match else image_id
