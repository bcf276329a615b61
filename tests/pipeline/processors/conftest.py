import numpy as np
import pytest
from PIL import Image

import captiondb
from tests.support import image_bytes, pillow_image


@pytest.fixture(scope="package")
def transformers():
    pytest.importorskip("torchvision")
    return pytest.importorskip("transformers")


@pytest.fixture(scope="package")
def photographs(data, tmp_path_factory):
    """A reader of real pictures in awkward forms, and the same as Pillow opens them."""
    coco = sorted((data / "coco/train2017").glob("*.jpg"))
    photo = pillow_image(coco[3])
    sizes = (333, 517), (224, 224), (901, 37), (23, 700), (5, 3), (1, 1)
    files = [
        coco[0].read_bytes(),
        (data / "images/exif/Landscape_6.jpg").read_bytes(),
        image_bytes(np.asarray(photo.convert("L"))),
        image_bytes(np.asarray(photo), orientation=7, progressive=True),
        image_bytes(np.asarray(photo.crop((0, 0, 411, 257))), "PNG"),
        *(image_bytes(np.asarray(photo.resize(size, Image.Resampling.BOX))) for size in sizes),
    ]
    path = tmp_path_factory.mktemp("photographs") / "photographs.lmdb"
    captiondb.pack([(n, file, [f"left {n}", "other"]) for n, file in enumerate(files)], path)
    return captiondb.LmdbReader(path, shuffle=False), list(map(pillow_image, files))
