"""Rows that name their images, in any order, grouped into records.

The rows wait on disk. Memory holds the images' names while the rows are read, the folders' listings
while the files are found, and after that only a few numbers for each row.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from captiondb.fs.path import AnyPath
from captiondb.runtime.messages import progress_bar
from captiondb.sources.base import POSITION, Item, Skip, Source, SourceOptions
from captiondb.sources.finding.finder import ImageFinder, NameOnly
from captiondb.sources.finding.folders import Folder, FoundImage
from captiondb.sources.image_splits import SplitClues, select_images
from captiondb.sources.splits import SplitFilter, require_named
from captiondb.sources.spool import ClaimedIds, Spool
from captiondb.sources.tables.columns import Roles
from captiondb.sources.tables.fields import warn_of_mixed_ids
from captiondb.sources.tables.rows import ParsedRow, differing, joined
from captiondb.store.base import ImageId

Numbers = NDArray[np.int64]

_NO_ID = 0
_BATCH = 1024


class _FoundFiles:
    """Where each name leads. It holds on to no folder's listing."""

    def __init__(self, finder: ImageFinder | NameOnly, names: Iterable[str | tuple[str]]) -> None:
        self._spool, self.name_hashes = Spool(), array("q")
        folders: dict[Folder | None, int] = {None: 0}
        digests = bytearray()
        for name in names:
            found = finder.find(name) if isinstance(name, str) else FoundImage(name[0], None, "")
            folder = folders.setdefault(found.folder, len(folders))
            self._spool.append((found.name, folder, found.file))
            self.name_hashes.append(hash(found.name))
            file = f"{folder}/{found.file if folder else found.name}"
            digests += xxh3_128_digest(file.encode(errors="surrogatepass"))
        self.digests = np.frombuffer(digests, np.int64).reshape(-1, 2).T  # equal for one file
        self._folders = [folder and folder.path for folder in folders]
        self._prefixes = [finder.prefix_of(folder) for folder in folders]

    def __getitem__(self, number: int) -> tuple[str, AnyPath | str | None]:
        name, folder, file = self._spool[number]
        return name, path / file if (path := self._folders[folder]) else file or None

    def paths(self) -> Iterator[str]:
        return (self._prefixes[folder] + (file or name) for name, folder, file in self._spool)


class RowsByImage:
    """Two spellings of one file are one image. Rows with different ids are different records."""

    def __init__(self, name: str, roles: Roles, options: SourceOptions, with_images: bool) -> None:
        self._name, self._roles, self._options = name, roles, options
        self._with_images = with_images
        self._spool, self._skips = Spool(), Spool()
        # For each row: its image's name by number, the hash of its id, and whether that is text.
        self._names, self._ids, self._is_text = array("q"), array("q"), bytearray()
        self._has_fields = False
        self._own_id: str | None = None  # the id column, if it gives the records' ids
        self._as_text = False

    def fill(
        self,
        source: Source,
        rows: Iterable[ParsedRow | Skip],
        count: int | None,
        finder_of: Callable[[Sequence[str]], ImageFinder | NameOnly],
        clues: SplitClues,
    ) -> None:
        names = self._take(progress_bar("Reading", count, rows))
        finder = finder_of(names)
        self._files = _FoundFiles(finder, progress_bar("Finding images", len(names), names))
        source.unlisted = finder.unlisted()
        del finder, names

        kept = np.arange(len(self._spool))
        if self._roles.split is None:
            wanted = select_images(self._name, self._files.paths, self._options, clues)
            if wanted is None:
                require_named(self._name, self._options.split)
            else:
                kept = kept[np.array(wanted)[np.asarray(self._names)]]
        order, starts, leaders = self._group(kept)
        self._settle_ids(leaders)
        source.count = len(leaders) + len(self._skips)
        source.items = self._items(order, starts, leaders)

    def _take(self, rows: Iterable[ParsedRow | Skip]) -> Spool:
        """Returns the images' names, those of other splits too.

        Where no images are wanted, a row may have only an id. That comes as a tuple.
        """
        column, splits = self._roles.split, SplitFilter(self._name, self._options.split)
        numbers: dict[str | tuple[str], int] = {}
        for row in rows:
            if isinstance(row, Skip):
                self._skips.append(row)
                continue
            where, image_id, (name, _), captions, notes, fields = row
            if name is None and (self._with_images or image_id is None):
                self._skips.append(Skip(image_id, where, "it names no image file"))
                continue
            number = numbers.setdefault(name or (str(image_id),), len(numbers))
            if column and not splits.keeps(self._roles.split_of(fields, name)):
                continue
            try:  # Plain tuples pickle several times faster than named ones.
                self._spool.append((where, image_id, None, captions, notes, fields))
            except RecursionError:
                self._skips.append(Skip(None, where, "its fields are nested too deeply"))
                continue
            self._names.append(number)
            self._ids.append(_NO_ID if image_id is None else hash(str(image_id)) or 1)
            self._is_text.append(type(image_id) is str)
            self._has_fields |= bool(fields)
        splits.finish()
        return Spool(numbers)

    def _group(self, rows: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """The rows record by record, where each record starts, and the row that gives its id."""
        image = _first_alike(_first_alike(*self._files.digests)[np.asarray(self._names)[rows]])
        ids, record, roles = np.asarray(self._ids)[rows], image, self._roles
        leader = np.arange(len(rows))
        if roles.image_id and not (roles.id_may_be_per_row and (ids != ids[image]).any()):
            self._own_id = roles.image_id
            # Rows without an id join the image's first that has one.
            having = np.flatnonzero(ids != _NO_ID)
            first = having[np.unique(image[having], return_index=True)[1]]
            leader[image[first]] = first
            record = _first_alike(image, np.where(ids == _NO_ID, ids[leader[image]], ids))
        order = np.lexsort((record, image))
        starts = np.flatnonzero(np.diff(record[order], prepend=-1))
        return rows[order], np.append(starts, len(order)), rows[leader[order[starts]]]

    def _settle_ids(self, leaders: Numbers) -> None:
        """They must be of one type, and no two may be the same."""
        hashes = np.asarray(self._files.name_hashes)[np.asarray(self._names)[leaders]]
        if self._own_id:
            ids = np.asarray(self._ids)[leaders]
            is_text = np.frombuffer(self._is_text, bool)[leaders] | (ids == _NO_ID)
            hashes = np.where(ids == _NO_ID, hashes, ids)
            if is_text.any() and not is_text.all():
                self._as_text = True
                warn_of_mixed_ids(self._name, self._image(leaders[is_text.argmax()])[0])
        if self._options.id_column != POSITION:
            first, claimed = _first_alike(hashes), ClaimedIds(self._name)
            for row in leaders[np.bincount(first, minlength=len(first))[first] > 1]:
                claimed.claim(*self._image(row)[:2])

    def _image(self, row: Any, own: ImageId | None = None) -> tuple[ImageId, str, Any]:
        """The id, the name and the file. `own` is the row's id, if it has been read already."""
        name, file = self._files[self._names[row]]
        if not self._own_id or self._ids[row] == _NO_ID:
            return name, name, file
        image_id = self._spool[row][1] if own is None else own
        return str(image_id) if self._as_text else image_id, name, file

    def _rows(self, order: Numbers, starts: Numbers) -> Iterator[list[int]]:
        for first in range(0, len(starts), _BATCH):
            some = starts[first : first + _BATCH + 1]
            numbers = order[some[0] : some[-1]].tolist()
            yield from (numbers[a:b] for a, b in pairwise((some - some[0]).tolist()))

    def _load(self, numbers: list[int]) -> list[ParsedRow]:
        return [ParsedRow._make(self._spool[number]) for number in numbers]

    def _items(self, order: Numbers, starts: Numbers, leaders: Numbers) -> Iterator[Item | Skip]:
        per_caption: set[str] = set()
        if self._has_fields and len(order) > len(leaders):
            for numbers in progress_bar(
                "Comparing fields", len(leaders), self._rows(order, starts)
            ):
                per_caption |= differing(self._load(numbers)) if len(numbers) > 1 else set()
        yield from self._skips
        for leader, numbers in zip(leaders, self._rows(order, starts), strict=True):
            rows = self._load(numbers)
            for row in rows if self._own_id else ():
                row.fields.pop(str(self._own_id), None)
            image_id, _, file = self._image(leader, rows[0].image_id)
            yield Item(image_id, file, *joined(rows, per_caption), str(file or rows[0].where))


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
