"""Each tool as an endless run of normalised batches on a device, with ImageNet's crop and a flip.

A function imports its own tool, so that one that is missing costs only its own figures.
"""

import random
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler

from benchmarks.workloads import IMAGENET, RATIO, SIZE, Job, rows

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_STEPS = 100_000  # more than any figure takes

Images = Generator[torch.Tensor, None, None]
Box = tuple[int, int, int, int]  # top, left, bottom and right


@dataclass(frozen=True)
class Setup:
    folder: Path
    device: str
    batch: int
    cores: int

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.device == "cuda" else torch.float32

    @cached_property
    def _levels(self) -> torch.Tensor:
        return 255 * torch.tensor([MEAN, STD], device=self.device)[..., None, None]

    def normalised(self, images: torch.Tensor) -> torch.Tensor:
        mean, std = self._levels
        return (images - mean).div_(std).to(self.dtype)


def loader(setup: Setup) -> Images:
    import captiondb
    from benchmarks.contenders.ours import dataset

    options = {"device": setup.device, "mean": MEAN, "std": STD, "dtype": setup.dtype}
    samples = dataset(setup.folder, Job(setup.folder.name))
    for batch in captiondb.Loader(
        samples, setup.batch, num_workers=setup.cores, steps=_STEPS, **options
    ):
        yield batch["image"]


def prototype(setup: Setup) -> Images:
    """It plans with the checkout that `--prototype` names, and must give that `Loader`'s bytes."""
    from prototype import epoch

    import captiondb

    path = setup.folder / "prototype.lmdb"
    if not path.exists():
        captions, images = setup.folder / "captions.json", setup.folder / "images"
        captiondb.pack(captions, path, images=images, exif=False)
    crop = captiondb.RandomResizedCrop(SIZE, scale=IMAGENET.scale)
    samples = captiondb.CaptionDataset(captiondb.LmdbReader(path), crop=crop, flip=IMAGENET.flip)
    on_host, planner = (captiondb.Loader(samples, setup.batch, steps=_STEPS) for _ in range(2))
    expected = next(iter(on_host))["image"]
    for step, batch in enumerate(epoch(planner, setup.cores)):
        if step == 0 and not torch.equal(batch["image"].cpu(), expected):
            print("  WRONG: its first batch does not have the bytes of Loader's.")
        yield setup.normalised(batch["image"].to(setup.device))


def files(setup: Setup) -> Images:
    from benchmarks.contenders.files import Files

    samples = Files(setup.folder, IMAGENET)
    for images, _ in DataLoader(
        samples,
        setup.batch,
        sampler=RandomSampler(samples, num_samples=_STEPS * setup.batch),
        num_workers=setup.cores,
        pin_memory=setup.device == "cuda",
    ):
        yield setup.normalised(images.to(setup.device, non_blocking=True))


def dali(setup: Setup) -> Images:
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    on_gpu = setup.device == "cuda"

    @pipeline_def(batch_size=setup.batch, num_threads=setup.cores, device_id=0 if on_gpu else None)
    def pipeline() -> Any:
        paths = [str(path) for _, path, _ in rows(setup.folder)]
        data, _ = fn.readers.file(files=paths, shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            data,
            device="mixed" if on_gpu else "cpu",
            random_area=IMAGENET.scale,
            random_aspect_ratio=RATIO,
            adjust_orientation=False,
            preallocate_width_hint=640,
            preallocate_height_hint=640,
        )
        return fn.crop_mirror_normalize(
            fn.resize(images, size=(SIZE, SIZE)),
            dtype=types.FLOAT16 if on_gpu else types.FLOAT,
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            mirror=fn.random.coin_flip(probability=IMAGENET.flip),
        )

    # Without a size or a reader's name, it runs on through the epochs' edges.
    for (batch,) in DALIGenericIterator(pipeline(), ["image"]):
        yield batch["image"]


@cache
def _jpegs(folder: Path) -> list[tuple[bytes, Box]]:
    """Each file and a crop of it. A bare decoder is not charged for reading or choosing them."""
    from torchvision.transforms import RandomResizedCrop

    found = []
    for _, path, _ in rows(folder):
        with Image.open(path) as image:
            top, left, height, width = RandomResizedCrop.get_params(image, IMAGENET.scale, RATIO)
        found.append((path.read_bytes(), (top, left, top + height, left + width)))
    return found


def _resized(
    setup: Setup, sources: list[Any], decode: Callable[[list[Any]], list[torch.Tensor]]
) -> Images:
    """Resize the crops of one batch with torch, while a thread decodes those of the next."""
    with ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(decode, random.choices(sources, k=setup.batch))
        while True:
            crops = ahead.result()
            ahead = pool.submit(decode, random.choices(sources, k=setup.batch))
            resize = torch.nn.functional.interpolate
            images = torch.cat(
                [resize(one[None].float(), SIZE, mode="bilinear", antialias=True) for one in crops]
            )
            flipped = torch.rand(setup.batch, 1, 1, 1, device=setup.device) < IMAGENET.flip
            yield setup.normalised(torch.where(flipped, images.flip(3), images))


def nvjpeg(setup: Setup) -> Images:
    from torchvision.io import ImageReadMode, decode_jpeg

    def decode(sources: list[tuple[torch.Tensor, Box]]) -> list[torch.Tensor]:
        images = decode_jpeg([data for data, _ in sources], ImageReadMode.RGB, setup.device)
        return [
            image[:, top:bottom, left:right]
            for image, (_, (top, left, bottom, right)) in zip(images, sources, strict=True)
        ]

    sources = [
        (torch.frombuffer(data, dtype=torch.uint8), box) for data, box in _jpegs(setup.folder)
    ]
    return _resized(setup, sources, decode)


def nvimagecodec(setup: Setup) -> Images:
    """It decodes only the crop, and only where there is a GPU."""
    from nvidia import nvimgcodec

    decoder = nvimgcodec.Decoder(max_num_cpu_threads=setup.cores)
    options = nvimgcodec.DecodeParams(apply_exif_orientation=False)

    def decode(streams: list[Any]) -> list[torch.Tensor]:
        images = decoder.decode(streams, params=options)
        return [torch.from_dlpack(image.to_dlpack()).permute(2, 0, 1) for image in images]

    wholes = [(nvimgcodec.CodeStream(data), box) for data, box in _jpegs(setup.folder)]
    crops = [whole.get_sub_code_stream(region=nvimgcodec.Region(*box)) for whole, box in wholes]
    yield from _resized(setup, crops, decode)  # The crops refer to `wholes`, which must last.


FEEDS = {feed.__name__: feed for feed in (loader, prototype, files, dali, nvjpeg, nvimagecodec)}
