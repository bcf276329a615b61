"""The steps' random draws, and their place in a dataset. tests/images has the operations."""

import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from scipy.stats import chisquare, kstest
from torchvision import transforms
from torchvision.transforms import autoaugment, functional

from captiondb import (
    CaptionDataset,
    CenterCrop,
    ColorJitter,
    GaussianBlur,
    LmdbReader,
    Loader,
    RandAugment,
    RandomGrayscale,
    RandomResizedCrop,
    RandomSolarize,
)
from captiondb.images.operations import program
from captiondb.pipeline.steps import programs
from captiondb.sampling import order
from tests.training.support import dataset_of, plain, samples

EVERY_STEP = [
    ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
    RandomGrayscale(0.2),
    RandomSolarize(p=0.2),
    GaussianBlur(p=0.5),
    RandAugment(),
]
OPERATIONS = list(transforms.RandAugment()._augmentation_space(31, (1, 1)))


def drawn(step, count=6000):
    return programs([step], order.keys(1, np.arange(count)))[0]


def is_uniform(values, least, most):
    return kstest(values, "uniform", (least, most - least)).pvalue > 0.001


def test_jitter_draws_torchvisions_ranges_in_every_order():
    settings = {"brightness": 1.5, "contrast": (0.2, 0.7), "saturation": 0.4, "hue": 0.1}
    theirs, rows = transforms.ColorJitter(**settings), drawn(ColorJitter(**settings))
    amounts = [rows[rows[..., 0] == getattr(program, name.upper())][:, 1] for name in settings]
    for name, values in zip(settings, amounts, strict=True):
        assert len(values) == len(rows) and is_uniform(values, *getattr(theirs, name))
    assert abs(np.corrcoef(amounts) - np.eye(4)).max() < 0.05
    orders = Counter(map(tuple, rows[..., 0]))
    assert len(orders) == 24 and chisquare(list(orders.values())).pvalue > 0.001


@pytest.mark.parametrize(
    "step",
    [ColorJitter(1, 1, p=0.3), RandomGrayscale(0.3), RandomSolarize(p=0.3), GaussianBlur(p=0.3)],
    ids=lambda step: type(step).__name__,
)
def test_a_step_is_applied_with_its_chance(step):
    assert (drawn(step)[..., 0] != program.NOTHING).any(axis=1).mean() == pytest.approx(0.3, 0.06)


def test_sigma_is_uniform():
    assert is_uniform(drawn(GaussianBlur(p=0.5))[:, 0, 1], 0.1, 2)
    assert set(drawn(GaussianBlur(1.5))[:, 0, 1]) == {1.5}


def test_randaugment_draws_operations_and_signs_evenly_and_independently():
    rows = drawn(RandAugment(2), 20_000)
    pairs = Counter(map(tuple, rows[..., 0]))
    assert len(pairs) == len(OPERATIONS) ** 2 and chisquare(list(pairs.values())).pvalue > 0.001
    slopes = rows[rows[..., 0] == program.SHEAR_X][:, 1]
    assert (slopes > 0).mean() == pytest.approx(0.5, 0.06)
    narrowed = drawn(RandAugment(3, ops=["Identity", "Rotate"]))
    assert narrowed.shape[1] == 3 and set(narrowed[..., 0].flat) == {0, program.ROTATE}


def pictures(coco_file, augment, size=(100, 150), count=6):
    """Pairs of Pillow images, without the steps and with them."""
    reader = LmdbReader(coco_file)
    reader.set_epoch(0)
    both = [CaptionDataset(reader, crop=CenterCrop(size), augment=own) for own in (None, augment)]
    return [[functional.to_pil_image(one[i]["image"]) for one in both] for i in range(count)]


def furthest(a, b):
    return abs(np.asarray(a, int) - np.asarray(b)).max()


@pytest.mark.parametrize("magnitude", [0, 5, 9, 30])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_of_randaugments_operations_is_torchvisions(coco_file, name, magnitude):
    amounts, signed = transforms.RandAugment()._augmentation_space(31, (100, 150))[name]
    amount = float(amounts[magnitude]) if amounts.ndim else 0.0
    nearest = transforms.InterpolationMode.NEAREST
    allowed = 1 if name in ("Brightness", "Color", "Contrast", "Sharpness") else 0
    for before, after in pictures(coco_file, RandAugment(1, magnitude, [name])):
        either = [
            autoaugment._apply_op(before, name, sign * amount, nearest, None)
            for sign in (1, -1)[: 1 + signed]
        ]
        assert min(furthest(after, theirs) for theirs in either) <= allowed


def test_steps_run_in_the_order_of_their_list(coco_file):
    steps = [RandomSolarize(100, p=1), ColorJitter((0.5, 0.5)), RandomGrayscale(p=1)]
    for before, after in pictures(coco_file, steps):
        expected = functional.adjust_brightness(functional.solarize(before, 100), 0.5)
        assert furthest(after, functional.to_grayscale(expected, 3)) <= 1


def test_a_step_changes_no_box_flip_caption_or_other_step(small_file):
    def batch(augment):
        views = dict.fromkeys(("image", "other"), RandomResizedCrop(16))
        options = {"crop": views, "augment": augment, "include": ["crop_top_left", "flipped"]}
        return plain(next(iter(Loader(dataset_of(small_file, **options), 40))))

    without, one, both = batch(None), batch({"other": EVERY_STEP}), batch(EVERY_STEP)
    assert {name for name in without if without[name] != one[name]} == {"other"}
    assert {name for name in one if one[name] != both[name]} == {"image"}
    assert batch([RandomGrayscale(p=0), *EVERY_STEP[2:]]) == batch(EVERY_STEP[2:])


def test_views_and_repeated_steps_draw_numbers_of_their_own(small_file):
    views = dict.fromkeys(("image", "other"), CenterCrop(16))
    sample = dataset_of(small_file, crop=views, flip=0, augment=[ColorJitter(0.9)])[0]
    assert not sample["image"].equal(sample["other"])
    first, second = programs([GaussianBlur()] * 2, order.keys(1, np.arange(9)))
    assert (first[..., 1] != second[..., 1]).all()


def test_samples_are_the_same_on_any_ranks_after_a_resume_and_from_a_pickle(small_file):
    dataset = dataset_of(small_file, augment=EVERY_STEP)
    whole, loader = samples(Loader(dataset, 8, num_workers=0)), Loader(dataset, 8, num_workers=3)
    seen = samples(islice(loader, 2))
    for rank in range(3):
        resumed = Loader(pickle.loads(pickle.dumps(dataset)), 3, rank=rank, world_size=3)
        resumed.load_state_dict(loader.state_dict())
        seen += samples(resumed)
    assert sorted(seen) == sorted(whole)
    for other in (None, EVERY_STEP[:-1]):
        with pytest.raises(ValueError, match="augment was"):
            Loader(dataset_of(small_file, augment=other), 8).load_state_dict(loader.state_dict())


def test_every_view_is_normalised_after_its_steps(small_file):
    views = {"image": RandomResizedCrop(32), "other": RandomResizedCrop(9)}
    dataset = dataset_of(small_file, crop=views, augment=EVERY_STEP)
    batches = list(Loader(dataset, 7, mean=0.5, std=0.25))
    for batch, raw in zip(batches, Loader(dataset, 7), strict=True):
        assert all(batch[name].equal((raw[name] / 255 - 0.5) / 0.25) for name in views)


def test_a_repr_makes_the_step_again(small_file):
    for step in EVERY_STEP:
        assert np.array_equal(drawn(eval(repr(step))), drawn(step))
    assert "augment=[RandomGrayscale(p=0.1)]" in repr(
        dataset_of(small_file, augment=[RandomGrayscale()])
    )


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (lambda: [transforms.ColorJitter()], "Others go in transform="),
        (lambda: {"second": []}, "image, not 'second'"),
        (lambda: ColorJitter(hue=0.6), "hue must be from 0 to 0.5"),
        (lambda: ColorJitter(contrast=(2, 1)), r"\(least, most\)"),
        (lambda: ColorJitter(-0.1), "brightness"),
        (lambda: RandomGrayscale(p=20), "p must be"),
        (lambda: RandomSolarize(0.5), "multiply 0.5 by 255"),
        (lambda: GaussianBlur((1, 2, 3)), "sigma"),
        (lambda: RandAugment(magnitude=31), "at most 30"),
        (lambda: RandAugment(ops=["Shear"]), "ShearX"),
        (lambda: RandAugment(ops=[]), "at least one"),
    ],
)
def test_wrong_arguments_are_refused(small_file, augment, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dataset_of(small_file, augment=augment())


def test_the_order_of_a_set_never_decides_the_pixels(small_file):
    names = ["Color", "Contrast", "Equalize", "Identity", "Rotate", "ShearX", "Solarize"]
    assert repr(RandAugment(ops=set(names))) == repr(RandAugment(ops=names))
    with pytest.raises(TypeError, match="give a list"):
        CaptionDataset(LmdbReader(small_file), augment=set(EVERY_STEP))


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ({"augment": [ColorJitter]}, r"Call it, as in ColorJitter\("),
        ({"crop": CenterCrop}, r"Call it, as in CenterCrop\("),
        ({"augment": [CenterCrop(8)]}, "goes in crop="),
        ({"crop": ColorJitter()}, "goes in augment="),
    ],
)
def test_a_misplaced_crop_or_step_is_told_where_it_goes(small_file, arguments, cure):
    with pytest.raises(TypeError, match=cure):
        CaptionDataset(LmdbReader(small_file), **arguments)
