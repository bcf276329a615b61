"""The resume log: a note for each finished part of a pack, from which a later run goes on.

A part is one commit of a single file, one shard, or the shards of one task on Ray.
"""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from captiondb.fs.path import AnyPath
from captiondb.fs.staging import writing
from captiondb.fs.transfers import unlink_all
from captiondb.runtime.messages import count_text, logger

Job = dict[str, str]  # what must not change between runs: by its name in messages, a digest of each

_NOTE_NAME = re.compile(r"(\d+)\.json")


class Note(NamedTuple):
    """A finished part, as JSON."""

    written: Any  # the sink's account, by which it sees that the records are still there
    report: Any  # the pack's account of the part of the source that they came from


class Progress(Protocol):
    """A source that is packed in order, as a sink sees it."""

    job: Job

    def end_part(self) -> Any:
        """Return the report of what has been appended since the last call."""

    def resume(self, reports: list[Any]) -> bool:
        """Pass over the items of these parts. Return False if the source has changed since."""


class ResumeLog:
    """Numbered notes, each a file in `folder`. Any thread may `add` one.

    Opening it drops the notes of any other job. Without a `job`, that is all of them.

    Args:
        folder: Where the notes lie, which is on the same storage as the records.
        name: What messages call the output.
        job: What the notes of this run are valid for.
        had_leftover: Whether a stopped run left anything behind, be it notes or not.
    """

    def __init__(self, folder: AnyPath, name: str, job: Job | None, had_leftover: bool) -> None:
        self._folder, self._name, self._job = folder, name, job
        with writing(name):
            matches = map(_NOTE_NAME.fullmatch, folder.file_sizes() if had_leftover else ())
        self.numbers = {int(match[1]) for match in matches if match}
        if self.numbers or (job and had_leftover):
            self._check_job()

    def _check_job(self) -> None:
        for number in sorted(self.numbers):
            if self._job and (found := self._read(number)):
                changed = [part for part in self._job if found[0].get(part) != self._job[part]]
                if changed:
                    self.start_afresh(changed[0])
                return
        self.start_afresh()

    def start_afresh(self, changed: str | None = None) -> None:
        """Drop all notes, and say so. `changed` names what did, if that is the reason."""
        if changed:
            logger.warning(
                "{}: the {} changed since its pack stopped. Starting afresh.", self._name, changed
            )
        else:
            logger.info(
                "{}: a stopped pack left nothing that this release can go on from. Starting "
                "afresh.",
                self._name,
            )
        self.forget_from(0)

    def _file(self, number: int) -> AnyPath:
        return self._folder / f"{number:06d}.json"

    def _read(self, number: int) -> tuple[Job, Note] | None:
        with suppress(OSError, ValueError, TypeError, KeyError):
            fields = json.loads(self._file(number).read_bytes())
            return dict(fields["job"]), Note(fields["written"], fields["report"])
        return None

    def add(self, number: int, note: Note) -> None:
        with writing(self._name):
            self._file(number).write_bytes(json.dumps({"job": self._job} | note._asdict()).encode())
        self.numbers.add(number)

    def get(self, number: int) -> Note | None:
        """Return a note of this job's, or None if it is absent or damaged."""
        found = self._read(number) if number in self.numbers else None
        return found[1] if found and found[0] == self._job else None

    def leading(self) -> list[Note]:
        """Return the notes from number 0 up to the first gap."""
        notes: list[Note] = []
        while note := self.get(len(notes)):
            notes.append(note)
        return notes

    def resume(self, progress: Progress, notes: list[Note], records: int) -> bool:
        """Go on after these leading notes, whose `records` are all there, or else start afresh."""
        if not notes:
            self.start_afresh()
        elif not progress.resume([note.report for note in notes]):
            self.start_afresh("source")
        else:
            self.forget_from(len(notes))
            logger.info("Resuming {} after {}.", self._name, count_text(records, "record"))
        return bool(self.numbers)

    def forget_from(self, first: int) -> None:
        """Drop the notes of this part and the later ones."""
        stale = {number for number in self.numbers if number >= first}
        with writing(self._name):
            unlink_all(map(self._file, stale))
        self.numbers -= stale


def say_kept(place: object) -> None:
    logger.info("The work so far is in {}. The same command goes on from it.", place)
