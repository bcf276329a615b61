"""Joining by id: which row of which file holds each record's values, and all that can be amiss."""

import copy
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.columns import format as stored
from captiondb.columns.format import CAPTIONS, Origin, directory_of
from captiondb.columns.joined import Column, JoinedStore, Placement, columns_of, spread
from captiondb.columns.masks import holds_labels
from captiondb.columns.origins import RENUMBERED, foreign, has_other_bytes, origin_from
from captiondb.columns.reading import ColumnRecords, blended
from captiondb.columns.values import check_name
from captiondb.errors import CaptionDBError, UsageError
from captiondb.images.settings import is_lossy
from captiondb.runtime.arguments import check_choice
from captiondb.runtime.messages import count_text, logger
from captiondb.sampling.captions import holds_pairs
from captiondb.sampling.order import Indices
from captiondb.sampling.selection import Everything, SelectedRecords, Selection
from captiondb.sampling.wrapping import WrappingStore, unwrapped
from captiondb.store.base import ImageId, Store
from captiondb.store.format import JSON, PICTURE, common_type, kind_of
from captiondb.store.ids import IdTable

_ID_WORDS = {"int": "numbers", "str": "text"}
_PROBED = 2000  # records, by which a dataset judges a column when it is made
CHECKED, CHECKED_RUN = 10_000, 1000  # records that a join compares with their values' origins


class InOtherStore(Selection):
    """The rows of `base`, in another store that has the same positions."""

    def __init__(self, base: Selection, store: Store) -> None:
        self._base, self.store, self.count = base, store, base.count
        self.description, self.may_repeat = base.description, base.may_repeat

    def pick(self, rows: Indices) -> SelectedRecords:
        return self._base.pick(rows)

    def holds(self, position: int) -> bool:
        return self._base.holds(position)

    def stored_order(self, rows: Indices) -> Indices:
        return self._base.stored_order(rows)


def join(
    selection: Selection,
    files: Sequence[Store],
    pictures: Mapping[str, Store],
    missing: str,
    orientation: str | None = None,
) -> tuple[Selection, Indices | None]:
    """The selection with the files' columns, and the rows that have them all, unless all do.

    It reads no array and no image.
    """
    check_choice("missing", missing, ("error", "drop"))
    if orientation is not None:
        check_choice("orientation", orientation, ("stored", "upright"))
    if not files and not pictures:
        raise UsageError("join needs a column file, or a dataset of pictures as name=path")
    dataset, positions = unwrapped(selection.store, selection.positions())
    old, ids = columns_of(selection.store), _Ids(dataset)
    taken = {name: column.placement.parts[0] for name, column in old.items()}
    taken |= {name: dataset for name in dataset.info()["extra_fields"] if name != CAPTIONS}
    new = _file_columns(ids, files, taken)
    taken |= {name: column.placement.parts[0] for name, column in new.items()}
    new |= {name: _picture_column(ids, name, store, taken) for name, store in pictures.items()}
    if CAPTIONS in new and holds_pairs(selection):
        raise UsageError("new captions make other pairs: join them first, and then call pairs()")

    whole = _have_values(dataset, positions, new, missing)
    sample = spread(np.unique(positions[whole]), _PROBED)
    new = {name: replace(one, sample=sample, orientation=orientation) for name, one in new.items()}
    joined = JoinedStore(dataset, old | new)
    store = _over(selection.store, joined)
    unchecked = joined.columns if CAPTIONS in new else new
    _check_sample(store, selection.positions()[whole], list(unchecked.values()))
    rebound = Everything(store) if type(selection) is Everything else InOtherStore(selection, store)
    return rebound, None if whole.all() else np.flatnonzero(whole)


def _over(store: Store, joined: JoinedStore) -> Store:
    """`store`, with `joined` in place of the dataset and any earlier join under it."""
    if isinstance(store, JoinedStore) or not isinstance(store, WrappingStore):
        return joined
    moved, inner = copy.copy(store), _over(store.inner, joined)
    moved.fingerprint = inner.fingerprint + store.fingerprint.removeprefix(store.inner.fingerprint)
    moved.inner, moved.is_remote = inner, inner.is_remote
    return moved


class _Ids:
    """Matches files with a dataset. Each one's ids are read once."""

    def __init__(self, dataset: Store) -> None:
        self.dataset, self.table_of = dataset, cache(lambda store: store.id_table())

    def check_type(self, part: Store) -> None:
        own, theirs = self.dataset.id_type, part.id_type
        if own and theirs and own != theirs:
            raise CaptionDBError(
                f"{part.name} has {_ID_WORDS[theirs]} for ids, and {self.dataset.name} has "
                f"{_ID_WORDS[own]}. Write it again with the dataset's own ids."
            )

    def having(self, part: Store, name: str) -> IdTable:
        """The ids of a column file's records that have this column."""
        table: IdTable = self.table_of(part)
        if _is_complete(part, name):
            return table
        runs = part.scan(partial(_values_in, part, name))
        has = np.array([value is not _ABSENT for value in chain.from_iterable(runs)], bool)
        return IdTable(*(array[has[table.positions]] for array in table))

    def placement(self, names: list[str], parts: list[Store], tables: list[IdTable]) -> Placement:
        ends = np.cumsum([part.count for part in parts])
        rows: NDArray[Any] = np.full(
            self.dataset.count, -1, np.int32 if ends[-1] < 2**31 else np.int64
        )
        placement = Placement(self.dataset.name, parts, rows)
        if not (ends[-1] and self.dataset.count):
            return placement
        keys = np.concatenate([table.keys for table in tables if len(table.keys)])
        starts = zip(tables, placement.starts, strict=True)
        held = np.concatenate([table.positions + start for table, start in starts])
        by_key = np.argsort(keys, kind="stable")
        keys, held = keys[by_key], held[by_key]
        if len(repeats := np.flatnonzero(keys[1:] == keys[:-1])):
            for name in names:
                _check_repeats(name, placement, held[repeats], held[repeats + 1], tables)
        wanted = self.table_of(self.dataset)
        at = keys.searchsorted(wanted.keys).clip(max=len(keys) - 1)
        rows[wanted.positions] = np.where(keys[at] == wanted.keys, held[at], -1)
        return placement


def _is_complete(part: Store, name: str) -> bool:
    return sum(part.field_counts[name].values()) == part.count


_ABSENT = object()


def _values_in(part: Store, name: str, rows: list[int]) -> list[Any]:
    """JSON values, or for arrays and pictures what tells them apart."""
    values, headers = [], part.headers(rows, images=False, extras=True)
    for header, extra in zip(headers, part.extras(headers), strict=True):
        if pieces := directory_of(part, header).get(name):
            values.append(tuple((piece.type, piece.shape, piece.digest) for piece in pieces))
        else:
            values.append(extra.get(name, _ABSENT))
    return values


def _check_repeats(
    name: str, placement: Placement, firsts: Indices, seconds: Indices, tables: list[IdTable]
) -> None:
    """Ranks pad their last batches with a few of each other's records. More is a mistake."""
    parts, starts = placement.parts, placement.starts
    owners = starts.searchsorted(np.stack([firsts, seconds], axis=1), "right") - 1
    pairs = owners[:, 0] * len(parts) + owners[:, 1]
    for pair in np.unique(pairs).tolist():
        (one, other), own = divmod(pair, len(parts)), pairs == pair
        rows = {one: firsts[own] - starts[one], other: seconds[own] - starts[other]}
        count, sizes = len(rows[one]), [len(tables[number].keys) for number in rows]
        if one == other:  # Only VirTex's files can repeat an id.
            raise CaptionDBError(f"{parts[one].name} has a duplicate image_id. Pack it again.")
        differing = np.arange(count)
        if count < max(sizes) or _may_be_of_ranks(parts):
            old, new = (
                chain.from_iterable(parts[n].scan(partial(_values_in, parts[n], name), rows[n]))
                for n in rows
            )
            differing = np.flatnonzero([repr(a) != repr(b) for a, b in zip(old, new, strict=True)])
        if not len(differing):
            continue
        image_id = parts[one].header(int(rows[one][differing[0]])).image_id
        both = f"{parts[one].name} and {parts[other].name} both have"
        if 2 * len(differing) > min(sizes):
            raise CaptionDBError(
                f"{both} a column named {name!r} for {count_text(count, 'duplicate id')}, such as "
                f"{image_id!r}. Join one of them, or give the columns different names. If they "
                "are ranks' parts that share their padding, use `captiondb merge --on-clash first`."
            )
        logger.info(
            "{} {} for {}, such as {!r}, with different values. That is taken for padding, and "
            "the values of the first are used.",
            *(both, name, count_text(len(differing), "duplicate id"), image_id),
        )


def _may_be_of_ranks(parts: list[Store]) -> bool:
    """In a small dataset, padding can give two ranks the very same ids."""
    names = {frozenset(part.field_counts) for part in parts}
    return len(names) == 1 and len({part.fingerprint for part in parts}) > 1


def _file_columns(ids: _Ids, files: Sequence[Store], taken: dict[str, Store]) -> dict[str, Column]:
    holders = defaultdict(list)
    # The order in which a glob lists the parts must change no value, and no checkpoint.
    for part in sorted(files, key=lambda part: part.fingerprint):
        if not part.holds_columns:
            raise CaptionDBError(
                f"{part.name} is a dataset of images, and no column file. Give its pictures a "
                f"name, as in join(control={part.name!r})."
            )
        ids.check_type(part)
        for name in part.field_counts:
            holders[name].append(part)
    if files and not holders:
        raise CaptionDBError(f"{files[0].name} holds no values. Finish the job that writes it.")
    alike = defaultdict(list)  # Columns that the same records have lie in the same rows.
    for name, parts in sorted(holders.items()):
        _check_unused(name, parts[0], taken)
        alike[tuple(parts), all(_is_complete(part, name) for part in parts) or name].append(name)
    columns: dict[str, Column] = {}
    for names in alike.values():
        parts = holders[names[0]]
        placement = ids.placement(names, parts, [ids.having(part, names[0]) for part in parts])
        columns |= {name: _file_column(name, placement) for name in names}
    return columns


def _file_column(name: str, placement: Placement) -> Column:
    parts = placement.parts
    per_caption = {name in stored.per_caption_of(part) for part in parts}
    types = {type_name for part in parts for type_name in part.field_counts[name]}
    kind, *others = stored.kinds_of(types, any(per_caption)) or {JSON}
    if others or len(per_caption) > 1:
        raise CaptionDBError(
            f"{', '.join(part.name for part in parts)} disagree on the column {name!r}: on its "
            "kind, or on whether it is per_caption. Give the columns different names."
        )
    shown = common_type(one for one in types if kind_of(one) == kind)
    return Column(name, kind, shown, all(per_caption), placement)


def _picture_column(ids: _Ids, name: str, store: Store, taken: dict[str, Store]) -> Column:
    check_name(name)
    _check_unused(name, store, taken)
    if store.holds_columns or name == CAPTIONS:
        raise UsageError(
            f"join({name}=...) takes a dataset of pictures. Give a column file without a keyword, "
            f"as in join({store.name!r})."
        )
    ids.check_type(store)
    if holds_labels(name) and is_lossy(store.info()["settings"]):
        raise blended(store.name)
    return Column(name, PICTURE, PICTURE, False, ids.placement([name], [store], [store.id_table()]))


def _check_unused(name: str, store: Store, taken: dict[str, Store]) -> None:
    if name in taken:
        raise CaptionDBError(
            f"The name {name!r} is used twice: by {taken[name].name} and by {store.name}. Give "
            "the column another name. The parts of one column go in one call of join."
        )


def _have_values(
    dataset: Store, positions: Indices, columns: dict[str, Column], missing: str
) -> NDArray[np.bool_]:
    whole = np.ones(len(positions), bool)
    for name, column in columns.items():
        has = column.placement.rows[positions] >= 0
        whole &= has
        if not has.all() and (missing == "error" or not whole.any()):
            lacking, parts = np.unique(positions[~has]), column.placement.parts
            ids = ", ".join(repr(dataset.header(at).image_id) for at in lacking[:3].tolist())
            others = f" (with {count_text(len(parts) - 1, 'other part')})" * (len(parts) > 1)
            cure = "leave those records out with missing='drop' (--missing drop)"
            raise CaptionDBError(
                f"{parts[0].name}{others} is missing {name} for "
                f"{count_text(len(lacking), 'record')} of {dataset.name}, such as image_id {ids}. "
                f"Write the rest, or {cure if whole.any() else 'check that it is of this dataset'}."
            )
    return whole


def _check_sample(store: Store, positions: Indices, columns: list[Column]) -> None:
    """In a large dataset only of some records, since each is checked again when it is read."""
    per_caption = [column for column in columns if column.per_caption]
    remembering = {
        column.placement: column.name
        for column in columns
        if any(map(stored.has_origins, column.placement.parts))
    }
    if not per_caption and not remembering:
        return
    changed = {}  # by the digest of a picture that values were made from, and that is not there
    lead: Counter[Store] = Counter()  # of the images that have kept their bytes, over the others
    suspects: dict[Store, ImageId] = {}
    sample = spread(np.unique(positions), CHECKED, CHECKED_RUN)
    for headers in store.scan(partial(store.headers, images=False), sample):
        records = ColumnRecords(store, headers)
        for placement, name in remembering.items():
            for part, numbers, found in placement.records(records.headers, name, extras=False):
                for number, own in zip(numbers, found, strict=True):
                    made = stored.origin_of(part, own)
                    if made and made.image_digest == headers[number].location.image_digest:
                        lead[part] += 1
                    elif made:
                        lead[part] -= 1
                        changed[made.image_digest] = part.name, own.image_id
                        _check_not_renumbered(records, number, made, part)
                        if has_other_bytes(made, origin_from(headers[number])):
                            suspects[part] = own.image_id
        for column, number in product(per_caption, range(len(headers))):
            (records.json if column.kind == JSON else records.pieces)(column.name, number)
    for part, image_id in suspects.items():
        if lead[part] > 0:  # Another quality would have changed them all.
            raise foreign(part.name, store.name, image_id)
    for placement in remembering:
        placement.of_same_bytes |= {part for part in placement.parts if lead[part] > 0}
    if changed:
        _check_not_moved(unwrapped(store, sample)[0], changed)


def _check_not_renumbered(records: ColumnRecords, number: int, made: Origin, part: Store) -> None:
    """A record that has kept only its size may be the same, unless a merge has renumbered it."""
    header = records.headers[number]
    if not (made.captions and made.captions == origin_from(header).captions):
        assert isinstance(records.store, JoinedStore) and header.inner
        if records.store.inner.extra(header.inner).keys() >= {*RENUMBERED}:
            raise foreign(part.name, records.store.name, header.image_id)


def _check_not_moved(dataset: Store, changed: dict[int, tuple[str, ImageId]]) -> None:
    """Records of one size and caption pass for resized ones, unless their pictures are found."""
    searched = spread(np.arange(dataset.count), 2 * CHECKED, CHECKED_RUN)
    for header in dataset.many_headers(searched):
        if found := changed.get(header.location.image_digest or -1):
            raise foreign(found[0], dataset.name, found[1])
