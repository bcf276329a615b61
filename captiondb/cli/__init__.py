"""The command line: arguments and printing only. Commands import their work when they run.

A fault of the data exits with 1 and a wrong argument with 2, each with one line. Only a bug prints
a traceback.
"""

import sys

import typer

from captiondb.cli import audit, edit, flags, inspect, pack
from captiondb.cli.output import exit_on_failure

app = typer.Typer(
    help="Pack image-caption datasets into LMDB files for PyTorch.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    pack.pack,
    inspect.info,
    inspect.verify,
    pack.export,
    edit.subset,
    edit.merge,
    edit.edit,
    edit.delete,
    audit.stats,
    audit.duplicates,
    inspect.view,
    pack.demo,
):
    reads = command not in (edit.delete, pack.demo)
    app.command()(flags.with_anonymous(command) if reads else command)


def main() -> None:
    with exit_on_failure():
        status = app(sys.argv[1:] or ["--help"], "captiondb", standalone_mode=False)
        raise KeyboardInterrupt if status == 130 else SystemExit(status)  # Typer swallows it.
