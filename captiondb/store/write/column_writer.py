"""`ColumnWriter`: values that are made after packing, in a file of their own."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from captiondb.errors import BadImage, CaptionDBError, UsageError
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import shown
from captiondb.runtime.arguments import check_bytes, check_choice
from captiondb.runtime.messages import logger
from captiondb.store import columns
from captiondb.store.base import ImageId, Store
from captiondb.store.format import record_digest
from captiondb.store.ids import id_key, key_array
from captiondb.store.manifest import MANIFEST
from captiondb.store.read.opening import open_any
from captiondb.store.write.editor import Refused, check_id_type
from captiondb.store.write.entry import Entry, plain_id
from captiondb.store.write.inplace import InPlace
from captiondb.store.write.outputs import Sink, Writer, open_output
from captiondb.store.write.shard import ShardPlan
from captiondb.store.write.sharded import ShardSink
from captiondb.store.write.values import check_name, column_entry, rows_of


class ColumnWriter(Writer):
    """Write arrays, tensors, pictures and JSON by image id, for `LmdbReader.join`.

    A new file appears, whole, on `close()` or at the end of a `with` block. In mode `"a"`, whatever
    came before the last `flush()` outlasts a crash. A call that is refused changes nothing.

    Args:
        path: A path or a URL. With `shard_size`, it is a folder.
        mode: `"x"` creates a file. `"w"` may also replace a column file, but never another. `"a"`
            adds to a file, which it creates if there is none.
        per_caption: The names of the columns that have a row for each of a record's captions.
        shard_size: The most bytes of a shard, as a number or as text such as `"1GB"`.
        metadata: Any JSON that describes the whole file.
        storage_options: Options for fsspec, such as credentials.
    """

    def __init__(
        self,
        path: PathLike,
        mode: str = "x",
        *,
        per_caption: Iterable[str] = (),
        shard_size: int | str | None = None,
        metadata: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_choice("mode", mode, ("x", "w", "a"))
        self._name, self._mode = shown(path), mode
        self._per_caption = {per_caption} if isinstance(per_caption, str) else set(per_caption)
        for name in self._per_caption:
            check_name(name)
        self._id_type: str | None = None
        self._kinds: dict[str, str] = {}  # of each column
        self._earlier = key_array(b"", "int")  # the sorted keys of the ids of earlier runs
        self._added: dict[ImageId, int] = {}  # with the digest of each one's values
        self._warned = False
        size = None if shard_size is None else check_bytes("shard_size", shard_size, 1)
        super().__init__(self._open(path, mode, size, metadata, storage_options))

    def _open(
        self,
        path: PathLike,
        mode: str,
        shard_size: int | None,
        metadata: Mapping[str, Any] | None,
        storage_options: StorageOptions,
    ) -> Sink:
        location, settings = as_path(path, storage_options), columns.settings_for(self._per_caption)
        has_shards = mode != "x" and not location.is_file() and (location / MANIFEST).is_file()
        exists = has_shards or (mode != "x" and location.is_file())
        if mode == "a" and location.is_remote and not (has_shards or shard_size):
            raise UsageError(
                f"{self._name} would be one file at a URL, which cannot be added to. Give a "
                "shard_size, or write to a local disk."
            )
        if mode != "a" or not exists:
            if exists:
                self._check_replaceable(path, storage_options)
            output = open_output(
                path,
                replace=mode == "w",
                settings=settings,
                metadata=metadata,
                shard_size=shard_size,
                storage_options=storage_options,
            )
            if mode != "a":
                return output
            try:
                output.finish()
            finally:
                output.discard()
        facts = self._go_on_from(open_any(path, storage_options))
        if "shards" not in facts:
            if shard_size is not None:
                raise UsageError(f"{self._name} is one file. Leave out shard_size to add to it.")
            return InPlace(path, metadata, columns=True)
        plan = ShardPlan(location, shard_size or facts["shard_size"], facts["settings"], metadata)
        return ShardSink(plan, replace=True, extend=True)

    def _check_replaceable(self, path: PathLike, storage_options: StorageOptions) -> None:
        store = None
        with suppress(CaptionDBError):  # Opening the output says what is wrong with it.
            store = open_any(path, storage_options)
        if store is not None:
            self._check_holds_columns(store)

    def _check_holds_columns(self, store: Store) -> None:
        if not store.holds_columns:
            raise CaptionDBError(
                f"{self._name} is a dataset of images, which a ColumnWriter never changes. Give "
                "the columns a file of their own."
            )

    def _go_on_from(self, store: Store) -> dict[str, Any]:
        self._check_holds_columns(store)
        facts, earlier = store.info(), columns.per_caption_of(store)
        if self._per_caption and self._per_caption != earlier:
            raise UsageError(
                f"{self._name} was begun with per_caption={sorted(earlier)}, not "
                f"{sorted(self._per_caption)}. Give the same, or write another file."
            )
        self._per_caption, self._id_type = earlier, facts["id_type"]
        for name, counts in store.field_counts.items():
            self._kinds |= self._kinds_of([(name, type_name) for type_name in counts])
        self._earlier = store.id_table().keys.copy()
        self._earlier.sort()
        return facts

    def add(self, image_id: ImageId, **values: Any) -> None:
        """Add one record's values.

        Args:
            image_id: The record's id in its dataset. One that is there already is an error.
            **values: A value for each column: an array, a tensor, a PIL image or JSON.
        """
        entry = self._entry(plain_id(image_id), values)
        with self._writing():
            kinds = self._checked([entry])
            if self._holds(entry.image_id):
                raise self._duplicate(entry.image_id)
            self._append([entry], kinds)

    def add_batch(self, image_ids: Iterable[ImageId], **columns: Any) -> None:
        """Add the values of several records.

        An id that is there already keeps its values, so a batch may be partly done, or padded.

        Args:
            image_ids: The records' ids, as a list, an array or a tensor.
            **columns: For each column, a list, an array or a tensor with a value for each id.
        """
        if isinstance(image_ids, str | bytes) or not isinstance(image_ids, Iterable):
            raise TypeError(f"image_ids must be a list or a tensor of ids, not {image_ids!r:.80}")
        ids = list(map(plain_id, image_ids.tolist() if hasattr(image_ids, "tolist") else image_ids))
        rows = {name: rows_of(name, values, len(ids)) for name, values in columns.items()}
        entries = [
            self._entry(image_id, {name: own[number] for name, own in rows.items()})
            for number, image_id in enumerate(ids)
        ]
        with self._writing():
            kinds = self._checked(entries)
            self._append(self._without_repeats(entries), kinds)

    def __contains__(self, image_id: ImageId) -> bool:
        image_id = plain_id(image_id)
        with self._lock:
            check_id_type(self._name, image_id, self._id_type)
            return self._holds(image_id)

    def flush(self) -> None:
        """In mode `"a"`, make all that is added permanent. A new file appears only on `close()`."""
        with self._writing():
            if self._mode == "a":
                self._sink.commit()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A write that fails half-way ends the writer."""
        if self._owner != os.getpid():
            raise CaptionDBError(
                f"{self._name}: a writer works only in the process that made it. Write a file in "
                "each process, and join them all."
            )
        with self._lock:
            if not self._abandon.alive:
                raise CaptionDBError(
                    f"{self._name}: the writer is closed, or a write failed. Make a new one."
                )
            try:
                yield
            except Refused:
                raise
            except BaseException:
                self._end(finish=False)
                raise

    def _entry(self, image_id: ImageId, values: Mapping[str, Any]) -> Entry:
        if not values:
            raise UsageError("Give at least one column by name, as in add(image_id, score=0.3).")
        for name in values.keys() - self._kinds.keys():
            check_name(name)
        try:
            return column_entry(image_id, values, self._per_caption)
        except BadImage as error:
            raise CaptionDBError(
                f"{self._name}: a picture of image_id {image_id!r} cannot be stored: {error}. "
                "Replace it or leave it out."
            ) from None

    def _kinds_of(self, types: Iterable[tuple[str, str]]) -> dict[str, str]:
        return {
            name: kind
            for name, type_name in types
            for kind in columns.kinds_of([type_name], name in self._per_caption)
        }

    def _checked(self, entries: list[Entry]) -> dict[str, str]:
        """The kinds of the columns, once these are added."""
        kinds = self._kinds.copy()
        for number, entry in enumerate(entries):
            id_type = self._id_type or type(entries[0].image_id).__name__
            check_id_type(self._name, entry.image_id, id_type)
            if number and entry.extra_types == entries[number - 1].extra_types:
                continue
            for name, kind in self._kinds_of(entry.extra_types).items():
                if kinds.setdefault(name, kind) != kind:
                    raise Refused(
                        f"{self._name}: {name} is of kind {kind} for image_id {entry.image_id!r}, "
                        f"and of kind {kinds[name]} before it. Use one kind throughout."
                    )
        return kinds

    def _holds(self, image_id: ImageId) -> bool:
        return image_id in self._added or self._was_added_earlier(image_id)

    def _was_added_earlier(self, image_id: ImageId) -> bool:
        if not len(self._earlier):
            return False
        key = key_array(id_key(image_id), type(image_id).__name__)
        at = self._earlier.searchsorted(key).clip(max=len(self._earlier) - 1)
        return bool(self._earlier[at] == key)

    def _without_repeats(self, entries: list[Entry]) -> list[Entry]:
        """Padding ends a batch, and a model that samples gives it other values."""
        new: dict[ImageId, Entry] = {}
        differing = None
        for entry in entries:
            image_id = entry.image_id
            if image_id in new or image_id in self._added:
                first = self._added.get(image_id) or record_digest(new[image_id].record)
                differing = differing if first == record_digest(entry.record) else image_id
            elif not self._was_added_earlier(image_id):
                if differing is not None:
                    raise self._duplicate(differing)
                new[image_id] = entry
        if differing is not None and not self._warned:
            self._warned = True
            logger.warning(
                "{}: image_id {!r} came again at the end of a batch, with other values. It and any "
                "like it are taken for padding, and keep their first values.",
                *(self._name, differing),
            )
        return list(new.values())

    def _duplicate(self, image_id: ImageId) -> Refused:
        return Refused(
            f"{self._name}: duplicate image_id {image_id!r}. Add all of an image's values at once, "
            "and skip what is done with `if image_id not in writer`."
        )

    def _append(self, entries: list[Entry], kinds: dict[str, str]) -> None:
        for entry in entries:
            self._sink.append(entry)
            self._added[entry.image_id] = record_digest(entry.record)
            self._id_type, self._kinds = type(entry.image_id).__name__, kinds


def columns_beside(dataset: AnyPath, shard_size: int | None) -> AnyPath:
    """`train.columns.lmdb` for `train.lmdb`, and `train.columns` for a folder of shards."""
    if shard_size is None and dataset.name.endswith(".lmdb"):
        return dataset.parent / f"{dataset.name.removesuffix('.lmdb')}.columns.lmdb"
    return dataset.with_ending(".columns" if shard_size else ".columns.lmdb")
