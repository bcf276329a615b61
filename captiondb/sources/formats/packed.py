"""A packed dataset as a source: captiondb's file or shards, or VirTex's file."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from captiondb.columns.joined import columns_of
from captiondb.fs.path import AnyPath
from captiondb.runtime.messages import logger
from captiondb.sampling.overrides import Overridden
from captiondb.sampling.selection import Everything, HasSelection, Selection
from captiondb.sampling.wrapping import per_caption_fields
from captiondb.sources import splits
from captiondb.sources.base import ALL, Item, Skip, SourceOptions
from captiondb.sources.finder import is_there
from captiondb.sources.spec import InputFiles, InputFormat, Source, SourceSpec, Table
from captiondb.sources.splits import SplitColumns, SplitFilter
from captiondb.sources.text import TextFile
from captiondb.store.base import DamagedRecord, Store
from captiondb.store.caption_fields import with_row_names
from captiondb.store.format import JSON, without_steps
from captiondb.store.manifest import MANIFEST, SHARD_NAME, is_manifest
from captiondb.store.read.opening import open_store
from captiondb.store.tree import is_lmdb

RUN = 256  # records that are asked for together
DAMAGED = "damaged record"  # starts the reason of a skip

_split_of = SplitColumns().label


def table_of(origin: HasSelection | Selection, options: SourceOptions) -> Table:
    """A packed dataset is one dataset, whatever its fields say, unless --split asks for a part."""
    selection = received(origin)
    store, info = selection.store, selection.store.info()
    if stored := [name for name, column in columns_of(store).items() if column.kind != JSON]:
        logger.warning(
            "Joined arrays and pictures are left out ({}). Their files still join by id.",
            ", ".join(stored),
        )
    is_asked = options.split not in (None, ALL)
    by_split = is_asked and any(map(splits.may_mark_splits, info["extra_fields"]))
    if not by_split:
        split_filter = SplitFilter(store.name, options.split)
        split_filter.select({None: selection.count})
        split_filter.finish()
    count = None if by_split else selection.count
    # How the whole was chosen would misdescribe a part of it.
    metadata = info["metadata"] if count == store.count else without_steps(info["metadata"])
    return Table(
        info["format"],
        count=count,
        metadata=metadata,
        image_settings=info["settings"],
        filtered=not by_split,
        read=partial(read, selection),
        origin=origin,
    )


def read(selection: Selection, spec: SourceSpec, split_filter: SplitFilter) -> Source:
    table = spec.tables[0]
    items = _items(selection, None if table.filtered else split_filter, spec.with_images)
    return Source(spec, items, table.count)


def to_send(reader: HasSelection | Selection) -> HasSelection | Selection:
    """For another machine. The reader itself goes only if its subclass changes the items."""
    selection = received(reader)
    return reader if isinstance(selection, Overridden) else selection


def received(sent: HasSelection | Selection) -> Selection:
    return sent if isinstance(sent, Selection) else sent.__captiondb_selection__()


def _items(
    selection: Selection, split_filter: SplitFilter | None, with_images: bool
) -> Iterator[Item | Skip]:
    store = selection.store
    if with_images:
        items = (
            _item(store, position, split_filter, True) for position in store.prefetched(selection)
        )
    else:
        runs = store.scan(lambda run: _captions(store, run, split_filter), selection, size=RUN)
        items = (item for run in runs for item in run)
    yield from (item for item in items if item is not None)


def _item(
    store: Store, position: int, split_filter: SplitFilter | None, with_image: bool
) -> Item | Skip | None:
    """None for a record of another split."""
    where, image_id = f"{store.name}, record {position}", None
    try:
        header = store.header(position)
        image_id, extra = (
            header.image_id,
            with_row_names(store.extra(header), per_caption_fields(store)),
        )
        if split_filter and not split_filter.keeps(_split_of(extra)):
            return None
        return Item(
            image_id, store.image(header) if with_image else None, header.captions, extra, where
        )
    except DamagedRecord as error:
        return Skip(image_id, where, f"{DAMAGED}: {error.reason}")


def _captions(
    store: Store, positions: list[int], split_filter: SplitFilter | None
) -> list[Item | Skip | None]:
    try:
        records = store.records(positions)
    except DamagedRecord:
        return [_item(store, position, split_filter, False) for position in positions]
    return [
        Item(one.image_id, None, one.captions, one.extra, f"{store.name}, record {position}")
        for position, one in zip(positions, records, strict=True)
        if not split_filter or split_filter.keeps(_split_of(one.extra))
    ]


def holds_shards(folder: AnyPath, options: SourceOptions) -> bool:
    if not folder.can_list():
        entries = {MANIFEST: False} if is_there(folder / MANIFEST) is True else {}
    else:
        entries = folder.listdir()
    manifest = TextFile(folder / MANIFEST, options)
    if entries.get(MANIFEST) is False and is_manifest(manifest.first_bytes):
        return True
    if any(map(SHARD_NAME.fullmatch, entries)):
        _store(folder, options)  # which says what they lack
    return False


def _store(path: AnyPath, options: SourceOptions) -> Store:
    return open_store(path.full_name, options.storage_options)


def _claims(inputs: InputFiles) -> bool:
    if inputs.has_suffix(".lmdb", ".mdb"):
        return True
    start = inputs.text.first_bytes
    return is_lmdb(start) or (inputs.paths[0].name == MANIFEST and is_manifest(start))


def _open(inputs: InputFiles) -> list[Table]:
    path = inputs.paths[0]
    store = _store(path.parent if path.name == MANIFEST else path, inputs.options)
    return [replace(table_of(Everything(store), inputs.options), files=[path])]


FORMAT = InputFormat(("captiondb", "virtex"), _open, claims=_claims)
