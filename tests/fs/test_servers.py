"""Servers that are busy, slow, strict or wrong, as stand-ins on loopback."""

import gzip
import os
import threading
import time
from email.utils import formatdate
from itertools import product

import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader
from captiondb.cli import app
from captiondb.fs.ranges import ByteRange, fetch
from captiondb.fs.resolve import as_path
from captiondb.fs.retries import Attempts, Denied, Unreachable
from captiondb.runtime.threads import Stopped, Threads
from tests.services import Scripted, aws_environment, file_answer
from tests.support import make_records

pytest.importorskip("s3fs")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path`, as a web server and as S3. `queue` holds answers that come first."""

    def answer(request):
        if server.queue:
            return server.queue.pop(0)
        return server.files(request, tmp_path / request.path.partition("?")[0].lstrip("/"))

    with Scripted(answer) as server:
        server.queue, server.files = [], file_answer
        for name, value in aws_environment(server.endpoint).items():
            monkeypatch.setenv(name, value)
        (tmp_path / "bucket").mkdir()
        (tmp_path / "bucket/x").write_bytes(b"abcdef")
        yield server


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("captiondb.fs.retries.pause", (waits := []).append)
    return waits


def read_range(url):
    return fetch([ByteRange(as_path(url).address, 1, 4)], with_status=True)[0].data


def read_whole(url):
    """Through the file system's own client."""
    return as_path(url).address.call(lambda system, path: system.cat_file(path))[1:4]


def test_a_busy_answer_leaves_the_quick_way_to_s3_on(server, waits):
    server.queue.append((503, {}, b""))
    assert read_range("s3://bucket/x") == read_range("s3://bucket/x") == b"bcd"
    assert ["X-Amz-Signature" in path for _, path, _, _ in server.log] == [True] * 3


def test_signed_urls_are_tried_again_after_a_refusal(server):
    server.queue.append((403, {}, b""))
    assert read_range("s3://bucket/x") == b"bcd"
    time.sleep(1)  # Signing rests for a second.
    assert read_range("s3://bucket/x") == b"bcd"
    assert "X-Amz-Signature" in server.log[-1][1]


@pytest.mark.parametrize("read", [read_range, read_whole])
@pytest.mark.parametrize("protocol", ["s3", "http"])
@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_for_even_past_the_patience(server, waits, read, protocol, as_date):
    asked = formatdate(time.time() + 100, usegmt=True) if as_date else "100"
    server.queue.append((503, {"Retry-After": asked}, b""))
    assert read("s3://bucket/x" if protocol == "s3" else f"{server.endpoint}/bucket/x") == b"bcd"
    assert len(waits) == 1 and 70 < waits[0] < 102


def test_a_wait_of_hours_is_an_error_at_once(server, waits):
    server.queue.append((429, {"Retry-After": "7200"}, b""))
    with pytest.raises(Unreachable, match="asks for a wait of 7200 s"):
        read_range(f"{server.endpoint}/bucket/x")
    assert not waits


def test_s3_express_is_asked_with_a_session_of_its_own(server, tmp_path):
    fields = "<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
    fields += "<SessionToken>session</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
    session = f"<CreateSessionResult><Credentials>{fields}</Credentials></CreateSessionResult>"

    def express(request, path):
        if request.path.endswith("?session"):
            return 200, {}, session.encode()
        said = f"{request.path} {request.headers}".lower()
        signed = "s3express" in said and "x-amz-s3session-token" in said
        return file_answer(request, path) if signed else (403, {}, b"")

    server.files = express
    (tmp_path / "bucket").rename(tmp_path / "data--use1-az4--x-s3")
    url = "s3://data--use1-az4--x-s3/x"
    assert read_whole(url) == read_range(url) == b"bcd"
    assert "X-Amz-Signature" in server.log[-1][1]


@pytest.mark.parametrize("compresses", [True, False], ids=["a proxy", "a wrong label"])
def test_ranges_with_a_content_encoding_give_the_files_bytes(server, tmp_path, compresses):
    def encoded(request, path):
        status, headers, body = file_answer(request, path)
        body = gzip.compress(body) if compresses else body
        return status, headers | {"Content-Encoding": "gzip"}, body

    server.files = encoded
    captiondb.pack(records := make_records(5), tmp_path / "bucket/a.lmdb")
    captiondb.pack(records, tmp_path / "bucket/shards", shard_size="1MB")
    for bucket, name in product([f"{server.endpoint}/bucket", "s3://bucket"], ["a.lmdb", "shards"]):
        reader = LmdbReader(f"{bucket}/{name}", shuffle=False, cache_limit=0)
        assert [item[::2] for item in reader] == [record[::2] for record in records]
    with as_path(f"{server.endpoint}/bucket/x").open("rb") as source:
        assert source.read() == b"abcdef"


@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_a_manifest_may_be_stored_compressed(server, protocol):
    body = gzip.compress(text := b"a manifest " * 50)
    span = f"bytes 0-{len(body) - 1}/{len(body)}"
    server.queue.append((206, {"Content-Range": span, "Content-Encoding": "gzip"}, body))
    bucket = "s3://bucket" if protocol == "s3" else f"{server.endpoint}/bucket"
    assert as_path(f"{bucket}/manifest.json").read_bytes() == text


def test_an_encoding_that_cannot_be_undone_is_named(server):
    server.queue.append((206, {"Content-Range": "bytes 1-3/6", "Content-Encoding": "br"}, b"12345"))
    with pytest.raises(CaptionDBError, match="Content-Encoding: br"):
        read_range(f"{server.endpoint}/bucket/x")


@pytest.mark.parametrize("read", [read_range, read_whole])
@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_by_another_store_of_s3s_protocol_is_not_retried(server, waits, read, status):
    body = b"<Error><Code>Unauthorized</Code><Message>Unauthorized</Message></Error>"
    server.files = lambda request, path: (status, {}, body)
    with pytest.raises(Denied, match="AWS_ACCESS_KEY_ID"):
        read("s3://bucket/x")
    assert not waits


def test_googles_refusal_names_its_credentials():
    error = OSError("Forbidden: b/bucket/o/x\nNo storage.objects.get access")  # as gcsfs raises it
    with pytest.raises(Denied, match=r"GOOGLE_APPLICATION_CREDENTIALS.*--anonymous"):
        Attempts("gs://bucket/x", "read", {}).failed(error)


def test_a_public_bucket_is_read_with_a_flag_and_the_output_keeps_its_keys(
    server, tmp_path, monkeypatch, capsys
):
    def public(request, path):
        is_signed = "Signature" in f"{request.path} {request.headers}"
        return (403, {}, b"") if is_signed else file_answer(request, path)

    server.files = public
    monkeypatch.setenv("CAPTIONDB_ANONYMOUS", "")
    captiondb.pack(make_records(3), tmp_path / "bucket/a.lmdb")
    with pytest.raises(CaptionDBError, match="public bucket with --anonymous"):
        app(["info", "s3://bucket/a.lmdb"], standalone_mode=False)
    app(["info", "s3://bucket/a.lmdb", "--anonymous"], standalone_mode=False)
    assert "count:          3" in capsys.readouterr().out
    with pytest.raises(CaptionDBError, match=r"s3://own/b\.lmdb.*Check the credentials"):
        app(
            ["pack", "s3://bucket/a.lmdb", "-o", "s3://own/b.lmdb", "--anonymous"],
            standalone_mode=False,
        )


@pytest.fixture
def link(server):
    """Uploads arrive a piece each time that `next_piece` returns."""

    def receive(request, path):
        if request.command != "PUT":
            return file_answer(request, path)
        left, pieces = int(request.headers["Content-Length"]), []
        while left:
            server.next_piece()
            pieces.append(request.rfile.read(min(left, 1 << 16)))
            left -= len(pieces[-1])
        path.write_bytes(b"".join(pieces))
        return 200, {"ETag": '"1"'}, b""

    server.files, server.ended = receive, threading.Event()
    yield server
    server.ended.set()


@pytest.mark.integration
def test_an_upload_may_take_longer_than_a_requests_timeout(link, tmp_path, monkeypatch):
    monkeypatch.setattr("captiondb.fs.clients.TIMEOUT", 0.5)
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "0")
    link.next_piece = lambda: link.ended.wait(0.1)
    (source := tmp_path / "source").write_bytes(data := os.urandom(1 << 20))
    as_path("s3://bucket/y").publish(source)
    assert (tmp_path / "bucket/y").read_bytes() == data


@pytest.mark.integration
def test_a_stalled_upload_ends_with_its_pool_or_else_times_out(link, monkeypatch):
    begun, pool = threading.Event(), Threads(1)
    link.next_piece = lambda: begun.set() or link.ended.wait()
    sending = pool.submit(as_path("s3://bucket/y").write_bytes, b"abc")
    assert begun.wait(60)
    pool.stop()
    assert isinstance(sending.exception(), Stopped)

    monkeypatch.setattr("captiondb.fs.clients.upload_seconds", lambda size: 0.05)
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "0")
    with pytest.raises(Unreachable, match="made no progress"):
        as_path("s3://bucket/y").write_bytes(b"abc")
