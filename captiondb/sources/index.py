"""The rows of tables, in any order, grouped into one record for each image.

A first pass `scan`s the rows, which then wait on disk. Memory holds the folders' listings while the
files are found, and after that only a few numbers for each row. An image that a row holds is left
where it is, and a second pass fetches it.
"""

import re
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.path import composed
from captiondb.fs.resolve import as_path
from captiondb.runtime.messages import progress_bar
from captiondb.sources import cells, splits
from captiondb.sources.base import LOST, NO_RECORD, POSITION, PREVIEWED, BadRow, Item, Row, Skip
from captiondb.sources.finder import Folders, Found, FoundFiles, ImageFinder, as_written
from captiondb.sources.limits import check_size
from captiondb.sources.roles import Roles
from captiondb.sources.rows import STATUS, ParsedRow, differing, joined, parse_row
from captiondb.sources.spec import Block, Source, SourceSpec, Table
from captiondb.sources.splits import SplitFilter
from captiondb.sources.spool import ClaimedIds, Spool, batched
from captiondb.store.base import ImageId

Numbers = NDArray[np.int64]

_NO_ID = 0
_NOT_HELD = -1
_BATCH = 64
_COMPARED = 2000  # records, whose rows show which fields belong to captions
_NO_PICTURE = re.compile(rb"\s*[<{]|.{0,15}\Z", re.DOTALL)  # a page, some JSON or a few bytes
_PLAIN_NAMES = re.compile(r"(?:(?![a-zA-Z]+://)\S[^\n]*\.\w{2,4}\n)*")


class Held(NamedTuple):
    """Stands for the image that a row holds, until `with_held_images` fetches it."""

    table: int
    row: int
    digest: int


class Scan(NamedTuple):
    """What grouping has to know of some rows. All but `skips` have an entry for each."""

    # Each is a `Row`, or a `ParsedRow`'s plain tuple with its number in place of its picture.
    rows: Sequence[Any]
    names: Sequence[str]
    ids: Sequence[ImageId | None]
    labels: Sequence[str | None]
    digests: list[int]  # of the images that they hold
    skips: Sequence[tuple[Skip, str | None]] = ()


def scan(spec: SourceSpec, table: Table) -> Iterator[Scan]:
    """The first pass over one table. It needs nothing of any other, so any machine can make it."""
    options, roles, first = spec.options, table.roles or Roles(), 0
    is_preview = options.dry_run and not options.split
    if table.blocks and not (table.cells or roles.embedded or is_preview):
        batches = table.blocks()
    else:
        rows = islice(table.each_row(), PREVIEWED if is_preview else None)
        batches = batched(rows, 8 if roles.embedded else _BATCH)
    for batch in batches:
        yield _quick_scan(table, roles, batch) or _full_scan(spec, table, roles, batch, first)
        first += len(batch)


def _quick_scan(table: Table, roles: Roles, batch: Sequence[Any]) -> Scan | None:
    """For rows that simply name a file. They are parsed only when their record is packed."""
    if roles.embedded or roles.dotted or roles.folder:
        return None
    if isinstance(batch, Block):
        columns: Any = batch.columns.keys()
        names = batch.columns.get(roles.image or "", [])
        ids = [cell or None for cell in batch.columns.get(roles.image_id or "", ())]
    elif Skip not in set(map(type, batch)):
        columns = dict.fromkeys(chain.from_iterable(row[1] for row in batch)).keys()
        names, ids = ([row[1].get(name) for row in batch] for name in (roles.image, roles.image_id))
    else:
        return None
    with suppress(TypeError, BadRow):
        if STATUS not in columns and _PLAIN_NAMES.fullmatch("\n".join(names) + "\n"):
            labels = [table.split] * len(batch)
            if roles.splits.flags or not columns <= roles.splits.ordinary:
                labels = [roles.splits.label(row[1]) or table.split for row in batch]
            own = [cells.id_of(one) for one in ids] if roles.image_id else [None] * len(batch)
            return Scan(batch, names, own, labels, [_NOT_HELD] * len(batch))
    return None


def _full_scan(
    spec: SourceSpec, table: Table, roles: Roles, batch: Sequence[Row | Skip], first: int
) -> Scan:
    found: list[Any] = []
    skips: list[tuple[Skip, str | None]] = []
    for number, row in enumerate(batch, first):
        if isinstance(row, Skip):
            skips.append((row, None))
            continue
        label = roles.splits.label(row[1]) or table.split
        try:
            where, image_id, picture, *others = parsed = parse_row(row, roles)
            digest = _digest(spec, roles, parsed)
        except BadRow as error:
            skips.append((error.skip(row[0]), label))
        else:
            entry = where, image_id, number, *others
            found.append((entry, picture.name or "", image_id, label, digest))
    rows, names, ids, labels, digests = ([one[at] for one in found] for at in range(5))
    return Scan(rows, names, ids, labels, digests, skips)


def _digest(spec: SourceSpec, roles: Roles, row: ParsedRow) -> int:
    """What tells the row's image from others, unless its name does."""
    name, content = row.picture
    if content is None and name:
        return _NOT_HELD
    # Where positions are the ids, a missing image leaves a gap, as a damaged one does.
    leaves_gap = roles.embedded and spec.options.id_column == POSITION
    if isinstance(content, bytes):
        check_size(len(content), spec.options)
        # Failed downloads may all be alike, and each must count.
        if _NO_PICTURE.match(content) and not leaves_gap:
            raise BadRow(f"not an image: it starts with {content[:30]!r}")
    if content is None and row.image_id is not None and not spec.with_images:
        content = str(row.image_id).encode(errors="surrogatepass")
    elif content is None and not leaves_gap:
        raise BadRow("it names no image file", NO_RECORD if roles.answers else LOST)
    # What has no digest is a record of its own, and packing will say what is wrong with it.
    return cells.digest_of(content) or cells.digest_of(row.where.encode(errors="replace")) or 0


def with_held_images(
    items: Iterable[Item | Skip], tables: dict[int, Table]
) -> Iterator[Item | Skip]:
    """The second pass. Records come in the order of their first rows, so it only goes forwards."""
    rows: Iterator[Any] = iter(())
    current, passed = -1, 0
    for item in items:
        if isinstance(item, Item) and isinstance(held := item.image, Held):
            table = tables[held.table]
            if held.table != current:
                rows, current, passed = table.each_row(), held.table, 0
            row, passed = next(islice(rows, held.row - passed, None), None), held.row + 1
            item = item._replace(image=_held_image(item, row, table.roles or Roles()))
        yield item


def _held_image(item: Item, row: Row | Skip | None, roles: Roles) -> Any:
    if isinstance(row, Skip):  # A stream's image could not be kept.
        return None
    with suppress(BadRow):
        content = row and parse_row(row, roles).picture.content
        # Pixels may differ each time, if a dataset has a random transform.
        is_same = not isinstance(content, bytes) or cells.digest_of(content) == item.image.digest
        if row and is_same:
            return content
    raise CaptionDBError(
        f"{item.where} changed while the source was being read. Run it again, once nothing writes "
        "there. A source that shuffles must give the same order twice."
    )


class RowIndex:
    """Two spellings of one file are one image, and so are two rows that hold the same picture.

    Rows with different ids are different records, unless those ids only number the rows.
    """

    def __init__(self, spec: SourceSpec, scans: Iterable[Iterable[Scan]]) -> None:
        """`scans` has those of each of the spec's tables."""
        self._spec = spec
        self._rows, self._ids, self._skips = Spool(), Spool(), Spool()
        self._starts: list[int] = []  # the first row of each table
        self._label_numbers: dict[str | None, int] = {}
        self._labels, self._digests = array("i"), array("q")
        with progress_bar("Reading", sum(table.count or 0 for table in spec.tables) or None) as bar:
            names = [self._take(*pair, bar) for pair in zip(spec.tables, scans, strict=True)]

        homes = {table.base.parent for table in spec.tables if table.base}
        self._is_joined = len(homes) > 1 or len(spec.named_splits) > 1
        self._by_path = len(homes) > 1 and not spec.roles.embedded  # whether those are the ids
        self._own_ids = self._as_text = False
        self._renamed: set[int] = set()
        if spec.options.images:
            top = as_path(spec.options.images, spec.options.storage_options)
        else:
            top = (self._by_path and spec.folder) or min(homes, key=str, default=LocalPath())
        folders = Folders()
        with progress_bar("Finding images", len(self._rows)) as bar:
            self._files = FoundFiles(self._find(names, folders, bar), folders, top)
        self._unlisted = folders.unlisted()
        self._id_hashes = np.full(len(self._rows), _NO_ID)
        if any(table.roles and table.roles.image_id for table in spec.tables):
            self._id_hashes[:] = [_NO_ID if i is None else hash(str(i)) or 1 for i in self._ids]

    def _take(self, table: Table, scans: Iterable[Scan], bar: Any) -> Spool:
        """Returns the images' names."""
        self._starts.append(first := len(self._rows))
        names, numbers = Spool(), self._label_numbers
        for found in scans:
            self._rows.add(found.rows)
            names.add(found.names)
            self._ids.add(found.ids)
            self._skips.add(found.skips)
            self._digests.fromlist(found.digests)
            for label in dict.fromkeys(found.labels):
                numbers.setdefault(label, len(numbers))
            self._labels.fromlist([numbers[label] for label in found.labels])
            bar.update(len(found.rows))
        if (np.asarray(self._digests)[first:] == _NOT_HELD).all():
            table.rows = tuple  # No second pass needs them, and they may keep a whole file alive.
        return names

    def _find(self, every: list[Spool], folders: Folders, bar: Any) -> Iterator[Found]:
        spec = self._spec
        for table, first, names in zip(spec.tables, self._starts, every, strict=True):
            digests = np.asarray(self._digests)[first : first + len(names)]
            is_plain = not (spec.roles.embedded or (digests != _NOT_HELD).any())
            files = (
                names if is_plain else [names[at] for at in np.flatnonzero(digests == _NOT_HELD)]
            )
            finder = None
            if spec.with_images and files:
                finder = ImageFinder(table.base, spec.options, files, folders)
            rest = iter(digests)
            for batch in names.pages():
                if not is_plain:
                    found = map(partial(_find_beside_held, finder), batch, rest)
                    yield Found(*zip(*found, strict=True))
                elif finder:
                    yield finder.find_all(batch)
                else:
                    yield Found(list(map(as_written, batch)), [0] * len(batch), batch)
                bar.update(len(batch))
            if finder:
                finder.close()

    def source(self, split_filter: SplitFilter) -> Source:
        rows, wanted = self._select(split_filter)
        order, starts, leaders = self._group(rows)
        self._settle_ids(leaders)
        skips = sum(label in wanted for _, label in self._skips)
        items = self._items(order, starts, leaders, wanted)
        return Source(self._spec, items, len(leaders) + skips, self._unlisted)

    def _select(self, split_filter: SplitFilter) -> tuple[Numbers, set[str | None]]:
        """The rows of the wanted split, and the labels whose skips are to be reported."""
        spec, files = self._spec, self._files
        names: list[Any] = list(self._label_numbers)
        labels: Any = np.asarray(self._labels)
        if names == [None]:
            paths, folders = files.paths, files.folders()
            if spec.roles.embedded:
                paths = partial(map, files.name, range(len(labels)))
                folders = Counter(name.rpartition("/")[0] for name in paths())
            if found := splits.by_paths(paths, folders, spec.lists, spec.options):
                numbers = {name: number for number, name in enumerate(dict.fromkeys(found))}
                names, labels = list(numbers), np.fromiter(map(numbers.get, found), np.int32)
        counts = Counter(dict(zip(names, np.bincount(labels).tolist(), strict=True)))
        counts.update(label for _, label in self._skips if label)
        wanted = split_filter.select(counts)
        split_filter.finish()
        is_wanted = np.array([name in wanted for name in names], bool)
        return np.flatnonzero(is_wanted[labels]), wanted | {None}

    def _group(self, rows: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """The rows record by record, where each record starts, and the row that gives its id."""
        spec, ids = self._spec, self._id_hashes[rows]
        folders, files = self._files.keys
        image = _first_alike(folders[rows], (files ^ np.asarray(self._digests))[rows])
        is_stream = spec.roles.embedded or spec.format == "python"
        if is_stream and spec.options.id_column == POSITION:  # Only neighbours are one.
            is_new = np.diff(image, prepend=-1) != 0
            image = np.flatnonzero(is_new)[np.cumsum(is_new) - 1]
        record, leader = image, np.arange(len(rows))
        number_rows = spec.roles.id_may_be_per_row and (ids != ids[image]).any()
        if (ids != _NO_ID).any() and not number_rows:
            self._own_ids = True
            # Rows without an id join the image's first that has one.
            having = np.flatnonzero(ids != _NO_ID)
            first = having[np.unique(image[having], return_index=True)[1]]
            leader[image[first]] = first
            record = _first_alike(image, np.where(ids == _NO_ID, ids[leader[image]], ids))
        order = np.argsort(record, kind="stable")
        starts = np.flatnonzero(np.diff(record[order], prepend=-1))
        return rows[order], np.append(starts, len(order)), rows[leader[order[starts]]]

    def _clashing(self, leaders: Numbers) -> tuple[Numbers, Numbers]:
        """The rows whose ids another record has too, and those of them that do not come first."""
        hashes = self._files.name_hashes[leaders]
        if self._by_path:
            hashes = np.fromiter(
                (hash(self._files.path(row)) for row in leaders.tolist()), np.int64
            )
        if self._own_ids:
            ids = self._id_hashes[leaders]
            hashes = np.where(ids == _NO_ID, hashes, ids)
        first = _first_alike(hashes)
        is_later = first != np.arange(len(first))
        return leaders[np.bincount(first, minlength=len(first))[first] > 1], leaders[is_later]

    def _settle_ids(self, leaders: Numbers) -> None:
        """No two may be the same, and they must be of one type."""
        spec = self._spec
        if spec.options.id_column == POSITION:
            return
        clashing, later = self._clashing(leaders)
        # Each of several tables may count from 1, and name a `1.jpg` of its own.
        if len(later) and self._is_joined and self._own_ids and spec.roles.id_may_be_per_row:
            self._own_ids = False
            clashing, later = self._clashing(leaders)
        if len(later) and self._is_joined and not spec.roles.embedded:
            self._by_path = True
            clashing, later = self._clashing(leaders)

        if self._own_ids:
            may_mix = len(spec.tables) > 1 or len(set(map(type, self._ids))) > 1
        else:  # Names are text, and hashes are numbers.
            may_mix = bool((np.asarray(self._digests) != _NOT_HELD).any())
        if may_mix:
            kinds = {type(image_id): image_id for image_id in map(self._id, leaders.tolist())}
            if len(kinds) > 1:
                self._as_text = True
                cells.warn_of_mixed_ids(spec.name, kinds[str])

        if spec.roles.embedded and not self._own_ids:
            self._renamed = set(later.tolist())  # Hugging Face keeps a name without its folder.
            return
        claimed = ClaimedIds(spec.name)
        for row in clashing.tolist():
            is_held = self._digests[row] != _NOT_HELD
            claimed.claim(self._id(row), self._rows[row][0] if is_held else self._files.name(row))

    def _table(self, row: int) -> int:
        return bisect_right(self._starts, row) - 1

    def _id(self, row: int) -> ImageId:
        files, table = self._files, self._spec.tables[self._table(row)]
        image_id: Any = self._ids[row] if self._own_ids else None
        if image_id is None and self._digests[row] != _NOT_HELD and files.image(row) == "":
            image_id = self._digests[row]
        elif image_id is None:
            image_id = composed(files.path(row)) if self._by_path else files.name(row)
        elif table.roles and table.roles.image_id in table.numbers:
            image_id = cells.id_of(cells.number_of(image_id))
        return str(image_id) if self._as_text else image_id

    def _load(self, row: int) -> ParsedRow | Skip:
        entry, table = self._rows[row], self._spec.tables[self._table(row)]
        roles = table.roles or Roles()
        if isinstance(entry, Skip):
            return entry
        try:
            parsed = parse_row(entry, roles) if len(entry) == 2 else ParsedRow._make(entry)
        except BadRow as error:
            return error.skip(entry[0])
        fields = with_numbers(parsed.fields, table)
        if self._own_ids:
            fields.pop(str(roles.image_id), None)
        return parsed._replace(fields=fields)

    def _items(
        self, order: Numbers, starts: Numbers, leaders: Numbers, wanted: set[str | None]
    ) -> Iterator[Item | Skip]:
        per_caption: set[str] = set()
        for record in np.flatnonzero(np.diff(starts) > 1)[:_COMPARED]:
            loaded = list(map(self._load, order[starts[record] : starts[record + 1]].tolist()))
            per_caption |= differing([row for row in loaded if not isinstance(row, Skip)])
        yield from (skip for skip, label in self._skips if label in wanted)
        roles = self._spec.roles
        for number, (leader, (start, stop)) in enumerate(
            zip(leaders, pairwise(starts), strict=True)
        ):
            numbers = order[start:stop].tolist()
            loaded = list(map(self._load, numbers))
            yield from (row for row in loaded if isinstance(row, Skip))
            if rows := [row for row in loaded if not isinstance(row, Skip)]:
                image_id = self._id(int(leader))
                image_id = f"{image_id}#{number}" if leader in self._renamed else image_id
                image, where = self._image(numbers[0], rows[0].where)
                yield Item(image_id, image, *joined(rows, roles, per_caption), where)

    def _image(self, row: int, where: str) -> tuple[Any, str]:
        """The image, and what messages call its place."""
        file = self._files.image(row)
        if self._digests[row] == _NOT_HELD:
            return file, str(file)
        held = Held(self._table(row), self._rows[row][2], self._digests[row])
        image = held if self._spec.with_images else file or None
        return image, f"{where} ({file})" if file else where


def with_numbers(fields: Mapping[str, Any], table: Table) -> dict[str, Any]:
    """A copy in which the table's columns of numbers are numbers."""
    names = table.numbers & fields.keys()
    return {**fields, **{name: cells.number_of(fields[name]) for name in names}}


def _find_beside_held(finder: ImageFinder | None, name: str, digest: int) -> tuple[str, int, str]:
    """In a table that holds images. An absolute path there is of the machine that made it."""
    own = as_written(name) if name else str(digest)
    own = own.rpartition("/")[2] if name.startswith("/") else own
    if finder and digest == _NOT_HELD:
        return own, *finder.find(name)[1:]
    return own, 0, name


def _first_alike(*keys: Numbers) -> Numbers:
    """For each place, the first place at which every key has the same value."""
    order = np.lexsort(keys)
    is_new = np.zeros(len(order), bool)
    is_new[:1] = True
    for key in keys:
        is_new[1:] |= np.diff(key[order]) != 0
    first = np.empty_like(order)
    first[order] = order[is_new][np.cumsum(is_new) - 1]
    return first
