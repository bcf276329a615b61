"""`captiondb delete`."""

import sys
from typing import Annotated

from typer import Argument, Option

from captiondb.cli.output import AsJson, show
from captiondb.errors import CaptionDBError
from captiondb.runtime.text import count_text, size_text


def delete(
    folder: Annotated[str, Argument(help="A sharded dataset: a path or URL.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete a sharded dataset's manifest and the shards that it lists. Other files stay."""
    from captiondb.fs.path import locate
    from captiondb.store.write import deletion

    place = locate(folder)
    manifest = deletion.to_delete(place)
    counts = (
        f"{count_text(manifest.count, 'record')} in {count_text(len(manifest.shards), 'shard')}"
    )
    what = f"{place} ({counts}, {size_text(manifest.size)})"
    if not yes:
        print(f"Delete {what}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise CaptionDBError(f"{place} is left as it was. Answer y, or give --yes.")
    deletion.delete(place, manifest)
    result = {"deleted": str(place), "shards": len(manifest.shards), "size": manifest.size}
    show(as_json, result | {"count": manifest.count}, f"Deleted {what}.")
