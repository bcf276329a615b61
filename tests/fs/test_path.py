"""Every kind of path gives the same answers about the same files."""

import os
import pickle
from pathlib import Path

import pytest

from captiondb.fs.local import LocalPath
from captiondb.fs.path import FileTooLarge
from captiondb.fs.resolve import as_path
from captiondb.fs.zips import unzipped
from tests.sources.support import write, zip_bytes

FILES = {"b.txt": b"12345", "a/c d.txt": b"xyz", ".DS_Store": b""}


@pytest.fixture(params=["disk", "disk zip", "s3", "s3 cached", "s3 zip"])
def root(request, tmp_path):
    kind, folder, name = request.param, tmp_path, tmp_path
    if "s3" in kind:
        s3 = request.getfixturevalue("s3")
        folder, name = s3.folder, s3.url
    write(folder / "top", FILES)
    write(folder, {"top.zip": zip_bytes(FILES)})
    path = unzipped(as_path(name) / ("top.zip" if "zip" in kind else "top"))
    assert path.is_remote == ("s3" in kind)
    assert path.local == (tmp_path / "top" if kind == "disk" else None)
    return path.cached() if "cached" in kind else path


def test_a_folder_is_listed_and_its_files_are_read(root, tmp_path):
    assert root.listdir() == {"a": True, "b.txt": False, ".DS_Store": False}
    assert root.file_sizes() == {"a": None, "b.txt": 5, ".DS_Store": 0}
    assert list(root.walk()) == ["a/c d.txt", "b.txt"]
    file = root / "a/c d.txt"
    assert (file.name, file.parent, file.size()) == ("c d.txt", root / "a", 3)
    assert file.is_file() and file.parent.is_dir() and not file.is_dir()
    assert pickle.loads(pickle.dumps(file)).read_limited(3) == file.read_bytes() == b"xyz"
    file.copy_to(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"xyz"
    with pytest.raises(FileTooLarge):
        file.read_limited(2)
    assert not (root / "absent").exists()
    with pytest.raises(FileNotFoundError):
        (root / "absent").open("rb")


@pytest.mark.parametrize("folder", ["", ".", "/", "//", "a", "a/", "/a/../b"])
def test_local_paths_are_joined_as_pathlib_joins_them(folder):
    for name in ["x", "x/y", "", ".", "..", "./x", "x/.", "x//y", "x/", "/x", ".x", "x\n"]:
        assert os.fspath(LocalPath(folder) / name) == str(Path(folder) / name)


@pytest.mark.parametrize("kind", ["disk", "s3"])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(request, tmp_path, kind):
    s3 = request.getfixturevalue("s3") if kind == "s3" else None
    folder, path = s3.folder if s3 else tmp_path, as_path(s3.url if s3 else tmp_path) / "x"
    with path.writing() as file:
        file.write(b"old")
    with pytest.raises(KeyboardInterrupt), path.writing() as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert {one.name: one.read_bytes() for one in folder.iterdir()} == {"x": b"old"}
