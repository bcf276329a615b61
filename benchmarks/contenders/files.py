"""Plain files, Pillow and torchvision.

A recipe with steps takes the faster way for each: torchvision decodes and resizes a tensor, and the
steps work on a Pillow image, with Pillow's own blur as in SLIP.
"""

import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.workloads import BATCH, JITTER, RANDAUGMENT, SIGMA, SIZE, WORKERS, Job, Recipe, rows

OPTIONS = {"batch_size": BATCH, "num_workers": WORKERS, "persistent_workers": True}


def _blurred(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(*SIGMA)))


def _randaugment(count: int, magnitude: int, names: tuple[str, ...]) -> v2.RandAugment:
    step = v2.RandAugment(count, magnitude)
    step._AUGMENTATION_SPACE = {name: step._AUGMENTATION_SPACE[name] for name in names}
    return step


def transform(recipe: Recipe) -> v2.Compose:
    kind = v2.InterpolationMode.BICUBIC if recipe.bicubic else v2.InterpolationMode.BILINEAR
    crop = v2.RandomResizedCrop(SIZE, recipe.scale, interpolation=kind)
    steps = [
        recipe.jitter and v2.RandomApply([v2.ColorJitter(*JITTER)], recipe.jitter),
        recipe.grayscale and v2.RandomGrayscale(recipe.grayscale),
        recipe.blur and v2.RandomApply([_blurred], recipe.blur),
        recipe.randaugment and _randaugment(*RANDAUGMENT),
    ]
    on_pillow = [v2.ToPILImage(), *filter(None, steps)] if any(steps) else []
    return v2.Compose([crop, v2.RandomHorizontalFlip(recipe.flip), *on_pillow, v2.PILToTensor()])


class Files(Dataset[Any]):
    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self._rows, self._as_tensor = rows(folder), recipe.has_steps
        self._views = list(map(transform, (recipe, *recipe.more_views)))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        _, path, captions = self._rows[index]
        image = decode_image(path, "RGB") if self._as_tensor else Image.open(path).convert("RGB")
        return *(view(image) for view in self._views), random.choice(captions)


def build(folder: Path, job: Job) -> DataLoader[Any]:
    return DataLoader(Files(folder, job.recipe), shuffle=True, **OPTIONS)
