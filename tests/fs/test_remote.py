import os
import pickle

import pytest

from captiondb import CaptionDBError
from captiondb.fs.resolve import as_path
from tests.services import KEY, SECRET


def test_a_file_is_written_listed_read_and_removed(s3, tmp_path):
    folder, data = as_path(f"{s3.url}/a b"), os.urandom(5000)
    (folder / "x.bin").write_bytes(data)
    assert (s3.folder / "a b" / "x.bin").read_bytes() == data
    assert folder.file_sizes() == {"x.bin": 5000}
    assert folder.parent.file_sizes() == {"a b": None}
    assert (folder.status(), (folder / "x.bin").status().size) == (None, 5000)
    pickle.loads(pickle.dumps(folder / "x.bin")).copy_to(tmp_path / "x")
    assert (tmp_path / "x").read_bytes() == data
    (folder / "x.bin").unlink()
    with pytest.raises(FileNotFoundError):
        (folder / "x.bin").read_bytes()


@pytest.mark.parametrize("fault", [500, 503, 429, "short"])
def test_a_passing_failure_is_tried_again(s3, fault):
    (s3.folder / "x").write_bytes(b"abcdef")
    s3.meter.fault = lambda method, path, number: fault if number < 4 else None
    assert as_path(f"{s3.url}/x").read_bytes() == b"abcdef"


def test_a_wrong_key_is_refused_at_once_and_not_shown(s3):
    (s3.folder / "x").write_bytes(b"abcdef")
    with pytest.raises(CaptionDBError, match="Check the credentials") as caught:
        as_path(f"{s3.url}/x", {"key": KEY, "secret": SECRET + "x"}).read_bytes()
    assert SECRET not in str(caught.value)
    assert len(s3.meter.log) == 2  # by a signed URL, and by the client library


def test_keys_in_an_s3_url_are_refused_and_not_shown(s3):
    with pytest.raises(CaptionDBError, match="has keys in its URL") as caught:
        as_path("s3://someone:first/second@bucket/x").read_bytes()
    assert str(caught.value).startswith("s3://bucket/x ")
