"""Sources for a cluster to pack, and a comparison with a pack on this machine."""

import json
import time
from dataclasses import asdict
from pathlib import Path

import pytest

import captiondb
from tests.sources.support import tar_bytes

SHARD = 300_000  # bytes, which hold about forty of the tests' pictures


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(tar_bytes(members))


def write_parquet(path, rows, group):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=group)


def shards_of(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())["shards"]


def facts(report):
    """All of a report that does not depend on where it was packed, and its list of skips."""
    own = ("output", "size", "seconds", "resumed", "skipped_list")
    skips = report.skipped_list and Path(report.skipped_list).read_text()
    return {name: value for name, value in asdict(report).items() if name not in own}, skips


def assert_same_as_here(source, folder, cluster, shard_size=SHARD, **settings):
    """Returns the records that Ray packed."""
    here = captiondb.pack(source, folder / "here.lmdb", **settings)
    output = folder / "there"
    there = captiondb.pack(source, output, ray=cluster.address, shard_size=shard_size, **settings)
    assert facts(there) == facts(here)
    records = list(captiondb.LmdbReader(output).records())
    assert records == list(captiondb.LmdbReader(here.output).records())
    shards = {path.name: path.stat().st_size for path in output.glob("*.lmdb")}
    assert shards == {shard["name"]: shard["size"] for shard in shards_of(output)}
    assert max(shards.values()) <= shard_size
    assert len({name.split(".")[0] for name in shards}) > 1, "one task did it all"
    return records


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
