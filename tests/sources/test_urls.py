"""Sources at URLs. What a local copy of each gives is the reference."""

import gzip
import io
import json
import pickle
import shutil
import tempfile
import threading
import uuid
from collections import Counter
from pathlib import Path

import pytest

from captiondb import CaptionDBError, LmdbReader, pack
from captiondb.fs.retries import Unreachable
from captiondb.packing.prepare import prepare_all
from captiondb.packing.settings import make_settings
from captiondb.sources.base import SourceOptions
from captiondb.sources.detect import open_captions, open_source
from captiondb.sources.formats import webdataset
from captiondb.store.write import builder
from tests.services import KEY, SECRET
from tests.sources.support import A, B, C, Read, jpeg, json_lines, tar_bytes, write, zip_bytes
from tests.support import make_records, run_cli, write_coco
from tests.websites import site  # noqa: F401

# ruff: noqa: F811

PICTURES = {"a.jpg": A, "b c.jpg": B, "\u732b#1.jpg": C, "broken.jpg": A[:300], "empty.jpg": b""}
NAMES = [*PICTURES, "gone.jpg"]
TABLE = "image,caption,score\n" + "".join(f"{name},of {name},{len(name)}\n" for name in NAMES)
COCO = {
    "images": [{"id": i, "file_name": name} for i, name in enumerate(NAMES)],
    "annotations": [{"image_id": i, "caption": name} for i, name in enumerate(NAMES)],
}
SIDECARS = PICTURES | {f"{name[:-4]}.txt": f"of {name}" for name in NAMES}


def under(folder, files=PICTURES):
    return {f"{folder}/{name}": data for name, data in files.items()}


def shard(first, count=3, mode="w"):
    samples = ({f"{i}.jpg": jpeg(i), f"{i}.txt": f"of {i}"} for i in range(first, first + count))
    return tar_bytes([item for sample in samples for item in sample.items()], mode)


def parquet_bytes(first):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"id": i, "image": jpeg(i), "caption": f"of {i}"} for i in range(first, first + 4)]
    parquet.write_table(arrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


TARS = {"s-00.tar": shard(0), "s-01.tar": shard(3)[:4000], "s-02.tar": shard(6, mode="w:gz")}
# The source's name below the root, and the files there.
LAYOUTS = {
    "coco": (
        "",
        {"annotations/captions_val2017.json": COCO, "val2017/x.jpg": A} | under("val2017"),
    ),
    "coco zips": (
        "",
        {
            "annotations_trainval2017.zip": zip_bytes({"annotations/captions_val2017.json": COCO}),
            "val2017.zip": zip_bytes(under("val2017")),
        },
    ),
    "table": ("t.csv.gz", {"t.csv.gz": gzip.compress(TABLE.encode())} | under("images")),
    "paths that go up": (
        "lists/t.csv",
        {"lists/t.csv": TABLE.replace("\n", "\n../pics/")[:-8]} | under("pics"),
    ),
    "image folders": (
        "",
        {f"{f}/metadata.jsonl": json_lines({"file_name": "a.jpg", "text": f}) for f in ("x y", "z")}
        | {"x y/a.jpg": A, "z/a.jpg": B},
    ),
    "sidecars": ("", under("x/y", SIDECARS)),
    "zip": ("set.zip", {"set.zip": zip_bytes(SIDECARS)}),
    "tars in braces": ("s-{00..02}.tar", TARS),
    "tars with a star": ("s-*.tar", TARS),
    "tars in a folder": ("", TARS),
    "parquet": ("{0,4}.parquet", lambda: {f"{i}.parquet": parquet_bytes(i) for i in (0, 4)}),
}


def lay_out(root, layout):
    name, files = LAYOUTS[layout]
    write(root / "set", files() if callable(files) else files)
    return f"set/{name}"


def outcome(root, name, tmp_path, **settings):
    report = pack(f"{root}/{name}", tmp_path / f"{uuid.uuid4().hex}.lmdb", **settings)
    lines = Path(report.skipped_list).read_text().splitlines() if report.skipped else []
    skips = [json.loads(line.replace(str(root), "")) for line in lines]
    return report.format, report.fingerprint, report.count, skips


def gets(meter, suffix):
    return [entry for entry in meter.log if entry[0] == "GET" and entry[1].endswith(suffix)]


@pytest.fixture
def impatient(monkeypatch, s3):
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "0.05")
    monkeypatch.setattr("captiondb.fs.retries._gave_up", {})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("server", ["s3", "site"])
def test_a_url_gives_the_records_and_skips_of_a_local_copy(request, server, layout, tmp_path):
    place = request.getfixturevalue(server)
    name = lay_out(place.folder, layout)
    assert outcome(place.url, name, tmp_path) == outcome(place.folder, name, tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_and_file_urls_do_so_too(layout, tmp_path):
    system, root = pytest.importorskip("fsspec").filesystem("memory"), uuid.uuid4().hex
    name = lay_out(tmp_path, layout)
    for path in filter(Path.is_file, (tmp_path / "set").rglob("*")):
        system.pipe_file(f"/{root}/{path.relative_to(tmp_path)}", path.read_bytes())
    expected = outcome(tmp_path, name, tmp_path)
    assert outcome(f"memory://{root}", name, tmp_path) == expected
    assert outcome(f"file://{tmp_path}", name, tmp_path)[:3] == expected[:3]
    system.rm(f"/{root}", recursive=True)


@pytest.mark.parametrize(
    "layout", ["coco", "table", "paths that go up", "zip", "tars in braces", "parquet"]
)
def test_named_files_need_no_index_of_their_folder(site, layout, tmp_path):
    name, site.server.lists = lay_out(site.folder, layout), False
    assert outcome(site.url, name, tmp_path) == outcome(site.folder, name, tmp_path)


@pytest.mark.parametrize("layout", ["sidecars", "tars with a star"])
def test_a_page_of_links_is_not_taken_for_an_index(site, layout, tmp_path):
    name = lay_out(site.folder, layout)
    (site.folder / "set/index.html").write_text('<a href="s-00.tar">one of them</a>')
    with pytest.raises(CaptionDBError, match="folder that its server lists"):
        pack(f"{site.url}/{name}", tmp_path / "a.lmdb")


def test_images_in_a_folder_that_is_not_listed_are_not_called_missing(site, tmp_path):
    write(site.folder, {"t.csv": TABLE, "pics/index.html": "no index"} | under("pics"))
    with pytest.raises(CaptionDBError, match=r"cannot be listed.*--images"):
        pack(f"{site.url}/t.csv", tmp_path / "a.lmdb")
    told = outcome(site.url, "t.csv", tmp_path, images=f"{site.url}/pics")
    assert told == outcome(site.folder, "t.csv", tmp_path)


@pytest.mark.parametrize("images", ["pics", "pics.zip"])
def test_images_may_be_at_a_url_and_their_table_on_disk(s3, images, tmp_path):
    write(s3.folder, under("pics") | {"pics.zip": zip_bytes(PICTURES)})
    write(tmp_path, {"t.csv": TABLE})
    found = Read(tmp_path / "t.csv", images=f"{s3.url}/{images}")
    assert found.records == {name: (data, [f"of {name}"]) for name, data in PICTURES.items()}
    assert [(skip.image_id, skip.reason) for skip in found.skips] == [("gone.jpg", "missing file")]
    assert Read([(1, "a.jpg", ["x"])], images=f"{s3.url}/pics").records == {1: (A, ["x"])}


def test_captions_are_edited_from_a_url(s3, tmp_path):
    pack([("a.jpg", A, ["old"])], tmp_path / "a.lmdb")
    write(s3.folder, {"t.csv": TABLE})
    assert (
        run_cli(
            "edit", tmp_path / "a.lmdb", "--captions", f"{s3.url}/t.csv", "--in-place"
        ).returncode
        == 0
    )
    assert LmdbReader(tmp_path / "a.lmdb")[0][2] == ["of a.jpg"]


@pytest.mark.parametrize("name", ["nothing", "t.csv", "s-{00..03}.tar", "*.parquet"])
def test_what_is_not_there_is_named(s3, name, tmp_path):
    write(s3.folder, TARS)
    with pytest.raises(CaptionDBError, match=r"does not exist\. Check the URL"):
        pack(f"{s3.url}/{name}", tmp_path / "a.lmdb")


def test_a_folder_is_listed_once_and_an_image_costs_one_request(s3, tmp_path):
    write_coco(s3.folder, make_records(60))
    assert pack(s3.url, tmp_path / "a.lmdb").count == 60
    assert len(gets(s3.meter, ".jpg")) == 60 and len(s3.meter.log) <= 60 + 12


def test_a_zips_member_costs_one_request_and_a_tars_none(s3, tmp_path):
    pictures = {f"{i}.jpg": jpeg(i) for i in range(40)}
    write(s3.folder, {"a.zip": zip_bytes(pictures), "a.tar": shard(0, 40)})
    for name, most in (("a.zip", 40 + 8), ("a.tar", 5)):
        s3.meter.log.clear()
        assert pack(f"{s3.url}/{name}", tmp_path / f"{name}.lmdb").count == 40
        assert len(s3.meter.log) <= most


def test_a_tar_too_large_to_keep_is_read_in_ranges(s3, tmp_path, monkeypatch):
    write(s3.folder, {"a.tar": shard(0, 200)})
    expected = outcome(s3.folder, "a.tar", tmp_path)
    monkeypatch.setattr(webdataset, "_LARGEST_DOWNLOAD", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "no room"))
    assert outcome(s3.url, "a.tar", tmp_path) == expected and len(s3.meter.log) < 10


def test_no_room_for_a_download_is_no_damaged_tar(s3, tmp_path, monkeypatch):
    write(s3.folder, TARS)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "no room"))
    with pytest.raises(Unreachable, match="TMPDIR"):
        Read(s3.url)


def test_more_images_are_asked_for_at_once_than_there_are_workers(s3, tmp_path):
    write_coco(s3.folder, make_records(16))
    together = threading.Barrier(16, timeout=10)

    def hold(method, path, number):
        if path.endswith(".jpg"):
            together.wait()

    s3.meter.fault = hold
    assert pack(s3.url, tmp_path / "a.lmdb", workers=1).count == 16


def test_a_file_over_the_limit_is_skipped_unread(s3, tmp_path):
    write(s3.folder, {"a.jpg": A, "b.jpg": B + bytes(50_000)})
    skips = outcome(s3.url, "", tmp_path, max_file_size=10_000)[3]
    assert "--max-file-size" in skips[0]["reason"] and not gets(s3.meter, "b.jpg")


@pytest.mark.parametrize(
    ("server", "fault", "layout"),
    [
        *(("s3", "short", "coco zips"), ("s3", "short", "parquet"), ("s3", 503, "sidecars")),
        *(("site", "short", "table"), ("site", "short", "tars in braces")),
    ],
)
def test_passing_failures_change_nothing(request, server, fault, layout, tmp_path):
    place, spoilt = request.getfixturevalue(server), Counter()
    name = lay_out(place.folder, layout)

    def every_third_request(method, path, number):
        spoilt[path] += method == "GET"
        return fault if method == "GET" and spoilt[path] % 3 == 1 else None

    place.meter.fault = every_third_request
    assert outcome(place.url, name, tmp_path) == outcome(place.folder, name, tmp_path)


@pytest.mark.parametrize(
    ("layout", "suffix"),
    [
        *(("coco", "a.jpg"), ("coco zips", "/val2017.zip"), ("sidecars", "a.txt")),
        *(("tars in a folder", "s-02.tar"), ("parquet", "4.parquet"), ("table", ".gz")),
    ],
)
@pytest.mark.parametrize("fault", ["short", 404])
def test_a_lasting_failure_ends_the_pack_and_skips_nothing(
    s3, impatient, layout, suffix, fault, tmp_path
):
    name = lay_out(s3.folder, layout)
    s3.meter.fault = lambda method, path, _: (
        fault if (method, path[-len(suffix) :]) == ("GET", suffix) else None
    )
    with pytest.raises(Unreachable, match=suffix):
        pack(f"{s3.url}/{name}", tmp_path / "a.lmdb")
    assert not (tmp_path / "a.lmdb").exists()


def test_a_zip_that_is_replaced_meanwhile_is_not_called_damaged(s3):
    write(s3.folder, {"a.zip": zip_bytes({"a.jpg": A, "b.jpg": B})})
    items = list(open_source(f"{s3.url}/a.zip", SourceOptions()).items)
    write(s3.folder, {"a.zip": zip_bytes({"a.jpg": B, "b.jpg": A})})
    with pytest.raises(Unreachable, match="changed"):
        list(prepare_all("a.zip", make_settings(), items[:1]))


@pytest.mark.parametrize("name", ["pics", "pics.zip"])
@pytest.mark.parametrize("at_url", [False, True])
def test_items_pickle_small_and_their_images_unread(s3, name, at_url):
    pictures = {f"{i:03d}.jpg": jpeg(i) + bytes(i) for i in range(200)}
    write(s3.folder, {name: zip_bytes(pictures)} if ".zip" in name else under(name, pictures))
    source = f"{s3.url if at_url else s3.folder}/{name}"
    item = list(open_source(source, SourceOptions()).items)[7]
    data = pickle.dumps(item)
    assert not gets(s3.meter, ".jpg") and len(data) < 1500
    s3.meter.log.clear()
    ((_, entry),) = prepare_all(source, make_settings(codec="copy"), [pickle.loads(data)])
    assert entry.image.data == pictures["007.jpg"] and len(s3.meter.log) == at_url


@pytest.mark.parametrize("server", ["s3", "site"])
@pytest.mark.parametrize("changed", [False, True])
def test_a_stopped_pack_goes_on_unless_an_image_has_changed(
    request, server, changed, tmp_path, monkeypatch
):
    place = request.getfixturevalue(server)
    monkeypatch.setattr(builder, "COMMIT_RECORDS", 10)
    write_coco(place.folder, make_records(40, 0))
    place.meter.fault = lambda method, path, number: 403 if path.endswith("035.jpg") else None
    with pytest.raises(Unreachable):
        pack(place.url, tmp_path / "a.lmdb", workers=0)
    place.meter.fault, place.meter.log = lambda *request: None, []
    if changed:
        (place.folder / f"train2017/{3:012d}.jpg").write_bytes(A)
    report = pack(place.url, tmp_path / "a.lmdb")
    assert report.resumed == (0 if changed else 30)
    assert report.fingerprint == pack(place.folder, tmp_path / "b.lmdb").fingerprint
    assert server == "site" or len(gets(place.meter, ".jpg")) == 40 - report.resumed


@pytest.mark.parametrize("layout", ["coco", "zip", "tars in braces"])
def test_a_login_and_a_query_are_never_shown(site, layout, tmp_path, logs):
    url = site.url.replace("://", "://me:hunter2@") + f"/{lay_out(site.folder, layout)}?sig=hunter3"
    (output := tmp_path / "out").mkdir()
    site.meter.fault = lambda method, path, number: 400 if number > 0 else None
    with pytest.raises(CaptionDBError) as caught:
        pack(url, output / "a.lmdb")
    site.meter.fault = lambda *request: None
    report = pack(url, output / "a.lmdb")
    written = b"".join(path.read_bytes() for path in output.iterdir())
    assert report.skipped and b"hunter" not in written
    assert "hunter" not in f"{logs} {report!r} {caught.value}"


def test_storage_options_reach_the_server_and_no_message(s3, tmp_path, monkeypatch, logs):
    name = lay_out(s3.folder, "coco")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    with pytest.raises(CaptionDBError, match="credentials"):
        pack(f"{s3.url}/{name}", tmp_path / "a.lmdb")
    found = outcome(s3.url, name, tmp_path, storage_options={"key": KEY, "secret": SECRET})
    assert found == outcome(s3.folder, name, tmp_path) and SECRET not in f"{logs} {found}"


@pytest.mark.parametrize("name", ["one.lmdb", "shards", "shards/manifest.json"])
def test_a_packed_dataset_is_read_in_few_requests_and_only_once(s3, packed, name, tmp_path):
    shutil.copytree(packed, s3.folder, dirs_exist_ok=True)
    expected = LmdbReader(packed / "one.lmdb").info
    for root in (packed, s3.url):
        assert outcome(root, name, tmp_path)[:2] == ("captiondb", expected["fingerprint"])
    assert len(s3.meter.log) < 100 and s3.meter.bytes_sent < 1.3 * expected["size"]


def test_a_packed_datasets_captions_come_without_its_images(s3, url, photos):
    found = Read(url, open_captions)
    assert found.captions == {image_id: captions for image_id, _, captions, _ in photos}
    assert s3.meter.bytes_sent < sum(len(record[1]) for record in photos) / 3


def test_shards_without_their_manifest_are_no_dataset(packed, tmp_path):
    (shutil.copytree(packed / "shards", tmp_path / "copy") / "manifest.json").unlink()
    with pytest.raises(CaptionDBError, match="unfinished"):
        pack(tmp_path / "copy", tmp_path / "a.lmdb")
