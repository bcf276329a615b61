"""Remakes docs/viewer.png, from the demo data.

python -m tests.viewer.screenshot
"""

import io
import tempfile
from pathlib import Path

from PIL import Image

import captiondb
from captiondb.sources.demo import draw_dataset
from tests.support import ROOT
from tests.viewer.support import chromium, command, settled


def main():
    with tempfile.TemporaryDirectory() as folder:
        draw_dataset(Path(folder, "coco"), {"train": 500})
        captiondb.pack(Path(folder, "coco"), Path(folder, "train.lmdb"), split="train")
        with command("train.lmdb", cwd=folder) as (_, url), chromium() as browser:
            page = browser.new_page(
                viewport={"width": 1280, "height": 674}, device_scale_factor=1.5
            )
            page.goto(url + "?q=triangle")
            shot = Image.open(io.BytesIO(settled(page).screenshot()))
    shot.convert("RGB").quantize(256, dither=Image.Dither.NONE).save(
        ROOT / "docs" / "viewer.png", optimize=True
    )


if __name__ == "__main__":
    main()
