"""The readers: thin adapters from stores and sources to PyTorch's `Dataset`.

A view is a copy of a reader with another `Selection`, so a new kind of view is a class in
`sampling` and a method here. The layers below know readers only by `sampling.protocols`.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
from torch.utils.data import Dataset

from captiondb.errors import BadImage, CaptionDBError, UsageError
from captiondb.exports.frame import to_dataframe
from captiondb.fs.path import PathLike
from captiondb.fs.urls import shown
from captiondb.images.decode import decode
from captiondb.images.encoded import Pixels
from captiondb.runtime.arguments import check_index, check_indices, check_int, check_seed
from captiondb.runtime.shared_memory import HasEpoch, SharedEpoch
from captiondb.sampling.overrides import Overridden, Slot
from captiondb.sampling.population import Ordered
from captiondb.sampling.selection import Listed, Repeated, Selection, Sliced, percentage_of, split
from captiondb.sources.base import Item as SourceItem
from captiondb.store.base import ImageId, Record, Store, UnknownId
from captiondb.store.read.cache_quota import CacheSettings
from captiondb.store.read.opening import open_store
from captiondb.store.write.entry import plain_id

ReaderItem = tuple[ImageId, Pixels, list[str]]

_MOST_PREFETCHED = 64  # items that a loop over a remote reader fetches at once
_MOSTLY = 0.75  # of a dataset's records, from which a reader is taken to read it whole


class LmdbReader(HasEpoch, Dataset[ReaderItem]):
    """Records of a packed file or folder of shards, as `(image_id, RGB array, captions)`.

    `percentage` keeps a random subset that depends on `subset_seed` alone: it is the same on every
    rank and in every epoch, and holds every smaller one. With `shuffle`, `reader[i]` follows a
    permutation keyed by `seed` and the shuffle seed. Opening reads only a header or manifest.

    `lmdb_path` may be a URL, opened with fsspec's `storage_options`. Records are then fetched as
    they are needed, and kept in `cache_dir` up to `cache_limit`. `shuffle_block` shuffles runs of
    that many neighbours, which takes fewer requests. No order depends on where the dataset is.
    """

    _prefetched: range | frozenset[int] = frozenset()  # the indices of the latest prefetch

    def __init__(
        self,
        lmdb_path: PathLike,
        shuffle: bool = True,
        percentage: float = 100,
        *,
        seed: int = 0,
        subset_seed: int = 0,
        shuffle_block: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: PathLike | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        self.lmdb_path, self.shuffle, self.percentage = lmdb_path, shuffle, percentage
        self._seed = check_seed("seed", seed)
        subset_seed = check_seed("subset_seed", subset_seed)
        self._block = (
            1 if shuffle_block is None else check_int("shuffle_block", shuffle_block, 1, 2**62)
        )
        self._name = shown(lmdb_path)
        self._selected: Selection | None = percentage_of(
            open_store(lmdb_path, storage_options, CacheSettings.of(cache_dir, cache_limit)),
            percentage,
            subset_seed,
        )
        self._shared = SharedEpoch()
        self._generation = 0
        self._settled: int | None = None

    def __len__(self) -> int:
        return self._selection.count

    @overload
    def __getitem__(self, index: int) -> ReaderItem: ...
    @overload
    def __getitem__(self, index: slice) -> "LmdbReader": ...
    def __getitem__(self, index: int | slice) -> "ReaderItem | LmdbReader":
        """An item, or a view of the records that a slice names at this moment."""
        if isinstance(index, slice):
            return self._view(Sliced(self._in_order(), index), self.shuffle_seed)
        if self._selection.store.is_remote and not isinstance(index, Slot):
            self._prefetch_from(check_index(index, self._selection.count))
        return read_item(self._selection.store, self._position(index))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A DataLoader's batch, which from a URL is fetched at once."""
        if self._selection.store.is_remote:
            with suppress(IndexError, TypeError):  # A subclass may take indices of its own.
                count = self._selection.count
                self._prefetch(frozenset(check_index(index, count) for index in indices))
        return [self[index] for index in indices]

    def record(self, index: int) -> Record:
        """Everything about `reader[index]` but its image, which is not read."""
        return self._selection.store.record(self._position(index))

    def records(self) -> Iterator[Record]:
        """Every record without its image, in the order before the shuffle."""
        return self._selection.records()

    @overload
    def by_id(self, image_id: ImageId, *, image: Literal[False] = False) -> Record: ...
    @overload
    def by_id(self, image_id: ImageId, *, image: Literal[True]) -> ReaderItem: ...
    def by_id(self, image_id: ImageId, *, image: bool = False) -> Record | ReaderItem:
        """The record of this id, or with `image` its item. Raises `KeyError` if there is none."""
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
        """A pandas DataFrame of `records()`, with a column for each extra field."""
        return to_dataframe(self.records())

    def select(self, indices: Iterable[int]) -> "LmdbReader":
        """A view of the records that these indices name at this moment.

        A mask of booleans is matched with `records()` and `to_dataframe()` instead.
        """
        values = np.asarray(indices if hasattr(indices, "__array__") else list(indices))
        selection = self._selection
        if values.dtype == bool and values.shape == (selection.count,):
            return self._view(Listed(selection.store, selection.positions()[values]))
        positions = self._in_order().pick(check_indices(values, selection.count)).positions
        return self._view(Listed(selection.store, positions), self.shuffle_seed)

    def filter(self, predicate: Callable[[Record], Any]) -> "LmdbReader":
        """A view of the records for which `predicate` is true. No image is read."""
        return self.select(
            np.fromiter((bool(predicate(record)) for record in self.records()), bool)
        )

    def repeat(self, times: int) -> "LmdbReader":
        """A view with each record several times. Each time gets its own augmentation."""
        return self._view(Repeated(self._selection, check_int("times", times, 1)))

    def split(self, fractions: Sequence[float], *, seed: int = 0) -> list["LmdbReader"]:
        """Views that share out the records at random, by `seed` alone."""
        parts = split(self._selection, fractions, check_seed("seed", seed))
        return [self._view(part) for part in parts]

    @property
    def shuffle_seed(self) -> int:
        return self._shared.shuffle_seed

    @shuffle_seed.setter
    def shuffle_seed(self, seed: int) -> None:
        HasEpoch.set_shuffle_seed(self, seed)

    def get_keys(self) -> list[bytes]:
        """The keys of the records in use, before the shuffle."""
        return [b"%d" % position for position in self._selection.positions().tolist()]

    def set_keys(self, keys: Iterable[bytes]) -> None:
        """Use these keys, which may be any of the file's, in place of `percentage`."""
        store = self._selection.store
        if isinstance(keys, bytes | str):
            raise TypeError(f"keys must be a list such as [b'0', b'17'], not {keys!r}")
        positions = np.array([_key_position(key, store) for key in keys], np.int64)
        if not len(positions):
            raise UsageError("keys must name at least one record")
        if np.array_equal(positions, self._selection.positions()):
            return
        self._selected, self._settled = Listed(store, positions), None
        self._generation = self._shared.next_generation()

    def close(self) -> None:
        """Let go of the file. Copies of this reader keep their own hold on it."""
        self._selected = None

    def __enter__(self) -> "LmdbReader":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._selected is None else f"{len(self):,} records"
        return f"<{type(self).__name__} {self._name!r}: {state}>"

    def _repr_html_(self) -> str | None:
        """For notebooks: the first few pictures, with their captions."""
        from captiondb.viewer.notebook import html_grid

        if self._selected is None:
            return None
        return html_grid(
            self._ordered(self.__captiondb_selection__()).at(self.shuffle_seed), repr(self)[1:-1]
        )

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

    def _view(self, selection: Selection, settled: int | None = None) -> "LmdbReader":
        view = copy.copy(self)
        view._selected, view._settled = selection, settled if self.shuffle else None
        return view

    def _ordered(self, selection: Selection) -> Ordered:
        return Ordered(selection, bool(self.shuffle), self._seed, self._settled, self._block)

    def _in_order(self) -> Selection:
        return self._ordered(self._selection).at(self.shuffle_seed)

    def _position(self, index: int) -> int:
        selection = self._selection if isinstance(index, Slot) else self._in_order()
        return int(selection.pick(np.array([check_index(index, selection.count)])).positions[0])

    def _prefetch_from(self, index: int) -> None:
        """Twice as many each time, for as long as the indices follow one another."""
        if index not in (last := self._prefetched):
            follows = isinstance(last, range) and index == last.stop
            count = min(2 * len(last), _MOST_PREFETCHED) if follows else 1
            self._prefetch(range(index, min(index + count, self._selection.count)))

    def _prefetch(self, indices: range | frozenset[int]) -> None:
        self._hint_whole_read()
        positions = self._in_order().pick(np.array(list(indices), np.int64)).positions
        self._selection.store.prefetch(positions.tolist())
        self._prefetched = indices

    def _hint_whole_read(self) -> None:
        selection = self._selection
        if selection.count >= _MOSTLY * selection.store.count and not selection.may_repeat:
            selection.store.read_whole = True

    @property
    def _is_overridden(self) -> bool:
        return type(self).__getitem__ is not LmdbReader.__getitem__

    def __captiondb_population__(self) -> Ordered:
        """For training: the selection, with its order in every epoch."""
        self._hint_whole_read()
        return self._ordered(self.__captiondb_selection__())

    def __captiondb_selection__(self) -> Selection:
        """The selection, as `__getitem__` shows it."""
        selection = self._selection
        return Overridden(selection, self.__getitem__) if self._is_overridden else selection


def read_item(store: Store, position: int) -> ReaderItem:
    head = store.head(position)
    with store.decoding(head):
        return head.image_id, decode(store.image(head)), head.captions


def _key_position(key: Any, store: Store) -> int:
    if not isinstance(key, bytes | str):
        raise TypeError(f"a key is bytes such as b'17', not {key!r}")
    if not (key.isascii() and key.isdigit() and int(key) < store.count):
        raise UsageError(
            f"{store.name} has no key {key!r}: its keys are b'0' to b'{store.count - 1}'"
        )
    return int(key)


class SimpleCocoCaptionsReader(Dataset[dict[str, Any]]):
    """A COCO 2017 or 2014 split straight from its files, sorted by id.

    An item is `{"image_id", "image", "captions"}`, and `id_filename` lists `(id, path)`.
    """

    def __init__(self, root: PathLike = "datasets/coco", split: str = "train") -> None:
        from captiondb.sources.formats.coco import read_split

        self.id_filename: list[tuple[ImageId, str]] = []
        self._captions: dict[ImageId, list[str]] = {}
        for item in read_split(Path(root), split).items:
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
