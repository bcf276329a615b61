import pickle
import shutil
import signal
import subprocess
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import lmdb
import numpy as np
import pytest
from torch.utils.data import DataLoader

import captiondb
from captiondb import CaptionDBError, LmdbReader, LmdbWriter
from tests.remote_datasets import COUNT, FILE, SHARDS, epoch_of, loader_of, on_shards
from tests.services import KEY, SECRET, S3Server, free_port, wait_for_port
from tests.support import make_records, pillow_pixels, run_cli


def test_an_epoch_equals_the_local_one(url, packed):
    assert epoch_of(LmdbReader(url)) == epoch_of(LmdbReader(packed / "one.lmdb"))


def test_records_ids_and_info_equal_the_sources(url, photos, packed):
    reader, local = LmdbReader(url, shuffle=False), LmdbReader(packed / "one.lmdb")
    for index in (0, 1, 2, 3, 70, -1):
        image_id, data, captions, extra = photos[index]
        assert np.array_equal(reader[index][1], pillow_pixels(data))
        assert (reader.by_id(image_id).captions, reader.record(index).extra) == (captions, extra)
    assert list(reader.records()) == list(local.records())
    assert reader.info["fingerprint"] == local.info["fingerprint"]
    with pytest.raises(KeyError):
        reader.by_id(-1)


def test_the_first_batch_comes_without_downloading_the_dataset(s3, url):
    reader = LmdbReader(url)
    assert s3.meter.bytes_sent < 30_000
    assert len(next(iter(loader_of(reader, 8)))["image"]) == 8
    assert s3.meter.bytes_sent < 0.2 * reader.info["size"]


@on_shards
def test_blocks_take_fewer_requests_in_the_local_order(s3, url, packed):
    requests = {}
    for block in (None, 16):
        s3.meter.log.clear()
        options = {"shuffle_block": block, "cache_limit": 0}
        assert epoch_of(LmdbReader(url, **options)) == epoch_of(
            LmdbReader(packed / "one.lmdb", **options)
        )
        requests[block] = len(s3.meter.log)
    assert requests[16] < requests[None] / 4


@on_shards
def test_a_plain_loop_over_blocks_reads_ahead(s3, url, packed):
    reader = LmdbReader(url, shuffle_block=32, cache_limit=0)
    ids = [reader[i][0] for i in range(COUNT)]
    assert ids == [item[0] for item in LmdbReader(packed / "one.lmdb", shuffle_block=32)]
    assert len(s3.meter.log) < COUNT / 2
    assert s3.meter.bytes_sent < 1.2 * reader.info["size"]


class Mirrored(LmdbReader):
    def __getitem__(self, index):
        image_id, image, captions = super().__getitem__(index)
        return image_id, image[:, ::-1], captions


def test_a_subclass_is_respected_and_fetched_by_the_batch(s3, packed):
    shutil.copy(packed / "one.lmdb", s3.folder)
    remote = Mirrored(f"{s3.url}/one.lmdb", shuffle_block=16, cache_limit=0)
    local = Mirrored(packed / "one.lmdb", shuffle_block=16)
    assert epoch_of(remote, num_workers=0) == epoch_of(local, num_workers=0)
    assert len(s3.meter.log) < COUNT / 2
    assert np.array_equal(next(iter(DataLoader(remote, 4, collate_fn=list)))[3][1], local[3][1])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_with_the_readers_storage_options(s3, packed, start, monkeypatch):
    shutil.copytree(packed / "shards", s3.folder / "d")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-right-one")
    reader = LmdbReader(
        f"{s3.url}/d", percentage=20, storage_options={"key": KEY, "secret": SECRET}
    )
    reader[0]  # The parent has connections of its own.
    loader = DataLoader(reader, 16, num_workers=2, collate_fn=list, multiprocessing_context=start)
    expected = [item[0] for item in LmdbReader(packed / "one.lmdb", percentage=20)]
    assert [item[0] for batch in loader for item in batch] == expected
    assert reader[1][0] == expected[1]


@pytest.mark.parametrize(
    ("url", "fault"),
    [(FILE, 500), (SHARDS, 503), (FILE, "short"), (SHARDS, "garbled")],
    indirect=["url"],
)
def test_passing_faults_change_nothing(s3, url, packed, fault):
    reader, rng = LmdbReader(url, percentage=25), np.random.default_rng(0)
    share = 0.03 if fault == "garbled" else 0.15
    s3.meter.fault = lambda *request: fault if rng.random() < share else None
    assert epoch_of(reader) == epoch_of(LmdbReader(packed / "one.lmdb", percentage=25))


@on_shards
def test_an_epoch_outlasts_a_restart_of_the_server(s3, url, packed, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.server.endpoint)
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "60")
    ids, restart = [], threading.Timer(1, s3.server.start)
    for step, batch in enumerate(loader_of(LmdbReader(url))):
        ids += batch["image_id"].tolist()
        if step == 2:
            s3.server.stop()
            restart.start()
    restart.join()
    assert ids == [item[0] for item in LmdbReader(packed / "one.lmdb", shuffle=True)]


@pytest.mark.parametrize("how", ["killed", "silent"])
def test_a_lasting_outage_is_an_error_and_the_run_resumes_after_it(s3, packed, how, monkeypatch):
    shutil.copytree(packed / "shards", s3.folder / "d")
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.server.endpoint)
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "1")
    monkeypatch.setattr("captiondb.fs.clients.TIMEOUT", 2 if how == "silent" else 15)
    monkeypatch.setattr("captiondb.fs.clients._systems", {})
    loader, ids, process = (
        loader_of(LmdbReader(f"{s3.url}/d", cache_limit=0)),
        [],
        s3.server.process,
    )
    try:
        with pytest.raises(
            CaptionDBError, match=r"/d/shard-.* cannot be read.*Check the server"
        ) as caught:
            for step, batch in enumerate(loader):
                ids += batch["image_id"].tolist()
                if step == 2:
                    s3.server.stop() if how == "killed" else process.send_signal(signal.SIGSTOP)
    finally:
        s3.server.stop()
    assert "Signature" not in "".join(traceback.format_exception(caught.value))
    s3.server.start()
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "30")
    loader.load_state_dict(loader.state_dict())
    ids += [image_id for batch in loader for image_id in batch["image_id"].tolist()]
    assert ids == [item[0] for item in LmdbReader(packed / "one.lmdb", shuffle=True)]


def test_a_damaged_record_is_named_and_its_neighbours_are_read(s3, packed, photos):
    data = bytearray((packed / "one.lmdb").read_bytes())
    data[data.index(photos[2][1][-200:])] ^= 1
    (s3.folder / "one.lmdb").write_bytes(data)
    reader = LmdbReader(f"{s3.url}/one.lmdb", shuffle=False)
    assert [reader[0][0], reader[1][0]] == [0, 1]
    with pytest.raises(CaptionDBError, match=r"record 2 \(image_id 2\) is damaged"):
        reader[2]
    assert reader[3][0] == 3


def test_an_edited_and_compacted_file_is_read_in_spite_of_its_stale_hints(s3, tmp_path):
    captiondb.pack(make_records(150), tmp_path / "a.lmdb")
    with LmdbWriter(tmp_path / "a.lmdb", "a") as writer:
        writer.update(101, captions=["new"], extra={"k": 1})
        writer.remove(120)
    with lmdb.open(str(tmp_path / "a.lmdb"), subdir=False, lock=False, max_dbs=5) as environment:
        environment.copy(str(s3.folder / "a.lmdb"), compact=True)
    assert epoch_of(LmdbReader(f"{s3.url}/a.lmdb")) == epoch_of(LmdbReader(tmp_path / "a.lmdb"))


def test_a_file_replaced_in_mid_read_is_an_error_and_never_another_record(s3):
    old = make_records(100)
    captiondb.pack(old, f"{s3.url}/a.lmdb")
    reader = LmdbReader(f"{s3.url}/a.lmdb", shuffle=False)
    reader[0]
    captiondb.pack(old, f"{s3.url}/a.lmdb", overwrite=True)
    assert reader[50][2] == old[50][2]
    new = [(image_id, data, [text.upper() for text in texts]) for image_id, data, texts in old]
    captiondb.pack(new, f"{s3.url}/a.lmdb", overwrite=True)
    with pytest.raises(CaptionDBError, match="has changed since"):
        reader[20]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (lambda data: b"<html>", "is not a packed dataset: it is an HTML"),
        (lambda data: b"", "it is an empty file"),
        (lambda data: data[:50_000], "is cut short: 50.0 kB of"),
    ],
)
def test_what_is_no_dataset_is_refused_as_on_a_disk(s3, small_file, content, message):
    if content:
        (s3.folder / "a.lmdb").write_bytes(content(small_file.read_bytes()))
    with pytest.raises(CaptionDBError, match=message):
        LmdbReader(f"{s3.url}/a.lmdb")


def test_a_virtex_file_is_downloaded_whole(s3, small_file, logs):
    captiondb.export(small_file, s3.folder / "v.lmdb", format="virtex")
    reader = pickle.loads(pickle.dumps(LmdbReader(f"{s3.url}/v.lmdb", shuffle=False)))
    assert [item[0] for item in reader] == [*range(100, 140)]
    assert any("Downloading all of s3://" in message for message in logs)


def test_any_fsspec_file_system_serves(packed, photos, tmp_path):
    local = epoch_of(LmdbReader(packed / "one.lmdb", percentage=10))
    for name, size in (("one.lmdb", None), ("shards", "1MB")):
        url = f"memory://{tmp_path.name}/{name}"
        captiondb.pack(photos, url, shard_size=size)
        assert epoch_of(LmdbReader(url, percentage=10, cache_dir=tmp_path)) == local
    assert epoch_of(LmdbReader((packed / "shards").as_uri(), percentage=10)) == local


def test_a_web_server_serves_and_no_secret_is_shown(s3, packed, logs):
    port = free_port()
    flags = "--addr", f"127.0.0.1:{port}", "--user", "me", "--pass", SECRET, "--config", "/dev/null"
    with subprocess.Popen(
        [S3Server.program, "serve", "http", packed, *flags], stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for_port(port, server)
            for name in ("one.lmdb", "shards"):
                url = f"http://me:{SECRET}@127.0.0.1:{port}/{name}?token={SECRET}"
                reader = LmdbReader(url, percentage=10)
                assert epoch_of(reader) == epoch_of(LmdbReader(packed / "one.lmdb", percentage=10))
            shown = [
                reader,
                reader.info,
                loader_of(reader).state_dict(),
                run_cli("info", url).stdout,
            ]
            with pytest.raises(CaptionDBError, match="Check the credentials") as denied:
                LmdbReader(url.replace("me:", "you:"))
            with pytest.raises(KeyError) as unknown:
                reader.by_id(-1)
        finally:
            server.kill()
    assert SECRET not in repr([*shown, denied.value, unknown.value, logs])


def test_a_server_without_ranges_gives_a_whole_file_or_a_clear_error(packed, photos, tmp_path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=packed)) as server:
        server.handle_error = lambda *details: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        base = f"http://127.0.0.1:{server.server_port}"
        try:
            assert LmdbReader(f"{base}/one.lmdb", shuffle=False)[5][2] == photos[5][2]
            with pytest.raises(CaptionDBError, match="does not serve byte ranges"):
                LmdbReader(f"{base}/shards", cache_dir=tmp_path)[5]
        finally:
            server.shutdown()


@on_shards
def test_leaving_a_loop_does_not_wait_for_an_outage_to_end(s3, url, monkeypatch):
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "100000")
    reader, refused = LmdbReader(url, shuffle=True), threading.Event()
    first = {reader[i][0] for i in range(16)}  # The first batch is then in the cache.
    s3.meter.fault = lambda *request: refused.set() or 503
    before = set(threading.enumerate())
    for batch in loader_of(reader, extra=False):
        assert set(batch["image_id"].tolist()) == first
        assert refused.wait(60)
        break
    assert not [one for one in set(threading.enumerate()) - before if "captiondb" in one.name]


def test_a_redirect_is_not_taken_for_the_files_content(s3, url):
    s3.meter.fault = lambda method, path, number: 301 if number < 2 else None
    assert len(LmdbReader(url)) == COUNT


@on_shards
def test_an_index_too_large_to_keep_is_read_row_by_row(s3, url, packed, monkeypatch):
    monkeypatch.setattr("captiondb.runtime.environment.memory_limit", lambda: 1_000_000)
    reader = LmdbReader(url, percentage=20, cache_limit=0)
    assert epoch_of(reader) == epoch_of(LmdbReader(packed / "one.lmdb", percentage=20))
    assert 2824 not in {size for _, _, size in s3.meter.log}  # a whole chunk
