"""`captiondb pack`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import captiondb
from captiondb.cli.output import AsJson, show
from captiondb.images.settings import CODECS, ImageSettings


def pack(
    context: Context,
    source: Annotated[str, Argument(help="A COCO root folder, or a captions JSON.")],
    output: Annotated[str, Option("--output", "-o", help="The file to write.")],
    split: Annotated[str | None, Option(help="The split of a COCO root, such as train.")] = None,
    images: Annotated[Path | None, Option(help="The folder that holds the images.")] = None,
    short_edge_size: Annotated[
        int | None, Option(help="Shrink images to this short edge. Never enlarges.")
    ] = None,
    codec: Annotated[str | None, Option(help=f"One of {', '.join(CODECS)}. Default: auto.")] = None,
    quality: Annotated[
        int | None, Option(help=f"Of re-encoded JPEG and WebP. Default: {ImageSettings.quality}.")
    ] = None,
    exif: Annotated[
        bool | None, Option("--exif/--no-exif", help="Turn images as their EXIF orientation asks.")
    ] = None,
    max_pixels: Annotated[
        int | None, Option(help=f"Skip larger images. Default: {ImageSettings.max_pixels}.")
    ] = None,
    workers: Annotated[
        int | None, Option("--workers", "-j", help="Threads. Default: one per core.")
    ] = None,
    strict: Annotated[
        bool | None, Option("--strict", help="Stop at a bad image instead of skipping it.")
    ] = None,
    overwrite: Annotated[
        bool | None, Option("--overwrite", help="Replace the output if it is a dataset.")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of these flags. Flags win.")] = None,
    as_json: AsJson = False,
) -> None:
    """Pack a dataset into one file."""
    settings = dict(context.params)
    del settings["as_json"]
    report = captiondb.pack(**settings)
    show(as_json, asdict(report), str(report))
