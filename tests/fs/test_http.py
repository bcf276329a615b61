"""Every way of fetching, against servers that sign, redirect, answer in part or trickle."""

import gzip
import random
import time
from itertools import count
from urllib.parse import unquote

import pytest

from captiondb import CaptionDBError, LmdbReader, pack, verify
from captiondb.fs.ranges import ByteRange, fetch
from captiondb.fs.resolve import as_path
from captiondb.fs.retries import Denied, Unreachable
from tests import hub
from tests.services import Scripted, aws_environment, file_answer
from tests.sources.support import A, B, Read, tar_bytes, write, zip_bytes
from tests.support import make_records

aiohttp = pytest.importorskip("aiohttp")

DATA = random.Random(0).randbytes(30_000)
RECORDS = make_records(5)
SIGNED = "/a%40b%27c", "?sig=x%2Fy%40z%27%2b%7E&n=a+b"  # a folder, and a query


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    pictures = {"a.jpg": A, "b.jpg": B}
    archives = {"a.zip": zip_bytes(pictures), "a.tar": tar_bytes(pictures)}
    write(root, {"x": DATA, "a.jpg": A} | archives)
    pack(RECORDS, root / "a.lmdb")
    pack(RECORDS, root / "shards", shard_size="1MB")
    return root


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "0")


def served(root, request, folder=""):
    return file_answer(request, root / unquote(request.path.partition("?")[0][len(folder) + 1 :]))


def ranges_of(path, *spans):
    ranges = [ByteRange(path.address, *span) for span in spans]
    return [part.data for part in fetch(ranges, with_status=True)]


def reads_a_dataset(url, options, tmp_path, name="a.lmdb"):
    reader = LmdbReader(url(name), storage_options=options, cache_limit=0)
    assert [item[::2] for item in reader] == [record[::2] for record in RECORDS]


def reads_shards(url, options, tmp_path):
    reads_a_dataset(url, options, tmp_path, "shards")


def verifies_a_dataset(url, options, tmp_path):
    assert verify(url("a.lmdb"), storage_options=options).ok


def reads_a_file(url, options, tmp_path):
    path = as_path(url("x"), options)
    assert path.is_file() and path.read_bytes() == DATA
    with path.open("rb") as file:
        assert file.seek(100) and file.read() == DATA[100:]


def packs_an_image(url, options, tmp_path):
    assert Read([(1, url("a.jpg"), ["a"])], storage_options=options).records == {1: (A, ["a"])}


def packs_archives(url, options, tmp_path):
    for name in ("a.zip", "a.tar"):
        assert [item.image for item in Read(url(name), storage_options=options).items] == [A, B]


WAYS = (
    reads_a_dataset,
    reads_shards,
    verifies_a_dataset,
    reads_a_file,
    packs_an_image,
    packs_archives,
)
every_way = pytest.mark.parametrize("way", WAYS)


def reads_a_chain(url, options, tmp_path):
    assert as_path(f"zip://a.jpg::{url('a.zip')}").read_bytes() == A


@pytest.mark.parametrize("way", [*WAYS, reads_a_chain])
@pytest.mark.parametrize("redirected", [False, True])
def test_a_signed_url_is_sent_as_it_was_given(root, tmp_path, way, redirected):
    folder, query = SIGNED

    def answer(request):
        if request.path.startswith("/go/"):
            return 302, {"Location": f"{folder}/{request.path[4:]}{query}"}, b""
        is_signed = request.path.startswith(folder) and request.path.endswith(query)
        return served(root, request, folder) if is_signed else (403, {}, b"")

    with Scripted(answer) as server:
        start, end = ("/go", "") if redirected else SIGNED
        way(lambda name: f"{server.endpoint}{start}/{name}{end}", None, tmp_path)


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("/\u00e9 100%.jpg", "/%C3%A9%20100%25.jpg"),
        ("/%C3%A9 100%25.jpg?q=\u00e9 x#part", "/%C3%A9%20100%25.jpg?q=%C3%A9%20x"),
        ("/up/../a.jpg?to=../b", "/a.jpg?to=../b"),
        ("//a//b%2Fc", "//a//b%2Fc"),
        ("?a=%40", "/?a=%40"),
    ],
)
def test_only_what_no_url_may_hold_is_escaped(typed, sent):
    with Scripted(lambda request: (200, {}, request.requestline.split()[1].encode())) as server:
        assert as_path(server.endpoint + typed).read_bytes().decode() == sent


@pytest.fixture
def cdn(root):
    """`front` redirects to it, with the `signature` that it takes."""

    def answer(request):
        is_signed = request.path.endswith(f"?sig={cdn.signature}")
        return served(root, request) if is_signed else cdn.refusal

    def redirect(request):
        path = request.path.partition("?")[0]
        return 302, {"Location": f"{cdn.endpoint}{path}?sig={cdn.signature}"}, b""

    with Scripted(answer) as cdn, Scripted(redirect) as cdn.front:
        cdn.signature, cdn.refusal = 0, (403, {}, b"")
        yield cdn


@pytest.mark.parametrize(
    "refusal", [(403, {}, b""), (404, {}, b""), (302, {"Location": "/"}, b""), (200, {}, b"Log in")]
)
def test_a_redirect_is_followed_once_and_again_when_its_target_expires(cdn, refusal):
    path, cdn.refusal = as_path(f"{cdn.front.endpoint}/x"), refusal
    assert ranges_of(path, (0, 1)) == [DATA[:1]]
    spans = [(start, start + 10) for start in range(1, 200, 10)]
    for _ in range(5):
        cdn.front.log.clear()
        for _ in range(2):
            assert ranges_of(path, *spans) == [DATA[start:stop] for start, stop in spans]
        assert len(cdn.front.log) == 1
        cdn.signature += 1


def test_a_target_that_serves_only_one_range_is_not_tried_for_each(root):
    def answer(request):
        wanted = request.headers["Range"]
        if "?" not in request.path:
            return 302, {"Location": f"{request.path}?{wanted}"}, b""
        return served(root, request) if request.path.endswith(wanted) else (403, {}, b"")

    with Scripted(answer) as server:
        path = as_path(f"{server.endpoint}/x")
        for start in range(1, 21):
            assert ranges_of(path, (start, start + 5)) == [DATA[start : start + 5]]
        assert len(server.log) <= 2 * 20 + 3


def test_a_refusal_by_a_fresh_target_is_an_error_that_hides_its_signature(cdn):
    cdn.signature, cdn.answer = "hunter2", lambda request: (403, {}, b"")
    with pytest.raises(Denied, match="answered 403") as caught:
        ranges_of(as_path(f"{cdn.front.endpoint}/x"), (1, 2))
    assert "hunter2" not in str(caught.value)


def test_a_circle_of_redirects_is_an_error():
    server = Scripted(lambda request: (302, {"Location": "/x"}, b""))
    with server, pytest.raises(Unreachable, match="answered 302"):
        as_path(f"{server.endpoint}/x").read_bytes()


BASIC = "bWU6aHVudGVyMg=="  # me:hunter2
HEADERS = {"Authorization": f"Basic {BASIC}", "X-Api-Key": "hunter2", "Cookie": "a=hunter2"}


async def own_session(**options):
    return aiohttp.ClientSession(headers=HEADERS, **options)


@pytest.mark.parametrize(
    ("login", "options"),
    [
        ("me:hunter2@", {}),
        ("", {"headers": HEADERS}),
        ("", {"params": {"token": "hunter2"}, "cookies": {"a": "hunter2"}}),
        ("", {"client_kwargs": {"headers": HEADERS}}),
        ("", {"client_kwargs": {"cookies": {"a": "hunter2"}}}),
        ("", {"get_client": own_session}),
    ],
)
def test_credentials_follow_a_redirect_only_within_their_origin(cdn, login, options):
    onwards = cdn.front.answer

    def answer(request):
        if request.path.startswith("/moved"):
            return 301, {"Location": f"{cdn.front.endpoint}/x"}, b""
        return onwards(request)

    def with_credentials(server):
        said = [f"{path} {headers}" for _, path, headers, _ in server.log]
        return {"hunter2" in text or BASIC in text for text in said}

    cdn.front.answer = answer
    url = cdn.front.endpoint.replace("://", f"://{login}")
    path = as_path(f"{url}/moved", options)
    assert path.read_bytes() == DATA
    assert ranges_of(path, (1, 2)) + ranges_of(path, (2, 3)) == [DATA[1:2], DATA[2:3]]
    assert (with_credentials(cdn.front), with_credentials(cdn)) == ({True}, {False})


def test_a_header_that_is_no_credential_follows_to_another_origin(cdn):
    as_path(f"{cdn.front.endpoint}/x", {"headers": HEADERS | {"User-Agent": "mine"}}).read_bytes()
    assert cdn.log[0][2]["User-Agent"] == "mine"


@pytest.fixture
def store(request, root, monkeypatch):
    """`root` at `url`, by the protocol in the parameter. `change` sees each answer about a file."""

    def answer(asked):
        if request.param == "s3 library" and "X-Amz-Signature" in asked.path:
            return 400, {}, b""
        if "list-type" in asked.path:
            return 200, {}, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>"
        return server.change(asked, lambda: served(root, asked, "/bucket"))

    def changed(original):
        return lambda asked: server.change(asked, lambda: original(asked))

    with Scripted(answer) as server, hub.serving({"main": root}) as stand_in:
        server.url, server.options = f"{server.endpoint}/bucket", None
        if request.param.startswith("s3"):
            pytest.importorskip("s3fs")
            server.url = "s3://bucket"
            for name, value in aws_environment(server.endpoint).items():
                monkeypatch.setenv(name, value)
        elif request.param == "hf":
            pytest.importorskip("huggingface_hub")
            server.url, server.options = stand_in.url, stand_in.options
            stand_in.cdn.answer = changed(stand_in.cdn.answer)
        yield server


def in_parts(most):
    def change(request, answer):
        if request.command == "GET" and "Range" in request.headers:
            first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            request.headers.replace_header("Range", f"bytes={first}-{min(last, first + most - 1)}")
        return answer()

    return change


@every_way
@pytest.mark.parametrize("store", ["http", "s3", "s3 library", "hf"], indirect=True)
def test_a_short_answer_is_continued(store, way, tmp_path):
    store.change = in_parts(700 if way is packs_an_image else 7000)
    way(lambda name: f"{store.url}/{name}", store.options, tmp_path)


@pytest.mark.parametrize("states_size", [True, False])
def test_a_whole_file_that_comes_in_parts_is_continued(states_size):
    def answer(request):
        first = int(request.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        if not (body := DATA[first : first + 7000]):
            return 416, {}, b""
        span = f"{first}-{first + len(body) - 1}/{len(DATA) if states_size else '*'}"
        return 206, {"Content-Range": f"bytes {span}"}, body

    with Scripted(answer) as server:
        path = as_path(f"{server.endpoint}/x")
        assert path.read_bytes() == path.cached().read_limited(len(DATA)) == DATA


def test_the_parts_of_two_versions_are_never_joined(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "20")
    write(tmp_path, {"old": DATA, "new": DATA[::-1]})
    names = iter(["old"])

    def answer(request):
        return in_parts(100)(request, lambda: file_answer(request, tmp_path / next(names, "new")))

    with Scripted(answer) as server:
        assert ranges_of(as_path(f"{server.endpoint}/x"), (1, 300)) == [DATA[::-1][1:300]]


@pytest.mark.parametrize(
    ("span", "body"), [("1-3/9", b""), ("2-4/9", b"abc"), ("1-2/9", b"abc"), ("1-3/9", b"abcd")]
)
def test_an_answer_with_no_bytes_or_with_others_is_an_error(span, body):
    server = Scripted(lambda request: (206, {"Content-Range": f"bytes {span}"}, body))
    with server, pytest.raises(Unreachable, match="came"):
        ranges_of(as_path(f"{server.endpoint}/x"), (1, 4))


def slowly(body, step, seconds):
    for start in range(0, len(body), step):
        time.sleep(seconds)
        yield body[start : start + step]


def at_speed(step, seconds=0.05):
    def change(request, answer):
        status, headers, body = answer()
        return status, headers | {"Content-Length": len(body)}, slowly(body, step, seconds)

    return change


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr("captiondb.fs.clients.TIMEOUT", 0.5)


@pytest.mark.parametrize(
    ("store", "way"),
    [*(("http", way) for way in WAYS), ("s3", verifies_a_dataset), ("hf", reads_a_dataset)],
    indirect=["store"],
)
def test_a_server_that_trickles_is_given_up(store, way, tmp_path, short_timeout):
    store.change = at_speed(1)
    with pytest.raises(CaptionDBError, match=r"next to nothing.*Check the server"):
        way(lambda name: f"{store.url}/{name}", store.options, tmp_path)


@pytest.mark.parametrize("store", ["s3 library"], indirect=True)
def test_a_trickle_through_a_stores_own_library_is_given_up(store, short_timeout):
    store.change = at_speed(1)
    with pytest.raises(Unreachable, match="made no progress"):
        ranges_of(as_path(f"{store.url}/x"), (1, 1000))


def test_headers_and_parts_that_trickle_are_given_up_too(root, short_timeout):
    def endless_header(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
        for byte in slowly(b"x" * 4000, 1, 0.05):
            request.wfile.write(byte)

    def tiny_parts(request):
        time.sleep(0.05)
        return in_parts(1)(request, lambda: served(root, request))

    for answer in (endless_header, tiny_parts):
        with Scripted(answer) as server, pytest.raises(Unreachable, match="next to nothing"):
            ranges_of(as_path(f"{server.endpoint}/x"), (1, 20_000))


def test_one_connection_that_trickles_is_replaced(root, short_timeout, monkeypatch):
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "20")
    numbers = count()

    def answer(request):
        change = at_speed(1) if next(numbers) == 2 else in_parts(len(DATA))
        return change(request, lambda: served(root, request))

    spans = [(start, start + 5000) for start in range(0, len(DATA), 5000)]
    with Scripted(answer) as server:
        assert b"".join(ranges_of(as_path(f"{server.endpoint}/x"), *spans)) == DATA


@pytest.mark.parametrize("store", ["http"], indirect=True)
def test_a_slow_link_may_take_longer_than_any_timeout(store):
    store.change = at_speed(1000, 0.08)
    options = {"client_kwargs": {"timeout": aiohttp.ClientTimeout(sock_read=1)}}
    assert as_path(f"{store.url}/x", options).read_bytes() == DATA


def test_a_server_without_ranges_that_compresses_everything_is_read(root, tmp_path):
    def answer(request):
        del request.headers["Range"]
        status, headers, body = served(root, request)
        return status, headers | {"Content-Encoding": "gzip"}, gzip.compress(body)

    with Scripted(answer) as server:
        for way in set(WAYS) - {reads_shards}:
            way(lambda name: f"{server.endpoint}/{name}", None, tmp_path)


@pytest.mark.parametrize(
    ("encoding", "body", "message"),
    [
        ("br", DATA, "Content-Encoding: br"),
        ("gzip", gzip.compress(A) + b"more", "Content-Encoding: gzip"),
        ("gzip", gzip.compress(A)[:-20], "it ended after"),
    ],
    ids=["unknown", "with more", "cut short"],
)
def test_a_file_that_cannot_be_decoded_is_no_damaged_image(encoding, body, message):
    server = Scripted(lambda request: (200, {"Content-Encoding": encoding}, body))
    with server, pytest.raises(Unreachable, match=message):
        Read([(1, f"{server.endpoint}/a.jpg", ["a"])])
