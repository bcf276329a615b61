"""Column files as they were first written. Never change an expected value or a file here."""

import json
import pickle
import shutil
from pathlib import Path

import lmdb
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import captiondb
from captiondb import CaptionDBError, LmdbReader

HERE = Path(__file__).parent
FILES = [HERE / "version-2.lmdb", HERE / "version-2-shards"]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_version_2_file_opens_whole(path):
    assert captiondb.verify(path).ok
    joined = LmdbReader(HERE / "version-1.lmdb", shuffle=False).join(path, missing="drop")
    assert [one.extra["quality"] for one in joined.records()] == [0.25, -0.5, 0.75]
    assert {name: values.tolist() for name, values in joined.columns(0).items()} == {
        "latent": [[0, 1, 2], [3, 4, 5]],
        "mask": [[7, 0, 0], [0, 7, 0]],
        "narrow": [1, 0.5],
        "rows": [[0, 1], [2, 3]],
    }
    assert joined.columns(2)["rows"] == []


def test_the_manuals_description_is_enough_to_read_an_array(tmp_path):
    key = (1).to_bytes(8, "big")
    file = lmdb.open(
        shutil.copy(FILES[0], tmp_path), subdir=False, readonly=True, lock=False, max_dbs=5
    )
    tables = [file.open_db(name) for name in (b"records", b"images")]
    with file, file.begin() as transaction:
        record, payload = (transaction.get(key, db=table)[:-8] for table in tables)
    image_id, _, (directory,) = pickle.loads(record, buffers=[payload])
    ((dtype, shape, start, length, digest, _),) = json.loads(directory)["latent"]
    data = payload[start : start + length]
    assert (image_id, xxh3_64_intdigest(data)) == (-2, digest)
    assert np.frombuffer(data, dtype).reshape(shape).tolist() == [[0, -2, -4], [-6, -8, -10]]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_a_captiondb_that_reads_only_version_1_says_to_upgrade(path, monkeypatch):
    for module in ("format", "manifest"):
        monkeypatch.setattr(f"captiondb.store.{module}.NEWEST_VERSION", 1)
    with pytest.raises(CaptionDBError, match=r"version 2, and this .* reads up to 1\. Upgrade"):
        LmdbReader(path)
