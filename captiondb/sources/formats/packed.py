"""A packed dataset as a source: captiondb's file or shards, or VirTex's file."""

from collections.abc import Iterator

from captiondb.fs.path import AnyPath
from captiondb.runtime.messages import logger
from captiondb.sampling.joined import columns_of
from captiondb.sampling.overrides import Overridden
from captiondb.sampling.selection import Everything, HasSelection, Selection
from captiondb.sources.base import Item, Skip, Source, SourceOptions
from captiondb.sources.finding.folders import is_there
from captiondb.sources.inputs import InputFiles, InputFormat
from captiondb.sources.splits import SplitFilter, require_named
from captiondb.sources.text_file import TextFile
from captiondb.store.base import DamagedRecord, Store
from captiondb.store.columns import JSON
from captiondb.store.format import without_steps
from captiondb.store.manifest import MANIFEST, SHARD_NAME, is_manifest
from captiondb.store.read.opening import open_store
from captiondb.store.tree import is_lmdb

RUN = 256  # records that are asked for together
DAMAGED = "damaged record"  # starts the reason of a skip


def read_selection(
    selection: Selection, options: SourceOptions, *, with_images: bool = True
) -> Source:
    store, split = selection.store, options.split
    info = store.info()
    if stored := [name for name, column in columns_of(store).items() if column.kind != JSON]:
        logger.warning(
            "Joined arrays and pictures are left out ({}). Their files still join by id.",
            ", ".join(stored),
        )
    by_split = split is not None and "split" in info["extra_fields"]
    if not by_split:
        require_named(store.name, split)
    items = items_of(selection, SplitFilter(store.name, split) if by_split else None, with_images)
    count = None if by_split else selection.count
    # How the whole was chosen would misdescribe a part of it.
    metadata = info["metadata"] if count == store.count else without_steps(info["metadata"])
    return Source(store.name, info["format"], items, count, metadata)


def to_send(reader: HasSelection) -> HasSelection | Selection:
    """For another machine. The reader itself goes only if its subclass changes the items."""
    selection = reader.__captiondb_selection__()
    return reader if isinstance(selection, Overridden) else selection


def received(sent: HasSelection | Selection) -> Selection:
    return sent if isinstance(sent, Selection) else sent.__captiondb_selection__()


def items_of(
    selection: Selection, splits: SplitFilter | None, with_images: bool
) -> Iterator[Item | Skip]:
    store = selection.store
    if with_images:
        items = (_item(store, position, splits, True) for position in store.prefetched(selection))
    else:
        runs = store.scan(lambda run: _captions(store, run, splits), selection, size=RUN)
        items = (item for run in runs for item in run)
    yield from (item for item in items if item is not None)
    if splits:
        splits.finish()


def _item(
    store: Store, position: int, splits: SplitFilter | None, with_image: bool
) -> Item | Skip | None:
    """None for a record of another split."""
    where, image_id = f"{store.name}, record {position}", None
    try:
        header = store.header(position)
        image_id, extra = header.image_id, store.extra(header)
        if splits and not splits.keeps(extra.get("split")):
            return None
        return Item(
            image_id, store.image(header) if with_image else None, header.captions, extra, where
        )
    except DamagedRecord as error:
        return Skip(image_id, where, f"{DAMAGED}: {error.reason}")


def _captions(
    store: Store, positions: list[int], splits: SplitFilter | None
) -> list[Item | Skip | None]:
    try:
        records = store.records(positions)
    except DamagedRecord:
        return [_item(store, position, splits, False) for position in positions]
    return [
        Item(one.image_id, None, one.captions, one.extra, f"{store.name}, record {position}")
        for position, one in zip(positions, records, strict=True)
        if not splits or splits.keeps(one.extra.get("split"))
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
        _open(folder, options)  # which says what they lack
    return False


def _open(path: AnyPath, options: SourceOptions) -> Store:
    return open_store(path.full_name, options.storage_options)


def _claims(inputs: InputFiles) -> bool:
    if inputs.has_suffix(".lmdb", ".mdb"):
        return True
    start = inputs.text.first_bytes
    return is_lmdb(start) or (inputs.paths[0].name == MANIFEST and is_manifest(start))


def everything(inputs: InputFiles) -> Selection:
    path = inputs.paths[0]
    return Everything(_open(path.parent if path.name == MANIFEST else path, inputs.options))


def _read(inputs: InputFiles) -> Source:
    return read_selection(everything(inputs), inputs.options, with_images=inputs.with_images)


FORMAT = InputFormat(("captiondb", "virtex"), _read, claims=_claims)
