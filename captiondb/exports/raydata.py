"""A reader's records as a Ray Dataset."""

import json
import math
import os
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from captiondb.images.decode import decode
from captiondb.packing.ray.cluster import LOCAL, start
from captiondb.packing.ray.workers import WorkerEnvironment, pickled
from captiondb.runtime.arguments import check_flag
from captiondb.runtime.environment import require
from captiondb.sampling.selection import HasSelection, Selection
from captiondb.sources.formats.packed import received, to_send
from captiondb.sources.formats.ray_dataset import STORED, carried

_BATCH = 32  # records that are decoded together
_TASK = 1024  # records
_MOST_TASKS = 50_000  # Ray makes them all beforehand.


def to_ray(reader: HasSelection, *, stored: bool = False) -> Any:
    """Return a lazy Ray Dataset of the reader's records, in the order of `records()`.

    Its columns are `image_id`, `image` (an RGB array), `captions`, and `extra` as JSON text. If Ray
    is not running, this joins the cluster at `RAY_ADDRESS`, or else starts one on loopback.

    Args:
        reader: An `LmdbReader`, or a view of one.
        stored: Add a column of that name with the stored images, which `pack` keeps as they are.
    """
    if not isinstance(reader, HasSelection):
        raise TypeError(f"reader must be an LmdbReader, not {reader!r:.80}")
    check_flag("stored", stored)
    ray, data, count = (
        require("ray", "ray"),
        require("ray.data", "ray"),
        reader.__captiondb_selection__().count,
    )
    origin = pickled(to_send(reader))
    if not ray.is_initialized():
        start(ray, os.environ.get("RAY_ADDRESS") or LOCAL)
    cores = int(ray.cluster_resources().get("CPU", 1))
    tasks = max(min(2 * cores, math.ceil(count / _BATCH)), math.ceil(count / _TASK), 1)
    rows = data.range(count, override_num_blocks=min(tasks, _MOST_TASKS))
    rows.context.execution_options.preserve_order = True
    environment = WorkerEnvironment()

    # A closure, since Ray may log a step's arguments.
    def read_captiondb(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with environment.entered():
            value = pickle.loads(origin)
        selection = received(value)
        for at in range(0, len(batch["id"]), _BATCH):
            with environment.entered():
                columns = _columns(selection, batch["id"][at : at + _BATCH], stored)
            yield columns

    return rows.map_batches(read_captiondb, batch_size=None)


def _columns(selection: Selection, rows: Any, stored: bool) -> dict[str, Any]:
    store, records = selection.store, []
    for header, image, fields in store.read_full(selection.pick(np.array(rows)).positions.tolist()):
        with store.decoding(header):
            pixels = decode(image)
        # As a struct, each record would get the others' fields, and numbers would change type.
        extra = json.dumps(fields)
        record = {"image_id": header.image_id, "image": pixels, "captions": header.captions}
        more = {STORED: carried(image, pixels, header.captions, fields)} if stored else {}
        records.append(record | {"extra": extra} | more)
    return {name: [record[name] for record in records] for name in records[0]}
