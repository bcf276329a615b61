"""Changes bytes anywhere in a file, and reads it in a process of its own each time.

python -m tests.audit.damage FOLDER ROUNDS
"""

import json
import os
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import captiondb
from captiondb import CaptionDataset, CaptionDBError, LmdbReader
from tests.support import make_records, picture, pillow_pixels

RECORDS = [(*record, {"n": record[0]}) for record in make_records(70)]
RECORDS.append((1, picture(90, 90), ["long " * 1000], {}))
PIXELS = [pillow_pixels(record[1]) for record in RECORDS[:-1]] + [RECORDS[-1][1]]


def attempt(read):
    """Whether the read raised. It fails if it gave a wrong value."""
    try:
        assert read()
    except CaptionDBError:
        return True
    return False


def read_everything(path):
    try:
        reader = LmdbReader(path, shuffle=False)
    except CaptionDBError:
        return True
    assert len(reader) == len(RECORDS)
    dataset, errors = CaptionDataset(reader, caption="all"), []
    for i, (image_id, _, captions, extra) in enumerate(RECORDS):
        errors += [
            attempt(lambda i=i: np.array_equal(reader[i][1], PIXELS[i])),
            attempt(lambda i=i, due=captions: dataset[i]["caption"] == due),
            attempt(lambda i=image_id, due=extra: reader.by_id(i).extra == due),
        ]
    errors.append(
        attempt(lambda: [r.captions for r in reader.records()] == [r[2] for r in RECORDS])
    )
    return any([*errors, attempt(lambda: reader.info["count"] == len(RECORDS))])


def damaged(content, rng):
    """Half of the changes hit the start of a page, where LMDB keeps its structure."""
    data = bytearray(content)
    at = rng.randrange(len(data))
    if rng.random() < 0.5:
        at = at // 4096 * 4096 + rng.choice(
            [rng.randrange(32), rng.randrange(160), 4095 - rng.randrange(300)]
        )
    size = min(rng.choice([1, 1, 1, 2, 8, 512, 4096]), len(data) - at)
    data[at : at + size] = rng.choice([bytes(size), b"\xff" * size, rng.randbytes(size)])
    return data


def main(folder, rounds):
    path = Path(folder) / "a.lmdb"
    captiondb.pack(RECORDS, path, overwrite=True, workers=0)
    content, outcomes, failures = path.read_bytes(), Counter(), []
    assert not read_everything(path)
    for seed in range(int(rounds)):
        path.unlink()
        path.write_bytes(damaged(content, random.Random(seed)))
        if not (child := os.fork()):
            os._exit(10 + read_everything(path))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcomes[{10: "right", 11: "error"}.get(status, "wrong")] += 1
        if status not in (10, 11):
            failures.append((seed, status))
    print(json.dumps({**outcomes, "failures": failures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
