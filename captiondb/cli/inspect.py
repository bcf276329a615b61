"""`captiondb info` and `captiondb verify`."""

from typing import Annotated, Any

from typer import Option

import captiondb
from captiondb.cli.flags import File
from captiondb.cli.output import AsJson, show
from captiondb.errors import CaptionDBError
from captiondb.fs.urls import shown
from captiondb.runtime.text import count_text, size_text


def info(file: File, as_json: AsJson = False) -> None:
    """Print a dataset's count, size, settings, extra fields and fingerprint."""
    from captiondb.store.read.opening import open_store

    facts = open_store(file).info()
    lines = facts | {
        "size": size_text(facts["size"]),
        "settings": _listed(facts["settings"], "{}={}"),
        "extra_fields": _listed(facts["extra_fields"], "{} ({})"),
        "metadata": _listed(facts["metadata"], "{}"),
    }
    show(as_json, facts, "\n".join(f"{name + ':':16}{value}" for name, value in lines.items()))


def _listed(values: dict[str, Any], pattern: str) -> str:
    return ", ".join(pattern.format(*item) for item in values.items()) or "none"


def verify(
    file: File,
    salvage: Annotated[
        str | None, Option(help="Copy every sound record into this new dataset.")
    ] = None,
    as_json: AsJson = False,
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
    show(as_json, result, "\n".join(lines))
    if not found.ok:
        cause = (
            f"{len(found.damaged):,} of {found.count:,} records"
            if found.damaged
            else found.problems[0]
        )
        cure = f"Use {salvage}" if salvage else "Copy or pack it again, or see --salvage"
        raise CaptionDBError(f"{file} is damaged: {cause}. {cure}.")
