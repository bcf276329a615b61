"""The readers: thin adapters from stores and sources to PyTorch's `Dataset`.

A view is a copy of a reader with another `Selection`, and perhaps `Weights` for its rows, so a new
kind of view is a class in `sampling` and a method here. One that changes what a record holds
selects from a `WrappingStore`. The layers below know readers only by `sampling.selection`.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from torch.utils.data import Dataset

from captiondb.columns import joins
from captiondb.columns.flags import join_call
from captiondb.columns.masks import checked_masks, decoded
from captiondb.columns.reading import ColumnRecords
from captiondb.errors import BadImage, CaptionDBError, UsageError
from captiondb.fs.path import PathLike
from captiondb.fs.urls import is_remote, is_web, origin, protocol_of, shown
from captiondb.items import ReaderItem, as_array, as_item, read_item
from captiondb.runtime.arguments import (
    check_index,
    check_indices,
    check_int,
    check_number,
    check_seed,
    in_fixed_order,
)
from captiondb.runtime.native import compile_kernels
from captiondb.sampling import captions, frames, keys
from captiondb.sampling.epochs import SharedEpoch, Shuffles, locate
from captiondb.sampling.keys import Key
from captiondb.sampling.order import Indices
from captiondb.sampling.overrides import Overridden, Row
from captiondb.sampling.population import Ordered, is_shuffled
from captiondb.sampling.selection import (
    Derived,
    Everything,
    Listed,
    Repeated,
    Selection,
    Sliced,
)
from captiondb.sampling.subsets import Span, Split, Subset, default_key, top_rows
from captiondb.sampling.weights import Weights, weight_values
from captiondb.sampling.wrapping import unwrapped
from captiondb.sources.base import Item as SourceItem
from captiondb.store.base import ImageId, Record, Store, UnknownId
from captiondb.store.read import batches  # noqa: F401  Its kernels are made ready below.
from captiondb.store.read.cache_quota import CacheSettings
from captiondb.store.read.opening import open_any, open_store
from captiondb.store.write.entry import plain_id

_MOST_PREFETCHED = 64  # items that a loop over a remote reader fetches at once
_MOSTLY = 0.75  # of a dataset's records, from which a reader is taken to read it whole


class LmdbReader(Shuffles, Dataset[ReaderItem]):
    """Read a packed file or folder of shards as a dataset of `(image_id, RGB array, captions)`.

    Opening reads only a header or manifest, and with `percentage` the ids. No order depends on
    where the dataset is.

    Args:
        lmdb_path: A path or a URL.
        shuffle: By default `reader[i]` is row `i` of `records()` until you set an epoch, and a
            `Loader` shuffles. With True, `reader[i]` and slices follow a shuffle from the start.
            With False, nothing is ever shuffled.
        percentage: Keep the records of `subset(percentage, seed=subset_seed, by=by)`.
        seed: The seed of the order and the augmentation.
        subset_seed: The seed of `percentage`.
        by: What `percentage` goes by, if not by id. "@position" reads nothing.
        shuffle_block: Shuffle runs of this many neighbours, which takes fewer requests.
        storage_options: For fsspec, to open a URL. Records are fetched as they are needed.
        cache_dir: Where fetched records are kept.
        cache_limit: The size of that cache, such as "100GB".
    """

    def __init__(
        self,
        lmdb_path: PathLike,
        shuffle: bool | None = None,
        percentage: float = 100,
        *,
        seed: int = 0,
        subset_seed: int = 0,
        by: Key | None = None,
        shuffle_block: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: PathLike | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        self.lmdb_path, self.shuffle, self.percentage = lmdb_path, shuffle, percentage
        self._seed = check_seed("seed", seed)
        self._subset_seed, self._by = check_seed("subset_seed", subset_seed), by
        self._block = (
            1 if shuffle_block is None else check_int("shuffle_block", shuffle_block, 1, 2**62)
        )
        self._name = shown(lmdb_path)
        # These two are for joined files too.
        self._storage_options = storage_options
        self._cache = CacheSettings.of(cache_dir, cache_limit)
        selection: Selection = Everything(open_store(lmdb_path, storage_options, self._cache))
        if check_number("percentage", percentage, 0, 100) != 100:
            key = default_key(selection.store) if by is None else by
            selection = self._ready(Subset(percentage, seed=subset_seed, by=key).of(selection))
        self._selected: Selection | None = selection
        self._shared = SharedEpoch()
        self._generation = 0
        self._settled: int | None = None
        self._prefetched: range | frozenset[int] = frozenset()  # the indices of the latest prefetch
        self._row_weights: Weights | None = None
        self._view_calls: tuple[str, ...] = ()  # those that made this view, for its repr
        self._split_spans: Mapping[int, Span] = {}  # by seed, of the splits that this is a part of
        self._reunited: Selection | None = None  # of a view of pairs, made on first use

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "percentage" and "_selected" in vars(self) and value != self.percentage:
            raise AttributeError(
                f"{self._name}: percentage cannot be set once a reader is made. "
                f"reader.subset({value}) gives that part of any reader or view."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return self._epoch_size

    @overload
    def __getitem__(self, index: int) -> ReaderItem: ...
    @overload
    def __getitem__(self, index: slice) -> "LmdbReader": ...
    def __getitem__(self, index: int | slice) -> "ReaderItem | LmdbReader":
        """Return `(image_id, RGB array, captions)`, or for a slice a view.

        Args:
            index: Which item. A slice counts as `select` does.
        """
        if isinstance(index, slice):
            ends = [index.start, index.stop] + [index.step] * (index.step is not None)
            call = f"[{':'.join('' if end is None else str(end) for end in ends)}]"
            counted, settled = self._counted()
            return self._view(call, Sliced(counted, index), settled)
        if self._selection.store.is_remote and not isinstance(index, Row):
            self._prefetch_from(index)
        return read_item(self._selection.store, self._position(index))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return the items of a DataLoader's batch. From a URL, they are fetched together."""
        if self._selection.store.is_remote:
            with suppress(IndexError, TypeError):  # A subclass may take indices of its own.
                self._prefetch(indices)
                self._prefetched = frozenset(check_index(one, self._epoch_size) for one in indices)
        return [as_item(self[index]) for index in indices]

    def record(self, index: int) -> Record:
        """Return the id, captions, size and extra fields of an item. Its image is not read.

        Args:
            index: Which item, as in `reader[index]`.
        """
        return self._selection.store.record(self._position(index))

    def records(self) -> Iterator[Record]:
        """Iterate over every record without its image, in the order before the shuffle."""
        return self._selection.records()

    def ids(self) -> list[ImageId]:
        """Return the id of each of `records()`."""
        return list(chain.from_iterable(keys.id_runs(self._selection)))

    def digest(self) -> str:
        """Return 16 characters that depend only on the set of `ids()`, for a paper or a log."""
        return keys.digest_of(self._selection)

    @overload
    def by_id(self, image_id: ImageId, *, image: Literal[False] = False) -> Record: ...
    @overload
    def by_id(self, image_id: ImageId, *, image: Literal[True]) -> ReaderItem: ...
    def by_id(self, image_id: ImageId, *, image: bool = False) -> Record | ReaderItem:
        """Return the record that has this id. Raises `KeyError` if this reader has none.

        Args:
            image_id: The id, an integer or a string as it was packed.
            image: Return `(image_id, RGB array, captions)` in place of a `Record`.
        """
        if captions.holds_pairs(self._selection):
            whole = self._as_records()
            return whole.by_id(image_id, image=True) if image else whole.by_id(image_id)
        try:
            wanted = plain_id(image_id)
        except ValueError:  # No file holds an id of over 64 bits.
            position = None
        else:
            position = self._selection.store.position_of(wanted)
        if position is None or not self._selection.holds(position):
            raise UnknownId(f"This reader of {self._name}", image_id)
        store = self._selection.store  # Only now: a traceback would keep the file open.
        return read_item(store, position) if image else store.record(position)

    @property
    def info(self) -> dict[str, Any]:
        """What `captiondb info --json` says of the whole file."""
        return self._selection.store.info()

    def to_dataframe(self) -> Any:
        """Return a pandas DataFrame of `records()`, with a column for each extra field."""
        return frames.marked(frames.to_dataframe(self._selection.record_runs()), self._selection)

    def select(self, indices: Iterable[int]) -> "LmdbReader":
        """Return a view of these rows of `records()` and `to_dataframe()`, in the order given.

        Args:
            indices: Row numbers, or a mask of booleans. A pandas mask is aligned by its index.
                With `shuffle=True`, or in a weighted view, numbers count in this epoch's order.
        """
        count = self._selection.count
        values = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
        if values.dtype == bool and (values.shape == (count,) or frames.is_pandas(indices)):
            mask = frames.in_row_order(indices, values, self._selection, "mask")
            return self._view_of_rows(".select(...)", np.flatnonzero(mask))
        counted, settled = self._counted()
        frames.check_row_numbers(indices, counts_rows=counted is self._selection)
        numbers = check_indices(values, self._epoch_size)
        return self._view(".select(...)", counted.at_rows(numbers), settled)

    def select_ids(self, ids: Iterable[ImageId]) -> "LmdbReader":
        """Return a view of the records with these ids. Raises `KeyError` if one is missing.

        Args:
            ids: The ids, in the order that the view is to have. 17 and "17" are one id.
        """
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise TypeError(f"ids must be a list of image ids, not {ids!r:.80}")
        if getattr(ids, "ndim", 1) != 1:
            raise TypeError("ids must be one column, such as df['image_id'], and not a table")
        given = ids.tolist() if hasattr(ids, "tolist") else in_fixed_order(ids)
        wanted = list(map(keys.as_id, given))
        rows = keys.rows_of_ids(self._selection, wanted, f"This reader of {self._name}")
        return self._view_of_rows(".select_ids(...)", rows)

    def filter(self, predicate: Callable[[Record], Any]) -> "LmdbReader":
        """Return a view of the records that pass a test. No image is read.

        Args:
            predicate: A function of a `Record`, which is true for those to keep.
        """
        passed = np.fromiter(
            (bool(predicate(record)) for record in self._selection.records()), bool
        )
        return self._view_of_rows(f".filter({keys.key_name(predicate)})", np.flatnonzero(passed))

    def repeat(self, times: int) -> "LmdbReader":
        """Return a view with each record several times. Each time gets its own augmentation.

        Args:
            times: How often each record comes in an epoch.
        """
        times = check_int("times", times, 1)
        if self._row_weights is not None:
            weights = self._row_weights.resized(self._epoch_size * times)
            return self._view(f".repeat({times})", self._selection, weights=weights)
        return self._view(f".repeat({times})", Repeated(self._selection, times))

    def subset(
        self,
        percentage: float | None = None,
        *,
        count: int | None = None,
        seed: int = 0,
        by: Key = "image_id",
        stratify: Key | None = None,
        captions: int | None = None,
    ) -> "LmdbReader":
        """Return a view of the records with the lowest hash of `(seed, key)`. No image is read.

        For one seed, smaller subsets lie inside larger ones. A key is "image_id", the name of an
        extra field, or a function of a `Record`.

        Args:
            percentage: The share to keep, from 0 to 100, rounded down. Give this or `count`.
            count: The number of records to keep.
            seed: Chooses the records.
            by: A key whose groups stay whole, as near to the size as they allow. "@position" reads
                nothing, but gives other records after a repack.
            stratify: A key whose classes keep their shares, to within a record.
            captions: Keep this many captions of each image.
        """
        subset = Subset(percentage, count, seed, by, stratify, captions)
        return self._derived_view(f".{subset}", subset.of(self._selection))

    def top(
        self, key: Key, percentage: float | None = None, *, count: int | None = None
    ) -> "LmdbReader":
        """Return a view of the records with the highest values of a key. No image is read.

        The highest comes first, and ties go by the hash of the id, as in `subset`.

        Args:
            key: The name of an extra field or a joined column, or a function of a `Record`.
            percentage: The share to keep, from 0 to 100, rounded down. Give this or `count`.
            count: The number of records to keep.
        """
        rows = top_rows(self._selection, key, percentage, count)
        size = f"count={count}" if percentage is None else percentage
        return self._view_of_rows(f".top({keys.key_name(key)}, {size})", rows)

    def split(
        self,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        by: Key | None = None,
        stratify: Key | None = None,
    ) -> list["LmdbReader"]:
        """Return views that share out the records by a hash of their ids. No image is read.

        Args:
            fractions: The parts' shares, which add up to 1. A record's part then depends on `seed`
                and its id alone, and sizes are approximate. Or their counts, which are exact
                without `by`.
            seed: Chooses the parts.
            by: A key whose groups stay whole, as `subset` takes it, or "@position".
            stratify: A key whose classes are each shared out exactly.
        """
        seed = check_seed("seed", seed)
        span = self._split_spans.get(seed)
        split = Split(self._selection, list(fractions), seed, by, stratify, span)
        views = [self._derived_view(f".{split}[{n}]", part) for n, part in enumerate(split.parts())]
        if split.by == keys.ID:
            for view, own in zip(views, split.spans(), strict=True):
                view._split_spans = {**self._split_spans, seed: own}
        return views

    def weighted(
        self, weights: Key | Iterable[float], *, epoch_size: int | None = None
    ) -> "LmdbReader":
        """Return a view that draws each epoch's records in proportion to their weights.

        Each record comes its expected number of times, rounded up or down, with another crop each
        time. The view's `records()` are those whose weight is above 0.

        Args:
            weights: A key, as `subset` takes it, or numbers in the order of `records()`.
            epoch_size: The number of draws in an epoch. By default, this reader's length.
        """
        size = (
            self._epoch_size
            if epoch_size is None
            else check_int("epoch_size", epoch_size, 1, 2**40)
        )
        selection, values = self._selection, weight_values(self._selection, weights)
        if not values.all():
            selection, values = selection.at_rows(np.flatnonzero(values)), values[values > 0]
        name = keys.key_name(weights) if isinstance(weights, str) or callable(weights) else "..."
        call = f".weighted({name}, epoch_size={size})"
        return self._view(call, selection, weights=Weights(values, size, self._seed))

    def pairs(self) -> "LmdbReader":
        """Return a view with an item for each caption. Those of one image get different crops."""
        return self._derived_view(".pairs()", captions.pairs_of(self._selection))

    def join(
        self,
        *paths: PathLike,
        missing: str = "error",
        orientation: str | None = None,
        **images: PathLike,
    ) -> "LmdbReader":
        """Return a view with the columns of other files, matched by id. No array or image is read.

        Args:
            *paths: Column files, on a disk or at URLs. Several may each hold a part of one column.
            missing: What to do about a record that lacks a value: "error", or "drop" it.
            orientation: How the pictures lie beside images that have an EXIF orientation, where
                their shapes do not tell: as those are "stored" in their files, or "upright".
            **images: Packed datasets, whose pictures become the columns of these names.
        """
        files = [self._open_joined(path) for path in paths]
        pictures = {name: self._open_joined(path) for name, path in images.items()}
        selection, rows = joins.join(self._selection, files, pictures, missing, orientation)
        call = join_call(files, pictures, missing, orientation)
        if rows is None:
            return self._view(call, selection, self._settled, self._row_weights)
        return self._derived_view(call, Derived(selection.at_rows(rows), rows))

    def _open_joined(self, path: PathLike) -> Store:
        """This reader's `storage_options` may hold secrets, which go to no other service."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"join takes paths or URLs, each as an argument, not {path!r:.80}")
        own, other = self._selection.store.path, os.fsdecode(path)
        shares = not is_remote(own) or (
            protocol_of(own) == protocol_of(other)
            and (not is_web(own) or origin(own) == origin(other))
        )
        options = self._storage_options if shares else None
        return open_any(path, options, self._cache)

    def columns(self, index: int, *, masks: Mapping[str, bool] | None = None) -> dict[str, Any]:
        """Return an item's joined arrays and pictures by name. Its own image is not read.

        They are NumPy's, but for a type that NumPy lacks, such as bfloat16, which is a tensor.

        Args:
            index: Which item, as in `reader[index]`.
            masks: Whether pictures hold class ids, as `CaptionDataset` takes it.
        """
        store = self._selection.store
        records = ColumnRecords(store, [store.header(self._position(index))])
        values = decoded(records, 0, checked_masks(masks), must_tell=True)
        return {name: as_array(value) for name, value in values.items()}

    @property
    def shuffle_seed(self) -> int:
        """The seed of this epoch's order. Setting it is the same as `set_shuffle_seed`."""
        return self._shared.state.shuffle_seed or 0

    @shuffle_seed.setter
    def shuffle_seed(self, seed: int) -> None:
        Shuffles.set_shuffle_seed(self, seed)

    def get_keys(self) -> list[bytes]:
        """Return the keys of the records in use, such as `b"17"`, before the shuffle."""
        _, positions = unwrapped(self._selection.store, self._selection.positions())
        return [b"%d" % position for position in positions.tolist()]

    def set_keys(self, keys: Iterable[bytes]) -> None:
        """Make this reader use other records, in place of those that `percentage` chose.

        Args:
            keys: Any of the file's keys, in the form that `get_keys` gives.
        """
        store = self._selection.store
        if self._row_weights is not None or captions.holds_pairs(self._selection):
            raise UsageError("set_keys must come before weighted() and pairs(), not after them")
        if isinstance(keys, bytes | str):
            raise TypeError(f"keys must be a list such as [b'0', b'17'], not {keys!r}")
        positions = np.array([_key_position(key, store) for key in in_fixed_order(keys)], np.int64)
        if not len(positions):
            raise UsageError("keys must name at least one record")
        if np.array_equal(positions, self._selection.positions()):
            return
        self._selected, self._settled = Listed(store, positions), None
        self._view_calls += (".set_keys(...)",)
        self._generation = self._shared.next_generation()

    def close(self) -> None:
        """Let go of the file. Copies of this reader keep their own hold on it."""
        self._selected = self._reunited = None

    def __enter__(self) -> "LmdbReader":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        """Its settings, and for a view the calls that made it."""
        if self._selected is None:
            return f"<{type(self).__name__} {self._name!r}: closed>"
        shown = [f"{len(self):,} records", f"shuffle={self.shuffle}", f"seed={self._seed}"]
        if self.percentage != 100:
            shown += [f"percentage={self.percentage}", f"subset_seed={self._subset_seed}"]
            shown += [] if self._by is None else [f"by={keys.key_name(self._by)}"]
        shown += [f"shuffle_block={self._block}"] if self._block > 1 else []
        shown += [f"view={''.join(self._view_calls).removeprefix('.')}"] if self._view_calls else []
        return f"<{type(self).__name__} {self._name!r}: {', '.join(shown)}>"

    def _repr_html_(self) -> str | None:
        """For notebooks: the first few pictures, with their captions."""
        from captiondb.viewer.notebook import html_grid

        if self._selected is None:
            return None
        population, state = self._ordered(self._item_selection()), self._shared.state
        is_in_rows = self.shuffle is None and state.own_seed is None and not population.varies
        first = population.selection if is_in_rows else population.at(self.shuffle_seed)
        return html_grid(first, repr(self)[1:-1])

    @property
    def _selection(self) -> Selection:
        if self._selected is None:
            raise CaptionDBError(f"The reader of {self._name} is closed. Make a new one.")
        if self._generation != self._shared.generation:
            raise CaptionDBError(
                f"set_keys was called on the reader of {self._name} after these workers "
                "started, and they cannot see it. Call it first, or make a new DataLoader."
            )
        return self._selected

    @property
    def _epoch_size(self) -> int:
        """The items in an epoch, whatever a subclass's `__len__` says."""
        selection = self._selection
        return selection.count if self._row_weights is None else self._row_weights.epoch_size

    def _view(
        self,
        call: str,
        selection: Selection,
        settled: int | None = None,
        weights: Weights | None = None,
    ) -> "LmdbReader":
        view = copy.copy(self)
        view._selected, view._settled = selection, settled if is_shuffled(self.shuffle) else None
        view._row_weights, view._view_calls = weights, (*self._view_calls, call)
        view._reunited = None
        return view

    def _derived_view(self, call: str, derived: Derived) -> "LmdbReader":
        """Its records keep any weights that they have here."""
        rows, weights = derived.rows, self._row_weights
        if weights is None:
            return self._view(call, self._ready(derived))
        if rows is None:
            raise UsageError(
                "a weighted view has no positions: weight it last, or go by='image_id'"
            )
        return self._view(
            call, derived.selection, weights=weights.at_rows(rows) if len(rows) else None
        )

    def _ready(self, derived: Derived) -> Selection:
        if self._block > 1 and derived.rows is not None:
            derived.selection.stored_order(derived.rows[:0])  # sorted here, not in each worker
        return derived.selection

    def _view_of_rows(self, call: str, rows: Indices) -> "LmdbReader":
        return self._derived_view(call, Derived(self._selection.at_rows(rows), rows))

    def _as_records(self) -> "LmdbReader":
        """A view of pairs as one of their images, each with its captions that are among them."""
        if self._reunited is None:
            self._reunited = captions.reunited(self._selection)
        return self._view("", self._reunited)

    def _ordered(self, selection: Selection) -> Ordered:
        return Ordered(
            selection, self.shuffle, self._seed, self._settled, self._block, self._row_weights
        )

    def _counted(self) -> tuple[Selection, int | None]:
        """What slices and `select` count in, and the shuffle seed whose order that is."""
        if self._row_weights is None and not self.shuffle:
            return self._selection, None
        return self._ordered(self._selection).at(self.shuffle_seed), self.shuffle_seed

    def _position(self, index: int) -> int:
        return int(self._positions([index])[0])

    def _positions(self, indices: Sequence[int]) -> Indices:
        selection = self._selection
        is_fixed = not is_shuffled(self.shuffle) and self._row_weights is None  # whoever is asking
        if is_fixed or isinstance(indices[0], Row):
            rows = [check_index(index, selection.count) for index in indices]
            return selection.pick(np.array(rows, np.int64)).positions
        return locate(self._ordered(selection), self._shared, indices).positions

    def _prefetch_from(self, index: int) -> None:
        """Twice as many each time, for as long as the indices follow one another."""
        number, last = check_index(index, self._epoch_size), self._prefetched
        if number not in last:
            follows = isinstance(last, range) and number == last.stop
            count = min(2 * len(last), _MOST_PREFETCHED) if follows else 1
            run = range(number, min(number + count, self._epoch_size))
            self._prefetch(run if follows else [index])
            self._prefetched = run

    def _prefetch(self, indices: Sequence[int]) -> None:
        self._hint_whole_read()
        self._selection.store.prefetch(self._positions(indices).tolist())

    def _hint_whole_read(self) -> None:
        selection = self._selection
        each_once = not selection.may_repeat and self._row_weights is None
        if each_once and selection.count >= _MOSTLY * selection.store.count:
            selection.store.read_whole = True

    @property
    def _is_overridden(self) -> bool:
        return type(self).__getitem__ is not LmdbReader.__getitem__

    def __captiondb_population__(self) -> Ordered:
        """For training: the selection, with its order in every epoch."""
        self._hint_whole_read()
        return self._ordered(self._item_selection())

    def __captiondb_selection__(self) -> Selection:
        """For `pack` and `export`. A dataset holds an id once, so pairs become records again."""
        return (
            self._as_records() if captions.holds_pairs(self._selection) else self
        )._item_selection()

    def _item_selection(self) -> Selection:
        """The selection, as `__getitem__` shows it."""
        selection = self._selection
        return Overridden(selection, self.__getitem__) if self._is_overridden else selection


def _key_position(key: Any, store: Store) -> int:
    if not isinstance(key, bytes | str):
        raise TypeError(f"a key is bytes such as b'17', not {key!r}")
    if not (key.isascii() and key.isdigit() and int(key) < store.count):
        raise UsageError(
            f"{store.name} has no key {key!r}: its keys are b'0' to b'{store.count - 1}'"
        )
    return int(key)


class SimpleCocoCaptionsReader(Dataset[dict[str, Any]]):
    """Read a COCO 2017 or 2014 split straight from its files, sorted by id.

    An item is `{"image_id", "image", "captions"}`, and `id_filename` lists `(id, path)`.

    Args:
        root: The folder that holds `annotations` and the folders of images.
        split: Such as "train" or "val".
    """

    def __init__(self, root: PathLike = "datasets/coco", split: str = "train") -> None:
        from captiondb.sources.formats.coco import read_split

        self.id_filename: list[tuple[ImageId, str]] = []
        self._captions: dict[ImageId, list[str]] = {}
        for item in read_split(Path(root), split):
            if isinstance(item, SourceItem):
                self.id_filename.append((item.image_id, os.fspath(item.image)))
                self._captions[item.image_id] = item.captions

    def __len__(self) -> int:
        return len(self.id_filename)

    def __captiondb_files__(self) -> list[tuple[ImageId, str, list[str]]] | None:
        """For `pack`, which then keeps the JPEGs as they are. None if a subclass changes items."""
        if type(self).__getitem__ is not SimpleCocoCaptionsReader.__getitem__:
            return None
        listed = self.id_filename[: len(self)]
        return [(image_id, path, self._captions[image_id]) for image_id, path in listed]

    def __getitem__(self, index: int) -> dict[str, Any]:
        from captiondb.images.encode import read_pixels

        image_id, path = self.id_filename[check_index(index, len(self))]
        try:
            image = read_pixels(Path(path))
        except BadImage as error:
            raise CaptionDBError(
                f"{path} (image_id {image_id!r}): {error}. Download it again; `captiondb pack` "
                "skips such images."
            ) from None
        return {"image_id": image_id, "image": image, "captions": list(self._captions[image_id])}


compile_kernels()  # Now, so that forked workers inherit the code and none of them compiles.
