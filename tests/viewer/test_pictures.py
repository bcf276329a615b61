"""Pictures of every kind, against Pillow's reading of their sources."""

import io

import numpy as np
import pytest
from PIL import Image

import captiondb
from tests.support import image_bytes, picture, pillow_image, pillow_pixels, psnr
from tests.viewer.datasets import virtex_file
from tests.viewer.support import ask, fetch, pixels_of

SOURCES = [
    image_bytes(picture(600, 800)),
    image_bytes(picture(600, 800, 1), progressive=True),
    image_bytes(Image.fromarray(picture(300, 400, 2)).convert("CMYK")),
    image_bytes(Image.fromarray(picture(seed=3)).convert("L")),
    image_bytes(picture(150, 90, 4), "PNG"),
    image_bytes(picture(seed=5), "TIFF"),
    image_bytes(picture(3, 2000, 6)),
    *(image_bytes(picture(200, 320, turn), orientation=turn) for turn in range(2, 9)),
]


@pytest.mark.parametrize("codec", ["auto", "copy", "raw", "virtex"])
def test_every_picture_shows_upright_and_in_its_colours(serve, tmp_path, codec):
    path = tmp_path / "a.lmdb"
    if codec == "virtex":
        virtex_file(path, [(i, pillow_pixels(source), ["x"]) for i, source in enumerate(SOURCES)])
    else:
        captiondb.pack([(i, source, ["x"]) for i, source in enumerate(SOURCES)], path, codec=codec)
    url = serve(path)
    small = ask(url, "thumbnails", positions=",".join(map(str, range(len(SOURCES)))), side=100)
    for position, (source, thumbnail) in enumerate(zip(SOURCES, small, strict=True)):
        due = pillow_image(source)
        whole = Image.open(io.BytesIO(fetch(f"{url}api/picture?position={position}")[2]))
        assert np.array_equal(whole, due)
        due.thumbnail((100, 100))
        assert psnr(pixels_of(thumbnail["picture"]), due) > 28
