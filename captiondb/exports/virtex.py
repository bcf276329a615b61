"""VirTex's LMDB: keys `b"0"`, `b"1"`, ..., each a pickled `(image_id, RGB array, captions)`."""

import os
import pickle

import lmdb

from captiondb.exports.destination import Destination
from captiondb.exports.records import ExportRow, Records
from captiondb.images.encoded import Pixels
from captiondb.runtime.messages import logger
from captiondb.store.write.limits import WriteLimit

COMMIT_BYTES = 64 << 20
_PROTOCOL = 3  # It has no frames, so pickles can be joined.


def write(records: Records, destination: Destination) -> str:
    with destination.file() as path:
        # lib_version 0 is the format that older LMDB bindings open.
        with lmdb.open(str(path), subdir=False, lock=False, lib_version=0) as environment:
            pairs = ((b"%d" % row.number, _pickled(row)) for row in records.arrays())
            for group in WriteLimit(COMMIT_BYTES).groups(pairs, lambda pair: len(pair[1])):
                _commit(environment, list(group))
            length = _used(environment)
        os.truncate(path, length)  # LMDB may leave its last, free pages unwritten.
    if fields := records.info["extra_fields"]:
        logger.warning("VirTex's format has no place for the extra fields: {}.", ", ".join(fields))
    return destination.name


def _used(environment: lmdb.Environment) -> int:
    return int((environment.info()["last_pgno"] + 1) * environment.stat()["psize"])


def _commit(environment: lmdb.Environment, batch: list[tuple[bytes, bytes]]) -> None:
    size = sum(len(value) for _, value in batch)
    # The map grows as needed: a huge one fails under ulimit.
    space = size + (4 * len(batch) + 256) * environment.stat()["psize"]
    environment.set_mapsize(_used(environment) + space)
    with environment.begin(write=True) as transaction:
        for key, value in batch:
            transaction.put(key, value)


def _pickled(row: ExportRow[Pixels]) -> bytes:
    """NumPy 2 names a module that VirTex's NumPy lacks. Every version reads the older name."""
    image_id, pixels, captions = (
        pickle.dumps(value, _PROTOCOL)[2:-1] for value in (row.image_id, row.image, row.captions)
    )
    if pixels.startswith(b"cnumpy._core."):
        pixels = pixels.replace(b"_core", b"core", 1)
    start = pickle.PROTO + bytes([_PROTOCOL])
    return b"".join([start, image_id, pixels, captions, pickle.TUPLE3, pickle.STOP])
