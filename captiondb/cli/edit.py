"""The commands that derive or change a dataset: `subset`, `merge`, `edit` and `delete`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from captiondb.cli import flags
from captiondb.cli.output import show
from captiondb.errors import CaptionDBError, UsageError, printable
from captiondb.fs.urls import shown
from captiondb.runtime.arguments import check_bytes
from captiondb.runtime.messages import count_text, logger, size_text
from captiondb.sources.base import SourceOptions

if TYPE_CHECKING:
    from captiondb.editing.copying import Target

_SHOWN = 10  # of the ids or rows that a warning lists


def _target(output: str, overwrite: bool | None, shard_size: str | None) -> "Target":
    from captiondb.editing.copying import Target

    size = None if shard_size is None else check_bytes("--shard-size", shard_size, 1)
    return Target(output, bool(overwrite), size)


def _written(result: dict[str, Any]) -> str:
    records = count_text(result["count"], "record")
    return f"Wrote {records} to {result['output']} ({size_text(result['size'])})."


def subset(
    file: flags.DatasetArgument,
    output: flags.OutputOption,
    percentage: Annotated[float | None, Option(help="This share of the records.")] = None,
    count: Annotated[int | None, Option(help="This many records.")] = None,
    by: Annotated[
        str | None,
        Option(help="An extra field whose groups stay whole, or @position. Default: image_id."),
    ] = None,
    stratify: Annotated[
        str | None, Option(help="An extra field whose classes keep their shares.")
    ] = None,
    captions: Annotated[int | None, Option(help="Keep this many captions of each image.")] = None,
    ids: Annotated[str | None, Option(help="A file of ids: one a line, or a JSON list.")] = None,
    exclude: Annotated[str | None, Option(help="Such a file, of the ids to leave out.")] = None,
    subset_seed: Annotated[int, Option("--subset-seed", "--seed", help="As a reader's.")] = 0,
    shard_size: flags.ShardSizeOption = None,
    overwrite: flags.OverwriteOption = None,
    join: flags.JoinOption = None,
    where: flags.WhereOption = None,
    missing: flags.MissingOption = "error",
    as_json: flags.JsonOption = False,
) -> None:
    """Copy some of a dataset's records into a new one."""
    from captiondb.columns.flags import JoinFlags
    from captiondb.editing.subset import SubsetFlags
    from captiondb.editing.subset import subset as run

    joins = JoinFlags(join or (), where or (), missing)
    chosen = SubsetFlags(
        percentage, count, ids, exclude, by, stratify, captions, subset_seed, joins
    )
    result = run(file, _target(output, overwrite, shard_size), chosen)
    text = f"{_written(result)} The digest of their ids is {result['digest']}."
    beside = (
        f" Their arrays and pictures are in {result['columns']}." if "columns" in result else ""
    )
    show(as_json, result, text + beside)


def merge(
    files: Annotated[list[str], Argument(help="Packed datasets.")],
    output: flags.OutputOption,
    on_clash: Annotated[
        str, Option(help="For an id that repeats: error, keep the first or last, or renumber all.")
    ] = "error",
    shard_size: flags.ShardSizeOption = None,
    overwrite: flags.OverwriteOption = None,
    as_json: flags.JsonOption = False,
) -> None:
    """Join datasets into a new one."""
    from captiondb.editing.merge import merge as run

    result = run(files, _target(output, overwrite, shard_size), on_clash=on_clash)
    clashes = f" Kept the {on_clash} of {count_text(result['clashes'], 'repeated id')}."
    show(as_json, result, _written(result) + (clashes if result["clashes"] else ""))


def edit(
    file: flags.DatasetArgument,
    captions: Annotated[str | None, Option(help="New captions, in any annotation format.")] = None,
    fields: Annotated[
        str | None, Option(metavar="TABLE", help="A table of ids and the extra fields to set.")
    ] = None,
    append: Annotated[bool, Option("--append", help="Keep the old captions too.")] = False,
    output: Annotated[
        str | None, Option("--output", "-o", help="Write a new dataset, and leave FILE as it is.")
    ] = None,
    in_place: Annotated[
        bool, Option("--in-place", help="Change FILE itself. What is replaced is lost.")
    ] = False,
    format: flags.FormatOption = None,
    split: flags.SplitOption = None,
    image_column: flags.ImageColumnOption = None,
    caption_column: flags.CaptionColumnOption = None,
    caption_lines: flags.CaptionLinesOption = None,
    id_column: flags.IdColumnOption = None,
    encoding: flags.EncodingOption = None,
    shard_size: flags.ShardSizeOption = None,
    overwrite: flags.OverwriteOption = None,
    as_json: flags.JsonOption = False,
) -> None:
    """Change captions or extra fields, without rewriting images."""
    from captiondb.editing.edit import recaption, set_fields

    columns = image_column, caption_column, id_column
    options = SourceOptions(
        split, None, format, *columns, encoding, caption_lines=bool(caption_lines)
    )
    if in_place == (output is not None):
        raise UsageError(
            f"Give either -o NEW, which leaves {shown(file)} as it is, or --in-place, which "
            "changes it for good."
        )
    if output is None and shard_size is not None:
        raise UsageError("--shard-size is for a new dataset. Name that with -o.")
    target = None if output is None else _target(output, overwrite, shard_size)
    if captions is not None and fields is None:
        result = recaption(file, captions, options, append=append, target=target)
        table, done = captions, "Changed the captions of"
    elif fields is not None and captions is None:
        if append or split or caption_column:
            raise UsageError("--append, --split and --caption-column go with --captions.")
        result = set_fields(file, fields, options, target=target)
        table, done = fields, f"Set {', '.join(map(repr, result['fields']))} on"
    else:
        raise UsageError("Say what to change with one of --captions and --fields.")
    unknown, skipped = result["unknown_ids"], result["skipped"]
    for noun, values in (
        ("ignored column", [repr(name) for name in result.get("ignored_columns", ())]),
        ("unknown id", [repr(image_id) for image_id in unknown]),
        ("unusable row", [f"{skip['where']} ({skip['reason']})" for skip in skipped]),
    ):
        if values:
            more = "; --json lists them all" if len(values) > _SHOWN else ""
            listed = ", ".join(values[:_SHOWN])
            logger.warning(
                "{} has {}: {}{}.", shown(table), count_text(len(values), noun), listed, more
            )
    show(
        as_json,
        result,
        f"{done} {count_text(result['updated'], 'record')} in {result['output']}, "
        f"and left {result['unchanged']:,}. Unknown ids: {len(unknown):,}.",
    )


def delete(
    folder: Annotated[str, Argument(help="A sharded dataset: a path or URL.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: flags.JsonOption = False,
) -> None:
    """Delete a sharded dataset. Only its manifest and the shards that it lists are removed."""
    from captiondb.editing import delete as deletion
    from captiondb.fs.resolve import as_path

    path = as_path(folder)
    manifest = deletion.to_delete(path)
    counts = (
        f"{count_text(manifest.count, 'record')} in {count_text(len(manifest.shards), 'shard')}"
    )
    what = f"{path} ({counts}, {size_text(manifest.size)})"
    if not yes:
        print(printable(f"Delete {what}? [y/N] "), end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise CaptionDBError(f"{path} is left as it was. Answer y, or give --yes.")
    deletion.delete(path, manifest)
    result = {"deleted": str(path), "shards": len(manifest.shards), "size": manifest.size}
    show(as_json, result | {"count": manifest.count}, f"Deleted {what}.")
