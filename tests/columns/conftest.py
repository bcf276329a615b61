import json

import pytest

from captiondb import LmdbReader
from captiondb.cli import app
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


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, text=False):
        app([*map(str, arguments), *["--json"] * (not text)], standalone_mode=False)
        printed = capsys.readouterr().out
        return printed if text else json.loads(printed)

    return run
