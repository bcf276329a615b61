"""`captiondb pack`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import captiondb
from captiondb.cli import flags
from captiondb.cli.output import AsJson, show
from captiondb.images.settings import CODECS, ImageSettings
from captiondb.sources.base import SourceOptions

_LIMITS = SourceOptions()


def pack(
    context: Context,
    source: Annotated[
        str,
        Argument(help="A dataset's folder, annotation file, zip, tars or Parquet: a path or URL."),
    ],
    output: flags.Output,
    shard_size: flags.ShardSize = None,
    format: flags.Format = None,
    split: flags.Split = None,
    images: Annotated[str | None, Option(help="The folder or zip of the images.")] = None,
    image_column: flags.ImageColumn = None,
    caption_column: flags.CaptionColumn = None,
    id_column: flags.IdColumn = None,
    encoding: flags.Encoding = None,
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
    max_file_size: Annotated[
        int | None, Option(help=f"Skip larger image files. Default: {_LIMITS.max_file_size} bytes.")
    ] = None,
    max_annotation_size: Annotated[
        int | None,
        Option(help=f"Refuse larger annotations. Default: {_LIMITS.max_annotation_size} bytes."),
    ] = None,
    max_caption_length: Annotated[
        int | None, Option(help=f"Skip longer captions. Default: {_LIMITS.max_caption_length}.")
    ] = None,
    max_nesting: Annotated[
        int | None, Option(help=f"Skip more deeply nested fields. Default: {_LIMITS.max_nesting}.")
    ] = None,
    workers: Annotated[
        int | None,
        Option("--workers", "-j", help="Threads. Default: one per core, or per task on Ray."),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Write shards on this Ray cluster. 'local' starts one."),
    ] = None,
    strict: Annotated[
        bool | None, Option("--strict", help="Stop at a bad image instead of skipping it.")
    ] = None,
    overwrite: flags.Overwrite = None,
    config: Annotated[Path | None, Option(help="A TOML file of these flags. Flags win.")] = None,
    as_json: AsJson = False,
) -> None:
    """Pack a dataset into one file, or a folder of shards."""
    settings = dict(context.params)
    del settings["as_json"]
    report = captiondb.pack(**settings)
    show(as_json, asdict(report), str(report))
