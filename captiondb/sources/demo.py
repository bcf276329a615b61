"""A small COCO-style dataset of coloured shapes, whose captions are true of its pictures."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from captiondb.errors import CaptionDBError
from captiondb.sampling import order

_INFO = {"description": "captiondb demo: coloured shapes"}
_COLOURS = {
    "red": (222, 60, 52),
    "orange": (245, 145, 40),
    "yellow": (245, 215, 55),
    "green": (60, 170, 90),
    "blue": (55, 110, 225),
    "purple": (150, 80, 200),
}
_SHAPES = {
    "circle": (64, 0),
    "square": (4, 0),
    "triangle": (3, 0),
    "diamond": (4, 45),
}  # sides, turn
_BACKGROUNDS = {"bright": (238, 234, 224), "dark": (34, 38, 50)}
_SIZES = [(240, 320), (256, 384), (288, 288), (320, 256)]
_SUPERSAMPLING = 2


def draw_dataset(root: Path, counts: dict[str, int]) -> None:
    """The same counts give the same files. Only an earlier demo is ever drawn over."""
    if root.exists() and any(root.iterdir()) and not _is_demo(root):
        raise CaptionDBError(f"{root} is not empty. Give the demo a new folder.")
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    (root / ".captiondb-demo").touch()
    first_id = 1
    for split, count in counts.items():
        _draw_split(root, f"{split}2017", range(first_id, first_id + count))
        first_id += count


def _is_demo(root: Path) -> bool:
    return (root / ".captiondb-demo").exists()


def _draw_split(root: Path, name: str, image_ids: range) -> None:
    (root / name).mkdir(exist_ok=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    numbers = order.uniform(order.keys(order.key("demo"), np.array(image_ids)), "scene", 12)
    for image_id, row in zip(image_ids, numbers.tolist(), strict=True):
        picture, captions = _scene(row)
        file_name = f"{image_id:012d}.jpg"
        picture.save(root / name / file_name, quality=90)
        images.append(
            {
                "id": image_id,
                "file_name": file_name,
                "height": picture.height,
                "width": picture.width,
            }
        )
        for number, caption in enumerate(captions):
            annotations.append(
                {"id": 10 * image_id + number, "image_id": image_id, "caption": caption}
            )
    content = {"info": _INFO, "licenses": [], "images": images, "annotations": annotations}
    (root / "annotations" / f"captions_{name}.json").write_text(json.dumps(content))


def _scene(numbers: list[float]) -> tuple[Image.Image, list[str]]:
    """Two shapes side by side."""

    def choose(options: Any) -> Any:
        return list(options)[int(numbers.pop() * len(options))]

    height, width = (side * _SUPERSAMPLING for side in choose(_SIZES))
    background = choose(_BACKGROUNDS)
    picture = Image.new("RGB", (width, height), _BACKGROUNDS[background])
    names = []
    for across in (0.31, 0.69):
        colour, shape = choose(_COLOURS), choose(_SHAPES)
        radius = min(height, width) * (0.14 + 0.04 * numbers.pop())
        circle = (width * across, height * (0.35 + 0.3 * numbers.pop()), radius)
        ImageDraw.Draw(picture).regular_polygon(circle, *_SHAPES[shape], fill=_COLOURS[colour])
        names.append(f"{'an' if colour == 'orange' else 'a'} {colour} {shape}")
    left, right = names
    captions = [
        f"{left} to the left of {right}",
        f"{right} to the right of {left}",
        f"{left} and {right} on a {background} background",
    ]
    return picture.reduce(_SUPERSAMPLING), [caption.capitalize() + "." for caption in captions]
