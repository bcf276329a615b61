"""Test data, and reference results that come from Pillow rather than from captiondb."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("CAPTIONDB_DATA", ROOT.parent / "shared" / "data"))


def picture(height=48, width=64, seed=0):
    """Smooth colours with noise on top, different for every seed."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.BICUBIC))
    return (smooth + rng.integers(-12, 13, smooth.shape)).clip(0, 255).astype(np.uint8)


def image_bytes(pixels, format="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = exif = Image.Exif()
        exif[0x0112] = orientation
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(
        file, format, **options
    )
    return file.getvalue()


def pillow_image(source):
    """A path or encoded bytes, upright and in RGB."""
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def pillow_pixels(source):
    return np.asarray(pillow_image(source))


def make_records(count, first_id=100):
    """`(image_id, JPEG bytes, captions)`, in a few sizes."""
    return [
        (
            first_id + i,
            image_bytes(picture(40 + 8 * (i % 3), 48 + 8 * (i % 4), seed=first_id + i)),
            [f"picture {first_id + i}, caption {j}" for j in range(1 + i % 3)],
        )
        for i in range(count)
    ]


def labelled(count=60):
    """Videos of uneven length, each of one of three uneven classes, and a note on each caption."""
    records = []
    for number, (image_id, image, captions) in enumerate(make_records(count)):
        video = int(number**0.75)
        extra = {"video": f"v{video}", "label": "aabac"[video % 5], "weight": number % 4}
        notes = [{"of": caption} for caption in captions]
        records.append((image_id, image, captions, extra | {"captions": notes}))
    return records


def write_coco(root, records, split="train2017"):
    """A COCO root from `make_records`. An image of None gets no file. Returns the JSON's path."""
    (root / split).mkdir(parents=True)
    (root / "annotations").mkdir(exist_ok=True)
    images, annotations = [], []
    for image_id, data, captions in records:
        images.append({"id": image_id, "file_name": f"{image_id:012d}.jpg"})
        annotations += [{"image_id": image_id, "caption": caption} for caption in captions]
        if data is not None:
            (root / split / images[-1]["file_name"]).write_bytes(data)
    path = root / "annotations" / f"captions_{split}.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations}))
    return path


def psnr(a, b):
    error = np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-5))


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def run_cli(*arguments, **options):
    return run_python("-m", "captiondb", *arguments, **options)
