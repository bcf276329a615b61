"""Changes bytes of LMDB's tree, and edits the file in a process of its own each time.

python -m tests.store.write.damage FOLDER ROUNDS
"""

import json
import os
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import captiondb
from captiondb import CaptionDBError, LmdbReader, LmdbWriter
from captiondb.store.tree import BRANCH, LEAF, PAGE

COUNT, SIZE = 400, 4096
PIXELS = np.zeros((30, 30, 3), np.uint8)


def edit(path):
    """Whether it was refused. It fails if a record that it left alone is then wrong."""
    try:
        with LmdbWriter(path, "a") as writer:
            for image_id in range(0, 100, 3):
                writer.update(image_id, captions=["new " * image_id])
            writer.update(7, image=PIXELS, extra={"big": "x" * 5000})
            for image_id in range(200, COUNT):
                writer.remove(image_id)
            writer.flush()
            writer.add(COUNT, PIXELS, ["added"])
    except CaptionDBError:
        return True
    for record in LmdbReader(path, shuffle=False).select([101, 103]).records():
        assert record.captions == [f"caption {record.image_id}"]
    return False


def damaged(content, pages, rng):
    data, page = bytearray(content), rng.choice(pages)
    at = rng.choice([rng.randrange(16), rng.randrange(160), SIZE - rng.randrange(300)])
    at += page * SIZE
    size = rng.choice([1, 1, 1, 2, 8])
    data[at : at + size] = rng.choice([bytes(size), b"\xff" * size, rng.randbytes(size)])
    return data


def main(folder, rounds):
    path = Path(folder) / "a.lmdb"
    records = [(i, PIXELS, [f"caption {i}"], {"n": i}) for i in range(COUNT)]
    captiondb.pack(records, path, codec="raw", overwrite=True, workers=0)
    content, outcomes, failures = path.read_bytes(), Counter(), []
    flags = [PAGE.unpack_from(content, at)[1] for at in range(0, len(content), SIZE)]
    pages = [0, 1, 50] * 2 + [number for number, kind in enumerate(flags) if kind == LEAF]
    pages += [number for number, kind in enumerate(flags) if kind == BRANCH] * 3
    assert not edit(path)
    for seed in range(int(rounds)):
        path.unlink()
        path.write_bytes(damaged(content, pages, random.Random(seed)))
        if not (child := os.fork()):
            os._exit(10 + edit_and_explain(path))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcomes[{10: "edited", 11: "refused"}.get(status, "wrong")] += 1
        if status not in (10, 11):
            failures.append((seed, status))
    print(json.dumps({**outcomes, "failures": failures}))


def edit_and_explain(path):
    try:
        return edit(path)
    except CaptionDBError:  # The edit went well, and the damage is in a record that it never read.
        return False


if __name__ == "__main__":
    main(*sys.argv[1:])
