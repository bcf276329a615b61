"""Arguments that several commands take."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Argument, Option

from captiondb.fs.clients import read_anonymously
from captiondb.sources.base import POSITION

DatasetArgument = Annotated[
    str, Argument(help="A packed dataset: a file, a folder of shards, or a URL.")
]
OutputOption = Annotated[str, Option("--output", "-o", help="The file, folder or URL to write.")]
ShardSizeOption = Annotated[
    str | None, Option(metavar="SIZE", help="Write a folder of shards of this size, such as 1GB.")
]
OverwriteOption = Annotated[
    bool | None, Option("--overwrite", help="Replace the output if it is a dataset.")
]
FormatOption = Annotated[
    str | None, Option(help="Such as coco, csv, sidecars or webdataset. Default: detected.")
]
SplitOption = Annotated[
    str | None, Option(help="The split to take, such as train, train+restval or all.")
]
ImageColumnOption = Annotated[str | None, Option(help="The column that holds the image.")]
CaptionColumnOption = Annotated[
    str | None,
    Option(help="The column, dotted name or file suffix of the captions, or several with commas."),
]
CaptionLinesOption = Annotated[
    bool | None, Option("--caption-lines", help="Take each line of a text as a caption.")
]
IdColumnOption = Annotated[
    str | None, Option(help=f"The column of ids, or {POSITION} to number the records.")
]
EncodingOption = Annotated[
    str | None, Option(help="Of text that is not Unicode, such as cp1252 or gbk.")
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
JoinOption = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="A column file, or NAME=DATASET for its pictures. May repeat."),
]
WhereOption = Annotated[
    list[str] | None,
    Option(
        metavar="TEST",
        help="Only the records or captions that pass, as in 'score>0.3'. May repeat.",
    ),
]
MissingOption = Annotated[
    str, Option(help="For a record that lacks a joined value: error or drop.")
]
_AnonymousOption = Annotated[
    bool, Option("--anonymous", help="Read from a public bucket, without credentials.")
]


def with_anonymous(command: Callable[..., None]) -> Callable[..., None]:
    """The command with `--anonymous`, which is for the buckets of all but its outputs."""

    @wraps(command)
    def run(*, anonymous: bool, **given: Any) -> None:
        if "context" in given:
            del given["context"].params["anonymous"]
        if anonymous:
            inputs = [value for name, value in given.items() if name not in ("output", "salvage")]
            names = [one for value in inputs for one in (value if type(value) is list else [value])]
            read_anonymously(name for name in names if isinstance(name, str))
        command(**given)

    signature, kind = inspect.signature(command), inspect.Parameter.KEYWORD_ONLY
    flag = inspect.Parameter("anonymous", kind, default=False, annotation=_AnonymousOption)
    vars(run)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), flag]
    )
    run.__annotations__ = command.__annotations__ | {"anonymous": _AnonymousOption}
    return run
