"""Datasets at `hf://`, read through huggingface_hub from a server of the tests' own."""

import json
import os

import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader
from tests.hub import TOKEN, serving
from tests.remote_datasets import FILE, SHARDS, epoch_of
from tests.support import make_records, run_cli, write_coco

pytest.importorskip("huggingface_hub")


@pytest.fixture
def hub(packed, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "5")
    # Another test may have imported it offline. These reach only their own server.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with serving({"main": packed, "refs/pr/1": tmp_path, "v1.0": tmp_path}) as hub:
        yield hub


def reader_of(hub, name, **options):
    return LmdbReader(hub.url + name, storage_options=hub.options, cache_limit=0, **options)


@pytest.mark.parametrize("name", [FILE, SHARDS])
def test_a_subset_costs_its_own_bytes_and_few_requests_to_the_hub(hub, packed, photos, name):
    local = epoch_of(LmdbReader(packed / FILE, percentage=20))
    assert epoch_of(reader_of(hub, f"/{name}", percentage=20)) == local
    used = sum(len(photos[image_id][1]) for batch in local for image_id in batch[0])
    assert sum(size for *_, size in hub.cdn.log) < 1.3 * used
    assert len(hub.server.log) < 15 < 80 < len(hub.cdn.log)


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1"])
def test_a_revision_is_read_and_a_new_reader_sees_a_new_commit(hub, tmp_path, revision):
    for count in (3, 30):
        for name, size in ((FILE, None), (SHARDS, "1MB")):
            captiondb.pack(make_records(count), tmp_path / name, shard_size=size, overwrite=True)
            reader = reader_of(hub, f"@{revision}/{name}", shuffle=False)
            assert (len(reader), reader[-1][0]) == (count, 99 + count)


def test_an_address_that_runs_out_and_a_rate_limit_change_nothing(hub, monkeypatch):
    waits = []
    monkeypatch.setattr("captiondb.fs.retries.pause", waits.append)
    reader = reader_of(hub, f"/{SHARDS}", shuffle=False)
    assert reader.record(0).image_id == 0
    hub.signature += 1
    hub.refusals += [(429, {"RateLimit": '"resolvers";r=0;t=41'}, b"")]
    assert reader.record(9).image_id == 9
    assert len(waits) == 1 and 41 <= waits[0] < 43


def test_a_wrong_token_is_named_at_once_and_never_shown(hub):
    hub.options["token"] = TOKEN + "x"
    with pytest.raises(CaptionDBError, match=r"Check the credentials \(HF_TOKEN") as caught:
        reader_of(hub, f"/{SHARDS}")
    assert TOKEN not in str(caught.value) and len(hub.server.log) <= 2


@pytest.mark.parametrize("name", ["/absent", "/absent.lmdb", "@absent/shards"])
def test_what_is_not_there_is_said_to_be_missing(hub, name):
    with pytest.raises(CaptionDBError, match="does not exist"):
        reader_of(hub, name)


def test_a_source_is_packed_from_the_hub(hub, tmp_path, tmp_path_factory):
    write_coco(tmp_path / "coco", make_records(5))
    out = tmp_path_factory.mktemp("out")
    local = captiondb.pack(tmp_path / "coco", out / "a.lmdb")
    remote = captiondb.pack(f"{hub.url}@v1.0/coco", out / "b.lmdb", storage_options=hub.options)
    assert remote.fingerprint == local.fingerprint


def test_the_command_line_takes_the_endpoint_and_the_token_from_the_environment(hub, tmp_path):
    variables = {"HF_ENDPOINT": hub.server.endpoint, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path)}
    result = run_cli("info", f"{hub.url}/{FILE}", "--json", env=os.environ | variables)
    assert json.loads(result.stdout)["count"] == 400
