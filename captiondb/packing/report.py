"""What a pack did, and the list of what it left out."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath
from captiondb.fs.retries import Denied
from captiondb.packing.settings import PackSettings
from captiondb.runtime.messages import count_text, size_text
from captiondb.sources.base import NO_RECORD, UNDECODED, Skip
from captiondb.sources.text import ENCODING_CURE
from captiondb.store.manifest import MANIFEST
from captiondb.store.write.entry import Entry

OwnReport = TypeVar("OwnReport", bound="PartReport")

# Without --max-skipped, a pack fails if it loses more than both of these.
_USUAL_COUNT, _USUAL_SHARE = 10, 0.1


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


@dataclass
class PartReport:
    """What became of one part of a source. The resume log holds it, as JSON."""

    consumed: int = 0  # of the source's items, or on Ray of its partitions
    stamp: str | None = None  # changes if those do. None if nothing would show that.
    captions: int = 0
    uncaptioned: int = 0
    dropped: int = 0  # by the user's transform
    skips: list[Skip] = field(default_factory=list)

    @classmethod
    def from_json(cls: type[OwnReport], fields: dict[str, Any]) -> OwnReport:
        report = cls(**fields)
        report.skips = [Skip(*skip) for skip in report.skips]
        return report

    def count(self, result: Entry | Skip | None) -> None:
        if isinstance(result, Entry):
            self.captions += result.caption_count
            self.uncaptioned += result.caption_count == 0
        elif result is None:
            self.dropped += 1
        else:
            self.skips.append(result)


class Tally:
    """The sum of a pack's parts, in the source's order."""

    def __init__(self, skips: "SkipList", settings: PackSettings) -> None:
        self._skips, self._settings = skips, settings
        self._lost, self._first_lost = 0, Skip(None, "", "")
        self.captions = self.uncaptioned = self.dropped = 0
        self.resumed = 0  # records

    def add(self, part: PartReport) -> None:
        for skip in part.skips:
            if stop := refusal(skip, self._settings):
                raise stop
            self._skips.add(skip)
            if skip.kind != NO_RECORD:
                self._first_lost = self._first_lost if self._lost else skip
                self._lost += 1
        self.captions += part.captions
        self.uncaptioned += part.uncaptioned
        self.dropped += part.dropped

    def too_many_skips(
        self, source: str, records: int, pending: Sequence[Skip] = ()
    ) -> CaptionDBError | None:
        """Refuse a pack of so many `records` that lost too many, with those not yet added."""
        more = [skip for skip in pending if skip.kind != NO_RECORD]
        lost, limit = self._lost + len(more), self._settings.max_skipped
        total = records + self.dropped + lost
        if limit is None:
            most = max(_USUAL_COUNT, _USUAL_SHARE * total)
        elif str(limit).endswith("%"):
            most = float(str(limit)[:-1]) * total / 100
        else:
            most = int(limit)
        if lost <= most:
            return None
        return CaptionDBError(
            f"{source}: {lost:,} of {total:,} records cannot be used, such as "
            f"{described(self._first_lost if self._lost else more[0])}. Mend the source, or pack "
            f"the others with --max-skipped {lost}."
        )

    def nothing_to_pack(self, source: str) -> CaptionDBError:
        """Explain why a pack has no records."""
        skips = self._skips
        if self.dropped:
            return CaptionDBError(
                f"{source}: nothing to pack, as the transform dropped all. Check it."
            )
        if skips.first:
            others = f" Skipped {skips.count - 1:,} more." if skips.count > 1 else ""
            is_lost = skips.first.reason.startswith("missing file")
            cure = "Give the image folder as --images" if is_lost else "Check the source"
            return CaptionDBError(
                f"{source}: nothing to pack, as every record was skipped. "
                f"{described(skips.first)}.{others} {cure}."
            )
        return CaptionDBError(f"{source}: nothing to pack, as it has no images. Check the source.")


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
        for stale in [self.path] if self.path.local else [self.path, self._inside]:
            if stale.is_visible_file():  # A writer may lack leave to remove.
                stale.unlink()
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


def refusal(skip: Skip, settings: PackSettings) -> CaptionDBError | None:
    """The error, if this skip stops the pack."""
    if skip.kind == UNDECODED and settings.max_skipped is None:
        return CaptionDBError(
            f"{skip.where}: {skip.reason}. Save it as UTF-8, or skip its record with "
            f"--max-skipped. If every file is like it, {ENCODING_CURE}."
        )
    if settings.strict:
        return CaptionDBError(f"{described(skip)}. Fix it, or drop --strict to skip it.")
    return None


def described(skip: Skip) -> str:
    which = "" if skip.image_id is None else f" (image_id {skip.image_id!r})"
    return f"{skip.where}{which}: {skip.reason}"
