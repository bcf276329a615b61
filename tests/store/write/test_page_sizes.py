"""Files that move between machines whose pages differ. LMDB's own are at most 32 kB."""

import mmap
import shutil

import lmdb.verify
import pytest

import captiondb
from captiondb import CaptionDataset, LmdbReader, LmdbWriter
from captiondb.store import tree
from tests.store.write.support import checked_ranges
from tests.support import make_records, picture

RECORDS = [(*record, {"n": record[0]}) for record in make_records(300)]


def page_size_of(path):
    with lmdb.open(str(path), subdir=False, lock=False, readonly=True) as environment:
        return environment.stat()["psize"]


def test_an_empty_file_is_the_one_that_lmdb_makes(tmp_path):
    lmdb.open(
        str(tmp_path / "a"), subdir=False, lock=False, lib_version=0, map_size=1 << 20
    ).close()
    theirs, size = bytearray((tmp_path / "a").read_bytes()), min(mmap.PAGESIZE, 32768)
    theirs[45] = theirs[size + 45] = 0  # the flags of that opening, which nothing reads
    assert tree.empty_file(size) == theirs


def test_new_files_have_pages_of_4_kb_on_any_machine(small_file, sharded):
    assert {page_size_of(file) for file in (small_file, *sharded.glob("shard-*"))} == {4096}


@pytest.mark.parametrize("size", [16384, 32768])
def test_a_file_of_larger_pages_is_read_in_batches_and_edited(size, tmp_path, monkeypatch):
    with monkeypatch.context() as other_machine:
        other_machine.setattr(tree, "NEW_PAGE_SIZE", size)
        captiondb.pack(RECORDS, tmp_path / "theirs.lmdb", workers=0)
    path = shutil.copy(tmp_path / "theirs.lmdb", tmp_path / "a.lmdb")
    assert page_size_of(path) == size

    def batch():
        checked_ranges(path)
        with LmdbReader(path, shuffle=False) as reader:
            dataset = CaptionDataset(reader, caption="all", include=["extra"])
            return [(one["caption"], one["extra"]) for one in dataset.__getitems__(range(300))]

    expected = [(captions, extra) for _, _, captions, extra in RECORDS]
    assert batch() == expected
    with LmdbWriter(path, "a") as writer:
        writer.update(250, captions=["long " * 300])
        writer.remove(399)
        writer.add(1, picture(200, 200), ["new"])
    expected[150], expected[299] = (["long " * 300], {"n": 250}), (["new"], {})
    assert batch() == expected
    assert captiondb.verify(path).ok and not lmdb.verify.verify(str(path))
