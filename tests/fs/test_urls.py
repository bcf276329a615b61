"""A URL's secrets are hidden, and nothing else of it is."""

import pytest

from captiondb import CaptionDBError, pack
from captiondb.fs.retries import Attempts
from captiondb.fs.urls import shown
from tests.sources.support import A, Read, tar_bytes, write


@pytest.mark.parametrize(
    ("url", "safe"),
    [
        ("https://me:p@ss@example.invalid/a.lmdb?sig=1&b=2", "https://example.invalid/a.lmdb"),
        ("s3://bucket/a@2x/b.lmdb", "s3://bucket/a@2x/b.lmdb"),
        ("http://127.0.0.1:80/a@2x.png", "http://127.0.0.1:80/a@2x.png"),
        ("http://[::1]:80/a@2x.png", "http://[::1]:80/a@2x.png"),
        ("sftp://me:a/b@example.invalid:22/c", "sftp://example.invalid:22/c"),
        ("what?/me@home.lmdb", "what?/me@home.lmdb"),
        ("https://example.invalid/a b.lmdb?sig=1 2", "https://example.invalid/a b.lmdb"),
        ("https://me:a b@example.invalid/c?to=d@e", "https://example.invalid/c"),
        ("az://box/a b.tar?sv=1&sig=2", "az://box/a b.tar"),
        ("abfss://box@me.dfs.example.invalid/a@b?sig=1", "abfss://box@me.dfs.example.invalid/a@b"),
        ("zip://a::abfs://$web@me/a.zip", "zip://a::abfs://$web@me/a.zip"),
        ("abfss://me:hunter2@account/a", "abfss://account/a"),
        ("abfss://hunter2@box@account/a", "abfss://account/a"),
        ("abfss://hunter+2==@account/a", "abfss://account/a"),
        ("https://hunter2@example.invalid/a", "https://example.invalid/a"),
        ("s3://bucket/a.tar?X-Amz-Signature=1", "s3://bucket/a.tar"),
        ("s3://bucket/get?id=1.tar", "s3://bucket/get?id=1.tar"),
        ("zip://a::https://me:b@example.invalid/c d?e", "zip://a::https://example.invalid/c d"),
    ],
)
def test_a_url_is_shown_without_its_login_and_query(url, safe):
    assert shown(url) == safe


def test_a_librarys_message_does_not_repeat_the_query():
    url = "https://example.invalid/a b?sig=hunter%32&n=1"
    with pytest.raises(CaptionDBError) as caught:
        Attempts(url, "read", {}).failed(ValueError(f"{url} has the bad signature hunter2"))
    assert "bad signature" in str(caught.value) and "hunter" not in str(caught.value)


def test_a_librarys_message_keeps_the_container():
    url = "abfss://photos@account/a?sig=hunter2"
    with pytest.raises(CaptionDBError) as caught:
        Attempts(url, "read", {}).failed(ValueError(f"{url} is not in photos"))
    safe = "abfss://photos@account/a"
    assert str(caught.value).startswith(f"{safe} cannot be read: {safe} is not in photos.")


@pytest.mark.parametrize("name", ["get?id=*.tar", "get?id={0..2}.tar", "get*.tar"])
def test_files_that_differ_only_after_a_question_mark_are_all_read(s3, name):
    write(s3.folder, {f"get?id={n}.tar": tar_bytes({f"{n}.jpg": A}) for n in range(3)})
    assert list(Read(f"{s3.url}/{name}").records) == ["0", "1", "2"]


def test_a_python_record_may_give_its_image_as_a_url(s3, tmp_path):
    write(s3.folder, {"a.jpg": A})
    report = pack([(1, f"{s3.url}/a.jpg", "a"), (2, f"{s3.url}/b.jpg", "b")], tmp_path / "a.lmdb")
    assert report.fingerprint == pack([(1, A, "a")], tmp_path / "b.lmdb").fingerprint
    assert report.skipped == 1
