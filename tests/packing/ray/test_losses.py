"""Lost workers, nodes and drivers."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

import captiondb
from captiondb import CaptionDBError
from tests.packing.ray.support import SHARD, shards_of, wait_until, write_parquet, write_tar
from tests.services import SECRET
from tests.support import make_records, write_coco

pytestmark = pytest.mark.xdist_group("ray")
RECORDS = make_records(300)


@pytest.fixture
def coco(tmp_path):
    write_coco(tmp_path / "coco", RECORDS)
    return tmp_path / "coco"


def fingerprint_here(source, folder, **settings):
    return captiondb.pack(source, folder / "here.lmdb", overwrite=True, **settings).fingerprint


@pytest.mark.parametrize("lost", ["worker", "node"])
def test_a_loss_in_mid_pack_costs_only_the_shard_under_way(cluster, tmp_path, lost):
    log, killed, raylet = tmp_path / "log", tmp_path / "killed", cluster.second

    def fatal(record):
        with log.open("a") as file:
            print(record["image_id"], file=file)
        if record["image_id"] > 360 and os.getppid() == raylet and not killed.exists():
            killed.write_text(str(record["image_id"]))
            if lost == "node":
                os.kill(raylet, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(600 if record["image_id"] > 360 else 0):  # or one node might do them all
            if killed.exists():
                break
            time.sleep(0.1)
        return record

    write_coco(coco := tmp_path / "more", make_records(600))
    try:
        report = captiondb.pack(
            coco, tmp_path / "out", ray="auto", shard_size=SHARD, transform=fatal
        )
    finally:
        if lost == "node" and killed.exists():
            cluster.second = cluster.add()
    assert report.fingerprint == fingerprint_here(coco, tmp_path)
    assert captiondb.verify(tmp_path / "out").ok
    shards = shards_of(tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "manifest.json",
        *(s["name"] for s in shards),
    }
    # The first 256 records are also a sample for the size of a task.
    again = Counter(map(int, log.read_text().split())) - Counter(
        [*range(100, 700), *range(100, 356)]
    )
    assert int(killed.read_text()) in again
    assert max(again) - min(again) < max(shard["count"] for shard in shards)


def test_a_task_that_always_kills_its_worker_ends_the_pack_with_one_line(cluster, tmp_path):
    write_coco(tmp_path / "coco", RECORDS[:2])
    with pytest.raises(CaptionDBError, match=r"^\S+out: a Ray task failed: [^\n]+ again\.$"):
        captiondb.pack(
            tmp_path / "coco", tmp_path / "out", ray="auto", transform=lambda _: os._exit(1)
        )
    assert not (tmp_path / "out").exists()


def test_a_killed_driver_goes_on_from_the_finished_shards_and_no_secret_is_kept(
    cluster, coco, tmp_path, s3
):
    release, url, folder = threading.Event(), f"{s3.url}/out", s3.folder / "out"

    def hold_the_first_shard(method, path, number):
        if method == "PUT" and "/shard-0000000000." in path:
            release.wait(200)
            return 503
        return None

    s3.meter.fault = hold_the_first_shard
    flags = "-o", url, "--ray", cluster.address, "--shard-size", str(SHARD)
    command = [sys.executable, "-m", "captiondb", "pack", coco, *flags]
    patient = os.environ | {"CAPTIONDB_RETRY_SECONDS": "300"}
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=patient) as driver:
        try:
            wait_until(lambda: len(list(folder.glob("*partial/*.json"))) >= 4 or driver.poll())
        finally:
            driver.kill()
    s3.meter.fault = lambda *request: None
    release.set()
    assert driver.returncode == -signal.SIGKILL
    notes = {path: path.read_bytes() for path in folder.glob("*partial/*.json")}
    finished = {path.name for path in folder.glob("*.lmdb") if "-0000000000." not in path.name}
    assert notes and not (folder / "manifest.json").exists()

    s3.meter.log.clear()
    report = captiondb.pack(coco, url, ray=cluster.address, shard_size=SHARD)
    assert report.fingerprint == fingerprint_here(coco, tmp_path)
    assert report.resumed == sum(s["count"] for s in shards_of(folder) if s["name"] in finished) > 0
    assert finished.isdisjoint(p.rpartition("/")[2] for m, p, _ in s3.meter.log if m == "PUT")
    files = [path for top in (cluster.folder, folder) for path in top.rglob("*") if path.is_file()]
    assert any(path.name.startswith("worker-") for path in files)
    assert not any(
        SECRET.encode() in data for data in [*notes.values(), *map(Path.read_bytes, files)]
    )


def test_storage_options_reach_the_workers_for_source_and_output(
    cluster, tmp_path, s3, monkeypatch
):
    for number in range(3):
        members = {f"{i}.jpg": data for i, data, _ in RECORDS[number * 50 :][:50]}
        write_tar(s3.folder / f"tars/{number}.tar", members)
    options = {"endpoint_url": s3.meter.endpoint, "key": os.environ["AWS_ACCESS_KEY_ID"]}
    options["secret"] = SECRET
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the one")
    report = captiondb.pack(
        f"{s3.url}/tars", f"{s3.url}/out", ray="auto", shard_size=SHARD, storage_options=options
    )
    assert report.fingerprint == fingerprint_here(s3.folder / "tars", tmp_path)
    logs = [path for path in cluster.folder.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in logs)


def stop_at_the_last_image(coco, output, ray):
    last = coco / f"train2017/{399:012d}.jpg"
    last.write_bytes(b"")
    with pytest.raises(CaptionDBError, match="image_id 399"):
        captiondb.pack(coco, output, ray=ray, shard_size=SHARD, strict=True)
    last.write_bytes(RECORDS[-1][1])
    assert list(output.glob("*partial/*.json"))


def test_running_again_packs_only_the_parts_whose_files_changed(cluster, coco, tmp_path):
    stop_at_the_last_image(coco, output := tmp_path / "out", "auto")
    (coco / f"train2017/{200:012d}.jpg").write_bytes(RECORDS[1][1])
    before = {path.name: path.stat().st_mtime_ns for path in output.glob("*.lmdb")}
    report = captiondb.pack(coco, output, ray="auto", shard_size=SHARD)
    assert report.fingerprint == fingerprint_here(coco, tmp_path)
    shards = shards_of(output)
    untouched = [
        s for s in shards if before.get(s["name"]) == (output / s["name"]).stat().st_mtime_ns
    ]
    assert report.resumed == sum(shard["count"] for shard in untouched)
    assert len(untouched) == len(before) - 1 > 2
    assert report.captions == sum(len(captions) for *_, captions in RECORDS)


def test_parquet_goes_on_with_its_ids_and_its_skips(cluster, tmp_path):
    def write(number, bad):
        rows = [
            {"image": data[:300] if i in bad else data, "caption": captions[0]}
            for i, data, captions in RECORDS[number * 150 :][:150]
        ]
        write_parquet(tmp_path / f"rows/{number}.parquet", rows, 10)

    write(0, [120])
    write(1, [])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("captiondb.store.write.sharded.ShardSink.finish", interrupt)
        captiondb.pack(tmp_path / "rows", tmp_path / "out", ray="auto", shard_size=SHARD)
    write(1, [390])
    report = captiondb.pack(tmp_path / "rows", tmp_path / "out", ray="auto", shard_size=SHARD)
    assert report.fingerprint == fingerprint_here(tmp_path / "rows", tmp_path)
    assert 0 < report.resumed < report.count and report.skipped == 2


def interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("first", "second", "settings"),
    [("auto", None, {}), (None, "auto", {}), ("auto", "auto", {"codec": "png"})],
)
def test_the_notes_of_another_kind_of_pack_are_not_gone_on_from(
    cluster, coco, tmp_path, first, second, settings
):
    stop_at_the_last_image(coco, output := tmp_path / "out", first)
    report = captiondb.pack(coco, output, ray=second, shard_size=SHARD, **settings)
    assert (report.resumed, report.fingerprint) == (0, fingerprint_here(coco, tmp_path, **settings))
    assert len(list(output.iterdir())) == len(shards_of(output)) + 1
