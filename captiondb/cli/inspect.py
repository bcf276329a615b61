"""The commands that look at a dataset: `info`, `verify` and `view`."""

import gc
import os
import signal
import threading
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import captiondb
from captiondb.cli import flags
from captiondb.cli.output import show
from captiondb.errors import CaptionDBError
from captiondb.fs.urls import shown
from captiondb.runtime.environment import require
from captiondb.runtime.messages import count_text, size_text

if TYPE_CHECKING:
    from captiondb.store.format import SubsetStep

_GRACE = 1.0  # seconds


def info(
    file: flags.DatasetArgument,
    digest: Annotated[
        bool | None,
        Option(
            "--digest/--no-digest",
            help="Read every id, for their digest. Default: only for what `subset` wrote.",
        ),
    ] = None,
    as_json: flags.JsonOption = False,
) -> None:
    """Print a dataset's size, settings, fields and fingerprint."""
    from captiondb.store.format import steps_in, without_steps
    from captiondb.store.read.opening import open_any

    store = open_any(file)
    facts = store.info()
    steps = steps_in(facts["metadata"])
    if bool(steps) if digest is None else digest:
        from captiondb.sampling.keys import digest_of
        from captiondb.sampling.selection import Everything

        facts["digest"] = digest_of(Everything(store))
    lines = facts | {
        "size": size_text(facts["size"]),
        "settings": _listed(facts["settings"], "{}={}"),
        "extra_fields": _listed(facts["extra_fields"], "{} ({})"),
        "metadata": _listed(without_steps(facts["metadata"]), "{}"),
    }
    if store.holds_columns:  # Its extra fields are among these.
        lines["columns"] = _listed(facts["columns"], "{} ({})")
        del lines["extra_fields"]
    if steps and facts.get("digest", steps[-1].digest) != steps[-1].digest:
        lines["digest"] += " (its ids have changed since the subset was made)"
    rows = [*lines.items(), *(("subset", _step_text(step)) for step in steps)]
    show(as_json, facts, [f"{name + ':':16}{value}" for name, value in rows])


def _step_text(step: "SubsetStep") -> str:
    """A repr keeps escape codes off the terminal."""
    given = " ".join(f"--{name} {value!r}" for name, value in step.flags.items())
    return (
        f"{step.count:,} of the {count_text(step.source_count, 'record')} of {step.source!r} "
        f"(fingerprint {step.source_fingerprint}), by {given}"
    )


def _listed(values: dict[str, Any], pattern: str) -> str:
    return ", ".join(pattern.format(*item) for item in values.items()) or "none"


def verify(
    file: flags.DatasetArgument,
    salvage: Annotated[
        str | None, Option(help="Copy every valid record into this new dataset.")
    ] = None,
    as_json: flags.JsonOption = False,
) -> None:
    """Read every record, and name those that are damaged."""
    found = captiondb.verify(file, salvage=salvage)
    file, salvage = found.path, salvage and shown(salvage)
    lines = [f"{file}: {problem}" for problem in found.problems]
    for position, image_id, reason in found.damaged:
        which = "" if image_id is None else f" (image_id {image_id!r})"
        lines.append(f"record {position}{which}: {reason}")
    if found.ok:
        lines.append(f"{file}: {count_text(found.count, 'record')}, all sound.")
    if not found.checksums:
        lines.append("VirTex's files have no checksums: this checked their structure only.")
    if salvage:
        lines.append(f"Salvaged {count_text(found.salvaged or 0, 'record')} into {salvage}.")
    result = {"ok": found.ok, **vars(found), "damaged": [item._asdict() for item in found.damaged]}
    show(as_json, result, lines)
    if not found.ok:
        cause = (
            f"{len(found.damaged):,} of {found.count:,} records"
            if found.damaged
            else found.problems[0]
        )
        cure = f"Use {salvage}" if salvage else "Copy or pack it again, or see --salvage"
        raise CaptionDBError(f"{file} is damaged: {cause}. {cure}.")


def view(
    file: flags.DatasetArgument,
    against: Annotated[
        str | None, Option(metavar="OTHER", help="A second dataset: show the pictures in both.")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8765,
    host: Annotated[
        str, Option(help="The address to listen on. The viewer has no password.")
    ] = "127.0.0.1",
    join: flags.JoinOption = None,
    where: flags.WhereOption = None,
    missing: flags.MissingOption = "error",
    as_json: flags.JsonOption = False,
) -> None:
    """Browse a dataset on a local page, until Ctrl-C."""
    for module in ("starlette", "uvicorn"):
        require(module, "view")
    from captiondb.columns.flags import JoinFlags
    from captiondb.store.read.cache_quota import CacheSettings
    from captiondb.store.read.opening import open_store
    from captiondb.viewer.watching import WatchedStore

    joins = JoinFlags(join or (), where or (), missing)
    datasets = [WatchedStore(partial(open_store, file, cache=CacheSettings()), joins)]
    if against is not None:
        datasets.append(WatchedStore(partial(open_store, against, cache=CacheSettings())))
    from captiondb.viewer.server import Viewer  # It may compile, so a bad file is told first.

    viewer = Viewer(datasets, host, port)
    gc.freeze()  # Or a search's many small lists have every loaded module walked again.
    for number in (signal.SIGINT, signal.SIGTERM):  # A server's ordinary end, and no failure.
        signal.signal(number, viewer.handle_exit)
    name = datasets[0].store.name
    show(as_json, {"url": viewer.url}, f"{name} is at {viewer.url} (Ctrl-C to stop)")
    viewer.run()
    # Python's exit waits for threads, and one may be stuck on a slow disk or server.
    watchdog = threading.Timer(_GRACE, os._exit, [0])
    watchdog.daemon = True
    watchdog.start()
