"""Exports from shards and URLs, and to URLs. One from a file to a disk is the reference."""

import pytest

from captiondb import CaptionDBError, export, pack
from tests.services import KEY, SECRET
from tests.sources.support import write
from tests.support import make_records

OUTPUTS = {
    "coco": ("out", "out/annotations/captions_train2017.json"),
    "folder": ("out", "out/metadata.jsonl"),
    "webdataset": ("out/s-%02d.tar", "out/s-00.tar"),
    "parquet": ("out/a.parquet", "out/a.parquet"),
    "virtex": ("out/a.lmdb", "out/a.lmdb"),
}
SEVERAL = ["coco", "folder", "webdataset"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    pack(make_records(10), path := tmp_path_factory.mktemp("source") / "a.lmdb")
    return path


def files(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def run(source, root, format, **options):
    limits = {"max_count": 4} if format == "webdataset" else {}
    if format == "parquet":
        pytest.importorskip("pyarrow")
    return export(source, f"{root}/{OUTPUTS[format][0]}", format=format, **limits, **options)


def test_an_export_from_a_url_equals_one_from_disk_and_takes_few_requests(
    s3, url, packed, tmp_path
):
    run(packed / "one.lmdb", tmp_path / "file", "coco")
    run(packed / "shards", tmp_path / "shards", "coco")
    assert run(url, tmp_path / "url", "coco").count == 400
    assert files(tmp_path / "url") == files(tmp_path / "shards") == files(tmp_path / "file")
    assert len(s3.meter.log) < 300


@pytest.mark.parametrize("format", OUTPUTS)
def test_an_export_to_a_url_equals_one_to_disk_and_ends_with_what_is_opened_first(
    s3, source, format, tmp_path
):
    there, here = run(source, s3.url, format), run(source, tmp_path / "disk", format)
    assert files(s3.folder) == files(tmp_path / "disk")
    assert (there.size, there.output) == (
        here.size,
        here.output.replace(str(tmp_path / "disk"), s3.url),
    )
    uploads = [path for method, path, _ in s3.meter.log if method == "PUT"]
    assert uploads[-1].endswith(OUTPUTS[format][1])
    assert pack(there.output, tmp_path / "back.lmdb").count == 10


@pytest.mark.parametrize("format", OUTPUTS)
def test_nothing_at_a_url_is_overwritten(s3, source, format):
    write(s3.folder, {OUTPUTS[format][1]: b"mine"})
    with pytest.raises(CaptionDBError, match="never overwrites"):
        run(source, s3.url, format)
    assert files(s3.folder) == {OUTPUTS[format][1]: b"mine"}


def test_a_shard_that_appears_meanwhile_is_kept(s3, source):
    def appear(method, path, number):
        if method == "PUT":
            write(s3.folder, {"out/s-00.tar": b"mine"})

    s3.meter.fault = appear
    with pytest.raises(CaptionDBError, match="never overwrites"):
        run(source, s3.url, "webdataset")
    assert files(s3.folder) == {"out/s-00.tar": b"mine"}


@pytest.mark.parametrize("format", SEVERAL)
def test_a_failed_upload_is_taken_back(s3, source, format):
    s3.meter.fault = lambda method, path, _: (
        403 if method == "PUT" and path.endswith(("105.jpg", "s-02.tar")) else None
    )
    with pytest.raises(CaptionDBError, match="cannot be written"):
        run(source, s3.url, format)
    assert not files(s3.folder)


@pytest.mark.parametrize("format", SEVERAL)
def test_what_cannot_be_taken_back_does_not_pass_for_whole(
    s3, source, format, tmp_path, monkeypatch
):
    monkeypatch.setenv("CAPTIONDB_RETRY_SECONDS", "0.05")
    s3.meter.fault = lambda method, path, _: (
        503
        if method == "DELETE" or (method == "PUT" and path.endswith(OUTPUTS[format][1]))
        else None
    )
    with pytest.raises(CaptionDBError, match="cannot be written"):
        run(source, s3.url, format)
    s3.meter.fault = lambda *request: None
    assert len(files(s3.folder)) >= 3
    for left in (f"{s3.url}/out", f"{s3.url}/out/*.tar", s3.folder / "out"):
        with pytest.raises(CaptionDBError, match="has not finished"):
            pack(left, tmp_path / "a.lmdb")


def test_storage_options_serve_both_ends(s3, source, monkeypatch):
    write(s3.folder, {"a.lmdb": source.read_bytes()})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    run(f"{s3.url}/a.lmdb", s3.url, "webdataset", storage_options={"key": KEY, "secret": SECRET})
    assert sorted(files(s3.folder / "out")) == ["s-00.tar", "s-01.tar", "s-02.tar"]


def test_a_web_server_is_refused_as_an_output(source):
    with pytest.raises(CaptionDBError, match="only serves files") as caught:
        export(source, "http://me:hunter2@127.0.0.1:9/out", format="coco")
    assert "hunter2" not in str(caught.value)
