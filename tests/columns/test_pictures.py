from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import captiondb
from captiondb import (
    AspectBuckets,
    CaptionDataset,
    CaptionDBError,
    CenterCrop,
    LmdbReader,
    Loader,
    Mix,
    RandomCrop,
    RandomResizedCrop,
    RandomSolarize,
    Resize,
    ResizeAndPad,
)
from tests.columns.support import write
from tests.support import image_bytes, picture, pillow_pixels, psnr

TURNS = range(1, 9)
CROPS = [RandomResizedCrop(24), RandomCrop(32), CenterCrop(20), ResizeAndPad(40, 9)]
CROPS += [Resize((24, 40), interpolation="bicubic"), AspectBuckets(32, step=8)]


def image_of(turn):
    return image_bytes(picture(48, 80, turn), orientation=turn, quality=95)


def pack(path, image, **options):
    captiondb.pack([(turn, image(turn), ["a"]) for turn in TURNS], path, **options)
    return path


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A JPEG in each EXIF orientation, which is also its id."""
    return LmdbReader(pack(tmp_path_factory.mktemp("turned") / "images.lmdb", image_of), False)


def upright(turn):
    return Image.fromarray(pillow_pixels(image_of(turn)))


def batches(joined, name, crop, **options):
    dataset = CaptionDataset(joined.repeat(2), crop=crop, flip=0.5, include=[name], **options)
    return list(Loader(dataset, 4, num_workers=2))


@pytest.mark.parametrize("crop", CROPS, ids=lambda crop: type(crop).__name__)
def test_a_joined_picture_gets_the_images_box_and_flip_to_the_pixel(reader, tmp_path, crop):
    as_dataset = reader.join(
        control=pack(tmp_path / "upright.lmdb", upright), orientation="upright"
    )
    as_column = reader.join(
        write(tmp_path / "column.lmdb", ids=TURNS, control=upright), orientation="upright"
    )
    tagged = reader.join(control=reader.lmdb_path)
    for joined in (as_dataset, as_column, tagged, Mix([as_dataset, as_column, tagged], [1, 1, 1])):
        dataset = CaptionDataset(joined, crop=crop, flip=0.5, include=["control"])
        for batch in Loader(dataset, 4, num_workers=2):
            assert torch.equal(batch["control"], batch["image"])
    assert np.array_equal(as_column.columns(5)["control"], upright(6))


def test_a_picture_without_a_tag_that_lies_as_the_image_is_stored_is_turned_too(reader, tmp_path):
    def as_stored(turn):
        return pillow_pixels(image_bytes(picture(48, 80, turn), quality=95))

    path = pack(tmp_path / "stored.lmdb", as_stored)
    joined = reader[4:].join(control=path, mask=path)
    for batch in batches(joined, "control", RandomResizedCrop(24)):
        assert torch.equal(batch["control"], batch["image"])
    assert np.array_equal(joined.columns(1)["mask"], upright(6))


@pytest.mark.parametrize("options", [{"short_edge_size": 24}, {"codec": "raw"}, {}])
@pytest.mark.parametrize("given", [Path.read_bytes, str, Image.open], ids=["bytes", "path", "PIL"])
def test_a_kept_picture_is_turned_with_an_image_that_is_stored_upright(tmp_path, given, options):
    def record(turn):
        (path := tmp_path / f"{turn}.jpg").write_bytes(image_of(turn))
        pictures = {"lying": Image.fromarray(picture(48, 80, turn)), "standing": upright(turn)}
        return turn, given(path), ["a"], pictures

    records = list(map(record, TURNS[4:]))
    report = captiondb.pack(records, tmp_path / "a.lmdb", keep_columns=True, **options)
    joined = LmdbReader(report.output).join(report.columns)
    for sample in CaptionDataset(joined, crop=CenterCrop(24), include=["lying", "standing"]):
        assert min(psnr(sample[name], sample["image"]) for name in ("lying", "standing")) > 25


def test_a_picture_that_stays_on_its_side_is_refused(tmp_path):
    reader = LmdbReader(pack(tmp_path / "upright.lmdb", upright))
    path = write(tmp_path / "a.lmdb", ids=TURNS, mask=lambda turn: labels(turn, "L"))
    with pytest.raises(captiondb.CaptionDBError, match=r"a\.lmdb: .* is portrait where its image"):
        batches(reader.join(path), "mask", CenterCrop(8))


def test_a_mask_that_is_an_array_is_refused_beside_a_crop(reader, tmp_path):
    joined = reader.join(write(tmp_path / "a.lmdb", ids=TURNS, mask=lambda turn: np.eye(4)))
    CaptionDataset(joined, include=["mask"])
    CaptionDataset(joined, crop=CenterCrop(8), image=False, include=["mask"])
    with pytest.raises(ValueError, match=r"mask is an array.*invariant=\['mask'\]"):
        CaptionDataset(joined, crop=CenterCrop(8), include=["mask"])
    kept = CaptionDataset(joined, crop=CenterCrop(8), include=["mask"], invariant="mask")
    assert np.array_equal(kept[0]["mask"], np.eye(4))


def test_an_array_with_a_value_for_each_pixel_is_refused_beside_a_crop_by_any_name(
    reader, tmp_path
):
    values = {
        "depth": lambda turn: np.ones(upright(turn).size[::-1]),
        "box": lambda turn: np.eye(4),
    }
    joined = reader.join(write(tmp_path / "a.lmdb", ids=TURNS, **values))
    assert CaptionDataset(joined, flip=1, include=["box"])[0]["box"].shape == (4, 4)
    with pytest.raises(ValueError, match="depth is an array"):
        CaptionDataset(joined, flip=1, include=["depth"])


def test_a_picture_of_another_size_is_cut_in_proportion_and_not_augmented(reader, tmp_path):
    path = pack(tmp_path / "large.lmdb", lambda turn: ImageOps.scale(upright(turn), 2))
    joined = reader.join(control=path, orientation="upright")
    crop = {"image": RandomResizedCrop(16), "b": CenterCrop(8)}
    due = batches(joined, "control", crop)
    changed = batches(joined, "control", crop, augment=[RandomSolarize(0, p=1)])
    alone = batches(joined, "control", crop, image=False)
    for batch, *others in zip(due, changed, alone, strict=True):
        assert psnr(batch["control"], batch["image"]) > 36
        assert all(torch.equal(other["control"], batch["control"]) for other in others)


def labels(turn, mode):
    values = np.random.default_rng(turn).choice([0, 3, 200], (48, 80)).astype(np.uint8)
    if mode == "I;16":
        return Image.fromarray(values.astype(np.uint16) * 300)
    mask = Image.fromarray(np.dstack([values] * 4) if mode == "RGBA" else values)
    if mode == "P":
        mask.putpalette(bytes(range(256))[::-1] * 3)
    return mask.point(lambda value: 255 * (value > 0), "1") if mode == "1" else mask


@pytest.mark.parametrize("mode", ["L", "P", "1", "I;16", "RGBA"])
def test_a_mask_keeps_its_values_as_pillows_nearest_filter_does(reader, tmp_path, mode):
    files = {turn: image_bytes(labels(turn, mode), "PNG", turn) for turn in TURNS}
    for turn, data in files.items():
        (tmp_path / f"{turn}.png").write_bytes(data)
    opened = {turn: Image.open(tmp_path / f"{turn}.png") for turn in TURNS}
    as_dataset = reader.join(mask=pack(tmp_path / "masks.lmdb", files.get))
    as_column = reader.join(write(tmp_path / "column.lmdb", ids=TURNS, mask=opened.get))
    due = {turn: ImageOps.exif_transpose(mask) for turn, mask in opened.items()}
    for joined in (as_dataset, as_column):
        dataset = CaptionDataset(joined, crop=Resize(16), flip=0.5, include=["mask", "flipped"])
        batch = next(iter(Loader(dataset, 8)))
        for row, turn in enumerate(TURNS):
            assert np.array_equal(joined.columns(row)["mask"], due[turn])
            small = np.atleast_3d(due[turn].resize((16, 16), Image.NEAREST))
            small = small[:, ::-1] if batch["flipped"][row] else small
            assert np.array_equal(batch["mask"][row].permute(1, 2, 0), small)


def test_a_mask_follows_a_random_crop_and_is_padded_with_zero(reader, tmp_path):
    joined = reader.join(seg=pack(tmp_path / "masks.lmdb", upright), orientation="upright")
    for batch in batches(joined, "seg", RandomCrop(48)):
        assert torch.equal(batch["seg"], batch["image"])
    for batch in batches(joined, "seg", ResizeAndPad(80)):
        assert torch.equal(batch["seg"], batch["image"])


@pytest.mark.parametrize("options", [{"codec": "jpeg"}, {"short_edge_size": 20}])
def test_masks_that_were_packed_with_loss_are_refused(reader, tmp_path, options):
    path = pack(tmp_path / "lossy.lmdb", upright, **options)
    with pytest.raises(CaptionDBError, match="blends a mask"):
        reader.join(mask=path)
    assert reader.join(control=path).columns(0)["control"].shape[2] == 3
