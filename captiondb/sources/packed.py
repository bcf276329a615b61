"""A packed file as a source: captiondb's own, or VirTex's."""

from collections.abc import Iterator
from itertools import chain

from captiondb.selection import Everything, Selection
from captiondb.sources.base import Item, Skip, Source, SourceOptions
from captiondb.sources.given import Format, Given
from captiondb.sources.splits import SplitFilter, names_split, refuse
from captiondb.store.base import DamagedRecord
from captiondb.store.handle import is_lmdb
from captiondb.store.opening import open_store


def read_selection(
    selection: Selection, options: SourceOptions, *, with_images: bool = True
) -> Source:
    store, split = selection.store, options.split
    info = store.info()
    by_split = split is not None and "split" in info["extra_fields"]
    if split and not by_split and not names_split(store.name, split):
        refuse(store.name, split, ())
    items = _items(selection, SplitFilter(store.name, split) if by_split else None, with_images)
    count = None if by_split else selection.count
    return Source(store.name, info["format"], items, count, info["metadata"])


def _items(
    selection: Selection, splits: SplitFilter | None, with_images: bool
) -> Iterator[Item | Skip]:
    store = selection.store
    for position in chain.from_iterable(selection.runs(1024)):
        where, image_id = f"{store.name}, record {position}", None
        try:
            head = store.head(position)
            image_id, extra = head.image_id, store.extra(head)
            if splits and not splits.keeps(extra.get("split")):
                continue
            image = store.image(head) if with_images else None
        except DamagedRecord as error:
            yield Skip(image_id, where, f"damaged record: {error.reason}")
        else:
            yield Item(image_id, image, head.captions, extra, where)
    if splits:
        splits.finish()


def _claims(given: Given) -> bool:
    return given.has_suffix(".lmdb", ".mdb") or is_lmdb(given.text.first_bytes)


def _read(given: Given) -> Source:
    everything = Everything(open_store(str(given.files[0])))
    return read_selection(everything, given.options, with_images=given.with_images)


FORMAT = Format(_claims, _read)
