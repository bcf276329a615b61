"""The work that every tool is given: real photographs, repeated, as a COCO-style folder."""

import argparse
import io
import json
import shutil
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from PIL import Image

SIZE, BATCH, WORKERS = 224, 64, 2
RATIO = 3 / 4, 4 / 3
JITTER = 0.4, 0.4, 0.4, 0.1  # brightness, contrast, saturation and hue
SIGMA = 0.1, 2.0
_MOVES = "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"
RANDAUGMENT = 2, 5, ("Identity", "AutoContrast", "Brightness", "Sharpness", "Equalize", *_MOVES)

Photo = tuple[bytes, list[str]]
Row = tuple[int, Path, list[str]]


@dataclass(frozen=True)
class Workload:
    title: str
    count: int
    raw: bool = False  # Tools store decoded pixels.
    saved_as: dict[str, Any] | None = None  # Pillow's options, if the files are saved again


WORKLOADS = {
    "original": Workload("Original COCO JPEGs", 3200),
    "256": Workload("Short edge 256, quality 90", 9600),
    "raw": Workload("Short edge 256, raw", 9600, raw=True),
    "large": Workload("Photographs of 1 to 5 megapixels", 640),
    "progressive": Workload(
        "COCO as progressive JPEGs",
        1280,
        saved_as={"format": "JPEG", "progressive": True, "quality": "keep"},
    ),
    "png": Workload("COCO as PNGs", 1280, saved_as={"format": "PNG"}),
    "webp": Workload("COCO as WebP", 1280, saved_as={"format": "WEBP", "quality": 90}),
}


@dataclass(frozen=True)
class Recipe:
    """What is done to each image: a `RandomResizedCrop`, a flip, and then the steps given here."""

    title: str
    scale: tuple[float, float]
    bicubic: bool = False
    flip: float = 0.5
    jitter: float = 0  # the chance of `JITTER`
    grayscale: float = 0
    blur: float = 0  # the chance of a sigma in `SIGMA`
    randaugment: bool = False  # `RANDAUGMENT`
    more_views: tuple["Recipe", ...] = ()

    @property
    def has_steps(self) -> bool:
        return any((self.jitter, self.grayscale, self.blur, self.randaugment, self.more_views))


IMAGENET = Recipe("ImageNet's crop", (0.08, 1.0))
OPENCLIP = Recipe("OpenCLIP's crop", (0.9, 1.0), bicubic=True, flip=0)
VIRTEX = Recipe("VirTex's recipe", (0.2, 1.0), jitter=0.8)
_SIMCLR = Recipe("SimCLR's recipe", (0.08, 1.0), jitter=0.8, grayscale=0.2, blur=0.5)
SLIP = Recipe("SLIP's three views", (0.5, 1.0), flip=0, more_views=(_SIMCLR, _SIMCLR))
BLIP = Recipe("BLIP's RandAugment", (0.2, 1.0), bicubic=True, randaugment=True)


@dataclass(frozen=True)
class Job:
    workload: str
    recipe: Recipe = IMAGENET
    peers: tuple[str, ...] | None = None  # the contenders' modules, if not all

    @property
    def raw(self) -> bool:
        return WORKLOADS[self.workload].raw

    @property
    def title(self) -> str:
        return f"{WORKLOADS[self.workload].title}: {self.recipe.title}"


JOBS = {name: Job(name) for name in WORKLOADS} | {
    "progressive": Job("progressive", peers=("dali", "ffcv", "files")),
    "png": Job("png", peers=("files",)),
    "webp": Job("webp", peers=("files",)),
    "original-openclip": Job("original", OPENCLIP, ("ffcv", "litdata", "files")),
    "256-openclip": Job("256", OPENCLIP, ("ffcv", "litdata", "files")),
    "original-virtex": Job("original", VIRTEX, ("dali", "ffcv", "files")),
    "256-virtex": Job("256", VIRTEX, ("dali", "ffcv", "files")),
    "original-slip": Job("original", SLIP, ("files",)),
    "256-slip": Job("256", SLIP, ("files",)),
    "original-blip": Job("original", BLIP, ("files",)),
    "256-blip": Job("256", BLIP, ("files",)),
}


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("coco", type=Path, help="A COCO 2017 root, whole or in part.")
    parser.add_argument("large", type=Path, nargs="+", help="Folders of large JPEGs.")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="Takes 12 GB.")
    return parser


def prepared(name: str, arguments: argparse.Namespace) -> Path:
    """The workload's folder. Each record has its own bytes, so none is found in a CPU cache."""
    folder: Path = arguments.work.resolve() / name
    if (folder / "captions.json").exists():
        return folder
    photos = coco_photos(arguments.coco)
    if name == "large":
        files = [file for folder in arguments.large for file in sorted(folder.glob("*.jpg"))]
        photos = [(file.read_bytes(), photos[0][1]) for file in files]
    elif options := WORKLOADS[name].saved_as:
        photos = [(_saved(data, options), captions) for data, captions in photos]
    elif name != "original":
        photos = [(_shrunk(data), captions) for data, captions in photos]
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "images").mkdir(parents=True)
    images, annotations = [], []
    for number, (data, captions) in enumerate(islice(cycle(photos), WORKLOADS[name].count)):
        (folder / "images" / f"{number}.jpg").write_bytes(data)
        images.append({"id": number, "file_name": f"{number}.jpg"})
        annotations += [{"image_id": number, "caption": caption} for caption in captions]
    (folder / "captions.json").write_text(
        json.dumps({"images": images, "annotations": annotations})
    )
    return folder


def rows(folder: Path) -> list[Row]:
    return _rows(folder / "captions.json", folder / "images")


def _rows(captions: Path, images: Path) -> list[Row]:
    content = json.loads(captions.read_text())
    found = {
        image["id"]: (image["id"], images / image["file_name"], []) for image in content["images"]
    }
    for annotation in content["annotations"]:
        found[annotation["image_id"]][2].append(annotation["caption"])
    return list(found.values())


def coco_photos(root: Path, most: int = 3200) -> list[Photo]:
    found: list[Row] = []
    for split in ("train2017", "val2017"):
        found += _rows(root / "annotations" / f"captions_{split}.json", root / split)
    return [(path.read_bytes(), captions) for _, path, captions in found[:most]]


def _saved(data: bytes, options: dict[str, Any]) -> bytes:
    """Every tool goes by a file's content, so all are still called .jpg."""
    Image.open(io.BytesIO(data)).save(file := io.BytesIO(), **options, icc_profile=None)
    return file.getvalue()


def _shrunk(data: bytes) -> bytes:
    image = Image.open(io.BytesIO(data)).convert("RGB")
    size = [round(side * 256 / min(image.size)) for side in image.size]
    file = io.BytesIO()
    image.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()
