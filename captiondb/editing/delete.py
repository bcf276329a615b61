"""`captiondb delete`: a sharded dataset's own files, and no others."""

from contextlib import suppress

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.fs.transfers import unlink_all
from captiondb.store.manifest import MANIFEST, Manifest, read_manifest


def to_delete(folder: AnyPath) -> Manifest:
    try:
        return read_manifest(folder)
    except (FileNotFoundError, NotADirectoryError):
        raise CaptionDBError(
            f"{folder} has no {MANIFEST}, and only what one lists is deleted. Check the path, or "
            "remove it yourself."
        ) from None


def delete(folder: AnyPath, confirmed: Manifest) -> None:
    """The manifest goes last, so that a deletion that stops can be run again."""
    if to_delete(folder).checksum != confirmed.checksum:
        raise CaptionDBError(f"{folder} was replaced just now, and is left alone. Run it again.")
    unlink_all([folder / shard.name for shard in confirmed.shards])
    (folder / MANIFEST).unlink()
    if folder.local:
        with suppress(OSError):  # It holds other files.
            folder.local.rmdir()
