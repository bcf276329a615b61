"""What goes wrong between a server and here is never taken for a fault of the data."""

import gzip
import pickle

import pytest

from captiondb import CaptionDBError, LmdbReader, pack, verify
from captiondb.fs.resolve import as_path
from captiondb.fs.zips import unzipped
from captiondb.sources.base import SourceOptions
from captiondb.sources.limits import read_path
from tests.services import Scripted
from tests.sources.support import A, Read, tar_bytes, write, zip_bytes
from tests.support import image_bytes, picture
from tests.websites import site  # noqa: F401

# ruff: noqa: F811

LARGE = image_bytes(picture(400, 400), "PNG")  # The middle of whatever holds it lies within it.


def garble_next(place, suffix, after=0):
    """Returns a list that is empty once it has happened."""
    faults = ["garbled", *[None] * after]
    place.meter.fault = lambda method, path, _: (
        faults.pop() if faults and method == "GET" and path.endswith(suffix) else None
    )
    return faults


def test_a_garbled_member_of_a_zip_is_fetched_again(s3):
    write(s3.folder, {"a.zip": zip_bytes({"a.png": LARGE})})
    member = unzipped(as_path(f"{s3.url}/a.zip").cached()) / "a.png"
    faults = garble_next(s3, ".zip")
    assert read_path(member, SourceOptions()) == LARGE and not faults


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_a_garbled_archive_is_downloaded_again(site, name):
    files = {"a.png": LARGE}
    write(site.folder, {"a.zip": zip_bytes(files), "a.tar.gz": tar_bytes(files, "w:gz")})
    faults = garble_next(site, name, after=1)  # The first request asks for its size.
    found = Read(f"{site.url}/{name}")
    assert [item.image for item in found.items] == [LARGE] and not (found.skips or faults)


def test_a_garbled_download_of_a_single_file_is_neither_called_damage_nor_salvaged(s3, tmp_path):
    report = pack([(1, LARGE, "a")], s3.folder / "a.lmdb")
    faults = garble_next(s3, "a.lmdb")
    found = verify(f"{s3.url}/a.lmdb", salvage=tmp_path / "b.lmdb")
    assert found.ok and not faults
    assert LmdbReader(tmp_path / "b.lmdb").info["fingerprint"] == report.fingerprint


def test_a_listed_image_that_goes_away_is_an_error_on_another_machine_too(site):
    write(site.folder, {"a.jpg": A})
    folder = as_path(site.url).cached()
    assert list(folder.listdir()) == ["a.jpg"]
    sent = pickle.loads(pickle.dumps(folder / "a.jpg"))
    (site.folder / "a.jpg").unlink()
    with pytest.raises(CaptionDBError, match="went away"):
        read_path(sent, SourceOptions())


def test_a_compressed_answer_is_decoded_unless_it_is_the_file_itself():
    files = {"/a.jpg": gzip.compress(A), "/a.tgz": tar_bytes({"a.jpg": A}, "w:gz")}
    with Scripted(lambda asked: (200, {"Content-Encoding": "gzip"}, files[asked.path])) as server:
        assert Read(f"{server.endpoint}/a.tgz").records == {"a": (A, [])}
        assert as_path(f"{server.endpoint}/a.tgz").read_bytes() == files["/a.tgz"]
        assert read_path(as_path(f"{server.endpoint}/a.jpg").cached(), SourceOptions()) == A
