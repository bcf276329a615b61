"""Each block of docs/recipes.md, beside the preprocessing of the library that it stands in for."""

import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from scipy.stats import ks_2samp
from torchvision import transforms

import captiondb
from tests.manual.pages import examples
from tests.support import ROOT, pillow_image, psnr

PAGE = ROOT / "docs/recipes.md"
IMAGENET = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CAPTION = 'A Dog (brown) sits;  on the "grass".'
DRAWS = 256


@pytest.fixture(scope="module")
def paths(data):
    """The first is nearly square, or a crop of nine tenths could only be the middle one."""
    files = sorted((data / "coco/val2017").iterdir())
    return [min(files, key=lambda path: np.ptp(pillow_image(path).size)), *files[:5]]


@pytest.fixture
def recipe(paths, tmp_path, monkeypatch):
    """Runs a heading's block. By default it trains on one photograph, so only the draws vary."""

    def run(heading, train=paths[:1] * DRAWS):
        for name, files in (("train.lmdb", train), ("val.lmdb", paths)):
            captiondb.pack([(i, path, [CAPTION]) for i, path in enumerate(files)], name)
        line = PAGE.read_text().splitlines().index(f"## {heading}")
        exec(next(one.code for one in examples(PAGE) if one.line > line), names := {})
        return names

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    random.seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On small tensors, more only wait for each other.
    yield run
    torch.set_num_threads(threads)


def measures(images, sharpness):
    images = images.float()
    colours, grey = images.mean((2, 3)), images.mean(1, keepdim=True)
    measured = {
        "brightness": colours.mean(1),
        "contrast": grey.std((1, 2, 3)),
        "saturation": (images - grey).square_().sum(1).sqrt_().mean((1, 2)),
        "red against blue": colours[:, 0] - colours[:, 2],
        "left against right": images[..., :112].mean((1, 2, 3)) - colours.mean(1),
    }
    return measured | ({"sharpness": images.diff().abs().mean((1, 2, 3))} if sharpness else {})


def assert_drawn_alike(batches, transform, path, sharpness=True, view="image"):
    ours, image = torch.cat([batch[view] for batch in batches]), pillow_image(path)
    theirs = torch.stack([transform(image) for _ in range(DRAWS)])
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    ours, theirs = (measures(images, sharpness) for images in (ours, theirs))
    chances = {name: ks_2samp(ours[name], theirs[name], method="asymp").pvalue for name in ours}
    assert min(chances.values()) > 0.001, chances


def assert_same_pixels(ours, theirs, std):
    assert ours.shape == theirs.shape
    scale = 255 * np.reshape(std, (-1, 1, 1))
    assert psnr(np.asarray(ours) * scale, np.asarray(theirs) * scale) > 45


def epoch(loader):
    loader.set_epoch(0)
    return list(loader)


def test_virtex(recipe, paths):
    alb = pytest.importorskip("albumentations")
    steps = [
        alb.RandomResizedCrop((224, 224), scale=(0.2, 1), ratio=(0.75, 1.333)),
        alb.HorizontalFlip(),
        alb.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8),
        alb.Normalize(IMAGENET.mean, IMAGENET.std),
    ]
    composed = alb.Compose(steps, seed=0)

    def theirs(image):
        return torch.from_numpy(composed(image=np.asarray(image))["image"]).permute(2, 0, 1)

    assert_drawn_alike(epoch(recipe("VirTex")["loader"]), theirs, paths[0], sharpness=False)


def test_openclip(recipe, paths):
    open_clip = pytest.importorskip("open_clip")
    names = recipe("OpenCLIP")
    assert_drawn_alike(epoch(names["loader"]), open_clip.image_transform(224, True), paths[0])
    (batch,) = names["val_loader"]
    for ours, path in zip(batch["image"], paths, strict=True):
        theirs = open_clip.image_transform(224, False)(pillow_image(path))
        assert_same_pixels(ours, theirs, open_clip.OPENAI_DATASET_STD)
    assert batch["input_ids"].equal(names["tokenizer"]([CAPTION] * len(paths)))


def test_slip(recipe, paths):
    def blurred(image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    simclr = [
        transforms.RandomResizedCrop(224),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
        transforms.RandomApply([blurred], 0.5),
        transforms.RandomHorizontalFlip(),
    ]
    views = {"image": [transforms.RandomResizedCrop(224, (0.5, 1))], "aug1": simclr, "aug2": simclr}
    batches = epoch(recipe("SLIP")["loader"])
    for view, steps in views.items():
        theirs = transforms.Compose([*steps, transforms.ToTensor(), IMAGENET])
        assert_drawn_alike(batches, theirs, paths[0], view=view)


def test_blip(recipe, paths):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    except OSError as error:
        pytest.skip(f"BERT's tokenizer cannot be downloaded: {error}")
    names, processor = recipe("BLIP"), transformers.BlipImageProcessor()

    class Narrowed(transforms.RandAugment):
        def _augmentation_space(self, *arguments):
            space = super()._augmentation_space(*arguments)
            return {op: space[op] for op in space if op not in left_out}

    left_out = "Color", "Contrast", "Posterize", "Solarize"
    steps = [
        transforms.RandomResizedCrop(224, (0.2, 1), interpolation=Image.BICUBIC),
        transforms.RandomHorizontalFlip(),
        Narrowed(2, 5),
        transforms.ToTensor(),
        transforms.Normalize(processor.image_mean, processor.image_std),
    ]
    assert_drawn_alike(epoch(names["loader"]), transforms.Compose(steps), paths[0])
    expected = tokenizer(["a dog brown sits on the grass"] * 64, padding="longest")
    assert next(iter(names["loader"]))["input_ids"].tolist() == expected["input_ids"]

    crop = captiondb.Resize(384, interpolation="bicubic")
    dataset = captiondb.CaptionDataset(captiondb.LmdbReader("val.lmdb", shuffle=False), crop=crop)
    (batch,) = captiondb.Loader(dataset, len(paths), mean=names["mean"], std=names["std"])
    theirs = processor(list(map(pillow_image, paths)), return_tensors="pt")["pixel_values"]
    assert_same_pixels(batch["image"], theirs, processor.image_std)


def test_llava(recipe, paths):
    processor = pytest.importorskip("transformers").LlavaImageProcessor(
        do_pad=True, size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}
    )
    (batch,) = recipe("LLaVA", paths)["loader"]
    for ours, number in zip(batch["image"], batch["image_id"], strict=True):
        theirs = processor(pillow_image(paths[number]), return_tensors="pt")["pixel_values"][0]
        assert_same_pixels(ours, theirs, processor.image_std)


def test_sdxl(recipe, paths):
    """As diffusers' training script does it: resize, perhaps flip, and crop at `crop_top_left`."""
    processor = pytest.importorskip("diffusers.image_processor").VaeImageProcessor(do_resize=False)
    names = recipe("An SDXL LoRA with diffusers", paths)
    batch, time_ids = names["batch"], names["time_ids"].tolist()
    for ours, number, ids in zip(batch["image"], batch["image_id"], time_ids, strict=True):
        image, (top, left) = pillow_image(paths[number]), ids[2:4]
        assert ids == [image.height, image.width, top, left, 1024, 1024]
        resized = transforms.Resize(1024, Image.LANCZOS)(image)
        upright, mirrored = (
            processor.preprocess(one.crop((left, top, left + 1024, top + 1024)))[0]
            for one in (resized, transforms.functional.hflip(resized))
        )
        assert_same_pixels(ours, min(upright, mirrored, key=lambda one: ours.dist(one)), 0.5)
