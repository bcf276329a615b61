"""Two epochs from PyTorch's own DataLoader, and a picture of the first batch.

python examples/demo.py train.lmdb batch.png
"""

import sys
import textwrap
import time
from typing import Any

from PIL import Image, ImageDraw
from torch.utils.data import DataLoader

from captiondb import CaptionDataset, LmdbReader, RandomResizedCrop

SIZE, COLUMNS, ROWS = 224, 4, 3
GAP, CAPTION_HEIGHT = 10, 42


def draw(batch: dict[str, Any]) -> Image.Image:
    across, down = SIZE + GAP, SIZE + CAPTION_HEIGHT + GAP
    sheet = Image.new("RGB", (COLUMNS * across + GAP, ROWS * down + GAP), "white")
    for number, (image, caption) in enumerate(zip(batch["image"], batch["caption"], strict=True)):
        x, y = GAP + number % COLUMNS * across, GAP + number // COLUMNS * down
        sheet.paste(Image.fromarray(image.permute(1, 2, 0).numpy()), (x, y))
        text = textwrap.fill(caption, 34, max_lines=2)
        ImageDraw.Draw(sheet).text((x, y + SIZE + 4), text, "black", font_size=13)
    return sheet


def main(path: str, picture: str) -> None:
    crop = RandomResizedCrop(SIZE, scale=(0.7, 1.0))
    dataset = CaptionDataset(LmdbReader(path), crop=crop, flip=0.5)
    loader = DataLoader(dataset, batch_size=COLUMNS * ROWS, num_workers=2)
    shown = None
    for epoch in range(2):
        dataset.set_epoch(epoch)
        count, started = 0, time.perf_counter()
        for batch in loader:
            count += len(batch["image"])
            shown = shown or batch
        print(
            f"epoch {epoch}: {count} images, {count / (time.perf_counter() - started):.0f} a second"
        )
    if shown:
        draw(shown).save(picture)
        print(f"Saved a batch as {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
