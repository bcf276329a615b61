"""New datasets from the stored bytes of old ones. No image is decoded."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from captiondb.columns.format import copied_entry
from captiondb.fs.resolve import as_path
from captiondb.packing.report import SkipList
from captiondb.runtime.environment import without_collections
from captiondb.runtime.messages import progress_bar
from captiondb.sampling.selection import Selection
from captiondb.sampling.wrapping import per_caption_fields
from captiondb.store.base import Record, Store, record_of
from captiondb.store.caption_fields import with_row_names
from captiondb.store.format import SubsetStep, with_step, without_steps
from captiondb.store.write.entry import Entry
from captiondb.store.write.outputs import Sink, open_output

_RUN_BYTES = 4 << 20
_LONGEST_RUN, _REMOTE_RUN = 128, 256  # records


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


def read_entries(
    store: Store, positions: list[int], revise: Callable[[int, Record], None] | None = None
) -> list[Entry]:
    """These records, ready to be written. `revise` may change each, and is told its position."""
    names, entries = per_caption_fields(store), []
    with without_collections():
        for header, image, extra in store.read_full(positions):
            record = record_of(header, with_row_names(extra, names))
            if revise:
                revise(header.position, record)
            parts = record.image_id, image, record.captions, record.extra
            entries.append(copied_entry(*parts, header.location.image_digest))
    return entries


def copy_into(
    builder: Sink,
    selection: Selection,
    read: Callable[[Store, list[int]], list[Entry]] = read_entries,
) -> None:
    """Add records whose ids the builder lacks. A thread reads a run while the last is written."""
    store = selection.store
    size = _REMOTE_RUN if store.is_remote else min(store.records_in(_RUN_BYTES), _LONGEST_RUN)
    runs = store.scan(partial(read, store), selection, size=size, threads=1)
    with closing(runs), progress_bar("Copying", selection.count) as bar:
        for run in runs:
            if store.has_id_index:
                builder.extend(run)
            else:  # Nothing makes the ids of VirTex's files unique, or of one type.
                for entry in run:
                    builder.append(entry)
            bar.update(len(run))


def summary(builder: Sink) -> dict[str, Any]:
    """Of a finished dataset."""
    return {
        "output": builder.name,
        "count": len(builder),
        "size": builder.size,
        "fingerprint": builder.fingerprint,
    }
