"""Output that is built aside, and appears whole or not at all."""

import os
import shutil
import uuid
from contextlib import closing

import pytest

from captiondb import CaptionDBError
from captiondb.fs.resolve import as_path
from captiondb.fs.staging import InTheWay, staged
from tests.support import run_python


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture(params=["disk", "url"])
def place(request, tmp_path):
    if request.param == "disk":
        return as_path(tmp_path)
    pytest.importorskip("fsspec")
    return as_path(f"memory://{uuid.uuid4().hex}/place")


def content(folder):
    """Hidden files too."""
    found = {}
    for name, is_folder in folder.listdir().items():
        found[name] = content(folder / name) if is_folder else (folder / name).read_bytes()
    return found


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_file_is_replaced_only_as_it_is_published(place, scratch):
    (place / "a").write_bytes(b"old")
    with closing(staged(place / "a", name="a")) as stage:
        stage.path.write_bytes(b"new")
        assert (place / "a").read_bytes() == b"old"
        stage.publish()
    assert content(place) == {"a": b"new"} and not files_in(scratch)


@pytest.mark.parametrize("published", [True, False])
def test_a_folder_is_whole_or_absent(place, scratch, published):
    with closing(staged(place / "out", "folder", name="out")) as stage:
        for name in "abc":
            (stage.path / name).write_bytes(name.encode())
        stage.done(stage.path / "a")
        if published:
            stage.publish_new()
    whole = {"out": {"a": b"a", "b": b"b", "c": b"c"}}
    left = {name: files for name, files in content(place).items() if files}  # fsspec keeps folders.
    assert left == (whole if published else {}) and not files_in(scratch)


@pytest.mark.parametrize("taken", "abc")
def test_a_series_replaces_nothing_and_is_taken_back(place, taken):
    with closing(staged(place / "%s", "series", name="out")) as stage:
        for name in "abc":
            stage.path.with_name(name).write_bytes(b"new")
        (place / taken).write_bytes(b"mine")
        with pytest.raises(InTheWay, match=f"/{taken}$"):
            stage.publish_new()
    assert content(place) == {taken: b"mine"}


def test_a_resumable_stage_has_one_writer_at_a_time_and_keeps_its_work(place):
    with closing(staged(place / "a", name="a", resumable=True)) as stage:
        stage.path.write_bytes(b"so far")
        with pytest.raises(CaptionDBError, match="a is being written by another pack"):
            staged(place / "a", name="a", resumable=True)
        stage.close(keep=True)
    staged(place / "b", name="b").close()
    with closing(staged(place / "a", name="a", resumable=True)) as again:
        assert (stage.had_leftover, again.had_leftover) == (False, True)
        assert again.path.read_bytes() == b"so far"
    assert not stage.root.exists()


def test_a_writer_whose_stage_was_taken_over_leaves_the_new_one_alone(place):
    first = staged(place / "a", name="a", resumable=True)
    shutil.rmtree(first.root)
    with closing(staged(place / "a", name="a", resumable=True)) as second:
        second.path.write_bytes(b"half")
        with closing(first), pytest.raises(CaptionDBError, match="removed or taken over"):
            first.publish()
        assert second.path.exists() and not (place / "a").exists()


def test_a_link_in_the_stages_place_is_not_followed(tmp_path):
    (tmp_path / "mine/folder").mkdir(parents=True)
    (tmp_path / "a.captiondb-partial").symlink_to(tmp_path / "mine")
    with pytest.raises(CaptionDBError, match="a could not be written"):
        staged(as_path(tmp_path / "a"), name="a", resumable=True)
    assert content(as_path(tmp_path / "mine")) == {"folder": {}}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_cannot_close_its_parents_stage(tmp_path):
    with closing(staged(as_path(tmp_path / "a"), name="a")) as stage:
        stage.path.write_bytes(b"new")
        if not (child := os.fork()):
            try:
                stage.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        with pytest.raises(CaptionDBError, match="being written"):
            staged(as_path(tmp_path / "a"), name="a")
        stage.publish()
    assert content(as_path(tmp_path)) == {"a": b"new"}


def test_a_killed_uploads_stage_is_removed_and_a_running_ones_is_not(scratch):
    pytest.importorskip("fsspec")
    killed = """
import os
from captiondb.fs.resolve import as_path
from captiondb.fs.staging import staged
stage = staged(as_path("memory://bucket/killed"), name="killed")
stage.path.write_bytes(b"half")
os._exit(9)
"""
    with closing(staged(as_path("memory://bucket/running"), name="running")) as running:
        running.path.write_bytes(b"half")
        assert run_python("-c", killed).returncode == 9 and list(scratch.rglob("killed"))
        staged(as_path("memory://bucket/next"), name="next").close()
        assert running.path.exists() and not list(scratch.rglob("killed"))
