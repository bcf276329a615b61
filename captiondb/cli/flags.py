"""Arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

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
SplitOption = Annotated[str | None, Option(help="The split to take, such as train.")]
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
    str | None, Option(help="Of text that is not UTF-8, UTF-16 or Windows-1252.")
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
