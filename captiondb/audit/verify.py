"""`verify`: every record of a file, checked in a process that damage is free to crash."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from captiondb.errors import CaptionDBError
from captiondb.store.base import ImageId
from captiondb.store.format import Header, changed
from captiondb.store.handle import is_being_written
from captiondb.store.opening import PathLike
from captiondb.text import progress_bar

# The child takes this process's import path, and not the current folder, before it imports a thing.
_CHECKER = """
import sys
sys.path[:] = sys.argv[3:]
from captiondb.audit.checker import main
main(sys.argv[1], int(sys.argv[2]))
"""
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_CRASH = "reading it crashes LMDB"


class Damage(NamedTuple):
    position: int
    image_id: ImageId | None  # None if the damage took the id too
    reason: str


@dataclass
class Verification:
    """What `verify` found. It is true if the file is sound."""

    path: str
    count: int = 0
    checksums: bool = True  # VirTex's files have none, so only their structure is checked.
    damaged: list[Damage] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # of the file, beyond any one record
    salvaged: int | None = None  # the number of records copied out

    @property
    def ok(self) -> bool:
        return not self.damaged and not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(path: PathLike, *, salvage: PathLike | None = None) -> Verification:
    """Read everything in a file. One that does not even open raises `CaptionDBError`.

    With `salvage`, every sound record is copied into that new file, even from one that does not
    open.
    """
    result = Verification(os.fsdecode(path))
    try:
        _check(result)
        opened = True
    except CaptionDBError as error:
        if salvage is None or not Path(path).is_file() or is_being_written(path):
            raise
        result.problems, opened = [str(error).removeprefix(f"{result.path} ").split(". ")[0]], False
    if salvage is not None:
        from captiondb.audit.salvage import salvage as copy_out

        crashing = {damage.position for damage in result.damaged if _CRASH in damage.reason}
        done = copy_out(result.path, salvage, opened, crashing)
        result.salvaged, result.count = done.count, done.expected
    return result


def _check(result: Verification) -> None:
    expected, found, position = None, Header.fingerprint, 0
    with progress_bar("Verifying") as progress:
        while expected is None or position < result.count:
            for message in _check_from(result.path, position):
                if "count" in message:
                    progress.total = result.count = message["count"]
                    expected, result.checksums = message["fingerprint"], message["checksums"]
                    result.problems += message["problems"]
                    continue
                if "reason" in message:
                    result.damaged.append(Damage(position, message["image_id"], message["reason"]))
                else:
                    found = changed(found, {position: message["digest"]})
                position += 1
                progress.update()
    if result.ok and result.checksums and found != expected:
        result.problems.append("its records do not add up to its fingerprint")
    result.problems = list(dict.fromkeys(result.problems))


def _check_from(path: str, position: int) -> Iterator[dict[str, Any]]:
    """The checker's messages: one on the file, then one per record, up to one that crashes it."""
    command = [sys.executable, "-c", _CHECKER, path, str(position), *sys.path]
    left = None
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as child,
    ):
        try:
            for line in child.stdout or ():
                message = json.loads(line)
                if "error" in message:
                    raise CaptionDBError(message["error"])
                left = message["count"] - position if left is None else left - 1
                yield message
        except BaseException:
            child.kill()
            raise
        if child.wait() and -child.returncode not in _FAULTS:
            errors.seek(0)
            cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CaptionDBError(
                f"{path} could not be checked: the checking process ended with status "
                f"{child.returncode} ({cause}). Run it again."
            )
    crash = f"{_CRASH} (status {child.returncode})"
    if left is None:
        raise CaptionDBError(f"{path} is damaged: {crash}. Copy or pack it again.")
    if left:
        yield {"image_id": None, "reason": crash}
