"""Each kind of source gives on Ray what it gives on one machine."""

import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import captiondb
from captiondb import CaptionDBError, LmdbReader
from tests.packing.ray.support import (
    SHARD,
    assert_same_as_here,
    shards_of,
    write_parquet,
    write_tar,
)
from tests.support import image_bytes, make_records, picture, write_coco

pytestmark = pytest.mark.xdist_group("ray")
RECORDS = make_records(150)


def with_faults(records):
    faults = {110: None, 170: b"no picture", 240: records[0][1][:300]}
    return [(i, faults.get(i, data), [] if i == 120 else texts) for i, data, texts in records]


@pytest.mark.parametrize("settings", [{}, {"id_column": "@position", "workers": 4}])
def test_annotations_at_a_relative_path_pack_as_on_one_machine(
    cluster, tmp_path, monkeypatch, settings
):
    write_coco(tmp_path / "coco", with_faults(RECORDS))
    (tmp_path / "coco/train2017/stray.jpg").write_bytes(RECORDS[0][1])
    monkeypatch.chdir(tmp_path)
    assert len(assert_same_as_here("coco", Path(), cluster, **settings)) == 147
    assert Path("there.unlisted.jsonl").read_text().count("stray.jpg") == 1


def test_a_zip_packs_as_on_one_machine(cluster, tmp_path):
    write_coco(tmp_path / "coco", with_faults(RECORDS))
    source = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "coco")
    assert len(assert_same_as_here(source, tmp_path, cluster)) == 147


@pytest.mark.parametrize("settings", [{}, {"id_column": "@position"}, {"caption_column": "alt"}])
def test_tars_pack_as_on_one_machine(cluster, tmp_path, logs, settings):
    for number in range(6):
        members = {}
        for image_id, data, captions in with_faults(RECORDS)[number * 25 :][:25]:
            # The first tar makes ids text, and only the fourth has the field `alt`.
            fields = {"image_id": image_id if number else f"n{image_id}"}
            fields |= {"alt": "other"} if number == 3 else {}
            members |= {f"{image_id}.jpg": data} if data else {}
            members |= {f"{image_id}.txt": " ".join(captions).encode(), f"{image_id}.npy": b"0"}
            members[f"{image_id}.json"] = json.dumps(fields).encode()
        write_tar(tmp_path / f"tars/{number}.tar", members)
    os.truncate(tmp_path / "tars/4.tar", 50_000)
    records = assert_same_as_here(tmp_path / "tars", tmp_path, cluster, **settings)
    assert records[-1].image_id == "249" or "id_column" in settings
    here, there = (message for message in logs if ".npy" in message)
    assert here == there


@pytest.mark.parametrize(
    ("named", "settings"),
    [
        (False, {"split": "all"}),
        (True, {"split": "all"}),
        (True, {"id_column": "@position", "split": "train"}),
    ],
    ids=["by hash", "by name", "one split"],
)
def test_parquet_packs_as_on_one_machine_though_records_cross_row_groups(
    cluster, tmp_path, named, settings
):
    rows = [
        {
            # Names repeat, a row with two images is bad, and whole groups are of another split.
            "image": [{"bytes": data, "path": f"{i % 70}.jpg" if named else None}]
            + [{"bytes": b"another", "path": None}] * (i % 13 == 0),
            "caption": caption,
            "split": "test" if 150 <= i < 170 else "train",
        }
        for i, data, captions in RECORDS
        for caption in captions
    ]
    write_parquet(tmp_path / "table/0.parquet", rows[:152], 5)
    write_parquet(tmp_path / "table/1.parquet", rows[152:], 7)
    arguments = tmp_path / "table", tmp_path, cluster, 200_000
    records = assert_same_as_here(*arguments, max_skipped=24, **settings)
    wanted = [
        r for r in RECORDS if r[0] % 13 and not ("id_column" in settings and 150 <= r[0] < 170)
    ]
    assert [record.captions for record in records] == [captions for *_, captions in wanted]


def test_the_rows_of_a_picture_are_joined_though_they_lie_in_different_files(cluster, tmp_path):
    for number in range(2):
        rows = [{"image": data, "caption": f"{c[0]} {number}"} for _, data, c in RECORDS]
        write_parquet(tmp_path / f"table/{number}.parquet", rows[:: -1 if number else 1], 10)
    records = assert_same_as_here(tmp_path / "table", tmp_path, cluster)
    assert [r.captions for r in records] == [[f"{c[0]} {n}" for n in (0, 1)] for *_, c in RECORDS]


def test_parquet_that_names_its_images_packs_as_on_one_machine(cluster, tmp_path):
    write_coco(tmp_path, RECORDS)
    rows = [{"image": f"train2017/{i:012d}.jpg", "caption": c[0]} for i, _, c in RECORDS]
    write_parquet(tmp_path / "names.parquet", rows, 20)
    assert len(assert_same_as_here(tmp_path / "names.parquet", tmp_path, cluster)) == 150


@pytest.mark.parametrize("kind", ["file", "split", "view", "subclass"])
def test_a_packed_dataset_packs_as_on_one_machine(cluster, tmp_path, kind):
    class Mirrored(LmdbReader):
        def __getitem__(self, index):
            image_id, image, captions = super().__getitem__(index)
            return image_id, image[:, ::-1], captions

    path = tmp_path / "old.lmdb"
    captiondb.pack([(*r, {"split": "val" if r[0] < 130 else "train"}) for r in RECORDS], path)
    readers = {"view": LmdbReader(path, percentage=80), "subclass": Mirrored(path)}
    settings = {"split": "train", "id_column": "@position"} if kind == "split" else {}
    records = assert_same_as_here(readers.get(kind, path), tmp_path, cluster, **settings)
    assert len(records) == (120 if kind in ("split", "view") else 150)


def test_a_transform_runs_on_both_nodes_and_its_error_keeps_its_type(cluster, tmp_path):
    def odd_only(record):
        (tmp_path / f"{os.getppid()}.parent").touch()
        return record | {"seen": True} if record["image_id"] % 2 else None

    write_coco(tmp_path / "coco", make_records(300))
    records = assert_same_as_here(tmp_path / "coco", tmp_path, cluster, transform=odd_only)
    assert [record.image_id for record in records] == list(range(101, 400, 2))
    assert len({path.stem for path in tmp_path.glob("*.parent")} - {str(os.getppid())}) == 2

    def failing(record):
        return record if 1 / (record["image_id"] - 390) else None

    with pytest.raises(ZeroDivisionError, match="image_id 390"):
        captiondb.pack(tmp_path / "coco", tmp_path / "no", ray="auto", transform=failing)
    assert not (tmp_path / "no").exists()


def test_images_that_are_in_the_driver_are_packed_there(cluster, tmp_path, logs):
    assert len(assert_same_as_here(RECORDS, tmp_path, cluster)) == 150
    assert any("packed here" in message for message in logs)


@pytest.mark.parametrize("fault", ["strict", "duplicate", "near duplicate", "type", "all bad"])
def test_a_fault_gives_the_error_that_it_gives_on_one_machine(cluster, tmp_path, fault):
    write_coco(tmp_path, with_faults(RECORDS))
    records = [[i, tmp_path / f"train2017/{i:012d}.jpg", captions] for i, _, captions in RECORDS]
    records[140 - 1][0] = {"duplicate": 101, "near duplicate": 238, "type": "x"}.get(fault, 239)
    records = [[i, "nowhere", c] for i, _, c in records] if fault == "all bad" else records
    messages = []
    for ray in None, cluster.address:
        with pytest.raises(CaptionDBError) as caught:
            captiondb.pack(
                iter(records), tmp_path / "out", ray=ray, shard_size=SHARD, strict=fault == "strict"
            )
        messages.append(str(caught.value))
        assert not (tmp_path / "out").exists()
    if fault == "near duplicate":
        assert "duplicate image_id 238, in record 137 " in messages[1]
    else:
        assert messages[0] == messages[1]


def test_a_split_that_no_piece_has_is_refused(cluster, tmp_path):
    rows = [{"image": data, "caption": c[0], "split": "train"} for _, data, c in RECORDS]
    write_parquet(tmp_path / "rows.parquet", rows, 75)
    with pytest.raises(CaptionDBError, match=r"no split 'test' \(found: train\)"):
        captiondb.pack(tmp_path / "rows.parquet", tmp_path / "out", ray="auto", split="test")


@pytest.mark.parametrize("kind", ["images", "tar", "output"])
def test_a_path_that_the_workers_cannot_see_is_an_error_and_no_skip(cluster, tmp_path, kind):
    write_coco(tmp_path, RECORDS[:3])
    write_tar(tmp_path / "0.tar", {"a.jpg": RECORDS[0][1], "a.txt": b"a"})
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        private = Path(f"/proc/self/fd/{descriptor}")  # Another process has no such folder.
        images = (tmp_path if kind == "output" else private) / "train2017"
        source = private / "0.tar" if kind == "tar" else [(1, images / f"{100:012d}.jpg", ["a"])]
        with pytest.raises(CaptionDBError, match="path that every node shares"):
            captiondb.pack(source, (private if kind == "output" else tmp_path) / "out", ray="auto")
    finally:
        os.close(descriptor)


@pytest.mark.parametrize("settings", [{"short_edge_size": 64}, {"codec": "raw"}])
def test_shards_are_nearly_full_whatever_packing_does_to_sizes(cluster, tmp_path, settings):
    data = [image_bytes(picture(96, 128, seed)) for seed in range(20)]
    size = 4_000_000 if "codec" in settings else 1_000_000
    for number in range(40):
        members = {f"{number}-{i}.jpg": one for i, one in enumerate(data)}
        write_tar(tmp_path / f"tars/{number:02d}.tar", members)
    captiondb.pack(tmp_path / "tars", tmp_path / "out", ray="auto", shard_size=size, **settings)
    *sizes, _ = (shard["size"] for shard in shards_of(tmp_path / "out"))
    assert len(sizes) >= 2 and all(0.65 * size < one <= size for one in sizes), sizes


def held_and_read(work):
    """The most bytes that this process held in Python at once, and those that it read."""

    def read():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = read()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1], read() - before
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["coco", "zip", "tar", "parquet", "packed", "ray"])
def test_the_driver_neither_reads_nor_holds_as_much_as_one_image(cluster, tmp_path, kind):
    noise = np.random.default_rng(0).integers(0, 256, (3, 1500, 1500, 3), np.uint8)
    records = [(i, image_bytes(pixels, "BMP"), ["noise"]) for i, pixels in enumerate(noise)]
    source = tmp_path / "source"
    if kind in ("coco", "zip"):
        write_coco(source, records)
        source = shutil.make_archive(source, "zip", source) if kind == "zip" else source
    elif kind == "tar":
        write_tar(source / "0.tar", {f"{i}.bmp": data for i, data, _ in records})
    elif kind == "parquet":
        write_parquet(
            source / "0.parquet", [{"image": r[1], "text": f"a {r[0]}"} for r in records], 1
        )
    else:
        captiondb.pack(records, source)
        if kind == "ray":
            source = captiondb.to_ray(LmdbReader(source), stored=True).materialize()

    def pack(name, **settings):
        assert captiondb.pack(source, tmp_path / name, **settings).count == 3

    image = len(records[0][1])
    assert held_and_read(lambda: pack("here.lmdb"))[0] > image
    assert max(held_and_read(lambda: pack("there", ray="auto"))) < image / 2


def test_the_driver_runs_only_a_few_tasks_ahead_of_the_workers(cluster, tmp_path):
    write_coco(tmp_path, RECORDS[:1])
    log, leads = tmp_path / "log", []
    log.touch()

    def counted(record):
        with log.open("ab") as file:
            file.write(b".")
        return record

    def stream():
        for number in range(1500):
            leads.append(number - log.stat().st_size)
            yield number, tmp_path / f"train2017/{100:012d}.jpg", ["the same"]

    captiondb.pack(stream(), tmp_path / "out", ray="auto", shard_size=SHARD, transform=counted)
    # Two nodes have four tasks under way, and the fifth is being made.
    assert max(leads[300:]) <= 5 * max(shard["count"] for shard in shards_of(tmp_path / "out"))


def test_a_source_in_the_drivers_memory_is_packed_there(cluster, small_file, tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.pipe_file(path := f"/{tmp_path.name}/a.lmdb", small_file.read_bytes())
    report = captiondb.pack(f"memory:/{path}", tmp_path / "out", ray=cluster.address)
    assert report.fingerprint == LmdbReader(small_file).info["fingerprint"]
