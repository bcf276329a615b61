import inspect
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import captiondb
from captiondb import CaptionDBError, LmdbReader, SimpleCocoCaptionsReader, pack
from captiondb.cli import pack as commands
from captiondb.errors import UsageError
from captiondb.packing import prepare
from captiondb.store.read.opening import open_store
from captiondb.store.write.builder import Builder
from tests.sources.support import A, B, tar_bytes, write
from tests.support import ROOT, image_bytes, make_records, picture, pillow_image, psnr, write_coco


@pytest.fixture
def flawed(tmp_path):
    """A COCO root with two valid images, four bad ones, one without a caption, and a stray file."""
    good = image_bytes(picture(120, 160))
    damaged = good[:1500] + good[1700:]
    bad = [(1, None, ["a"]), (2, b"", ["b"]), (3, good[:-300], ["c"]), (4, damaged, ["d"])]
    write_coco(tmp_path / "coco", [*make_records(2), *bad, (5, good, [])])
    (tmp_path / "coco/train2017/stray.jpg").write_bytes(good)
    return tmp_path / "coco"


def test_bad_images_are_skipped_counted_and_listed(flawed, tmp_path, logs):
    report = pack(flawed, tmp_path / "a.lmdb", split="train")
    assert (report.count, report.captions, report.skipped) == (3, 3, 4)
    assert (report.uncaptioned, report.unlisted_files) == (1, 1)
    assert any("1 image with no caption" in line for line in logs)
    assert any("1 image file" in line for line in logs)
    assert LmdbReader(tmp_path / "a.lmdb", shuffle=False)[0][::2] == (5, [])
    lines = map(json.loads, (tmp_path / "a.lmdb.skipped.jsonl").read_text().splitlines())
    assert [
        (line["image_id"], Path(line["source"]).name, line["reason"].split()[0]) for line in lines
    ] == [
        (number, f"{number:012d}.jpg", reason)
        for number, reason in enumerate(["missing", "empty", "truncated", "damaged"], 1)
    ]
    pack(make_records(1), tmp_path / "a.lmdb", overwrite=True)
    assert not (tmp_path / "a.lmdb.skipped.jsonl").exists()


def test_strict_stops_and_leaves_nothing(flawed, tmp_path):
    with pytest.raises(CaptionDBError, match=r"000000000001\.jpg.*missing.*--strict"):
        pack(flawed, tmp_path / "a.lmdb", split="train", strict=True)
    assert list(tmp_path.iterdir()) == [flawed]


def test_nothing_to_pack_says_so(tmp_path):
    write_coco(tmp_path / "coco", [(1, None, ["a"])])
    for source in ([], tmp_path / "coco"):
        with pytest.raises(CaptionDBError, match="nothing to pack"):
            pack(source, tmp_path / "a.lmdb")
    assert not (tmp_path / "a.lmdb").exists()


def test_the_instances_file_is_named_as_the_wrong_one(tmp_path):
    path = tmp_path / "instances_train2017.json"
    annotation = {"id": 1, "image_id": 1, "bbox": [0, 0, 1, 1], "category_id": 3}
    path.write_text(
        json.dumps({"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [annotation]})
    )
    with pytest.raises(CaptionDBError, match=r"instances_train2017\.json.*captions_"):
        pack(path, tmp_path / "a.lmdb", images=tmp_path)


def test_the_fingerprint_is_the_same_for_any_workers_and_either_way_in(data, coco_file, tmp_path):
    captions = data / "coco/annotations/captions_train2017.json"
    reports = [
        pack(
            captions, tmp_path / f"{workers}.lmdb", images=data / "coco/train2017", workers=workers
        )
        for workers in (0, 1, 5)
    ]
    assert {report.fingerprint for report in reports} == {open_store(coco_file).fingerprint}
    assert (
        open_store(coco_file).info()["metadata"]["info"] == json.loads(captions.read_text())["info"]
    )


def test_the_fingerprint_covers_content_and_order(tmp_path):
    a, b = make_records(2)
    sources = [
        [a, b],
        [b, a],
        [a],
        [a, (7, *b[1:])],
        [a, (b[0], a[1], b[2])],
        [a, (*b[:2], [])],
        [a, (*b, {"x": 1})],
    ]
    reports = [pack(source, tmp_path / f"{i}.lmdb") for i, source in enumerate(sources)]
    assert len({report.fingerprint for report in reports}) == len(sources)


def test_a_dataset_or_generator_is_a_source(tmp_path):
    write_coco(tmp_path / "coco", make_records(3))
    plain = SimpleCocoCaptionsReader(tmp_path / "coco")
    pack(plain, tmp_path / "a.lmdb")
    pack((tuple(plain[i].values()) for i in range(3)), tmp_path / "b.lmdb")
    for name in "ab":
        for index, item in enumerate(LmdbReader(tmp_path / f"{name}.lmdb", shuffle=False)):
            assert item[::2] == (plain[index]["image_id"], plain[index]["captions"])
            assert np.array_equal(item[1], plain[index]["image"])


def test_a_source_is_read_only_a_little_ahead_and_may_reuse_its_buffer(tmp_path, monkeypatch):
    buffer, written, append = np.zeros((8, 8, 3), np.uint8), [], Builder.append
    monkeypatch.setattr(Builder, "append", lambda *args: (written.append(1), append(*args)))

    def source():
        for number in range(200):
            assert number - len(written) < 40
            buffer[:] = number
            yield number, buffer, ["x"]

    pack(source(), tmp_path / "a.lmdb", workers=2)
    assert all((image == image_id).all() for image_id, image, _ in LmdbReader(tmp_path / "a.lmdb"))


def test_the_short_edge_shrinks_and_never_enlarges(data, tmp_path):
    path = next((data / "coco/val2017").iterdir())
    source, small = pillow_image(path), image_bytes(picture(100, 300))
    pack([(1, path, []), (2, small, [])], tmp_path / "a.lmdb", short_edge_size=200)
    reader = LmdbReader(tmp_path / "a.lmdb", shuffle=False)
    size = [round(side * 200 / min(source.size)) for side in source.size]
    assert psnr(reader[0][1], source.resize(size, Image.BICUBIC)) > 28
    assert reader.record(0).original_size == (source.height, source.width)
    assert np.array_equal(reader[1][1], pillow_image(small))


@pytest.mark.parametrize(
    ("preset", "codec", "short_edge"),
    [("lossless", "jpeg", 300), ("jpeg-256", "jpeg", 256), ("raw", "raw", 300)],
)
def test_the_presets_do_what_they_are_named_for(tmp_path, preset, codec, short_edge):
    source = [(1, image_bytes(picture(300, 400)), [])]
    pack(source, tmp_path / "a.lmdb", config=ROOT / "configs" / f"{preset}.toml")
    format = open_store(tmp_path / "a.lmdb").header(0).format
    assert (format.codec, format.height) == (codec, short_edge)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_takes_flag_spellings_and_yields_to_keywords(tmp_path, encoding):
    config = tmp_path / "a.toml"
    config.write_text('short-edge-size = 20\r\nno-exif = true\r\ncodec = "png"\r\n', encoding)
    pack(make_records(1), tmp_path / "a.lmdb", config=config, codec="raw")
    settings = open_store(tmp_path / "a.lmdb").info()["settings"]
    assert (settings["short_edge_size"], settings["exif"], settings["codec"]) == (20, False, "raw")


@pytest.mark.parametrize("text", ["qualty = 3", "quality = 300", 'strict = "no"', "codec = jpeg"])
def test_a_wrong_config_is_named(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(CaptionDBError, match=r"a\.toml"):
        pack(make_records(1), tmp_path / "a.lmdb", config=tmp_path / "a.toml")


@pytest.mark.parametrize(
    "settings",
    [
        {"codec": "gif"},
        {"quality": 0},
        {"short_edge_size": 0},
        {"workers": -1},
        {"size": 3},
        {"codec": "copy", "short_edge_size": 9},
    ],
)
def test_wrong_settings_are_refused(tmp_path, settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        captiondb.pack(make_records(1), tmp_path / "a.lmdb", **settings)


def test_a_truncated_pil_image_is_skipped(tmp_path):
    half = Image.open(io.BytesIO(image_bytes(picture(200, 200))[:3000]))
    report = pack([(0, picture(), []), (1, half, [])], tmp_path / "a.lmdb")
    assert (report.count, report.skipped) == (1, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_config_keeps_its_accents(tmp_path, encoding):
    write(tmp_path, {"a.jpg": A, "a.csv": "image,text,légende\na.jpg,a dog,un chien\n"})
    (tmp_path / "a.toml").write_text('caption-column = "légende"\n', encoding)
    pack(tmp_path / "a.csv", tmp_path / "a.lmdb", config=tmp_path / "a.toml")
    assert LmdbReader(tmp_path / "a.lmdb")[0][2] == ["un chien"]


def test_a_config_in_an_unknown_encoding_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text('caption-column = "описание картинки"\n', "cp1251")
    with pytest.raises(CaptionDBError, match=r"a\.toml.*UTF-8"):
        pack(make_records(1), tmp_path / "a.lmdb", config=tmp_path / "a.toml")


@pytest.mark.parametrize(
    "name", ["idna", "undefined", "base64", "none", "\udcff", "a\0"], ids=ascii
)
def test_a_name_that_is_no_text_encoding_is_a_usage_error(tmp_path, name):
    with pytest.raises(UsageError, match="encoding must be"):
        pack(make_records(1), tmp_path / "a.lmdb", encoding=name)


def test_a_users_value_is_a_fault_of_the_source_and_a_bug_is_not(tmp_path, monkeypatch):
    for record in ((1, np.zeros((4, 4, 3)), []), (2**70, A, [])):
        with pytest.raises(CaptionDBError, match="item 0"):
            pack([record], tmp_path / "a.lmdb")
    monkeypatch.setattr(prepare, "encode_with_fields", lambda *arguments: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        pack(make_records(1), tmp_path / "a.lmdb")


def test_every_flag_is_a_keyword_that_an_editor_can_show():
    keywords = inspect.signature(pack).parameters
    flags = inspect.signature(commands.pack).parameters.keys() - {"context", "as_json"}
    assert flags <= keywords.keys()
    assert all(one.kind is not one.VAR_KEYWORD for one in keywords.values())


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": '{"cut\n{"image": "a.jpg", "text": "a"}\n{"image": "b.jpg", "text": "b"}\n'},
        {"a.tar": tar_bytes({"0.jpg": A, "0.json": "{", "1.jpg": A, "2.jpg": B})},
    ],
)
def test_positions_start_at_0_after_a_bad_row(tmp_path, files):
    write(tmp_path, files | {"a.jpg": A, "b.jpg": B})
    report = pack(tmp_path / next(iter(files)), tmp_path / "a.lmdb", id_column="@position")
    assert report.skipped == 1
    assert [record.image_id for record in LmdbReader(report.output).records()] == [0, 1]
