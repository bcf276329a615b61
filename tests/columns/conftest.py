import pytest

from captiondb import LmdbReader
from tests.columns.support import write_columns


@pytest.fixture(scope="session")
def column_file(tmp_path_factory):
    """`write_columns`, for `small_file`. Do not change it."""
    return write_columns(tmp_path_factory.mktemp("columns") / "columns.lmdb")


@pytest.fixture
def reader(small_file):
    return LmdbReader(small_file)


@pytest.fixture
def joined(reader, column_file):
    return reader.join(column_file)
