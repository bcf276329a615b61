import gc
import os

import numpy as np
import pytest
import torch
from PIL import Image

import captiondb
from captiondb import CaptionDBError, LmdbReader, LmdbWriter
from captiondb.store.read.opening import open_store
from tests.support import image_bytes, make_records, picture, pillow_pixels

PIXELS = picture()


def test_every_kind_of_image_comes_back_without_loss(tmp_path):
    data = image_bytes(PIXELS)
    (tmp_path / "a.jpg").write_bytes(data)
    decoded, grey = pillow_pixels(data), PIXELS[..., 0]
    images = [
        (tmp_path / "a.jpg", decoded),
        (str(tmp_path / "a.jpg"), decoded),
        (bytearray(data), decoded),
        (PIXELS, PIXELS),
        (PIXELS[::2, ::-1], PIXELS[::2, ::-1]),
        (grey, np.dstack([grey] * 3)),
        (torch.from_numpy(PIXELS).permute(2, 0, 1), PIXELS),
        (Image.fromarray(PIXELS), PIXELS),
    ]
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        for number, (image, _) in enumerate(images):
            writer.add(number, image, ["x"])
    for item, (_, expected) in zip(
        LmdbReader(tmp_path / "a.lmdb", shuffle=False), images, strict=True
    ):
        assert np.array_equal(item[1], expected)


def test_ids_captions_extras_and_metadata_come_back_exactly(tmp_path):
    captions = ["", " a\r\nb\0 ", "猫 🐈", "\ud800", np.str_("numpy")]
    extra = {"score": np.float32(0.5), "tags": ["a", None], "big": 2**70}
    with LmdbWriter(tmp_path / "a.lmdb", metadata={"by": "é"}) as writer:
        writer.add("x" * 600 + "a", PIXELS, captions, extra)
        writer.add("x" * 600 + "b", PIXELS, "one caption", {"score": 1})
        writer.add(np.str_(""), PIXELS, [])
    reader = LmdbReader(tmp_path / "a.lmdb", shuffle=False)
    assert [(r.image_id, r.captions, r.extra) for r in map(reader.record, range(3))] == [
        ("x" * 600 + "a", captions, extra),
        ("x" * 600 + "b", ["one caption"], {"score": 1}),
        ("", [], {}),
    ]
    assert captiondb.CaptionDataset(reader, caption="all")[0]["caption"] == captions
    info = open_store(tmp_path / "a.lmdb").info()
    assert info["metadata"] == {"by": "é"}
    assert info["extra_fields"] == {"score": "float | int", "tags": "list", "big": "int"}


def test_a_refused_record_changes_nothing(tmp_path):
    refused = [
        (CaptionDBError, (1, PIXELS, [])),
        (CaptionDBError, (-(2**63), PIXELS, [])),
        (CaptionDBError, ("2", PIXELS, [])),
        (CaptionDBError, (2, b"not an image", [])),
        (ValueError, (2**63, PIXELS, [])),
        (ValueError, (2, PIXELS / 255, [])),
        (TypeError, (2.0, PIXELS, [])),
        (TypeError, (True, PIXELS, [])),
        (TypeError, (2, None, [])),
        (TypeError, (2, PIXELS, [1])),
        (TypeError, (2, PIXELS, [], {"x": object()})),
    ]
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        writer.add(np.int64(1), PIXELS, ["flushed"])
        writer.flush()
        writer.add(-(2**63), PIXELS, ["pending"])
        for kind, arguments in refused:
            with pytest.raises(kind):
                writer.add(*arguments)
        writer.add(2, PIXELS, ["last"])
    assert [item[0] for item in LmdbReader(tmp_path / "a.lmdb", shuffle=False)] == [1, -(2**63), 2]
    assert captiondb.verify(tmp_path / "a.lmdb").ok
    with pytest.raises(CaptionDBError, match="closed"):
        writer.add(3, PIXELS, [])


def test_a_failed_block_or_a_forgotten_writer_leaves_the_earlier_file(tmp_path, logs):
    path = tmp_path / "a.lmdb"
    captiondb.pack(make_records(2), path)
    before = path.read_bytes()
    with pytest.raises(KeyError), LmdbWriter(path, "w") as writer:
        writer.add(1, PIXELS, [])
        writer.flush()
        raise KeyError
    LmdbWriter(path, "w").add(1, PIXELS, [])
    gc.collect()
    assert "never closed" in logs[-1]
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_x_replaces_nothing_and_w_only_a_dataset(tmp_path):
    dataset, notes = tmp_path / "a.lmdb", tmp_path / "notes.txt"
    captiondb.pack(make_records(2), dataset)
    notes.write_text("precious")
    for path, mode in ((dataset, "x"), (notes, "x"), (notes, "w"), (tmp_path, "w")):
        with pytest.raises(CaptionDBError, match="already exists"):
            LmdbWriter(path, mode)
    assert notes.read_text() == "precious"
    LmdbWriter(dataset, "w").close()
    assert len(LmdbReader(dataset)) == 0


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(CaptionDBError, match="already exists"), LmdbWriter(tmp_path / "a", "w"):
        (tmp_path / "a").write_text("precious")
    assert (tmp_path / "a").read_text() == "precious"


def test_two_writers_cannot_share_an_output(tmp_path):
    with LmdbWriter(tmp_path / "a.lmdb") as writer:
        writer.add(1, PIXELS, [])
        writer.flush()
        with pytest.raises(CaptionDBError, match="another pack"):
            LmdbWriter(tmp_path / "a.lmdb", "w")
    assert LmdbReader(tmp_path / "a.lmdb")[0][0] == 1


def test_a_link_to_a_dataset_stays_a_link(tmp_path):
    captiondb.pack(make_records(2), tmp_path / "big disk" / "a.lmdb")
    (tmp_path / "link").symlink_to(tmp_path / "big disk" / "a.lmdb")
    captiondb.pack(make_records(3), tmp_path / "link", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert len(LmdbReader(tmp_path / "big disk" / "a.lmdb")) == 3


def test_any_file_name_serves_but_a_folders(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.lmdb")
    captiondb.pack(make_records(2), path)
    assert len(LmdbReader(path)) == 2 and captiondb.verify(path).ok
    with pytest.raises(CaptionDBError, match="no file's name"):
        LmdbWriter(f"{tmp_path}/folder/")


def test_a_small_record_is_copied_as_it_is_added_and_can_be_changed_at_once(tmp_path):
    captiondb.pack([(0, picture(4, 4), ["first"])], tmp_path / "a.lmdb", codec="raw")
    reused = np.zeros((4, 4, 3), np.uint8)
    with LmdbWriter(tmp_path / "a.lmdb", "a") as writer:
        for image_id in 1, 2, 3:
            reused[:] = image_id
            writer.add(image_id, reused, ["old"])
        with pytest.raises(CaptionDBError, match="duplicate image_id 2, in records 2 and 4"):
            writer.add(2, reused, [])
        writer.update(2, captions=["new"])
        writer.remove(0)
    found = [(key, image.max(), texts) for key, image, texts in LmdbReader(tmp_path / "a.lmdb")]
    assert found == [(3, 3, ["old"]), (1, 1, ["old"]), (2, 2, ["new"])]
