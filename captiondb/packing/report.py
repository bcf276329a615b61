"""What a pack did, and the list of what it left out."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from typing import NamedTuple

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.fs.retries import Denied
from captiondb.runtime.log import logger
from captiondb.runtime.text import count_text, size_text
from captiondb.sources.base import Skip
from captiondb.store.manifest import MANIFEST


@dataclass(frozen=True)
class Report:
    """The result of `pack`. `str(report)` is its summary."""

    output: str
    format: str  # of the source
    count: int  # records packed
    captions: int
    skipped: int
    skipped_list: str | None  # the file that gives each one's reason
    uncaptioned: int  # records packed without a caption
    unlisted_files: int  # pictures beside the packed ones that the source does not name
    dropped: int  # by `transform`
    resumed: int  # records that an earlier, stopped run had packed
    size: int  # bytes
    fingerprint: str
    seconds: float
    columns: str | None = None  # the file that `keep_columns` wrote

    def __str__(self) -> str:
        skipped = f"Skipped {self.skipped:,}" + (
            f": see {self.skipped_list}" if self.skipped else "."
        )
        if self.dropped:
            skipped = f"The transform dropped {self.dropped:,}. {skipped}"
        if self.columns:
            skipped = f"Their arrays and second pictures are in {self.columns}. {skipped}"
        return (
            f"Packed {count_text(self.count, 'image')} and {count_text(self.captions, 'caption')} "
            f"into {self.output} ({size_text(self.size)}) in {self.seconds:.1f} s. {skipped}"
        )


class PackResult(NamedTuple):
    """What the writing of a dataset adds to its `Report`."""

    output: str
    records: int
    size: int
    fingerprint: str
    resumed: int
    captions: int
    uncaptioned: int
    dropped: int


def list_beside(output: AnyPath, kind: str) -> AnyPath:
    return output.with_ending(f".{kind}.jsonl")


class SkipList:
    """Holds its lines aside until the pack succeeds, so that an earlier pack keeps its list."""

    def __init__(self, output: AnyPath, kind: str = "skipped") -> None:
        self.path, self._inside = list_beside(output, kind), output / f"{kind}.jsonl"
        self.count = 0
        self.first: Skip | None = None
        self._lines = tempfile.SpooledTemporaryFile(max_size=1 << 20)  # noqa: SIM115

    def add(self, skip: Skip) -> None:
        self.count, self.first = self.count + 1, self.first or skip
        line = {"image_id": skip.image_id, "source": skip.where, "reason": skip.reason}
        self._lines.write(json.dumps(line).encode() + b"\n")

    def publish(self) -> None:
        """Beside the dataset, or in its folder if the credentials reach no further."""
        # A writer may lack leave to remove.
        if self.path.local or self.path.is_visible_file():
            self.path.unlink()
        if self._inside.is_remote and self._inside.is_visible_file():
            self._inside.unlink()
        try:
            self._write()
        except Denied:
            if not (self._inside.parent / MANIFEST).is_visible_file():
                raise
            self.path = self._inside
            self._write()

    def _write(self) -> None:
        if self.count:
            with self.path.writing() as file:
                self._lines.seek(0)
                shutil.copyfileobj(self._lines, file)

    def close(self) -> None:
        self._lines.close()


def refusal(skip: Skip) -> CaptionDBError:
    """For a strict pack."""
    return CaptionDBError(f"{described(skip)}. Fix it, or drop --strict to skip it.")


def check_not_empty(source: str, count: int, dropped: int, skips: SkipList) -> None:
    if count:
        return
    if dropped:
        raise CaptionDBError(f"{source}: nothing to pack, as the transform dropped all. Check it.")
    if skips.first:
        others = f" Skipped {skips.count - 1:,} more." if skips.count > 1 else ""
        is_lost = skips.first.reason.startswith("missing file")
        raise CaptionDBError(
            f"{source}: nothing to pack, as every record was skipped. {described(skips.first)}."
            f"{others} {'Give the image folder as --images' if is_lost else 'Check the source'}."
        )
    raise CaptionDBError(f"{source}: nothing to pack, as it has no images. Check the source.")


def described(skip: Skip) -> str:
    which = "" if skip.image_id is None else f" (image_id {skip.image_id!r})"
    return f"{skip.where}{which}: {skip.reason}"


def note_kept(path: object) -> None:
    logger.info("The work so far is in {}. The same command goes on from it.", path)
