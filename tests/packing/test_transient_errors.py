"""A machine that is short of descriptors or memory, or whose disk fails once, loses no record."""

import errno
import os

import pytest

from captiondb import CaptionDBError, LmdbWriter, pack
from captiondb.fs.local import LocalPath
from tests.sources.support import A, B, tar_bytes, write, zip_bytes

PAIRS = {"a.jpg": A, "a.txt": "one", "b.jpg": B, "b.txt": "two"}
TABLE = {"a.csv": "image,caption\na.jpg,one\nb.jpg,two\n"}
SOURCES = {
    "sidecars": PAIRS,
    "table": TABLE | {"images/a.jpg": A, "images/b.jpg": B},
    "zipped images": TABLE | {"images.zip": zip_bytes({"a.jpg": A, "b.jpg": B})},
    "tars": {f"{n}.tar": tar_bytes({f"{n}.jpg": A, f"{n}.txt": "one"}) for n in "ab"},
}


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_failure_at_any_read_stops_the_pack_or_changes_nothing(tmp_path, monkeypatch, kind, code):
    source = write(tmp_path / "source", SOURCES[kind])
    expected = pack(source, tmp_path / "expected.lmdb").fingerprint
    calls, failing = 0, 0

    def fail_once(owner, name):
        function = getattr(owner, name)

        def call(first, *arguments):
            nonlocal calls
            if name == "pread" or str(source) in str(getattr(first, "path", first)):
                calls += 1
                if calls == failing:
                    raise OSError(code, os.strerror(code))
            return function(first, *arguments)

        monkeypatch.setattr(owner, name, call)

    for owner, name in ((LocalPath, "open"), (os, "scandir"), (os, "pread")):
        fail_once(owner, name)
    stops = 0
    while calls >= failing:
        calls, failing = 0, failing + 1
        try:
            report = pack(source, tmp_path / f"{failing}.lmdb", workers=0)
        except CaptionDBError as error:
            assert os.strerror(code) in str(error) or "could not be written" in str(error)
            stops += 1
        else:
            assert (report.skipped, report.fingerprint) == (0, expected)
    assert stops > 2


def test_a_writer_does_not_call_an_image_bad_for_want_of_descriptors(tmp_path, monkeypatch):
    def fail(*arguments, **keywords):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    with LmdbWriter(tmp_path / "data.lmdb") as writer:
        writer.add(1, A, ["one"])
        with monkeypatch.context() as patch, pytest.raises(CaptionDBError, match="ulimit -n"):
            patch.setattr("captiondb.images.encode.open", fail, raising=False)
            writer.add(2, tmp_path / "b.jpg", ["two"])
