"""Results go to standard output. Logs and failures go to standard error, one line each.

Nothing that a terminal would obey is printed.
"""

import json
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import typer
from loguru import logger

from captiondb.errors import CaptionDBError, UsageError, printable


def show(as_json: bool, result: dict[str, Any], text: str | list[str]) -> None:
    """Give a list if a line holds users' text, so that a line break in that is escaped too."""
    lines = text.split("\n") if isinstance(text, str) else text
    print(json.dumps(result, indent=2) if as_json else "\n".join(map(printable, lines)), flush=True)


@contextmanager
def exit_on_failure() -> Iterator[None]:
    """Run as a program: set up logging, and turn a failure into one line and a status."""
    logger.remove()
    logger.add(_log, level="INFO", filter=lambda record: "is_in_report" not in record["extra"])
    signal.signal(signal.SIGTERM, lambda number, frame: _fail("terminated", 128 + number))
    if hasattr(sys.stdout, "reconfigure"):  # Paths and ids need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (KeyboardInterrupt, typer.Abort):
        _fail("interrupted", 130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (CaptionDBError, OSError) as error:
        _fail(str(error), 1)
    except MemoryError:
        _fail("memory ran out. Use fewer threads with -j, or raise `ulimit -v`.", 1)
    except UsageError as error:
        _fail(str(error), 2)
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer's versions share no class for these.
            raise
        message = error.format_message()
        stop = "" if message.endswith((".", "?", "?)")) else "."
        _fail(f"{message}{stop} See --help.", 2)


def _log(message: Any) -> None:
    level = message.record["level"].name.lower()
    text = printable(message.record["message"])
    print(text if level == "info" else f"{level}: {text}", file=sys.stderr)


def _fail(message: str, status: int) -> NoReturn:
    print("error: " + printable(message.replace("\n", " ")), file=sys.stderr)
    sys.exit(status)
