"""Column files in `subset` and `merge`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial, reduce
from typing import Any

from captiondb.columns.format import entry_of, has_origins, kinds_of, load, per_caption_of
from captiondb.columns.joined import columns_of
from captiondb.columns.origins import CopiedSource
from captiondb.columns.reading import ColumnRecords
from captiondb.columns.values import combined
from captiondb.columns.writer import ColumnWriter, columns_beside
from captiondb.errors import CaptionDBError
from captiondb.fs.resolve import as_path
from captiondb.sampling.selection import Selection
from captiondb.store.base import ImageId, Store
from captiondb.store.format import JSON, PICTURE
from captiondb.store.write.entry import Entry

_RUN = 32  # records


@contextmanager
def copying_arrays(
    selection: Selection, output: str, overwrite: bool, shard_size: int | None
) -> Iterator[str | None]:
    """The joined arrays and pictures go to a file beside `output`, which appears after it does.

    It gives that file's name, or None if there are none.
    """
    store = selection.store
    columns = {name: one for name, one in columns_of(store).items() if one.kind != JSON}
    if not columns:
        yield None
        return
    path = columns_beside(as_path(output), shard_size)
    with ColumnWriter(
        path.full_name,
        "w" if overwrite else "x",
        source=CopiedSource(selection),
        per_caption=[name for name, one in columns.items() if one.per_caption],
        shard_size=shard_size,
    ) as writer:
        runs = store.scan(partial(_stored_values, store), selection, size=_RUN, threads=1)
        with closing(runs):
            for ids, values in runs:
                writer.add_batch(ids, **values)
        yield str(path)


def _stored_values(store: Store, positions: list[int]) -> tuple[list[ImageId], dict[str, Any]]:
    records, values = ColumnRecords(store, store.headers(positions, images=False)), {}
    for name, column in records.columns.items():
        if column.kind != JSON:
            read = records.picture if column.kind == PICTURE else records.arrays
            values[name] = [read(name, number) for number in range(len(positions))]
    return [header.image_id for header in records.headers], values


def merged_entry(records: list[tuple[Store, int]]) -> Entry:
    """Of one id in several column files, whose last wins. The others fill in rows that it lacks."""
    parts = []
    for store, position in records:
        ((header, payload, fields),) = store.read_full([position])
        parts.append(load(header.captions, payload.data, fields))
    return entry_of(header.image_id, reduce(combined, parts))


def check_mergeable(stores: list[Store], on_clash: str) -> None:
    """Column files merge only as the parts of the same columns."""
    if not (files := [store for store in stores if store.holds_columns]):
        return
    if images := [store for store in stores if not store.holds_columns]:
        raise CaptionDBError(
            f"{files[0].name} is a column file and {images[0].name} is a dataset of images, which "
            "do not merge. To copy values into a dataset, use `captiondb subset --join`."
        )
    if on_clash == "renumber":
        raise CaptionDBError(
            f"{files[0].name} is a column file, and renumbering would part it from its dataset. "
            "Use --on-clash first or last."
        )
    filled = [store for store in files if store.count]
    for store in files:
        if per_caption_of(store) != per_caption_of(files[0]):
            raise _other_columns(files[0], store)
        if has_origins(store) != has_origins(files[0]):
            raise CaptionDBError(
                f"Of {files[0].name} and {store.name}, only one was written with source=, so they "
                "do not merge. Keep them apart: a reader can join both."
            )
        if store.count and _kinds(store) != _kinds(filled[0]):
            raise _other_columns(filled[0], store)


def _kinds(store: Store) -> dict[str, set[str]]:
    per_caption = per_caption_of(store)
    return {name: kinds_of(own, name in per_caption) for name, own in store.field_counts.items()}


def _other_columns(one: Store, other: Store) -> CaptionDBError:
    return CaptionDBError(
        f"{one.name} and {other.name} hold different columns, and only the parts of the same "
        "ones merge. Keep them apart: a reader can join both."
    )
