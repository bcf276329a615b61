"""What a pack did, and the list of what it left out."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from captiondb.sources.base import Skip
from captiondb.text import count_text, size_text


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

    def __str__(self) -> str:
        skipped = f"Skipped {self.skipped:,}" + (
            f": see {self.skipped_list}" if self.skipped else "."
        )
        if self.dropped:
            skipped = f"The transform dropped {self.dropped:,}. {skipped}"
        return (
            f"Packed {count_text(self.count, 'image')} and {count_text(self.captions, 'caption')} "
            f"into {self.output} ({size_text(self.size)}) in {self.seconds:.1f} s. {skipped}"
        )


def list_path(output: str, kind: str) -> Path:
    return Path(f"{output}.{kind}.jsonl")


class SkipList:
    """Holds its lines aside until the pack succeeds, so that an earlier pack keeps its list."""

    def __init__(self, output: str, kind: str = "skipped") -> None:
        self.path = list_path(output, kind)
        self.count = 0
        self.first: Skip | None = None
        self._lines = tempfile.SpooledTemporaryFile(max_size=1 << 20)  # noqa: SIM115

    def add(self, skip: Skip) -> None:
        self.count, self.first = self.count + 1, self.first or skip
        line = {"image_id": skip.image_id, "source": skip.where, "reason": skip.reason}
        self._lines.write(json.dumps(line).encode() + b"\n")

    def publish(self) -> None:
        self.path.unlink(missing_ok=True)
        if self.count:
            self._lines.seek(0)
            with self.path.open("xb") as file:
                shutil.copyfileobj(self._lines, file)

    def close(self) -> None:
        self._lines.close()
