"""A mask keeps its class ids and lies as its image does, or it is refused with the cure."""

import io
import struct
import zlib

import numpy as np
import png
import pytest
from PIL import Image, ImageOps

import captiondb
from captiondb import (
    CaptionDataset,
    CaptionDBError,
    CenterCrop,
    ColumnWriter,
    LmdbReader,
    LmdbWriter,
    Resize,
)
from captiondb.columns.masks import holds_labels
from captiondb.errors import BadImage
from captiondb.images.png import top_left
from tests.columns.support import write
from tests.columns.test_pictures import TURNS, labels, pack
from tests.support import image_bytes, picture


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return LmdbReader(
        pack(tmp_path_factory.mktemp("plain") / "a.lmdb", lambda n: picture(48, 80, n))
    )


def test_only_a_whole_word_names_a_mask():
    assert all(map(holds_labels, ["mask", "Masks", "seg_map", "gtSegmentation", "label2", "SEG"]))
    assert not any(map(holds_labels, ["labelled_photo", "masked", "segment", "damask", "gt"]))


@pytest.mark.parametrize("mode", ["L", "P", "I;16", "RGBA"])
def test_a_picture_that_could_be_a_mask_must_be_declared(reader, tmp_path, mode):
    joined = reader.join(write(tmp_path / "a.lmdb", ids=TURNS, gt=lambda n: labels(n, mode)))
    options, due = {"crop": Resize(16), "include": ["gt"]}, labels(1, mode)
    with pytest.raises(ValueError, match=r"could be masks. Give masks=\{'gt': True\}"):
        CaptionDataset(joined, **options)
    found = CaptionDataset(joined, masks={"gt": True}, **options)[0]["gt"]
    assert np.array_equal(
        found.permute(1, 2, 0), np.atleast_3d(due.resize((16, 16), Image.NEAREST))
    )
    assert CaptionDataset(joined, masks={"gt": False}, **options)[0]["gt"].shape == (3, 16, 16)
    assert np.array_equal(np.unique(joined.columns(0)["gt"]), np.unique(due))
    assert np.array_equal(joined.columns(0, masks={"gt": True})["gt"], due)


def test_a_photograph_is_resized_as_one_whatever_its_name(reader):
    joined = reader.join(labelled_photo=reader.lmdb_path, label=reader.lmdb_path)
    include = ["labelled_photo", "label"]
    sample = CaptionDataset(joined, crop=Resize(16), include=include, masks={"label": False})[0]
    assert all(np.array_equal(sample[name], sample["image"]) for name in include)
    with pytest.raises(TypeError, match="True or False"):
        CaptionDataset(joined, include=include, masks=["label"])


@pytest.mark.parametrize("options", [{"codec": "jpeg"}, {"codec": "raw"}, {"short_edge_size": 20}])
def test_masks_that_lost_their_values_stay_refused_in_any_copy(cli, reader, options):
    pack("lossy.lmdb", lambda n: labels(n, "P"), **options)
    is_raw = options.get("codec") == "raw"
    captiondb.pack("lossy.lmdb", "shards", shard_size="1MB", codec="copy" if is_raw else "auto")
    captiondb.pack([(99, labels(9, "P"), [])], "more.lmdb", codec="png")
    cli("merge", "lossy.lmdb", "more.lmdb", "-o", "merged.lmdb")
    for path in ("lossy.lmdb", "shards", "merged.lmdb"):
        with pytest.raises(CaptionDBError, match="blends a mask"):
            CaptionDataset(reader.join(gt=path), include=["gt"], masks={"gt": True})


def test_masks_that_were_once_jpegs_stay_refused_as_pngs(cli, reader):
    pack("lossy.lmdb", lambda n: labels(n, "P"), codec="jpeg")
    captiondb.pack("lossy.lmdb", "png.lmdb", codec="png")
    captiondb.pack("png.lmdb", "again.lmdb")
    cli("subset", "png.lmdb", "--percentage", "100", "-o", "subset.lmdb")
    captiondb.pack([(99, labels(9, "P"), [])], "more.lmdb", codec="png")
    cli("merge", "png.lmdb", "more.lmdb", "-o", "merged.lmdb")
    for path in ("png.lmdb", "again.lmdb", "subset.lmdb", "merged.lmdb"):
        with pytest.raises(CaptionDBError, match="blends a mask"):
            CaptionDataset(reader.join(mask=path), include=["mask"])


@pytest.mark.parametrize("options", [{}, {"short_edge_size": 24}], ids=["kept", "resized"])
@pytest.mark.parametrize("width", [48, 80], ids=["square", "wide"])
@pytest.mark.parametrize("lies", ["stored", "upright"])
def test_a_mask_follows_every_orientation_once_the_user_has_said_how_it_lies(
    tmp_path, options, width, lies
):
    def mask(turn, upright):
        stored = labels(turn, "L").crop((0, 0, width, 48))
        tagged = Image.open(io.BytesIO(image_bytes(stored, "PNG", turn)))
        return Image.fromarray(np.array(ImageOps.exif_transpose(tagged))) if upright else stored

    def image(turn):
        return image_bytes(picture(48, width, turn), orientation=turn)

    reader = LmdbReader(pack(tmp_path / "images.lmdb", image, **options))
    path = write(tmp_path / "a.lmdb", ids=TURNS, mask=lambda turn: mask(turn, lies == "upright"))
    joined = reader.join(path, orientation=lies)
    for row, turn in enumerate(TURNS):
        assert np.array_equal(joined.columns(row)["mask"], mask(turn, True))
        unsaid = reader.select([row]).join(path)
        if turn == 1 or (turn > 4 and width != 48):
            assert np.array_equal(unsaid.columns(0)["mask"], mask(turn, True))
        else:
            with pytest.raises(ValueError, match="orientation='stored'"):
                CaptionDataset(unsaid, crop=CenterCrop(8), include=["mask"])


@pytest.mark.parametrize("mode", ["L", "P", "1", "I;16", "I"])
def test_a_writer_and_a_pack_keep_a_pil_images_own_values(reader, tmp_path, mode):
    def mask(n):
        return labels(n, "I;16").convert("I") if mode == "I" else labels(n, mode)

    with LmdbWriter(path := tmp_path / "written.lmdb") as writer:
        for turn in TURNS:
            writer.add(turn, mask(turn), [])
    captiondb.pack(path, tmp_path / "again.lmdb", codec="png" if mode != "I" else "auto")
    for masks in (path, pack(tmp_path / "packed.lmdb", mask), tmp_path / "again.lmdb"):
        assert np.array_equal(reader.join(mask=masks).columns(2)["mask"], mask(3))


def test_a_masked_array_is_refused_with_the_cure(tmp_path):
    array = np.ma.masked_equal(np.eye(4, dtype=np.uint8), 1)
    with LmdbWriter(tmp_path / "a.lmdb") as images, ColumnWriter(tmp_path / "b.lmdb") as columns:
        for call in (
            lambda: images.add(1, array, []),
            lambda: columns.add(1, x=array),
            lambda: columns.add_batch(range(4), x=array),
            lambda: columns.add_batch(range(4), x=array[0]),
        ):
            with pytest.raises(ValueError, match=r"array\.filled"):
                call()


def filtered_png(values, filter):
    """A PNG with one filter on every row, by the standard's formulas. pypng checks them."""
    height, width, channels = values.shape
    raw = values.astype(f">u{values.itemsize}").view(np.uint8).astype(int)
    padded = np.pad(raw, ((1, 0), (1, 0), (0, 0)))
    left, up, corner = near = np.stack([padded[1:, :-1], padded[:-1, 1:], padded[:-1, :-1]])
    paeth = abs(left + up - corner - near).argmin(0).choose(near)
    rows = (raw - [0, left, up, (left + up) // 2, paeth][filter]).reshape(height, -1)
    data = np.insert(rows, 0, filter, axis=1).astype(np.uint8).tobytes()
    kind = {1: 0, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBB3x", width, height, 8 * values.itemsize, kind)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(data)), (b"IEND", b"")]
    png.write_chunks(file := io.BytesIO(), chunks)
    assert np.array_equal(list(png.Reader(bytes=file.getvalue()).read_flat()[2]), values.ravel())
    return file.getvalue()


@pytest.mark.parametrize("filter", range(5), ids=["none", "sub", "up", "average", "paeth"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_png_gives_the_samples_that_were_written(filter, dtype, channels):
    values = np.random.default_rng(0).choice([0, 1, 77, np.iinfo(dtype).max], (13, 17, channels))
    file = filtered_png(values.astype(dtype), filter)
    for height, width in (13, 17), (5, 3), (1, 1):
        assert np.array_equal(top_left(file, (13, 17), height, width), values[:height, :width])
    for damaged in (file[:20], file[:60], file[:16] + b"\1" + file[17:]):
        with pytest.raises(BadImage, match="damaged PNG"):
            top_left(damaged, (13, 17), 13, 17)


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_a_png_with_a_small_palette_gives_its_indices(bits):
    values = np.random.default_rng(0).integers(2**bits, size=(9, 11), dtype=np.uint8)
    (mask := Image.fromarray(values)).putpalette(bytes(range(3 * 2**bits)))
    mask.save(file := io.BytesIO(), "PNG", bits=bits)
    for width in (11, 5):
        assert np.array_equal(
            top_left(file.getvalue(), (9, 11), 9, width)[..., 0], values[:, :width]
        )
