"""`captiondb export`."""

import re
from dataclasses import asdict
from decimal import Decimal
from typing import Annotated

from typer import Option

from captiondb.cli.flags import File
from captiondb.cli.output import AsJson, show
from captiondb.exports import FORMATS

_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def export(
    file: File,
    format: Annotated[str, Option(help=f"One of {', '.join(FORMATS)}.")],
    output: Annotated[
        str,
        Option("--output", "-o", help="A new file or folder, or shards as in name-%06d.tar."),
    ],
    max_count: Annotated[int | None, Option(min=1, help="Records per WebDataset shard.")] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Bytes per WebDataset shard, such as 500MB.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a dataset in another format. Nothing is ever overwritten."""
    from captiondb.exports import run

    size = None if max_size is None else _bytes(max_size)
    result = run.export(file, output, format=format, max_count=max_count, max_size=size)
    show(as_json, asdict(result), str(result))


def _bytes(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"--max-size must be a size such as 500MB or 1GiB, not {text!r}")
    power = " kmgt".index((match[2] or " ").lower())
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)
