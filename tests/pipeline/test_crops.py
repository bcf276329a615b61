import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms

import captiondb
from captiondb import (
    AspectBuckets,
    CaptionDataset,
    CenterCrop,
    LmdbReader,
    Loader,
    RandomCrop,
    RandomResizedCrop,
    Resize,
    ResizeAndPad,
)
from captiondb.sampling import order
from tests.support import pillow_image, psnr

FILTERS = {"bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC, "lanczos": Image.LANCZOS}


@pytest.fixture(scope="module")
def photographs(data, tmp_path_factory):
    """A file of COCO photographs and large turned ones, with Pillow's view of each."""
    paths = sorted((data / "coco/val2017").iterdir())[:16]
    paths += [data / f"images/exif/Landscape_{turn}.jpg" for turn in (1, 3, 6, 7)]
    file = tmp_path_factory.mktemp("crops") / "photographs.lmdb"
    captiondb.pack([(i, path, ["a"]) for i, path in enumerate(paths)], file)
    return LmdbReader(file, shuffle=False), [pillow_image(path) for path in paths]


def pixels(sample):
    return sample["image"].numpy().transpose(1, 2, 0)


def boxes(crop, height, width, count):
    windows = crop.windows(np.array([[height, width]] * count), order.keys(1, np.arange(count)))
    return np.hstack([windows[:, :, 0], windows[:, :, 1] - windows[:, :, 0]])


@pytest.mark.parametrize(
    ("height", "width", "scale", "ratio"),
    [
        (480, 640, (0.08, 1), (3 / 4, 4 / 3)),
        (640, 200, (0.5, 1), (3 / 4, 4 / 3)),
        (20, 900, (0.9, 1), (1, 2)),
        (7, 9, (0.2, 1), (0.5, 2)),
    ],
)
def test_boxes_have_torchvisions_distribution(height, width, scale, ratio):
    torch.manual_seed(0)
    image = torch.empty(3, height, width)
    theirs = np.array(
        [transforms.RandomResizedCrop.get_params(image, scale, ratio) for _ in range(2000)]
    )
    ours = boxes(RandomResizedCrop(8, scale, ratio), height, width, 4000)
    for measure in (*(lambda b, i=i: b[:, i] for i in range(4)), lambda b: b[:, 2] / b[:, 3]):
        assert ks_2samp(measure(ours), measure(theirs), method="asymp").pvalue > 0.001


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize(
    ("size", "resize"), [(224, None), (224, 256), ((96, 160), 180), (701, None)]
)
def test_center_crop_reaches_50_db_against_torchvision(photographs, size, resize, name):
    reader, images = photographs
    dataset = CaptionDataset(reader, crop=CenterCrop(size, resize, interpolation=name))
    steps = [transforms.Resize(resize or size, FILTERS[name]), transforms.CenterCrop(size)]
    for index, image in enumerate(images):
        assert psnr(pixels(dataset[index]), transforms.Compose(steps)(image)) > 50


@pytest.mark.parametrize("name", FILTERS)
def test_resize_squashes_and_reaches_50_db(photographs, name):
    reader, images = photographs
    dataset = CaptionDataset(reader, crop=Resize((100, 230), interpolation=name))
    for index, image in enumerate(images):
        assert psnr(pixels(dataset[index]), image.resize((230, 100), FILTERS[name])) > 50


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("size", [64, 224])
def test_random_resized_crops_reach_40_db_against_pillow(photographs, size, name):
    class Noting(RandomResizedCrop):
        def windows(self, sizes, keys):
            windows = super().windows(sizes, keys)
            self.box = tuple(windows[0, ::-1, :2].T.ravel().astype(int))
            return windows

    (reader, images), crop = photographs, Noting(size, interpolation=name)
    dataset = CaptionDataset(reader, crop=crop)
    dataset.set_epoch(0)
    for index, image in enumerate(images):
        ours = pixels(dataset[index])
        assert psnr(ours, image.crop(crop.box).resize((size, size), FILTERS[name])) > 40


def test_crop_top_left_is_in_the_resized_and_flipped_image_as_sdxl_has_it(photographs):
    reader, images = photographs
    include = ["crop_top_left", "flipped", "original_size", "target_size"]
    dataset = CaptionDataset(reader, crop=RandomCrop((200, 240), 256), flip=0.5, include=include)
    dataset.set_epoch(0)
    samples = [dataset[index] for index in range(len(images))]
    assert {sample["flipped"] for sample in samples} == {True, False}
    for sample, image in zip(samples, images, strict=True):
        assert sample["original_size"].tolist() == [image.height, image.width]
        assert sample["target_size"].tolist() == [200, 240]
        whole = np.asarray(transforms.Resize(256)(image))[:, :: -1 if sample["flipped"] else 1]
        top, left = sample["crop_top_left"].tolist()
        assert psnr(pixels(sample), whole[top : top + 200, left : left + 240]) > 40


def test_random_crop_reaches_every_corner():
    windows = RandomCrop(8, 10).windows(np.array([[10, 12]] * 500), order.keys(1, np.arange(500)))
    assert set(map(tuple, windows[:, :, 2])) == {(y, x) for y in range(3) for x in range(5)}


def test_a_resize_that_cannot_cover_the_crop_is_enlarged_until_it_does(photographs):
    reader, images = photographs
    wide, enough = (CaptionDataset(reader, crop=CenterCrop((50, 300), r)) for r in (50, None))
    assert all(torch.equal(wide[i]["image"], enough[i]["image"]) for i in range(len(images)))


def test_buckets_keep_to_the_area_the_step_and_the_nearest_shape():
    sizes = np.random.default_rng(0).integers(200, 3000, (500, 2))
    targets = AspectBuckets(1024).targets(sizes)
    assert (targets % 64 == 0).all()
    assert ((targets.prod(1) <= 1024**2) & (targets.prod(1) > 0.9 * 1024**2)).all()
    assert {(1024, 1024), (832, 1216), (1216, 832)} <= set(map(tuple, targets))  # SDXL's
    shapes = np.log(np.unique(targets[:, 1] / targets[:, 0]))
    misfit = abs(np.log(sizes[:, 1] / sizes[:, 0])[:, None] - shapes)
    assert np.allclose(shapes[misfit.argmin(1)], np.log(targets[:, 1] / targets[:, 0]))


def test_buckets_keep_to_the_limits_on_their_sides():
    sizes = np.random.default_rng(0).integers(200, 3000, (500, 2))
    targets = AspectBuckets(1024, min_side=700, max_side=1300).targets(sizes)
    assert (targets.min(), targets.max()) == (704, 1280) and (targets % 64 == 0).all()
    assert (targets.prod(1) <= 1024**2).all()


def test_without_upscale_no_image_is_enlarged_and_a_batch_has_one_shape(photographs):
    sizes = np.random.default_rng(0).integers(64, 3000, (500, 2))
    crop = AspectBuckets(1024, upscale=False)
    targets, usual = crop.targets(sizes), AspectBuckets(1024).targets(sizes)
    assert (crop.windows(sizes, order.keys(1, np.arange(500)))[..., 3] >= 1).all()
    large = (sizes >= usual).all(axis=1)
    assert large.any() and (targets[large] == usual[large]).all()
    assert crop.targets(np.array([[375, 500], [20, 100]])).tolist() == [[320, 448], [64, 64]]
    dataset = CaptionDataset(photographs[0], crop=AspectBuckets(640, upscale=False))
    ids = [batch["image_id"].tolist() for batch in Loader(dataset, 4)]
    assert sorted(np.concatenate(ids)) == list(range(20)) and max(map(len, ids)) == 4


def test_centred_buckets_reach_50_db_against_torchvision(photographs):
    reader, images = photographs
    dataset = CaptionDataset(reader, crop=AspectBuckets(256, 32, center=True))
    for index, image in enumerate(images):
        height, width, _ = (ours := pixels(dataset[index])).shape
        scale = max(height / image.height, width / image.width)
        covering = image.resize([int(side * scale + 1e-9) for side in image.size], Image.BILINEAR)
        assert psnr(ours, transforms.CenterCrop((height, width))(covering)) > 50


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize(("size", "flip"), [((336, 336), 0), ((96, 160), 1)])
def test_resize_and_pad_is_padding_and_then_resizing(photographs, size, flip, name):
    (reader, images), fill = photographs, (122, 16, 204)
    dataset = CaptionDataset(reader, crop=ResizeAndPad(size, fill, interpolation=name), flip=flip)
    for index, image in enumerate(images):
        width = max(image.width, image.height * size[1] // size[0])
        height = max(image.height, image.width * size[0] // size[1])
        padded = Image.new("RGB", (width, height), fill)
        padded.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
        expected = np.asarray(padded.resize(size[::-1], FILTERS[name]))[:, :: -1 if flip else 1]
        ours = pixels(dataset[index])
        assert psnr(ours, expected) > 40
        # Only the lines beside the picture's two edges may be off by more than rounding.
        wrong = abs(ours.astype(int) - expected).max(axis=2) > 3
        assert min(wrong.any(axis=0).sum(), wrong.any(axis=1).sum()) <= 10


@pytest.mark.parametrize("name", FILTERS)
def test_resize_and_pad_keeps_a_flat_picture_of_any_shape_between_its_colour_and_the_fill(
    tmp_path, name
):
    shapes = [(1, 1), (1, 5000), (3000, 2), (3, 7), (40, 41)]
    flat = [(i, np.full((*shape, 3), 200, np.uint8), ["a"]) for i, shape in enumerate(shapes)]
    captiondb.pack(flat, tmp_path / "flat.lmdb", codec="raw")
    reader = LmdbReader(tmp_path / "flat.lmdb", shuffle=False)
    dataset = CaptionDataset(reader, crop=ResizeAndPad(50, 100, interpolation=name))
    for index, shape in enumerate(shapes):
        ours = pixels(dataset[index])
        assert ours.min() >= 100 and ours.max() <= 200
        assert ours.mean() == pytest.approx(100 + 100 * min(shape) / max(shape), abs=0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Resize(0),
        lambda: Resize((1, 2, 3)),
        lambda: Resize(2.5),
        lambda: Resize(8, interpolation="nearest"),
        lambda: CenterCrop(224, 200),
        lambda: RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: RandomResizedCrop(8, ratio=(0, 1)),
        lambda: RandomResizedCrop(8, scale=0.5),
        lambda: AspectBuckets(32, step=64),
        lambda: AspectBuckets(512, min_side=600),
        lambda: AspectBuckets(512, max_side=32),
        lambda: ResizeAndPad(8, fill=(0.5, 0.5, 0.5)),
        lambda: ResizeAndPad(8, fill=(1, 2)),
    ],
)
def test_wrong_arguments_are_refused(make):
    with pytest.raises((ValueError, TypeError)):
        make()


@pytest.mark.parametrize(
    "spoil", [lambda w: w + 1, lambda w: w - 1, lambda w: w * np.nan, lambda w: w[:, :1]]
)
def test_a_wrong_window_is_blamed_on_the_crop_and_not_on_the_file(small_file, spoil):
    class Careless(Resize):
        def windows(self, sizes, keys):
            return spoil(super().windows(sizes, keys))

    with pytest.raises(ValueError, match="the windows of Careless"):
        captiondb.CaptionDataset(captiondb.LmdbReader(small_file), crop=Careless(8))[0]


@pytest.mark.parametrize("convert", [np.asarray, np.float32, np.asfortranarray])
def test_a_new_crop_may_give_its_windows_in_any_numeric_type(small_file, convert):
    class TopLeft(Resize):
        def windows(self, sizes, keys):
            zeros = 0 * sizes
            return convert(np.stack([zeros, zeros + 8, zeros, zeros + 1], axis=-1))

    reader = LmdbReader(small_file)
    image = CaptionDataset(reader, crop=TopLeft(8))[0]["image"]
    assert np.array_equal(image.permute(1, 2, 0), reader[0][1][:8, :8])
