"""New files from the stored bytes of old ones. No image is decoded."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from captiondb.images.encoded import Encoded
from captiondb.packing.report import list_path
from captiondb.parallel import map_in_order
from captiondb.selection import Selection
from captiondb.store.base import Record, Store
from captiondb.store.builder import Builder
from captiondb.store.entry import Entry, plain_entry
from captiondb.store.opening import PathLike
from captiondb.text import progress_bar

_RUN = 32  # records


@contextmanager
def building(output: PathLike, stores: list[Store], overwrite: bool) -> Iterator[Builder]:
    """A file with the stores' metadata and, if they agree, their settings."""
    infos = [store.info() for store in stores]
    settings, metadata = ([info[part] for info in infos] for part in ("settings", "metadata"))
    builder = Builder(
        output,
        replace=overwrite,
        settings=settings[0] if _all_equal(settings) else {},
        metadata=metadata[0] if _all_equal(metadata) else {"merged": metadata},
    )
    try:
        yield builder
        builder.finish()
        for kind in ("skipped", "unlisted"):  # These were of the dataset that it replaced.
            list_path(builder.name, kind).unlink(missing_ok=True)
    finally:
        builder.discard()


def _all_equal(values: list[Any]) -> bool:
    return all(value == values[0] for value in values)


def stored(selection: Selection) -> Iterator[tuple[Record, Encoded]]:
    """Each record with its image's bytes, read ahead on a thread."""
    runs = map_in_order(partial(_read, selection.store), selection.runs(_RUN), 1, 2)
    with closing(runs), progress_bar("Copying", selection.count) as bar:
        for run in runs:
            yield from run
            bar.update(len(run))


def _read(store: Store, positions: list[int]) -> list[tuple[Record, Encoded]]:
    heads = store.heads(positions)
    images = map(Encoded, [head.form for head in heads], store.images(heads).views())
    return list(zip(store.records(positions), images, strict=True))


def entry_of(record: Record, image: Encoded) -> Entry:
    return plain_entry(record.image_id, image, record.captions, record.extra)


def copy_into(builder: Builder, selection: Selection) -> None:
    for record, image in stored(selection):
        builder.append(entry_of(record, image))


def summary(builder: Builder) -> dict[str, Any]:
    """Of a finished file."""
    return {
        "output": builder.name,
        "count": len(builder),
        "size": Path(builder.name).stat().st_size,
        "fingerprint": builder.header.fingerprint,
    }
