"""Packs that are really stopped, in forked processes."""

import json
import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path

import pytest

from captiondb import CaptionDBError, LmdbReader, LmdbWriter, pack, verify
from captiondb.packing import prepare
from captiondb.store.write import builder
from captiondb.store.write.resume import ResumeLog
from tests.sources.support import write
from tests.store.read.test_damage import flip_byte_in
from tests.support import make_records, run_python, write_coco

RECORDS = [
    (i, None if i % 25 == 3 else data, captions[: i % 4])
    for i, data, captions in make_records(120, 0)
]


@pytest.fixture(autouse=True)
def small_commits(monkeypatch):
    monkeypatch.setattr(builder, "COMMIT_RECORDS", 10)


@pytest.fixture
def source(tmp_path):
    write_coco(tmp_path / "coco", RECORDS)
    return tmp_path / "coco"


def in_child(function):
    def run():
        try:
            function()
        except (CaptionDBError, KeyboardInterrupt):
            os._exit(3)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def stop_at(image_id, source, output, number=signal.SIGKILL, **settings):
    """Run a pack that gets a signal as a worker reaches an image."""

    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stamp_of = prepare.stamp_of

        def stamp(item):
            if item.image_id == image_id:
                os.kill(os.getpid(), number)
            return stamp_of(item)

        prepare.stamp_of = stamp
        pack(source, output, workers=1, **settings)

    process = in_child(run)
    process.join()
    assert process.exitcode != 0


def assert_undisturbed(report, source, **settings):
    expected = pack(
        source, Path(report.output).with_name("expected.lmdb"), overwrite=True, **settings
    )
    for name in ("fingerprint", "count", "captions", "skipped", "uncaptioned"):
        assert getattr(report, name) == getattr(expected, name)
    if expected.skipped:
        assert Path(report.skipped_list).read_text() == Path(expected.skipped_list).read_text()
    assert not list(Path(report.output).parent.glob("*partial"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_pack_leaves_the_old_file_and_goes_on_from_its_last_commit(
    source, tmp_path, number, logs
):
    output = tmp_path / "a.lmdb"
    pack(make_records(1), output)
    before = output.read_bytes()
    for image_id in (40, 90):
        stop_at(image_id, source, output, number, overwrite=True)
        assert output.read_bytes() == before
    report = pack(source, output, overwrite=True, workers=3)
    assert report.resumed >= 70 and any("Resuming" in line for line in logs)
    assert_undisturbed(report, source)
    assert verify(output).ok


@pytest.mark.integration
def test_kills_at_many_points_never_leave_a_wrong_file(source, tmp_path):
    output = tmp_path / "a.lmdb"
    for delay in range(30):
        process = in_child(lambda: pack(source, output))
        time.sleep(0.004 * delay)
        process.kill()
        process.join()
        if output.exists():
            assert len(list(LmdbReader(output))) == 115
            output.unlink()
        elif delay % 4 == 0:
            assert_undisturbed(pack(source, output), source)
            output.unlink()


def test_a_pack_that_hits_a_write_limit_goes_on_once_there_is_room(source, tmp_path):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000))
        pack(source, tmp_path / "a.lmdb")

    process = in_child(limited)
    process.join()
    assert process.exitcode == 3 and not (tmp_path / "a.lmdb").exists()
    report = pack(source, tmp_path / "a.lmdb")
    assert report.resumed
    assert_undisturbed(report, source)


@pytest.mark.parametrize(
    "change",
    [
        *("settings", "image", "missing image", "captions"),
        *("cut short", "damaged", "lost note", "damaged note"),
    ],
)
def test_after_a_change_it_says_so_and_starts_afresh(source, tmp_path, change, logs):
    stop_at(80, source, tmp_path / "a.lmdb")
    annotations = source / "annotations/captions_train2017.json"
    if "image" in change:
        (source / f"train2017/{1 if change == 'image' else 3:012d}.jpg").write_bytes(RECORDS[50][1])
    elif change == "captions":
        annotations.write_text(
            json.dumps(
                json.loads(annotations.read_text().replace("119,", "x,").replace(": x,", ": 119,"))
            )
        )
    elif change == "cut short":
        os.truncate(next(tmp_path.glob("*partial/*/a.lmdb")), 30_000)
    elif change == "damaged":
        flip_byte_in(next(tmp_path.glob("*partial/*/a.lmdb")), RECORDS[5][1][-60:])
    elif change == "lost note":
        max(tmp_path.glob("*partial/*/*.json")).unlink()
    elif change == "damaged note":
        os.truncate(min(tmp_path.glob("*partial/*/*.json")), 100)
    settings = {"codec": "png"} if change == "settings" else {}
    report = pack(source, tmp_path / "a.lmdb", **settings)
    assert report.resumed == 0 and any("afresh" in line for line in logs)
    assert_undisturbed(report, source, **settings)


def test_a_pack_killed_between_a_note_and_its_commit_goes_on_from_the_one_before(source, tmp_path):
    def run():
        add = ResumeLog.add

        def add_and_die(log, number, note):
            add(log, number, note)
            if number == 4:
                os._exit(9)

        ResumeLog.add = add_and_die
        pack(source, tmp_path / "a.lmdb")

    in_child(run).join()
    report = pack(source, tmp_path / "a.lmdb")
    assert report.resumed == 40
    assert_undisturbed(report, source)


def test_a_pack_that_could_not_take_its_place_is_not_packed_again(tmp_path):
    class Overtaken(list):
        def __iter__(self):
            yield from super().__iter__()
            if not output.exists():
                pack(make_records(1), tmp_path / "other.lmdb")
                (tmp_path / "other.lmdb").rename(output)

    records, output = Overtaken(make_records(25)), tmp_path / "a.lmdb"
    with pytest.raises(CaptionDBError, match=r"already exists.*--overwrite.*The finished file is"):
        pack(records, output)
    report = pack(records, output, overwrite=True)
    assert report.resumed == 25 and verify(output).ok
    assert_undisturbed(report, records)


def test_a_file_has_the_same_bytes_whether_or_not_its_pack_could_resume(tmp_path):
    records = make_records(35)
    pack(records, tmp_path / "a.lmdb")
    pack(iter(records), tmp_path / "b.lmdb")
    assert (tmp_path / "a.lmdb").read_bytes() == (tmp_path / "b.lmdb").read_bytes()


def test_a_pack_into_its_own_source_folder_goes_on(tmp_path):
    for number, image, captions in make_records(40, 0):
        write(tmp_path, {f"n{number:02d}.jpg": image, f"n{number:02d}.txt": captions[0]})
    stop_at("n35.jpg", tmp_path, tmp_path / "a.lmdb")
    report = pack(tmp_path, tmp_path / "a.lmdb")
    assert (report.count, report.skipped) == (40, 0) and report.resumed > 0


def leave_a_file_as_release_0_1_did(output):
    """It built the LMDB file itself under this name."""
    with LmdbWriter(output) as writer:
        writer.add(*make_records(1)[0])
        writer.flush()
        unfinished = next(output.parent.glob("*partial/*/out")).read_bytes()
    output.unlink()
    output.with_name("out.captiondb-partial").write_bytes(unfinished)


def leave_shards_as_release_0_1_did(output):
    pack(make_records(1), output, shard_size="100kB")
    (shard,) = json.loads((output / "manifest.json").read_text())["shards"]
    (output / "manifest.json").unlink()
    written = [{"shard": shard, "extra_fields": {}, "ids": [100]}]
    note = [["local", 100_000], written, {"job": {}, "tally": {}, "skips": []}]
    work = {"begun": "", "000000.json": json.dumps(note), "shards@host@x/1.captiondb-partial": ""}
    write(output / ".captiondb-partial", work)


@pytest.mark.parametrize(
    ("leave", "shard_size"),
    [(leave_a_file_as_release_0_1_did, None), (leave_shards_as_release_0_1_did, "100kB")],
)
def test_an_unfinished_pack_of_an_earlier_release_starts_again(
    source, tmp_path, leave, shard_size, logs
):
    leave(tmp_path / "out")
    report = pack(source, tmp_path / "out", shard_size=shard_size)
    assert report.resumed == 0
    assert any("nothing that this release can go on from" in line for line in logs)
    assert_undisturbed(report, source)
    assert not list(tmp_path.rglob("*partial"))
    if shard_size:
        assert (
            len(list((tmp_path / "out").iterdir())) == LmdbReader(report.output).info["shards"] + 1
        )


def test_a_list_resumes_and_a_generator_starts_afresh(tmp_path):
    records = make_records(60, 0)
    for source, resumes in ((records, True), (iter(records), False), (records[::-1], False)):
        stop_at(50, records, tmp_path / "a.lmdb", overwrite=True)
        report = pack(source, tmp_path / "a.lmdb", overwrite=True)
        assert bool(report.resumed) == resumes
        assert_undisturbed(report, source if isinstance(source, list) else records)


def test_a_worker_that_dies_ends_the_pack_and_leaves_no_file(source, tmp_path):
    def transform(record):
        return os._exit(9) if record["image_id"] == 60 else record

    process = in_child(lambda: pack(source, tmp_path / "a.lmdb", transform=transform))
    process.join(60)
    assert process.exitcode == 9 and not (tmp_path / "a.lmdb").exists()
    assert_undisturbed(pack(source, tmp_path / "a.lmdb"), source)


def test_two_packs_to_one_output_cannot_mix(source, tmp_path):
    def records():
        yield from make_records(30)
        with pytest.raises(CaptionDBError, match="another pack"):
            pack(source, tmp_path / "a.lmdb")
        yield from make_records(30, 200)

    assert pack(records(), tmp_path / "a.lmdb").count == 60
    assert verify(tmp_path / "a.lmdb").ok


def test_a_wrapper_around_a_stream_loses_nothing_to_an_earlier_pack(tmp_path):
    class Stream:
        records = iter(make_records(60, 500))

        def __iter__(self):
            return self.records

    stop_at(50, make_records(60, 0), tmp_path / "a.lmdb")
    assert pack(Stream(), tmp_path / "a.lmdb").count == 60


def test_dropping_strict_as_its_error_advises_keeps_the_work(tmp_path, logs):
    records = [*make_records(45), (1, b"", [])]
    with pytest.raises(CaptionDBError, match="drop --strict"):
        pack(records, tmp_path / "a.lmdb", strict=True)
    assert "captiondb-partial" in logs[-1]
    assert pack(records, tmp_path / "a.lmdb").resumed == 40


def test_a_pack_does_not_wait_for_a_process_that_was_killed_holding_tqdms_lock(tmp_path):
    program = """
import os, sys, captiondb
from tqdm import tqdm
from tests.support import make_records
lock = tqdm.get_lock()
if not os.fork():
    lock.acquire()
    os._exit(0)
os.wait()
print(captiondb.pack(make_records(3), sys.argv[1]).count)
"""
    assert run_python("-c", program, tmp_path / "a.lmdb").stdout == "3\n"
