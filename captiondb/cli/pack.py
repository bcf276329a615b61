"""The commands that bring data in and take it out: `pack`, `export` and `demo`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import captiondb
from captiondb.cli import flags
from captiondb.cli.output import show
from captiondb.exports import FORMATS
from captiondb.images.settings import CODECS, ImageSettings
from captiondb.runtime.arguments import check_bytes
from captiondb.sources.base import SourceOptions

_LIMITS = SourceOptions()


def pack(
    context: Context,
    source: Annotated[
        str,
        Argument(help="A dataset's folder, annotation file, zip, tars or Parquet: a path or URL."),
    ],
    output: Annotated[
        str | None, Option("--output", "-o", help="The file, folder or URL to write.")
    ] = None,
    shard_size: flags.ShardSizeOption = None,
    format: flags.FormatOption = None,
    split: flags.SplitOption = None,
    images: Annotated[str | None, Option(help="The folder or zip of the images.")] = None,
    image_column: flags.ImageColumnOption = None,
    caption_column: flags.CaptionColumnOption = None,
    caption_lines: flags.CaptionLinesOption = None,
    no_captions: Annotated[
        bool | None,
        Option("--no-captions", help="Pack the pictures alone, though a file may hold captions."),
    ] = None,
    id_column: flags.IdColumnOption = None,
    encoding: flags.EncodingOption = None,
    keep_columns: Annotated[
        bool | None,
        Option("--keep-columns", help="Keep arrays and second pictures in a file beside OUT."),
    ] = None,
    masks: Annotated[str | None, Option(help="A folder of masks to keep in that file.")] = None,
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
    max_skipped: Annotated[
        str | None,
        Option(metavar="N|P%", help="How many records may be unusable. Default: 10%, or ten."),
    ] = None,
    overwrite: flags.OverwriteOption = None,
    dry_run: Annotated[
        bool | None,
        Option(
            "--dry-run", help="Show how the source is read, as TOML for --config. Write nothing."
        ),
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file of these flags. Flags win.")] = None,
    as_json: flags.JsonOption = False,
) -> None:
    """Pack a dataset into one file, or a folder of shards."""
    settings = dict(context.params)
    del settings["as_json"]
    report = captiondb.pack(**settings)
    show(as_json, asdict(report), str(report))


def export(
    file: flags.DatasetArgument,
    format: Annotated[str, Option(help=f"One of {', '.join(FORMATS)}.")],
    output: Annotated[
        str,
        Option("--output", "-o", help="A new file, folder or URL, or shards as in name-%06d.tar."),
    ],
    max_count: Annotated[int | None, Option(min=1, help="Records per WebDataset shard.")] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Bytes per WebDataset shard, such as 500MB.")
    ] = None,
    split: Annotated[
        str | None, Option(help="What COCO's layout calls it, such as val. Default: as packed.")
    ] = None,
    annotations_only: Annotated[
        bool, Option("--annotations-only", help="Write just COCO's captions file, as the output.")
    ] = False,
    join: flags.JoinOption = None,
    where: flags.WhereOption = None,
    missing: flags.MissingOption = "error",
    as_json: flags.JsonOption = False,
) -> None:
    """Write a dataset in another format. Nothing is ever overwritten."""
    from captiondb.columns.flags import JoinFlags
    from captiondb.exports import run
    from captiondb.sampling.selection import Everything

    size = None if max_size is None else check_bytes("--max-size", max_size, 1)
    joins = JoinFlags(join or (), where or (), missing)
    source = Everything(joins.open(file)) if joins else file
    result = run.export(
        source,
        output,
        format=format,
        max_count=max_count,
        max_size=size,
        split=split,
        annotations_only=annotations_only,
    )
    show(as_json, asdict(result), str(result))


def demo(
    folder: Annotated[Path, Argument(help="Where to put it.")] = Path("demo/coco"),
    count: Annotated[int, Option(min=1, help="Training images. Validation gets a fifth.")] = 500,
    as_json: flags.JsonOption = False,
) -> None:
    """Draw a small dataset to try things on. It has COCO's layout."""
    from captiondb.sources.demo import draw_dataset

    counts = {"train": count, "val": max(1, count // 5)}
    draw_dataset(folder, counts)
    show(
        as_json,
        {"folder": str(folder), **counts},
        f"Drew {counts['train']} training and {counts['val']} validation images in {folder}.\n"
        f"Next: captiondb pack {folder} --split train -o train.lmdb",
    )
