"""What a release has finished can be added to and edited."""

import shutil

import pytest

from captiondb import ColumnWriter, LmdbReader, LmdbWriter, verify
from captiondb.store.read.opening import open_any
from tests.support import ROOT, picture

RELEASED = ROOT / "tests/released"


def captions_in(path):
    return {record.image_id: record.captions for record in LmdbReader(path).records()}


def new_id_like(image_id):
    return "new" if isinstance(image_id, str) else 987_654_321


@pytest.mark.parametrize("name", ["version-1.lmdb", "release-1/train.lmdb"])
def test_a_released_dataset_is_edited(tmp_path, name):
    path = shutil.copyfile(RELEASED / name, tmp_path / "a.lmdb")
    expected = captions_in(RELEASED / name)
    first, second, *_ = expected
    with LmdbWriter(path, "a") as writer:
        writer.add(new_id_like(first), picture(), ["added"])
        writer.update(first, captions=["changed"])
        writer.remove(second)
    del expected[second]
    assert captions_in(path) == expected | {first: ["changed"], new_id_like(first): ["added"]}
    assert verify(path).ok


@pytest.mark.parametrize("name", ["version-2.lmdb", "version-2-shards", "release-2/columns.lmdb"])
def test_a_released_column_file_is_added_to(tmp_path, name):
    copy = shutil.copytree if (RELEASED / name).is_dir() else shutil.copyfile
    path = copy(RELEASED / name, tmp_path / "columns")
    before = open_any(RELEASED / name).info()
    with ColumnWriter(path, "a") as writer:
        writer.add("new" if before["id_type"] == "str" else 987_654_321, added_later=1)
    after = open_any(path).info()
    assert (after["count"], after["metadata"]) == (before["count"] + 1, before["metadata"])
    assert after["columns"].keys() == {*before["columns"], "added_later"} and verify(path).ok
