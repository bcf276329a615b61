"""`ColumnWriter`: values that are made after packing, in a file of their own."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat
from typing import Any

import msgspec
from msgspec.structs import replace

from captiondb.columns import format as columns
from captiondb.columns.format import CAPTIONS, Array, CaptionRows, Values, captions_digest, entry_of
from captiondb.columns.origins import Source, SourceRecord, foreign, is_same_record
from captiondb.columns.values import (
    BadPicture,
    check_name,
    combined,
    listed,
    rows_in,
    rows_of,
    values_of,
)
from captiondb.errors import CaptionDBError, UsageError
from captiondb.fs.path import AnyPath, PathLike, StorageOptions
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import shown
from captiondb.runtime.arguments import check_bytes, check_choice, check_int
from captiondb.runtime.messages import count_text, logger
from captiondb.store import pickles
from captiondb.store.base import ImageId, Store
from captiondb.store.ids import id_key, key_array
from captiondb.store.manifest import MANIFEST
from captiondb.store.read.opening import open_any
from captiondb.store.write.editor import Editor, Refused, check_id_type
from captiondb.store.write.entry import Entry, plain_id
from captiondb.store.write.inplace import InPlace
from captiondb.store.write.outputs import Sink, Writer, open_output
from captiondb.store.write.shard import ShardPlan
from captiondb.store.write.sharded import ShardSink

_INDEX = "caption_index"


class _Given(msgspec.Struct, frozen=True, gc=False):
    """The values that a call gives for a record, or for one of its pairs."""

    key: ImageId | tuple[ImageId, int]  # the id, with the number of a pair's caption
    values: Values
    entry: Entry


class ColumnWriter(Writer):
    """Write arrays, tensors, pictures and JSON by image id, for `LmdbReader.join`.

    A new file appears, whole, on `close()` or at the end of a `with` block. In mode `"a"`, whatever
    came before the last `flush()` outlasts a crash. A call that is refused changes nothing.

    Args:
        path: A path or a URL. With `shard_size`, it is a folder.
        mode: `"x"` creates a file. `"w"` may also replace a column file, but never another. `"a"`
            adds to a file, which it creates if there is none.
        source: The reader that the values are made from. The file then refuses to join a renumbered
            copy of it, or to give its rows to other captions. A new `per_caption` column needs it.
        per_caption: The names of the columns that have a row for each of a record's captions.
        shard_size: The most bytes of a shard, as a number or as text such as `"1GB"`.
        metadata: Any JSON that describes the whole file.
        storage_options: Options for fsspec, such as credentials.
    """

    _needs_source = True  # for a new `per_caption` column

    def __init__(
        self,
        path: PathLike,
        mode: str = "x",
        *,
        source: Any = None,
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
        self._earlier_names: set[str] = set()  # of their columns
        self._earlier_shards: Store | None = None
        self._added: dict[Any, int] = {}  # by key, with a hash of the values
        self._columns_of: dict[Any, frozenset[str]] = {}  # likewise
        self._was_padded = self._was_skipped = self._warned = False
        self._source = None if source is None else Source.of(source)
        self._has_origins = source is not None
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
        location, settings = (
            as_path(path, storage_options),
            columns.settings_for(self._per_caption, self._has_origins),
        )
        has_shards = mode != "x" and not location.is_file() and (location / MANIFEST).is_file()
        exists = has_shards or (mode != "x" and location.is_file())
        if mode == "a" and location.is_remote and not (has_shards or shard_size):
            raise UsageError(
                f"{self._name} would be one file at a URL, which cannot be added to. Give a "
                "shard_size, or write to a local disk."
            )
        if mode != "a" or not exists:
            if self._per_caption and self._source is None and self._needs_source:
                raise UsageError(
                    "A per_caption column needs source=reader, the reader that it is made from. "
                    "Its rows then remember their captions, and are never served with others."
                )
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
        self._has_origins = columns.has_origins(store)
        if self._has_origins and self._source is None:
            raise UsageError(f"{self._name} was begun with source=. Give that reader again.")
        self._per_caption, self._id_type = earlier, facts["id_type"]
        self._earlier_shards = store if "shards" in facts else None
        self._earlier_names = set(store.field_counts)
        for name, counts in store.field_counts.items():
            self._kinds |= self._kinds_of([(name, type_name) for type_name in counts])
        self._earlier = store.id_table().keys.copy()
        self._earlier.sort()
        return facts

    def add(self, image_id: ImageId, **values: Any) -> None:
        """Add one record's values.

        They replace those of the same columns that an earlier run wrote. An id that this writer has
        added already is an error.

        Args:
            image_id: The record's id in its dataset.
            **values: A value for each column: an array, a tensor, a PIL image or JSON. With
                `caption_index`, a `per_caption` column takes that caption's row alone.
        """
        columns = {name: [value] for name, value in values.items()}
        self._put([plain_id(image_id)], columns, may_be_padded=False)

    def add_batch(self, image_ids: Iterable[ImageId], **columns: Any) -> None:
        """Add the values of several records, as `add` does. The batch may end with padding.

        Args:
            image_ids: The records' ids, as a list, an array or a tensor.
            **columns: For each column, a list, an array or a tensor with a value for each id. For
                a batch of pairs, give its `caption_index` too.
        """
        if isinstance(image_ids, str | bytes) or not isinstance(image_ids, Iterable):
            raise TypeError(f"image_ids must be a list or a tensor of ids, not {image_ids!r:.80}")
        ids = list(map(plain_id, image_ids.tolist() if hasattr(image_ids, "tolist") else image_ids))
        rows = {name: rows_of(name, values, len(ids)) for name, values in columns.items()}
        self._put(ids, rows, may_be_padded=True)

    def __contains__(self, image_id: ImageId) -> bool:
        """Whether it is done. One that lacks rows for the source's present captions is not."""
        image_id = plain_id(image_id)
        with self._lock:
            check_id_type(self._name, image_id, self._id_type)
            if not self._hold([image_id])[0]:
                return False
            self._was_skipped = True
            is_readable = self._abandon.alive and self._per_caption and self._source
            old = self._stored(image_id) if is_readable else None
            if old is None or old.origin is None or self._source is None:
                return True
            captions, shown = _captions_for(self._source.records([image_id])[0], old)
            return all(
                rows.digest == captions_digest(captions) and set(rows.numbers) >= set(shown)
                for rows in old.origin.rows.values()
            )

    def close(self) -> None:
        """Make all values permanent, and release the file. A second call does nothing."""
        if self._was_skipped and not self._added and self._abandon.alive:
            logger.warning(
                "{}: nothing was added, as the ids were `in` it, with the columns {}. To replace "
                "values or add a column, do not skip those ids.",
                *(self._name, ", ".join(sorted(self._earlier_names))),
            )
        super().close()

    def flush(self) -> None:
        """In mode `"a"`, make all that is added permanent. A new file appears only on `close()`."""
        with self._calling(), self._writing():
            if self._mode == "a":
                self._sink.commit()

    @contextmanager
    def _calling(self) -> Iterator[None]:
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
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A write that fails half-way ends the writer."""
        try:
            yield
        except BaseException:
            self._end(finish=False)
            raise

    def _put(self, ids: list[ImageId], rows: dict[str, Any], *, may_be_padded: bool) -> None:
        """All is checked before anything is written."""
        if not ids:
            return
        with self._calling():
            for image_id in {type(image_id): image_id for image_id in ids}.values():
                check_id_type(self._name, image_id, self._id_type or type(ids[0]).__name__)
            given, names = self._given(ids, rows), frozenset(rows)
            self._check_skipped_have(names - {_INDEX})
            kinds = self._checked([one.entry for one in given])
            given, differing = self._without_repeats(given, names, may_be_padded)
            new, replacing = self._changes(given)
            with self._writing():
                self._sink.extend(new)
                for image_id, values in replacing.items():
                    self._replace(image_id, values)
            for one in given:
                self._added[one.entry.image_id] = self._added[one.key] = hash(one.entry.record)
            self._columns_of.update(dict.fromkeys([one.key for one in given], names))
            self._id_type, self._kinds = type(ids[0]).__name__, kinds
            self._note_padding(differing)

    def _check_skipped_have(self, names: frozenset[str]) -> None:
        """`in` cannot know a job's columns before its first values come."""
        if self._was_skipped and not self._added and (new := names - self._earlier_names):
            raise Refused(
                f"{self._name} has no column {min(new)!r} yet, so the ids that were skipped for "
                "being `in` the writer would lack it. Write it to a file of its own, or give it "
                "for every id without asking `in`."
            )

    def _given(self, ids: list[ImageId], rows: dict[str, Any]) -> list[_Given]:
        if not rows.keys() - {_INDEX}:
            raise UsageError("Give at least one column by name, as in add(image_id, score=0.3).")
        for name in rows.keys() - self._kinds.keys() - {_INDEX}:
            check_name(name)
        numbers, rows = self._of_pairs(rows)
        try:
            each = values_of(rows, len(ids), self._per_caption)
        except BadPicture as error:
            number, reason = error.args
            raise CaptionDBError(
                f"{self._name}: a picture of image_id {ids[number]!r} cannot be stored: {reason}. "
                "Replace it or leave it out."
            ) from None
        if self._source is not None:
            records = self._source.records(ids)
            each = list(map(self._with_origin, ids, each, records, numbers or repeat(None)))
        keys: Iterable[Any] = zip(ids, numbers, strict=True) if numbers else ids
        return list(map(_Given, keys, each, map(entry_of, ids, each)))

    def _of_pairs(self, rows: dict[str, Any]) -> tuple[list[int], dict[str, Any]]:
        """If they are pairs: the numbers of their captions, and each row as a list of one."""
        if _INDEX not in rows:
            if self._source and self._source.holds_pairs and self._per_caption & rows.keys():
                raise UsageError(
                    f"{self._name}: the source is of pairs, so each row needs the number of its "
                    "caption. Give the dataset include=['caption_index'], and add_batch "
                    "caption_index=batch['caption_index']."
                )
            return [], rows
        if not (self._has_origins and self._per_caption and isinstance(self._sink, Editor)):
            raise UsageError(
                f"{self._name}: caption_index places a row in a per_caption column. That takes one "
                "file, without shard_size, which was begun with source= and per_caption=."
            )
        if others := rows.keys() - self._per_caption - {_INDEX}:
            raise UsageError(
                f"{self._name}: {min(others)} is no per_caption column, so the pairs of an image "
                "would overwrite each other's. List it in per_caption=, or write it from the "
                "reader of records."
            )
        indices = rows[_INDEX].bits.tolist() if isinstance(rows[_INDEX], Array) else rows[_INDEX]
        return [check_int(_INDEX, index, 0) for index in indices], {
            name: [[row] for row in listed(own)] for name, own in rows.items() if name != _INDEX
        }

    def _with_origin(
        self, image_id: ImageId, values: Values, record: SourceRecord, number: int | None
    ) -> Values:
        origin = record.origin
        if self._per_caption:
            origin = replace(origin, rows=self._caption_rows(image_id, values, record, number))
        return Values(values.fields, values.pieces, origin if self._has_origins else None)

    def _caption_rows(
        self, image_id: ImageId, values: Values, record: SourceRecord, number: int | None
    ) -> dict[str, CaptionRows]:
        names = sorted(self._per_caption & {*values.fields, *values.pieces})
        if not names:
            return {}
        may_have_captions = CAPTIONS in self._kinds and CAPTIONS not in values.fields
        captions, numbers = _captions_for(
            record, (may_have_captions and self._stored(image_id)) or values
        )
        if number is not None:
            numbers = [check_int(_INDEX, number, 0, len(captions) - 1)]
        for name in names:
            if (count := len(rows_in(values, name))) != len(numbers):
                raise UsageError(
                    f"{self._name}: the per_caption column {name!r} has {count_text(count, 'row')} "
                    f"for image_id {image_id!r}, which has {count_text(len(numbers), 'caption')}. "
                    "Give a row for each caption, or for a batch of pairs its caption_index."
                )
        rows = CaptionRows(captions_digest(captions), tuple(numbers))
        return dict.fromkeys(names, rows)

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
            if number and entry.extra_types == entries[number - 1].extra_types:
                continue
            for name, kind in self._kinds_of(entry.extra_types).items():
                if kinds.setdefault(name, kind) != kind:
                    raise Refused(
                        f"{self._name}: {name} is of kind {kind} for image_id {entry.image_id!r}, "
                        f"and of kind {kinds[name]} before it. Use one kind throughout."
                    )
        return kinds

    def _without_repeats(
        self, given: list[_Given], names: frozenset[str], may_be_padded: bool
    ) -> tuple[list[_Given], _Given | None]:
        """Those that this writer has not been given yet, and a repeat that has other values.

        Padding ends a loop's last batch, and a model that samples gives it other values.
        """
        new: dict[Any, _Given] = {}
        differing = None
        for one in given:
            if one.key in new:
                digest = hash(new[one.key].entry.record)
            elif one.key in self._added:
                digest = self._added[one.key]
            elif differing is None:
                new[one.key] = one
                continue
            else:
                raise self._duplicate(differing)
            if not may_be_padded or self._columns_of.get(one.key, names) != names:
                raise self._duplicate(one)
            if digest != hash(one.entry.record):
                differing = one
        if differing is not None and self._was_padded and not new:
            raise self._duplicate(differing)
        return list(new.values()), differing

    def _note_padding(self, differing: _Given | None) -> None:
        self._was_padded = differing is not None
        if differing is not None and not self._warned:
            self._warned = True
            logger.warning(
                "{}: image_id {!r} came again at the end of a batch, with other values. It and any "
                "like it are taken for padding, and keep their first values.",
                *(self._name, differing.entry.image_id),
            )

    def _duplicate(self, given: _Given) -> Refused:
        return Refused(
            f"{self._name}: duplicate image_id {given.entry.image_id!r}. Add all of an image's "
            "values at once, and skip what is done with `if image_id not in writer`. To replace "
            "values or add columns, open the file again in mode 'a'. For pairs, give source=, "
            "per_caption= and caption_index=."
        )

    def _hold(self, ids: list[ImageId]) -> list[bool]:
        """Whether the file has a record of each of these."""
        held = list(map(self._added.__contains__, ids))
        if len(self._earlier) and ids:
            keys = key_array(b"".join(map(id_key, ids)), type(ids[0]).__name__)
            at = self._earlier.searchsorted(keys).clip(max=len(self._earlier) - 1)
            held = ((self._earlier[at] == keys) | held).tolist()
        return held

    def _stored(self, image_id: ImageId) -> Values | None:
        """What the file has for an id. None if that is nothing, or lies in this run's shards."""
        if isinstance(self._sink, Editor) and self._sink.position_of(image_id) is not None:
            old = self._sink.find(image_id)
            return columns.load(old.captions, self._sink.image_bytes(old), old.extra)
        shards = self._earlier_shards
        if shards is None or (position := shards.position_of(image_id)) is None:
            return None
        ((header, payload, fields),) = shards.read_full([position])
        return columns.load(header.captions, payload.data, fields)

    def _changes(self, given: list[_Given]) -> tuple[list[Entry], dict[ImageId, Values]]:
        """The records to append, and then the values that records are to have from now on."""
        held = self._hold(ids := [one.entry.image_id for one in given])
        if not any(held) and len(set(ids)) == len(ids):
            return [one.entry for one in given], {}
        new: dict[ImageId, _Given] = {}
        replacing: dict[ImageId, Values] = {}
        for one, is_held in zip(given, held, strict=True):
            image_id = one.entry.image_id
            if not is_held and image_id not in new:
                new[image_id] = one
                continue
            old = replacing.get(image_id) or self._stored(image_id) or new[image_id].values
            if (
                old.origin
                and one.values.origin
                and not is_same_record(old.origin, one.values.origin)
            ):
                raise foreign(self._name, "the source", image_id)
            both = combined(old, one.values)
            if entry_of(image_id, both).record == entry_of(image_id, old).record:
                continue
            if not isinstance(self._sink, Editor):
                raise Refused(
                    f"{self._name} has other values or columns for image_id {image_id!r}, and "
                    "shards never change. Leave out the ids that are `in` the writer, or write "
                    "the new values to another file."
                )
            replacing[image_id] = both
        return [one.entry for one in new.values()], replacing

    def _replace(self, image_id: ImageId, values: Values) -> None:
        assert isinstance(self._sink, Editor)
        old = self._sink.find(image_id)
        entry = entry_of(image_id, values)
        texts = pickles.load(entry.record)[1]
        self._sink.update(old, texts, values.fields, entry.image)
        self._sink.count_types(columns.types_in(old.captions), columns.types_in(texts))


def _captions_for(record: SourceRecord, values: Values) -> tuple[list[str], Sequence[int]]:
    """The captions that rows belong to, and the numbers of those that are due to have one."""
    own = values.fields.get(CAPTIONS)
    return (record.captions, record.shown) if own is None else (own, range(len(own)))


def columns_beside(dataset: AnyPath, shard_size: int | None) -> AnyPath:
    """`train.columns.lmdb` for `train.lmdb`, and `train.columns` for a folder of shards."""
    if shard_size is None and dataset.name.endswith(".lmdb"):
        return dataset.parent / f"{dataset.name.removesuffix('.lmdb')}.columns.lmdb"
    return dataset.with_ending(".columns" if shard_size else ".columns.lmdb")
