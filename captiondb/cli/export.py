"""`captiondb export`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from captiondb.cli.flags import File
from captiondb.cli.output import AsJson, show
from captiondb.exports import FORMATS
from captiondb.runtime.arguments import check_bytes


def export(
    file: File,
    format: Annotated[str, Option(help=f"One of {', '.join(FORMATS)}.")],
    output: Annotated[
        str,
        Option("--output", "-o", help="A new file, folder or URL, or shards as in name-%06d.tar."),
    ],
    max_count: Annotated[int | None, Option(min=1, help="Records per WebDataset shard.")] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Bytes per WebDataset shard, such as 500MB.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a dataset in another format. Nothing is ever overwritten."""
    from captiondb.exports import run

    size = None if max_size is None else check_bytes("--max-size", max_size, 1)
    result = run.export(file, output, format=format, max_count=max_count, max_size=size)
    show(as_json, asdict(result), str(result))
