"""A packed file as a source: captiondb's own, or VirTex's."""

from collections.abc import Iterator

from captiondb.sources.base import Item, Skip, Source
from captiondb.sources.given import Format, Given
from captiondb.sources.splits import SplitFilter, names_split, refuse
from captiondb.store.base import DamagedRecord, Store
from captiondb.store.opening import open_store

_LMDB_MAGIC = bytes.fromhex("dec0efbe")


def _items(store: Store, given: Given, by_split: bool) -> Iterator[Item | Skip]:
    splits = SplitFilter(store.name, given.options.split)
    for position in range(store.count):
        where, image_id = f"{store.name}, record {position}", None
        try:
            head = store.heads([position])[0]
            image_id, extra = head.image_id, store.extra(position)
            if by_split and not splits.keeps(extra.get("split")):
                continue
            image = store.image(head) if given.with_images else None
        except DamagedRecord as error:
            yield Skip(image_id, where, f"damaged record: {error.reason}")
        else:
            yield Item(image_id, image, head.captions, extra, where)
    splits.finish()


def _claims(given: Given) -> bool:
    return given.has_suffix(".lmdb", ".mdb") or _LMDB_MAGIC in given.text.first_bytes[:32]


def _read(given: Given) -> Source:
    store, split = open_store(str(given.files[0])), given.options.split
    info = store.info()
    by_split = split is not None and "split" in info["extra_fields"]
    if split and not by_split and not names_split(given.name, split):
        refuse(given.name, split, ())
    count = None if by_split else store.count
    return Source(
        given.name, info["format"], _items(store, given, by_split), count, info["metadata"]
    )


FORMAT = Format(_claims, _read)
