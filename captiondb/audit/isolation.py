"""Running the checker: one process for any number of files, and another after each crash."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from captiondb.errors import CaptionDBError

CRASH = "reading it crashes LMDB"

# The child takes this process's import path, and not the current folder, before it imports a thing.
_CHECKER = """
import sys
sys.path[:] = sys.argv[1:]
from captiondb.audit.checker import main
main()
"""
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class Unopened(CaptionDBError):
    """The file as a whole cannot be read."""


class Checker:
    """Close it. `name` is the dataset's."""

    def __init__(self, name: str) -> None:
        self._name, self._running = name, ExitStack()
        self._child: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        self._child = None
        with suppress(BrokenPipeError):
            self._running.close()

    def describe(self, path: str) -> dict[str, Any]:
        self._ask(path, None)
        if isinstance(answer := self._answer(), str):
            raise Unopened(f"{path} is damaged: {answer}. Copy or pack it again.")
        return answer

    def records(self, path: str, count: int) -> Iterator[dict[str, Any]]:
        """For each, its digest or else its id and what is wrong. Take them all."""
        asked = False
        for position in range(count):
            if not asked:
                self._ask(path, position)
            answer = self._answer()
            asked = not isinstance(answer, str)
            yield {"image_id": None, "reason": answer} if isinstance(answer, str) else answer

    def _ask(self, path: str, start: int | None) -> None:
        if self._child is None:
            self._errors = self._running.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            command, pipe = [sys.executable, "-c", _CHECKER, *sys.path], subprocess.PIPE
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._errors)
            self._running.enter_context(self._child)
            self._running.callback(self._child.kill)
        assert self._child.stdin
        with suppress(BrokenPipeError):  # Its answer will say why.
            self._child.stdin.write(json.dumps([path, start]).encode() + b"\n")
            self._child.stdin.flush()

    def _answer(self) -> dict[str, Any] | str:
        """Text if it crashed."""
        assert self._child and self._child.stdout
        if (line := self._child.stdout.readline()).endswith(b"\n"):
            message: dict[str, Any] = json.loads(line)
            if "error" in message:
                raise Unopened(message["error"])
            return message
        if -(status := self._child.wait()) not in _FAULTS:
            self._errors.seek(0)
            cause = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CaptionDBError(
                f"{self._name} could not be checked: the checking process ended with status "
                f"{status} ({cause}). Run it again."
            )
        self.close()
        return f"{CRASH} (status {status})"
