"""New datasets from the stored bytes of old ones. No image is decoded."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from captiondb.columns.format import copied_entry
from captiondb.fs.resolve import as_path
from captiondb.images.encoded import Encoded
from captiondb.packing.report import SkipList
from captiondb.runtime.messages import progress_bar
from captiondb.sampling.selection import Selection
from captiondb.sampling.wrapping import per_caption_fields
from captiondb.store.base import Record, Store, Value, record_of
from captiondb.store.caption_fields import with_row_names
from captiondb.store.format import SubsetStep, with_step, without_steps
from captiondb.store.write.entry import Entry
from captiondb.store.write.outputs import Sink, open_output

_RUN, _REMOTE_RUN = 32, 256  # records


@dataclass(frozen=True)
class Target:
    """Where a new dataset goes. With `shard_size`, that is a folder."""

    output: str
    overwrite: bool = False
    shard_size: int | None = None


@contextmanager
def building(target: Target, stores: list[Store], step: SubsetStep | None = None) -> Iterator[Sink]:
    """A dataset with the stores' metadata and `step`, and their settings if they agree."""
    infos = [store.info() for store in stores]
    settings, metadata = ([info[part] for info in infos] for part in ("settings", "metadata"))
    if step is not None:
        metadata = [with_step(one, step) for one in metadata]
    elif not _all_equal(metadata):  # Subsets of one dataset still share the rest of its metadata.
        metadata = [without_steps(one) for one in metadata]
        shared = [{name: one[name] for name in one if name != "split"} for one in metadata]
        if _all_equal(shared) and not _all_equal(metadata):  # So do its splits.
            metadata = shared
    builder = open_output(
        target.output,
        replace=target.overwrite,
        settings=settings[0] if _all_equal(settings) else {},
        metadata=metadata[0] if _all_equal(metadata) else {"merged": metadata},
        shard_size=target.shard_size,
    )
    try:
        yield builder
        builder.finish()
        for kind in ("skipped", "unlisted"):  # These were of the dataset that it replaced.
            with closing(SkipList(as_path(target.output), kind)) as empty:
                empty.publish()
    finally:
        builder.discard()


def _all_equal(values: list[Any]) -> bool:
    return all(value == values[0] for value in values)


class StoredImage(NamedTuple):
    """An image's bytes, with their digest if that is known, so that they are hashed only once."""

    encoded: Encoded
    digest: int | None


def stored(selection: Selection) -> Iterator[tuple[Record, StoredImage]]:
    """Each record with its image's bytes, read ahead on a thread."""
    return _read_ahead(selection, read_stored)


def entries(selection: Selection) -> Iterator[Entry]:
    """Each record as it is, made ready on a thread while the caller writes those before it."""
    return _read_ahead(selection, read_entries)


def _read_ahead(
    selection: Selection, read: Callable[[Store, list[int]], list[Value]]
) -> Iterator[Value]:
    store = selection.store
    size = _REMOTE_RUN if store.is_remote else _RUN
    runs = store.scan(partial(read, store), selection, size=size, threads=1)
    with closing(runs), progress_bar("Copying", selection.count) as bar:
        for run in runs:
            yield from run
            bar.update(len(run))


def read_stored(store: Store, positions: list[int]) -> list[tuple[Record, StoredImage]]:
    names = per_caption_fields(store)
    return [
        (
            record_of(header, with_row_names(extra, names)),
            StoredImage(image, header.location.image_digest),
        )
        for header, image, extra in store.read_full(positions)
    ]


def read_entries(store: Store, positions: list[int]) -> list[Entry]:
    return [entry_of(record, image) for record, image in read_stored(store, positions)]


def entry_of(record: Record, image: StoredImage) -> Entry:
    return copied_entry(record.image_id, image.encoded, record.captions, record.extra, image.digest)


def copy_into(builder: Sink, selection: Selection) -> None:
    for entry in entries(selection):
        builder.append(entry)


def summary(builder: Sink) -> dict[str, Any]:
    """Of a finished dataset."""
    return {
        "output": builder.name,
        "count": len(builder),
        "size": builder.size,
        "fingerprint": builder.fingerprint,
    }
