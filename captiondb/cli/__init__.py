"""The command line: arguments and printing only. Commands import their work when they run."""

import sys

import typer

from captiondb.cli import audit, delete, demo, derive, export, inspect, pack, view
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
    export.export,
    derive.subset,
    derive.merge,
    derive.edit,
    delete.delete,
    audit.stats,
    audit.duplicates,
    view.view,
    demo.demo,
):
    app.command()(command)


def main() -> None:
    with exit_on_failure():
        status = app(sys.argv[1:] or ["--help"], "captiondb", standalone_mode=False)
        raise KeyboardInterrupt if status == 130 else SystemExit(status)  # Typer swallows it.
