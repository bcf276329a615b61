"""One dataset of small records, as a file and as shards."""

import pytest

import captiondb
from tests.support import make_records


@pytest.fixture(scope="session")
def records():
    """Out of the order of their ids, and some with extra fields."""
    made = make_records(200)
    return [(*made[i * 7 % 200], {"n": i} if i % 3 else None) for i in range(200)]


@pytest.fixture(scope="session")
def single(records, tmp_path_factory):
    path = tmp_path_factory.mktemp("single") / "one.lmdb"
    captiondb.pack(records, path)
    return path


@pytest.fixture
def sharded(records, tmp_path):
    captiondb.pack(records, tmp_path / "shards", shard_size="150kB")
    return tmp_path / "shards"
