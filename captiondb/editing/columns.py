"""Column files in `subset` and `merge`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from captiondb.editing.copying import Target
from captiondb.errors import CaptionDBError
from captiondb.fs.resolve import as_path
from captiondb.sampling.column_values import ColumnRecords
from captiondb.sampling.joined import columns_of
from captiondb.sampling.selection import Selection
from captiondb.store.base import ImageId, Store
from captiondb.store.columns import JSON, PICTURE, kinds_of, per_caption_of
from captiondb.store.write.column_writer import ColumnWriter, columns_beside

_RUN = 32  # records


@contextmanager
def copying_arrays(selection: Selection, target: Target) -> Iterator[str | None]:
    """The joined arrays and pictures go to a file beside the target, which appears after it does.

    It gives that file's name, or None if there are none.
    """
    store = selection.store
    columns = {name: one for name, one in columns_of(store).items() if one.kind != JSON}
    if not columns:
        yield None
        return
    path = columns_beside(as_path(target.output), target.shard_size)
    with ColumnWriter(
        path.full_name,
        "w" if target.overwrite else "x",
        per_caption=[name for name, one in columns.items() if one.per_caption],
        shard_size=target.shard_size,
    ) as writer:
        runs = store.scan(partial(_stored_values, store), selection, size=_RUN, threads=1)
        with closing(runs):
            for run in runs:
                for image_id, values in run:
                    writer.add(image_id, **values)
        yield str(path)


def _stored_values(store: Store, positions: list[int]) -> list[tuple[ImageId, dict[str, Any]]]:
    records = ColumnRecords(store, store.headers(positions, images=False))
    found = []
    for number, header in enumerate(records.headers):
        values: dict[str, Any] = {}
        for name, column in records.columns.items():
            if column.kind == PICTURE:
                values[name] = records.picture(name, number)
            elif column.kind != JSON:
                values[name] = records.arrays(name, number)
        found.append((header.image_id, values))
    return found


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
