"""Arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

from captiondb.sources.base import POSITION

File = Annotated[str, Argument(help="A packed dataset: a file, a folder of shards, or a URL.")]
Output = Annotated[str, Option("--output", "-o", help="The file, folder or URL to write.")]
ShardSize = Annotated[
    str | None, Option(metavar="SIZE", help="Write a folder of shards of this size, such as 1GB.")
]
Overwrite = Annotated[
    bool | None, Option("--overwrite", help="Replace the output if it is a dataset.")
]
Format = Annotated[
    str | None, Option(help="Such as coco, csv, sidecars or webdataset. Default: detected.")
]
Split = Annotated[str | None, Option(help="The split to take, such as train.")]
ImageColumn = Annotated[str | None, Option(help="The column that holds the image.")]
CaptionColumn = Annotated[
    str | None, Option(help="The column of captions, or several with commas between.")
]
IdColumn = Annotated[
    str | None, Option(help=f"The column of ids, or {POSITION} to number the records.")
]
Encoding = Annotated[str | None, Option(help="Of text that is not UTF-8, UTF-16 or Windows-1252.")]
