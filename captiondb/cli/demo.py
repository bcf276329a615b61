"""`captiondb demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from captiondb.cli.output import AsJson, show


def demo(
    folder: Annotated[Path, Argument(help="Where to put it.")] = Path("demo/coco"),
    count: Annotated[int, Option(min=1, help="Training images. Validation gets a fifth.")] = 500,
    as_json: AsJson = False,
) -> None:
    """Draw a small captioned dataset in COCO's layout, to try things on."""
    from captiondb.sources.demo import draw_dataset

    counts = {"train": count, "val": max(1, count // 5)}
    draw_dataset(folder, counts)
    show(
        as_json,
        {"folder": str(folder), **counts},
        f"Drew {counts['train']} training and {counts['val']} validation images in {folder}.\n"
        f"Next: captiondb pack {folder} --split train -o train.lmdb",
    )
